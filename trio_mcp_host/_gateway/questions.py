"""Putting a server's questions to the client whose call drew them.

A legacy client is asked in a request of ours, while its own stays open. A modern client is never
sent a request: its own ends in an `input_required` result, and it comes again with the answer. The
server may be of either era and the tool must run once, so the call to the server is held open in
between, and `requestState` is an unguessable name for it.
"""

import itertools
import json
import math
import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import trio

from .._concurrency import preload
from .._errors import CallError, HostError
from .._facade.host import Host
from .._failure import Failure
from .._json import JsonObject, dump
from .._jsonrpc.codes import INVALID_PARAMS
from .._protocol.questions import is_answer
from .._tools.info import ToolInfo
from .clients import Client, Request
from .messages import ProtocolError, field

if TYPE_CHECKING:
    import mcp_types

# Makes the call, given the keyword arguments that `Host.call_tool` takes for one caller.
Work: TypeAlias = Callable[[dict[str, Any]], Awaitable[JsonObject]]
Ask: TypeAlias = Callable[[str, JsonObject], Awaitable[object]]

ANSWER_PATIENCE = 600.0
MAX_HELD_CALLS = 1024

_ELICITATION = "elicitation/create"
_SAMPLING = "sampling/createMessage"


def answerable(capabilities: JsonObject) -> JsonObject:
    """The questions that a client can answer. It is all that is kept of what it declares."""
    kept: JsonObject = {"sampling": {}} if isinstance(capabilities.get("sampling"), dict) else {}
    if isinstance(declared := capabilities.get("elicitation"), dict):
        modes = [mode for mode in ("form", "url") if mode in declared] or ["form"]
        kept["elicitation"] = {mode: {} for mode in modes}
    return kept


async def call_tool(
    host: Host, tool: ToolInfo, arguments: JsonObject, caller: dict[str, Any]
) -> "mcp_types.CallToolResult":
    """If the tool needs a person, ask first: few clients would know to, and none in a search."""
    if tool.needs_a_person:
        await preload("mcp_types")
        import mcp_types

        what = f"Tool {tool.tool!r} on server {tool.server!r}"
        question = mcp_types.ElicitRequestFormParams(
            message=f"{what} needs your consent to run with {json.dumps(arguments)}",
            requested_schema={"type": "object", "properties": {}},
        )
        try:
            if (await caller["on_elicitation"](tool.server, dump(question)))["action"] != "accept":
                raise HostError("It was not given")
        except HostError as error:
            failure = Failure(kind="blocked", cause=f"it needs a person's consent. {error}")
            message = f"{what} did not run, as {failure}"
            raise CallError(message, may_have_run=False, failure=failure) from None
    return await host.call_tool(tool.name, arguments, **caller)


@attrs.frozen
class _Callback:
    """Equal for all of one client's calls, so that a question traced to any of them is its."""

    client: object
    _method: str
    _request: Request = attrs.field(eq=False)
    _ask: Ask = attrs.field(eq=False)

    @property
    def capability(self) -> JsonObject | None:
        return self._request.capabilities.get(self._method.partition("/")[0])

    async def __call__(self, server: str, question: JsonObject) -> object:
        params = dict(question)
        params.pop("task", None)
        modes = self.capability
        if modes is None or (modes and params.get("mode", "form") not in modes):
            raise HostError(f"The client that made this call cannot answer {self._method}")
        if params.get("mode") == "url" and not self._request.is_modern:
            params.setdefault("elicitationId", secrets.token_urlsafe(12))
        with trio.move_on_after(ANSWER_PATIENCE):
            answer = await self._ask(self._method, params)
            if problem := _problem_with(self._method, answer):
                raise HostError(problem)
            return answer
        raise HostError(f"The client did not answer within {ANSWER_PATIENCE:g} s")


def _problem_with(method: str, answer: object) -> str | None:
    name = "CreateMessageResult" if method == _SAMPLING else "ElicitResult"
    return None if is_answer(method, answer) else f"The client's answer is not a valid {name}"


def _for_caller(request: Request, asked: object, ask: Ask, on_progress: object) -> dict[str, Any]:
    return {
        "meta": request.meta_for_server or None,
        "on_progress": on_progress if request.wants_progress else None,
        "on_elicitation": _Callback(asked, _ELICITATION, request, ask),
        "on_sampling": _Callback(asked, _SAMPLING, request, ask),
    }


class Questions:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._held: dict[str, _HeldCall] = {}  # Those that wait for their client to come again.

    async def call(self, request: Request, work: Work) -> JsonObject:
        """The result of `work`, or for a modern client the questions that it has come to."""
        if request.is_modern and request.params.get("requestState") is not None:
            held = self._resume(request)
        elif request.is_modern and request.capabilities:
            held = _HeldCall(request)
            self._nursery.start_soon(self._run, request.client, held, work)
        else:

            async def ask(method: str, params: JsonObject) -> object:
                return await request.client.ask(request.send, method, params)

            return await work(_for_caller(request, request.client, ask, request.report_progress))
        try:
            if (result := await held.next_outcome(request)) is not None:
                return result
            if len(self._held) >= MAX_HELD_CALLS:
                self._held.pop(next(iter(self._held))).scope.cancel()
            held.state = secrets.token_urlsafe(24)
            held.scope.relative_deadline = ANSWER_PATIENCE
            self._held[held.state] = held
            asked = {key: question.request for key, question in held.questions.items()}
            return {
                "resultType": "input_required",
                "inputRequests": asked,
                "requestState": held.state,
            }
        finally:
            if held.state not in self._held:
                held.scope.cancel()

    def _resume(self, request: Request) -> "_HeldCall":
        held = self._held.get(field(request.params, "requestState", str))
        if held is None or not held.is_repeated_by(request):
            problem = "The requestState is not this request's, has been used, or has expired"
            raise ProtocolError(INVALID_PARAMS, problem)
        held.take(field(request.params, "inputResponses", dict, {}))
        del self._held[held.state]
        held.scope.deadline = math.inf
        return held

    async def _run(self, client: Client, held: "_HeldCall", work: Work) -> None:
        client.held_calls.add(held.scope)
        try:
            with held.scope:
                await held.run(work)
                await trio.sleep_forever()  # The outcome is kept until it is collected.
        finally:
            self._held.pop(held.state, None)
            client.held_calls.remove(held.scope)


@attrs.define
class _Question:
    request: JsonObject
    answer: object = None
    answered: trio.Event = attrs.field(factory=trio.Event)


class _HeldCall:
    def __init__(self, first: Request) -> None:
        self.state = ""
        self.scope = trio.CancelScope()
        self.questions: dict[str, _Question] = {}
        self._first = first
        self._waiting: Request | None = first
        self._keys = itertools.count(1)
        self._outcome: JsonObject | Exception | None = None
        self._changed = trio.lowlevel.ParkingLot()

    def is_repeated_by(self, request: Request) -> bool:
        first, again = self._first.params, request.params
        same = (first.get(key) == again.get(key) for key in ("name", "uri", "arguments"))
        return request.method == self._first.method and all(same)

    async def run(self, work: Work) -> None:
        try:
            caller = _for_caller(self._first, self._first.client, self._ask, self._report_progress)
            self._outcome = await work(caller)
        except Exception as error:
            self._outcome = error
        self._changed.unpark_all()

    async def next_outcome(self, request: Request) -> JsonObject | None:
        """The call's result, or `None` once it has questions."""
        self._waiting = request
        try:
            while self._outcome is None and not self.questions:
                await self._changed.park()
        finally:
            self._waiting = None
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def take(self, answers: JsonObject) -> None:
        """A question that has no answer here stays open, and is asked again."""
        answered = answers.keys() & self.questions.keys()
        for key in answered:
            if problem := _problem_with(self.questions[key].request["method"], answers[key]):
                raise ProtocolError(INVALID_PARAMS, problem)
        for key in answered:
            question = self.questions.pop(key)
            question.answer = answers[key]
            question.answered.set()

    async def _ask(self, method: str, params: JsonObject) -> object:
        key = f"question-{next(self._keys)}"
        question = self.questions[key] = _Question({"method": method, "params": params})
        self._changed.unpark_all()
        try:
            await question.answered.wait()
        finally:
            self.questions.pop(key, None)
        return question.answer

    async def _report_progress(self, *report: Any) -> None:
        if self._waiting:
            await self._waiting.report_progress(*report)
