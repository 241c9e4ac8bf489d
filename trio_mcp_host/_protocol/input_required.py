"""This module handles replies in which a server says that it needs something before it can answer.

A modern server returns an `input_required` result with its questions, and the request is sent again
with the answers. A server of revision 2025-11-25 returns error -32042 with pages that a person must
visit.

Either may keep giving the same reply while the person is in the browser. So each page is shown only
once, and the request is then repeated after pauses that grow from 0.25 s to 5 s.
"""

from contextvars import ContextVar, copy_context
from urllib.parse import urlsplit

import trio

from .._concurrency import hidden_nursery
from .._json import JsonObject
from .._jsonrpc.failures import ErrorReply, Fault
from . import repair
from .origin import Origin
from .questions import MAX_OPEN_QUESTIONS, ServerQuestions, is_web_url

MAX_INPUT_ROUNDS = 32
MAX_WAIT_FOR_PERSON = 10 * 60  # How long a server may keep saying "not yet" with no new question.
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 5.0

# The server's key for the question that this task is answering. It is set only if the origin has
# `asks_together`.
question_key = ContextVar("question_key", default="")


class Rounds:
    """The questions of one request, across all the times that it is sent."""

    def __init__(self, questions: ServerQuestions, origin: Origin | None) -> None:
        self._questions = questions
        self._origin = origin
        self._visited: set[object] = set()
        self._rounds = 0
        self._pause = FIRST_PAUSE
        self._asked_at = trio.current_time()

    async def answer(self, result: JsonObject) -> JsonObject:
        """Answer an `input_required` result. Returns the parameters to add to the next try."""
        requests, state = result.get("inputRequests") or {}, result.get("requestState")
        if not isinstance(requests, dict) or not (requests or isinstance(state, str)):
            raise Fault("its request for input is not valid")
        urls = {key: _url(repair.dig(request, "params")) for key, request in requests.items()}
        new = {key: requests[key] for key, url in urls.items() if url not in self._visited}
        await self._begin_round(asks=bool(new))
        answers = {key: {"action": "accept"} for key in requests} | await self.ask(new)
        self._visited |= {u for k, u in urls.items() if u and answers[k].get("action") == "accept"}
        params = {"inputResponses": answers or None, "requestState": state}
        return {key: value for key, value in params.items() if value is not None}

    async def ask(self, requests: JsonObject) -> dict[str, JsonObject]:
        """Return the answer to each question, by its key. Raises `Fault` if one is refused."""
        answers: dict[str, JsonObject] = {}
        faults: list[Fault] = []

        async def ask_one(key: str) -> None:
            request = requests[key]
            method, params = repair.dig(request, "method"), repair.dig(request, "params")
            try:
                answers[key] = await self._questions.answer(method, params, self._origin)
            except ErrorReply as refusal:
                cause = f"it needs {method}, which we refused: {refusal}"
                faults.append(Fault(cause, fix=_advice_to_visit([params])))
                nursery.cancel_scope.cancel()

        together = self._origin and self._origin.asks_together
        async with hidden_nursery() as nursery:
            for key in requests:
                if together and len(requests) <= MAX_OPEN_QUESTIONS:
                    (context := copy_context()).run(question_key.set, key)
                    context.run(nursery.start_soon, ask_one, key)
                else:
                    await ask_one(key)
        if faults:
            raise faults[0]
        self._asked_at = trio.current_time() if requests else self._asked_at
        return answers

    async def visit(self, error: ErrorReply) -> None:
        """Show the pages of a -32042 error, and return when the request should be sent again.

        Raises `error` if a page is declined or a limit is reached.
        """
        pages = [
            page | {"mode": "url"}
            for page in repair.as_list(repair.dig(error.data, "elicitations"))
            if isinstance(page, dict)
        ]
        error.fix = _advice_to_visit(pages)
        if not error.fix:
            raise error
        # Each try may bring a new URL for the same task, so compare sites and messages.
        errands = {(_site(page), str(page.get("message"))): page for page in pages}
        new = [page for errand, page in errands.items() if errand not in self._visited]
        self._visited.update(errands)
        try:
            await self._begin_round(asks=bool(new))
            for page in new:
                answers = await self.ask({"": {"method": "elicitation/create", "params": page}})
                if answers[""]["action"] != "accept":
                    raise error
        except Fault:
            raise error from None

    async def _begin_round(self, *, asks: bool) -> None:
        """Enforce the limits on rounds and time. If the round `asks` nothing new, pause."""
        if asks:
            self._rounds, self._pause = self._rounds + 1, FIRST_PAUSE
            if self._rounds > MAX_INPUT_ROUNDS:
                raise Fault(f"it asked for input over the limit of {MAX_INPUT_ROUNDS} times")
        elif trio.current_time() - self._asked_at >= MAX_WAIT_FOR_PERSON:
            cause = f"it was still not ready after the limit of {MAX_WAIT_FOR_PERSON} s"
            raise Fault(cause, kind="timeout")
        else:
            await trio.sleep(self._pause)
            self._pause = min(2 * self._pause, LONGEST_PAUSE)


def _url(params: object) -> str | None:
    """Return the URL of an elicitation, if it has one that a person may be sent to."""
    url = repair.dig(params, "url")
    return url if repair.dig(params, "mode") == "url" and is_web_url(url) else None


def _site(page: JsonObject) -> str:
    try:
        return urlsplit(_url(page) or "").netloc
    except ValueError:
        return ""


def _advice_to_visit(pages: list[JsonObject]) -> str | None:
    """Return the advice, for an error message, to visit these pages."""
    urls = [url[:2000] for url in map(_url, pages) if url][:5]
    return f"a person has to visit {' and '.join(urls)}" if urls else None
