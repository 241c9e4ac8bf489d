"""The README's program and `trio-mcp-host run`, with default options and real servers."""

import json
import re
import sys

import pytest
import trio

from tests.support.manual import python_blocks
from tests.support.model_api import call, mock_api
from tests.support.outside import ROOT, npm_program
from tests.support.shell import Shell

MODELS = {"messages": None, "responses": "openai-responses:gpt-6"}


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.offer("@modelcontextprotocol/server-filesystem", "mcp-server-filesystem")
    return shell


async def converse(shell, command, **servers):
    """The model searches, calls what it found, calls without a search, and gets a large result."""
    servers["everything"] = {"command": npm_program("mcp-server-everything"), "args": ["stdio"]}
    await trio.Path(".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    if "trio_mcp_host" in command:  # The command line, unlike the library, wants approval.
        assert (await shell.execute([*command[:3], "trust"], {})).returncode == 0
    for number in range(600):
        await trio.Path(f"{'long-name-' * 20}{number}").touch()

    def turns():
        yield call("ToolSearch", query="select:mcp__files__list_directory")
        yield call("mcp__files__list_directory", path=".")
        path = re.search(r"saved whole in (\S+?\.txt)", str(api.requests[-1]))[1]
        yield call("ReadToolOutput", path=path, pattern=".mcp.json")
        yield call("mcp__everything__echo", message="hi")
        yield call("ToolSearch", query="sum of two numbers")
        yield call("mcp__files__list_allowed_directories")
        yield "The answer."

    async with mock_api(turns()) as api:
        done = await shell.execute(command, api.env)
    assert (done.returncode, api.refusals, len(api.requests)) == (0, [], 7), done.stderr
    assert "The answer.\n" in done.stdout
    assert not any(getattr(its, "dropped", None) for its in api.apis.values())
    last = json.dumps(api.requests[-1])
    assert all(part in last for part in ("[FILE] .mcp.json", "get-sum", "Allowed directories"))
    assert last.count('"type": "thinking"') + last.count('"type": "reasoning"') == 6
    return last


@pytest.mark.parametrize("api", MODELS)
async def test_the_readmes_program(shell, api):
    program = next(python_blocks((ROOT / "README.md").read_text()))
    if MODELS[api]:
        program = program.replace("AgentOptions(", f"AgentOptions(model={MODELS[api]!r}, ")
    await converse(shell, [sys.executable, "-c", program])


@pytest.mark.parametrize("api", MODELS)
async def test_the_command(shell, api):
    files = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-filesystem", "."]}
    command = [sys.executable, "-m", "trio_mcp_host", "run", "What is in this folder?"]
    command += ["--allow", "mcp__files__list_*", "--allow", "mcp__everything"]
    command += ["--model", MODELS[api]] if MODELS[api] else []
    assert "Echo: hi" in await converse(shell, command, files=files)
