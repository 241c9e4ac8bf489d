"""This module translates Chat Completions chunks into Messages API stream events.

Many servers implement this API, and they differ in where they put reasoning, token counts and stop
reasons. The comments name the server that needs each special case. Nothing here does I/O.
"""

import re
import secrets

import attrs

from ._assembly import EventWriter, StreamTranslator, expect, usage_of
from ._failures import FailedAttempt, error_object
from ._history import OPENAI, REASONING_MARK
from ._json import Json, parse_arguments, to_json

_STOP_REASONS = {
    "length": "max_tokens",
    "model_length": "model_context_window_exceeded",
    "content_filter": "refusal",
}
# The finish reasons for a complete reply: OpenAI's, and then those of TGI, Together and gateways to
# Claude. A reason that is not listed here is passed on unchanged.
_FINISHED = ("stop", "eos_token", "stop_sequence", "eos", "end_turn")
_CALLED = ("tool_calls", "function_call", "tool_use")
_FAILED = ("error", "insufficient_system_resource")
_CONTENT_FIELDS = ("content", "refusal", "reasoning", "reasoning_content", "reasoning_details")
_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{0,40}")


@attrs.define
class _PartialCall:
    """A tool call whose pieces are still arriving. `extra` has more fields for its block."""

    id: str
    name: str = ""
    arguments: list[str] = attrs.Factory(list)
    extra: Json = attrs.Factory(dict)


class ChatStream(StreamTranslator):
    """Passes text on as it arrives. Calls are held to the end, as their pieces may interleave."""

    def __init__(self) -> None:
        self._out = EventWriter()
        # The index and the type of the block that is being written.
        self._open: tuple[int, str] | None = None
        self._calls: list[_PartialCall] = []
        # The latest call for each `index` that the server has used.
        self._latest: dict[int | None, _PartialCall] = {}
        self._details: list[Json] = []
        self._has_reasoning_field = False
        self._thought = False
        self._finish_reason: str | None = None
        self._refusal: str | None = None
        self._has_content = False
        # Whether the first token counts came after all of the content so far.
        self._usage_marks_end = False

    def translate(self, data: Json) -> list[Json]:
        self._count(data.get("usage") or (data.get("x_groq") or {}).get("usage"))
        for choice in data.get("choices") or ():
            if not choice.get("index"):
                self._out.start_message(data)
                self._count(choice.get("usage"))  # Kimi puts the token counts here.
                self._take(choice.get("delta") or {})
                self._finish_reason = choice.get("finish_reason") or self._finish_reason
        return self._out.take()

    def finish(self, *, announced: bool) -> list[Json]:
        """Return the closing events, with the tool calls, or none if the reply was cut off."""
        if self._finish_reason in _FAILED:
            raise FailedAttempt("failed in the middle of the reply", "server_error")
        if not (self._finish_reason or (announced and self._seems_whole())):
            return []
        if self._details:
            texts = [d.get("text") or d.get("summary") or "" for d in self._details]
            details = {OPENAI: {"reasoning_details": self._details}}
            self._start_block(_thinking("reasoning_details") | details)
            self._write("thinking", "" if self._thought else "".join(texts))
        elif self._calls and self._has_reasoning_field and not self._thought:
            # DeepSeek wants the field back with a call, even when it is empty.
            self._start_block(_thinking("reasoning_content"))
        for call in self._calls:
            call_id = call.id or f"call_{secrets.token_hex(12)}"
            # Keep an unusual id exactly, to send it back: Kimi's models read the tool's name from
            # it.
            if not _PLAIN_ID.fullmatch(call.id):
                call.extra[OPENAI] = {"id": call.id}
            block = {"type": "tool_use", "id": call_id, "name": call.name, "input": {}}
            self._start_block(block | call.extra)
            self._write("tool_use", "".join(call.arguments))
        self._stop_block()
        self._out.stop_message(self._stop_reason(), self.usage or usage_of({}), self._refusal)
        return self._out.take()

    def _seems_whole(self) -> bool:
        """Whether a reply that has no `finish_reason` is complete.

        `[DONE]` does not prove it, since a gateway may send that after its upstream has failed.
        Servers that never give a reason, such as Snowflake's, send the token counts after the
        content, so that is taken as the end. Counts that come with every chunk prove nothing. A
        reply with calls only needs each call to have arguments, since JSON that was cut off will
        not parse.
        """
        if self._calls:
            return all("".join(call.arguments).strip() for call in self._calls)
        return self._usage_marks_end

    def _stop_reason(self) -> str:
        given = str(self._finish_reason or "stop").lower()
        if given in _CALLED:
            return "tool_use"
        if given in _FINISHED:  # Some servers say "stop" after a call, so the calls decide.
            return "tool_use" if self._calls else "refusal" if self._refusal else "end_turn"
        return _STOP_REASONS.get(given, given)

    def _count(self, usage: Json | None) -> None:
        if usage:
            self._usage_marks_end |= self._has_content and self.usage is None
            self.usage = usage_of(usage)

    def recover(self, failure: FailedAttempt) -> list[Json]:
        """Turn Groq's `tool_use_failed` error into a reply that makes the call it quotes.

        Groq sends that error for a call that does not fit its tool's schema. As a reply, the call
        gets a result that tells the model what was wrong.
        """
        error = error_object(failure.body)
        if error.get("code") != "tool_use_failed":
            raise failure
        function = parse_arguments(str(error.get("failed_generation")))
        if not function or not isinstance(function.get("name"), str):
            failure.transient = True  # The model wrote no call at all. A retry may produce one.
            raise failure
        self._out.start_message({})
        self._calls.append(
            _PartialCall("", function["name"], [_as_text(function.get("arguments", {}))])
        )
        self._finish_reason, self.has_recovered = "tool_calls", True
        return self.finish(announced=True)

    def _take(self, delta: Json) -> None:
        """Take in one chunk's `delta`: its reasoning, text, refusal and pieces of calls."""
        if any(delta.get(field) for field in _CONTENT_FIELDS):
            self._has_content, self._usage_marks_end = True, False
        self._has_reasoning_field |= delta.get("reasoning_content") is not None
        for field in ("reasoning_content", "reasoning"):
            if delta.get(field):
                self._think(field, delta[field])
                break  # A server that sends both fields puts the same text in each.
        for detail in delta.get("reasoning_details") or ():
            self._take_detail(detail)
        if isinstance(content := delta.get("content"), list):  # As Mistral's reasoning models do.
            for part in content:
                for thought in part.get("thinking") or ():
                    self._think("content", thought.get("text", ""))
                self._say(part.get("text"))
        else:
            self._say(content)
        if refusal := delta.get("refusal"):
            self._say(refusal)
            self._refusal = (self._refusal or "") + refusal
        for piece in delta.get("tool_calls") or ():
            self._take_call(piece)

    def _take_detail(self, piece: Json) -> None:
        """Collect OpenRouter's `reasoning_details`, whose text and signature come in pieces."""
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
            piece.get("type", "")
        )
        last = self._details[-1] if self._details else {}
        same = all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if field and same and not last.get("signature"):
            text = (last.get(field) or "") + (piece.get(field) or "")
            last |= {key: value for key, value in piece.items() if value} | {field: text}
        else:
            self._details.append({**piece})

    def _take_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        call_id, name = piece.get("id") or "", function.get("name") or ""
        call = self._latest.get(piece.get("index"))
        # Some servers give every call the index 0, or no index. A new call then shows as a name
        # with a new id or, if there are no ids either, as a name after complete arguments.
        if call is None or (name and call.name and _begins_another(call, call_id)):
            call = self._latest[piece.get("index")] = _PartialCall(call_id)
            self._calls.append(call)
        call.id = call.id or call_id
        if name != call.name:  # A name may come in pieces, or whole with every piece.
            call.name += name
        if (arguments := function.get("arguments")) not in (None, ""):
            call.arguments.append(_as_text(arguments))
        if "extra_content" in piece:  # Gemini's signature, which it wants back.
            call.extra["extra_content"] = piece["extra_content"]

    def _think(self, field: str, text: object) -> None:
        self._thought = True
        self._continue(_thinking(field), text)

    def _say(self, text: object) -> None:
        if text:
            self._continue({"type": "text", "text": ""}, text)

    def _continue(self, block: Json, text: object) -> None:
        """Add text to the open block, or start `block` if the open one is of another type."""
        if self._open is None or self._open[1] != block["type"]:
            self._start_block(block)
        self._write(block["type"], expect(str, text))

    def _write(self, kind: str, text: str) -> None:
        assert self._open is not None
        self._out.extend(self._open[0], kind, text)

    def _start_block(self, block: Json) -> None:
        self._stop_block()
        self._open = self._out.start_block(block), block["type"]

    def _stop_block(self) -> None:
        if self._open:
            self._out.stop_block(self._open[0])


def _thinking(field: str) -> Json:
    return {"type": "thinking", "thinking": "", "signature": REASONING_MARK + field}


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else to_json(arguments)


def _begins_another(call: _PartialCall, call_id: str) -> bool:
    if call_id:
        return call_id != call.id
    return parse_arguments("".join(call.arguments)) is not None
