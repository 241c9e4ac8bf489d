"""The mock's Chat Completions API: what it refuses, and how it streams a reply."""

import itertools
import re

from tests.support.model_checks import (
    INPUT_TOKENS,
    NAME,
    OUTPUT_TOKENS,
    blocks_of,
    check_effort,
    check_file,
    check_image,
    check_tools,
    check_type,
    halves,
    parse,
    require,
    require_unique,
    sse,
)

FINISH_REASONS = {
    "end_turn": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "refusal": "content_filter",
}


class ChatAPI:
    def __init__(self):
        self._reasons = False

    def check(self, data, headers):
        check_openai(data, self._reasons)

    def issue(self, message, body):
        self._reasons |= any(block["type"] == "thinking" for block in message["content"])
        return message

    def stream(self, message):
        return _chat_stream(message)


def check_openai(body, reasoning=False):
    """A server that sends `reasoning_content` takes it back; OpenAI's does neither."""
    from openai.types.chat.completion_create_params import CompletionCreateParams

    body = parse(body)
    known = parse(body)
    if "gemini-" in body["model"]:
        _take_signatures(known["messages"])
    for message in known["messages"] if reasoning else ():
        message.pop("reasoning_content", None)
    check_type(known, CompletionCreateParams)
    require(body.get("stream") or "stream_options" not in body, "stream_options needs stream")
    require(0 < len(body.get("tools", [None])) <= 128, "tools must have 1 to 128 entries")
    check_functions([tool["function"] for tool in body.get("tools", [])])
    _check_model(body)

    require(body["messages"], "messages is empty")
    ids, waiting = [], []
    for message in body["messages"]:
        if message["role"] == "tool":
            require(message["tool_call_id"] in waiting, "unpaired tool message")
            waiting.remove(message["tool_call_id"])
            continue
        require(not waiting, f"unpaired calls {waiting}")
        require(message.get("tool_calls") != [], "tool_calls is empty")
        require(message.get("content") is not None or "tool_calls" in message, "no content")
        require(message.get("content") != [], "a message is empty")
        for call in message.get("tool_calls", []):
            require(0 < len(call["id"]) <= 40, f"illegal id {call['id']!r}")
            require(NAME.fullmatch(call["function"]["name"]), "illegal tool name in a call")
            parse(call["function"]["arguments"].encode())
            waiting.append(call["id"])
        ids += waiting
        for part in blocks_of(message) or ():
            check_file(part.get("file", {}))
            check_image_url(part.get("image_url", {}).get("url", ""))
    require(not waiting, f"unpaired calls {waiting}")
    require_unique(ids, "tool call ids")
    return body


def _take_signatures(messages):
    """Gemini 3 wants one on the first call of each step since the user last spoke."""
    turn = max(n for n, message in enumerate(messages) if message["role"] == "user")
    for n, message in enumerate(messages):
        extras = [call.pop("extra_content", {}) for call in message.get("tool_calls", [])]
        if extras and n > turn:
            signature = extras[0].get("google", {}).get("thought_signature")
            require(signature, "Function call is missing a thought_signature")


def _check_model(body):
    check_effort(body["model"], body.get("reasoning_effort"))
    if not (found := re.match(r"gpt-(\d+)(?:\.(\d+))?", body["model"])):
        return
    version, effort = (int(found[1]), int(found[2] or 0)), body.get("reasoning_effort")
    require(
        version < (5, 0) or "max_tokens" not in body,
        "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
    )
    # From GPT-5.6 a model reasons unless it is told not to.
    reasons = effort != "none" and version >= ((5, 4) if effort else (5, 6))
    require(
        not (reasons and "tools" in body),
        "Function tools with reasoning_effort are not supported. Use /v1/responses.",
    )


def check_functions(functions):
    check_tools([(function["name"], function["parameters"]) for function in functions])
    for function in functions:
        name, schema = function["name"], function["parameters"]
        require("properties" in schema, f"{name}: object schema missing properties")
        require(not schema.keys() & {"enum", "const", "not"}, f"{name}: enum or not at the top")
        _check_subschemas(name, schema)


def check_image_url(url):
    if url.startswith("data:"):
        check_image(*url.removeprefix("data:").split(";base64,"))


def _check_subschemas(name, schema):
    if isinstance(schema, dict):
        kinds = schema.get("type", [])
        require("array" not in kinds or "items" in schema, f"{name}: array schema missing items")
        lookaround = any(start in schema.get("pattern", "") for start in ("(?=", "(?!", "(?<"))
        require(not lookaround, "Invalid JSON schema: regex lookaround is not supported")
        named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
        listed = [s for key in ("anyOf", "oneOf", "allOf") for s in schema.get(key, [])]
        for inner in (*named, *listed, schema.get("items"), schema.get("additionalProperties")):
            _check_subschemas(name, inner)


def _chat_stream(message):
    def chunk(*choices, **fields):
        head = {"id": message["id"], "model": message["model"], "created": 0}
        return sse({**head, "object": "chat.completion.chunk", "choices": choices, **fields})

    deltas = [{"role": "assistant", "content": ""}]
    indexes = itertools.count()
    for block in message["content"]:
        if block["type"] == "text":
            deltas += [{"content": half} for half in halves(block["text"])]
        elif block["type"] == "thinking":
            deltas += [{"reasoning_content": half} for half in halves(block["thinking"])]
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": ""}
            pieces = [{"id": block["id"], "type": "function", "function": function}]
            pieces += [{"function": {"arguments": half}} for half in halves(block["input"])]
            index = next(indexes)
            deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
    reason = FINISH_REASONS.get(message["stop_reason"], message["stop_reason"])
    usage = {
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    return [chunk({"index": 0, "delta": delta, "finish_reason": None}) for delta in deltas], [
        chunk({"index": 0, "delta": {}, "finish_reason": reason}),
        chunk(usage=usage),
        "data: [DONE]\n\n",
    ]
