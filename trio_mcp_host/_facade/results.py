"""This module builds the `mcp.types` objects that `Host` returns, from JSON that has been repaired.

`mcp_types` is slow to import, and only a program that asks a `Host` for results needs it. So await
`load` before using anything else here.

Fields are read by their wire names only, such as `isError`. Otherwise an unknown field that has the
Python name of a known one, such as `is_error`, would be taken for it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._concurrency import map_with_checkpoints, preload
from .._json import JsonObject
from .._protocol.repair import ITEMS_PER_CHECKPOINT

if TYPE_CHECKING:
    import mcp_types
    import pydantic

Built = TypeVar("Built", bound="pydantic.BaseModel")

BLOCKS: dict[str, type[mcp_types.ContentBlock]] = {}  # By their `type`. Empty until `load`.


async def load() -> None:
    """Import `mcp_types`.

    Await this before a request, so that its deadline leaves out the import.
    """
    global mcp_types
    if not BLOCKS:
        await preload("mcp_types")
        import mcp_types

        BLOCKS.update(
            text=mcp_types.TextContent,
            image=mcp_types.ImageContent,
            audio=mcp_types.AudioContent,
            resource_link=mcp_types.ResourceLink,
            resource=mcp_types.EmbeddedResource,
        )


async def call_result(result: JsonObject) -> mcp_types.CallToolResult:
    blocks = result["content"]
    # The usual case. Naming the block's class saves pydantic from trying each kind in turn.
    if len(blocks) == 1:
        built = _build(mcp_types.CallToolResult, result | {"content": ()})
        built.content.append(_build(BLOCKS[blocks[0]["type"]], blocks[0]))
        return built
    return await _build_in_batches(mcp_types.CallToolResult, result, "content")


async def resource_result(result: JsonObject) -> mcp_types.ReadResourceResult:
    return await _build_in_batches(mcp_types.ReadResourceResult, result, "contents")


async def prompt_result(result: JsonObject) -> mcp_types.GetPromptResult:
    return await _build_in_batches(mcp_types.GetPromptResult, result, "messages")


async def resources(entries: list[JsonObject]) -> list[mcp_types.Resource]:
    return await _build_each(mcp_types.Resource, entries)


async def templates(entries: list[JsonObject]) -> list[mcp_types.ResourceTemplate]:
    return await _build_each(mcp_types.ResourceTemplate, entries)


async def prompts(entries: list[JsonObject]) -> list[mcp_types.Prompt]:
    return await _build_each(mcp_types.Prompt, entries)


def completion(found: JsonObject) -> mcp_types.Completion:
    return _build(mcp_types.Completion, found)


def notification(method: str, uri: str | None) -> mcp_types.ServerNotification:
    """Build the notification that `uri` was updated or, without a `uri`, that a list changed."""
    if uri is not None:
        params = mcp_types.ResourceUpdatedNotificationParams(uri=uri)
        return mcp_types.ResourceUpdatedNotification(params=params)
    if method == "notifications/prompts/list_changed":
        return mcp_types.PromptListChangedNotification()
    return mcp_types.ResourceListChangedNotification()


class Notifications(trio.abc.ReceiveChannel["mcp_types.ServerNotification"]):
    """The channel that `Host.subscribe` yields."""

    def __init__(self, changes: trio.abc.ReceiveChannel[tuple[str, str | None]]) -> None:
        self._changes = changes

    async def receive(self) -> mcp_types.ServerNotification:
        return notification(*await self._changes.receive())

    async def aclose(self) -> None:
        await self._changes.aclose()


def _build(model: type[Built], fields: dict[str, Any]) -> Built:
    """Do as `model.model_validate`, without the cost of its Python wrapper."""
    built: Built = model.__pydantic_validator__.validate_python(fields, by_name=False)
    return built


async def _build_in_batches(model: type[Built], result: JsonObject, key: str) -> Built:
    """Build a result whose list under `key` may be long, letting other tasks run meanwhile."""
    parts = result[key]

    def batch(start: int) -> Built:
        return _build(model, result | {key: parts[start : start + ITEMS_PER_CHECKPOINT]})

    whole = batch(0)
    for start in range(ITEMS_PER_CHECKPOINT, len(parts), ITEMS_PER_CHECKPOINT):
        await trio.lowlevel.checkpoint()
        getattr(whole, key).extend(getattr(batch(start), key))
    return whole


async def _build_each(model: type[Built], entries: list[JsonObject]) -> list[Built]:
    return await map_with_checkpoints(lambda entry: _build(model, entry), entries)
