"""Signing in and staying signed in, against a real authorization server on loopback."""

import contextlib
import json
import logging
import shutil
import stat
import subprocess
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import httpx2
import pytest
import trio
import trio.testing
from mcp.client import oauth

from tests.support.oauth_server import CLIENT_ID, CLIENT_SECRET, Grant, Reply, oauth_server
from tests.support.remote_server import RemoteServer
from trio_mcp_host import AuthError, CallError, HostError, HostOptions, login, logout, open_host

pytestmark = pytest.mark.slow

KNOWN_CLIENT = {"clientId": CLIENT_ID, "clientSecret": CLIENT_SECRET}
STORE = Path("tokens/v1/oauth.sqlite3")  # Each test runs in a folder of its own.
CODE, REFRESH = "authorization_code", "refresh_token"
PROMPTLY = 10  # Not a measurement. It tells "at once" from the library's 30 s, on any machine.


@pytest.fixture
async def server():
    async with oauth_server() as server:
        yield server


@pytest.fixture(autouse=True)
def no_real_browser(monkeypatch):
    opened = []
    monkeypatch.setattr("webbrowser.open", opened.append)
    yield
    assert opened == []


@pytest.fixture
def let_pass(monkeypatch):
    """Tokens age by the wall clock, as they outlive the process."""

    def let_pass(seconds, now=time.time):
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return let_pass


def host_for(server, entry=(), **options):
    servers = {"s": {"url": server.url, **dict(entry)}}
    if "headersHelper" in servers["s"]:  # Only a file's is run.
        Path("servers.json").write_text(json.dumps({"mcpServers": servers}))
        servers = "servers.json"
    options = {
        "mcp_servers": servers,
        "token_dir": "tokens",
        "cache_dir": "cache",
        "discovery_cache": False,
        **options,
    }
    return open_host(HostOptions(**options))


async def sign_in(server, entry=(), **options):
    async with host_for(server, entry, **options) as host:
        assert (await login(host, "s", open_url=server.browser)).status == "connected"


async def scopes(host, tool="whoami"):
    return (await host.call_tool(f"mcp__s__{tool}")).content[0].text


def service(server, **fields):
    grant = {"grantType": "client_credentials", "issuer": server.issuer, "scopes": ["read"]}
    return {"oauth": {**KNOWN_CLIENT, **grant, **fields}}


def answering(reply):
    async def route(request):
        return reply

    return route


# Signing in


async def test_a_refusal_is_needs_auth_and_nothing_more(server):
    async with host_for(server) as host:
        status = host.servers["s"]
        with pytest.raises(CallError, match="needs-auth") as caught:
            await scopes(host)
    assert (status.status, status.challenge) == ("needs-auth", server.challenge())
    assert "login(host, 's')" in status.error  # The command line has another token_dir.
    assert not caught.value.may_have_run
    assert {request.path for request in server.requests} == {"/mcp"}
    assert not STORE.parent.exists()


async def test_login_connects_and_the_next_host_uses_the_token(server):
    async with host_for(server) as host:
        status = await login(host, "s", open_url=server.browser)
        assert (status.status, status.challenge) == ("connected", None)
        assert await scopes(host) == "read"
    async with host_for(server) as host:
        assert await scopes(host) == "read"
    assert (server.visits, server.grant_types) == (1, [CODE])


@pytest.mark.parametrize(
    ("kind", "modern"), [("http", False), ("http", True), ("sse", False), ("ws", False)]
)
async def test_every_remote_transport_signs_in_and_refreshes(server, nursery, kind, modern):
    async def guard(request):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if request.path == "/metadata":
            metadata = {"resource": origin, "authorization_servers": [server.issuer]}
            await request.respond(200, metadata)
        elif token not in server.access_tokens:
            challenge = f'Bearer resource_metadata="{origin}/metadata"'
            await request.respond(401, "who?", {"www-authenticate": challenge})

    remote = await RemoteServer(modern=modern).start(nursery)
    remote.script, origin = guard, f"http://127.0.0.1:{remote.port}"
    async with host_for(server, remote.entry(kind)) as host:
        assert host.servers["s"].status == "needs-auth"
        assert (await login(host, "s", open_url=server.browser)).status == "connected"
    server.access_tokens.clear()
    async with host_for(server, remote.entry(kind)) as host:
        assert (await host.call_tool("mcp__s__echo", {"text": "hi"})).content[0].text == "hi"
    assert server.grant_types == [CODE, REFRESH]


async def test_a_token_belongs_to_the_url(server):
    await sign_in(server)
    servers = {"renamed": {"url": server.url}, "s": {"url": f"{server.url}/other"}}
    async with host_for(server, mcp_servers=servers) as host:
        assert [status.status for status in host.servers.values()] == ["connected", "needs-auth"]
    sent = [request.headers for request in server.requests if request.path == "/mcp/other"]
    assert sent
    assert not any("authorization" in headers for headers in sent)


async def test_scopes_and_port_can_be_chosen(server):
    with trio.socket.socket() as free:
        await free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    async with host_for(server, {"oauth": {"scopes": "a b", "callbackPort": port}}) as host:
        await login(host, "s", open_url=server.browser)
        assert await scopes(host) == "a b"
    assert server.clients["client-1"]["redirect_uris"] == [f"http://localhost:{port}/callback"]


async def test_login_leaves_a_disabled_server_disabled(server):
    async with host_for(server, {"disabled": True}) as host:
        assert (await login(host, "s", open_url=server.browser)).status == "disabled"
        assert (await host.set_enabled("s", True)).status == "connected"


async def test_more_scope_costs_one_call_until_the_next_login(server):
    await sign_in(server)
    async with host_for(server) as host:
        with pytest.raises(CallError, match=r"more scopes.*sign in with") as caught:
            await scopes(host, "admin")
        assert not caught.value.may_have_run
        assert await scopes(host) == "read"
        status = host.servers["s"]
        assert status.status == "connected"
        assert 'scope="admin", error="insufficient_scope"' in status.challenge
        assert (await login(host, "s", open_url=server.browser)).challenge is None
        assert await scopes(host, "admin") == "read admin"
    assert (server.calls, server.grant_types) == (["whoami", "admin"], [CODE, CODE])


@pytest.mark.parametrize(
    ("settings", "entry", "cause"),
    [
        ({"consents": False}, {}, "access_denied"),
        ({"registration": False}, {}, "Registration; register a client .* oauth.clientId"),
        ({}, {"oauth": KNOWN_CLIENT}, "secret sent to 'http://127.0.0.1:.* oauth.issuer"),
        ({}, {"oauth": {"clientMetadataUrl": "https://no-path.invalid"}}, "with a path"),
        ({}, {"headers": {"Authorization": "Bearer fixed"}}, "credentials of its own"),
        ({}, {"auth": httpx2.BasicAuth("user", "password")}, "credentials of its own"),
        ({}, {"headers": {"Bad Name": ""}}, "cannot be used"),
    ],
)
async def test_a_login_that_fails_says_why(settings, entry, cause):
    async with oauth_server(**settings) as server, host_for(server, entry) as host:
        before = host.servers["s"]
        with pytest.raises(AuthError, match=f"server 's' .*{cause}"):
            await login(host, "s", open_url=server.browser)
        assert host.servers["s"] == before


async def test_a_browser_that_fails_or_never_returns(server):
    async def broken(url):
        raise LookupError("no display")

    async def abandoned(url):
        await trio.sleep_forever()

    async with host_for(server) as host:
        with pytest.raises(AuthError, match="open_url failed") as caught:
            await login(host, "s", open_url=broken)
        assert isinstance(caught.value.__cause__, LookupError)
        with pytest.raises(AuthError, match="Timed out waiting"):
            await login(host, "s", open_url=abandoned, timeout=0.01)


async def test_login_to_a_server_that_is_down_says_so(server):
    with trio.socket.socket() as deaf:
        await deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/mcp"
        async with host_for(server, {"url": url}) as host:
            with pytest.raises(AuthError, match="connection refused"):
                await login(host, "s", open_url=server.browser)


async def test_discovery_follows_a_redirect(server):
    path = "/.well-known/oauth-authorization-server"

    async def redirect_once(request):
        return None if request.query else Reply(302, None, {"location": f"{path}?moved=1"})

    server.routes[path] = redirect_once
    await sign_in(server)


@pytest.mark.parametrize("action", [login, logout])
async def test_only_a_remote_server_of_an_open_host_has_a_login(server, action):
    local = {"command": "unused", "disabled": True}
    async with host_for(server, mcp_servers={"s": {"url": server.url}, "local": local}) as host:
        with pytest.raises(AuthError, match="not remote"):
            await action(host, "local")
    with pytest.raises(HostError, match="closed"):
        await action(host, "s")


# Staying signed in


@pytest.mark.parametrize("age", [3599, 3601], ids=["nearly expired", "expired"])
async def test_a_token_is_refreshed_when_due(server, let_pass, age):
    await sign_in(server)
    async with host_for(server) as host:
        let_pass(age)
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(scopes, host)
    assert (server.grant_types, len(server.calls)) == ([CODE, REFRESH], 5)


async def test_a_401_in_mid_conversation_gets_one_refresh(server):
    await sign_in(server)
    async with host_for(server) as host:
        server.access_tokens.clear()
        assert await scopes(host) == "read"
    assert (server.grant_types, server.calls) == ([CODE, REFRESH], ["whoami"])


@pytest.mark.parametrize("refused", ["the refresh", "the new token"])
async def test_a_401_that_a_refresh_does_not_cure_is_needs_auth(server, refused):
    await sign_in(server)
    async with host_for(server) as host:
        server.routes["/mcp"] = answering(Reply(401, None, {"www-authenticate": "Bearer"}))
        if refused == "the refresh":
            server.refresh_tokens.clear()
        with pytest.raises(CallError, match="sign in with") as caught:
            await scopes(host)
        assert not caught.value.may_have_run
        assert (host.servers["s"].status, host.servers["s"].challenge) == ("needs-auth", "Bearer")
        assert server.grant_types == [CODE, REFRESH]
        server.routes.clear()
        await login(host, "s", open_url=server.browser)
        assert await scopes(host) == "read"


async def test_an_outage_of_the_token_endpoint_signs_nobody_out(server, let_pass):
    await sign_in(server)
    async with host_for(server) as host:
        let_pass(3601)
        server.routes["/token"] = answering(Reply(503))
        with pytest.raises(CallError, match=r"did not run.*HTTP 503"):
            await scopes(host)
        server.routes.clear()
        let_pass(3700)
        assert await scopes(host) == "read"


CALLER = """
import sys, trio
from trio_mcp_host import HostOptions, open_host

async def main():
    servers = {"s": {"url": sys.argv[1]}}
    options = HostOptions(mcp_servers=servers, token_dir="tokens", discovery_cache=False)
    async with open_host(options) as host:
        while await trio.to_thread.run_sync(sys.stdin.readline):
            await host.call_tool("mcp__s__whoami")
            sys.stdout.buffer.write(b"!")
            sys.stdout.flush()

trio.run(main)
"""


async def test_two_processes_share_a_rotating_token(server):
    await sign_in(server)
    refusals, refused = trio.open_memory_channel(10)

    async def note_refusal(request):
        reply = server.answer(request)
        if reply.status == 401:
            refusals.send_nowait(None)
        return reply

    async def wait_until_both_want_a_refresh(request):
        await refused.receive()
        await refused.receive()

    async def both_call():
        for process in processes:
            await process.stdin.send_all(b"\n")
        assert [await process.stdout.receive_some() for process in processes] == [b"!", b"!"]

    command = [sys.executable, "-c", CALLER, server.url]
    run = partial(trio.run_process, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            processes = [await nursery.start(run) for _ in range(2)]
            await both_call()
            server.routes = {"/mcp": note_refusal, "/token": wait_until_both_want_a_refresh}
            for _ in range(3):
                server.access_tokens.clear()
                await both_call()
            for process in processes:
                await process.stdin.aclose()
    assert server.grant_types == [CODE, REFRESH, REFRESH, REFRESH]


# Clients that were registered in advance, and the application's own credentials


async def test_a_mistyped_secret_is_refused_in_the_issuers_words(server):
    with pytest.raises(AuthError, match="invalid_client"):
        await sign_in(
            server, {"oauth": KNOWN_CLIENT | {"issuer": server.issuer, "clientSecret": "no"}}
        )


@pytest.mark.parametrize("names_issuer", [True, False])
async def test_a_known_client_from_login_to_logout(server, let_pass, names_issuer):
    """An earlier release stored tokens for entries that name no issuer."""
    await sign_in(server, entry := {"oauth": KNOWN_CLIENT | {"issuer": server.issuer}})
    entry = entry if names_issuer else {"oauth": KNOWN_CLIENT}
    assert CLIENT_SECRET.encode() not in await trio.Path(STORE).read_bytes()
    let_pass(3601)
    async with host_for(server, entry) as host:
        assert await scopes(host) == "read"
        assert await logout(host, "s")
    assert (list(server.clients), server.grant_types) == ([CLIENT_ID], [CODE, REFRESH])
    assert all(grant.ended for grant in server.refresh_tokens.values())


async def test_a_client_secret_stays_with_its_first_issuer(server):
    await sign_in(server, {"oauth": KNOWN_CLIENT | {"issuer": server.issuer}})
    async with oauth_server() as other, host_for(server, {"oauth": KNOWN_CLIENT}) as host:
        moved = Reply(200, {"resource": server.url, "authorization_servers": [other.issuer]})
        server.routes["/.well-known/oauth-protected-resource/mcp"] = answering(moved)
        with pytest.raises(AuthError, match=r"not your client's issuer; .*oauth\.issuer"):
            await login(host, "s", open_url=server.browser)
    assert other.requests == []


async def test_client_credentials_need_no_login_and_no_store(server, let_pass):
    async with host_for(server, service(server)) as host:
        assert await scopes(host) == "read"
        assert len(server.grant_types) == 1
        let_pass(3601)
        assert await scopes(host) == "read"
    assert server.grant_types == ["client_credentials"] * 2
    assert not STORE.parent.exists()


async def test_wrong_client_credentials_are_needs_auth(server):
    async with host_for(server, service(server, clientSecret="mistyped")) as host:
        status = host.servers["s"]
    assert status.status == "needs-auth"
    assert "invalid_client" in status.error
    assert "check the credentials" in status.error


async def test_advice_names_no_setting_that_we_lack(server):
    wrong = Reply(200, {"resource": f"{server.url}/2", "authorization_servers": [server.issuer]})
    server.routes["/.well-known/oauth-protected-resource/mcp"] = answering(wrong)
    advice = "is for a different resource; check that the url is the one that the server documents"
    async with host_for(server, service(server)) as host:
        assert advice in host.servers["s"].error
    async with host_for(server) as host:
        with pytest.raises(AuthError, match=f"{advice}$"):
            await login(host, "s", open_url=server.browser)


async def test_the_applications_auth_is_asked_for_each_request(server):
    class Fresh(httpx2.Auth):
        def auth_flow(self, request):
            request.headers["authorization"] = f"Bearer {server.token()}"
            yield request

    async with host_for(server, {"auth": Fresh()}) as host:
        assert await scopes(host) == "read"
    sent = [request.headers["authorization"] for request in server.requests]
    assert len(set(sent)) == len(sent) > 3


async def test_an_auth_from_the_mcp_package_works(server):
    auth = oauth.BrowserAuth("an application", open_url=server.browser)
    async with host_for(server, {"auth": auth}) as host:
        assert await scopes(host, "admin") == "read admin"
    assert server.visits == 2


async def test_an_authorization_header_wins_over_a_stored_token(server):
    await sign_in(server)
    async with host_for(server, {"headers": {"Authorization": "Bearer revoked"}}) as host:
        assert host.servers["s"].status == "needs-auth"
        assert "check the credentials" in host.servers["s"].error


# Signing out


async def test_logout_revokes_and_forgets(server):
    await sign_in(server)
    async with host_for(server) as host:
        assert await logout(host, "s")
        assert (host.servers["s"].status, dict(host.tools)) == ("needs-auth", {})
        assert not await logout(host, "s")
    assert all(grant.ended for grant in server.refresh_tokens.values())
    stored = await trio.Path(STORE).read_bytes()
    assert not any(secret.encode() in stored for secret in server.secrets)


async def test_logout_forgets_a_token_that_cannot_be_revoked(server):
    await sign_in(server)
    server.routes["/revoke"] = answering(Reply(503))
    async with host_for(server) as host:
        assert await logout(host, "s")
        assert host.servers["s"].status == "needs-auth"


async def test_logout_does_not_wake_a_lazy_server(server):
    await sign_in(server, discovery_cache=True)
    server.requests.clear()
    async with host_for(server, discovery_cache=True, lazy=True) as host:
        assert host.tools
        assert await logout(host, "s")
        assert (dict(host.tools), host.servers["s"].tools) == ({}, ())
        assert [request.path for request in server.requests] == ["/revoke"]
        assert (await host.wait_ready("s")).status == "needs-auth"


async def test_login_and_logout_evict_the_tool_cache(server):
    async def cached():
        async with host_for(server, discovery_cache=True, lazy=True) as host:
            return host.servers["s"].cached

    await sign_in(server, discovery_cache=True)
    assert await cached()
    # Disabled, so that no new listing hides the eviction.
    async with host_for(server, {"disabled": True}, discovery_cache=True) as host:
        await login(host, "s", open_url=server.browser)
    assert not await cached()

    await sign_in(server, discovery_cache=True)
    async with host_for(server, discovery_cache=True) as host:
        assert host.servers["s"].cached
        await logout(host, "s")
        assert dict(host.tools) == {}
    assert list(await trio.Path("cache").iterdir()) == []


# The store


@pytest.mark.skipif(sys.platform == "win32", reason="modes are POSIX's")
async def test_the_store_is_private(server):
    await sign_in(server)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in STORE.parents[1].rglob("*")}
    assert modes == {STORE.parent: 0o700, STORE: 0o600}


def damage():
    STORE.write_bytes(b"not a database, " * 100)


def replace_with_folder():
    STORE.unlink()
    STORE.mkdir()


def make_read_only():
    """By the file's own header, since modes do not hold for root."""
    with STORE.open("r+b") as file:
        file.seek(18)
        file.write(b"\x03")


@pytest.mark.parametrize("mishap", [damage, replace_with_folder, make_read_only])
async def test_a_store_that_cannot_be_used_is_named(server, let_pass, caplog, mishap):
    await sign_in(server)
    mishap()
    let_pass(3601)
    problem = f"the token store in {STORE.parent.absolute()} cannot be used"
    async with host_for(server) as host:
        assert host.servers["s"].status == "needs-auth"
        assert problem in host.servers["s"].error + caplog.text
        for action in (partial(login, open_url=server.browser), logout):
            with trio.fail_after(PROMPTLY), pytest.raises(AuthError) as caught:
                await action(host, "s")
            assert problem in str(caught.value)
        assert server.grant_types == [CODE]  # No token was spent that could not be replaced.
        shutil.rmtree(STORE.parent)
        assert (await login(host, "s", open_url=server.browser)).status == "connected"


async def test_a_store_that_cannot_be_made_fails_before_the_browser_opens(server):
    await trio.Path("tokens").write_text("a file")
    async with host_for(server) as host:
        with pytest.raises(AuthError, match=r"token store in .*Not a directory.*token_dir"):
            await login(host, "s", open_url=server.browser)
    assert server.visits == 0


async def test_tokens_of_format_1_still_open(server):
    """Never write this fixture anew: it stands for what users already have on their disks."""
    shutil.copytree(Path(__file__).parents[1] / "stored" / "tokens-v1", STORE.parent)
    # Its URL is part of its key. As a proxy, our server can answer for one with no port.
    env = {"HTTP_PROXY": server.issuer, "NO_PROXY": "<-loopback>"}
    server.issuer = "http://fixture.localhost"
    server.clients["client-1"] = {}
    server.refresh_tokens["dummy-refresh-0004"] = Grant("client-1", server.url, ["from 2023"])
    async with host_for(server, env=env) as host:
        assert await scopes(host) == "from 2023"
    assert server.grant_types == [REFRESH]


# A token endpoint that hangs


@pytest.fixture(params=["no answer", "half an answer"])
def hang(request, server):
    """Make the token endpoint hang. The event is set once a request has reached it."""

    def hang():
        reached = trio.Event()

        async def route(_):
            reached.set()
            if request.param == "no answer":
                await trio.sleep_forever()
            return Reply(200, {}, stalls=True)

        server.routes["/token"] = route
        return reached

    return hang


@contextlib.contextmanager
def promptly():
    """`fail_after` cannot see through a shield."""
    start = trio.current_time()
    yield
    assert trio.current_time() - start < PROMPTLY


@pytest.mark.parametrize("during", ["start-up", "a call", "login", "client credentials"])
async def test_a_cancelled_host_does_not_wait_for_a_token(server, let_pass, hang, during):
    async def use():
        async with host_for(server, service(server) if during == "client credentials" else {}) as h:
            let_pass(3601)
            await (login(h, "s", open_url=server.browser) if during == "login" else scopes(h))

    await sign_in(server)
    if during == "start-up":
        let_pass(3601)
    reached = hang()
    with promptly():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(use)
            await reached.wait()
            await trio.testing.wait_all_tasks_blocked(0.01)
            nursery.cancel_scope.cancel()
        # It left neither a lock nor a back-off behind.
        server.routes.clear()
        async with host_for(server) as host:
            assert await scopes(host) == "read"


async def test_deadlines_hold_while_a_token_request_hangs(server, let_pass, hang):
    await sign_in(server)
    let_pass(3601)
    hang()
    with promptly():
        async with host_for(server, mcp_timeout=0.2, close_grace=0.01, term_grace=0.01) as host:
            assert "MCP_TIMEOUT" in (await host.wait_ready("s")).error
            assert "MCP_TIMEOUT" in (await host.reconnect("s")).error
            await host.set_enabled("s", False)
            await host.remove_server("s")


async def test_a_call_that_gives_up_does_not_lose_a_rotating_token(server):
    await sign_in(server)
    given_up = trio.Event()

    async def slow(request):
        reply = server.answer(request)  # The old token is spent from here on.
        call.cancel()
        await given_up.wait()
        return reply

    async with host_for(server) as host:
        server.access_tokens.clear()
        server.routes["/token"] = slow
        with trio.CancelScope() as call:
            await scopes(host)
        given_up.set()
        assert await scopes(host) == "read"
    assert (server.grant_types, server.calls) == ([CODE, REFRESH], ["whoami"])


# Secrets


@pytest.mark.parametrize("entry", [{}, {"oauth": KNOWN_CLIENT}], ids=["dynamic", "known"])
async def test_no_secret_is_ever_shown(server, caplog, entry):
    caplog.set_level(logging.DEBUG)
    entry = {**entry, "url": f"{server.url}?api_key=dummy-key-in-url", "disabled": True}
    if "oauth" in entry:
        entry["oauth"] = KNOWN_CLIENT | {"issuer": server.issuer}
    shown = []

    async def quote_the_request(request):
        return Reply(400, {"error": "invalid_grant", "error_description": request.body.decode()})

    async def fails(action):
        with pytest.raises(HostError) as caught:
            await action
        shown.extend([*traceback.format_exception(caught.value), vars(caught.value), host])
        shown.extend([host.servers["s"], host.servers["s"].to_dict()])

    async with host_for(server, entry) as host:
        await login(host, "s", open_url=server.browser)
        await host.set_enabled("s", True)
        server.access_tokens.clear()
        await fails(host.call_tool("mcp__s__leak"))
        await fails(host.call_tool("mcp__s__admin"))
        server.access_tokens.clear()
        server.routes["/token"] = quote_the_request
        await fails(scopes(host))
        await fails(login(host, "s", open_url=server.browser))
        await logout(host, "s")
    text = repr([shown, [(record.getMessage(), vars(record)) for record in caplog.records]])
    assert "no luck with ***" in text
    assert "HTTP Request: POST" in text
    assert [secret for secret in [*server.secrets, "dummy-key-in-url"] if secret in text] == []
