"""The sandbox's proxy, with no sandbox around its clients."""

import ipaddress
import socket
import ssl

import pytest
import trio
import trio.testing
import trustme

from tests.confined.mocks import Web, echo, read_all
from trio_mcp_host._config.domains import DomainRules
from trio_mcp_host._transports.sandbox import proxy as module
from trio_mcp_host._transports.sandbox.outbound import Outbound, _alternate_families, _is_own

TUNNEL = b"HTTP/1.1 200 OK\r\n\r\n"


class Running:
    def __init__(self, port):
        self.port = port
        self.refused = {}

    async def send(self, data):
        stream = await trio.open_tcp_stream("127.0.0.1", self.port)
        await stream.send_all(data if isinstance(data, bytes) else data.encode())
        return stream

    async def ask(self, data):
        async with await self.send(data) as stream:
            return await read_all(stream)

    async def tunnel(self, target, data=""):
        async with await self.send(f"{head('CONNECT', target)}{data}") as stream:
            await stream.send_eof()
            return await read_all(stream)


def head(method, target, *headers):
    return "\r\n".join([f"{method} {target} HTTP/1.1", "Host: other.test", *headers, "", ""])


@pytest.fixture
async def start(nursery):
    async def run(allowed, denied, env, task_status):
        with trio.socket.socket() as listener:
            await listener.bind(("127.0.0.1", 0))
            listener.listen()
            running = Running(listener.getsockname()[1])

            def note(destination, refusal):
                running.refused[str(destination)] = refusal.reason

            task_status.started(running)
            outbound = Outbound(DomainRules.parse(allowed, denied), env, note)
            await module.SandboxProxy(outbound).serve({listener: None})

    return lambda *allowed, denied=(), **env: nursery.start(run, allowed, denied, env)


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """The names that were resolved. `*.mock.test` is loopback, and nothing else exists."""
    asked, real = [], socket.getaddrinfo

    def getaddrinfo(host, port, *args, **kwargs):
        name = host.decode() if isinstance(host, bytes) else host
        if name not in ("127.0.0.1", "::1"):
            asked.append(name)
            if not name.endswith(".mock.test"):
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            name = "127.0.0.1"
        return real(name, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return asked


async def test_a_tunnel_carries_early_bytes_and_a_half_close(start, serve, lookups):
    port = await serve(echo)
    proxy = await start("*.mock.test", f"127.0.0.1:{port}")
    assert await proxy.tunnel(f"A.Mock.Test.:{port}", "early") == TUNNEL + b"early"
    assert lookups == ["a.mock.test"]  # Once: what was checked is what is dialled.


async def test_a_name_that_leads_to_loopback_needs_the_address_named(start, serve):
    port = await serve(web := Web())
    proxy = await start("a.mock.test", "*", f"localhost:{port + 1}")
    for host in ("a.mock.test", "localhost", "x.localhost", "127.0.0.1", "[::ffff:127.0.0.1]"):
        reply = await proxy.ask(head("GET", f"http://{host}:{port}/"))
        assert reply.startswith(b"HTTP/1.1 403")
        assert f'add "127.0.0.1:{port}" to sandbox.network.allowedDomains'.encode() in reply
    assert web.connections == 0


async def test_a_refused_name_is_not_even_resolved(start, lookups):
    proxy = await start("*.mock.test", denied=["b.mock.test"])
    for target in ("secret.other.test:443", "b.mock.test:443"):
        assert (await proxy.tunnel(target)).startswith(b"HTTP/1.1 403")
    assert (list(proxy.refused), lookups) == (["secret.other.test:443", "b.mock.test:443"], [])


async def test_a_plain_request_goes_alone_and_to_the_host_in_its_url(start, serve):
    port = await serve(web := Web())
    proxy = await start("localhost")
    first = head("POST", f"http://localhost:{port}?q", "Content-Length: 2", "Proxy-Connection: x")
    reply = await proxy.ask(first + "hi" + head("GET", "http://other.test/"))
    assert reply == b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello"
    [request] = web.requests
    assert (request.target, web.body) == (b"/?q", b"hi")
    assert dict(request.headers) == {
        b"host": b"localhost:%d" % port,
        b"content-length": b"2",
        b"connection": b"close",
    }


async def test_a_chunked_upload_that_waits_for_100_and_a_reply_with_no_length(start, serve):
    port = await serve(web := Web(b"HTTP/1.0 200 OK\r\n\r\nall"))
    proxy = await start("localhost")
    headers = "Transfer-Encoding: chunked", "Expect: 100-continue"
    async with await proxy.send(head("PUT", f"http://localhost:{port}/", *headers)) as stream:
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 100")
        await stream.send_all(b"2\r\nhi\r\n0\r\n\r\n")
        assert (await read_all(stream)).endswith(b"3\r\nall\r\n0\r\n\r\n")
    assert web.body == b"hi"


@pytest.mark.parametrize(
    "request_",
    [
        head("GET", "/"),
        head("GET", "https://a.mock.test/"),
        head("GET", "http://a.mock.test@localhost/"),
        head("GET", "http://0x7f.1/"),
        head("CONNECT", "a.mock.test"),
        head("CONNECT", "localhost\0.a.mock.test:1"),
        head("POST", "http://localhost/", "Content-Length: 1", "Transfer-Encoding: chunked"),
        "GET http://localhost/" + "x" * 200_000,
        "\x05\x01\x00",
    ],
    ids=lambda text: ascii(text[:40]),
)
async def test_a_malformed_request_gets_400(start, request_, lookups):
    proxy = await start("*", "localhost")
    assert (await proxy.ask(request_)).startswith(b"HTTP/1.1 400")
    assert (lookups, proxy.refused) == ([], {})


async def test_an_allowed_host_that_fails_gets_502_and_is_no_refusal(start, serve, caplog):
    port = await serve(Web(b"not HTTP\r\n\r\n"))
    proxy = await start("localhost", "gone.test")
    causes = {"gone.test": b"not found", "localhost:1": b"refused", f"localhost:{port}": b"broke"}
    for host, cause in causes.items():
        reply = await proxy.ask(head("GET", f"http://{host}/"))
        assert reply.startswith(b"HTTP/1.1 502") and cause in reply
    assert (proxy.refused, caplog.messages) == ({}, [])


async def test_connections_past_the_cap_wait_until_a_silent_one_times_out(
    mock_clock, start, monkeypatch
):
    monkeypatch.setattr(module, "MAX_CONNECTIONS", 1)
    proxy = await start()
    async with await proxy.send("GET") as silent, await proxy.send(head("GET", "/")) as waiting:
        await trio.testing.wait_all_tasks_blocked()
        assert not waiting.socket.is_readable()
        mock_clock.jump(module.OPEN_TIMEOUT)
        assert await read_all(silent) == b""
        assert (await read_all(waiting)).startswith(b"HTTP/1.1 400")


async def test_a_tunnel_may_be_idle_but_not_half_closed_for_ever(mock_clock, start, serve):
    async def silent(stream):
        await trio.sleep_forever()

    port = await serve(silent)
    proxy = await start("localhost")
    async with await proxy.send(head("CONNECT", f"127.0.0.1:{port}")) as stream:
        assert await stream.receive_some() == TUNNEL
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(1e6)
        await stream.send_eof()
        await trio.testing.wait_all_tasks_blocked()
        assert not stream.socket.is_readable()
        mock_clock.jump(module.HALF_CLOSED_TIMEOUT)
        assert await read_all(stream) == b""


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_the_users_own_proxy_is_used_after_the_rules(start, serve, tmp_path, scheme):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    port = await serve(theirs := Web(TUNNEL), context if scheme == "https" else None)
    setting = f"{scheme}://me:pw@127.0.0.1:{port}"
    proxy = await start("*", "far.test", ALL_PROXY=setting, SSL_CERT_FILE=str(tmp_path / "ca.pem"))

    async with await proxy.send(head("CONNECT", "far.test:443")) as stream:
        assert await stream.receive_some() == TUNNEL
        await stream.send_all(b"ping")
        assert await stream.receive_some() == b"ping"
    assert (await proxy.ask(head("GET", "http://far.test/a"))).startswith(b"HTTP/1.1 200")
    for unchecked in ("a.mock.test:443", "intranet.test:443"):
        assert (await proxy.tunnel(unchecked)).startswith(b"HTTP/1.1 403")
    assert [each.target for each in theirs.requests] == [b"far.test:443", b"http://far.test/a"]
    for request in theirs.requests:
        assert (b"proxy-authorization", b"Basic bWU6cHc=") in request.headers


async def test_a_failure_of_the_users_proxy_does_not_show_its_password(start, serve):
    port = await serve(Web(b"HTTP/1.1 407 No\r\n\r\n"))
    for place in (f"http://me:pw@127.0.0.1:{port}", "me:pw@127.0.0.1:1", "socks5://me:pw@x"):
        reply = await (await start("far.test", https_proxy=place)).tunnel("far.test:443")
        assert reply.startswith(b"HTTP/1.1 502") and b"proxy" in reply and b"pw" not in reply


def test_an_address_of_this_machine_is_known_as_such():
    assert _is_own(ipaddress.ip_address("127.0.0.1"))


def test_many_addresses_of_one_family_do_not_crowd_out_the_other():
    found = [*(f"2001:db8::{n}" for n in range(12)), "192.0.2.1", "192.0.2.1"]
    tried = _alternate_families(map(ipaddress.ip_address, found))
    assert [address.version for address in tried] == [6, 4, 6, 6, 6, 6, 6, 6]
