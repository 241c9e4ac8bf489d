"""Greeting servers of every era, and reading their lists. Times are exact, on a mock clock."""

import math

import attrs
import pytest
import trio

from tests.support.processes import Heard, echo, scripted_host
from tests.support.raw_server import raw_entry
from trio_mcp_host import HostOptions, open_host

OLD = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]
NEW = "2026-07-28"
IGNORE, EXIT = "ignore", "exit"


def accept(version=OLD[-1], **fields):
    info = {"serverInfo": {"name": "old", "version": "1"}, "capabilities": {"tools": {}}}
    return {"result": {"protocolVersion": version, **info, **fields}}


def discovered(*versions, **fields):
    result = {"supportedVersions": list(versions or [NEW]), "capabilities": {"tools": {}}}
    return {"result": result | fields}


def refuse(code=-32601, message="Method not found", **fields):
    return {"error": {"code": code, "message": message, **fields}}


def tool(name):
    return {"name": name, "inputSchema": {"type": "object"}}


TOO_OLD = refuse(-32022, "Unsupported protocol version", data={"supported": [NEW]})


@attrs.define(eq=False)
class Server:
    """A reaction is a reply's fields, `IGNORE`, `EXIT`, or a list of those to use in turn."""

    probe: object = refuse()
    initialize: object = accept()
    boot: float = 0
    delays: dict = attrs.Factory(dict)
    pages: dict = attrs.Factory(lambda: {None: {"tools": [tool("t")]}})
    lives: list = attrs.Factory(list)  # The methods that each process was sent.

    async def serve(self, incoming, send):
        self.lives.append(methods := [])
        # As a pipe would, this takes input while the server boots.
        pipe, reader = trio.open_memory_channel(math.inf)

        async def respond(message):
            await trio.sleep(self.delays.get(message["method"], 0))
            reaction = self.react(message)
            if reaction == EXIT:
                await trio.sleep(self.delays.get(EXIT, 0))
                nursery.cancel_scope.cancel()
            elif reaction != IGNORE:
                send({"jsonrpc": "2.0", "id": message["id"], **reaction})

        async def work():
            await trio.sleep(self.boot)
            async for message in reader:
                methods.append(message["method"])
                if "id" in message and message["method"] in self.delays:
                    nursery.start_soon(respond, message)
                elif "id" in message:
                    await respond(message)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(work)
            async for message in incoming:
                pipe.send_nowait(message)
            nursery.cancel_scope.cancel()

    def react(self, message):
        if message["method"] == "tools/list":
            return {"result": self.pages[message.get("params", {}).get("cursor")]}
        if message["method"] == "tools/call":
            return {"result": {"content": [{"type": "text", "text": "ran"}]}}
        reaction = self.probe if message["method"] == "server/discover" else self.initialize
        return reaction.pop(0) if isinstance(reaction, list) else reaction


async def connect(server):
    """The server's status at `init`, and when that was."""
    start = trio.current_time()
    options = HostOptions(mcp_servers={"s": raw_entry(server.serve)})
    async with open_host(options) as host:
        took = trio.current_time() - start
        for name in host.tools:
            assert (await host.call_tool(name)).content[0].text == "ran"
        return host.servers["s"], took


@pytest.mark.parametrize("version", OLD)
async def test_every_old_revision(autojump_clock, version):
    status, took = await connect(server := Server(initialize=accept(version)))
    assert (status.status, status.protocol_version, took) == ("connected", version, 0)
    assert server.lives == [
        ["server/discover", "initialize", "notifications/initialized", "tools/list", "tools/call"]
    ]


async def test_the_new_revision_needs_no_initialize(autojump_clock):
    meta = {"io.modelcontextprotocol/serverInfo": {"name": "new", "version": "2"}}
    status, took = await connect(server := Server(discovered(_meta=meta, instructions="Hi.")))
    assert (status.protocol_version, status.instructions, took) == (NEW, "Hi.", 0)
    assert status.server_info == {"name": "new", "version": "2"}
    assert server.lives == [["server/discover", "tools/list", "tools/call"]]


CONNECTS = {
    # What the server does: the revision agreed, when, and how many times it was started.
    "ignores the probe": ({"probe": IGNORE}, OLD[-1], 0.75, 1),
    "exits on the probe": ({"probe": EXIT}, OLD[-1], 0, 2),
    "refuses the probe, then exits": ({"initialize": [EXIT, accept()]}, OLD[-1], 0, 2),
    "calls the probe invalid": ({"probe": refuse(-32602, "Not initialized")}, OLD[-1], 0, 1),
    "refuses the probe with no id": ({"probe": refuse(-32600) | {"id": None}}, OLD[-1], 0, 1),
    "answers the probe with nothing": ({"probe": {"result": None}}, OLD[-1], 0, 1),
    "answers the probe with a question": (
        {"probe": {"result": {"resultType": "input_required", "supportedVersions": 5}}},
        *(OLD[-1], 0, 1),
    ),
    "discovers only a future revision": ({"probe": discovered("2099-01-01")}, OLD[-1], 0, 1),
    "asks for the probe again": ({"probe": [TOO_OLD, discovered()]}, NEW, 0, 1),
    "is older than any revision": ({"initialize": accept("2024-10-07")}, OLD[0], 0, 1),
    "introduces itself with nothing": ({"initialize": {"result": {}}}, OLD[0], 0, 1),
    "old and slow": ({"boot": 4}, OLD[-1], 4, 1),
    "old, slow, ignores the probe": ({"boot": 4, "probe": IGNORE}, OLD[-1], 4, 1),
    "old, slow, exits on the probe": ({"boot": 4, "probe": EXIT}, OLD[-1], 8, 2),
    "old, slow, refuses the probe with no id": (
        {"boot": 4, "probe": refuse(-32600) | {"id": None}},
        *(OLD[-1], 4, 1),
    ),
    "both eras and slow": ({"boot": 4, "probe": discovered()}, OLD[-1], 4, 1),
    "new and slow": ({"boot": 4, "probe": discovered(), "initialize": TOO_OLD}, NEW, 4, 1),
    "new, slow, knows no initialize": (
        {"boot": 4, "probe": discovered(), "initialize": refuse()},
        *(NEW, 4, 1),
    ),
    "new, slow, ignores initialize": (
        {"boot": 4, "probe": discovered(), "initialize": IGNORE},
        *(NEW, 4.75, 1),
    ),
    "new, slow, exits on initialize": (
        {"boot": 4, "probe": discovered(), "initialize": EXIT},
        *(NEW, 8, 2),
    ),
    "new, and refuses initialize long before it answers the probe": (
        {"probe": discovered(), "initialize": refuse(), "delays": {"server/discover": 4}},
        *(NEW, 4, 1),
    ),
    "new, and lost the probe while booting": (
        {"probe": [IGNORE, discovered()], "initialize": TOO_OLD},
        *(NEW, 1.5, 1),
    ),
}


@pytest.mark.parametrize("case", CONNECTS)
async def test_a_server_connects_though_it(autojump_clock, case):
    fields, *expected = CONNECTS[case]
    fields = {key: list(v) if isinstance(v, list) else v for key, v in fields.items()}
    status, took = await connect(server := Server(**fields))
    assert (status.status, status.error, len(status.tools)) == ("connected", None, 1)
    assert [status.protocol_version, took, len(server.lives)] == expected
    assert not any("notifications/cancelled" in life for life in server.lives)


@pytest.mark.parametrize(
    ("fields", "cause", "when"),
    [
        ({"initialize": IGNORE}, "MCP_TIMEOUT", 30),
        ({"probe": IGNORE, "initialize": IGNORE}, "MCP_TIMEOUT", 30),
        ({"initialize": EXIT}, "it stopped", 0),
        ({"probe": EXIT, "initialize": EXIT, "boot": 20}, "MCP_TIMEOUT", 30),
        ({"initialize": refuse(-32603, "no licence")}, "no licence", 0),
        ({"probe": IGNORE, "initialize": refuse(-32603, "no licence")}, "no licence", 1.5),
        ({"initialize": accept("2099-01-01")}, "2099-01-01", 0),
    ],
    ids=str,
)
async def test_a_failed_handshake_gives_its_cause(autojump_clock, fields, cause, when):
    status, took = await connect(Server(**fields))
    assert (status.status, took) == ("failed", when)
    assert cause in status.error


async def test_a_real_process_that_exits_on_the_probe_is_started_again():
    setup = "say('started'); handlers['server/discover'] = lambda _: sys.exit(1)"
    async with scripted_host(setup, stderr=(heard := Heard())) as host:
        assert await echo(host) == "hello"
    assert heard.lines == ["started", "started"]


@pytest.mark.parametrize("probe", [refuse(), discovered()], ids=["old", "new"])
@pytest.mark.parametrize("last", [{}, *({"nextCursor": c} for c in ("", None, "2", "3"))], ids=str)
async def test_a_list_is_read_through_its_pages_once(autojump_clock, probe, last):
    pages = {
        None: {"tools": [tool("a")], "nextCursor": "2"},
        "2": {"tools": [], "nextCursor": 3},
        "3": {"tools": [tool("b"), tool("c")], **last},
    }
    status, _ = await connect(server := Server(probe, pages=pages))
    assert [found.tool for found in status.tools] == ["a", "b", "c"]
    assert server.lives[0].count("tools/list") == 3


async def test_one_bad_tool_is_dropped_with_a_warning(autojump_clock, caplog):
    tools = [tool("a"), {"name": "bad", "inputSchema": 5}, tool("b")]
    status, _ = await connect(Server(pages={None: {"tools": tools}}))
    assert [found.tool for found in status.tools] == ["a", "b"]
    [warning] = caplog.records
    assert "'bad', as its inputSchema is not an object" in warning.getMessage()


async def test_the_attempts_deadline_covers_every_page(autojump_clock):
    pages = {str(n) if n else None: {"tools": [], "nextCursor": str(n + 1)} for n in range(9)}
    status, took = await connect(Server(pages=pages, delays={"tools/list": 4}))
    assert took == 30
    assert "in listing its tools" in status.error
