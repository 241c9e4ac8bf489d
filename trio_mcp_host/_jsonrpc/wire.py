"""JSON-RPC messages to bytes and back.

Real servers mix their messages with banners and log lines, so `decode` picks JSON objects out of
whatever surrounds them, and sorts what it finds:

    {"jsonrpc":"2.0","id":4,"result":{}}               a message
    Ready...{"jsonrpc":"2.0","id":4,"result":{}}       a message, after output that lacked a newline
    DEBUG got {"jsonrpc":"2.0","id":4,"result":{}}     `Quoted`: a log line, most likely
    {"level":"info","id":4,"result":{}}                `Quoted`
    {"jsonrpc":"2.0","id":4,"result":{"a":oops}}       `Unreadable`, though we can tell whose it was
    {"level":"info"}                                   nothing
"""

import json
import math
import re
from typing import Any

import attrs

from .._json import JsonObject, to_utf8

BARE = "trio-mcp-host/bare"  # A result that was not an object travels on under this key.
EDGE = 256  # How much of each end of an unreadable message is enough to say whose it was.
MAX_DEPTH = 128  # Checked here once, so that nothing downstream can run out of stack.
# These two keep one line from holding the event loop.
MAX_OBJECTS = 1024
MAX_FALSE_STARTS = 16
MAX_PLAIN = 4096  # What the short cut refuses is parsed twice, so it takes only small messages.
_NOT_JSON = "is not valid JSON"


def _finite(text: str) -> float | None:
    number = float(text)
    return number if math.isfinite(number) else None


# A value that contains itself raises `RecursionError`, so there is no need to look for one.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
# Servers leave control characters unescaped, and write NaN, which nothing downstream would take.
_DECODER = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_OBJECT_START = re.compile(r'\{\s*+"')

_JSON_RPC_KEYS = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_LOG_KEYS = frozenset("level levelname severity time timestamp ts msg message event logger".split())
_PADDING = "\ufeff\x00\x1e[, \t\r\n"  # What may stand before a message: see RFC 7464, and batches.
_TERMINAL_ESCAPE = re.compile(r"\x1b\[[0-?]*+[@-~]")

# To read the members of an object from its two ends, with no parser: the outermost ones are those
# before its first nested value, and those after its last.
_SCALAR = rb'"[^"\\]*+"|[\w.+-]++'
_MEMBER = rb'\s*+"\w++"\s*+:\s*+(?:%s)\s*+' % _SCALAR
_LEADING_MEMBERS = re.compile(rb'[^\w{]*+\{(?:%s,)*+(?:\s*+"\w++"\s*+:)?' % _MEMBER)
_TRAILING_MEMBERS = re.compile(rb"[}\]]\s*+(?:,%s)++\}\s*+$" % _MEMBER)
_KEY_AND_VALUE = re.compile(rb'"(\w++)"\s*+:\s*+(%s)?' % _SCALAR)


@attrs.frozen
class Quoted:
    """What reads as a reply, but is more likely a log line, and so must not settle a request.

    `wrapping` is what sets it apart from a proper reply: the text before it, and its other keys.
    """

    reply: JsonObject
    wrapping: tuple[str, frozenset[str]]


@attrs.frozen
class Unreadable:
    """The two ends of a message that cannot be taken, and what is wrong with it."""

    head: bytes
    tail: bytes = b""
    problem: str = _NOT_JSON

    @property
    def could_be_reply(self) -> bool:
        members = self._members()
        return "result" in members or not ("method" in members or "params" in members)

    @property
    def id(self) -> object:
        # Most servers write the id first, and those on the TypeScript SDK write it last.
        try:
            return _DECODER.decode(self._members().get("id", b"").decode())
        except ValueError:
            return None

    @property
    def is_json_rpc(self) -> bool:
        keys = self._members().keys()
        telling = keys & {"result", "method"} or keys >= {"id", "error"}
        return "jsonrpc" in keys or bool(telling and not keys & _LOG_KEYS)

    def _members(self) -> dict[str, bytes]:
        ends = (_TRAILING_MEMBERS.search(self.tail), _LEADING_MEMBERS.match(self.head))
        members = (member for end in ends if end for member in _KEY_AND_VALUE.findall(end[0]))
        return {key.decode(): value for key, value in members}


def encode(message: JsonObject) -> bytes:
    return _ENCODER.encode(message).encode()


def decode_plain(data: bytes) -> JsonObject | None:
    """A short cut for a small, proper message with nothing around it. `decode` agrees with it."""
    if len(data) > MAX_PLAIN or data.count(b"{") + data.count(b"[") > MAX_DEPTH:
        return None
    text = data.decode(errors="replace")
    if "\\u" in text and _SURROGATE_ESCAPE.search(text):
        return None
    try:
        value, end = _DECODER.raw_decode(text)
    except ValueError:
        return None
    return value if end == len(text) and type(value) is dict and "jsonrpc" in value else None


def decode(data: bytes) -> list[JsonObject | Quoted | Unreadable]:
    """The messages in one line, event or body. Each `{"` in it is tried as the start of one."""
    text = data.decode(errors="replace")
    found: list[JsonObject | Quoted | Unreadable] = []
    position = false_starts = 0
    introduction = ""  # The words of a log line, if that is what this is.
    interrupted = False  # An object was begun and never closed, as other output cut into it.
    for _ in range(MAX_OBJECTS):
        opening = _OBJECT_START.search(text, position)
        if not opening or false_starts == MAX_FALSE_STARTS:
            return found
        start = opening.start()
        words = _words_in(text[position:start]) if start else ""
        if words:
            introduction = words if _introduces(words) and not interrupted else ""
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            broken = _ends_of(text[start:], too_deep=isinstance(error, RecursionError))
            if broken.is_json_rpc and not words:  # Log lines often quote only a part.
                # One that was cut short takes the next with it, whoever's that was.
                return [*found, Unreadable(b"") if text.count('"jsonrpc"', start) > 1 else broken]
            position, false_starts = start + 1, false_starts + 1
            interrupted = text.count("{") > text.count("}")
            continue
        if not _is_message(value):
            continue
        source = text[start:position]
        if not _is_too_deep(value, source):
            message = _without_lone_surrogates(value, source)
            found.append(_as_quoted(message, introduction) or message)
        elif not introduction:
            found.append(_ends_of(source, too_deep=True))
        if position == len(text):
            return found
    if found and _OBJECT_START.search(text, position):
        found.append(Unreadable(b"", problem=f"is past the limit of {MAX_OBJECTS} to a line"))
    return found


def ends_with_a_message(data: bytes) -> bool:
    """Whether this can be taken as it is, though whatever should end it has not come."""
    return any(not isinstance(last, Unreadable) for last in decode(data)[-1:])


def _words_in(text: str) -> str:
    """What stands before an object, unless a terminal would show nothing of it."""
    text = _TERMINAL_ESCAPE.sub("", text)
    return text if text.strip(_PADDING) else ""


def _introduces(words: str) -> bool:
    """A log line sets apart what it quotes, as in `got {` or `reply={`. A banner does not."""
    return words[-1] in " \t:=>|,'\"`([" and not words.rstrip().endswith(("...", "…"))


def _is_message(value: JsonObject) -> bool:
    if "jsonrpc" in value or ("id" in value and isinstance(value.get("result"), dict)):
        return True
    return len(value) > 1 and value.keys() <= _JSON_RPC_KEYS


def _as_quoted(message: JsonObject, introduction: str) -> Quoted | None:
    """A reply is in doubt if a log line introduces it, or it lacks `jsonrpc` and fits badly."""
    if not introduction and "jsonrpc" in message:
        return None
    if message.get("method") and message.get("result") is None and not message.get("error"):
        return None  # Taking a request or a notification for real cannot give a wrong answer.
    other_keys = frozenset(message.keys() - _JSON_RPC_KEYS)
    if not introduction:
        is_tool_result = other_keys and "content" in message["result"]
        fits = not other_keys or (is_tool_result and not other_keys & _LOG_KEYS)
        if fits and re.fullmatch(r"[\d.]+|None", str(message.get("id"))):
            return None
    return Quoted(message, (introduction, other_keys))


def _ends_of(text: str, *, too_deep: bool) -> Unreadable:
    problem = f"is nested past the limit of {MAX_DEPTH} levels" if too_deep else _NOT_JSON
    return Unreadable(text[:EDGE].encode(), text[-EDGE:].encode(), problem)


def _is_too_deep(message: JsonObject, source: str) -> bool:
    if len(source) <= 2 * MAX_DEPTH or source.count("{") + source.count("[") <= MAX_DEPTH:
        return False
    level: list[Any] = [message]
    for _ in range(MAX_DEPTH):
        groups = (value.values() if type(value) is dict else value for value in level)
        level = [value for group in groups for value in group if type(value) in (dict, list)]
    return bool(level)


def _without_lone_surrogates(message: JsonObject, source: str) -> JsonObject:
    """Cutting a JavaScript string can split an emoji, and half of one is not valid text."""
    if _SURROGATE_ESCAPE.search(source):
        message = json.loads(to_utf8(json.dumps(message, ensure_ascii=False)))
    return message
