"""What a server may ask of the application: roots, elicitation and sampling.

A capability is declared only if it is served.
"""

import abc
import contextlib
import logging
import math
import os
import re
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextvars import Context, copy_context
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .._concurrency import context_key, preload
from .._config.options import HostOptions, OnElicitation, OnSampling
from .._errors import HostError
from .._json import JsonObject
from .._jsonrpc.codes import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND
from .._jsonrpc.failures import ErrorReply
from .._jsonrpc.peer import OnProgress, Peer
from . import repair
from .envelope import PREFIX

if TYPE_CHECKING:
    from .session import Session

logger = logging.getLogger("trio_mcp_host")

REFUSED = -1  # As in the specification's example of a user who rejects sampling.
MAX_OPEN_QUESTIONS = 64
_TOO_MANY = f"The client is closing, or at its limit of {MAX_OPEN_QUESTIONS} open requests"
_CAPABILITIES: dict[str, JsonObject] = {"sampling": {}, "elicitation": {"form": {}, "url": {}}}
_OPTIONS = {"elicitation/create": "on_elicitation", "sampling/createMessage": "on_sampling"}
_WEB_URL = re.compile(r"https?://[^\x00-\x20\x7f/?#\\]+([/?#][^\x00-\x1f\x7f]*)?", re.IGNORECASE)


@attrs.define(eq=False)
class Caller:
    """Whoever makes a request. Its callbacks take the place of the host's.

    `next_session` waits for the server's next connection, on which a long-running task is
    followed if this one drops.
    """

    user: Hashable = None  # Calls with the same one take turns with others for a connection.
    idle: float = math.inf
    meta: Mapping[str, Any] | None = None
    on_progress: OnProgress | None = None
    on_elicitation: "OnElicitation | None" = None
    on_sampling: "OnSampling | None" = None
    next_session: "Callable[[], Awaitable[Session]] | None" = None
    task: trio.lowlevel.Task = attrs.field(init=False, factory=trio.lowlevel.current_task)
    # As the call began. Its task may since have gone on to work for another user.
    context: Context = attrs.field(init=False, factory=copy_context)


class Relay(abc.ABC):
    """A callback that passes questions on to another client, and so answers what that one can."""

    @property
    @abc.abstractmethod
    def capability(self) -> JsonObject | None: ...


@attrs.define(eq=False)
class _Question:
    """A request from a legacy server, and the callers whose requests it may belong to."""

    callers: set[Caller]
    scope: trio.CancelScope = attrs.field(factory=trio.CancelScope)


def is_web_url(url: object) -> bool:
    """Whether a person may be sent there. Another scheme could run code, or open a local file.

    A browser ends the host at a backslash, and so would go to another than the one that is shown.
    """
    return isinstance(url, str) and bool(_WEB_URL.fullmatch(url))


class Questions:
    def __init__(self, server: str, options: HostOptions, cwd: Path, peer: Peer) -> None:
        self._server = server
        self._options = options
        self._cwd = cwd
        self._peer = peer
        self._open: dict[object, _Question] = {}

    def capabilities(self, caller: Caller | None) -> JsonObject:
        offered: JsonObject = {}
        for name, whole in _CAPABILITIES.items():
            if callback := self._callback(f"on_{name}", caller):
                part = callback.capability if isinstance(callback, Relay) else whole
                if part is not None:
                    offered[name] = part
        if self._options.roots is not None:
            offered["roots"] = {"listChanged": True}
        return offered

    def _callback(self, option: str, caller: Caller | None) -> Any:
        return getattr(caller, option, None) or getattr(self._options, option)

    async def answer(self, method: object, params: object, caller: Caller | None) -> JsonObject:
        """The result of one question. Raises `ErrorReply` to refuse it."""
        await preload("mcp_types")
        import mcp_types

        if method == "roots/list" and self._options.roots is not None:
            roots = (self._cwd / os.path.expanduser(root) for root in self._options.roots)  # noqa: ASYNC240
            paths = (Path(os.path.normpath(root)) for root in roots)  # noqa: ASYNC240
            return {"roots": [{"uri": path.as_uri(), "name": path.name} for path in paths]}
        option = _OPTIONS.get(str(method))
        if not option and method != "roots/list":
            raise ErrorReply("Method not found", METHOD_NOT_FOUND)
        if not option or not (callback := self._callback(option, caller)):
            raise ErrorReply(f"The client does not offer {method}", INVALID_REQUEST)
        question = _read_question(option, params)
        try:
            given = await callback(self._server, question)
            if option == "on_sampling":
                return repair.dump(mcp_types.CreateMessageResult.model_validate(given))
            answer = repair.dump(mcp_types.ElicitResult.model_validate(given))
        except Exception as error:
            if type(error) is HostError:  # The way to refuse. Its subclasses are failures.
                raise ErrorReply(str(error), REFUSED) from None
            # The exception's text is the application's, and none of the server's business.
            logger.exception("the %s callback failed for server %r", option, self._server)
            raise ErrorReply(f"{option} failed", INTERNAL_ERROR) from None
        if answer["action"] == "accept" and question.mode == "form":
            answer["content"] = _defaults(question.requested_schema) | answer.get("content", {})
        return answer

    # A legacy server asks in requests of its own. Each is answered in a task of the connection's.

    def start(
        self,
        nursery: trio.Nursery | None,
        request: object,
        method: str,
        params: JsonObject,
        callers: Mapping[int, Caller],
        absent: Sequence[Caller],
    ) -> None:
        """`callers` has our open requests that the question may belong to, by id.

        Only if they are one caller's is it answered for that caller: by its callback, in its
        context variables, and with its idle timeout suspended. It may also belong to one of the
        `absent`, who have no request open, and then no other user may be asked.
        """
        if not nursery or len(self._open) >= MAX_OPEN_QUESTIONS:
            self._peer.answer(request, ErrorReply(_TOO_MANY, INTERNAL_ERROR))
        elif request not in self._open:
            self._open[request] = _Question(set(callers.values() if method in _OPTIONS else ()))
            option, present = _OPTIONS.get(method, ""), list(callers.values())
            is_traced = _are_one(present, option) and all(
                _are_alike(present[0], other, option) for other in absent
            )
            owner = callers if is_traced else {}
            contexts = [caller.task.context for caller in owner.values()]
            context = _in_common(contexts, nursery.parent_task.context)
            context.run(nursery.start_soon, self._reply, request, method, params, owner)

    async def _reply(
        self, request: object, method: str, params: JsonObject, owner: Mapping[int, Caller]
    ) -> None:
        question = self._open[request]
        outcome: JsonObject | ErrorReply = ErrorReply("The call was cancelled", INTERNAL_ERROR)
        try:
            with question.scope, self._peer.idle.paused(list(owner)):
                outcome = await self.answer(method, params, next(iter(owner.values()), None))
                if task := repair.dig(params, "_meta", related := f"{PREFIX}related-task"):
                    outcome["_meta"] = outcome.get("_meta", {}) | {related: task}
        except ErrorReply as refusal:
            outcome = refusal
        if self._open.get(request) is question:
            del self._open[request]
            self._peer.answer(request, outcome)

    def withdraw(self, request: object) -> None:
        """The server has cancelled its question, and expects no answer."""
        if isinstance(request, int | float | str) and request in self._open:
            self._open.pop(request).scope.cancel()

    def caller_left(self, caller: Caller, *, answered: bool) -> None:
        """Cancel each question that can no longer belong to any call.

        A tool may ask, and return without waiting. The host's callback may then finish, but a
        caller's own never outlives the call.
        """
        for question in self._open.values():
            if caller in question.callers:
                question.callers.remove(caller)
                may_finish = answered and not (caller.on_elicitation or caller.on_sampling)
                if not question.callers and not may_finish:
                    question.scope.cancel()


def _are_one(callers: list[Caller], option: str) -> bool:
    """Calls that bring the same callback of their own count as one caller's."""
    if not (option and callers):
        return False
    first = getattr(callers[0], option)
    return all(c is callers[0] or (first and getattr(c, option) == first) for c in callers)


def _are_alike(one: Caller, other: Caller, option: str) -> bool:
    """Whether the application could not tell which of the two a question is put to."""
    same_context = context_key(one.context) == context_key(other.context)
    return same_context and getattr(one, option) == getattr(other, option)


def _in_common(contexts: list[Context], hosts: Context) -> Context:
    """The variables on which all agree, since two users may bring the same function."""
    if len(contexts) <= 1:
        return (contexts[0] if contexts else hosts).copy()
    common = hosts.copy()
    for variable, value in contexts[0].items():
        if all(variable in other and other[variable] is value for other in contexts):
            common.run(variable.set, value)
    return common


def _read_question(option: str, params: object) -> Any:
    import mcp_types

    model: Any = mcp_types.ElicitRequestFormParams
    if option == "on_sampling":
        model = mcp_types.CreateMessageRequestParams
        if repair.dig(params, "tools") or repair.dig(params, "toolChoice"):
            raise ErrorReply("Sampling with tools was not offered", INVALID_PARAMS)
    elif repair.dig(params, "mode") == "url":
        model = mcp_types.ElicitRequestURLParams
        if not is_web_url(repair.dig(params, "url")):
            raise ErrorReply("The URL must be http or https", INVALID_PARAMS)
    fields = repair.dig(params, "requestedSchema", "properties") or {}
    if isinstance(fields, dict) and all(isinstance(field, dict) for field in fields.values()):
        with contextlib.suppress(ValueError):
            return model.model_validate(params)
    raise ErrorReply("Invalid request parameters", INVALID_PARAMS)


def _defaults(schema: JsonObject) -> JsonObject:
    import mcp_types

    defaults: JsonObject = {}
    for name, field in (schema.get("properties") or {}).items():
        if (default := field.get("default")) is not None:
            with contextlib.suppress(ValueError):  # Not a value that a form can hold.
                filled = mcp_types.ElicitResult(action="accept", content={name: default})
                defaults |= filled.content or {}
    return defaults
