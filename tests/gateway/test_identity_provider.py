"""Signing in, in both directions, against `oidc-provider`."""

import contextlib
import subprocess
import time
from pathlib import Path

import pytest
import trio

from tests.gateway.team import (
    link_for,
    new_http,
    says_the_key,
    submit,
    team,
    web_server,
    write_users,
)
from tests.support.outside import TOOLS, missing, program
from trio_mcp_host import HostOptions, login, logout, open_host

pytestmark = pytest.mark.slow


def node(script, *arguments):
    return [program("node"), Path(__file__).with_name(script), TOOLS.resolve(), *arguments]


@pytest.fixture(scope="module")
def issuer():
    if not (TOOLS / "node_modules" / "oidc-provider").exists():
        missing("oidc-provider is missing; run `nox -s tools`")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(node("provider.mjs"), **pipes) as process:  # It ends with its stdin.
        yield next(line for line in process.stdout if line.startswith("http")).strip()


def browser_of(subject):
    return new_http(follow_redirects=True, cookies={"me": subject})


@contextlib.asynccontextmanager
async def gateway_of(issuer, **options):
    """A gateway for the provider's users, each with a key of their own for its server."""
    users = {name: {"subject": name, "env": {"KEY": f"of-{name}"}} for name in ("u1", "u2")}
    file = write_users(users, identityProvider={"issuer": issuer, "scopes": ["mcp"]})
    async with web_server(says_the_key) as url:
        entry = {"url": url, "headers": {"X-Key": "${KEY}"}, "oauth": False}
        async with team(file, {"s": entry}, **options) as t:
            await t.http.get(f"{issuer}/events")
            yield t


@pytest.mark.parametrize("path", ["", "/g"])
async def test_the_official_client_signs_in_to_the_gateway(issuer, path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    async with gateway_of(issuer, groups={"g": ["s__*"]}) as t, browser_of("u2") as browser:
        client = await trio.lowlevel.open_process(node("signing_in.mjs", t.url + path), **pipes)
        try:
            url = (await client.stdout.receive_some()).decode().strip()
            while url.startswith(issuer):
                response = await browser.get(url, follow_redirects=False)
                url = str(response.next_request.url)
            await client.stdin.send_all(url.partition("?")[2].encode())
            assert await client.stdout.receive_some() == b"key of-u2\n"
        finally:
            client.kill()
            await client.wait()


async def test_our_own_login_refresh_and_logout(issuer, monkeypatch):
    async def whoami():
        return (await host.call_tool("mcp__team__s__whoami")).content[0].text

    async def events():
        return (await t.http.get(f"{issuer}/events")).json()

    async with gateway_of(issuer) as t, browser_of("u1") as browser:
        async with open_host(HostOptions(mcp_servers={"team": {"url": t.url}})) as host:
            assert (await login(host, "team", open_url=browser.get)).status == "connected"
            assert (await whoami(), await events()) == ("key of-u1", ["authorization_code"])

            now = time.time
            with monkeypatch.context() as later:
                later.setattr(time, "time", lambda: now() + 3590)
                # If a background request began the refresh, a call goes on with the old token.
                with trio.fail_after(60):
                    while not (granted := await events()):
                        assert await whoami() == "key of-u1"
                assert (await whoami(), granted) == ("key of-u1", ["refresh_token"])

            assert await logout(host, "team")
            assert (host.servers["team"].status, await events()) == ("needs-auth", ["revoked"])


async def test_the_provider_says_who_has_opened_a_link(issuer):
    """The server to sign in to is another gateway, which has the same provider."""
    async with gateway_of(issuer) as upstream, browser_of("u1") as own, browser_of("u2") as other:
        with contextlib.chdir(Path.home()):
            provider = {"issuer": issuer}
            listed = {"ann": {"token": "a", "subject": "u1"}, "bob": {"subject": "u2"}}
            users = write_users(listed, identityProvider=provider)
            async with team(users, {"up": {"url": upstream.url}}) as t:
                metadata = {"redirect_uris": [f"{t.url}/sign-in/provider"]}
                client = (await t.http.post(f"{issuer}/reg", json=metadata)).json()
                provider |= {
                    "clientId": client["client_id"],
                    "clientSecret": client["client_secret"],
                }
                write_users(listed, identityProvider=provider)
                await t.gateway.reload_users()

                link = await link_for(ann := t.client("a"), "up")
                assert "not yours" in (await submit(other, link, "a")).text
                assert "Signed in to up" in (await submit(own, link)).text
                assert await ann.text("up__s__whoami") == "key of-u1"
