"""Ask about a folder, through the filesystem server that the .mcp.json beside this file names.

FOLDER=/some/folder python ask.py "What is in here?"
"""

import argparse
from pathlib import Path

import trio

from trio_mcp_host import AgentOptions, ResultMessage, query


async def main(question: str) -> None:
    # A server from a file does not hold up the first turn. It connects while the model thinks.
    options = AgentOptions(
        cwd=Path(__file__).parent,
        allowed_tools=["mcp__files__list_*", "mcp__files__read_*"],
    )
    async for message in query(prompt=question, options=options):
        if isinstance(message, ResultMessage):
            print(message.result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("question")
    args = parser.parse_args()
    trio.run(main, args.question)
