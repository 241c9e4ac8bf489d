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
from typing import Any, NamedTuple

from .._json import JsonObject, to_utf8

BARE = "trio-mcp-host/bare"  # A result that is not an object is wrapped under this key.
EDGE = 256  # How much of each end of an unreadable message is kept, to find its id.
# The limit on nesting. It is checked here, so that later code cannot overflow the stack.
MAX_DEPTH = 128
# These two limits keep a single line from blocking the event loop for long.
MAX_OBJECTS = 1024
MAX_FALSE_STARTS = 16
# The size limit of `decode_plain`. It is small, as a message that fails there is parsed again.
MAX_PLAIN = 4096
_NOT_JSON = "is not valid JSON"


def _finite(text: str) -> float | None:
    number = float(text)
    return number if math.isfinite(number) else None


# A value that contains itself raises `RecursionError`, so there is no need to look for one.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
# Some servers leave control characters unescaped, so those are accepted. Some write NaN or
# Infinity, which later code could not encode, so those become `None`.
_DECODER = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_OBJECT_START = re.compile(r'\{\s*+"')

_JSON_RPC_KEYS = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_LOG_KEYS = frozenset("level levelname severity time timestamp ts msg message event logger".split())
# Characters that may precede a message, as in RFC 7464 and in batches.
_PADDING = "\ufeff\x00\x1e[, \t\r\n"
_TERMINAL_ESCAPE = re.compile(r"\x1b\[[0-?]*+[@-~]")

# These patterns read an object's top-level members from its two ends, without parsing it. They
# match the members before the first nested value, and those after the last.
_SCALAR = rb'"[^"\\]*+"|[\w.+-]++'
_MEMBER = rb'\s*+"\w++"\s*+:\s*+(?:%s)\s*+' % _SCALAR
_LEADING_MEMBERS = re.compile(rb'[^\w{]*+\{(?:%s,)*+(?:\s*+"\w++"\s*+:)?' % _MEMBER)
_TRAILING_MEMBERS = re.compile(rb"[}\]]\s*+(?:,%s)++\}\s*+$" % _MEMBER)
_KEY_AND_VALUE = re.compile(rb'"(\w++)"\s*+:\s*+(%s)?' % _SCALAR)


class Quoted(NamedTuple):
    """Something that looks like a reply, but is more likely a log line that quotes one.

    It does not settle a request unless the peer decides to trust it. `wrapping` holds what makes it
    differ from a proper reply: the text before it, and its extra keys.
    """

    reply: JsonObject
    wrapping: tuple[str, frozenset[str]]


class Unreadable(NamedTuple):
    """The first and last bytes of a message that is invalid or too large, and the reason."""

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
        """Whether the visible keys suggest a JSON-RPC message, and not a structured log line."""
        keys = self._members().keys()
        has_rpc_keys = keys & {"result", "method"} or keys >= {"id", "error"}
        return "jsonrpc" in keys or bool(has_rpc_keys and not keys & _LOG_KEYS)

    def _members(self) -> dict[str, bytes]:
        """Return the top-level members found at the two ends, with undecoded values."""
        ends = (_TRAILING_MEMBERS.search(self.tail), _LEADING_MEMBERS.match(self.head))
        members = (member for end in ends if end for member in _KEY_AND_VALUE.findall(end[0]))
        return {key.decode(): value for key, value in members}


def encode(message: JsonObject) -> bytes:
    return _ENCODER.encode(message).encode()


def decode_plain(data: bytes) -> JsonObject | None:
    """Decode a small, proper message quickly, or return `None` if `decode` is needed.

    Whenever this returns a message, `decode` would return the same message.
    """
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
    """Return the messages in one line, event or body.

    Each `{"` in the data is tried as the start of a message.
    """
    text = data.decode(errors="replace")
    found: list[JsonObject | Quoted | Unreadable] = []
    position = false_starts = 0
    log_prefix = ""  # The text before the object, if that text looks like a log line's prefix.
    interrupted = False  # Whether an earlier object was left unclosed because other output cut in.
    for _ in range(MAX_OBJECTS):
        opening = _OBJECT_START.search(text, position)
        if not opening or false_starts == MAX_FALSE_STARTS:
            return found
        start = opening.start()
        words = _visible_text(text[position:start]) if start else ""
        if words:
            log_prefix = words if _is_log_prefix(words) and not interrupted else ""
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            broken = _ends_of(text[start:], too_deep=isinstance(error, RecursionError))
            if broken.is_json_rpc and not words:  # Log lines often quote only part of a message.
                # If a truncated message runs into another, the two ends belong to different
                # messages. Neither id can be trusted then, so none is reported.
                return [*found, Unreadable(b"") if text.count('"jsonrpc"', start) > 1 else broken]
            position, false_starts = start + 1, false_starts + 1
            interrupted = text.count("{") > text.count("}")
            continue
        if not _is_message(value):
            continue
        source = text[start:position]
        if not is_too_deep(value, source):
            message = _without_lone_surrogates(value, source)
            found.append(_as_quoted(message, log_prefix) or message)
        elif not log_prefix:
            found.append(_ends_of(source, too_deep=True))
        if position == len(text):
            return found
    if found and _OBJECT_START.search(text, position):
        found.append(Unreadable(b"", problem=f"is past the limit of {MAX_OBJECTS} to a line"))
    return found


def ends_with_a_message(data: bytes) -> bool:
    """Return whether `data` ends with a whole message, although no terminator has arrived."""
    return any(not isinstance(last, Unreadable) for last in decode(data)[-1:])


def _visible_text(text: str) -> str:
    """Return the text without terminal escapes, or "" if only padding is left."""
    text = _TERMINAL_ESCAPE.sub("", text)
    return text if text.strip(_PADDING) else ""


def _is_log_prefix(words: str) -> bool:
    """Return whether `words` looks like the start of a log line that quotes the next object.

    A log line puts a separator before what it quotes, as in `got {` or `reply={`. A banner that
    merely lacks its newline does not.
    """
    return words[-1] in " \t:=>|,'\"`([" and not words.rstrip().endswith(("...", "…"))


def _is_message(value: JsonObject) -> bool:
    """Return whether an object looks like JSON-RPC, even if it lacks the `jsonrpc` member."""
    if "jsonrpc" in value or ("id" in value and isinstance(value.get("result"), dict)):
        return True
    return len(value) > 1 and value.keys() <= _JSON_RPC_KEYS


def _as_quoted(message: JsonObject, log_prefix: str) -> Quoted | None:
    """Return a `Quoted` if the message may be only a log line, or `None` if it can be trusted.

    A reply is doubtful if a log line's prefix comes before it. It is also doubtful if it lacks
    `jsonrpc` and has unexpected keys, or an id unlike ours.
    """
    if not log_prefix and "jsonrpc" in message:
        return None
    if message.get("method") and message.get("result") is None and not message.get("error"):
        return None  # Trusting a request or a notification cannot give a call a wrong result.
    other_keys = frozenset(message.keys() - _JSON_RPC_KEYS)
    if not log_prefix:
        is_tool_result = other_keys and "content" in message["result"]
        fits = not other_keys or (is_tool_result and not other_keys & _LOG_KEYS)
        if fits and re.fullmatch(r"[\d.]+|None", str(message.get("id"))):
            return None
    return Quoted(message, (log_prefix, other_keys))


def _ends_of(text: str, *, too_deep: bool) -> Unreadable:
    problem = f"is nested past the limit of {MAX_DEPTH} levels" if too_deep else _NOT_JSON
    return Unreadable(text[:EDGE].encode(), text[-EDGE:].encode(), problem)


def is_too_deep(message: JsonObject, source: str) -> bool:
    """Whether `message`, which was decoded from `source`, is nested deeper than `MAX_DEPTH`."""
    if len(source) <= 2 * MAX_DEPTH or source.count("{") + source.count("[") <= MAX_DEPTH:
        return False
    level: list[Any] = [message]
    for _ in range(MAX_DEPTH):
        groups = (value.values() if type(value) is dict else value for value in level)
        level = [value for group in groups for value in group if type(value) in (dict, list)]
    return bool(level)


def _without_lone_surrogates(message: JsonObject, source: str) -> JsonObject:
    """Replace unpaired surrogates, which are not valid text.

    A JavaScript server produces them when it cuts a string in the middle of an emoji.
    """
    if _SURROGATE_ESCAPE.search(source):
        message = json.loads(to_utf8(json.dumps(message, ensure_ascii=False)))
    return message
