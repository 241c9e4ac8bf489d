"""A stored token is one person's: no child host gets one from another host."""

import contextlib
import os

import attrs
import platformdirs
import pytest
import trio

from tests.auth.test_auth import scopes, service
from tests.support.agents import converse
from tests.support.oauth_server import oauth_server
from trio_mcp_host import AuthError, HostOptions, login, open_host

pytestmark = pytest.mark.slow


def default_token_dir():
    return platformdirs.user_data_path("trio-mcp-host") / "tokens"


@pytest.fixture
async def server():
    async with oauth_server() as server:
        yield server


@contextlib.asynccontextmanager
async def signed_in(server, parent=None, **options):
    options = HostOptions(mcp_servers={"s": {"url": server.url}}, **options)
    asked_for_stream = trio.Event()

    async def note_stream_request(request):
        if request.method == "GET" and "authorization" in request.headers:
            asked_for_stream.set()

    server.routes["/mcp"] = note_stream_request
    async with open_host(options, parent=parent) as host:
        await login(host, "s", open_url=server.browser)
        assert await scopes(host) == "read"
        # The host asks for the standing stream in the background, with its token. Once that is
        # refused it sends nothing more, so each later request is another host's.
        await asked_for_stream.wait()
        yield host, options


async def assert_has_no_token(server, options, parent):
    before = len(server.requests)
    async with open_host(options, parent=parent) as child:
        status = child.servers["s"]
        assert (status.status, status.tools, status.can_sign_in) == ("needs-auth", (), False)
        assert "token_dir of its own" in status.error and "login" not in status.error
        with pytest.raises(AuthError, match="token_dir of its own"):
            await login(child, "s", open_url=server.browser)
    assert not any("authorization" in request.headers for request in server.requests[before:])


@pytest.mark.parametrize("token_dir", [None, "operator"])
async def test_a_child_does_not_act_as_the_operator(server, token_dir):
    async with signed_in(server, token_dir=token_dir) as (host, shared_options):
        bare = attrs.evolve(shared_options, token_dir=None)
        keyed = HostOptions(mcp_servers={"s": {"url": server.url, "headers": {"X-API-Key": "ann"}}})
        os.symlink(token_dir or default_token_dir(), "alias")
        for options in (bare, keyed, shared_options, attrs.evolve(bare, token_dir="alias")):
            await assert_has_no_token(server, options, host)
        async with open_host(HostOptions(token_dir="ann"), parent=host) as child:
            await assert_has_no_token(server, shared_options, child)
        told = await converse(host=host, mcp_servers={"own": {"url": server.url}})
        assert {"name": "own", "status": "needs-auth"} in told.init["mcp_servers"]
        assert not any(name.startswith("mcp__own") for name in told.init["tools"])


async def test_a_childs_own_tokens_reach_no_other_host(server):
    async with open_host() as root:
        async with signed_in(server, root, token_dir="ann") as (ann, options):
            await assert_has_no_token(server, options, ann)
            await assert_has_no_token(server, attrs.evolve(options, token_dir=None), ann)
        async with open_host(options, parent=root) as ann_again:
            assert (ann_again.servers["s"].cached, await scopes(ann_again)) == (True, "read")
        async with open_host(attrs.evolve(options, token_dir="bob"), parent=root) as bob:
            assert (bob.servers["s"].tools, bob.servers["s"].can_sign_in) == ((), True)
            assert "login(host, 's')" in bob.servers["s"].error


async def test_a_child_gets_a_service_token_only_with_the_secret(server):
    def options(**fields):
        return HostOptions(mcp_servers={"s": {"url": server.url, **service(server, **fields)}})

    async with open_host(options()) as host:
        async with open_host(options(), parent=host) as child:
            assert await scopes(child) == "read"
        async with open_host(options(clientSecret="dummy-wrong"), parent=host) as child:
            assert (child.servers["s"].status, child.servers["s"].tools) == ("needs-auth", ())
    assert server.grant_types[:2] == ["client_credentials"] * 2
    assert not default_token_dir().exists()
