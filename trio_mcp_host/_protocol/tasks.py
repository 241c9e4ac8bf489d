"""This module follows a tool call that the server runs as a task, so the caller sees one call.

There are two forms. With the tasks extension, a modern server may answer any call with a task, and
`tasks/get` returns its questions and its result. In revision 2025-11-25 the client asks for a task,
`tasks/result` waits for the end, and the server asks questions in requests of its own.

The status is polled at the interval that the server names, kept between 0.05 s and 60 s. Each
answer counts as activity for the idle timeout.
"""

import collections
import math

import attrs
import trio

from .._json import JsonObject
from .._jsonrpc.failures import ConnectionLost, ErrorReply, Fault, Silence
from . import repair
from .input_required import MAX_INPUT_ROUNDS, Rounds
from .origin import Origin
from .session import Session

DEFAULT_INTERVAL = 1.0
SHORTEST_INTERVAL = 0.05
LONGEST_INTERVAL = 60.0
MAX_FAILED_POLLS = 8
MAX_PROGRESS_BACKLOG = 256
_ENDED = ("completed", "failed", "cancelled")


class Task:
    """One call that the server runs as a task. This is not a Trio task."""

    def __init__(self, session: Session, origin: Origin) -> None:
        self.id = ""
        self._session = session
        self.origin = origin
        # The caller's `_meta` and its progress token belong to the call, and not to each poll.
        self._poller = attrs.evolve(origin, meta=None, on_progress=None)
        self._status: object = None
        self._interval = DEFAULT_INTERVAL
        self._pause = trio.CancelScope()
        self._answered: set[str] = set()
        self._progress = collections.deque[tuple[float, float | None, str | None]](
            maxlen=MAX_PROGRESS_BACKLOG
        )
        self._status_message: object = None
        self._status_messages = 0
        self._sends_progress = False

    def on_notification(self, method: str, params: JsonObject) -> None:
        """Take a legacy server's progress or status notification, if it is for this task."""
        if method == "notifications/tasks/status" and params.get("taskId") == self.id:
            self._note_status_message(params)
            if params.get("status") != self._status:
                self._pause.cancel()
        elif method == "notifications/progress" and params.get("progressToken") == self.token:
            done, total, text = (params.get(key) for key in ("progress", "total", "message"))
            if isinstance(done, int | float):
                total = total if isinstance(total, int | float) else None
                self._progress.append((done, total, text if isinstance(text, str) else None))
                self._sends_progress = True

    @property
    def token(self) -> str:
        """The progress token that a legacy server uses throughout the task."""
        return f"task-{id(self):x}"

    def cancel(self) -> None:
        """Tell the server to cancel the task, unless the task has ended."""
        if self.id and self._status not in _ENDED:
            self._status = "cancelled"
            # Send it in the caller's context, so that an `auth` object picks the caller's token
            # even when the host is the one that cancels.
            context = self.origin.task.context.copy()
            context.run(self._session.link.send_and_forget, "tasks/cancel", {"taskId": self.id})

    async def begin(self, params: JsonObject) -> JsonObject:
        """Call a tool that a legacy server will run only as a task."""
        meta = {**(self.origin.meta or {}), "progressToken": self.token}
        # With an idle timeout, the peer would set its own progress token, which is valid only until
        # the first reply. So the timeout is applied here instead.
        first = attrs.evolve(self._poller, idle=math.inf, meta=meta)
        with trio.move_on_after(self.origin.idle) as waiting:
            result = await self._session.request("tools/call", params | {"task": {}}, first)
        if waiting.cancelled_caught:
            cause = f"it did not begin the task within {self.origin.idle:g} s"
            raise Silence(f"{cause} (CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT)", kind="idle-timeout")
        if result.get("resultType") == "task":
            return await self.follow(result)
        return await self.follow(result["task"]) if repair.dig(result, "task", "status") else result

    async def follow(self, state: JsonObject) -> JsonObject:
        """Poll the task that `state` describes, and return the call's result.

        If this raises or is cancelled, the server is told to cancel the task.
        """
        if not isinstance(state.get("taskId"), str):
            raise Fault("it began a task with no id")
        self.id = state["taskId"]
        self._session.tasks.add(self)
        try:
            await self._record_state(state)
            while not (self._status in _ENDED or self._status == "input_required"):
                await self._wait()
                state = await self._poll()
            finish = self._finish(state) if self._session.link.is_modern else self._finish_legacy()
            return await finish
        except Fault as fault:
            raise fault.for_request(may_have_run=True) from None
        finally:
            self.cancel()
            self._session.questions.origin_left(self._poller, answered=False)
            self._session.tasks.discard(self)

    async def _finish(self, state: JsonObject) -> JsonObject:
        """Answer a modern task's questions until it ends, and return its result."""
        if not state.keys() & {"inputRequests", "result", "error"}:
            state = await self._poll()  # The first reply may have only the status.
        while self._status not in _ENDED:
            await self._answer(state.get("inputRequests"))
            await self._wait()
            state = await self._poll()
        result, error = state.get("result"), state.get("error")
        if self._status == "completed" and isinstance(result, dict):
            return result
        if isinstance(error, dict) and type(error.get("code")) is int:
            raise ErrorReply(str(error.get("message")), error["code"], error.get("data"))
        raise self._no_result()

    async def _finish_legacy(self) -> JsonObject:
        """Return a legacy task's result, for which `tasks/result` waits."""
        if self._status == "cancelled":
            raise self._no_result()
        if self._status == "input_required":
            self._poller.idle = math.inf  # The reply may take as long as a person does.
        result = await self._send("tasks/result")
        if self._status == "failed":
            return result | {"isError": True}
        self._status = "completed"
        return result

    def _no_result(self) -> Fault:
        reason = f": {self._status_message}" if self._status_message else ""
        return Fault(f"its task ended as {self._status}, with no result{reason}")

    async def _answer(self, requests: object) -> None:
        given = requests.items() if isinstance(requests, dict) else ()
        if new := {key: request for key, request in given if key not in self._answered}:
            self._answered.update(new)
            if len(self._answered) > MAX_INPUT_ROUNDS**2:
                raise Fault(f"its task is over the limit of {MAX_INPUT_ROUNDS**2} questions")
            answers = await Rounds(self._session.questions, self.origin).ask(new)
            await self._send("tasks/update", inputResponses=answers)

    async def _wait(self) -> None:
        """Wait for the next poll. A new status or a lost connection ends the wait early."""
        with self._pause, trio.move_on_after(self._interval):
            await self._session.peer.closed.wait()
        self._pause = trio.CancelScope()

    async def _poll(self) -> JsonObject:
        state = await self._send("tasks/get")
        await self._record_state(state)
        return state

    async def _record_state(self, state: JsonObject) -> None:
        """Record a polled state, and pass any progress on to the caller."""
        self._status = state.get("status")
        if self._status not in ("working", "input_required", *_ENDED):
            raise Fault(f"its task has the status {self._status!r}, which we do not know")
        if asked := repair.milliseconds(state.get("pollIntervalMs", state.get("pollInterval"))):
            self._interval = min(max(asked / 1000, SHORTEST_INTERVAL), LONGEST_INTERVAL)
        self._note_status_message(state)
        while self._progress and self.origin.on_progress:
            await self.origin.on_progress(*self._progress.popleft())

    def _note_status_message(self, state: JsonObject) -> None:
        """Where a server sends no progress, each new status message counts as a step."""
        text = state.get("statusMessage")
        if isinstance(text, str) and text != self._status_message:
            self._status_message = text
            self._status_messages += 1
            if not self._sends_progress:
                self._progress.append((self._status_messages, None, text))

    async def _send(self, method: str, **params: object) -> JsonObject:
        """Send a request about the task, with retries, on this connection or the next.

        Unlike the call itself, these requests are safe to repeat.
        """
        failures = 0
        while True:
            try:
                return await self._session.link.send(
                    method, {"taskId": self.id, **params}, self._poller
                )
            except Fault as fault:
                failures += 1
                is_drop = fault.kind == "disconnected" or isinstance(fault, ConnectionLost)
                may_pass = fault.transient or is_drop
                if not may_pass or fault.kind in ("auth", "closed") or failures == MAX_FAILED_POLLS:
                    raise
                if not self._session.peer.lost:
                    await trio.sleep(max(fault.retry_after or 0, self._interval * failures))
                elif self.origin.next_session:
                    self._session.tasks.discard(self)
                    self._session = await self.origin.next_session()
                    self._session.tasks.add(self)
                else:
                    raise
