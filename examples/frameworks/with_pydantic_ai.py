"""Give a host's tools to a pydantic-ai agent. The servers come from `.mcp.json`.

python with_pydantic_ai.py "What is in my notes?"
"""

import asyncio
import sys

from mcp.types import TextContent
from pydantic_ai import Agent, ModelRetry, Tool

from trio_mcp_host.aio import CallError, Host, HostOptions, ToolInfo, open_host


def as_tool(host: Host, info: ToolInfo) -> Tool:
    async def call(**arguments: object) -> str:
        try:
            result = await host.call_tool(info.name, arguments)
        except CallError as error:  # Its text tells the model whether the call may have run.
            raise ModelRetry(str(error)) from error
        text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
        if result.is_error:
            raise ModelRetry(text)
        return text

    return Tool.from_schema(call, info.name, info.description, dict(info.input_schema))


async def main(prompt: str) -> None:
    # Wait for the servers, because this agent cannot be given more tools later.
    async with open_host(HostOptions(startup_wait=30)) as host:
        tools = [as_tool(host, info) for info in host.tools.values()]
        agent = Agent("anthropic:claude-sonnet-5-6", tools=tools)
        print((await agent.run(prompt)).output)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
