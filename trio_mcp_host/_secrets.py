"""This module masks secrets in statuses, logs and errors. It has three tools.

- `Redactor` masks one server's secrets by value, wherever they occur in text such as its stderr.
  It collects the values from the entry, the environment and the tokens that are sent.
- `Mask` masks the arguments that a gateway's client has sent, before they are logged. It knows
  the same values, and also masks whatever has a label such as `password=`.
- `public_config` and `public_entry` mask an entry by position, such as the argument after
  `--token`. That works even for a secret that is too short to be searched for by value.

Much of the text comes from servers and clients, so each pattern must run in linear time.
"""

import base64
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

from ._config.read.expand import REFERENCE
from ._config.servers import ServerConfig
from ._config.settings import MODEL_HEADERS, is_host_credential
from ._values import SHORTEST_GUESS, looks_random, looks_secret, url_path

MASK = "***"
# How many added secrets a `Redactor` keeps. Tokens rotate for as long as a host lives, and older
# tokens have long expired.
MAX_LEARNT = 64

# Masking "1" or "true" wherever it occurs would garble every message and protect nothing.
_SHORTEST_SECRET = 4
_SHORTEST_IN_PATH = 20  # A shorter segment of a URL's path is usually a name, such as `v1beta1`.
_LONGEST_SHOWN = 4096  # The most characters of one string from a client that are logged.
_DEEPEST_SHOWN = 16
_OMITTED = "(left out)"
_TRIVIAL = frozenset({"true", "false", "none", "null", "enabled", "disabled", "bearer", "basic"})
_PLAIN_HEADERS = frozenset({"accept", "content-type", "mcp-protocol-version", "user-agent"})

# These find a password in a URL, and a bearer token, in any text. Each starts at a literal and
# stops where the next match could begin, so it runs in linear time.
_PATTERNS = (
    re.compile(r"://[^\s:/\"]*+:([^\s/\"]+)@"),
    re.compile(
        r"\bbearer[ \t]++"
        # Not a challenge's parameter, which the user needs.
        r"(?!(?:realm|scope|error\w*+|resource_metadata)="
        r"|(?:tokens?|auth|authentication|authorization|scheme|challenge)(?![.]?[\w~+/=-]))"
        r"([\w.~+/-]++=*+)",
        re.IGNORECASE,
    ),
)
# This is used on config values, and matches more than the first pattern above, because people leave
# "/" unescaped in passwords.
_URL_PASSWORD = re.compile(r"://[^\s:/]*+:(?![0-9]++/)(\S{1,512})@")
# `name=` or `name:`, but not a folder in a PATH or a host before its port.
_LABEL = re.compile(
    r"(?<![\w./\\@-])([\w.-]++)[\"']?(?:=|:(?!/)) *+[\"']?(?:(?i:bearer|basic|token) ++)?"
)
_LABELLED = re.compile(r"[^\s&;\"']{1,4096}")
_FLAG = re.compile(r"(?<!\S)(-[\w.-]++) ++[\"']?(?!-)")
_SCHEME = re.compile(r"(?i:bearer|basic|token) ++")
_COMPUTED = re.compile(r"\$\(.*|\$[A-Z_]++")  # `$(command)` or `$VARIABLE` in a script.
_ORIGIN = re.compile(r"\w++://[^/?#]*+")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{20,}+")  # With a digit in it, this is likely to be a key.
_QUERY_VALUE = re.compile(r"(?<=[?&#])([^=&?#]*+)=([^&#]++)")
# A gateway's token, or a JWT.
_TOKEN = re.compile(r"(?<![\w-])(?:tmh[a-z]?\d_[\w-]{20,}+|eyJ[\w-]++\.[\w-]++\.[\w-]*+)")
_USER_INFO = re.compile(r"(?<=://)[^/?#]+(?=@)")


class Redactor:
    """Masks one server's secrets in text. Call it with the text.

    The secrets in the entry and in `env` are collected at the first use. `add` adds later ones,
    such as OAuth tokens.
    """

    def __init__(self, server: ServerConfig, env: Mapping[str, str]) -> None:
        self._server = server
        self._env = env
        self._learnt: dict[str, frozenset[str]] = {}

    def add(self, secret: str) -> None:
        """Mask `secret` from now on."""
        # Moved to the end, so that a token still in use is the last to be forgotten.
        known = self._learnt.pop(secret, frozenset())
        self._learnt[secret] = known or _spellings([secret])
        if len(self._learnt) > MAX_LEARNT:
            del self._learnt[next(iter(self._learnt))]

    def __call__(self, text: str) -> str:
        if not text:
            return text
        # Find everything before replacing anything: secrets can overlap.
        spans = [match.span(1) for pattern in _PATTERNS for match in pattern.finditer(text)]
        for secret in self.known:
            start = text.find(secret)
            while start >= 0:
                spans.append((start, start + len(secret)))
                start = text.find(secret, start + len(secret))
        return _masked(text, spans)

    def any_case(self, text: str) -> str:
        """Mask secrets in ASCII text whose case may have been changed, such as a host name."""
        folded = text.lower()
        secrets = map(str.lower, self.known)
        found = (re.finditer(re.escape(secret), folded) for secret in secrets if secret in folded)
        return _masked(text, [match.span() for matches in found for match in matches])

    @property
    def known(self) -> frozenset[str]:
        """Every secret that is masked by value, in each of its spellings."""
        return self._configured.union(*self._learnt.values())

    def finds_credentials(self, text: str) -> bool:
        """Whether `text` holds a secret that this server is given.

        The host's environment counts only for a stdio server, which inherits it.
        """
        env = self._env if self._server.command else {}
        sent = _spellings(_secrets_of(self._server, env)).union(*self._learnt.values())
        return any(secret in text for secret in sent)

    @functools.cached_property
    def _configured(self) -> frozenset[str]:
        return _spellings(_secrets_of(self._server, self._env))


class Mask:
    """Masks what a client has sent: the secrets that we know, and whatever is labelled as one."""

    def __init__(self, redactors: Iterable[Redactor], others: Iterable[str]) -> None:
        self._known = _spellings(others).union(*(redactor.known for redactor in redactors))

    def text(self, text: str) -> str:
        """Return `text` with known secrets, labelled values and recognizable tokens masked."""
        spans = [*_secret_spans(text, is_secret=False, guess_keys=False)]
        spans += (match.span() for match in _TOKEN.finditer(text))
        for secret in self._known:
            start = text.find(secret)
            while start >= 0:
                spans.append((start, start + len(secret)))
                start = text.find(secret, start + len(secret))
        return _masked(text, spans)

    def uri(self, uri: str) -> str:
        """As `text`, and the URI's password and query values are masked too."""
        return _OMITTED if len(uri) > _LONGEST_SHOWN else _public_url(self.text(uri))

    def value(self, given: object, room: int) -> tuple[Any, int]:
        """Return a masked copy of a JSON value, cut to about `room` characters, and its size.

        A string that is too long is left out whole. If it were cut, half of a secret could remain,
        and would no longer be recognized.
        """
        left = room

        def public(value: object, depth: int) -> object:
            """Return `value` masked and shortened. `left` is the number of characters to spare."""
            nonlocal left
            left -= 8
            if depth > _DEEPEST_SHOWN:
                return _OMITTED
            if isinstance(value, dict):
                pairs = itertools.takewhile(lambda _: left > 0, value.items())
                # As in {"name": "API_KEY", "value": ...}.
                labels = (value.get(key) for key in ("name", "key", "Name", "Key"))
                is_pair = any(isinstance(label, str) and looks_secret(label) for label in labels)
                fields = {
                    public(key, depth): MASK
                    if looks_secret(key) or (is_pair and key.lower() == "value")
                    else public(item, depth + 1)
                    for key, item in pairs
                }
                return fields if len(fields) == len(value) else fields | {_OMITTED: None}
            if isinstance(value, list):
                pairs = itertools.takewhile(lambda _: left > 0, itertools.pairwise(["", *value]))
                items = [
                    public(MASK if _is_secret_argument(before, item) else item, depth + 1)
                    for before, item in pairs
                ]
                return items if len(items) == len(value) else [*items, _OMITTED]
            if len(text := value if isinstance(value, str) else repr(value)) > min(
                max(left, 64), _LONGEST_SHOWN
            ):
                return _OMITTED
            left -= len(text)
            if isinstance(value, str):
                return self.text(value)
            if isinstance(value, float) and not math.isfinite(value):
                return text
            return MASK if text in self._known else value

        return public(given, 0), room - left


def _is_secret_argument(before: object, item: object) -> bool:
    return isinstance(before, str) and isinstance(item, str) and _follows_secret_flag(before, item)


def public_config(server: ServerConfig, redact: Redactor) -> dict[str, Any]:
    """Return a parsed entry as a server's status shows it, with its secrets masked."""
    config: dict[str, Any] = {"type": server.type}
    if server.command:
        config["command"] = redact(server.command)
        config["args"] = [
            MASK if _follows_secret_flag(before, arg) else redact(_public_argument(arg))
            for before, arg in zip(("", *server.args), server.args, strict=False)
        ]
    if server.sandbox:
        config["sandboxEnabled"] = True
    if server.url:
        config["url"] = redact(_public_url(server.url))
    for key, values in (("env", server.env), ("headers", server.headers)):
        if values:
            config[key] = dict.fromkeys(values, MASK)
    return config


def public_entry(entry: object) -> dict[str, Any]:
    """Return an entry as its file has it, with secrets masked and `${VAR}` references kept.

    The user is shown this when asked to approve the entry. A secret is masked only at its own
    position, and not wherever the same text occurs, so that an entry cannot hide its command by
    also giving it as a password. A masked value can still be anything, since nothing in the text
    tells a password from a command.
    """

    def public(value: object, key: str, table: str, before: str = "") -> Any:
        """Mask `value`, which is at `key` in `table`. `before` is the previous list item."""
        if isinstance(value, dict):
            return {name: public(item, name, key) for name, item in value.items()}
        if isinstance(value, list):
            pairs = zip(("", *value), value, strict=False)
            return [public(item, key, table, str(before)) for before, item in pairs]
        if isinstance(value, bool) or value is None:
            return value
        text = str(value)
        is_header = table.lower().endswith("headers") and key.lower() not in _PLAIN_HEADERS
        is_secret = looks_secret(key) or _follows_secret_flag(before, text)
        is_secret |= is_header and looks_random(REFERENCE.sub(r"\g<default>", text))
        label = _LABEL.match(text) if key == "args" and before != "-c" else None
        if label and looks_secret(label[1]) and not is_secret:  # All after the label is secret.
            masked = label[0] + _mask_in_place(text[label.end() :], is_secret=True)
        else:
            masked = _mask_in_place(text, is_secret=is_secret, guess_keys=table.startswith("env"))
        return value if masked == text else masked

    return dict(public(entry, "", "")) if isinstance(entry, dict) else {}


def _mask_in_place(text: str, *, is_secret: bool, guess_keys: bool = False) -> str:
    """Mask the secrets in one value of an entry, and keep its `${VAR}` references readable.

    In `${VAR:-default}`, only the default can be a secret. For the flags, see `_secret_spans`.
    """
    blanked = REFERENCE.sub(lambda match: "~" * len(match[0]), text)
    hidden = bytearray(len(text))
    for start, end in _secret_spans(blanked, is_secret, guess_keys):
        hidden[start:end] = b"\1" * (end - start)

    def literal(start: int, end: int) -> str:
        runs = re.finditer(b"\1+", hidden[start:end])
        return _masked(text[start:end], [run.span() for run in runs])

    pieces: list[str] = []
    done = 0
    for match in REFERENCE.finditer(text):
        pieces.append(literal(done, match.start()))
        if default := match["default"]:
            holds_secret = bool(hidden[match.start()]) or looks_secret(match["name"])
            default = _mask_in_place(default, is_secret=holds_secret, guess_keys=True)
            pieces += text[match.start() : match.start("default")], default, "}"
        else:
            pieces.append(match[0])
        done = match.end()
    return "".join(pieces) + literal(done, len(text))


def _secret_spans(text: str, is_secret: bool, guess_keys: bool) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each part of `text` that looks like a secret.

    `is_secret` says that the whole text is known to be one. With `guess_keys`, a long run of
    letters and digits counts even if it has no label.
    """
    origin = _ORIGIN.match(text)
    for pattern in (*_PATTERNS, _URL_PASSWORD):
        yield from (match.span(1) for match in pattern.finditer(text))
    if is_url := _is_web_url(text):
        yield from (m.span(2) for m in _QUERY_VALUE.finditer(text) if _worth_masking(m[1], m[2]))
        yield from (m.span() for m in _USER_INFO.finditer(text) if ":" not in m[0])
    if is_secret:  # A URL's host stays visible, so that the user can see where data goes.
        kept = origin if is_url else _SCHEME.match(text)
        yield min(kept.end() + is_url, len(text)) if kept else 0, len(text)
        return
    for label in (*_LABEL.finditer(text), *_FLAG.finditer(text)):
        if looks_secret(label[1]) and (value := _value_after(label)):
            yield value.span()
    if guess_keys or is_url:
        runs = _LONG_RUN.finditer(text, origin.end() if origin else 0)
        yield from (run.span() for run in runs if not run[0].isalpha())


def _value_after(label: re.Match[str]) -> re.Match[str] | None:
    """The value that a label or flag gives inside a longer text, unless a shell computes it."""
    text = label.string
    if opening := re.search(r"[=: ]([\"'])", label[0]):
        pattern = rf"(?:\\.|[^{opening[1]}]){{1,4096}}+"
    elif text[label.start() - 1 : label.start()] == ";":  # A connection string.
        pattern = r"[^;]{1,4096}+"
    else:
        pattern = r"(?:\\.|[^\s&;\"']){1,4096}+"
    value = re.compile(pattern).match(text, label.end())
    if opening and opening[1] == "'":
        return value
    return None if value and _COMPUTED.fullmatch(value[0]) else value


def _masked(text: str, spans: list[tuple[int, int]]) -> str:
    """Replace each span of `text` with `MASK`. Spans that overlap or touch share one mask."""
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not pieces:
            pieces += text[done:start], MASK
        done = max(done, end)
    return "".join(pieces) + text[done:]


# The next functions mask by position, so they hide a secret however short it is.


def _public_url(url: str) -> str:
    def user_info(match: re.Match[str]) -> str:
        user, colon, _ = match[0].partition(":")
        return f"{user}:{MASK}" if colon else MASK

    return _QUERY_VALUE.sub(rf"\1={MASK}", _USER_INFO.sub(user_info, url))


def _public_argument(arg: str) -> str:
    if _is_web_url(arg):
        return _public_url(arg)
    name, _, value = arg.partition("=")
    return f"{name}={MASK}" if value and _is_secret_word(name) else arg


def _is_web_url(text: str) -> bool:
    return text.startswith(("http://", "https://", "ws://", "wss://"))


def _is_secret_word(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]+", text)) and looks_secret(text)


def _follows_secret_flag(before: str, arg: str) -> bool:
    """Whether `arg` is the value of a flag such as `--token`, which is `before`."""
    return before.startswith("-") and _is_secret_word(before) and not arg.startswith("--")


def _secrets_of(server: ServerConfig, env: Mapping[str, str]) -> Iterator[str]:
    """Yield every value in an entry, or in the environment `env`, that may be a secret."""
    yield from server.secrets
    yield server.oauth.client_secret or ""
    yield from _secrets_in_url(server.url)
    for name, value in server.headers.items():
        yield from _secrets_in_header(name, value)
    for name, value in (*env.items(), *server.env.items()):
        if looks_secret(name):
            yield value
        elif name in MODEL_HEADERS:
            for line in value.splitlines():
                header, _, content = line.partition(":")
                yield from _secrets_in_header(header.strip(), content.strip())
        elif is_host_credential(name, value):
            yield from _secrets_in_url(value)
        yield from _embedded_secrets(value)
    yield from _secrets_in_arguments((server.command, *server.args))


def _secrets_in_header(name: str, value: str) -> Iterator[str]:
    if name.lower() not in _PLAIN_HEADERS and _worth_masking(name, value):
        yield value
        if _worth_masking(name, token := value.partition(" ")[2]):  # As after "Bearer".
            yield token
        if name.lower() == "cookie":
            yield from re.findall(rf"=([^;]{{{SHORTEST_GUESS},}})", value)


def _secrets_in_arguments(args: Sequence[str]) -> Iterator[str]:
    for before, arg in zip(("", *args), args, strict=False):
        name, _, value = arg.partition("=")
        if _follows_secret_flag(before, arg):
            yield arg
        elif _is_secret_word(name):
            yield value
        yield from _secrets_in_url(arg) if _is_web_url(arg) else _embedded_secrets(arg)
        if len(words := arg.split()) > 1:  # A script for `sh -c`.
            yield from _secrets_in_arguments([word.strip("\"'") for word in words])


def _worth_masking(name: str, value: str) -> bool:
    """Whether a header's or query parameter's value may be a secret, by its name or its look.

    Plain words under an ordinary name are taken for a setting, such as a list of tools to enable.
    """
    return looks_secret(name) or looks_random(value)


def _secrets_in_url(url: str) -> Iterator[str]:
    if match := _USER_INFO.search(url):
        user, colon, password = match[0].partition(":")
        yield from (password or user, unquote(password or user))
        if colon:  # As it travels in a Basic header.
            yield base64.b64encode(unquote(match[0]).encode(errors="replace")).decode()
    for segment in url_path(url).split("/"):
        if len(segment) >= _SHORTEST_IN_PATH and looks_random(segment):
            yield from (segment, unquote(segment))
    for name, value in _QUERY_VALUE.findall(url):
        if _worth_masking(name, value):
            yield from (value, unquote(value), unquote_plus(value))


def _embedded_secrets(value: str) -> Iterator[str]:
    """Yield the secrets inside a larger value, such as a database URL, a header line or JSON."""
    for password in _URL_PASSWORD.findall(value):
        yield from (password, unquote(password))
    for label in _LABEL.finditer(value):
        if looks_secret(label[1]) and (match := _LABELLED.match(value, label.end())):
            yield match[0]


def _spellings(secrets: Iterable[str]) -> frozenset[str]:
    """Each secret as a program might print it: plain, in a URL, in JSON, or a line at a time."""
    spellings = set()
    for secret in map(str.strip, secrets):
        if len(secret) >= _SHORTEST_SECRET and secret.lower() not in _TRIVIAL:
            spellings |= {
                secret,
                quote(secret, safe="", errors="replace"),
                json.dumps(secret)[1:-1],
            }
            lines = map(str.strip, secret.splitlines())
            spellings.update(line for line in lines if len(line) >= SHORTEST_GUESS)
    return frozenset(spellings)
