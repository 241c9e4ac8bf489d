"""Defines the local tools that list and read a server's resources and get its prompts.

As tools, these reads pass through the same rules and hooks as any call. Hooks and models get
content blocks, but the gateway must answer its client with the server's own reply. So a result
carries that reply too, under the key `DETAIL`. If a hook rewrites the blocks, the reply is rebuilt
from the new blocks, so that a redaction also holds for the gateway's client.
"""

import json
from collections.abc import Callable

from .._json import JsonObject
from .._protocol import methods
from .._tools import content
from .._tools.content import Block, text_block
from .caller import Call
from .local import define, local_tool, text_result
from .toolset import DETAIL, Toolset

_LISTED = ("name", "uri", "uriTemplate", "description", "mimeType")
_SERVER = "string", "The server's name"


def resource_servers(toolset: Toolset, *, or_pending: bool = False) -> list[str]:
    """Return the servers whose resources the caller might be allowed to read."""
    return [
        name
        for name, server in toolset.fleet.servers.items()
        if (server.has_resources or (or_pending and server.status.status == "pending"))
        and server.status.status in ("connected", "pending")
        and server.whole
        and toolset.could_run(server.whole)
    ]


def _server_argument(arguments: JsonObject) -> object:
    return arguments.get("server")


async def _list_resources(toolset: Toolset, call: Call, server: str = "") -> JsonObject:
    target, found = call.server or toolset.fleet.server(server), []
    for method in (methods.list_resources, methods.list_resource_templates):
        found += await toolset.request(target, "Listing resources", method, is_call=False)
    listed = ({key: entry[key] for key in _LISTED if key in entry} for entry in found)
    lines = [json.dumps(entry, ensure_ascii=False) for entry in listed] or ["none"]
    return text_result("\n".join([f"Resources of server {server}:", *lines]))


async def _read_resource(toolset: Toolset, call: Call, server: str, uri: str) -> JsonObject:
    target = call.server or toolset.fleet.server(server)
    read = await toolset.request(target, "Reading a resource", methods.read_resource, uri)
    blocks = [{"type": "resource", "resource": part} for part in read["contents"]]
    blocks = blocks or [text_block("(The resource is empty.)")]
    return {"content": blocks, "isError": False, DETAIL: read}


def _rewritten_resource(call: Call, result: JsonObject, blocks: list[Block]) -> JsonObject:
    """Rebuild a `resources/read` reply from the `blocks` that a hook returned."""

    def as_part(block: Block, old: JsonObject | None) -> JsonObject:
        part = {key: old[key] for key in ("uri", "mimeType") if key in old} if old else {}
        part.setdefault("uri", call.arguments["uri"])
        if "data" in block:
            return part | {"mimeType": block["mimeType"], "blob": block["data"]}
        if "blob" in block.get("resource", ()):
            return part | {key: value for key, value in block["resource"].items() if key != "uri"}
        text = block["text"] if block["type"] == "text" else json.dumps(block)
        return part | {"text": text.removeprefix(f"[Resource {part['uri']}]\n")}

    return {"contents": _put_back(result["content"], result[DETAIL]["contents"], blocks, as_part)}


async def _get_prompt(
    toolset: Toolset, call: Call, server: str, name: str, arguments: JsonObject | None = None
) -> JsonObject:
    target, what = call.server or toolset.fleet.server(server), f"Prompt {name!r}"
    prompt = await toolset.request(target, what, methods.get_prompt, name, arguments or {})
    blocks = [message["content"] for message in prompt["messages"]]
    if prompt.get("description", "").strip():
        blocks.append(text_block(prompt["description"]))
    return {"content": blocks, "isError": False, DETAIL: prompt}


def _rewritten_prompt(call: Call, result: JsonObject, blocks: list[Block]) -> JsonObject:
    """Rebuild a `prompts/get` reply from the `blocks` that a hook returned."""

    def as_message(block: Block, old: JsonObject | None) -> JsonObject:
        return {"role": old["role"] if old else "user", "content": block}

    messages, shown, rest = result[DETAIL]["messages"], result["content"], {}
    # If the prompt has a description, that is the last block.
    if len(messages) < len(shown) == len(blocks):
        rest["description"] = content.text_of(blocks[-1:])
        shown, blocks = shown[:-1], blocks[:-1]
    return rest | {"messages": _put_back(shown, messages, blocks, as_message)}


def _put_back(
    shown: list[Block],
    parts: list[JsonObject],
    rewritten: list[Block],
    as_part: Callable[[Block, JsonObject | None], JsonObject],
) -> list[JsonObject]:
    """Convert a hook's `rewritten` blocks into parts of the server's reply, with `as_part`.

    `shown` has the blocks that the hook was given for `parts`. If the hook kept their number, an
    unchanged block gives back its original part, and a changed block keeps that part's URI or role.
    Otherwise no block can be paired with a part, so all parts are made anew.
    """
    if not len(rewritten) == len(shown) == len(parts):
        return [as_part(block, None) for block in rewritten]

    def seen(block: Block) -> list[Block]:
        return content.of_result({"content": [block]})

    triples = zip(shown, parts, rewritten, strict=True)
    return [part if seen(old) == seen(new) else as_part(new, part) for old, part, new in triples]


LIST_RESOURCES = local_tool(
    define(
        "ListMcpResourcesTool",
        "List the resources and resource templates of MCP servers.",
        server=("string", "One server's name; all of them by default"),
    ),
    _list_resources,
    server_of=_server_argument,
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
    server_of=_server_argument,
    rewrite_detail=_rewritten_resource,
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
    server_of=_server_argument,
    rewrite_detail=_rewritten_prompt,
)
