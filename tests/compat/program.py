"""A program for `claude_agent_sdk`. run.py runs it as it is, and again with the import changed.

`python program.py SCENARIO` prints what it saw, as one JSON value a line.
"""

import json
import sys
from pathlib import Path
from typing import Any

import trio
from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    PermissionResult,
    PermissionResultAllow,
    PermissionResultDeny,
    ResultError,
    SdkMcpTool,
    ToolAnnotations,
    UserMessage,
    create_sdk_mcp_server,
    query,
    tool,
)

WORDS = {"command": sys.executable, "args": [str(Path(__file__).with_name("server.py"))]}


def show(value):
    def fields(thing):
        return {"is": type(thing).__name__} | {n: getattr(thing, n) for n in thing.__match_args__}

    print(json.dumps(value, default=fields), flush=True)


@tool("add", "Add two numbers", {"a": int, "b": int}, ToolAnnotations(readOnlyHint=True))
async def add(args):
    show({"is": "call", "input": args})
    return {"content": [{"type": "text", "text": str(args["a"] + args["b"])}]}


@tool("divide", "Divide two numbers", {"a": float, "b": float})
async def divide(args):
    if args["b"] == 0:
        return {"content": [{"type": "text", "text": "Division by zero"}], "is_error": True}
    raise ValueError("out of order")


TOOLS: list[SdkMcpTool[Any]] = [add, divide]
CALC = create_sdk_mcp_server("calc", "3.0", TOOLS)


async def ask_once(**options):
    try:
        async for message in query(prompt="Go.", options=ClaudeAgentOptions(**options)):
            show(message)
    except ResultError as error:
        show({"is": "ResultError", "subtype": error.subtype, "reason": error.terminal_reason})


async def stdio():
    await ask_once(mcp_servers={"words": WORDS}, allowed_tools=["mcp__words__*"])


async def in_process():
    await ask_once(mcp_servers={"calc": CALC}, allowed_tools=["mcp__calc"], tools=[])


async def failed_server():
    servers = {"words": WORDS, "gone": {"command": "no-such-program"}}
    await ask_once(mcp_servers=servers, allowed_tools=["mcp__words__shout"])


async def file_server():
    await trio.Path(".mcp.json").write_text(json.dumps({"mcpServers": {"words": WORDS}}))
    await ask_once(
        setting_sources=["project"],
        allowed_tools=["mcp__words__*"],
        env={"CLAUDE_CODE_MCP_STARTUP_WAIT_MS": "20000"},
    )


async def denied():
    await ask_once(
        mcp_servers={"calc": CALC},
        permission_mode="default",
        disallowed_tools=["mcp__calc__divide"],
    )


async def max_turns():
    await ask_once(mcp_servers={"calc": CALC}, allowed_tools=["mcp__calc__add"], max_turns=2)


async def can_use_tool():
    async def decide(name, arguments, context) -> PermissionResult:
        show({"is": "question", "name": name, "input": arguments, "id": context.tool_use_id})
        if arguments["a"] == 1:
            return PermissionResultAllow(updated_input={"a": 10, "b": 20})
        return PermissionResultDeny(message="Too large.")

    options = ClaudeAgentOptions(
        mcp_servers={"calc": CALC}, permission_mode="default", can_use_tool=decide
    )
    async with ClaudeSDKClient(options) as client:
        await client.query("Go.")
        async for message in client.receive_response():
            show(message)
            if isinstance(message, UserMessage):
                show({"is": "tool_use_result", "value": message.tool_use_result})


async def conversation():
    servers = {"words": WORDS, "calc": CALC, "gone": {"command": "no-such-program"}}
    options = ClaudeAgentOptions(mcp_servers=servers, allowed_tools=["mcp__words__*"])
    async with ClaudeSDKClient(options) as client:
        for prompt in ("Go.", "Again."):
            await client.query(prompt)
            async for message in client.receive_response():
                show(message)
        show({"is": "status", **await client.get_mcp_status()})
        await client.toggle_mcp_server("words", False)
        show({"is": "status", **await client.get_mcp_status()})
        await client.toggle_mcp_server("words", True)
        await client.reconnect_mcp_server("words")
        show({"is": "status", **await client.get_mcp_status()})


trio.run(globals()[sys.argv[1]])
