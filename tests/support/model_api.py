"""A strict mock of the Messages, Chat Completions and Responses APIs, over real HTTP on loopback.

    async with mock_api([call("mcp__db__query", sql="select 1"), "It is 1."]) as api:
        ...  # with api.env
    assert api.refusals == []

A script is a list of turns, or a function (plain or async) from a request's body to a turn.
A turn is a string, a content block such as `call(...)`, a list of those, a `Turn` or an `Error`.

Without HTTP: `check_anthropic(anthropic_body(request))`, `check_openai(openai_body(request))`.
"""

import contextlib
import functools
import inspect
import itertools
import json

import attrs
import h11
import trio

from tests.support.chat_api import ChatAPI
from tests.support.messages_api import MessagesAPI
from tests.support.model_checks import INPUT_TOKENS, OUTPUT_TOKENS, Refusal, sse
from tests.support.responses_api import ResponsesAPI
from trio_mcp_host._concurrency import hidden_nursery
from trio_mcp_host.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel
from trio_mcp_host.models._features import Features

KEY = "dummy-key-for-the-mock"


def anthropic_body(request, **options):
    """The bytes that `AnthropicModel(**options)` would send."""
    model = AnthropicModel("mock", api_key=KEY, **{"native_tool_search": False, **options})
    return model._encode(request, Features())


def openai_body(request, **options):
    """The bytes that `OpenAIModel(**options)` would send."""
    return OpenAIModel("mock", api_key=KEY, **options)._encode(request, Features())


def responses_body(request, **options):
    """The bytes that `OpenAIResponsesModel(**options)` would send."""
    return OpenAIResponsesModel("mock", api_key=KEY, **options)._encode(request, Features())


def call(name, input=None, /, **arguments):
    """A tool call. A string as `input` is sent as the arguments' JSON, however broken."""
    return {"type": "tool_use", "name": name, "input": arguments if input is None else input}


@attrs.frozen
class Turn:
    """`end` is "drop" or "hang" for a stream that never gets to its stop reason."""

    content: object
    stop_reason: str | None = None
    end: str | None = None


@attrs.frozen
class Error:
    status: int | None  # `None` for an error event in a stream.
    message: str = "scripted error"
    headers: dict = attrs.Factory(dict)


@attrs.define
class MockAPI:
    script: object
    strict: bool
    url: str = ""
    requests: list = attrs.Factory(list)
    headers: list = attrs.Factory(list)
    refusals: list = attrs.Factory(list)
    connections: int = 0
    apis: dict = attrs.Factory(
        lambda: {
            "/v1/messages": MessagesAPI(),
            "/v1/chat/completions": ChatAPI(),
            "/v1/responses": ResponsesAPI(),
        }
    )
    _ids: object = attrs.Factory(itertools.count)

    @property
    def env(self):
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
        }

    async def serve(self, stream):
        self.connections += 1
        connection = h11.Connection(h11.SERVER)
        with contextlib.suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            while received := await _receive(connection, stream):
                status, headers, data, end = await self._answer(*received)
                events = [h11.Response(status_code=status, headers=list(headers.items()))]
                events += [h11.Data(data=data)] if received[0].method != b"HEAD" else []
                events += [] if end else [h11.EndOfMessage()]
                await stream.send_all(b"".join(map(connection.send, events)))
                if end == "hang":
                    await stream.receive_some()
                if end or connection.our_state is not h11.DONE:
                    return
                connection.start_next_cycle()

    async def _answer(self, request, data):
        path = request.target.decode().partition("?")[0]
        if path not in self.apis or request.method != b"POST":
            return self._refuse(404, f"no such path: {path}")
        api, anthropic = self.apis[path], path == "/v1/messages"
        headers = {name.decode(): value.decode() for name, value in request.headers}
        self.headers.append(headers)
        self.requests.append(body := json.loads(data))
        if self.strict:
            by_header = anthropic and headers.get("x-api-key") == KEY
            if not by_header and headers.get("authorization") != f"Bearer {KEY}":
                return self._refuse(401, "invalid key")
            try:
                api.check(data, headers)
            except Refusal as refusal:
                return self._refuse(400, str(refusal))

        turn = self.script(body) if callable(self.script) else next(self.script, None)
        if inspect.isawaitable(turn):
            turn = await turn
        if turn is None:
            return self._refuse(400, "the script has no more turns")
        if isinstance(turn, Error):
            return _error(turn)
        turn = turn if isinstance(turn, Turn) else Turn(turn)
        message = api.issue(self._message(turn, body["model"]), body)
        if anthropic and not body.get("stream"):
            return 200, {"content-type": "application/json"}, json.dumps(message).encode(), None
        start, end = api.stream(message)
        data = "".join(start if turn.end else start + end).encode()
        return 200, {"content-type": "text/event-stream; charset=utf-8"}, data, turn.end

    def _refuse(self, status, message):
        if self.strict:
            self.refusals.append(message)
        return _error(Error(status, message))

    def _message(self, turn, model):
        content = []
        for block in turn.content if isinstance(turn.content, list) else [turn.content]:
            if isinstance(block, str):
                block = {"type": "text", "text": block}
            elif block["type"] == "tool_use":
                block = {"id": f"toolu_{next(self._ids)}", **block}
            content.append(block)
        calls = any(block["type"] == "tool_use" for block in content)
        return {
            "type": "message",
            "role": "assistant",
            "id": f"msg_{len(self.requests)}",
            "model": model,
            "content": content,
            "stop_reason": turn.stop_reason or ("tool_use" if calls else "end_turn"),
            "stop_sequence": None,
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
        }


@contextlib.asynccontextmanager
async def mock_api(script, *, strict=True):
    """Without `strict`, nothing is checked: for benchmarks, and for other clients than ours."""
    api = MockAPI(script if callable(script) else iter(script), strict)
    async with hidden_nursery() as nursery:
        serve = functools.partial(trio.serve_tcp, api.serve, 0, host="127.0.0.1")
        [listener] = await nursery.start(serve)
        api.url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        yield api
        nursery.cancel_scope.cancel()


async def _receive(connection, stream):
    request, body = None, bytearray()
    while True:
        match event := connection.next_event():
            case h11.NEED_DATA:
                connection.receive_data(await stream.receive_some())
            case h11.Request():
                request = event
            case h11.Data():
                body += event.data
            case h11.EndOfMessage():
                return request, bytes(body)
            case _:
                return None


def _error(error):
    if error.status is None:
        event = sse({"type": "error", "error": {"message": error.message}})
        return 200, {"content-type": "text/event-stream"}, event.encode(), None
    kind = "invalid_request_error" if error.status < 500 else "api_error"
    body = {"type": "error", "error": {"type": kind, "message": error.message}}
    headers = {"content-type": "application/json", **error.headers}
    return error.status, headers, json.dumps(body).encode(), None
