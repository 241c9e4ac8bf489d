"""Move rows from PostgreSQL into files. The model writes a program, and never reads the rows.

DATABASE_URL=postgres://... python export.py FOLDER "Save each month's orders as a CSV file."

It needs the `code` extra. Files in FOLDER may be overwritten.
"""

import argparse
import collections
import sys
from pathlib import Path

import trio

from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    AssistantMessage,
    ResultMessage,
    StdioServer,
    ToolUseBlock,
)

CONFIG = Path(__file__).with_name("dbhub.toml")


async def main(folder: Path, task: str) -> None:
    options = AgentOptions(
        code_mode=True,
        mcp_servers={
            "db": StdioServer("npx", ["-y", "@bytebase/dbhub", "--config", CONFIG]),
            "files": StdioServer("npx", ["-y", "@modelcontextprotocol/server-filesystem", folder]),
        },
        # These rules also apply to the calls that a program makes. `RunCode` itself needs no rule.
        allowed_tools=["mcp__db__execute_sql", "mcp__db__search_objects", "mcp__files__write_file"],
        system_prompt=f"Write files in {folder}. A query gives at most 200 rows, so read in pages.",
    )
    calls = collections.Counter[str]()
    async with AgentClient(options) as client:
        for name in ("db", "files"):
            if error := client.host.servers[name].error:
                sys.exit(f"The {name} server did not start: {error}")

        await client.query(task)
        async for message in client.receive_response():
            # A call that a program makes is a message whose parent is the call of `RunCode`.
            if isinstance(message, AssistantMessage) and message.parent_tool_use_id:
                calls.update(b.name for b in message.content if isinstance(b, ToolUseBlock))
            elif isinstance(message, ResultMessage):
                if message.errors:
                    sys.exit(message.errors[0])
                print(message.result)
    for name, count in calls.items():
        print(f"{count} x {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("task")
    args = parser.parse_args()
    trio.run(main, args.folder.resolve(), args.task)
