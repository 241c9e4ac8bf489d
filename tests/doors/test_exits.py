"""The application's code raises something that is no `Exception`, and only its own call fails."""

import asyncio
import inspect
import signal
import sys

import pytest
from mcp import types

from trio_mcp_host import aio, sync
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

KINDS = [SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError, BaseException]
ECHO = tool_call("mcp__s__echo", text="hi")


def raising(kind, form):
    def plain(*given, **more):
        raise kind

    async def on_loop(*given, **more):
        raise kind

    return plain if form == "plain" else on_loop


class Blocking:
    def __init__(self, host):
        self.host = host

    async def call(self, name, **more):
        return self.host.call_tool(f"mcp__{name}", {"text": "hi"}, **more)

    async def query(self, options, prompt="Go."):
        return list(sync.query(prompt=prompt, options=options, host=self.host))


class Awaited(Blocking):
    async def call(self, name, **more):
        return await self.host.call_tool(f"mcp__{name}", {"text": "hi"}, **more)

    async def query(self, options, prompt="Go."):
        return [m async for m in aio.query(prompt=prompt, options=options, host=self.host)]


def agent(*turns, **more):
    return aio.AgentOptions(**{"model": ScriptedModel([*turns, "Done."]), **more})


async def tool(door, bad):
    result = await door.call("own__bad")
    assert result.is_error


async def hook(door, bad):
    hooks = {"PreToolUse": [aio.HookMatcher(hooks=[bad], on_failure="block")]}
    messages = await door.query(agent(ECHO, hooks=hooks, allowed_tools=["mcp__s"]))
    assert (messages[2].content[0].is_error, messages[-1].result) == (True, "Done.")


async def can_use_tool(door, bad):
    messages = await door.query(agent(ECHO, can_use_tool=bad))
    assert (messages[2].content[0].is_error, messages[-1].result) == (True, "Done.")


async def model(door, bad):
    with pytest.raises((RuntimeError, aio.ClosedError)):
        await door.query(agent(model=type("Model", (), {"reply": staticmethod(bad)})()))


async def store(door, bad):
    methods = dict.fromkeys(["load", "append"], staticmethod(bad))
    resume = "5f0c1b1e-0000-4000-8000-000000000000"
    with pytest.raises(aio.SessionStoreError):
        await door.query(agent(session_store=type("Store", (), methods)(), resume=resume))


async def prompts(door, bad):
    async def stream():
        yield await bad()

    is_plain = type(door) is Blocking and not inspect.iscoroutinefunction(bad)
    with pytest.raises((RuntimeError, aio.ClosedError)):
        await door.query(agent(), map(bad, [1]) if is_plain else stream())


@pytest.mark.parametrize("where", [tool, hook, can_use_tool, model, store, prompts])
@pytest.mark.parametrize(
    ("door", "form", "kind"),
    [
        (door, form, kind)
        for door, form in [("sync", "plain"), ("sync", "async"), ("aio", "async")]
        for kind in KINDS
        if (door, kind) != ("aio", KeyboardInterrupt)  # On the main thread, that is Ctrl-C.
    ],
)
def test_only_that_call_fails(door, form, kind, where):
    bad, server = raising(kind, form), FakeServer()
    own = FakeServer([aio.tool("bad", "", {})(bad)])
    options = aio.HostOptions(mcp_servers={"s": server, "own": own})

    async def use(door):
        await where(door, bad)
        assert server.calls == []
        assert (await door.call("s__echo")).content == [types.TextContent(text="hi")]
        assert (len(server.starts), len(own.starts)) == (1, 1)

    async def main():
        if door == "aio":
            async with aio.open_host(options) as host:
                await use(Awaited(host))
        else:
            with sync.open_host(options) as host:
                await use(Blocking(host))

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_observer_still_hears_the_next_note(kind, caplog):
    heard = []

    def stderr(line):
        heard.append(line)
        raise kind

    command = ["-c", "import sys; sys.stderr.write('one\\ntwo\\n')"]
    servers = {"s": {"command": sys.executable, "args": command}}
    with sync.open_host(sync.HostOptions(mcp_servers=servers, stderr=stderr)):
        pass
    assert heard[:2] == ["one", "two"]
    assert "the stderr callback raised" in caplog.text


@pytest.mark.parametrize(
    ("handler", "kind"),
    [(signal.default_int_handler, KeyboardInterrupt), (lambda *_: sys.exit(3), SystemExit)],
)
def test_a_signal_that_lands_in_a_tool_still_ends_the_program(handler, kind):
    async def interrupted(arguments):
        signal.raise_signal(signal.SIGUSR1)

    server = FakeServer([aio.tool("t", "", {})(interrupted)])

    async def main():
        async with aio.open_host(aio.HostOptions(mcp_servers={"s": server})) as host:
            await host.call_tool("mcp__s__t")

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind):
            asyncio.run(main())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert server.connections == 0
