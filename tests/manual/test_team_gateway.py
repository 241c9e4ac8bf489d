"""The examples of docs/team-gateway.md. Its remote servers are played on loopback, with no TLS."""

import json
import re
from pathlib import Path

import trio

from tests.gateway.team import Caller, new_http, says_the_key, team, web_server
from tests.support.manual import FENCE, example, read
from tests.support.outside import ROOT
from tests.support.sandbox import need_bubblewrap
from tests.support.serving import commands, free_port, program, running
from tests.support.shell import Shell
from trio_mcp_host import UsersFile
from trio_mcp_host.testing import FakeServer

PAGE = "team-gateway.md"
GUIDE = "From nothing to a running gateway"


async def says_the_bearer(path, headers, body):
    key = headers.get("authorization", "").removeprefix("Bearer ")
    return await says_the_key(path, {"x-key": key[::-1]}, body)  # Reversed, so it is not masked.


def write_the_guides_servers(url):
    """A remote server stands in for the sandboxed program, which `tests/sandbox` covers."""
    config = json.loads(re.sub(r"https://\w+\.example\.com", url, example(PAGE, GUIDE, "json")))
    config["mcpServers"]["files"] = {"url": f"{url}/mcp", "oauth": False}
    Path("servers.json").write_text(json.dumps(config))


async def test_from_nothing_to_a_running_gateway(tmp_path):
    need_bubblewrap()
    shell, port, text = Shell(tmp_path), free_port(), read(ROOT / "docs" / PAGE)
    add, serve, *_ = (b["code"] for b in FENCE.finditer(text) if b["language"] == "sh")
    tokens = [(await shell.execute(command, {})).stdout.strip() for command in commands(add)]
    users = json.loads(await trio.Path("users.json").read_text())
    users["users"]["dev"]["env"] = {"ISSUES_TOKEN": "abc"}
    await trio.Path("users.json").write_text(json.dumps(users))

    async with web_server(says_the_bearer) as upstream, new_http() as http:
        write_the_guides_servers(upstream)
        async with running(shell, *commands(serve, port), port) as url:
            http.headers["host"] = "mcp.example.com"  # As the proxy passes it on.
            dev, support = (Caller(http, url, token) for token in tokens)
            assert await dev.text("issues__whoami") == "key cba"
            assert "cba" not in await support.text("issues__whoami")

            status, restart = commands(example(PAGE, "Operating a gateway", "sh"), port)
            assert re.search(r"dev +editor", (await shell.execute(status, {})).stdout)
            assert (await shell.execute(restart, {})).returncode == 0

            [remove] = commands(re.search(r"`(trio-mcp-host users remove .+?)`", text)[1])
            await shell.execute(remove, {})
            assert (await dev.status(), await support.status()) == (200, 401)

    lines = map(json.loads, (await trio.Path("calls.jsonl").read_text()).splitlines())
    call = next(line for line in lines if line["event"] == "call")
    assert call.keys() == json.loads(example(PAGE, "The call log", "json")).keys()


async def test_the_files_of_users_are_valid():
    await trio.Path("users.json").write_text(example(PAGE, "An identity provider", "json"))
    assert UsersFile("users.json").names() == ["dev"]
    await trio.Path("users.json").write_text(example(PAGE, "The file of users", "json"))
    async with team(UsersFile("users.json"), {}, {"issues": FakeServer()}) as t:
        assert "issues__echo" in await t.client("a-long-random-token").tools()


async def test_a_group_has_only_its_tools(tmp_path):
    shell, port = Shell(tmp_path), free_port()
    shell.env |= {"TRIO_MCP_HOST_TOKEN": "own", "ISSUES_TOKEN": "abc"}
    [serve] = commands(example(PAGE, "Groups of tools", "sh"), port)
    async with web_server(says_the_bearer) as upstream, new_http() as http:
        write_the_guides_servers(upstream)
        async with running(shell, serve, port) as url:
            assert await Caller(http, f"{url}/docs", "own").tools() == ["wiki__whoami"]
            assert await Caller(http, url, "own").text("issues__whoami") == "key cba"


async def test_the_program_gives_a_user_their_own_key(tmp_path):
    port = free_port()
    command = program(example(PAGE, "In your own program"), port)
    async with web_server(says_the_bearer) as upstream, new_http() as http:
        write_the_guides_servers(upstream)
        async with running(Shell(tmp_path), command, port) as url:
            dev = Caller(http, url, "a-dummy-token")
            assert await dev.text("issues__whoami") == "key yek-ymmud-a"
            assert await Caller(http, url, "another").status() == 401
