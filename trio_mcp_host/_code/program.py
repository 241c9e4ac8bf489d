"""Running one program: its steps in the worker, and between them the calls that it waits for.

Calls begin in the order in which the program made them, and only once the program has seen every
error so far. So when one write of a `gather` fails and ends the program, the rest never begin.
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
from .door import Door
from .limits import CodeLimits
from .report import CallHistory, Fate
from .steps import AwaitResult, Ended, ProgramCall, Sleep, Waiting
from .values import arguments_in, value_of
from .worker import Worker

# A step costs time for each call that is still awaited. So while many are queued, results are
# handed over in batches, of one for every `QUEUED_PER_RESULT` in the queue.
QUEUED_PER_RESULT = 16
MAX_BATCH = 64


class ProgramRunner:
    def __init__(self, toolset: Toolset, call: Call, door: Door, limits: CodeLimits) -> None:
        self.record = CallHistory()
        self._toolset = toolset
        self._id = call.id or f"call_{uuid.uuid4().hex}"
        self._door = door
        self._limits = limits
        self._made = 0  # Calls that have begun.
        self._queue: collections.deque[ProgramCall] = collections.deque()
        self._running = 0
        self._company = "", 0  # Of the calls that are running; see `Toolset.company`.
        self._alarms: list[tuple[float, int]] = []  # A heap: when each sleep ends, and its id.
        self._slept = 0.0
        self._answers: dict[int, AwaitResult] = {}
        self._is_urgent = False  # Whether an error or the end of a sleep is among the answers.
        self._call_ended = trio.lowlevel.ParkingLot()
        self._stop: str | None = None  # Why the host ends the program.

    async def run(self, worker: Worker, code: str) -> Ended:
        """Calls that are under way when it ends are left to finish, so that their fate is known."""
        async with hidden_nursery() as nursery:
            step = await worker.start(code, self._door.search_name)
            while isinstance(step, Waiting):
                self._take(step)
                answers = await self._next_answers(step, nursery)
                step = Ended(self._stop) if self._stop else await worker.resume(answers)
            await worker.aclose()
        await self._door.finish()
        return step._replace(unawaited=step.unawaited + len(self._queue))

    def _take(self, step: Waiting) -> None:
        for asked in step.asked:
            if isinstance(asked, Sleep):
                heapq.heappush(self._alarms, (trio.current_time() + asked.seconds, asked.id))
            else:
                self._queue.append(asked)

    async def _next_answers(self, step: Waiting, nursery: trio.Nursery) -> dict[int, AwaitResult]:
        """Wait for some of what the program awaits, unless it has to be stopped."""
        while True:  # noqa: ASYNC913 - It returns, or waits.
            while self._alarms and self._alarms[0][0] <= trio.current_time():
                self._answers[heapq.heappop(self._alarms)[1]], self._is_urgent = None, True
            if self._toolset.caller.hooks.stop_reason is not None:
                self._stop = "A hook has stopped it."
            self._stop = self._stop or self._door.obstacle()
            ready = [id for id in self._answers if id in step.awaited]
            batch = min(len(self._queue) // QUEUED_PER_RESULT, MAX_BATCH)
            if self._stop or len(ready) > (0 if self._is_urgent else batch):
                self._is_urgent &= step.is_blocked
                return {id: self._answers.pop(id) for id in ready}
            if not step.is_blocked:
                self._begin_calls(nursery)
            await self._wait()

    def _begin_calls(self, nursery: trio.Nursery) -> None:
        while self._queue:
            company = self._toolset.company(self._door.issued(self._queue[0].name))
            if self._running and (company != self._company or self._running >= company[1]):
                return
            self._made, self._running, self._company = self._made + 1, self._running + 1, company
            nursery.start_soon(self._answer, self._queue.popleft(), f"{self._id}/{self._made}")

    async def _wait(self) -> None:
        """Until a call or a sleep ends."""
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

    async def _answer(self, request: ProgramCall, id: str) -> None:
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
            await self._door.announce(self._id, id, request, arguments)
            call = await self._door.find(self._toolset, request, arguments, id)
            outcome = await self._toolset.run(call._replace(within=self._id))
        except HostError as error:
            outcome = error
        finally:
            self._door.conclude(self._id, id, outcome)
        return outcome

    def _answer_for(self, request: ProgramCall, outcome: JsonObject | HostError) -> AwaitResult:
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
