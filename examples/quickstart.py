"""Start two real MCP servers, find a tool and call it. This needs no key and no Node.

    python quickstart.py
    python quickstart.py "Which customers are due a discount?"

With a prompt, your model answers it from the same servers. That needs ANTHROPIC_API_KEY, or
`--model openai:NAME` for a Chat Completions server.
"""

import argparse
import contextlib
import sqlite3
import sys
import tempfile
from pathlib import Path

import trio
from mcp.types import TextContent

from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    AssistantMessage,
    Host,
    HostError,
    HostOptions,
    ResultMessage,
    StdioServer,
    ToolUseBlock,
    open_host,
)

SERVERS = Path(__file__).resolve().parent / "servers"

ORDERS = """
CREATE TABLE orders (customer TEXT, item TEXT, euros INTEGER);
INSERT INTO orders VALUES
    ('Harbour Cafe', 'beans', 120), ('Harbour Cafe', 'grinder', 340),
    ('Hill Bakery', 'beans', 80), ('Station Kiosk', 'cups', 45);
"""
TOTALS = "SELECT customer, sum(euros) AS euros FROM orders GROUP BY customer ORDER BY 2 DESC"


def set_up_shop(folder: Path) -> dict[str, StdioServer]:
    """Make some notes and a database, and describe a server for each."""
    notes, orders = folder / "notes", folder / "orders.db"
    notes.mkdir()
    (notes / "discounts.md").write_text("Customers who have spent over 400 euros get 10% off.\n")
    with contextlib.closing(sqlite3.connect(orders)) as database:
        database.executescript(ORDERS)
    return {
        "files": StdioServer(sys.executable, [SERVERS / "files.py", notes]),
        "db": StdioServer(sys.executable, [SERVERS / "database.py", orders]),
    }


def show_startup(host: Host) -> None:
    print(f"Start-up took {host.startup.duration:.2f} s.")
    for wait in host.startup.waits:
        server = host.servers[wait.server]
        detail = server.error or ", ".join(tool.tool for tool in server.tools)
        print(f"  {server.name:5}  {server.status} after {wait.waited:.2f} s: {detail}")


async def tour(servers: dict[str, StdioServer]) -> None:
    # With `strict_mcp_config`, a .mcp.json in the current folder starts nothing.
    async with open_host(HostOptions(mcp_servers=servers, strict_mcp_config=True)) as host:
        show_startup(host)
        if any(server.status != "connected" for server in host.servers.values()):
            sys.exit("A server did not start.")

        [tool] = host.search_tools("run some SQL", max_results=1)
        print(f"\nA search for 'run some SQL' finds {tool.name}. Calling it:\n")
        result = await host.call_tool(tool.name, {"sql": TOTALS})
        for block in result.content:
            if isinstance(block, TextContent):
                print(block.text)
    print("\nBoth servers have stopped.")


async def ask(servers: dict[str, StdioServer], prompt: str, model: str | None) -> None:
    options = AgentOptions(
        mcp_servers=servers,
        strict_mcp_config=True,
        allowed_tools=["mcp__files__*", "mcp__db__*"],
        model=model,
    )
    async with AgentClient(options) as client:
        show_startup(client.host)
        await client.query(prompt)
        async for message in client.receive_response():
            match message:
                case AssistantMessage(content=blocks):
                    for block in blocks:
                        if isinstance(block, ToolUseBlock):
                            print(f"> {block.name} {block.input}")
                case ResultMessage(errors=[error, *_]):
                    sys.exit(error)
                case ResultMessage():
                    print(f"\n{message.result}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Try trio-mcp-host on two small servers.")
    parser.add_argument("prompt", nargs="?", help="a question for your model")
    parser.add_argument("--model", help="an Anthropic model's name, or openai:NAME")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        servers = set_up_shop(Path(folder))
        try:
            if args.prompt:
                trio.run(ask, servers, args.prompt, args.model)
            else:
                trio.run(tour, servers)
        except HostError as error:
            sys.exit(str(error))
