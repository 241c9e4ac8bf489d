"""This module passes a server's questions (elicitation and sampling) to the client that called it.

A legacy client is sent a JSON-RPC request while its own request stays open. A modern client is
never sent a request. Its own request ends in an `input_required` result, and the client repeats it
with the answers. The server may be of either kind, and the tool must run only once. So the call to
the server is *held* open between the two requests, and `requestState` is an unguessable name for
the held call.

A shared legacy server on stdio does not say which call a question is for. The host passes such a
question on only if all the calls in flight, and those that have just ended, are one client's.
"""

import json
import math
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import attrs
import trio

from .._calls.caller import Allow, Call, Deny
from .._errors import HostError
from .._json import JsonObject
from .._jsonrpc.codes import INVALID_PARAMS, MISSING_CAPABILITY
from .._jsonrpc.peer import OnProgress
from .._protocol.input_required import question_key
from .._protocol.questions import is_answer
from . import apps
from .account import Account
from .clients import Client, Request
from .messages import ProtocolError, field

# Puts a question to a client, given its method and its params, and returns the answer.
Ask: TypeAlias = Callable[[str, JsonObject], Awaitable[Any]]
# Produces a request's result, given the ways to ask its client and to report progress.
Work: TypeAlias = Callable[[Ask, OnProgress], Awaitable[JsonObject]]

ANSWER_TIMEOUT = 600.0
MAX_HELD_CALLS = 1024
MAX_HELD_FOR_USER = 32


def answerable(capabilities: JsonObject) -> JsonObject:
    """Reduce a client's capabilities to those that the gateway uses: questions and MCP Apps."""
    kept: JsonObject = {"sampling": {}} if isinstance(capabilities.get("sampling"), dict) else {}
    if isinstance(declared := capabilities.get("elicitation"), dict):
        modes = [mode for mode in ("form", "url") if mode in declared] or ["form"]
        kept["elicitation"] = {mode: {} for mode in modes}
    if isinstance(capabilities.get("roots"), dict):
        kept["roots"] = {}
    if apps.is_declared(capabilities):
        kept["extensions"] = {apps.EXTENSION: apps.SETTINGS}
    return kept


@attrs.frozen(slots=False)  # Quicker to make, and each request makes two.
class Relay:
    """Answers one kind of question, elicitation or sampling, by passing it on to a client."""

    capability: JsonObject | None  # What the client declared for that kind, if anything.
    _method: str
    _is_modern: bool
    _ask: Ask

    @classmethod
    def all_for(cls, request: Request, ask: Ask) -> dict[str, "Relay"]:
        """Return the relays to the client of `request`, by the kind of question."""
        declared, is_modern = request.capabilities, request.is_modern
        return {
            "elicitation": cls(declared.get("elicitation"), "elicitation/create", is_modern, ask),
            "sampling": cls(declared.get("sampling"), "sampling/createMessage", is_modern, ask),
        }

    def require(self, mode: str, why: str) -> None:
        """Raise the missing-capability error if a modern client lacks this mode of elicitation."""
        if self._is_modern and mode not in (self.capability or ()):
            data: JsonObject = {"requiredCapabilities": {"elicitation": {mode: {}}}}
            raise ProtocolError(MISSING_CAPABILITY, why, data)

    async def __call__(self, server: str, params: JsonObject) -> JsonObject:
        params = {key: value for key, value in params.items() if key != "task"}
        modes = self.capability
        if modes is None or (modes and params.get("mode", "form") not in modes):
            raise HostError(f"The client that made this call cannot answer {self._method}")
        if params.get("mode") == "url" and not self._is_modern:
            params.setdefault("elicitationId", secrets.token_urlsafe(12))
        with trio.move_on_after(ANSWER_TIMEOUT):
            answer: JsonObject = await self._ask(self._method, params)
            if not is_answer(self._method, answer):
                raise HostError(_not_an_answer(self._method))
            return answer
        raise HostError(f"The client did not answer within {ANSWER_TIMEOUT:g} s")


async def ask_for_consent(elicit: Relay, call: Call) -> Allow | Deny:
    """Ask the client's user, by an elicitation, whether a call may run.

    The gateway cannot leave this to the client. Few clients know that a tool needs a person's
    consent, and in search mode a client does not even see which tool is called.
    """
    tool = call.tool
    what = f"Tool {tool.tool or call.name!r}{f' on server {tool.server!r}' if tool.server else ''}"
    # A call within a program is only denied, so the program can report its earlier calls.
    if not call.within:
        elicit.require("form", f"{what} did not run, as it needs a person's consent")
    question = {
        "mode": "form",
        "message": f"{what} needs your consent to run with {json.dumps(call.arguments)}",
        "requestedSchema": {"type": "object", "properties": {}},
    }
    try:
        if (await elicit(tool.server, question))["action"] == "accept":
            return Allow()
        why = "It was not given"
    except HostError as error:
        why = str(error)
    return Deny(f"{what} did not run, as it needs a person's consent. {why}")


def _not_an_answer(method: str) -> str:
    return f"The client's answer is not a valid result of {method}"


class HeldCalls:
    """The calls of one account that wait for a modern client to return with answers."""

    def __init__(self, account: Account) -> None:
        self._nursery = account.nursery
        self._limit = MAX_HELD_CALLS if account.is_operator else MAX_HELD_FOR_USER
        self._held: dict[str, _HeldCall] = {}  # By `requestState`, the oldest first.

    def may_hold(self, request: Request) -> bool:
        """Whether a request resumes a held call, or is from a modern client that can be asked."""
        return request.is_modern and (
            request.params.get("requestState") is not None
            or bool(request.capabilities.keys() - {"extensions"})
        )

    async def call(self, request: Request, work: Work) -> JsonObject:
        """Return the result of `work`, or an `input_required` result. `may_hold` must be true.

        `work` runs in a task of its own, which can outlast this request.
        """
        if request.params.get("requestState") is not None:
            held = self._resume(request)
        else:
            held = _HeldCall(request)
            self._nursery.start_soon(self._run, request.client, held, work)
        try:
            if (result := await held.next_outcome(request)) is not None:
                return result
            if len(self._held) >= self._limit:
                self._held.pop(next(iter(self._held))).scope.cancel()
            held.state = secrets.token_urlsafe(24)
            held.scope.relative_deadline = ANSWER_TIMEOUT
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
        """Find the held call that `request` repeats, and give it the request's answers."""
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
    """A server's question within a held call, and the client's answer once it has come."""

    request: JsonObject
    answer: object = None
    answered: trio.Event = attrs.field(factory=trio.Event)


class _HeldCall:
    """A call that may span several requests of a modern client. `state` is its `requestState`."""

    def __init__(self, first: Request) -> None:
        self.state = ""
        self.scope = trio.CancelScope()
        self.questions: dict[str, _Question] = {}
        self._first = first
        self._waiting: Request | None = first  # The request that is open now, if any.
        self._used_keys: set[str] = set()
        self._outcome: JsonObject | Exception | None = None
        self._changed = trio.lowlevel.ParkingLot()

    def is_repeated_by(self, request: Request) -> bool:
        """Whether `request` is from the same client, and asks for the same thing as the first."""
        first, again = self._first.params, request.params
        same = (first.get(key) == again.get(key) for key in ("name", "uri", "arguments"))
        return (request.owner, request.method) == (self._first.owner, self._first.method) and all(
            same
        )

    async def run(self, work: Work) -> None:
        try:
            self._outcome = await work(self._ask, self._report_progress)
        except Exception as error:
            self._outcome = error
        self._changed.unpark_all()

    async def next_outcome(self, request: Request) -> JsonObject | None:
        """Wait for the call's result, or return None as soon as the call has open questions."""
        self._waiting = request
        self._first.send = request.send  # The server's logs are sent through the first request.
        try:
            while self._outcome is None and not self.questions:
                await self._changed.park()
        finally:
            self._waiting = None
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def take(self, answers: JsonObject) -> None:
        """Deliver the client's answers. A question without an answer stays open, to ask again."""
        answered = answers.keys() & self.questions.keys()
        for key in answered:
            if not is_answer(method := self.questions[key].request["method"], answers[key]):
                raise ProtocolError(INVALID_PARAMS, _not_an_answer(method))
        for key in answered:
            question = self.questions.pop(key)
            question.answer = answers[key]
            question.answered.set()

    async def _ask(self, method: str, params: JsonObject) -> object:
        # Use the server's own key unless it was used before, when an old answer could match it.
        key, number = question_key.get(), len(self._used_keys)
        while not key or key in self._used_keys:
            key = f"question-{(number := number + 1)}"
        self._used_keys.add(key)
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
