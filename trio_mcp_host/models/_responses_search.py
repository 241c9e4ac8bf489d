"""This module presents OpenAI's web search in the shapes of the Messages API's `web_search`.

The agent's `WebSearch` tool then needs to know only those shapes. Nothing here does I/O.
"""

import attrs

from .._errors import ModelError
from ._history import OPENAI, Block
from ._json import Json
from ._protocol import ModelReply

SOURCES = "web_search_call.action.sources"  # The `include` that lists all that a search found.


def search_fields(tool: Block) -> Json:
    """The fields of a request that offers `tool`, a `web_search` of the Messages API."""
    if tool.get("blocked_domains"):
        raise ModelError(
            "OpenAI's search cannot be relied on to leave domains out; give allowed_domains",
            kind="invalid_request",
        )
    # With live access the model could open any address in a query, which no rule would have seen.
    search: Json = {"type": "web_search", "external_web_access": False}
    if domains := tool.get("allowed_domains"):
        search["filters"] = {"allowed_domains": domains}
    return {"tools": [search], "tool_choice": "required", "max_tool_calls": tool.get("max_uses")}


def with_search_blocks(reply: ModelReply) -> ModelReply:
    """Replace the reply's search items with Messages API blocks, and count the searches.

    Raises `LookupError`, `TypeError` or `AttributeError` if an item is malformed.
    """
    content: list[Block] = []
    searches = 0
    for block in reply.content:
        item = block.get(OPENAI, {}).get("item", {})
        if item.get("type") == "web_search_call":
            use, result = _blocks_of_call(item)
            content += use, result
            # Opening a page, or looking within one, is not charged for.
            is_search = use["input"].get("type", "search") == "search"
            searches += is_search and item["status"] == "completed"
        elif item.get("type") == "message":
            notes = (note for part in item["content"] for note in part.get("annotations") or ())
            citations = [
                {"type": "web_search_result_location", "url": n["url"], "title": n.get("title")}
                for n in notes
                if n["type"] == "url_citation"
            ]
            content.append({**block, "citations": citations or None})
        else:
            content.append(block)
    usage = {**reply.usage, "server_tool_use": {"web_search_requests": searches}}
    return attrs.evolve(reply, content=content, usage=usage)


def _blocks_of_call(item: Json) -> tuple[Json, Json]:
    action = {**(item.get("action") or {})}
    sources = action.pop("sources", None) or ()
    # A source that is one of OpenAI's own feeds, such as for the weather, has no address.
    found: object = [{"type": "web_search_result", "url": s["url"]} for s in sources if "url" in s]
    if item["status"] != "completed":
        found = {"type": "web_search_tool_result_error", "error_code": item["status"]}
    return (
        {"type": "server_tool_use", "id": item["id"], "name": "web_search", "input": action},
        {"type": "web_search_tool_result", "tool_use_id": item["id"], "content": found},
    )
