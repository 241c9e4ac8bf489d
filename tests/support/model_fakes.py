"""Pieces of conversations, and a model API with no socket, for tests under `MockClock`."""

import base64
import struct

import httpx2
import trio

from tests.support.model_api import KEY
from tests.support.model_checks import sse
from trio_mcp_host.models import ModelRequest


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def use(id="a", name="t", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def result(id, *blocks, is_error=False):
    return {"type": "tool_result", "tool_use_id": id, "content": [*blocks], "is_error": is_error}


def tool(name="t", **schema):
    return {"name": name, "description": "", "input_schema": {"type": "object", **schema}}


def image(data, media_type):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def png(width=1, height=1, padding=0):
    head = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", width, height)
    return image(head + bytes(padding), "image/png")


def request(*messages, system="", **fields):
    """A conversation that opens with "go"."""
    return ModelRequest(system=system, messages=[user(text("go")), *messages], **fields)


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def block_events(index, block, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": block},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def message_events(*events, stop_reason="end_turn"):
    return [
        {"type": "message_start", "message": {"id": "msg", "model": "m"}},
        *events,
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}},
        {"type": "message_stop"},
    ]


class Steps(httpx2.AsyncByteStream):
    """A body: a dict is an event, a string is sent, a number is a pause and an error is raised."""

    def __init__(self, steps):
        self._steps = steps
        self.closed = False

    async def __aiter__(self):
        for step in self._steps:
            await trio.sleep(step if isinstance(step, int | float) else 0)
            if isinstance(step, Exception):
                raise step
            if isinstance(step, dict | str):
                yield (sse(step) if isinstance(step, dict) else step).encode()

    async def aclose(self):
        self.closed = True


def respond(*steps, status=200, **headers):
    kind = "text/event-stream" if status == 200 else "application/json"
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx2.Response(status, headers={"content-type": kind, **headers}, stream=Steps(steps))


class FakeNetwork(httpx2.AsyncBaseTransport):
    """Stands in for a client's pool. An answer is a response, an error, or a pause."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr("trio_mcp_host._net.pool.Pool", lambda env: self)
        monkeypatch.setattr("random.random", lambda: 0.0)
        self.requests = []
        self.times = []

    def model(self, kind, *answers, **options):
        self._answers = iter(answers)
        return kind("m", **{"api_key": KEY, "env": {}, **options})

    async def handle_async_request(self, request):
        self.requests.append(request)
        self.times.append(trio.current_time())
        answer = next(self._answers)
        if isinstance(answer, Exception):
            raise answer
        await trio.sleep(answer if isinstance(answer, int | float) else 0)
        return answer
