"""The gateway over HTTP: on its own listener and on Hypercorn, by hand and by the `mcp` client."""

import contextlib
import functools
import json
import sys

import httpx2
import hypercorn.config
import hypercorn.trio
import mcp
import mcp_types
import pytest
import trio
import trio.testing

from tests.gateway.clients import envelope, serving
from tests.support import package_server
from tests.support.played_server import LEGACY, MODERN, Error, PlayedServer, text
from tests.support.remote_server import RemoteServer
from trio_mcp_host import ConfigError, HostError
from trio_mcp_host.testing import FakeServer

JSON = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
HELLO = {"protocolVersion": LEGACY, "capabilities": {}}


@contextlib.asynccontextmanager
async def listening(servers, web_server="ours", token=False, **options):
    async with serving(servers, token=token, **options) as gateway, trio.open_nursery() as nursery:
        if web_server == "ours":
            url = await nursery.start(gateway.serve_http, 0)
        else:
            config = hypercorn.config.Config.from_mapping(bind=["127.0.0.1:0"], loglevel="error")
            url = (await nursery.start(hypercorn.trio.serve, gateway, config))[0] + "/mcp"
        async with httpx2.AsyncClient(timeout=60) as http:
            http.url, http.host, http.gateway = url, gateway.host, gateway
            yield http
        nursery.cancel_scope.cancel()


def request(method, id=1, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def modern(method, **params):
    headers = {"mcp-protocol-version": MODERN, "mcp-method": method}
    headers |= {"mcp-name": params["name"]} if "name" in params else {}
    return request(method, _meta=envelope(), **params), headers


async def post(http, message, headers=None):
    return await http.post(http.url, json=message, headers=JSON | (headers or {}))


async def session(http):
    response = await post(http, request("initialize", **HELLO))
    return {"mcp-session-id": response.headers["mcp-session-id"]}


def raw_post(message, headers):
    body = json.dumps(message).encode()
    fields = {"host": "localhost", "content-length": len(body)} | JSON | headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"POST /mcp HTTP/1.1\r\n{lines}\r\n".encode() + body


async def dial(http, data):
    stream = await trio.open_tcp_stream("127.0.0.1", httpx2.URL(http.url).port)
    await stream.send_all(data)
    return stream


def waiting():
    """A server whose tool says that it has begun, and ends when it is released."""
    server = PlayedServer()
    server.began, server.release, server.cancelled = trio.Event(), trio.Event(), trio.Event()

    class Received(list):
        def append(self, message):
            if message.get("method") == "notifications/cancelled":
                server.cancelled.set()

    async def work(params):
        server.began.set()
        await server.release.wait()
        return text("done")

    server.received, server.handlers["tools/call"] = Received(), work
    return server


@pytest.mark.slow
# The `mcp` client drops the generators that read its event streams.
@pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")
@pytest.mark.parametrize("web_server", ["ours", "hypercorn"])
@pytest.mark.parametrize("mode", ["legacy", MODERN])
async def test_the_official_client_uses_a_real_server(mode, web_server):
    async def answer(context, params):
        return mcp_types.ElicitResult(action="accept", content={"name": "Ann"})

    async def sample(context, params):
        said = mcp_types.TextContent(type="text", text="Something.")
        return mcp_types.CreateMessageResult(role="assistant", content=said, model="m")

    async def note(progress, total, message):
        steps.append(message)

    steps = []
    servers = {"p": {"command": sys.executable, "args": [package_server.__file__]}}
    async with listening(servers, web_server) as http:
        await http.host.wait_ready("p")
        callbacks = {"elicitation_callback": answer, "sampling_callback": sample}
        async with mcp.Client(http.url, mode=mode, **callbacks) as client:
            assert "p__add" in [tool.name for tool in (await client.list_tools()).tools]
            added = await client.call_tool("p__add", {"a": 1, "b": 2})
            assert added.structured_content == {"result": 3}
            assert (await client.call_tool("p__greet")).content[0].text == "Hello, Ann"
            assert (await client.call_tool("p__quote")).content[0].text == "Something."
            await client.call_tool("p__work", progress_callback=note)
            assert steps == ["step 1", "step 2"]
            read = await client.read_resource("mcp://p/note://shout/hi")
            assert read.contents[0].text == "HI"
            prompt = await client.get_prompt("p__review", {"topic": "this"})
            assert prompt.messages[0].content.text == "Review this."


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "evil.example"}, 403),
        ({"host": "127.0.0.1.evil.example"}, 403),
        ({"host": "["}, 403),
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3000"}, 200),
        ({"host": "MCP.example:443", "origin": "https://mcp.example"}, 200),
        ({"authorization": ""}, 401),
        ({"authorization": "Bearer s3cre"}, 401),
        ({"authorization": "Basic s3cret"}, 401),
        ({"authorization": b"Bearer s3cr\xe9t"}, 401),
        ({"content-type": "text/plain"}, 415),
        ({"mcp-method": "tools/list"}, 400),
        ({"mcp-name": "s__other"}, 400),
        ({"mcp-name": "=?base64?c19fdA==?="}, 200),
        ({"mcp-param-region": "east"}, 400),
        ({"mcp-protocol-version": LEGACY}, 400),
    ],
    ids=str,
)
async def test_who_is_let_in(headers, status):
    region = {"type": "string", "x-mcp-header": "Region"}
    server = PlayedServer(tools=[{"name": "t", "inputSchema": {"properties": {"at": region}}}])
    async with listening({"s": server}, token="s3cret", allowed_hosts=["mcp.example"]) as http:
        message, usual = modern("tools/call", name="s__t", arguments={"at": "west"})
        usual |= {"authorization": "Bearer s3cret", "mcp-param-region": "west"}
        response = await post(http, message, usual | headers)
    assert response.status_code == status
    assert len(server.seen("tools/call")) == (status == 200)
    assert "s3cret" not in json.dumps(server.received) + response.text


async def test_it_listens_beyond_loopback_only_with_a_token():
    async with serving({}, token=False) as gateway:
        with pytest.raises(ConfigError, match="needs a token"):
            await gateway.serve_http(0, "0.0.0.0")


async def test_a_port_that_is_taken():
    async with listening({}) as http, serving({}) as other:
        with pytest.raises(HostError, match="cannot listen"):
            await other.serve_http(httpx2.URL(http.url).port)


async def test_a_servers_401_is_never_ours():
    async with listening({"s": FakeServer(needs_auth=True, type="http")}) as http:
        response = await post(http, *modern("tools/call", name="s__echo"))
    assert response.status_code == 200 and "www-authenticate" not in response.headers
    assert response.json()["result"]["isError"]


async def test_a_capability_that_a_modern_client_lacks_is_a_400():
    server = PlayedServer(MODERN)
    server.handlers["tools/call"] = lambda _: Error(-32021, data={"requiredCapabilities": {}})
    async with listening({"s": server}) as http:
        response = await post(http, *modern("tools/call", name="s__t"))
    assert (response.status_code, response.json()["error"]["code"]) == (400, -32021)


async def test_a_sessions_life():
    async with listening({}) as http:

        async def status(headers):
            return (await post(http, request("ping"), headers)).status_code

        first, second = await session(http), await session(http)
        assert [await status(each) for each in ({}, second, first)] == [400, 200, 200]
        unknown = await post(http, request("nothing"), first)
        assert (unknown.status_code, unknown.json()["error"]["code"]) == (200, -32601)
        assert (await http.delete(http.url, headers=first)).status_code == 200
        assert await status(first) == 404
        assert (await http.get(http.url)).status_code == 405
        assert (await http.head(http.url)).status_code == 405
        assert (await http.get(http.url.removesuffix("mcp"))).status_code == 404


async def test_the_standing_stream_brings_changes():
    server = FakeServer()
    async with listening({"s": server}) as http:
        headers = await session(http)
        async with http.stream("GET", http.url, headers=headers) as response:
            server.set_tools([])
            await http.host.remove_server("s")
            received = b""
            async with contextlib.aclosing(response.aiter_raw()) as chunks:
                async for chunk in chunks:
                    received += chunk
                    if b"tools/list_changed" in received:
                        await http.delete(http.url, headers=headers)
    assert b"tools/list_changed" in received


@pytest.mark.parametrize("web_server", ["ours", "hypercorn"])
async def test_a_modern_client_cancels_by_closing_its_request(web_server):
    server = waiting()
    async with listening({"s": server}, web_server) as http:
        async with await dial(http, raw_post(*modern("tools/call", name="s__t"))):
            await server.began.wait()
        await server.cancelled.wait()


async def test_a_legacy_client_cancels_by_ending_its_session_but_not_by_a_lost_connection():
    server = waiting()
    async with listening({"s": server}) as http:
        headers = await session(http)
        async with await dial(http, raw_post(request("tools/call", name="s__t"), headers)):
            await server.began.wait()
        for id in range(2, 6):
            await post(http, request("ping", id), headers)
        assert not server.cancelled.is_set()
        await http.delete(http.url, headers=headers)
        await server.cancelled.wait()


async def test_a_silent_call_is_kept_alive(mock_clock):
    server = waiting()
    async with listening({"s": server}) as http:
        async with await dial(http, raw_post(*modern("tools/call", name="s__t"))) as stream:
            await server.began.wait()
            for _ in range(20):
                await trio.testing.wait_all_tasks_blocked()
                mock_clock.jump(1)
            assert b"text/event-stream" in await stream.receive_some()
            server.release.set()
            received = b""
            while not received.endswith(b"\r\n0\r\n\r\n"):
                received += await stream.receive_some()
    assert b'"text":"done"' in received


HEAD = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
CHUNK = b"100000\r\n" + b" " * 0x100000 + b"\r\n"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"not http\r\n\r\n", b"400"),
        (HEAD + b"x: " + b"y" * 200_000, b"431"),
        (HEAD + b"content-length: 1\r\n\r\n{", b"400"),
        (HEAD + b"content-length: %d\r\n\r\n" % (4 * 2**20 + 1), b"413"),
        (HEAD + b"transfer-encoding: chunked\r\n\r\n" + CHUNK * 5, b"413"),
        (HEAD + b"transfer-encoding: chunked\r\n\r\nzz\r\n", b"400"),
    ],
    ids=range(6),
)
async def test_a_bad_request_is_refused_and_harms_no_other(data, status):
    async with listening({}) as http:
        async with await dial(http, data) as stream:
            assert (await stream.receive_some()).split()[1] == status
        assert await session(http)


async def test_a_body_that_never_ends_is_refused_on_time(autojump_clock):
    sent = []

    async def receive():
        await trio.sleep(3)
        return {"type": "http.request", "body": b" ", "more_body": True}

    async def send(event):
        sent.append(event)

    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    async with serving({}, token=False) as gateway:
        scope = {"type": "http", "method": "POST", "path": "/mcp", "headers": headers}
        await gateway(scope, receive, send)
    assert (sent[0]["status"], trio.current_time()) == (408, 10)


async def test_a_client_that_does_not_read_is_given_up_on_time(autojump_clock):
    message, fields = modern("tools/call", name="s__echo", arguments={"text": "hi"})
    events = [{"type": "http.request", "body": json.dumps(message).encode()}]

    async def receive():
        return events.pop() if events else await trio.sleep_forever()

    headers = [(k.encode(), v.encode()) for k, v in (fields | JSON | {"host": "localhost"}).items()]
    async with serving({"s": FakeServer()}, token=False) as gateway:
        scope = {"type": "http", "method": "POST", "path": "/mcp", "headers": headers}
        await gateway(scope, receive, lambda event: trio.Event().wait())
    assert trio.current_time() == 30


@pytest.mark.parametrize("name", ["MCP.example:8000", "https://mcp.example/"])
async def test_an_allowed_host_may_be_written_as_people_write_it(name):
    async with listening({}, allowed_hosts=[name]) as http:
        response = await post(http, request("initialize", **HELLO), {"host": "mcp.example:8000"})
    assert response.status_code == 200


async def test_a_session_keeps_nothing_large_of_its_greeting():
    padded = {"experimental": {"x": "y" * 1000}, "elicitation": {"form": {"x": "y" * 1000}}}
    async with serving({}, token=False) as gateway:
        transport = httpx2.ASGITransport(gateway)
        async with httpx2.AsyncClient(transport=transport) as http:
            http.url = "http://localhost/mcp"
            await post(http, request("initialize", **HELLO | {"capabilities": padded}))
        (client,) = gateway._dispatcher.sessions.values()
    assert client.capabilities == {"elicitation": {"form": {}}}


async def test_half_a_character_in_a_name_is_refused():
    message, headers = modern("tools/call", name="\ud83d")
    async with listening({}) as http:
        async with await dial(http, raw_post(message, headers | {"mcp-name": "x"})) as stream:
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 400")


async def test_requests_may_be_pipelined():
    async with listening({"s": FakeServer()}) as http:
        call = functools.partial(modern, "tools/call", name="s__echo")
        data = b"".join(raw_post(*call(arguments={"text": word})) for word in ("one", "two"))
        async with await dial(http, data) as stream:
            received = b""
            while b'"two"' not in received:
                received += await stream.receive_some()
    assert received.index(b'"one"') < received.index(b'"two"')


async def test_a_server_that_is_the_gateway_itself_is_disabled(caplog):
    async with listening({"s": FakeServer()}) as http:
        status = await http.host.add_server(
            "me", {"url": http.url.replace("127.0.0.1", "localhost")}
        )
        assert status.status == "disabled"
        await http.host.wait_ready("s")
        assert {tool.server for tool in http.host.tools.values()} == {"s"}
    assert "'me' is the gateway itself" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("era", [LEGACY, MODERN])
async def test_one_clients_flood_of_slow_calls_leaves_room_for_another_client(era, nursery):
    server = await RemoteServer(modern=True).start(nursery)

    async def call(headers, tool, id):
        params = {"name": f"s__{tool}", "arguments": {"text": tool}}
        message = request("tools/call", id, **params)
        return await post(
            http, *modern("tools/call", **params) if era == MODERN else (message, headers)
        )

    async with listening({"s": server.entry()}, host_options={"max_connections": 18}) as http:
        flooder, other = await session(http), await session(http)
        async with trio.open_nursery() as calls:
            for id in range(40):
                calls.start_soon(call, flooder, "hang", id)
            await server.until(lambda: len(server.calls) >= 16)
            assert (await call(other, "echo", 1)).json()["result"]["content"][0]["text"] == "echo"
            calls.cancel_scope.cancel()


@pytest.mark.parametrize("overlaps", [False, True])
async def test_a_2026_client_is_asked_unless_another_clients_call_is_in_flight(overlaps):
    server = PlayedServer(tools=[{"name": "wait"}, {"name": "ask"}])
    began, release = trio.Event(), trio.Event()

    async def work(params):
        if params["name"] == "wait":
            began.set()
            await release.wait()
            return text("done")
        schema = {"type": "object", "properties": {}}
        return text(
            str(await server.ask("elicitation/create", message="?", requestedSchema=schema))
        )

    async def refuse(name, question):
        raise HostError("Whose?")

    async def call(tool, name):
        message, headers = modern("tools/call", name=f"s__{tool}")
        info = {"io.modelcontextprotocol/clientInfo": {"name": name}}
        message["params"]["_meta"] = envelope({"elicitation": {}}) | info
        return (await post(http, message, headers)).json()["result"]

    server.handlers["tools/call"] = work
    async with listening({"s": server}, host_options={"on_elicitation": refuse}) as http:
        async with trio.open_nursery() as nursery:
            if overlaps:
                nursery.start_soon(call, "wait", "other")
                await began.wait()
            else:
                release.set()
                await call("wait", "one")
            result = await call("ask", "one")
            release.set()
    assert ("inputRequests" in result, "Whose?" in str(result)) == (not overlaps, overlaps)
