"""A request that is cancelled while its response is being written to an ASGI server."""

import pytest
import trio

from trio_mcp_host._gateway.wire import asgi, exchange
from trio_mcp_host._gateway.wire.response import Response

SCOPE = {"type": "http", "method": "POST", "path": "/mcp", "headers": []}
PROGRESS = {"jsonrpc": "2.0", "method": "notifications/progress"}
REPLY = {"jsonrpc": "2.0", "id": 1, "result": {}}


async def events_sent(message, *, send_takes, cancel_after):
    events = []

    async def send(event):
        await trio.sleep(send_takes)
        events.append(event.get("status") or event["more_body"])

    async def app(exchange):
        response = Response(exchange, ())
        with trio.move_on_after(cancel_after):
            await response.message(message)
        await response.end()

    await asgi.serve(app, SCOPE, trio.sleep_forever, send)
    return events


@pytest.mark.parametrize("cancel_after", [0.005, 0.015])
@pytest.mark.parametrize(("message", "rest"), [(PROGRESS, [True, False]), (REPLY, [False])])
async def test_the_response_still_ends_whole(autojump_clock, message, rest, cancel_after):
    assert await events_sent(message, send_takes=0.01, cancel_after=cancel_after) == [200, *rest]


@pytest.mark.parametrize(
    ("cancel_after", "ends_at"), [(1, 1 + asgi.CANCEL_GRACE), (1000, exchange.WRITE_TIMEOUT)]
)
async def test_a_client_that_does_not_read_is_given_up(autojump_clock, cancel_after, ends_at):
    assert await events_sent(PROGRESS, send_takes=2000, cancel_after=cancel_after) == []
    assert trio.current_time() == ends_at
