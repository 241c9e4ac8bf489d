"""From Messages API stream events to a reply. No I/O."""

from collections import defaultdict
from typing import TypeVar

from ._json import Json, parse_arguments
from ._protocol import ModelReply

T = TypeVar("T")

_CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "refusal")
_TEXT_FIELDS = {
    "text": ("text",),
    "thinking": ("thinking", "signature"),
    "tool_use": ("id", "name"),
}


def expect(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


class Assembly:
    """Events are left as they were, since the caller's `on_event` gets them too."""

    def __init__(self) -> None:
        self.stop_reason: str | None = None
        self.stopped = False
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, defaultdict[str, list[str]]] = {}

    def add(self, event: Json) -> None:
        """Raises `LookupError`, `TypeError` or `AttributeError` if the event is malformed."""
        match event.get("type"):
            case "content_block_delta":
                self._extend(event["index"], event["delta"])
            case "content_block_start":
                self._blocks[event["index"]] = {**event["content_block"]}
                self._pieces[event["index"]] = defaultdict(list)
            case "message_start":
                self._message = event["message"]
                self._count(self._message.get("usage"))
            case "message_delta":
                if reason := event["delta"].get("stop_reason"):
                    self.stop_reason = expect(str, reason)
                self._count(event.get("usage"))
            case "message_stop":
                self.stopped = True

    def _count(self, usage: Json | None) -> None:
        # Later counts are totals so far, and are null where nothing changed.
        self._usage.update((key, n) for key, n in (usage or {}).items() if n is not None)

    def _extend(self, index: int, delta: Json) -> None:
        block = self._blocks[index]
        if delta["type"] == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        elif delta["type"] == "signature_delta":
            block["signature"] = delta["signature"]
        else:
            # Every other delta names the fields that it extends; assume that of new kinds too.
            for field, value in delta.items():
                if field != "type" and isinstance(value, str):
                    self._pieces[index][field].append(value)
                elif field != "type" and value is not None:
                    block[field] = value

    def reply(self) -> ModelReply:
        content = [self._block(index) for index in self._blocks]
        # llama.cpp turns arguments that were cut off into "{}", so good JSON proves nothing.
        if content and content[-1]["type"] == "tool_use" and self.stop_reason in _CUT_SHORT:
            content[-1]["input"] = None
        return ModelReply(
            content=content,
            stop_reason=self.stop_reason,
            model=str(self._message.get("model") or ""),
            usage=self._usage,
            id=str(self._message.get("id") or "") or None,
        )

    def _block(self, index: int) -> Json:
        block: Json = {**self._blocks[index]}
        texts = {field: "".join(pieces) for field, pieces in self._pieces[index].items()}
        arguments = texts.pop("partial_json", "")
        for field, text in texts.items():
            block[field] = (block.get(field) or "") + text
        for field in _TEXT_FIELDS.get(expect(str, block["type"]), ()):
            block[field] = expect(str, block.get(field) or "")
        if arguments.strip():
            block["input"] = parse_arguments(arguments)
        elif block["type"] == "tool_use":
            given = block.get("input", {})  # llama.cpp starts the block without one.
            block["input"] = given if isinstance(given, dict) else None
        return block
