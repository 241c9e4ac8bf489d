"""List a repository's issues through GitHub's remote server, with a bearer token.

GITHUB_TOKEN=... python github_issues.py python-trio/trio [URL]
"""

import argparse
import os
import sys

import trio

from trio_mcp_host import AgentClient, AgentOptions, RemoteServer, ResultMessage

ISSUES_READ_ONLY = "https://api.githubcopilot.com/mcp/x/issues/readonly"


async def main(repository: str, url: str) -> None:
    token = os.environ.get("GITHUB_TOKEN") or sys.exit("Set GITHUB_TOKEN to an access token.")
    options = AgentOptions(
        mcp_servers={"github": RemoteServer(url, headers={"Authorization": f"Bearer {token}"})},
        allowed_tools=["mcp__github__list_issues"],
    )
    async with AgentClient(options) as client:
        # A server that fails raises nothing, so check its status before paying for a model turn.
        github = await client.host.wait_ready("github")
        if github.status != "connected":
            sys.exit(f"github: {github.status}: {github.error}")

        await client.query(f"List the three newest open issues of {repository}.")
        async for message in client.receive_response():
            if isinstance(message, ResultMessage):
                if message.errors:  # Unlike `query`, a client does not raise on an error result.
                    sys.exit(message.errors[0])
                print(message.result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("repository")
    parser.add_argument("url", nargs="?", default=ISSUES_READ_ONLY)
    args = parser.parse_args()
    trio.run(main, args.repository, args.url)
