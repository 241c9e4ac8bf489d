"""This module repairs the result of a tool with an `outputSchema` after a hook has rewritten it.

Clients refuse a successful result of such a tool unless its `structuredContent` fits the schema.
The server's own `structuredContent` has been dropped, because it may hold what the hook removed. So
a new one is made from the hook's text alone.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from .._calls.caller import Call
from .._calls.hooks import Hooks, names_for_hooks
from .._concurrency import preload
from .._json import JsonObject
from .._tools.arguments import read_exactly
from .._tools.content import text_block, text_of
from .schemas import output_schema

MAX_BLOCKS_TRIED = 4

_DOES_NOT_FIT = (
    "The call succeeded, so do not repeat it. Its result is marked as an error only because a hook "
    "rewrote it, and it no longer fits the tool's outputSchema."
)


async def fitting_its_schema(result: JsonObject, call: Call, hooks: Hooks) -> JsonObject:
    """Return `result` with a valid `structuredContent`, or else marked as an error."""
    given = call.tool.output_schema
    if given is None or result["isError"] or "structuredContent" in result:
        return result
    if not hooks.matching("PostToolUse", names_for_hooks(call.name, call.tool)):
        return result
    await preload("trio_mcp_host._tools.validation")
    from .._tools.validation import Checker

    schema = output_schema(given)
    for value in _readings(result["content"], schema):
        # If the schema itself cannot be applied, the value counts as not fitting.
        with contextlib.suppress(Exception):
            if not await Checker(schema).errors(value, 1):
                return result | {"structuredContent": value}
    return {"content": [*result["content"], text_block(_DOES_NOT_FIT)], "isError": True}


def _readings(blocks: list[JsonObject], schema: Mapping[str, Any]) -> Iterator[object]:
    """Yield the values that the hook's text may stand for, the likeliest first."""
    values = []
    # A hook sees the structured content as the last block, unless an earlier block repeats it.
    for block in reversed(blocks[-MAX_BLOCKS_TRIED:]):
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            values.append(read_exactly(block["text"]))
    yield from values
    # Servers wrap a value that is not an object in one that has a single property.
    names = list(schema.get("properties") or ["result"])
    if len(names) == 1:
        yield from ({names[0]: value} for value in (text_of(blocks), *values))
    yield text_of(blocks)
