"""Parses and checks the dict that a hook returns.

The format is that of `claude_agent_sdk`. An unknown or misplaced key is an error, because ignoring
it could silently switch off a denial or a redaction.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from .._hooks import HookEvent
from .._json import JsonObject, as_json
from .._protocol import repair
from .._tools.content import as_plain_blocks, text_block

Decision: TypeAlias = Literal["allow", "ask", "defer", "deny"]

AFTER_CALL: tuple[HookEvent, ...] = ("PostToolUse", "PostToolUseFailure")
# When hooks disagree, the decision that is later in this list wins.
WEAKEST_FIRST = (None, "allow", "ask", "defer", "deny")

# Every key that claude_agent_sdk defines. Some, such as `sessionTitle`, have no effect here.
_TOP_KEYS = """
    continue_ continue stopReason decision reason systemMessage hookSpecificOutput
    suppressOutput async_ async asyncTimeout
""".split()
_KEYS_OF_ANY_EVENT = ("hookEventName", "additionalContext")
_KEYS_BY_EVENT: Mapping[str, tuple[str, ...]] = {
    "PreToolUse": ("permissionDecision", "permissionDecisionReason", "updatedInput"),
    "PermissionRequest": ("decision",),
    **dict.fromkeys(AFTER_CALL, ("updatedToolOutput", "updatedMCPToolOutput")),
    "UserPromptSubmit": ("sessionTitle", "suppressOriginalPrompt"),
}
_DECISION_KEYS = ("behavior", "updatedInput", "updatedPermissions", "message", "interrupt")


class BadOutput(Exception):
    """A hook's output is malformed. The message quotes no data, so a model may be shown it."""


@attrs.define(kw_only=True)
class HookAnswer:
    """The parsed output of one hook, or the merged outputs of all the hooks for an event.

    Attributes:
        decision: The hook's decision. `"decision": "block"` is read as `"deny"`.
        reason: The reason for the decision.
        interrupt: Whether a refusal should also end the prompt.
        arguments: The `updatedInput`, which replaces the call's arguments.
        result: The `updatedToolOutput` as an MCP result, which replaces the call's result.
        for_model: The `additionalContext`.
        for_user: The `systemMessage`.
        stop_reason: The `stopReason`, perhaps empty, if the hook ends the prompt. Otherwise `None`.
    """

    decision: Decision | None = None
    reason: str = ""
    interrupt: bool = False
    arguments: dict[str, Any] | None = None
    result: JsonObject | None = None
    for_model: str = ""
    for_user: str = ""
    stop_reason: str | None = None


def read_output(event: HookEvent, output: object) -> HookAnswer:
    """Parse a hook's output. Raises `BadOutput`, or `ValueError` for a value that is not JSON."""
    if not isinstance(output, Mapping):
        raise BadOutput(f"it returned a {type(output).__name__}, and not a dict")
    specific = _field(output, "hookSpecificOutput", Mapping) or {}
    _choice(specific, "hookEventName", event)
    specific_keys = (*_KEYS_OF_ANY_EVENT, *_KEYS_BY_EVENT.get(event, ()))
    for key in specific_keys:
        if key in output and key not in _TOP_KEYS:
            raise BadOutput(f"its key {key!r} belongs in hookSpecificOutput")
    _check_keys(output, "output", _TOP_KEYS)
    _check_keys(specific, "hookSpecificOutput", specific_keys)
    answer = HookAnswer(
        reason=_field(output, "reason", str) or "",
        for_model=_field(specific, "additionalContext", str) or "",
        for_user=_field(output, "systemMessage", str) or "",
    )
    if decision := _choice(output, "decision", "block", "approve"):
        answer.decision = "deny" if decision == "block" else "allow"
    if False in (_field(output, "continue_", bool), _field(output, "continue", bool)):
        answer.stop_reason = _field(output, "stopReason", str) or ""

    if event == "PreToolUse":
        decision = _choice(specific, "permissionDecision", "allow", "ask", "deny", "defer")
        answer.reason = _field(specific, "permissionDecisionReason", str) or answer.reason
        answer.arguments = as_json(_field(specific, "updatedInput", dict))
        if answer.stop_reason is not None:
            answer.decision, answer.reason = "deny", answer.reason or answer.stop_reason
        elif answer.decision != "deny":
            answer.decision = decision or answer.decision
    elif event == "PermissionRequest" and (given := _field(specific, "decision", Mapping)):
        _check_keys(given, "decision", _DECISION_KEYS)
        if (behavior := _choice(given, "behavior", "allow", "deny")) is None:
            raise BadOutput("its decision has no behavior")
        answer.decision = "deny" if answer.decision == "deny" else behavior
        answer.reason = _field(given, "message", str) or answer.reason
        answer.interrupt = bool(_field(given, "interrupt", bool))
        answer.arguments = as_json(_field(given, "updatedInput", dict))
    elif event in AFTER_CALL:
        if (given := specific.get("updatedToolOutput")) is None:
            given = specific.get("updatedMCPToolOutput")
        if given is not None:
            answer.result = result_of(given, is_error=event == "PostToolUseFailure")
    return answer


def result_of(output: object, *, is_error: bool) -> JsonObject:
    """Make an MCP result from a hook's text, content blocks or other JSON value."""
    output = as_json(output)
    if isinstance(output, dict) and isinstance(output.get("content"), list):
        output = output["content"]
    if isinstance(output, list) and all(map(_is_block, output)):
        parts = [part for block in output for part in as_plain_blocks(block)]
        blocks = [_as_mcp_block(part) if _is_block(part) else {} for part in parts]
    else:
        text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
        blocks = [text_block(text)]
    if not all(map(repair.is_block, blocks)):
        raise BadOutput("its updatedToolOutput has a malformed content block")
    return {"content": blocks, "isError": is_error}


def _is_block(item: object) -> bool:
    kinds = ("text", "image", "audio", "resource", "resource_link", "document")
    if not isinstance(item, Mapping) or item.get("type") not in kinds:
        return False
    # Ordinary data may have `"type": "document"` too, so a block must also have a `source`.
    return item["type"] != "document" or isinstance(item.get("source"), Mapping)


def _as_mcp_block(block: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert an image or a PDF from the model's format, in which hooks get it, back to MCP's."""
    if block["type"] == "image" and isinstance(source := block.get("source"), Mapping):
        return {"type": "image", "data": source.get("data"), "mimeType": source.get("media_type")}
    if block["type"] == "document":
        source, uri = block["source"], block.get("title") or "document.pdf"
        contents = {"uri": uri, "blob": source.get("data"), "mimeType": source.get("media_type")}
        return {"type": "resource", "resource": contents}
    return block


def _check_keys(holder: Mapping[Any, Any], where: str, known: Collection[str]) -> None:
    """Raise `BadOutput` for a key that is not in `known`."""
    for key in holder:
        if key not in known:
            takes = ", ".join(known)
            raise BadOutput(f"its {where} has the key {_shown(key)}, and takes only {takes}")


def _shown(value: object) -> str:
    """Quote a value only if it is a short word, as it may be data that the hook should hide."""
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z_ -]{1,40}", value)
    return repr(value) if is_word else f"<{type(value).__name__}>"


def _field(holder: Mapping[str, Any], key: str, kind: type) -> Any:
    if not isinstance(value := holder.get(key), kind | None):
        raise BadOutput(f"its {key} is a {type(value).__name__}, and not a {kind.__name__}")
    return value


def _choice(holder: Mapping[str, Any], key: str, *choices: str) -> Any:
    if (value := holder.get(key)) not in (None, *choices):
        wanted = " or ".join(map(repr, choices))
        raise BadOutput(f"its {key} is {_shown(value)}, and not {wanted}")
    return value
