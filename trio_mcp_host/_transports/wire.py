"""JSON-RPC messages to bytes and back, generously: what has one clear meaning is accepted."""

import json
import re
from typing import Any, TypeAlias

import attrs

Message: TypeAlias = dict[str, Any]

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
# Servers leave control characters unescaped, and write NaN, which nothing downstream would take.
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda name: None)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_BETWEEN_VALUES = re.compile(r"[\s\x00\x1e\ufeff]*")
_BARE_KEYS = frozenset({"id", "method", "params", "result", "error"})

_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"\s*'
_ID = rb'"id"\s*:\s*"?(\d{1,18})"?\s*'
_ID_AT_HEAD = re.compile(
    rb"\s*\{\s*(?:%s,\s*)?%s,\s*\"(?:jsonrpc|result|error)\"" % (_VERSION, _ID)
)
_ID_AT_TAIL = re.compile(rb"(?:%s,\s*%s|%s,\s*%s)\}\s*$" % (_VERSION, _ID, _ID, _VERSION))
_HEAD = rb"\s*\[?\s*\{\s*(?:(?:%s|\"id\"\s*:[^,]*),\s*)*" % _VERSION
_REPLY_HEAD = re.compile(rb"\s*\[?\s*\{\s*\"(?:jsonrpc|result)\"|%s\"(?:jsonrpc|result)\"" % _HEAD)
_NOT_A_REPLY = re.compile(_HEAD + rb'"(?:method|params)"')

EDGE = 256  # How much of each end of an unreadable message is enough to say whose it was.


@attrs.frozen
class Unreadable:
    """The two ends of what may have been a reply."""

    head: bytes
    tail: bytes = b""

    @property
    def could_be_reply(self) -> bool:
        return not _NOT_A_REPLY.match(self.head)

    @property
    def reply_id(self) -> int | None:
        # Most servers write the id first, and those on the TypeScript SDK write it last.
        match = _ID_AT_HEAD.match(self.head) or _ID_AT_TAIL.search(self.tail)
        return int(match[match.lastindex or 0]) if match else None


def encode(message: Message) -> bytes:
    return _ENCODER.encode(message).encode()


def request_id(message: Message) -> int | None:
    """The id of one of our own messages, if it is a request."""
    return message.get("id") if "method" in message else None


def decode(data: bytes) -> list[Message | Unreadable]:
    """The messages in one line, event or body. Banners and log lines hold none."""
    text = data.decode(errors="replace")
    # Output that lacked its newline can precede a message.
    start = max(text.find("{"), 0) if not text.lstrip("\ufeff \t\r\n").startswith("[{") else 0
    found: list[Message | Unreadable] = []
    position = start
    try:
        while (position := _skip(text, position)) < len(text):
            value, position = _DECODER.raw_decode(text, position)
            if _SURROGATE_ESCAPE.search(text):
                value = _without_lone_surrogates(value)
            found += filter(_is_message, value if isinstance(value, list) else [value])
    except (ValueError, RecursionError):
        if not found and _REPLY_HEAD.match(data[:EDGE]):
            return [Unreadable(data[:EDGE], data[-EDGE:])]
    if text[:start].strip("\ufeff\x00\x1e[ \t\r\n"):
        # A log line may quote our own request, so only a reply counts after other text.
        return [item for item in found if isinstance(item, dict) and "method" not in item]
    return found


def _skip(text: str, position: int) -> int:
    gap = _BETWEEN_VALUES.match(text, position)
    return gap.end() if gap else position


def _is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    # Some servers leave out the version. A JSON log line has keys of its own.
    return "jsonrpc" in value or (len(value) > 1 and value.keys() <= _BARE_KEYS)


def _without_lone_surrogates(value: Any) -> Any:
    """Cutting a JavaScript string can split an emoji, and half of one is not valid text."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
