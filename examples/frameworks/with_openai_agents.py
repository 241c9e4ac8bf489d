"""Give a host's tools to an openai-agents agent. The servers come from `.mcp.json`.

python with_openai_agents.py "What is in my notes?"
"""

import asyncio
import json
import sys

from agents import Agent, FunctionTool, Runner
from mcp.types import TextContent

from trio_mcp_host.aio import CallError, Host, HostOptions, ToolInfo, open_host


def as_tool(host: Host, info: ToolInfo) -> FunctionTool:
    async def call(context: object, arguments: str) -> str:
        try:
            result = await host.call_tool(info.name, json.loads(arguments or "{}"))
        except (CallError, json.JSONDecodeError) as error:
            return f"Error: {error}"
        text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
        return f"Error: {text}" if result.is_error else text

    schema = dict(info.input_schema)
    return FunctionTool(info.name, info.description, schema, call, strict_json_schema=False)


async def main(prompt: str) -> None:
    # Wait for the servers, because this agent cannot be given more tools later.
    async with open_host(HostOptions(startup_wait=30)) as host:
        agent = Agent(name="assistant", tools=[as_tool(host, info) for info in host.tools.values()])
        run = Runner.run_streamed(agent, prompt)
        async for event in run.stream_events():
            if event.type == "run_item_stream_event":
                print(f"[{event.name}]")
        print(run.final_output)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
