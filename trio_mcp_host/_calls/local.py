"""Helps to define local tools, which are the tools that the host itself provides.

It also has the parts of tool search and of `ReadToolOutput` that the agent and the gateway share.
"""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from textwrap import shorten
from typing import Any

from .._json import JsonObject, as_json
from .._tools.content import text_block
from .._tools.info import ToolInfo
from .caller import Call
from .saved import WHOLE
from .toolset import LocalTool, Toolset

_FEW_WORDS = 60  # In characters.


def define(
    name: str, description: str, required: Sequence[str] = (), /, **fields: tuple[str, str]
) -> Mapping[str, Any]:
    """Make a tool's definition. Each field is a (JSON type, description). Arrays hold strings."""
    items = {"items": {"type": "string"}}
    properties = {
        key: {"type": kind, "description": text, **(items if kind == "array" else {})}
        for key, (kind, text) in fields.items()
    }
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": description, "input_schema": schema}


def local_tool(
    definition: Mapping[str, Any], function: Callable[..., Awaitable[JsonObject]], **traits: Any
) -> LocalTool:
    """Make a `LocalTool` that checks its arguments against `definition` and calls `function`.

    `function` gets the toolset and the call, and then the arguments by keyword. `traits` are
    further fields of `LocalTool`.
    """

    async def run(toolset: Toolset, call: Call) -> JsonObject:
        try:
            arguments = _read_arguments(definition, call.arguments)
        except ValueError as error:
            return text_result(str(error), is_error=True)
        return await function(toolset, call, **arguments)

    return LocalTool(definition, run, **traits)


def _read_arguments(definition: Mapping[str, Any], given: JsonObject) -> JsonObject:
    """Check a model's arguments, and accept a number that came as text. Raises `ValueError`."""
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
        elif kind == "array":
            if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
                raise ValueError(f"{name}: {key!r} must be a list of strings")
            arguments[key] = value
        elif isinstance(value, dict if kind == "object" else str):
            arguments[key] = value
        else:
            raise ValueError(f"{name}: {key!r} must be {'an' if kind == 'object' else 'a'} {kind}")
    return arguments


def text_result(text: str, *, is_error: bool = False) -> JsonObject:
    return {"content": [text_block(text)], "isError": is_error}


def search_definition(name: str, purpose: str, select: str) -> Mapping[str, Any]:
    """Define a search tool. `select` is the verb for what a `select:` query does with tools."""
    return define(
        name,
        f'{purpose} Describe what you need in a few words, such as "create a calendar event". '
        f'A word that starts with + is required. "select:name,name" {select} tools by name.',
        ["query"],
        query=("string", "Keywords, or select: and names"),
        max_results=("integer", "5 by default"),
    )


def in_brief(name: str, tool: ToolInfo) -> str:
    """Return one short line about a search's match whose definition is not shown."""
    text = " ".join((tool.description or tool.title or "")[:1000].split())
    # `shorten` cuts at a space, so it gives nothing for a language that is written without spaces.
    words = shorten(text, _FEW_WORDS, placeholder="") or text[:_FEW_WORDS]
    return f"{name}: {words}{'' if words == text else '…'}" if words else name


def hits_as_data(
    hits: Iterable[ToolInfo], name_of: Callable[[ToolInfo], str] = lambda hit: hit.name
) -> JsonObject:
    """Return a search's hits as JSON, which is how a program in code mode gets them."""
    entries = [
        {"name": name_of(hit), "description": hit.description}
        | {"inputSchema": hit.input_schema}
        | ({"outputSchema": hit.output_schema} if hit.output_schema else {})
        for hit in hits
    ]
    return text_result(json.dumps(as_json(entries), ensure_ascii=False))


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


def output_reader(read: Callable[[str, int, int, str], Awaitable[str | JsonObject]]) -> LocalTool:
    """Make the tool `ReadToolOutput`. `read` takes the same arguments as `Outputs.read`."""

    async def run(
        toolset: Toolset,
        call: Call,
        path: str,
        offset: int = 1,
        limit: int = 200,
        pattern: str = "",
    ) -> JsonObject:
        if call.within and call.arguments.keys() == {"path"}:
            limit = WHOLE  # A program's `read_result` is not bound by the output limit.
        try:
            found = await read(path, offset, limit, pattern)
        except OSError as error:
            return text_result(f"{call.name} failed: {error}", is_error=True)
        return {
            "content": [text_block(found) if isinstance(found, str) else found],
            "isError": False,
        }

    return local_tool(READ_OUTPUT, run)
