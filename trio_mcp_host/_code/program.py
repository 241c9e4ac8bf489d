"""Runs one program, by alternating between steps in the worker and the calls that it awaits.

A step runs the program until all of its tasks wait, and yields the calls and sleeps that it has
asked for. The calls are queued, and each runs as a task in the caller's context. When results are
ready, the next step hands them to the program.

Calls begin in the order in which the program made them, and only once the program has seen every
error so far. So if one write in a `gather` fails and that ends the program, the later writes never
begin.
"""

import collections
import heapq
import math
import uuid

import trio

from .._calls.caller import Call, Denied
from .._calls.toolset import Toolset
from .._concurrency import hidden_nursery
from .._errors import CallError, HostError
from .._json import JsonObject
from .._tools.content import of_result, text_of
from .adapter import ProgramAdapter
from .limits import CodeLimits
from .report import CallHistory, Fate
from .steps import AwaitResult, Ended, ProgramCall, Sleep, Waiting
from .values import arguments_in, value_of
from .worker import Worker

# The cost of a step grows with the number of calls that are still awaited, so one step for each
# result would take quadratic time. Results are therefore handed over in batches: one more result
# for every `QUEUED_PER_RESULT` calls in the queue, up to `MAX_BATCH`.
QUEUED_PER_RESULT = 16
MAX_BATCH = 64


class ProgramRunner:
    """The state of one running program. Afterwards, `record` says what became of its calls."""

    def __init__(
        self, toolset: Toolset, call: Call, adapter: ProgramAdapter, limits: CodeLimits
    ) -> None:
        self.record = CallHistory()
        self._toolset = toolset
        self._id = call.id or f"call_{uuid.uuid4().hex}"
        self._adapter = adapter
        self._limits = limits
        self._made = 0  # How many calls have begun.
        self._queue: collections.deque[ProgramCall] = collections.deque()
        self._running = 0
        # Which calls may join those that are running; see `Toolset.concurrency_group`.
        self._group = "", 0
        self._alarms: list[tuple[float, int]] = []  # A heap: when each sleep ends, and its id.
        self._slept = 0.0
        self._answers: dict[int, AwaitResult] = {}
        # Whether the answers include an error or the end of a sleep, which must not wait for a
        # batch.
        self._is_urgent = False
        self._call_ended = trio.lowlevel.ParkingLot()
        self._stop: str | None = None  # Set to the reason if the host must stop the program.

    async def run(self, worker: Worker, code: str) -> Ended:
        """Run the program to its end.

        Calls that are still running then are awaited and not cancelled, so that the model can be
        told whether they succeeded.
        """
        async with hidden_nursery() as nursery:
            step = await worker.start(code, self._adapter.search_name)
            while isinstance(step, Waiting):
                self._enqueue(step)
                answers = await self._next_answers(step, nursery)
                step = Ended(self._stop) if self._stop else await worker.resume(answers)
            await worker.aclose()
        await self._adapter.finish()
        return step._replace(unawaited=step.unawaited + len(self._queue))

    def _enqueue(self, step: Waiting) -> None:
        """Queue the calls and set the alarms that the last step asked for."""
        for asked in step.asked:
            if isinstance(asked, Sleep):
                heapq.heappush(self._alarms, (trio.current_time() + asked.seconds, asked.id))
            else:
                self._queue.append(asked)

    async def _next_answers(self, step: Waiting, nursery: trio.Nursery) -> dict[int, AwaitResult]:
        """Run calls until there are answers for the next step, or until `_stop` is set."""
        while True:  # noqa: ASYNC913 - It returns, or waits.
            while self._alarms and self._alarms[0][0] <= trio.current_time():
                self._answers[heapq.heappop(self._alarms)[1]], self._is_urgent = None, True
            if self._toolset.caller.hooks.stop_reason is not None:
                self._stop = "A hook has stopped it."
            self._stop = self._stop or self._adapter.obstacle()
            ready = [id for id in self._answers if id in step.awaited]
            batch = min(len(self._queue) // QUEUED_PER_RESULT, MAX_BATCH)
            if self._stop or len(ready) > (0 if self._is_urgent else batch):
                self._is_urgent &= step.is_blocked
                return {id: self._answers.pop(id) for id in ready}
            if not step.is_blocked:
                self._begin_calls(nursery)
            await self._wait()

    def _begin_calls(self, nursery: trio.Nursery) -> None:
        """Start calls from the front of the queue, for as long as they may run together."""
        while self._queue:
            group = self._toolset.concurrency_group(self._adapter.issued(self._queue[0].name))
            if self._running and (group != self._group or self._running >= group[1]):
                return
            self._made, self._running, self._group = self._made + 1, self._running + 1, group
            nursery.start_soon(self._run_call, self._queue.popleft(), f"{self._id}/{self._made}")

    async def _wait(self) -> None:
        """Wait until a call or a sleep ends. Sets `_stop` instead if the wait would be too long."""
        now, alarm = trio.current_time(), self._alarms[0][0] if self._alarms else math.inf
        if not self._running:
            self._slept += alarm - now
            if not self._alarms:
                self._stop = "It waits for something that cannot happen."
                return
            if self._slept > (limit := self._limits.sleep_time):
                self._stop = f"It would sleep for more than the limit of {limit:g} s."
                return
        with trio.move_on_at(alarm):
            await self._call_ended.park()

    async def _run_call(self, request: ProgramCall, id: str) -> None:
        """Run one call, and leave its answer for the next step. This is the call's own task."""
        max_size = self._toolset.fleet.shared.settings.max_message_size
        try:
            arguments = await request.work_on(lambda: arguments_in(request, max_size))
        except ValueError as error:
            self.record.add(request, Fate.NOT_RUN)
            self._answers[request.id] = error
        else:
            self._answers[request.id] = self._answer_for(
                request, await self._call(request, arguments, id)
            )
        self._is_urgent |= isinstance(self._answers[request.id], Exception)
        self._running -= 1
        self._call_ended.unpark()

    async def _call(
        self, request: ProgramCall, arguments: JsonObject, id: str
    ) -> JsonObject | HostError:
        outcome: JsonObject | HostError = HostError("The call was interrupted; it may have run.")
        try:
            await self._adapter.announce(self._id, id, request, arguments)
            call = await self._adapter.find(self._toolset, request, arguments, id)
            outcome = await self._toolset.run(call._replace(within=self._id))
        except HostError as error:
            outcome = error
        finally:
            self._adapter.conclude(self._id, id, outcome)
        return outcome

    def _answer_for(self, request: ProgramCall, outcome: JsonObject | HostError) -> AwaitResult:
        """Record a call's outcome, and return the value or exception that the program gets."""
        if isinstance(outcome, Denied):
            self.record.add_refusal(request, outcome)
            if outcome.interrupt:
                self._stop = str(outcome)
            return PermissionError(str(outcome))
        if isinstance(outcome, HostError):
            may_have_run = isinstance(outcome, CallError) and outcome.may_have_run
            self.record.add(request, Fate.MAY_HAVE_RUN if may_have_run else Fate.NOT_RUN)
            return RuntimeError(str(outcome))
        self.record.add(request, Fate.FAILED if outcome["isError"] else Fate.RAN)
        if outcome["isError"]:
            return RuntimeError(f"{request.name} reported an error: {text_of(of_result(outcome))}")
        return value_of(outcome)
