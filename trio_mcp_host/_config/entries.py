"""This module turns one server's entry, as people write it, into a `ServerConfig`.

An entry is first rewritten from other hosts' keys to ours (`dialects/`), and then each field is
checked (`read/`). A mistake raises nothing here. It is stored in `ServerConfig.error`, so that only
that server fails.

Some common variations are accepted for any host. `transport` or `transportType` may stand for
`type`, `streamable-http` for `http`, `serverUrl` or `httpUrl` for `url`, and `"enabled": false` for
`disabled`. Numbers and booleans count as text in `args`, `env` and `headers`. A null value counts
as an absent key, except that in `env` it unsets the variable.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import attrs

from .._values import closest, is_number
from .dialects import cline, codex, copilot, mcpproxy, opencode, zed
from .read.fields import BadEntry, Fields, as_number
from .read.files import URL_KEYS, is_entry
from .read.remote import read_remote
from .read.restrictions import RESTRICTING_KEYS, is_disabled
from .read.sandbox import SANDBOX_KEYS, read_sandbox
from .read.stdio import read_stdio
from .restrictions import entry_rules
from .servers import (
    RemoteServer,
    Scope,
    ServerConfig,
    ServerEntry,
    ServerType,
    StandIn,
    StdioServer,
)
from .settings import Settings

# Each accepted spelling of `type`, in lower case and without `-`, `_` or spaces.
_TYPES: dict[str, ServerType] = {
    "stdio": "stdio",
    "local": "stdio",
    "http": "http",
    "streamablehttp": "http",
    "sse": "sse",
    "ws": "ws",
    "websocket": "ws",
    "sdk": "sdk",
}
_TYPE_KEYS = ("type", "transport", "transportType", "protocol")
_COMMON_KEYS = (
    *_TYPE_KEYS,
    "alwaysLoad",
    "share",
    "timeout",
    "startupTimeout",
    "disabled",
    "enabled",
)
_STDIO_KEYS = ("command", "args", "env", "envFile", "env_vars", "cwd")
_REMOTE_KEYS = (*URL_KEYS, "headers", "headersHelper", "oauth")
# These keys hold Python objects, so a file cannot give them.
_CODE_KEYS = ("auth", "instance")
_PREFIX = re.compile(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*")


def parse_code_entry(name: str, entry: ServerEntry, settings: Settings) -> ServerConfig:
    """Parse an entry that the application passed in code. Variables are not expanded."""
    if isinstance(entry, StandIn):
        return entry._as_config(name)
    if isinstance(entry, StdioServer | RemoteServer):
        values = attrs.asdict(entry, recurse=False)
        values["alwaysLoad"] = values.pop("always_load")
        values["sandboxEnabled"] = values.pop("sandbox_enabled", None)
        entry = values
    return parse_entry(name, "dynamic", entry, Fields(f"Server {name!r}", None), settings)


def parse_entry(
    name: str, scope: Scope, written: object, fields: Fields, settings: Settings
) -> ServerConfig:
    """Parse the entry `written`. If it is bad, the result has its `error` set."""
    # `server` is filled in step by step, so that a bad entry still reports its type and whether it
    # is disabled.
    server = ServerConfig(name=str(name), scope=scope)
    try:
        if not isinstance(written, Mapping):
            raise BadEntry(
                "the entry must be an object with a command or a url"
                + (', or {"type": "sdk", "instance": server}.' if fields.from_code else ".")
            )
        server = attrs.evolve(server, type=_implied_type(written))
        # Read `disabled` early: a broken entry that is turned off should not show as failed.
        with contextlib.suppress(BadEntry):
            server = attrs.evolve(server, disabled=is_disabled(written, fields))
        if stated := _stated_type(written):
            server = attrs.evolve(server, type=stated)
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise BadEntry("a server's name must be printable text, and not empty.")

        entry = fields.table("the entry", written)
        cline.translate(entry, fields)
        opencode.translate(entry, fields)
        # This must come before Codex's keys are translated. Their names state the unit, so a small
        # value there is meant as written.
        _read_small_timeouts_as_seconds(entry, fields)
        for dialect in (zed, mcpproxy, codex, copilot):
            dialect.translate(entry, fields)
        server = attrs.evolve(server, policy=entry_rules(name, entry, fields))
        _check_keys(server, entry, fields)
        server = attrs.evolve(
            server,
            disabled=is_disabled(entry, fields),
            always_load=fields.switch("alwaysLoad", entry.get("alwaysLoad", False)),
            prefix=_prefix(entry.get("prefix")),
            share=fields.switch("share", entry["share"]) if "share" in entry else None,
            timeout=_seconds("timeout", entry, fields),
            startup_timeout=_seconds("startupTimeout", entry, fields),
            sandbox=read_sandbox(server, entry, fields, settings),
        )
        if server.type == "sdk":
            server = _read_sdk(server, entry, fields)
        elif server.is_remote:
            server = read_remote(server, entry, fields, typed=stated is not None)
            if server.headers_helper:
                server = attrs.evolve(server, cwd=str(settings.cwd))
        else:
            inherited = codex.inherited_variables(entry, fields)
            server = read_stdio(server, entry, fields, settings, inherited)
    except BadEntry as error:
        server = attrs.evolve(server, error=f"{fields.where}: {error}")
    if fields.variables is None:  # The entry is from code.
        personal = {**server.headers, **server.env}
    else:
        used = {name: fields.variables.get(name, "") for name in fields.variables_used}
        personal = used | fields.env_file
    return attrs.evolve(server, secrets=tuple(dict.fromkeys(fields.secrets)), personal=personal)


def _implied_type(entry: Mapping[str, Any]) -> ServerType:
    """The type that the entry's keys suggest, for when it has no `type`."""
    if entry.get("instance") is not None:
        return "sdk"
    urls = [str(entry[key]) for key in URL_KEYS if entry.get(key) is not None]
    if not urls or entry.get("command"):
        return "stdio"
    return "ws" if urls[0].lower().startswith(("ws:", "wss:")) else "http"


def _stated_type(entry: Mapping[str, Any]) -> ServerType | None:
    """The type that the entry names, or None if it leaves the transport to be detected."""
    for key in _TYPE_KEYS:
        # opencode's "remote" and MCPProxy's "auto" name no particular transport.
        if (value := entry.get(key)) in (None, "remote", "auto"):
            continue
        word = re.sub(r"[-_\s]", "", value.lower()) if isinstance(value, str) else ""
        if word in _TYPES:
            return _TYPES[word]
        meant = closest(word, _TYPES)
        hint = f" Did you mean {_TYPES[meant]!r}?" if meant else ""
        raise BadEntry(f"{key} must be stdio, http, sse or ws.{hint}")
    return None


def _check_keys(server: ServerConfig, entry: Mapping[str, Any], fields: Fields) -> None:
    """Refuse keys that are misspelt or contradict each other, and warn of unused keys."""
    url_key = next((key for key in URL_KEYS if entry.get(key)), None)
    if url_key and entry.get("command"):
        raise BadEntry(f"it has both command and {url_key}. Keep the one that you mean.")
    says_what = any(key in entry for key in ("command", "instance", *URL_KEYS))
    if not says_what and any(is_entry(value) or key == "servers" for key, value in entry.items()):
        advice = "Pass them directly." if fields.from_code else "Did you mean 'mcpServers'?"
        raise BadEntry(f"it is not a server, but holds servers. {advice}")

    code_keys = _CODE_KEYS if fields.from_code else ()
    known = (*_COMMON_KEYS, *RESTRICTING_KEYS, *_STDIO_KEYS, *_REMOTE_KEYS, *code_keys)
    fields.check_keys(entry, (*known, *SANDBOX_KEYS, "prefix"))
    if server.type == "stdio" and "command" not in entry:
        raise BadEntry(
            "a server of type 'stdio' needs a command. With a url, leave the type out."
            if url_key
            else "it needs a command to run or a url to connect to."
        )
    if server.type != "sdk" and (url_key or not server.is_remote):
        for key in _STDIO_KEYS if server.is_remote else (*_REMOTE_KEYS, *code_keys):
            if entry.get(key):
                fields.warn(f"{key} does not apply to a {server.type} server, and is ignored.")


def _read_small_timeouts_as_seconds(entry: dict[str, Any], fields: Fields) -> None:
    """Take a timeout under 1,000 in a file for seconds, and warn about it.

    Our unit is milliseconds, but several other hosts count in seconds. A timeout of less than one
    second is very unlikely to be what the author meant.
    """
    for key in () if fields.from_code else ("timeout", "startupTimeout"):
        value = as_number(entry.get(key))
        if is_number(value) and 0 < value < 1000:
            entry[key] = value * 1000
            fields.warn(
                f"{key} is in milliseconds, but {value:g} is taken for seconds. "
                f"Write {value * 1000:g}."
            )


def _prefix(value: object) -> str | None:
    if value is None or (isinstance(value, str) and len(value) <= 24 and _PREFIX.fullmatch(value)):
        return value
    raise BadEntry('prefix must be at most 24 letters, digits, "-" and single "_", such as "db".')


def _seconds(key: str, entry: Mapping[str, Any], fields: Fields) -> float | None:
    """Read the field `key`, which is in milliseconds, as seconds."""
    if (value := as_number(entry.get(key))) is None:
        return None
    if not is_number(value) or not value > 0:
        raise BadEntry(f"{key} must be a number of milliseconds above 0.")
    return float(value / 1000)


def _read_sdk(server: ServerConfig, entry: Mapping[str, Any], fields: Fields) -> ServerConfig:
    if not fields.from_code:
        raise BadEntry("a server of type 'sdk' cannot come from a file. Pass it in mcp_servers.")
    if "instance" not in entry:
        raise BadEntry("a server of type 'sdk' needs an instance: use create_sdk_mcp_server().")
    return attrs.evolve(server, instance=entry["instance"])
