"""This module builds a `ModelReply` from Messages API stream events.

Every API's stream is first translated into those events, by a `StreamTranslator` that uses an
`EventWriter`. So one `Assembly` serves all three APIs, and an application sees the same events from
each. Nothing here does I/O.
"""

from collections import defaultdict
from typing import TypeVar

import attrs

from ._failures import FailedAttempt
from ._json import Json, parse_arguments
from ._protocol import ModelReply, ModelRequest
from ._tokens import Tokens, estimate

T = TypeVar("T")

_CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "refusal")
# A server tool's call and its result. On the Responses API one item is both.
_SERVER_BLOCKS = (
    "server_tool_use",
    "web_search_tool_result",
    "web_fetch_tool_result",
    "openai_item",
)
# The fields that must be strings, for each type of block.
_TEXT_FIELDS = {
    "text": ("text",),
    "thinking": ("thinking", "signature"),
    "tool_use": ("id", "name"),
}


def expect(kind: type[T], value: object) -> T:
    """Return `value`, or raise the `TypeError` that `well_formed` reports as a malformed reply."""
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def usage_of(usage: Json) -> Json:
    """Convert the token counts of either of OpenAI's APIs to those of the Messages API."""
    prompt = usage.get("prompt_tokens") or usage.get("input_tokens") or 0
    output = usage.get("completion_tokens") or usage.get("output_tokens") or 0
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    read = details.get("cached_tokens") or usage.get("cached_tokens") or 0
    written = details.get("cache_write_tokens") or 0
    return {
        # OpenAI includes cached tokens in the prompt's count, and the Messages API does not.
        "input_tokens": max(prompt - read - written, 0),
        # xAI and Gemini include reasoning only in the total.
        "output_tokens": max(output, (usage.get("total_tokens") or 0) - prompt),
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
    }


class StreamTranslator:
    """Turns the stream of one reply into Messages API events.

    This base class is for the Messages API itself, and passes its events on unchanged.
    """

    # The latest token counts. The translated events have them only at the end, so a stream that
    # breaks is charged from here.
    usage: Json | None = None
    has_recovered = False  # Whether `recover` made the reply out of an error.

    def translate(self, data: Json) -> list[Json]:
        """Return the Messages API events for one event of the stream."""
        return [data]

    def finish(self, *, announced: bool) -> list[Json]:
        """Return the last events. `announced` is whether the stream ended with `[DONE]`."""
        return []

    def recover(self, failure: FailedAttempt) -> list[Json]:
        """Return events that complete the reply from the error's content, or raise the error."""
        raise failure

    def with_server_blocks(self, reply: ModelReply) -> ModelReply:
        """Convert the API's record of its own web searches into Messages API blocks."""
        return reply


class EventWriter:
    """Writes Messages API events into a buffer, which `take` empties."""

    def __init__(self) -> None:
        self.started = False
        self._blocks = 0
        self._events: list[Json] = []

    def take(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def start_message(self, source: Json) -> None:
        """Start the reply with the `id` and `model` in `source`. Later calls do nothing."""
        if not self.started:
            self.started = True
            message: Json = {
                "type": "message",
                "role": "assistant",
                "id": source.get("id"),
                "model": source.get("model"),
                "content": [],
                "usage": {"input_tokens": 0, "output_tokens": 0},
            }
            self._events.append({"type": "message_start", "message": message})

    def start_block(self, block: Json) -> int:
        index, self._blocks = self._blocks, self._blocks + 1
        self._events.append({"type": "content_block_start", "index": index, "content_block": block})
        return index

    def extend(self, index: int, kind: str, text: str) -> None:
        name, field = ("input_json", "partial_json") if kind == "tool_use" else (kind, kind)
        delta = {"type": f"{name}_delta", field: text}
        self._events.append({"type": "content_block_delta", "index": index, "delta": delta})

    def stop_block(self, index: int, final: Json | None = None) -> None:
        """End a block. The fields in `final` replace what its deltas have given."""
        event = {"type": "content_block_stop", "index": index}
        self._events.append(event | {"final": final} if final else event)

    def stop_message(self, reason: str, usage: Json, refusal: str | None) -> None:
        delta: Json = {"stop_reason": reason, "stop_sequence": None}
        if refusal and reason == "refusal":
            delta["stop_details"] = {"type": "refusal", "explanation": refusal}
        self._events.append({"type": "message_delta", "delta": delta, "usage": usage})
        self._events.append({"type": "message_stop"})


class Assembly:
    """Collects events into a reply. It never modifies them, since `on_event` gets them too."""

    def __init__(self) -> None:
        self.stop_reason: str | None = None
        self.stopped = False
        self._stop_details: Json | None = None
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
                self._start_block(event["index"], event["content_block"])
            case "content_block_stop":
                for field, value in event.get("final", {}).items():
                    self._pieces[event["index"]].pop(field, None)
                    self._blocks[event["index"]][field] = value
            case "message_start":
                self._start_message(event["message"])
            case "message_delta":
                self._note_stop(event["delta"])
                self._count(event.get("usage"))
            case "message_stop":
                self.stopped = True

    def _start_message(self, message: Json) -> None:
        if message.get("id") != self._message.get("id"):  # A gateway has begun the reply again.
            self._blocks.clear()
        self._message = message
        # Some blocks come whole in this event, such as a call that the model's own code makes.
        for index, block in enumerate(message.get("content") or ()):
            self._start_block(index, block)
        self._note_stop(message)
        self._count(message.get("usage"))

    def _start_block(self, index: int, block: Json) -> None:
        self._blocks[index] = {**block}
        self._pieces[index] = defaultdict(list)

    def _note_stop(self, fields: Json) -> None:
        if reason := fields.get("stop_reason"):
            self.stop_reason = expect(str, reason)
        if details := fields.get("stop_details"):
            self._stop_details = expect(dict, details)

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
        # Distrust the last call of a reply that was cut short, even if its JSON is valid: llama.cpp
        # turns arguments that were cut off into "{}".
        if content and content[-1]["type"] == "tool_use" and self.stop_reason in _CUT_SHORT:
            content[-1]["input"] = None
        return ModelReply(
            content=content,
            stop_reason=self.stop_reason,
            model=str(self._message.get("model") or ""),
            usage=self._usage,
            id=str(self._message.get("id") or "") or None,
            stop_details=self._stop_details,
        )

    def partial_usage(self, request: ModelRequest, usage: Json | None) -> ModelReply:
        """Return an empty reply that has the usage of a stream that broke off.

        `usage` is the translator's latest count, if it has one.
        """
        usage = usage or self._usage
        reply = ModelReply(content=(), model=str(self._message.get("model") or ""), usage=usage)
        begun = [block for block in self._blocks.values() if block.get("type") in _SERVER_BLOCKS]
        if not (request.server_tools and begun):
            return reply
        # An API reports its searches and the tokens of their results only at the end of the stream,
        # so estimate them.
        usage = {**usage}
        if not (tokens := Tokens.of(usage)).prompt:
            usage["input_tokens"] = estimate([request.system, request.messages, begun])
        elif not self.stop_reason:
            usage["input_tokens"] = tokens.input + estimate(begun)
        searches = any(tool["name"] == "web_search" for tool in request.server_tools)
        if searches and not (self.stop_reason and "server_tool_use" in usage):
            calls = sum(not block["type"].endswith("_result") for block in begun)
            usage["server_tool_use"] = {"web_search_requests": calls}
        return attrs.evolve(reply, usage=usage)

    def _block(self, index: int) -> Json:
        block: Json = {**self._blocks[index]}
        texts = {field: "".join(pieces) for field, pieces in self._pieces[index].items()}
        for field, text in texts.items():
            block[field] = (block.get(field) or "") + text
        arguments = block.pop("partial_json", "")
        for field in _TEXT_FIELDS.get(expect(str, block["type"]), ()):
            block[field] = expect(str, block.get(field) or "")
        if arguments.strip():
            block["input"] = parse_arguments(arguments)
        elif block["type"] == "tool_use":
            given = block.get("input", {})  # llama.cpp starts the block without an `input`.
            block["input"] = given if isinstance(given, dict) else None
        return block
