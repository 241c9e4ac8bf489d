"""However a reader is cancelled, each item arrives once and in order."""

import asyncio
import contextlib
import random
import threading

import pytest

from trio_mcp_host import aio, sync
from trio_mcp_host._bridge import crossing, thread
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

PATIENCE = 60
TURNS = 8
EXPECTED = ["System", *["Assistant", "User"] * TURNS, "Assistant", "Result"]


def agent(*ending):
    turns = [tool_call("mcp__s__echo", text=str(number)) for number in range(TURNS)]
    model = ScriptedModel([*turns, *ending])
    return aio.AgentOptions(mcp_servers={"s": FakeServer()}, model=model, allowed_tools=["mcp__s"])


def kinds(messages):
    return [type(message).__name__.removesuffix("Message") for message in messages]


def let_trio_run(steps=30):
    """Block the caller's thread, so that it cannot hear what Trio does meanwhile."""
    for _ in range(steps):
        thread.call_in_trio_thread(lambda: None)


@contextlib.contextmanager
def trio_held():
    held, release = threading.Event(), threading.Event()
    thread.trio_thread().soon(lambda: (held.set(), release.wait(PATIENCE)))
    assert held.wait(PATIENCE)
    try:
        yield
    finally:
        release.set()


async def start(items, count):
    readers = [asyncio.ensure_future(anext(items)) for _ in range(count)]
    await asyncio.sleep(0)
    return readers


async def cancel_readers(items, dice):
    """Cancel some readers once or twice, after their items have come or before Trio has run."""
    readers = await start(items, dice.randint(1, 2))
    let_trio_run(dice.choice([0, 30]))
    with trio_held() if dice.random() < 0.5 else contextlib.nullcontext():
        for _ in range(dice.randint(1, 2)):
            for reader in dice.sample(readers, len(readers)):
                reader.cancel()
            await asyncio.sleep(0)
    await asyncio.wait(readers)
    return [reader.result() for reader in readers if not reader.cancelled()]


async def read(items, count, seed):
    dice, seen = random.Random(seed), []
    async with asyncio.timeout(PATIENCE):
        while len(seen) < count:
            for _ in range(dice.randint(1, 3)):
                if len(seen) < count - 2:
                    seen += await cancel_readers(items, dice)
            seen.append(await anext(items))
    return seen


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("source", ["client", "query"])
def test_messages_keep_their_order(source, seed):
    async def main():
        if source == "query":
            async with aio.query(prompt="Go.", options=agent("Done.")) as messages:
                return await read(messages, len(EXPECTED), seed)
        async with aio.AgentClient(agent("Done.")) as client:
            await client.query("Go.")
            return await read(client.receive_messages(), len(EXPECTED), seed)

    messages = asyncio.run(main())
    assert kinds(messages) == EXPECTED
    asked = [message.content[0].input["text"] for message in messages[1:-2:2]]
    assert asked == [str(number) for number in range(TURNS)]


def test_so_do_a_watchers_items():
    names = [f"s{number}" for number in range(20)]
    options = aio.HostOptions(mcp_servers={name: FakeServer() for name in names})

    async def main():
        async with aio.open_host(options) as host, host.watch() as changes:
            for name in names:
                await host.set_enabled(name, False)
            return await read(changes, len(names), seed=0)

    assert [status.name for status in asyncio.run(main())] == names


def test_an_error_that_was_on_its_way_is_not_lost():
    async def main():
        options = aio.AgentOptions(model=ScriptedModel([]))
        async with aio.query(prompt="Go.", options=options) as messages:
            while not isinstance(await anext(messages), aio.ResultMessage):
                pass
            [reader] = await start(messages, 1)
            let_trio_run(300)
            reader.cancel()
            await asyncio.wait([reader])
            with pytest.raises(aio.ResultError):
                await anext(messages)

    asyncio.run(main())


@pytest.mark.parametrize("lands_in", ["start", "wait"])
def test_ctrl_c_twice_in_a_row_loses_nothing(lands_in, monkeypatch):
    """The second one ends the wait for the first one's clean-up."""

    def interrupt(*given, **more):
        let_trio_run()
        raise KeyboardInterrupt

    def start_and_interrupt(job):
        really_start(job)
        job.block(PATIENCE)
        raise KeyboardInterrupt

    really_start, seen = thread.TrioJob.start, []
    with sync.AgentClient(agent("Done.")) as client:
        client.query("Go.")
        messages = client.receive_response()
        for _ in EXPECTED:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                if lands_in == "start":
                    patch.setattr(thread.TrioJob, "start", start_and_interrupt)
                else:
                    patch.setattr(crossing.BlockingCrossing, "wait_shielded", interrupt)
                next(messages)
            seen.append(next(messages))
        assert list(messages) == []
    assert kinds(seen) == EXPECTED
