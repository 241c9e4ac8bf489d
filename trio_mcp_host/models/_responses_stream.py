"""This module translates Responses API events into Messages API stream events.

Each output item becomes one content block. Its deltas are passed on for applications that show
progress, but the block's final content comes from the finished item. That item may hold more than
the deltas did, and is what the API wants back in the next request. Nothing here does I/O.
"""

import secrets

import attrs

from ._assembly import EventWriter, StreamTranslator, expect, usage_of
from ._failures import stream_failure
from ._history import OPENAI, REASONING_MARK
from ._json import Json, to_json
from ._protocol import ModelReply
from ._responses_search import with_search_blocks

_STOP_REASONS = {"max_output_tokens": "max_tokens", "content_filter": "refusal"}
_DELTAS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "thinking",
    "response.reasoning_text.delta": "thinking",
    "response.function_call_arguments.delta": "tool_use",
}
_BETWEEN_SUMMARIES = "\n\n"


@attrs.define
class _Item:
    """An output item's content block, and whether it has had deltas and has been finished."""

    index: int
    block: Json
    streamed: bool = False
    done: bool = False


class ResponsesStream(StreamTranslator):
    """Translates the stream of one reply from the Responses API."""

    def __init__(self) -> None:
        self._out = EventWriter()
        self._items: list[_Item] = []
        self._by_position: dict[int, _Item] = {}
        self._by_id: dict[str, _Item] = {}
        self._refusal: str | None = None
        self._has_incomplete_item = False

    def translate(self, data: Json) -> list[Json]:
        """Turn one event of the Responses API into any number of Messages API events."""
        kind, response = data.get("type", ""), data.get("response") or {}
        if usage := response.get("usage"):
            self.usage = usage_of(usage)
        if kind == "error":
            raise stream_failure(to_json(data))
        if kind == "response.failed" or response.get("error"):
            error = response.get("error") or {"code": "server_error"}
            raise stream_failure(to_json({"error": error}))
        if kind.startswith("response."):
            self._out.start_message(response)
        if kind == "response.output_item.added":
            self._open(data.get("output_index"), data["item"])
        elif kind == "response.output_item.done":
            self._close(data.get("output_index"), data["item"])
        elif kind in _DELTAS:
            self._stream(data, _DELTAS[kind], expect(str, data["delta"]))
        elif kind == "response.reasoning_summary_part.added" and data.get("summary_index"):
            self._stream(data, "thinking", _BETWEEN_SUMMARIES)
        elif kind in ("response.completed", "response.incomplete"):
            self._end(response, response.get("status") or kind.removeprefix("response."))
        return self._out.take()

    def with_server_blocks(self, reply: ModelReply) -> ModelReply:
        return with_search_blocks(reply)

    def _find(self, position: int | None, item_id: str | None) -> _Item | None:
        # llama.cpp gives no positions, and some gateways give a new id with each event.
        return (
            self._by_id.get(item_id or "") if position is None else self._by_position.get(position)
        )

    def _open(self, position: int | None, item: Json) -> _Item:
        """Start the content block for a new output item."""
        block = _empty_block(item)
        opened = _Item(self._out.start_block(block), block)
        self._by_position[len(self._items) if position is None else position] = opened
        self._by_id.update((item[key], opened) for key in ("id", "call_id") if item.get(key))
        self._items.append(opened)
        return opened

    def _stream(self, event: Json, kind: str, text: str) -> None:
        """Pass on a delta, unless its item is unknown, finished or of another kind."""
        item = self._find(event.get("output_index"), event.get("item_id"))
        if item and not item.done and item.block["type"] == kind and text:
            item.streamed = True
            self._out.extend(item.index, kind, text)

    def _close(self, position: int | None, item: Json) -> None:
        """Finish an item's block, and keep the whole item in it for the next request."""
        found = self._find(position, item.get("call_id") or item.get("id"))
        found = found or self._open(position, item)
        if found.done:
            return
        found.done = True
        self._has_incomplete_item |= item.get("status") == "incomplete"
        kind, text = found.block["type"], _text(item)
        if text and not found.streamed:
            self._out.extend(found.index, kind, text)
        if any(part.get("type") == "refusal" for part in _parts(item)):
            self._refusal = text
        final: Json = {OPENAI: {"item": {k: v for k, v in item.items() if v is not None}}}
        if kind == "tool_use":
            final |= {"name": item["name"], "partial_json": text}
        elif text:
            final[kind] = text
        self._out.stop_block(found.index, final)

    def _end(self, response: Json, status: str) -> None:
        """Finish any blocks that are still open, and choose the stop reason."""
        if not self._items or not all(item.done for item in self._items):
            for position, item in enumerate(response.get("output") or ()):
                self._close(position, item)
        for unfinished in self._items:
            if not unfinished.done:
                self._out.stop_block(unfinished.index)
        calls = any(item.block["type"] == "tool_use" for item in self._items)
        reason = "tool_use" if calls else "end_turn" if self._refusal is None else "refusal"
        if cause := (response.get("incomplete_details") or {}).get("reason"):
            reason = _STOP_REASONS.get(cause, cause)
        elif status != "completed":
            reason = status
        elif self._has_incomplete_item:
            reason = "incomplete"
        self._out.stop_message(reason, self.usage or usage_of({}), self._refusal)


def _empty_block(item: Json) -> Json:
    match item["type"]:
        case "message":
            return {"type": "text", "text": ""}
        case "reasoning":
            return {"type": "thinking", "thinking": "", "signature": f"{REASONING_MARK}item"}
        case "function_call":
            call_id = item.get("call_id") or f"call_{secrets.token_hex(12)}"
            return {"type": "tool_use", "id": call_id, "name": item.get("name") or "", "input": {}}
        case _:
            return {"type": "openai_item"}


def _parts(item: Json) -> list[Json]:
    return (item.get("content") or []) if item["type"] in ("message", "reasoning") else []


def _text(item: Json) -> str:
    """Return a finished item's text: a call's arguments, the reasoning, or the message."""
    if item["type"] == "function_call":
        return expect(str, item.get("arguments") or "")
    if item["type"] == "reasoning" and item.get("summary"):
        return _BETWEEN_SUMMARIES.join(part["text"] for part in item["summary"])
    return "".join(part.get("text") or part.get("refusal") or "" for part in _parts(item))
