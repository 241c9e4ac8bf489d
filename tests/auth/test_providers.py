"""Authorization servers and gateways that depart from the specification, as real ones do."""

import json
import re
import socket
from pathlib import Path

import pytest
import trio

from tests.auth import test_auth
from tests.auth.test_auth import (
    CODE,
    KNOWN_CLIENT,
    REFRESH,
    answering,
    host_for,
    scopes,
    service,
    sign_in,
)
from tests.support.oauth_server import CLIENT_ID, CLIENT_SECRET, Reply, oauth_server
from tests.support.outside import ROOT
from tests.support.processes import linux_only, wait_gone
from trio_mcp_host import AuthError, CallError, login, logout

server, let_pass, no_real_browser = test_auth.server, test_auth.let_pass, test_auth.no_real_browser

METADATA = "/.well-known/oauth-authorization-server"
RESOURCE = "/.well-known/oauth-protected-resource/mcp"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def recipe(name, server):
    """The `oauth` object that the guide gives, pointed at the mock."""
    guide = (ROOT / "docs" / "signing-in.md").read_text(encoding="utf-8")
    text = next(
        block for block in re.findall(r"(?s)```json(.*?)```", guide) if f'"{name}"' in block
    )
    text = re.sub(r"https://(auth.atlassian|accounts.google).com", server.issuer, text)
    text = re.sub(r"\$\{\w+_ID\}", CLIENT_ID, re.sub(r"\$\{\w+_SECRET\}", CLIENT_SECRET, text))
    oauth = json.loads(text.replace("8765", str(free_port())))["mcpServers"][name]["oauth"]
    return {"oauth": oauth}


def asked(server):
    return [request.query for request in server.requests if request.path == "/authorize"][-1]


async def refusal(server, entry=()):
    async with host_for(server, entry) as host:
        with pytest.raises(AuthError) as caught:
            await login(host, "s", open_url=server.browser, timeout=30)
    return str(caught.value)


async def stays_signed_in(server, entry):
    await sign_in(server, entry)
    server.access_tokens.clear()
    async with host_for(server, entry) as host:
        assert host.servers["s"].status == "connected"
    assert server.grant_types[-2:] == [CODE, REFRESH]


# The guide


async def test_entra(server):
    server.registration = server.takes_resource = False
    server.metadata = {"code_challenge_methods_supported": None}
    server.clients[CLIENT_ID] = {}
    entry = recipe("work", server)

    def without(key):
        return {"oauth": {k: v for k, v in entry["oauth"].items() if k != key}}

    assert "oauth.assumePkceSupport" in await refusal(server, without("assumePkceSupport"))
    error = await refusal(server, without("sendResource"))
    assert "AADSTS9010010" in error and "oauth.sendResource" in error and error.isprintable()
    await stays_signed_in(server, entry)
    assert asked(server)["code_challenge_method"] == "S256" and "prompt" not in asked(server)


async def test_google(server):
    entry = recipe("cloud", server)
    server.registration, server.offline_param = False, True
    server.clients[CLIENT_ID]["redirect_uris"] = [entry["oauth"]["redirectUri"]]
    await stays_signed_in(server, entry)


@pytest.mark.parametrize("client", [{}, KNOWN_CLIENT])
async def test_atlassian(server, client):
    async def tenants(request):
        return server._metadata(request)

    listed = {"resource": server.url, "authorization_servers": [f"{server.issuer}/TENANT"]}
    server.routes = {
        RESOURCE: answering(Reply(200, listed)),
        METADATA: answering(Reply(404)),
        f"{METADATA}/TENANT": tenants,
    }
    assert "oauth.authServerMetadataUrl" in await refusal(server, {"oauth": client})
    await stays_signed_in(server, {"oauth": recipe("jira", server)["oauth"] | client})


# The switches weaken nothing else


async def test_pkce_is_not_assumed_where_only_a_weaker_method_is_listed(server):
    server.metadata = {"code_challenge_methods_supported": ["plain"]}
    error = await refusal(server, {"oauth": {"assumePkceSupport": True}})
    assert "MCP forbids" in error and server.visits == 0


async def test_one_entrys_switches_do_not_reach_anothers_login(server):
    server.metadata = {"code_challenge_methods_supported": None}
    switches = {"assumePkceSupport": True, "authServerMetadataUrl": server.issuer + METADATA}
    entries = {"lax": {"url": server.url, "oauth": switches}, "s": {"url": f"{server.url}2"}}
    async with host_for(server, mcp_servers=entries) as host:
        await login(host, "lax", open_url=server.browser)
        with pytest.raises(AuthError, match="PKCE"):
            await login(host, "s", open_url=server.browser)


@pytest.mark.parametrize(
    ("reply", "oauth", "cause"),
    [
        (Reply(404), {}, "authServerMetadataUrl answered HTTP 404"),
        (Reply(200, ["no"]), {}, "no metadata"),
        (None, {"issuer": "https://login.example.com"}, "different issuer"),
    ],
)
async def test_a_metadata_url_that_cannot_be_used(server, reply, oauth, cause):
    server.routes[METADATA] = answering(reply)
    entry = {"oauth": {"authServerMetadataUrl": server.issuer + METADATA, **oauth}}
    assert cause in await refusal(server, entry)
    assert server.visits == 0


async def test_oauth_false_sends_no_stored_token(server):
    await sign_in(server)
    async with host_for(server, {"oauth": False}) as host:
        status = host.servers["s"]
        assert (status.status, status.can_sign_in) == ("needs-auth", False)
        with pytest.raises(AuthError):
            await login(host, "s", open_url=server.browser)


# Scopes, resources and registrations


@pytest.mark.parametrize("signs_out", [False, True])
async def test_a_login_in_another_process_asks_for_the_scope_that_was_refused(server, signs_out):
    await sign_in(server)
    async with host_for(server) as host:
        with pytest.raises(CallError):
            await scopes(host, "admin")
        if signs_out:
            await logout(host, "s")
        await sign_in(server)
        assert asked(server)["scope"] == ("read" if signs_out else "read admin")
        if not signs_out:
            assert await scopes(host, "admin") == "read admin"


async def test_without_resource_a_server_cannot_add_to_the_scopes_that_an_entry_names(server):
    entry = {"oauth": {"scopes": "read", "sendResource": False}}
    server.takes_resource = False
    await sign_in(server, entry)
    async with host_for(server, entry) as host:
        with pytest.raises(CallError):
            await scopes(host, "admin")
        with pytest.raises(AuthError, match=r"'admin'.*add it to oauth\.scopes"):
            await login(host, "s", open_url=server.browser, timeout=30)
    await sign_in(server, entry)
    assert asked(server)["scope"] == "read"


@pytest.mark.parametrize(("path", "status"), [("", "connected"), ("/other", "needs-auth")])
async def test_client_credentials_for_a_resource_that_is_the_origin(server, path, status):
    listed = {"resource": server.issuer + path, "authorization_servers": [server.issuer]}
    server.routes[RESOURCE] = answering(Reply(200, listed))
    async with host_for(server, service(server)) as host:
        assert host.servers["s"].status == status


async def test_a_refused_refresh_is_explained_without_its_token(server):
    async def refuse(request):
        said = f"Policy 7 ended {request.body.decode()}"
        return Reply(400, {"error": "invalid_grant", "error_description": said})

    await sign_in(server)
    server.access_tokens.clear()
    server.routes["/token"] = refuse
    async with host_for(server) as host:
        error = host.servers["s"].error
    assert "Policy 7 ended" in error
    assert not any(secret in error for secret in server.secrets)


@pytest.mark.parametrize("refreshes", [True, False])
async def test_a_registration_that_the_server_has_dropped_is_not_used_again(server, refreshes):
    server.offline_param = not refreshes
    await sign_in(server)
    for forgotten in (server.clients, server.access_tokens, server.refresh_tokens):
        forgotten.clear()
    async with host_for(server) as host:
        assert (await login(host, "s", open_url=server.browser, timeout=30)).status == "connected"


# Gateways


async def test_an_access_proxy_that_redirects(server):
    async def proxy(request):
        if request.headers.get("authorization", "")[7:] not in server.access_tokens:
            challenge = f'Cloudflare-Access resource_metadata="{server.issuer}{RESOURCE}"'
            return Reply(302, None, {"location": "/login-page", "www-authenticate": challenge})
        return None

    server.routes["/mcp"] = proxy
    async with host_for(server) as host:
        assert host.servers["s"].status == "needs-auth"
    await stays_signed_in(server, {})
    assert "/login-page" not in {request.path for request in server.requests}


@pytest.mark.parametrize(
    "entry", [{"headers": {"X-Gate": "open"}}, {"headersHelper": """echo '{"X-Gate": "open"}'"""}]
)
async def test_a_gateways_headers_go_to_its_origin_and_no_further(server, entry):
    async def gate(request):
        return None if request.headers.get("x-gate") == "open" else Reply(403, "<html>")

    server.routes = dict.fromkeys(("/mcp", RESOURCE, METADATA, "/register", "/token"), gate)
    await stays_signed_in(server, entry)
    async with oauth_server() as elsewhere:
        listed = {"resource": server.url, "authorization_servers": [elsewhere.issuer]}
        server.routes[RESOURCE] = answering(Reply(200, listed))
        async with host_for(server, entry, token_dir="other") as host:
            await login(host, "s", open_url=elsewhere.browser)
    assert elsewhere.grant_types[0] == CODE
    assert not any("x-gate" in request.headers for request in elsewhere.requests)


# headersHelper


async def test_an_entry_from_code_that_has_only_a_url_runs_no_command(server, caplog):
    entry = {"url": server.url, "headersHelper": "touch ran; echo {}"}
    async with host_for(server, mcp_servers={}) as host:
        assert (await host.add_server("s", entry)).status == "needs-auth"
    assert not Path("ran").exists()
    assert "run only from a file" in caplog.text


@linux_only
async def test_a_helper_runs_once_and_again_when_its_token_is_refused(server):
    command = """echo "$CLAUDE_CODE_MCP_SERVER_NAME $CLAUDE_CODE_MCP_SERVER_URL" >> runs
        printf '{"Authorization": "Bearer %s"}' "$(cat token)" """
    Path("token").write_text(server.token())
    entry = {"headersHelper": command, "headers": {"authorization": "Bearer stale"}}
    async with host_for(server, entry) as host:
        await scopes(host)
        assert Path("runs").read_text() == f"s {server.url}\n"
        server.access_tokens.clear()
        Path("token").write_text(server.token())
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(scopes, host)
        assert Path("runs").read_text().count("\n") == 2
        with pytest.raises(CallError, match=r"no luck with \*\*\*"):
            await scopes(host, "leak")
    assert server.calls.count("whoami") == 4


@linux_only
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("echo hunter2; echo vault is sealed >&2; exit 3", "code 3: 'vault is sealed'"),
        ("echo hunter2", "must print a JSON object"),
        (r"""printf '%s' '{"A": "hunter2\r\nB: c"}'""", "line break"),
        ("echo $$ > pid; sleep 60", "did not finish"),
    ],
)
async def test_a_helper_that_fails(server, nursery, mock_clock, command, cause):
    async def use_up_its_time():
        seen = {""}
        while True:
            await trio.sleep(0.01)
            if await pid.exists() and (running := await pid.read_text()) not in seen:
                seen.add(running)
                mock_clock.jump(10)

    mock_clock.rate, pid = 1, trio.Path("pid")
    if "sleep" in command:
        nursery.start_soon(use_up_its_time)
    async with host_for(server, {"headersHelper": command}) as host:
        error = (await host.wait_ready("s")).error
    assert cause in error and "hunter2" not in error
    assert server.requests == []
    if Path("pid").exists():
        await wait_gone(int(Path("pid").read_text()))
