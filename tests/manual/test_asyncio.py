"""The programs of docs/asyncio.md, against a mock model and a loopback server."""

import sys

from tests.support.manual import example
from tests.support.model_api import call, mock_api
from tests.support.remote_server import RemoteServer
from tests.support.shell import Shell, last_result


async def run(folder, code, tool_call):
    async with mock_api([tool_call, "The answer."]) as api:
        done = await Shell(folder).execute([sys.executable, "-c", code], api.env)
    assert done.returncode == 0, done.stderr
    return done.stdout, last_result(api.requests[1])


async def test_on_asyncio(tmp_path):
    code, wait = example("asyncio.md", "asyncio"), call("mcp__clock__wait", seconds=0)
    assert await run(tmp_path, code, wait) == ("The answer.\n", "Done.")


async def test_in_plain_python(tmp_path, nursery):
    docs = await RemoteServer().start(nursery)
    docs.tools = ["echo"]
    code = example("asyncio.md", "Plain Python")
    assert "https://modelcontextprotocol.io/mcp" in code
    code = code.replace("https://modelcontextprotocol.io/mcp", docs.url())
    printed, result = await run(tmp_path, code, call("mcp__docs__echo", text="A host."))
    assert (printed, result) == ("['mcp__docs__echo']\nThe answer.\n", "A host.")
