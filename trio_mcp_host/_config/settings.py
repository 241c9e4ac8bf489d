"""A host's settings: typed options over variables over defaults, checked once."""

import math
import os
import re
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from .._errors import ConfigError
from .._hooks import check_hooks
from .._values import (
    SWITCHES,
    absolute,
    env_name,
    is_env_name,
    is_list,
    is_number,
    is_os_text,
    is_path,
)
from .options import HostOptions
from .servers import ServerConfig

# These pay for the model. No server gets one unless its own entry passes it on.
MODEL_KEYS = frozenset(
    {"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_API_KEY"}
)

DEFAULT_TOOL_TIMEOUT = 100_000.0
REMOTE_IDLE_TIMEOUT = 5 * 60.0
STDIO_IDLE_TIMEOUT = 30 * 60.0


@attrs.frozen(kw_only=True)
class Settings:
    """Times are in seconds. `None` means that the user set nothing."""

    env: Mapping[str, str] = attrs.field(repr=False)
    cwd: Path
    mcp_timeout: float = 30.0
    startup_wait: float | None = None
    nonblocking: bool = True
    connect_timeout: float = 5.0
    tool_timeout: float | None = None
    tool_idle_timeout: float | None = None
    max_output_tokens: int = 25_000
    tool_search: bool = True
    discovery_cache: bool = True

    def call_limits(self, server: ServerConfig) -> tuple[float, float]:
        """How long a call to `server` may take, and how long it may stay silent."""
        chosen = self.tool_timeout if server.timeout is None else server.timeout
        if self.tool_idle_timeout is not None:
            idle = self.tool_idle_timeout or math.inf
        elif chosen is not None or server.type == "sdk":
            idle = math.inf  # Whoever allows a call an hour does not want it cut at five minutes.
        else:
            idle = REMOTE_IDLE_TIMEOUT if server.is_remote else STDIO_IDLE_TIMEOUT
        return DEFAULT_TOOL_TIMEOUT if chosen is None else chosen, idle

    def child_env(self, server: ServerConfig) -> dict[str, str]:
        withheld = MODEL_KEYS | server.withheld
        inherited = {name: value for name, value in self.env.items() if name not in withheld}
        return {"CLAUDE_PROJECT_DIR": str(self.cwd), **inherited, **server.env}


@attrs.frozen
class _Rule:
    expected: str
    accepts: Callable[[Any], bool]


def _optional(rule: _Rule) -> _Rule:
    return _Rule(rule.expected, lambda value: value is None or rule.accepts(value))


def _list_of(expected: str, accepts: Callable[[Any], bool]) -> _Rule:
    return _Rule(f"a list of {expected}", lambda value: is_list(value) and all(map(accepts, value)))


def _is_plugin(value: object) -> bool:
    return (
        isinstance(value, Mapping) and value.get("type") == "local" and is_path(value.get("path"))
    )


_LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

_WAIT = _Rule("a number of seconds, 0 or more", lambda v: is_number(v) and v >= 0)
_DEADLINE = _Rule("a number of seconds above 0", lambda v: is_number(v) and v > 0)
_GRACE = _Rule(
    "a finite number of seconds, 0 or more", lambda v: is_number(v) and 0 <= v < math.inf
)
_COUNT = _Rule("a whole number above 0", lambda v: type(v) is int and v > 0)
_BOOL = _Rule("True or False", lambda v: isinstance(v, bool))
_PATH = _optional(_Rule("a path", is_path))
_CALLBACK = _optional(_Rule("a function", callable))

_OPTIONS = {
    "mcp_servers": _Rule(
        "a mapping from names to servers, or the path of a JSON file",
        lambda v: isinstance(v, Mapping) or is_path(v),
    ),
    "setting_sources": _optional(
        _list_of('"local", "project" or "user"', lambda v: v in ("local", "project", "user"))
    ),
    "strict_mcp_config": _BOOL,
    "plugins": _list_of('{"type": "local", "path": ...}', _is_plugin),
    "env": _Rule("a mapping from names to strings", lambda v: isinstance(v, Mapping)),
    "cwd": _PATH,
    "lazy": _BOOL,
    "idle_stop": _optional(_DEADLINE),
    "close_grace": _GRACE,
    "term_grace": _GRACE,
    "max_message_size": _COUNT,
    "max_connections": _COUNT,
    "output_dir": _PATH,
    "cache_dir": _PATH,
    "token_dir": _PATH,
    "ssl_context": _optional(_Rule("an ssl.SSLContext", lambda v: isinstance(v, ssl.SSLContext))),
    "stderr": _CALLBACK,
    "roots": _optional(_list_of("paths", is_path)),
    "on_elicitation": _CALLBACK,
    "on_sampling": _CALLBACK,
    "extensions": _Rule(
        'a mapping from identifiers to settings, such as {"com.example/name": {}}',
        lambda v: (
            isinstance(v, Mapping)
            and all("/" in str(name) and isinstance(v[name], Mapping) for name in v)
        ),
    ),
    "on_log": _CALLBACK,
    "log_level": _Rule(f"one of {', '.join(_LOG_LEVELS)}", lambda v: v in _LOG_LEVELS),
}

_VARIABLES = {
    "mcp_timeout": ("MCP_TIMEOUT", _DEADLINE),
    "startup_wait": ("CLAUDE_CODE_MCP_STARTUP_WAIT_MS", _WAIT),
    "nonblocking": ("MCP_CONNECTION_NONBLOCKING", _BOOL),
    "connect_timeout": ("MCP_CONNECT_TIMEOUT_MS", _WAIT),
    "tool_timeout": ("MCP_TOOL_TIMEOUT", _DEADLINE),
    "tool_idle_timeout": ("CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT", _WAIT),
    "max_output_tokens": ("MAX_MCP_OUTPUT_TOKENS", _COUNT),
    "tool_search": ("ENABLE_TOOL_SEARCH", _BOOL),
    "discovery_cache": ("MCP_DISCOVERY_CACHE", _BOOL),
}


def read_settings(options: HostOptions) -> Settings:
    """Check `options` and the environment. Raises `ConfigError` naming what is wrong."""
    if not isinstance(options, HostOptions):
        raise ConfigError(f"options must be a HostOptions, not a {type(options).__name__}.")
    for option, rule in _OPTIONS.items():
        _check(option, getattr(options, option), rule)
    check_hooks(options.hooks)
    env = _environment(options.env)

    chosen: dict[str, Any] = {}
    for option, (variable, rule) in _VARIABLES.items():
        if (value := getattr(options, option)) is not None:
            _check(option, value, rule)
            chosen[option] = value
        elif text := env.get(variable, "").strip():
            chosen[option] = _read_variable(variable, text, rule)
    if not options._search_allowed():
        chosen["tool_search"] = False
    return Settings(env=env, cwd=_folder(options, env), **chosen)


def _check(option: str, value: object, rule: _Rule) -> None:
    if not rule.accepts(value):
        # A misplaced list or string of servers may hold a token, so only numbers are shown.
        shown = repr(value) if is_number(value) else f"this {type(value).__name__}"
        raise ConfigError(f"The option {option} must be {rule.expected}, not {shown}.")


def _environment(overlay: Mapping[str, str]) -> dict[str, str]:
    env = dict(os.environ)
    for name, value in overlay.items():
        if not is_env_name(name):
            shown = str(name).partition("=")[0]
            raise ConfigError(
                f"The option env has a bad name, {shown!r}: "
                "a name is a string that is not empty and has no '=' or NUL."
            )
        if not is_os_text(value):
            raise ConfigError(f"The option env[{name!r}] must be a string with no NUL in it.")
        env[env_name(name)] = value
    return env


def _read_variable(variable: str, text: str, rule: _Rule) -> float:
    if rule is _BOOL:
        if variable == "ENABLE_TOOL_SEARCH" and re.fullmatch(r"auto(:[0-9]+)?", text.lower()):
            return True
        if text.lower() in SWITCHES:
            return SWITCHES[text.lower()]
        expected = "1 or 0, true or false, yes or no, on or off"
    else:
        if re.fullmatch(r"[0-9]{1,30}", text) and rule.accepts(int(text)):
            return int(text) if rule is _COUNT else int(text) / 1000
        unit = "tokens" if rule is _COUNT else "milliseconds"
        expected = f"a whole number of {unit}, {0 if rule is _WAIT else 1} or more"
    raise ConfigError(f"{variable} is {text[:40]!r}, but must be {expected}.")


def _folder(options: HostOptions, env: Mapping[str, str]) -> Path:
    try:
        cwd = absolute(options.cwd or "", "", env)
    except FileNotFoundError:
        raise ConfigError("The current folder no longer exists: set the option cwd.") from None
    if not os.path.isdir(cwd):
        raise ConfigError(f"The option cwd must be a folder, and {str(cwd)!r} is not one.")
    return cwd
