"""The examples of docs/gateway.md, with the real filesystem server."""

from pathlib import Path

import pytest

from tests.gateway.team import Caller, new_http
from tests.support.manual import example
from tests.support.serving import commands, free_port, program, running
from tests.support.shell import Shell

PAGE = "gateway.md"


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.offer("@modelcontextprotocol/server-filesystem", "mcp-server-filesystem")
    shell.env["MCP_CONNECT_TIMEOUT_MS"] = "60000"
    Path("servers.json").write_text(example(PAGE, "Share servers between editors", "json"))
    Path("note.txt").write_text("Hello.")
    return shell


async def stored_token(shell):
    return (await shell.execute(*commands("trio-mcp-host token"), {})).stdout.strip()


async def test_an_editor_with_the_token_gets_the_servers_tools(shell):
    port = free_port()
    [serve] = commands(example(PAGE, "Share servers between editors", "sh"), port)
    async with running(shell, serve, port) as url, new_http() as http:
        assert await Caller(http, url, "wrong").status() == 401
        editor = await Caller(http, url, await stored_token(shell)).initialize()
        assert await editor.text("files__read_text_file", path="note.txt") == "Hello."


async def test_search_serves_two_tools(shell):
    port, shell.env["TRIO_MCP_HOST_TOKEN"] = free_port(), "own"
    [serve] = commands(example(PAGE, "Two tools in place of thousands", "sh"), port)
    async with running(shell, serve, port) as url, new_http() as http:
        editor = Caller(http, url, "own")
        assert await editor.tools() == ["search_tools", "call_tool"]
        assert "files__read_text_file" in await editor.text("search_tools", query="read text file")


async def test_the_program_serves_all_but_the_denied_tool(shell):
    port = free_port()
    command = program(example(PAGE, "In your own program"), port)
    async with running(shell, command, port) as url, new_http() as http:
        tools = await Caller(http, url, await stored_token(shell)).tools()
    assert "files__read_text_file" in tools and "files__write_file" not in tools
