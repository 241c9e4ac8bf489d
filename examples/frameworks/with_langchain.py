"""Give a host's tools to a LangChain agent, with no event loop. The servers come from `.mcp.json`.

python with_langchain.py "What is in my notes?"
"""

import sys

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool, ToolException
from mcp.types import TextContent

from trio_mcp_host.sync import CallError, Host, HostOptions, ToolInfo, open_host


def as_tool(host: Host, info: ToolInfo) -> StructuredTool:
    def call(**arguments: object) -> str:  # LangChain calls this from threads of its own.
        try:
            result = host.call_tool(info.name, arguments)
        except CallError as error:
            raise ToolException(str(error)) from error
        text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
        if result.is_error:
            raise ToolException(text)
        return text

    return StructuredTool(
        name=info.name,
        description=info.description,
        args_schema=dict(info.input_schema),
        func=call,
        handle_tool_error=True,
    )


def main(prompt: str) -> None:
    # Wait for the servers, because this agent cannot be given more tools later.
    with open_host(HostOptions(startup_wait=30)) as host:
        tools = [as_tool(host, info) for info in host.tools.values()]
        agent = create_agent("anthropic:claude-sonnet-5-6", tools)
        state = agent.invoke({"messages": [{"role": "user", "content": prompt}]})
        print(state["messages"][-1].text)


if __name__ == "__main__":
    main(sys.argv[1])
