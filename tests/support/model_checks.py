"""What the real model APIs refuse. Each check raises `Refusal`, or returns the parsed body.

Shapes are checked against the request types of the official `anthropic` and `openai` packages.
The rules that those types cannot express are written out below them.
"""

import base64
import binascii
import collections.abc
import functools
import json
import re
import types
import typing

import jsonschema
import typing_extensions

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
PROPERTY_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
MAGIC = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


class Refusal(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Refusal(message)


def parse(body):
    """Bytes as they were sent, or a value as it would be."""

    def refuse(constant):
        raise Refusal(f"the body is not valid JSON: {constant}")

    try:
        value = json.loads(
            body.decode() if isinstance(body, bytes) else json.dumps(body), parse_constant=refuse
        )
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        raise Refusal("the body is not valid JSON: lone surrogate") from None
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON: {error}") from None
    return value


# pydantic would check an Iterable only when it is iterated, and pass over unknown keys.


@functools.cache
def _fields(typed_dict):
    fields, required = {}, set()
    for key, hint in typing_extensions.get_type_hints(typed_dict, include_extras=True).items():
        while (origin := typing.get_origin(hint)) in (typing.Required, typing.Annotated):
            if origin is typing.Required:
                required.add(key)
            hint = typing.get_args(hint)[0]
        fields[key] = hint
    return fields, required


def check_type(value, hint, path="body"):
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint in (object, typing.Any):
        return
    if origin is typing.Annotated:
        check_type(value, args[0], path)
    elif origin in (typing.Union, types.UnionType):
        refusals = []
        for option in args:
            try:
                check_type(value, option, path)
                return
            except Refusal as refusal:
                refusals.append(str(refusal))
        raise Refusal(max(refusals, key=_nearness))
    elif origin is typing.Literal:
        require(any(value == a and type(value) is type(a) for a in args), f"{path}: not in {args}")
    elif typing_extensions.is_typeddict(hint):
        require(isinstance(value, dict), f"{path}: not an object")
        fields, required = _fields(hint)
        for key in sorted(value, key=lambda key: key not in ("type", "role")):
            require(key in fields, f"{path}.{key}: unknown key")
            check_type(value[key], fields[key], f"{path}.{key}")
        for key in sorted(required - value.keys()):
            raise Refusal(f"{path}.{key}: missing")
    elif origin in (dict, collections.abc.Mapping):
        require(isinstance(value, dict), f"{path}: not an object")
        for key, inner in value.items():
            check_type(inner, args[1], f"{path}.{key}")
    elif origin is not None:
        require(isinstance(value, list), f"{path}: not a list")
        for index, inner in enumerate(value):
            check_type(inner, args[0], f"{path}.{index}")
    else:
        allowed = (int, float) if hint is float else (hint,)
        require(type(value) in allowed, f"{path}: not {getattr(hint, '__name__', hint)}")


def _nearness(refusal):
    """Of a union's members, the one that was meant got furthest, and past the tag."""
    path = refusal.partition(":")[0]
    return path.count(".") - 0.5 * path.endswith((".type", ".role"))


@functools.lru_cache(maxsize=4096)
def _schema_fault(text):
    try:
        # Formats are left alone: the APIs take patterns that Python's `re` does not.
        jsonschema.Draft202012Validator.check_schema(json.loads(text), format_checker=None)
    except jsonschema.SchemaError as error:
        return error.message


def _check_tools(schemas):
    _unique([name for name, _ in schemas], "tool names")
    for name, schema in schemas:
        require(NAME.fullmatch(name), f"illegal tool name {name!r}")
        require(schema.get("type") == "object", f"{name}: the schema's type must be object")
        require(not schema.keys() & {"anyOf", "oneOf", "allOf"}, f"{name}: a union at the top")
        fault = _schema_fault(json.dumps(schema))
        require(not fault, f"{name}: invalid JSON Schema: {fault}")


def _unique(items, what):
    require(len(set(items)) == len(items), f"{what} must be unique")


def _check_image(media_type, data):
    require(media_type in MAGIC, f"unsupported image type {media_type}")
    try:
        image = base64.b64decode(data, validate=True)
    except (binascii.Error, ValueError):
        raise Refusal("an image is not valid base64") from None
    require(re.match(MAGIC[media_type], image), f"an image is not the {media_type} it claims to be")
    return image


def _blocks(holder, key="content"):
    content = holder.get(key, [])
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_anthropic(body, issued=()):
    """`issued` are the blocks that the API gave out. It takes them back, whatever their type."""
    from anthropic.types.message_create_params import MessageCreateParams

    body = parse(body)
    check_type(_without(body, issued), MessageCreateParams)
    require(body["max_tokens"] > 0, "max_tokens must be positive")
    tools = body.get("tools", [])
    _check_tools([(tool["name"], tool["input_schema"]) for tool in tools])
    for tool in tools:
        for key in tool["input_schema"].get("properties", {}):
            require(PROPERTY_KEY.fullmatch(key), f"{tool['name']}: illegal property key {key!r}")
        require(
            not (tool.get("defer_loading") and tool.get("cache_control")),
            "a deferred tool cannot be a cache breakpoint",
        )
    require(not tools or not all(t.get("defer_loading") for t in tools), "every tool is deferred")

    _check_pairing(body["messages"])
    blocks = _blocks(body, "system") + [b for m in body["messages"] for b in _blocks(m)]
    results = [block for block in blocks if block["type"] == "tool_result"]
    for result in results:
        kinds = {inner["type"] for inner in _blocks(result)}
        require("tool_reference" not in kinds or len(kinds) == 1, "tool_reference is mixed")
        require(not result.get("is_error") or kinds == {"text"}, "an error result must be text")
        blocks += _blocks(result)
    for block in blocks:
        _check_block(block, {tool["name"] for tool in tools})
    require(sum(block["type"] == "image" for block in blocks) <= 100, "too many images")
    breakpoints = sum(bool(item.get("cache_control")) for item in [body, *tools, *blocks])
    require(breakpoints <= 4, "too many cache breakpoints")
    return body


def _without(value, issued):
    if isinstance(value, list):
        return [_without(inner, issued) for inner in value if inner not in issued]
    if isinstance(value, dict) and issued:
        return {key: _without(inner, issued) for key, inner in value.items()}
    return value


def _check_pairing(messages):
    require(messages and messages[0]["role"] == "user", "the first message must be the user's")
    ids, waiting = [], []
    for message in messages:
        blocks = _blocks(message)
        require(blocks, "a message is empty")
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        answers = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(not (calls if message["role"] == "user" else answers), "a block has the wrong role")
        require(sorted(answers) == sorted(waiting), f"unpaired calls {waiting}, results {answers}")
        first = blocks[: len(answers)]
        require(all(b["type"] == "tool_result" for b in first), "results must come first")
        waiting = calls
        ids += calls
    require(not waiting, f"unpaired calls {waiting}")
    _unique(ids, "tool_use ids")


def _check_block(block, tool_names):
    match block["type"]:
        case "text":
            require(block["text"].strip(), "a text block is empty")
        case "thinking":
            require(re.fullmatch(r"[\w+/=-]+", block["signature"]), "invalid thinking signature")
        case "tool_use":
            require(re.fullmatch(r"[A-Za-z0-9_-]+", block["id"]), f"illegal id {block['id']!r}")
            require(0 < len(block["name"]) <= 200, f"illegal tool name {block['name']!r}")
        case "tool_reference":
            require(block["tool_name"] in tool_names, f"absent tool {block['tool_name']!r}")
        case "image" if block["source"]["type"] == "base64":
            source = block["source"]
            require(len(source["data"]) <= 5 * 1024 * 1024, "an image exceeds 5 MB")
            image = _check_image(source["media_type"], source["data"])
            if image[12:16] == b"IHDR":
                sides = int.from_bytes(image[16:20]), int.from_bytes(image[20:24])
                require(max(sides) <= 8000, "an image exceeds 8000 pixels")


def check_openai(body, reasoning=False):
    """A server that sends `reasoning_content` takes it back; OpenAI's does neither."""
    from openai.types.chat.completion_create_params import CompletionCreateParams

    body = parse(body)
    known = parse(body) if reasoning else body
    for message in known["messages"] if reasoning else ():
        message.pop("reasoning_content", None)
    check_type(known, CompletionCreateParams)
    require(body.get("stream") or "stream_options" not in body, "stream_options needs stream")
    require(0 < len(body.get("tools", [None])) <= 128, "tools must have 1 to 128 entries")
    functions = [tool["function"] for tool in body.get("tools", [])]
    _check_tools([(function["name"], function["parameters"]) for function in functions])
    for function in functions:
        name, schema = function["name"], function["parameters"]
        require("properties" in schema, f"{name}: object schema missing properties")
        require(not schema.keys() & {"enum", "const", "not"}, f"{name}: enum or not at the top")
        _check_arrays(name, schema)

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
        for part in _blocks(message) or ():
            url = part.get("image_url", {}).get("url", "")
            if url.startswith("data:"):
                _check_image(*url.removeprefix("data:").split(";base64,"))
    require(not waiting, f"unpaired calls {waiting}")
    _unique(ids, "tool call ids")
    return body


def _check_arrays(name, schema):
    if isinstance(schema, dict):
        kinds = schema.get("type", [])
        require("array" not in kinds or "items" in schema, f"{name}: array schema missing items")
        named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
        listed = [s for key in ("anyOf", "oneOf", "allOf") for s in schema.get(key, [])]
        for inner in (*named, *listed, schema.get("items"), schema.get("additionalProperties")):
            _check_arrays(name, inner)
