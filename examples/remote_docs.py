"""Answer a question from the MCP project's documentation server, over HTTP.

python remote_docs.py "How is a request cancelled?" [URL]
"""

import argparse

import trio

from trio_mcp_host import AgentOptions, RemoteServer, ResultMessage, query


async def main(question: str, url: str) -> None:
    options = AgentOptions(
        mcp_servers={"docs": RemoteServer(url)},
        # The model may call only what a rule allows: here, the tools that look things up.
        allowed_tools=["mcp__docs__search_*", "mcp__docs__query_*"],
    )
    async for message in query(prompt=question, options=options):
        if isinstance(message, ResultMessage):
            print(message.result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("question")
    parser.add_argument("url", nargs="?", default="https://modelcontextprotocol.io/mcp")
    args = parser.parse_args()
    trio.run(main, args.question, args.url)
