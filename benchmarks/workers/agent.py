"""Queries by either package, one straight after the other: `agent.py PACKAGE QUERIES COMMAND...`.

Prints when each was asked, and when its `init` came.
"""

import importlib
import json
import sys
import time

package, queries, command, *arguments = sys.argv[1:]
sdk = importlib.import_module(package)
query, Options = sdk.query, sdk.ClaudeAgentOptions


async def main():
    options = Options(
        mcp_servers={"s": {"command": command, "args": arguments}},
        allowed_tools=["mcp__s__echo"],
        env={"ENABLE_TOOL_SEARCH": "false"},
    )
    times = []
    for _ in range(int(queries)):
        asked = time.monotonic()
        async for message in query(prompt="Go.", options=options):
            if getattr(message, "subtype", None) == "init":
                times.append({"asked": asked, "init": time.monotonic()})
                assert message.data["mcp_servers"][0]["status"] == "connected"
        assert message.subtype == "success"
    print(json.dumps(times))


if package == "trio_mcp_host":
    import trio

    trio.run(main)
else:
    import asyncio

    asyncio.run(main())
