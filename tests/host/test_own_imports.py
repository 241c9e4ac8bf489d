"""No deadline is spent on our own imports. Here each import takes an hour of the host's clock."""

import json
import sys

import pytest
import trio

from tests.support.oauth_server import CLIENT_ID, CLIENT_SECRET, oauth_server
from tests.support.processes import python_process
from tests.support.remote_server import RemoteServer
from trio_mcp_host import HostOptions, login, open_host

pytestmark = pytest.mark.slow

PROGRAM = """
import json, sys, time, trio
import encodings.ascii, encodings.utf_8_sig  # Python's own, loaded on first use.
from trio_mcp_host import HostOptions, open_host
{setup}

class Clock(trio.abc.Clock):
    def start_clock(self):
        pass
    def current_time(self):
        return time.monotonic() + 3600 * len(sys.modules)
    def deadline_to_sleep_time(self, deadline):
        return min(deadline - self.current_time(), 0.01)

async def main():
    async with open_host(HostOptions(mcp_servers=servers, tool_timeout=60, **{options})) as host:
        status = host.servers["s"]
        seen = {{"status": "cached" if status.cached else status.status, "at_init": [*sys.modules]}}
        await host.call_tool("mcp__s__{tool}", {{"text": "hello"}})
        print("seen", json.dumps(seen | {{"at_end": [*sys.modules]}}))

try:
    trio.run(main, clock=Clock())
finally:
    sys.excepthook = lambda kind, error, _: print("seen", json.dumps({{"status": repr(error)}}))
"""
OAUTH = "mcp.client.oauth"


async def first_call(entry=None, *, setup="servers = 'servers.json'", tool="echo", **options):
    await trio.Path("servers.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    source = PROGRAM.format(setup=setup, tool=tool, options={"startup_wait": 60, **options})
    async with python_process(source) as (process, heard):
        await heard.wait("seen")
        await process.wait()
    return json.loads(heard.starting("seen")[-1].removeprefix("seen "))


async def sign_in(server):
    async with open_host(HostOptions(mcp_servers={"s": {"url": server.url}})) as host:
        await login(host, "s", open_url=server.browser)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", ["http", "sse", "ws", "helper"])
async def test_a_first_remote_server(nursery, kind, lazy):
    server = await RemoteServer().start(nursery)
    entry = server.entry(headersHelper="echo {}") if kind == "helper" else server.entry(kind)
    assert (await first_call(entry, lazy=lazy))["status"] == ("pending" if lazy else "connected")


IN_PROCESS = {
    "ours": """
from trio_mcp_host import create_sdk_mcp_server, tool

@tool("echo", "Say it back", {"text": str})
async def echo(arguments):
    return {"content": [{"type": "text", "text": arguments["text"]}]}

servers = {"s": create_sdk_mcp_server("s", tools=[echo])}
""",
    "mcp's": """
from mcp.server.mcpserver import MCPServer

server = MCPServer("s")

@server.tool()
async def echo(text: str) -> str:
    return text

servers = {"s": {"type": "sdk", "instance": server}}
""",
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", IN_PROCESS)
async def test_a_first_in_process_server(kind, lazy):
    seen = await first_call(setup=IN_PROCESS[kind], lazy=lazy)
    assert seen["status"] == ("pending" if lazy else "connected")


async def test_a_first_server_with_client_credentials():
    async with oauth_server() as server:
        grant = {"grantType": "client_credentials", "issuer": server.issuer, "scopes": ["read"]}
        client = {"clientId": CLIENT_ID, "clientSecret": CLIENT_SECRET}
        entry = {"url": server.url, "oauth": grant | client}
        for status in ("connected", "cached"):
            assert (await first_call(entry, tool="whoami"))["status"] == status


async def test_a_stored_token_costs_nothing_until_its_server_connects(nursery):
    tokenless = await RemoteServer().start(nursery)
    async with oauth_server() as server:
        await sign_in(server)
        entry = {"url": server.url}
        assert (await first_call(entry, tool="whoami", discovery_cache=False))["status"] == (
            "connected"
        )
        seen = await first_call(entry, tool="whoami")
    assert seen["status"] == "cached"
    assert not {OAUTH, "httpx2"} & {*seen["at_init"]}
    for status in ("connected", "cached"):
        seen = await first_call(tokenless.entry())
        assert seen["status"] == status
        assert OAUTH not in seen["at_end"]


FORK = """
import os, signal, sys, threading, time, warnings
from trio_mcp_host.sync import HostOptions, open_host

warnings.simplefilter("ignore", DeprecationWarning)  # It has threads.
is_importing, parent = threading.Event(), os.getpid()

def slow_down(event, arguments):
    if event == "import" and arguments[0].endswith(".http.client") and os.getpid() == parent:
        is_importing.set()
        time.sleep(0.5)

sys.addaudithook(slow_down)
servers = {"s": {"url": sys.argv[1]}}
options = HostOptions(mcp_servers=servers, startup_wait=0, discovery_cache=False)
with open_host(options):
    assert is_importing.wait(60)
    if not (child := os.fork()):
        signal.alarm(30)
        with open_host(options) as own:
            print(own.call_tool("mcp__s__echo", {"text": "hello"}).content[0].text)
        os._exit(0)
    print("exited", os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
async def test_a_fork_in_the_middle_of_an_import_can_open_its_own_host(nursery):
    server = await RemoteServer().start(nursery)
    async with python_process(FORK, server.url("http")) as (_, heard):
        await heard.wait("exited")
    assert heard.lines == ["hello", "exited 0"]
