"""Ask about a folder, through the filesystem server from npm, which is described in code.

python filesystem.py FOLDER "What is in here?"
"""

import argparse

import trio

from trio_mcp_host import AgentOptions, ResultMessage, StdioServer, query


async def main(folder: str, question: str) -> None:
    server = StdioServer("npx", ["-y", "@modelcontextprotocol/server-filesystem", folder])
    options = AgentOptions(
        mcp_servers={"files": server},
        allowed_tools=["mcp__files__list_*", "mcp__files__read_*"],  # It cannot write.
    )
    async for message in query(prompt=question, options=options):
        if isinstance(message, ResultMessage):
            print(message.result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("question")
    args = parser.parse_args()
    trio.run(main, args.folder, args.question)
