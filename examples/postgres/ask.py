"""Ask about a PostgreSQL database through DBHub, which dbhub.toml makes read-only.

DATABASE_URL=postgres://... python ask.py "How many users signed up last week?"
"""

import argparse
import sys
from pathlib import Path

import trio

from trio_mcp_host import AgentClient, AgentOptions, ResultMessage, StdioServer

CONFIG = Path(__file__).with_name("dbhub.toml")


async def main(question: str) -> None:
    options = AgentOptions(
        mcp_servers={"db": StdioServer("npx", ["-y", "@bytebase/dbhub", "--config", CONFIG])},
        allowed_tools=["mcp__db__execute_sql", "mcp__db__search_objects"],
    )
    async with AgentClient(options) as client:
        if error := client.host.servers["db"].error:
            sys.exit(f"DBHub did not start: {error}")

        await client.query(question)
        async for message in client.receive_response():
            if isinstance(message, ResultMessage):
                if message.errors:  # Unlike `query`, a client does not raise on an error result.
                    sys.exit(message.errors[0])
                print(message.result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("question")
    args = parser.parse_args()
    trio.run(main, args.question)
