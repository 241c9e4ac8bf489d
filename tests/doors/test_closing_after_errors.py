"""An error in the application's block leaves a real server the time to save, behind every door."""

import asyncio

import pytest
import trio

import trio_mcp_host
from tests.support.processes import PATIENCE, linux_only
from tests.support.stdio_server import entry
from trio_mcp_host import aio, sync
from trio_mcp_host.testing import ScriptedModel

pytestmark = [linux_only, pytest.mark.slow]

OPENERS = {
    "open_host": lambda door, options: door.open_host(options),
    "query": lambda door, options: door.query(prompt="Go.", options=options),
    "AgentClient": lambda door, options: door.AgentClient(options),
}


@pytest.mark.parametrize("door", [trio_mcp_host, aio, sync], ids=["trio", "aio", "sync"])
@pytest.mark.parametrize("name", OPENERS)
@pytest.mark.parametrize(
    ("error", "saves"), [(ZeroDivisionError, True), (SystemExit, True), (KeyboardInterrupt, False)]
)
def test_only_ctrl_c_is_hurried(tmp_path, door, name, error, saves):
    saved = tmp_path / "saved"
    save = f"time.sleep({0.4 if saves else PATIENCE}), open({str(saved)!r}, 'w').close()"
    options = door.AgentOptions(
        model=ScriptedModel(["Hello."]),
        mcp_servers={"s": entry(f"handlers['EOF'] = lambda _: ({save})")},
        close_grace=2 * PATIENCE,
    )

    async def main():
        with pytest.raises(error):
            async with OPENERS[name](door, options) as opened:
                if name == "query":
                    await anext(opened)
                raise error

    if door is sync:
        with pytest.raises(error), OPENERS[name](door, options) as opened:
            if name == "query":
                next(opened)
            raise error
    elif door is aio:
        asyncio.run(main())
    else:
        trio.run(main)
    assert saved.exists() == saves
