"""The listener's reading of HTTP/1.1, held to h11's."""

import h11
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.test_http import HEAD, HELLO, dial, listening, modern, raw_post, request
from tests.support.played_server import PlayedServer, text
from trio_mcp_host._gateway.wire import exchange, http1, listener
from trio_mcp_host.testing import FakeServer

PLAIN = b"POST /mcp HTTP/1.1\r\nHost: a\r\nX-Y: b: c\r\nContent-Length: 2\r\n\r\n{}"
ODD = [
    *(bytes([byte]) for byte in b"\0\t\n\x0b\r :,+-0\x7f\x85\xff"),
    b"\r\n",
    b"\r\n ",
    b"\r\nhost: b",
    b"\r\ncontent-length: 3",
    b"\r\nContent-Length : 3",
    b"\r\nTransfer-Encoding: chunked",
    b"\r\nconnection: close",
    b"\r\nconnection: Keep-Alive",
    b"\r\nx:",
]


def read_by_us(pieces):
    requests, read, head = http1.Requests(), [], None
    try:
        for piece in pieces:
            requests.unread += piece
            while True:
                if not head:
                    if not (head := requests.head()):
                        break
                    body = b""
                body += requests.body() if requests.is_in_body else b""
                if requests.is_in_body:
                    break
                read.append((head.method, head.target, sorted(head.headers), body))
                if not head.keeps_alive:
                    return read
                head = None
    except http1.BadRequest:
        pass
    return read


def read_by_h11(data):
    parser, read = h11.Connection(h11.SERVER), []
    parser.receive_data(data)
    try:
        while (event := parser.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Request):
                head, body = event, b""
                if {b"content-length", b"transfer-encoding"} <= dict(head.headers).keys():
                    break
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                headers = [header for header in head.headers if header[0] != b"content-length"]
                read.append((head.method, head.target, sorted(headers), body))
                if parser.their_state is not h11.DONE:
                    break
                parser.send(h11.Response(status_code=204, headers=[]))
                parser.send(h11.EndOfMessage())
                parser.start_next_cycle()
    except h11.RemoteProtocolError:
        pass
    return read


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, len(PLAIN)), st.integers(0, 1), st.sampled_from(ODD))),
    st.integers(0, 2 * len(PLAIN)),
)
def test_requests_begin_and_end_where_h11_says(edits, cut):
    data = PLAIN * 2
    for at, dropped, odd in edits[:2]:
        data = data[:at] + odd + data[at + dropped :]
    assert read_by_us([data[:cut], data[cut:]]) == read_by_h11(data)


def test_every_single_edit_of_a_plain_request_is_read_as_h11_reads_it():
    assert len(read_by_us([PLAIN * 2])) == 2
    for at in range(len(PLAIN)):
        for odd in ODD:
            data = PLAIN + PLAIN[:at] + odd + PLAIN[at:] + PLAIN
            assert read_by_us([data]) == read_by_h11(data), data


@pytest.mark.parametrize("value", [b"a\r\nx: y", b"a\nb", b"a\rb", b"\0"])
def test_a_header_cannot_add_to_a_response(value):
    with pytest.raises(ValueError, match="not valid"):
        http1.response_head(200, ((b"x", value),))


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        (b"content-length: 5\r\ntransfer-encoding: chunked\r\n", b"400"),
        (b"content-length: 5\r\ncontent-length: 6\r\n", b"400"),
        (b"content-length: +5\r\n", b"400"),
        (b"content-length: 5\r\nhost: other\r\n", b"400"),
        (b"transfer-encoding: gzip, chunked\r\n", b"501"),
    ],
)
async def test_a_body_whose_end_is_in_doubt_ends_the_connection(fields, status):
    behind = raw_post(request("initialize", **HELLO), {})
    async with listening({}) as http:
        async with await dial(http, HEAD + fields + b"\r\n0\r\n\r\n" + behind) as stream:
            received = b"".join([chunk async for chunk in stream])
    assert (received.split()[1], received.count(b"HTTP/1.1")) == (status, 1)


async def test_a_client_may_wait_for_100_and_offer_an_upgrade():
    fields = {"expect": "100-continue", "connection": "upgrade, close", "upgrade": "h2c"}
    head, gap, body = raw_post(request("initialize", **HELLO), fields).partition(b"\r\n\r\n")
    async with listening({}) as http, await dial(http, head + gap) as stream:
        assert await stream.receive_some() == http1.CONTINUE
        await stream.send_all(body)
        received = b"".join([chunk async for chunk in stream])
    assert received.startswith(b"HTTP/1.1 200") and b"serverInfo" in received


@pytest.mark.parametrize(
    ("data", "answer"), [(HEAD, b""), (HEAD + b"content-length: 9\r\n\r\n{", b"HTTP/1.1 408")]
)
async def test_a_request_that_stalls_loses_its_connection(data, answer, monkeypatch):
    monkeypatch.setattr(listener, "DEADLINE_STEP", 0)
    monkeypatch.setattr(
        *((exchange, "BODY_TIMEOUT") if answer else (listener, "HEAD_TIMEOUT")), 0.05
    )
    async with listening({}) as http, await dial(http, data) as stream:
        assert b"".join([chunk async for chunk in stream])[:12] == answer


async def test_each_request_on_a_connection_is_judged_by_its_own_head():
    message, headers = modern("tools/list")
    heads = [headers, headers, headers | {"origin": "https://elsewhere.example"}]
    async with listening({}) as http, await dial(http, b"") as stream:
        statuses = []
        for head in heads:
            await stream.send_all(raw_post(message, head))
            statuses.append((await stream.receive_some()).split()[1])
    assert statuses == [b"200", b"200", b"403"]


async def test_a_slow_call_outlives_those_deadlines_and_its_connection_is_used_again(monkeypatch):
    monkeypatch.setattr("trio_mcp_host._gateway.wire.app.MODERN_INTERVAL", 0)
    monkeypatch.setattr(exchange, "BODY_TIMEOUT", 0.01)
    call = raw_post(*modern("tools/call", name="s__sleep", arguments={"seconds": 0.3}))
    async with listening({"s": FakeServer()}) as http, await dial(http, b"") as stream:
        for _ in range(2):
            await stream.send_all(call)
            assert b'"isError":false' in await stream.receive_some()


async def test_a_client_that_does_not_read_loses_its_connection(monkeypatch):
    monkeypatch.setattr(exchange, "WRITE_TIMEOUT", 0.05)
    server, has_run = PlayedServer(), trio.Event()
    server.handlers["tools/call"] = lambda _: has_run.set() or text("x" * 12_000_000)
    async with listening({"s": server}) as http:
        async with await dial(http, raw_post(*modern("tools/call", name="s__t"))) as stream:
            await has_run.wait()
            await http.gateway.drain()
            assert sum([len(chunk) async for chunk in stream]) < 12_000_000
