"""What HTTP, SSE and WebSocket have in common: failures, trust, proxies, redirects, credentials."""

import base64
import contextlib
import itertools
import logging

import httpx2
import pytest
import trio
from wsproto.events import CloseConnection, Ping

from tests.support.remote_host import (
    PrivateCA,
    call,
    collect_garbage,
    failed_call,
    failure_of,
    hang_up,
    hosting,
    on,
    stay_silent,
)
from tests.support.remote_server import GONE, RemoteServer, error

pytestmark = pytest.mark.slow

SECRET = "hunter2-0123456789"
CHALLENGE = 'Bearer realm="mcp", scope="read"'


@pytest.fixture(params=["http", "sse", "ws"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return PrivateCA(tmp_path_factory.mktemp("ca"))


@pytest.fixture
async def server(nursery):
    return await RemoteServer().start(nursery)


@pytest.fixture
async def secure(nursery, ca):
    return await RemoteServer(tls=ca.server).start(nursery)


@pytest.fixture(params=["plain", "tls"])
async def either(request, nursery, ca):
    return await RemoteServer(tls=ca.server if request.param == "tls" else None).start(nursery)


# Failures


async def test_connection_refused(kind):
    with trio.socket.socket() as reserved:  # Ours, and not listening.
        await reserved.bind(("127.0.0.1", 0))
        absent = RemoteServer(port=reserved.getsockname()[1])
        cause = await failure_of(absent.entry(kind))
    assert f"127.0.0.1:{absent.port} cannot be reached: connection refused" in cause


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda r: r.respond(500), "HTTP 500 Internal Server Error"),
        (lambda r: r.respond(403, "go away"), "HTTP 403 Forbidden: go away"),
        (lambda r: r.respond(404), "HTTP 404"),
        (lambda r: r.respond(200, "<!doctype html>"), "an HTML page"),
        (lambda r: r.raw(b"SSH-2.0-server\r\n\r\n"), "the connection broke"),
        (lambda r: r.raw(bytes(range(256)) * 8), "the connection broke"),
        (lambda r: r.raw(b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 50_000), "the connection broke"),
        (lambda r: r.respond(307, "", {"location": r.target}), "in a loop"),
        (lambda r: r.respond(307, "", {"location": "http://127.0.0.1:port"}), "invalid URL"),
        (hang_up, "the connection broke"),
    ],
)
async def test_a_bad_server_fails_with_its_cause(server, kind, action, cause):
    server.script = action
    assert cause in await failure_of(server.entry(kind))
    await collect_garbage()


async def test_a_server_that_accepts_and_stays_silent(either, kind, ca):
    async def until_hang_up(request):  # The server watches for that itself, except on an upgrade.
        await request.stream.receive_some()
        request.drop()

    either.script = until_hang_up if kind == "ws" else stay_silent
    assert "MCP_TIMEOUT" in await failure_of(
        either.entry(kind), mcp_timeout=0.2, ssl_context=ca.client
    )
    with trio.fail_after(10):
        await either.until(lambda: not either.open_connections)


ODD_URLS = [
    "mailto:x",
    "http:",
    "//",
    "http://xn--a/",
    "http://a:99999/",
    "/\xff %zz",
    "/" * 70_000,
]


@pytest.mark.parametrize("place", ["redirect", "endpoint"])
@pytest.mark.parametrize("url", ODD_URLS, ids=lambda url: url[:20])
async def test_no_url_that_a_server_names_raises(server, place, url):
    server.endpoint_event = lambda session: f"event: endpoint\ndata: {url}\n\n"
    if place == "redirect":
        server.script = lambda request: request.respond(307, "", {"location": url})
    assert await failure_of(server.entry("sse"))


@pytest.mark.parametrize("with_auth", [False, True])
@pytest.mark.parametrize(
    "header",
    [
        {"set-cookie": "a=\xff\xfe; Max-Age=x; Domain=..; Expires=0"},
        {"set-cookie": "a=caf\xc3\xa9"},
        {"set-cookie": "=; Version=9; Max-Age=" + "9" * 5000},
        {"content-encoding": "unheard-of"},
        {"content-type": "\xff; charset=none"},
    ],
)
async def test_an_odd_header_changes_nothing(server, header, with_auth):
    async def add_header(request):
        respond = request.respond
        request.respond = lambda status, body="", headers=None: respond(
            status, body, header | (headers or {})
        )

    server.script = add_header
    async with hosting(server.entry(auth=Counting() if with_auth else None)) as host:
        assert await call(host) == "hi"


async def test_an_error_body_that_never_ends(server, kind):
    async def endless(request):
        await request.start(503, {})
        while True:
            await request.write("busy " * 10_000)

    server.script = endless
    assert "HTTP 503" in await failure_of(server.entry(kind))


async def test_a_url_that_only_httpx_finds_invalid(kind):
    scheme = "ws" if kind == "ws" else "http"
    assert "url" in await failure_of({"type": kind, "url": f"{scheme}://127.0.0.999/"})


async def test_a_header_with_a_line_break_is_refused_by_name(server, kind):
    cause = await failure_of(server.entry(kind, headers={"X-Key": f"{SECRET}\r\nEvil: 1"}))
    assert "X-Key" in cause
    assert SECRET not in cause
    assert server.connections == 0


# Trust


async def test_an_unknown_ca_is_refused_with_the_remedy(secure, kind):
    assert "set SSL_CERT_FILE" in await failure_of(secure.entry(kind))
    assert not secure.requests


@pytest.mark.parametrize("way", ["environment", "env option", "ssl_context"])
async def test_a_private_ca(secure, kind, ca, way, monkeypatch):
    options = {"ssl_context": ca.client} if way == "ssl_context" else {}
    if way == "environment":
        monkeypatch.setenv("SSL_CERT_FILE", ca.file)
    elif way == "env option":
        options["env"] = {"SSL_CERT_FILE": ca.file}
    async with hosting(secure.entry(kind), **options) as host:
        assert len(await call(host, "big", size=500_000)) == 500_000
    await collect_garbage()


async def test_a_missing_ca_file_is_named(secure, kind):
    cause = await failure_of(secure.entry(kind), env={"SSL_CERT_FILE": "/no/such.pem"})
    assert "SSL_CERT_FILE (/no/such.pem)" in cause


async def test_tls_to_a_plain_port(server, kind, ca):
    entry = RemoteServer(port=server.port, tls=ca.server).entry(kind)
    assert "TLS" in await failure_of(entry, ssl_context=ca.client)


# Proxies

LOOPBACK_TOO = {"NO_PROXY": "<-loopback>"}


async def start_proxy(nursery, upstream, tls=None):
    """A proxy that reaches `upstream` and nothing else. Like most, it forwards no upgrade."""

    async def copy(source, sink, request):
        with contextlib.suppress(*GONE):
            async for data in source:
                await sink.send_all(data)
        request.drop()

    async def relay(request):
        if request.method != "CONNECT":
            request.headers.pop("upgrade", None)
            await (request.respond(400) if request.path == "/ws" else upstream.answer(request))
            return
        assert request.target == f"127.0.0.1:{upstream.port}"
        async with await trio.open_tcp_stream("127.0.0.1", upstream.port) as far:
            await request.raw(b"HTTP/1.1 200 OK\r\n\r\n")
            async with trio.open_nursery() as pipes:
                pipes.start_soon(copy, request.stream, far, request)
                pipes.start_soon(copy, far, request.stream, request)

    proxy = await RemoteServer(tls=tls).start(nursery)
    proxy.script = relay
    return proxy


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy(nursery, either, kind, ca, scheme):
    proxy = await start_proxy(nursery, either, ca.server if scheme == "https" else None)
    variable = "HTTPS_PROXY" if either.tls else "HTTP_PROXY"
    env = {variable: f"{scheme}://me:p%40ss@127.0.0.1:{proxy.port}", "SSL_CERT_FILE": ca.file}
    async with hosting(either.entry(kind), env=env | LOOPBACK_TOO) as host:
        assert await call(host) == "hi"
    assert {r.headers["proxy-authorization"] for r in proxy.requests} == {basic("me:p@ss")}
    assert either.connections == len(proxy.seen("CONNECT"))
    assert bool(either.connections) == bool(either.tls or kind == "ws")
    assert not any("proxy-authorization" in request.headers for request in either.requests)
    await collect_garbage()


def basic(credentials):
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


async def test_a_proxy_that_refuses(server, either, kind, ca):
    server.script = lambda request: request.respond(407)
    env = {"ALL_PROXY": f"me:{SECRET}@127.0.0.1:{server.port}"} | LOOPBACK_TOO
    cause = await failure_of(either.entry(kind), env=env, ssl_context=ca.client)
    assert "407" in cause
    assert "proxy" in cause.lower()
    assert either.connections == 0
    await collect_garbage()


async def test_a_proxy_that_cannot_reach_a_local_server(nursery, server, kind):
    proxy = await RemoteServer().start(nursery)
    proxy.script = lambda request: request.respond(502)
    env = {"HTTP_PROXY": f"me:{SECRET}@127.0.0.1:{proxy.port}"} | LOOPBACK_TOO
    async with hosting(server.entry(kind), "failed", env=env) as host:
        assert host.servers["s"].failure.kind == "proxy"
        assert f"through the proxy 127.0.0.1:{proxy.port}" in host.servers["s"].error
        assert "add 127.0.0.1 to NO_PROXY" in host.servers["s"].error


async def test_a_refusal_after_a_redirect_says_where(server, kind):
    async def moved(request):
        await request.respond(*((404,) if request.path == "/x" else (301, "", {"location": "/x"})))

    server.script = moved
    assert "it redirects to /x, where it answered HTTP 404" in await failure_of(server.entry(kind))


async def test_a_proxy_that_is_down_is_blamed(server, kind):
    with trio.socket.socket() as reserved:
        await reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        cause = await failure_of(
            server.entry(kind), env={"HTTP_PROXY": f"me:{SECRET}@{address}"} | LOOPBACK_TOO
        )
    assert f"through the proxy {address}: connection refused" in cause


@pytest.mark.parametrize("setting", [f"ftp://me:{SECRET}@127.0.0.1", f"http://me:{SECRET}/x@[:"])
async def test_a_proxy_setting_that_is_no_url(server, setting):
    cause = await failure_of(server.entry(), env={"HTTP_PROXY": setting} | LOOPBACK_TOO)
    assert "proxy" in cause
    assert SECRET not in cause


async def test_no_proxy(nursery, server, kind):
    proxy = await start_proxy(nursery, server)
    env = {"http_proxy": f"127.0.0.1:{proxy.port}", "NO_PROXY": "<-loopback>,127.0.0.1"}
    async with hosting(server.entry(kind), env=env) as host:
        await call(host)
    assert proxy.connections == 0


async def test_loopback_is_reached_directly(nursery, either, kind, ca):
    proxy = await start_proxy(nursery, either)
    env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), f"127.0.0.1:{proxy.port}")
    async with hosting(either.entry(kind), env=env, ssl_context=ca.client) as host:
        assert await call(host) == "hi"
    assert proxy.connections == 0


# Redirects


def redirecting(status, location):
    """A script that redirects whatever lacks a trailing slash."""

    async def script(request):
        if request.path.endswith("/"):
            request.path = request.path.rstrip("/")
        elif request.path != "/messages":
            await request.respond(status, "", {"location": location(request)})

    return script


@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_a_redirect_within_the_origin_is_followed_once(server, kind, status):
    server.script = redirecting(status, lambda request: f"{request.path}/")
    async with hosting(server.entry(kind, headers={"X-Key": SECRET})) as host:
        assert await call(host) == "hi"
    assert len([r for r in server.requests if r.target in ("/mcp", "/sse", "/ws")]) == 1
    assert {request.headers["x-key"] for request in server.requests} == {SECRET}


async def test_a_slash_added_behind_a_proxy_keeps_our_scheme_and_port(secure, server, kind, ca):
    secure.script = redirecting(307, lambda r: f"http://127.0.0.1:{server.port}{r.path}/")
    async with hosting(secure.entry(kind), ssl_context=ca.client) as host:
        assert await call(host) == "hi"
    assert server.connections == 0


async def test_a_redirect_to_another_origin_is_refused(secure, server, kind, ca):
    secure.script = redirecting(307, lambda _: server.url(kind))
    entry = secure.entry(kind, headers={"Authorization": f"Bearer {SECRET}"})
    cause = await failure_of(entry, ssl_context=ca.client)
    assert f"another origin, http://127.0.0.1:{server.port}" in cause
    assert server.connections == 0


# Credentials


class Counting(httpx2.Auth):
    requires_response_body = True  # Which must not make us wait for the end of a stream.

    def __init__(self):
        self._numbers = itertools.count()

    def auth_flow(self, request):
        request.headers["authorization"] = f"Bearer {SECRET}-{next(self._numbers)}"
        yield request


async def test_headers_and_a_password_in_the_url(server, kind):
    entry = {"type": kind, "url": server.url(kind).replace("//", "//me:p%40ss@")}
    async with hosting(entry | {"headers": {"X-Team": "blue"}}) as host:
        await call(host)
    sent = {(r.headers["authorization"], r.headers["x-team"]) for r in server.requests}
    assert sent == {(basic("me:p@ss"), "blue")}


async def test_a_token_for_each_request(server, kind):
    async with hosting(server.entry(kind, auth=Counting())) as host:
        await call(host)
        await host.reconnect("s")
    tokens = [request.headers["authorization"] for request in server.requests]
    assert len(set(tokens)) == len(tokens) > 1


async def test_an_auth_that_fetches_a_token_after_a_401(nursery, server, kind):
    class Fetching(httpx2.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                token = (yield httpx2.Request("POST", issuer.url())).json()["token"]
                request.url = request.url.copy_add_param("token", token)
                yield request

    async def check(request):
        request.query, _, token = request.query.partition("token=")
        request.query = request.query.rstrip("=&")
        if token != SECRET:
            await request.respond(401)

    issuer = await RemoteServer().start(nursery)
    issuer.script = lambda request: request.respond(200, {"token": SECRET})
    server.script = check
    async with hosting(server.entry(kind, auth=Fetching(), headers={"X-Key": "ours"})) as host:
        await call(host)
    assert server.calls == ["hi"]
    assert not any("x-key" in request.headers for request in issuer.requests)


async def test_an_auth_that_raises(server, kind):
    class Raising(httpx2.Auth):
        def auth_flow(self, request):
            raise KeyError("vault")

    assert "credentials for it failed: 'vault'" in await failure_of(
        server.entry(kind, auth=Raising())
    )


async def test_an_auth_that_objects_to_a_404_does_not_stop_the_renewal(server):
    class Strict(httpx2.Auth):
        def auth_flow(self, request):
            (yield request).raise_for_status()

    async with hosting(server.entry(auth=Strict())) as host:
        server.sessions.clear()
        assert await call(host) == "hi"


@pytest.mark.parametrize("status", [200, 500])
async def test_an_auth_cannot_send_again_what_may_have_run(server, status):
    class Insistent(httpx2.Auth):
        def auth_flow(self, request):
            yield request
            yield request

    server.script = on("tools/call", lambda request: request.respond(status))
    async with hosting(server.entry(auth=Insistent())) as host:
        assert (await failed_call(host)).may_have_run
    assert len(server.seen("tools/call")) == 1


async def test_cookies_go_back(server):
    async def sticky(request):
        if request.rpc == "server/discover":
            await request.respond(400, "", {"set-cookie": "node=7; Path=/"})

    server.script = sticky
    async with hosting(server.entry()):
        assert {request.headers.get("cookie") for request in list(server.requests)[1:]} == {
            "node=7"
        }


@pytest.mark.parametrize(
    ("status", "challenge"), [(401, CHALLENGE), (403, CHALLENGE), (302, CHALLENGE), (401, None)]
)
async def test_a_refusal_needs_auth(server, kind, status, challenge):
    headers = {"www-authenticate": challenge, "location": "/login"} if challenge else {}
    server.script = lambda request: request.respond(status, "", headers)
    async with hosting(server.entry(kind), "needs-auth") as host:
        assert host.servers["s"].challenge == challenge
        assert f"HTTP {status}" in host.servers["s"].error
        server.script = None
        assert (await host.reconnect("s")).status == "connected"


@pytest.mark.parametrize("kind", ["http", "sse"])
@pytest.mark.parametrize(("status", "after"), [(401, "needs-auth"), (403, "connected")])
async def test_a_refusal_in_mid_conversation(server, kind, status, after):
    headers = {"www-authenticate": CHALLENGE}
    server.script = on("tools/call", lambda request: request.respond(status, "", headers))
    async with hosting(server.entry(kind)) as host:
        assert not (await failed_call(host)).may_have_run
        assert (host.servers["s"].status, host.servers["s"].challenge) == (after, CHALLENGE)
    assert len(server.seen("tools/call")) == 1


def quote(request):
    return f"{request.target} {request.headers['authorization']} {request.headers['x-api-key']}"


LEAKS = {
    "nothing": None,
    "a body": lambda r: r.respond(500, quote(r)),
    "an error": lambda r: r.respond(400, error(r.message, -32000, quote(r))),
    "a challenge": lambda r: r.respond(401, "", {"www-authenticate": f'Basic realm="{quote(r)}"'}),
    "a redirect": lambda r: r.respond(307, "", {"location": r.target, "set-cookie": f"a={SECRET}"}),
    "garbage": lambda r: r.raw(f"{quote(r)}\r\n\r\n".encode()),
    "an event": lambda r: r.respond(200, f"data: {quote(r)}\n\n"),
}


@pytest.mark.parametrize("leak", LEAKS)
async def test_no_secret_shows_whatever_the_server_quotes(server, kind, leak, caplog):
    class Keyed(Counting):
        def auth_flow(self, request):
            request.headers["x-api-key"] = "hunter2-computed"
            return super().auth_flow(request)

    caplog.set_level(logging.DEBUG)
    server.script = LEAKS[leak]
    url = server.url(kind).replace("//", "//me:hunter2-password@") + "?key=hunter2-query"
    expect = {"nothing": "connected", "a challenge": "needs-auth"}.get(leak, "failed")
    async with hosting({"type": kind, "url": url, "auth": Keyed()}, expect) as host:
        shown = [host, host.servers, host.servers["s"].to_dict(), await failed_call(host, "refuse")]
        if kind == "ws" and leak == "nothing":
            async with host.watch() as changes:
                [outbox] = server.listeners
                outbox.send(Ping(b"hunter2-query"))
                outbox.send(CloseConnection(1008, "bad key hunter2-query"))
                shown.append(await changes.receive())
    assert "hunter2" not in repr(shown) + caplog.text


async def test_other_users_of_httpx_keep_their_debug_log(server, caplog):
    caplog.set_level(logging.DEBUG)
    async with hosting(server.entry()), httpx2.AsyncClient(trust_env=False) as client:
        await client.get(server.url("elsewhere"))
    assert caplog.text.count("receive_response_headers.complete") == 1
