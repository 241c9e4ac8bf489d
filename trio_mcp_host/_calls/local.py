"""The local tools that the agent and the gateway have in common, and what one is made of."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from .._errors import HostError
from .._json import JsonObject
from .._protocol import methods
from .._tools.content import text_block
from .caller import Call
from .toolset import LocalTool, Toolset

# The key of what a local tool's result holds for our own code. A hook's rewrite drops it.
DETAIL = "trio-mcp-host/detail"

_LISTED = ("name", "uri", "uriTemplate", "description", "mimeType")
_SERVER = "string", "The server's name"


def define(
    name: str, description: str, required: Sequence[str] = (), /, **fields: tuple[str, str]
) -> Mapping[str, Any]:
    """A tool's definition. Each field is a JSON type and a description."""
    properties = {key: {"type": kind, "description": text} for key, (kind, text) in fields.items()}
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": description, "input_schema": schema}


def local_tool(
    definition: Mapping[str, Any],
    function: Callable[..., Awaitable[JsonObject]],
    *,
    reads_server: bool = False,
) -> LocalTool:
    """`function` gets the toolset and the call, and then the checked arguments by keyword."""

    async def run(toolset: Toolset, call: Call) -> JsonObject:
        try:
            arguments = _read_arguments(definition, call.arguments)
        except ValueError as error:
            return text_result(str(error), is_error=True)
        return await function(toolset, call, **arguments)

    return LocalTool(definition, run, reads_server)


def _read_arguments(definition: Mapping[str, Any], given: JsonObject) -> JsonObject:
    """A model wrote them, so a number may have come as text. Raises `ValueError`."""
    name, schema = definition["name"], definition["input_schema"]
    arguments: JsonObject = {}
    for key, field in schema["properties"].items():
        value, kind = given.get(key), field["type"]
        if value is None:
            if key in schema["required"]:
                raise ValueError(f"{name} needs {key!r}")
        elif kind == "integer":
            if not (digits := str(value).removesuffix(".0")).isdecimal():
                raise ValueError(f"{name}: {key!r} must be a positive whole number")
            arguments[key] = max(int(digits), 1)
        elif isinstance(value, dict if kind == "object" else str):
            arguments[key] = value
        else:
            raise ValueError(f"{name}: {key!r} must be {'an' if kind == 'object' else 'a'} {kind}")
    return arguments


def text_result(text: str, *, is_error: bool = False) -> JsonObject:
    return {"content": [text_block(text)], "isError": is_error}


def search_definition(name: str, purpose: str, select: str) -> Mapping[str, Any]:
    return define(
        name,
        f'{purpose} Describe what you need in a few words, such as "create a calendar event". '
        f'A word that starts with + is required. "select:name,name" {select} tools by name.',
        ["query"],
        query=("string", "Keywords, or select: and names"),
        max_results=("integer", "5 by default"),
    )


# Saved results

READ_OUTPUT = define(
    "ReadToolOutput",
    "Read or search a result that was too large and was saved to a file. Lines are "
    "numbered, and a very long one counts as several.",
    ["path"],
    path=("string", "The path that the notice gave"),
    offset=("integer", "The number of the first line to read; 1 by default"),
    limit=("integer", "How many lines at most; 200 by default"),
    pattern=("string", "Only lines with this plain text, in any case. a|b is either."),
)


def output_reader(read: Callable[[str, int, int, str], Awaitable[str]]) -> LocalTool:
    """`read` raises `OSError` for a path at which nothing was saved for this caller."""

    async def run(
        toolset: Toolset,
        call: Call,
        path: str,
        offset: int = 1,
        limit: int = 200,
        pattern: str = "",
    ) -> JsonObject:
        try:
            return text_result(await read(path, offset, limit, pattern))
        except OSError as error:
            return text_result(f"{call.name} failed: {error}", is_error=True)

    return local_tool(READ_OUTPUT, run)


# Resources and prompts


def resource_servers(toolset: Toolset) -> list[str]:
    """The servers whose resources the caller has a chance of being allowed to read."""
    return [
        name
        for name, server in toolset.fleet.servers.items()
        if server.has_resources
        and server.status.status in ("connected", "pending")
        and server.whole
        and toolset.could_run(server.whole)
    ]


async def _list_resources(toolset: Toolset, call: Call, server: str = "") -> JsonObject:
    if call.server:
        found = [
            entry
            for what, method in (
                ("Listing resources", methods.list_resources),
                ("Listing templates", methods.list_resource_templates),
            )
            for entry in await toolset.request(call.server, what, method, is_call=False)
        ]
        listed = ({key: entry[key] for key in _LISTED if key in entry} for entry in found)
        lines = [json.dumps(entry, ensure_ascii=False) for entry in listed] or ["none"]
        return text_result("\n".join([f"Resources of server {server}:", *lines]))
    # Each server's list is a call of its own, so that it meets that server's rules and hooks.
    names, blocks = resource_servers(toolset), []
    for name in names:
        try:
            blocks += (await toolset.call(call.name, {"server": name}, id=call.id))["content"]
        except HostError as error:
            if len(names) == 1 or getattr(error, "interrupt", False):
                raise
            blocks.append(text_block(f"Server {name}: {error}"))
    blocks = blocks or [text_block("No server has resources that you may read.")]
    return {"content": blocks, "isError": False}


async def _read_resource(toolset: Toolset, call: Call, server: str, uri: str) -> JsonObject:
    target = call.server or toolset.fleet.server(server)
    result = await toolset.request(target, "Reading a resource", methods.read_resource, uri)
    blocks = [{"type": "resource", "resource": contents} for contents in result["contents"]]
    blocks = blocks or [text_block("(The resource is empty.)")]
    return {"content": blocks, "isError": False, DETAIL: result}


async def _get_prompt(
    toolset: Toolset, call: Call, server: str, name: str, arguments: JsonObject | None = None
) -> JsonObject:
    target, what = call.server or toolset.fleet.server(server), f"Prompt {name!r}"
    result = await toolset.request(target, what, methods.get_prompt, name, arguments or {})
    blocks = [message["content"] for message in result["messages"]]
    return {"content": blocks, "isError": False, DETAIL: result}


LIST_RESOURCES = local_tool(
    define(
        "ListMcpResourcesTool",
        "List the resources and resource templates of MCP servers.",
        server=("string", "One server's name; all of them by default"),
    ),
    _list_resources,
    reads_server=True,
)
READ_RESOURCE = local_tool(
    define(
        "ReadMcpResourceTool",
        "Read a resource from an MCP server.",
        ["server", "uri"],
        server=_SERVER,
        uri=("string", "The resource's URI"),
    ),
    _read_resource,
    reads_server=True,
)
GET_PROMPT = local_tool(
    define(
        "GetMcpPromptTool",
        "Get a prompt from an MCP server.",
        ["server", "name"],
        server=_SERVER,
        name=("string", "The prompt's name"),
        arguments=("object", "Its arguments, each a string"),
    ),
    _get_prompt,
    reads_server=True,
)
