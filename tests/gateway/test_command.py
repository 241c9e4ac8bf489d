"""`trio-mcp-host serve` as a process, with real servers behind it."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import mcp
import pytest
import trio

from tests.gateway.clients import PlayedClient
from tests.support import package_server
from tests.support.outside import ROOT, TOOLS, npm_program, program
from tests.support.played_server import LEGACY, MODERN
from tests.support.processes import linux_only, wait_gone
from tests.support.stdio_server import entry

pytestmark = [linux_only, pytest.mark.slow]

SERVE = [sys.executable, "-m", "trio_mcp_host", "serve"]
PACKAGE = {"command": sys.executable, "args": [package_server.__file__]}
PID = "reply(str(os.getpid()))"


def configure(**servers):
    Path(".mcp.json.new").write_text(json.dumps({"mcpServers": servers}))
    Path(".mcp.json.new").replace(".mcp.json")
    subprocess.run([*SERVE[:-1], "trust"], check=True, capture_output=True)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setenv("MCP_CONNECT_TIMEOUT_MS", "60000")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@contextlib.asynccontextmanager
async def gateway(*flags):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = await trio.lowlevel.open_process([*SERVE, *flags], **pipes)
    try:
        client = PlayedClient(trio.StapledStream(process.stdin, process.stdout), LEGACY, {})
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.read)
            if "--http" not in flags:
                await client.result("initialize", protocolVersion=LEGACY)
            client.process = process
            yield client
            nursery.cancel_scope.cancel()
    finally:
        process.kill()
        with trio.move_on_after(60, shield=True):
            await process.wait()
            for pipe in (process.stdin, process.stdout, process.stderr):
                await pipe.aclose()


async def stderr_until(client, words):
    said = ""
    while words not in said or not said.endswith("\n"):
        chunk = await client.process.stderr.receive_some()
        assert chunk, said
        said += chunk.decode()
    return said


async def pid_of(client, server):
    return int(await client.text(f"{server}__run", code=PID))


@pytest.mark.parametrize("mode", ["legacy", MODERN])
async def test_the_official_python_client_on_stdio(mode):
    configure(p=PACKAGE)
    command = mcp.StdioServerParameters(
        command=SERVE[0],
        args=SERVE[1:],
        env={"MCP_CONNECT_TIMEOUT_MS": "60000", "PYTHONPATH": str(ROOT)},
    )
    async with mcp.Client(
        mcp.stdio_client(command, errlog=subprocess.DEVNULL), mode=mode
    ) as client:
        assert "p__add" in [tool.name for tool in (await client.list_tools()).tools]
        assert (await client.call_tool("p__add", {"a": 1, "b": 2})).content[0].text == "3"


@pytest.mark.parametrize("wire", ["stdio", "http"])
@pytest.mark.parametrize("revision", [LEGACY, MODERN])
async def test_the_official_typescript_client(wire, revision, monkeypatch):
    monkeypatch.setenv("TRIO_MCP_HOST_TOKEN", "s3cret")
    configure(e={"command": program("node"), "args": [npm_program("mcp-server-everything")]})
    script = [program("node"), Path(__file__).with_name("client.mjs"), TOOLS.resolve()]
    async with contextlib.AsyncExitStack() as stack:
        target = SERVE
        if wire == "http":
            client = await stack.enter_async_context(gateway("--http", "0"))
            target = re.findall(r"Serving at (\S+)", await stderr_until(client, "/mcp"))
        done = await trio.run_process([*script, revision, *target], capture_stdout=True)
    seen = {"echo": "Echo: hi", "progress": True, "asked": True, "read": True, "prompt": True}
    assert json.loads(done.stdout) == seen | {"revision": revision}


@pytest.mark.parametrize("ending", ["leaves", signal.SIGTERM, signal.SIGKILL])
async def test_however_it_ends_no_server_is_left(ending):
    configure(s=entry())
    async with gateway("--watch", "--grace", "0.1") as client:
        pid = await pid_of(client, "s")
        await client.begin("tools/call", name="s__run", arguments={"code": "hang()"})
        if ending == "leaves":
            await client.process.stdin.aclose()
        else:
            client.process.send_signal(ending)
        assert await client.process.wait() == (0 if ending == "leaves" else -ending)
        await wait_gone(pid)


async def test_no_server_inherits_the_token(monkeypatch):
    monkeypatch.setenv("TRIO_MCP_HOST_TOKEN", "s3cret")
    configure(s=entry())
    async with gateway() as client:
        environment = await client.text("s__run", code="reply(str(os.environ))")
    assert "HOME" in environment and "s3cret" not in environment


async def test_a_config_that_lists_its_own_gateway():
    configure(s=entry(), me={"command": SERVE[0], "args": SERVE[1:]})
    async with gateway() as client:
        assert "server 'me': failed" in await stderr_until(client, "remove that entry")
        assert {name.partition("__")[0] for name in await client.tool_names()} == {"s"}


async def test_an_edit_touches_only_the_entries_that_changed():
    configure(kept=entry(), changed=entry(), removed=entry())
    async with gateway("--watch") as client:
        before = {name: await pid_of(client, name) for name in ("kept", "changed", "removed")}
        Path(".mcp.json").write_text("{")
        await stderr_until(client, "the servers stay as they were")
        assert await pid_of(client, "removed") == before["removed"]

        configure(kept=entry(), changed=entry(env={"A": "b"}), added=entry())
        await wait_gone(before["changed"], before["removed"])
        while "added__run" not in await client.tool_names():
            await client.unasked.receive()
        assert "has lost its state" in await client.text("changed__run", code=PID)
        assert await pid_of(client, "changed") != before["changed"]
        assert await pid_of(client, "kept") == before["kept"]


async def test_a_new_denial_in_the_settings_is_an_edit():
    configure(s=entry())
    Path(".claude").mkdir()
    async with gateway("--watch") as client:
        pid = await pid_of(client, "s")
        Path(".claude/settings.json").write_text('{"permissions": {"deny": ["mcp__s__echo"]}}')
        with trio.fail_after(30):
            while "s__echo" in await client.tool_names():
                await client.unasked.receive()
        assert await pid_of(client, "s") == pid


async def test_a_lock_that_appears_is_followed_and_one_that_vanishes_opens_nothing():
    configure(s=entry())
    lock = Path(".mcp.lock.json")
    async with gateway("--watch") as client:
        pid = await pid_of(client, "s")
        run = {"run": {"inputSchema": {"type": "object"}}}
        lock.write_text(json.dumps({"format": 1, "servers": {"s": {"tools": run}}}))
        with trio.fail_after(30):
            await stderr_until(client, "new tool 'echo'. To accept it: trio-mcp-host lock s")
            while "s__echo" in await client.tool_names():
                await client.unasked.receive()
            lock.unlink()
            await stderr_until(client, "is missing")
        assert await client.tool_names() == ["s__run"]
        with pytest.raises(AssertionError, match="Unknown tool: s__echo"):
            await client.call("s__echo", text="It ran.")
        assert await pid_of(client, "s") == pid


async def test_a_known_server_runs_only_around_its_calls():
    starts = Path("starts").absolute()
    configure(s=entry(f"open({str(starts)!r}, 'a').write('.')"))
    async with gateway("--lazy") as client:
        tools = await client.tool_names()
        await client.process.stdin.aclose()
        await client.process.wait()
    async with gateway("--lazy", "--idle-stop", "0.05") as client:
        assert await client.tool_names() == tools != []
        await client.result("prompts/list")
        await client.result("resources/list")
        assert starts.read_text() == "."
        await wait_gone(first := await pid_of(client, "s"))
        assert await client.tool_names() == tools
        assert "has lost its state" in await client.text("s__run", code=PID)
        assert await pid_of(client, "s") != first


async def test_what_status_has_seen_replaces_the_list_of_a_lazy_gateway():
    names = Path("names").absolute()
    configure(s=entry(f"TOOLS[0]['name'] = open({str(names)!r}).read()"))
    names.write_text("before")
    async with gateway("--lazy", "--config", ".mcp.json") as client:
        assert "before" in str(await client.tool_names())
        await client.process.stdin.aclose()
        await client.process.wait()
    names.write_text("after")
    await trio.run_process([*SERVE[:-1], "status", "--config", ".mcp.json"], capture_stdout=True)
    names.write_text("started")
    async with gateway("--lazy", "--config", ".mcp.json") as client:
        assert "after" in str(await client.tool_names())


async def test_a_stderr_that_nobody_reads_holds_nothing_up():
    configure(s=entry())
    shout = "[print('x' * 1000, file=sys.stderr) for _ in range(300)]; reply('done')"
    async with gateway("--verbose") as client:
        with trio.fail_after(30):
            assert await client.text("s__run", code=shout) == "done"
            await pid_of(client, "s")
            await client.process.stdin.aclose()
            assert await client.process.wait() == 0


async def test_each_way_of_saving_is_followed(tmp_path):
    config = Path(".mcp.json")

    def text(name):
        return json.dumps({"mcpServers": {"kept": entry(), name: entry()}})

    async def until_served(name):
        with trio.fail_after(30):
            while f"{name}__run" not in await client.tool_names():
                await client.unasked.receive()
        assert await pid_of(client, "kept") == kept

    config.write_text(text("first"))
    async with gateway("--watch", "--lazy", "--config", ".mcp.json") as client:
        kept = await pid_of(client, "kept")
        config.rename("backup")  # As Vim does, and then a slow disk.
        with trio.fail_after(30):
            await stderr_until(client, "the servers stay as they were")
            config.write_text("")
            await stderr_until(client, "the servers stay as they were")
        config.write_text("\ufeff" + text("written"))
        await until_served("written")

        (target := tmp_path / "dotfiles" / "servers.json").parent.mkdir()
        target.write_text(text("linked"))
        Path("link").symlink_to(target)
        Path("link").replace(config)
        await until_served("linked")
        target.write_text(text("behind"))
        await until_served("behind")
