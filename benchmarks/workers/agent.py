"""One query, by either package: `agent.py PACKAGE SERVER_COMMAND...`. Prints when `init` came."""

import importlib
import json
import sys
import time

package, command, *arguments = sys.argv[1:]
sdk = importlib.import_module(package)
query, Options = sdk.query, sdk.ClaudeAgentOptions


async def main():
    options = Options(
        mcp_servers={"s": {"command": command, "args": arguments}},
        allowed_tools=["mcp__s__echo"],
        env={"ENABLE_TOOL_SEARCH": "false"},
    )
    asked = time.monotonic()
    async for message in query(prompt="Go.", options=options):
        if getattr(message, "subtype", None) == "init":
            print(json.dumps({"asked": asked, "init": time.monotonic()}))
            assert message.data["mcp_servers"][0]["status"] == "connected"
    assert message.subtype == "success"


if package == "trio_mcp_host":
    import trio

    trio.run(main)
else:
    import asyncio

    asyncio.run(main())
