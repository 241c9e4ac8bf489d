"""This module answers a server's questions: its requests for roots, elicitation and sampling.

The hard part is to know whose question it is, because one user must never be shown another user's
question. A modern server asks inside its reply, so the caller is known. A legacy server asks in a
request of its own. On HTTP that usually arrives on the response to one of our requests, which again
identifies the caller.

Any other question could belong to any request that is in flight, that was cancelled in the last 30
s, or that returned in the last 5 s. If all of those requests are one user's, the question is
*traced* to that user, and sees only the context variables on which they all agree. A request that
had a question answered does not count once it has returned, so that users can be asked one after
another.

A question that is not traced goes to the host's own callback, in the host's context, and suspends
no idle timeout. It is cancelled once all the calls that it could belong to are cancelled.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from contextvars import Context

import attrs
import trio

from .._context import context_key
from .._errors import HostError
from .._json import JsonObject
from .._jsonrpc.codes import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND
from .._jsonrpc.failures import ErrorReply
from . import repair, shapes
from .departed import Departed, Sender
from .envelope import PREFIX
from .link import Link
from .origin import Origin
from .roots import list_roots

logger = logging.getLogger("trio_mcp_host")

REFUSED = -1  # As in the specification's example of a user who rejects sampling.
MAX_OPEN_QUESTIONS = 64
ASKS_AFTER_CANCEL = 30.0  # How long a server may still be at work on a request that was cancelled.
ASKS_AFTER_REPLY = 5.0  # How long a tool that has returned may still ask.

_TOO_MANY = f"The client is closing, or at its limit of {MAX_OPEN_QUESTIONS} open requests"
_NEVER_ASK_LATE = frozenset(
    "completion/complete prompts/list resources/list resources/templates/list skills/list".split()
)
_KINDS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling"}
_ANSWERS = {"elicitation": shapes.ELICITATION_ANSWER, "sampling": shapes.SAMPLING_ANSWER}
_WEB_URL = re.compile(r"https?://[^\x00-\x20\x7f/?#\\]+([/?#][^\x00-\x1f\x7f]*)?", re.IGNORECASE)


@attrs.define(eq=False, repr=False)
class _OpenQuestion:
    """A question from a legacy server that has not been answered yet."""

    origins: set[Origin]  # The origins of the requests in flight that it may belong to.
    traced_to: Mapping[int, Origin]  # Those requests by id, if it was traced to their user.
    is_certain: bool  # It can belong to only one request.
    scope: trio.CancelScope = attrs.field(factory=trio.CancelScope)


def is_web_url(url: object) -> bool:
    """Whether a person may be sent to `url`. Another scheme could run code or open a local file.

    A backslash in the host is refused too. A browser ends the host there, and so would visit a
    different site from the one that the person is shown.
    """
    return isinstance(url, str) and bool(_WEB_URL.fullmatch(url))


def is_answer(method: str, answer: object) -> bool:
    """Whether `answer` is a valid result of a server's question."""
    if method == "roots/list":
        roots = repair.dig(answer, "roots")
        return isinstance(roots, list) and all(type(repair.dig(r, "uri")) is str for r in roots)
    try:
        _ANSWERS[_KINDS[method]](answer)
    except ValueError:
        return False
    return True


class ServerQuestions:
    """Answers the questions that come on one connection."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._peer = link.peer
        self._server = link.endpoint.config.name
        self._open: dict[object, _OpenQuestion] = {}
        self._cancelled = Departed(ASKS_AFTER_CANCEL)
        self._answered = Departed(ASKS_AFTER_REPLY)
        # The ids of requests in flight that have had a question answered.
        self._waited_for_answer: set[int] = set()
        self._is_declared = any(map(link.answerer, _ANSWERS))  # Whether the handshake offered any.

    async def answer(self, method: object, params: object, origin: Origin | None) -> JsonObject:
        """Answer one question for `origin`, or for the host. Raises `ErrorReply` to refuse it."""
        await trio.lowlevel.checkpoint()
        if method == "roots/list":
            return await self._roots(origin)
        if not (kind := _KINDS.get(str(method))):
            raise ErrorReply("Method not found", METHOD_NOT_FOUND)
        if not (answerer := self._link.answerer(kind, origin)):
            raise ErrorReply(f"The client does not offer {method}", INVALID_REQUEST)
        question = _read_question(kind, params)
        if answerer.capability is None:
            raise ErrorReply(f"The client that made this call cannot answer {method}", REFUSED)
        defaults = _defaults(question) if kind == "elicitation" else None
        try:
            answer = _ANSWERS[kind](await answerer(self._server, question))
        except Exception as error:
            # A plain `HostError` is a refusal. A subclass is a failure.
            if type(error) is HostError:
                raise ErrorReply(str(error), REFUSED) from None
            # The exception's text may be private, so the server does not get it.
            logger.exception("the on_%s callback failed for server %r", kind, self._server)
            raise ErrorReply(f"on_{kind} failed", INTERNAL_ERROR) from None
        if defaults is not None and answer["action"] == "accept":
            answer["content"] = defaults | answer.get("content", {})
        return answer

    async def _roots(self, origin: Origin | None) -> JsonObject:
        """Return the gateway client's roots or, if it has none, the host's."""
        link, answer = self._link, None
        if answerer := link.answerer("roots", origin):
            link.roots_uptake.note_question()
            try:
                answer = await answerer(self._server, {})
            except HostError as error:
                raise ErrorReply(str(error), REFUSED) from None
            finally:
                link.roots_uptake.note_answer()
        if link.options.roots is not None and not (answer and answer["roots"]):
            return list_roots(link.endpoint.settings.cwd, link.options.roots)
        if answer is None:
            raise ErrorReply("The client does not offer roots/list", INVALID_REQUEST)
        return answer

    # A legacy server asks in requests of its own. Each is answered in a task of the connection's.

    def start(
        self,
        request: object,
        method: str,
        params: JsonObject,
        reply_to: int | None,
        polling: Sequence[Origin],
    ) -> None:
        """Work out whose a legacy server's question is, and start a task that answers it.

        `reply_to` is our request on whose response the question came, if known. `polling` has the
        origin of the long-running task that the question names, if any.

        A traced question is answered by the answerer of a request in flight, in that user's context
        variables. The idle timeouts of that user's requests are suspended meanwhile.
        """
        nursery = self._link.nursery
        if not nursery or len(self._open) >= MAX_OPEN_QUESTIONS:
            self._peer.answer(request, ErrorReply(_TOO_MANY, INTERNAL_ERROR))
            return
        if request in self._open:
            return
        numbers = [] if method not in _KINDS else [reply_to] if reply_to else self._peer.awaited()
        owners = {number: self._peer.owner_of(number) for number in numbers}
        in_flight = {number: who for number, who in owners.items() if isinstance(who, Origin)}
        present = list(in_flight.values())
        absent = self._absent(reply_to, polling) if present else None
        context = nursery.parent_task.context.copy()
        if absent is not None and _have_one_user([*present, *absent]):
            context = _common_context(present, absent, context)
        else:
            in_flight = {}
        is_certain = len(in_flight) == 1 and not absent
        question = self._open[request] = _OpenQuestion(set(present), in_flight, is_certain)
        context.run(nursery.start_soon, self._reply, request, method, params, question)

    def _absent(self, reply_to: int | None, polling: Sequence[Origin]) -> list[Sender] | None:
        """Return who else, with no request in flight, a question could belong to.

        `None` means that it could be anybody.
        """
        senders = [Sender(origin.user, origin.context) for origin in polling]
        for departed in () if reply_to else (self._cancelled, self._answered):
            if (remembered := departed.senders()) is None:
                return None
            senders += remembered
        return senders

    async def _reply(
        self, request: object, method: str, params: JsonObject, question: _OpenQuestion
    ) -> None:
        outcome: JsonObject | ErrorReply = ErrorReply("The call was cancelled", INTERNAL_ERROR)
        try:
            with question.scope, self._peer.idle.paused(list(question.traced_to)):
                origin = next(iter(question.traced_to.values()), None)
                outcome = await self.answer(method, params, origin)
                if task := repair.dig(params, "_meta", related := f"{PREFIX}related-task"):
                    outcome["_meta"] = outcome.get("_meta", {}) | {related: task}
        except ErrorReply as refusal:
            outcome = refusal
        if self._open.get(request) is question:
            del self._open[request]
            self._peer.answer(request, outcome)
            if question.is_certain:
                waited = self._waited_for_answer.union(question.traced_to)
                self._waited_for_answer = set(filter(self._peer.awaits, waited))

    def withdraw(self, request: object) -> None:
        """The server has cancelled its question, and expects no answer."""
        if isinstance(request, int | float | str) and request in self._open:
            self._open.pop(request).scope.cancel()

    def origin_left(self, origin: Origin, *, answered: bool) -> None:
        """Cancel each question that can no longer belong to any call.

        A tool may ask, and return without waiting. The host's callback may then finish, but an
        origin's own answerer never outlives the call.
        """
        for question in self._open.values():
            if origin in question.origins:
                question.origins.remove(origin)
                if not question.origins and (origin.answerers or not answered):
                    question.scope.cancel()

    # Requests that have ended, and may still lead to a question

    def start_forgetting(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._cancelled.forget_expired)
        nursery.start_soon(self._answered.forget_expired)

    def note_ended(self, request: int, method: str, origin: Origin, *, abandoned: bool) -> None:
        """Remember the sender of a request that has ended, if it may still lead to a question."""
        # A tool that waited for one answer is taken to wait for all its answers, so it will not ask
        # after returning. Nor will a listing.
        is_done = request in self._waited_for_answer or method in _NEVER_ASK_LATE
        if abandoned:
            self._cancelled.add(request, Sender(origin.user, origin.context))
        elif is_done:
            return
        elif self._is_declared or origin.answerers:
            self._answered.add_or_renew(request, Sender(origin.user, origin.context))
        else:  # No callback was offered, so a question is unlikely. Keep only the cheap record.
            self._answered.add_unknown()

    def note_late_reply(self, request: int) -> None:
        """A cancelled request was answered after all, so the shorter wait now applies to it."""
        if sender := self._cancelled.pop(request):
            self._answered.add_or_renew(request, sender)


def _have_one_user(senders: Sequence[Origin | Sender]) -> bool:
    return all(other.user == senders[0].user for other in senders[1:])


def _common_context(present: list[Origin], absent: list[Sender], hosts: Context) -> Context:
    """Return a context with the variables on which all the requests agree.

    Any other variable keeps its value from `hosts`, which is a copy of the host's context.
    """
    first, *others = present
    began = context_key(first.context)
    disputed = {
        variable for sender in absent for variable, _ in began ^ context_key(sender.context)
    }
    if not (others or disputed):
        return first.task.context.copy()
    contexts = [other.task.context for other in others]
    for variable, value in first.task.context.items():
        agree = (variable in theirs and _is_same(value, theirs[variable]) for theirs in contexts)
        if variable not in disputed and all(agree):
            hosts.run(variable.set, value)
    return hosts


def _is_same(one: object, other: object) -> bool:
    """Compare as `context_key` does, without calling an `__eq__` of the application's."""
    return one is other or (type(one) in (str, int) and type(one) is type(other) and one == other)


def _read_question(kind: str, params: object) -> JsonObject:
    """Return a question's checked parameters, or raise `ErrorReply`.

    The parameters of an elicitation always get a `mode`.
    """
    try:
        if kind == "sampling":
            question = shapes.SAMPLING_QUESTION(params)
            if question.get("tools") or question.get("toolChoice"):
                raise ErrorReply("Sampling with tools was not offered", INVALID_PARAMS)
        elif repair.dig(params, "mode") == "url":
            if not is_web_url(repair.dig(params, "url")):
                raise ErrorReply("The URL must be http or https", INVALID_PARAMS)
            question = shapes.URL_QUESTION(params)
        else:
            question = shapes.FORM_QUESTION(params) | {"mode": "form"}
            shapes.FORM_FIELDS(question["requestedSchema"].get("properties") or {})
    except ValueError:
        raise ErrorReply("Invalid request parameters", INVALID_PARAMS) from None
    return question


def _defaults(question: JsonObject) -> JsonObject | None:
    """The default values of a form's fields. `None` if the question is not a form."""
    if question["mode"] != "form":
        return None
    fields = question["requestedSchema"].get("properties") or {}
    given = {name: field.get("default") for name, field in fields.items()}
    return {
        k: value for k, value in given.items() if value is not None and shapes.is_form_value(value)
    }
