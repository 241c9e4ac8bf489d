"""Who shares the package cache of a sandboxed `npx`, and when a cache is deleted."""

import os
import sys
import time
from pathlib import Path

import pytest
import trio

from tests.gateway.team import OPERATOR, team, write_users
from tests.support import stdio_server
from tests.support.processes import PATIENCE, run
from trio_mcp_host import GatewayUser, HostOptions, open_host

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bubblewrap")]

CACHES = ".cache/trio-mcp-host/tools/sandboxes"


@pytest.fixture
def npx(tmp_path):
    runner = tmp_path / "npx"
    runner.write_text(f"#!{sys.executable}\n{Path(stdio_server.__file__).read_text()}")
    runner.chmod(0o755)
    return {"command": str(runner), "sandboxEnabled": True}


def leave(name):
    """Code that leaves a read-only folder in the cache, and replies with all that are there."""
    return (
        "cache = os.environ['npm_config_cache']\n"
        f"os.makedirs(cache + '/{name}/inner', exist_ok=True)\n"
        f"os.chmod(cache + '/{name}', 0o500)\n"
        "reply(' '.join(sorted(os.listdir(cache))))"
    )


def on_disk():
    caches = Path.home() / CACHES
    return {path.name: path.parents[2] for path in caches.glob("*/*/files/npm/*")}


async def visit(server, name, parent=None, **options):
    async with open_host(HostOptions(mcp_servers={"s": server}, **options), parent=parent) as host:
        return await run(host, leave(name), "s")


async def test_each_user_of_a_gateway_has_a_cache_until_they_are_removed(npx):
    async def identify(headers):
        return GatewayUser(headers["authorization"].removeprefix("Bearer "))

    async def seen_in_a_new_session(user, name):
        return await (await t.client(user).initialize()).text("s__run", code=leave(name))

    async with team(identify, {"s": npx}) as t:
        await t.host.wait_ready("s")
        assert await seen_in_a_new_session(OPERATOR, "operator") == "operator"
        assert await seen_in_a_new_session("ann", "ann1") == "ann1"
        assert await seen_in_a_new_session("bob", "bob") == "bob"
        assert await seen_in_a_new_session("ann", "ann2") == "ann1 ann2"
        await t.gateway.remove_user("ann")
        assert on_disk().keys() == {"operator", "bob"}
        assert await seen_in_a_new_session("ann", "another") == "another"


async def test_a_user_who_leaves_the_file_loses_their_cache(npx):
    async with team(write_users({"ann": {"token": "a"}}), {"s": npx}) as t:
        await t.host.wait_ready("s")
        assert await t.client("a").text("s__run", code=leave("ann")) == "ann"
        cache = trio.Path(on_disk()["ann"])
        write_users({})
        with trio.fail_after(PATIENCE):
            while await cache.parent.exists():  # noqa: ASYNC110
                await trio.sleep(0.01)


async def test_a_child_host_keeps_a_cache_only_under_a_token_dir_of_its_own(npx):
    assert await visit(npx, "top") == "top"
    async with open_host(HostOptions(mcp_servers={})) as parent:
        assert await visit(npx, "ann1", parent, token_dir="ann") == "ann1"
        assert await visit(npx, "bob", parent, token_dir="bob") == "bob"
        assert await visit(npx, "ann2", parent, token_dir="ann") == "ann1 ann2"
        for name in ("somebody", "somebody else"):
            assert await visit(npx, name, parent) == name
    assert on_disk().keys() == {"top", "ann1", "ann2", "bob"}


async def test_each_entry_has_a_cache_until_it_is_long_unused(npx):
    first, second = (npx | {"env": {"WHO": who}} for who in "ab")
    assert [await visit(first, "a1"), await visit(second, "b1")] == ["a1", "b1"]
    for cache in on_disk().values():
        os.utime(cache, (0, 0))
    assert [await visit(first, "a2"), await visit(second, "b2")] == ["a1 a2", "b2"]


async def test_past_the_limit_the_oldest_cache_that_is_not_in_use_is_deleted(npx):
    for number in range(200 - 2):  # They stay the newest, which leaves room for two.
        (other := Path.home() / CACHES / ("0" * 64) / f"{number:064}").mkdir(parents=True)
        os.utime(other, (time.time() + 3600,) * 2)
    async with open_host(HostOptions(mcp_servers={"s": npx})) as host:
        await run(host, leave("running"), "s")
        for user in ("ann", "bob", "cy"):
            await visit(npx, user, host, token_dir=user)
        assert on_disk().keys() == {"running", "bob", "cy"}
