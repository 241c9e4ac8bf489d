"""This module checks a host's options, and works out the value in force for each.

A typed option wins over its environment variable, which wins over the default. Everything is
checked once, before any server starts, so the rest of the package can trust `Settings`.
"""

import math
import os
import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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
    original_environ,
)
from .options import HostOptions
from .servers import ServerConfig

Options = TypeVar("Options", bound=HostOptions)

# The variables that hold the host's own credentials. A server inherits none of them, and gets one
# only if its own entry names it in `env`.
GATEWAY_TOKEN = "TRIO_MCP_HOST_TOKEN"
MODEL_HEADERS = frozenset({"ANTHROPIC_CUSTOM_HEADERS", "OPENAI_CUSTOM_HEADERS"})
MODEL_KEYS = MODEL_HEADERS | frozenset(
    "ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN ANTHROPIC_AWS_API_KEY ANTHROPIC_FOUNDRY_API_KEY "
    "ANTHROPIC_FOUNDRY_AUTH_TOKEN ANTHROPIC_IDENTITY_TOKEN AWS_BEARER_TOKEN_BEDROCK "
    "AZURE_OPENAI_AD_TOKEN AZURE_OPENAI_API_KEY CLAUDE_CODE_OAUTH_TOKEN OPENAI_ADMIN_KEY "
    "OPENAI_API_KEY".split()
)
_MODEL_URL = re.compile(r"(ANTHROPIC|OPENAI|AWS_BEDROCK)_(\w+_)?BASE_URL|AZURE_OPENAI_ENDPOINT")

DEFAULT_TOOL_TIMEOUT = 100_000.0
REMOTE_IDLE_TIMEOUT = 5 * 60.0
STDIO_IDLE_TIMEOUT = 30 * 60.0


def is_host_credential(name: str, value: str) -> bool:
    """Whether a variable gives access to the model or to our gateway.

    A model's base URL counts as a credential if it has a user, a password or a query in it.
    """
    if name in MODEL_KEYS or name == GATEWAY_TOKEN:
        return True
    return ("@" in value or "?" in value) and bool(_MODEL_URL.fullmatch(name))


@attrs.frozen(kw_only=True)
class Settings:
    """The value in force for each option that has a default or an environment variable.

    Times are in seconds. `env` is the process environment with `HostOptions.env` laid over it.
    """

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
    sandbox_servers: bool = False
    lazy: bool = False
    close_grace: float = 2.0
    term_grace: float = 1.0
    max_message_size: int = 16 * 1024 * 1024
    max_connections: int = 128
    log_level: str = "info"
    extensions: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)

    def call_limits(self, server: ServerConfig) -> tuple[float, float]:
        """How long a call to `server` may take, and how long it may stay silent."""
        chosen = self.tool_timeout if server.timeout is None else server.timeout
        if self.tool_idle_timeout is not None:
            idle = self.tool_idle_timeout or math.inf
        elif chosen is not None or server.type == "sdk":
            # The default idle limit must not cut short a timeout that the application chose. An
            # in-process server has no default either.
            idle = math.inf
        else:
            idle = REMOTE_IDLE_TIMEOUT if server.is_remote else STDIO_IDLE_TIMEOUT
        return DEFAULT_TOOL_TIMEOUT if chosen is None else chosen, idle

    def child_env(self, server: ServerConfig) -> dict[str, str]:
        """The environment for the process of a stdio server."""
        inherited = {
            name: value
            for name, value in self.env.items()
            if name not in server.withheld and not is_host_credential(name, value)
        }
        return {"CLAUDE_PROJECT_DIR": str(self.cwd), **inherited, **server.env}


class _OptionRule(NamedTuple):
    """What an option must be: a description for the error message, and a test of the value."""

    expected: str
    accepts: Callable[[Any], bool]


def _list_of(expected: str, accepts: Callable[[Any], bool]) -> _OptionRule:
    return _OptionRule(
        f"a list of {expected}", lambda value: is_list(value) and all(map(accepts, value))
    )


def _is_plugin(value: object) -> bool:
    return (
        isinstance(value, Mapping) and value.get("type") == "local" and is_path(value.get("path"))
    )


LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

_WAIT = _OptionRule("a number of seconds, 0 or more", lambda v: is_number(v) and v >= 0)
_DEADLINE = _OptionRule("a number of seconds above 0", lambda v: is_number(v) and v > 0)
_GRACE = _OptionRule(
    "a finite number of seconds, 0 or more", lambda v: is_number(v) and 0 <= v < math.inf
)
_COUNT = _OptionRule("a whole number above 0", lambda v: type(v) is int and v > 0)
_BOOL = _OptionRule("True or False", lambda v: isinstance(v, bool))
_PATH = _OptionRule("a path", is_path)
_CALLBACK = _OptionRule("a function", callable)

# The rule for each option that has no environment variable.
_OPTIONS = {
    "mcp_servers": _OptionRule(
        "a mapping from names to servers, or the path of a JSON file",
        lambda v: isinstance(v, Mapping) or is_path(v),
    ),
    "setting_sources": _list_of(
        '"local", "project" or "user"', lambda v: v in ("local", "project", "user")
    ),
    "strict_mcp_config": _BOOL,
    "plugins": _list_of('{"type": "local", "path": ...}', _is_plugin),
    "env": _OptionRule("a mapping from names to strings", lambda v: isinstance(v, Mapping)),
    "cwd": _PATH,
    "sandbox_servers": _BOOL,
    "lock_file": _PATH,
    "lazy": _BOOL,
    "idle_stop": _DEADLINE,
    "close_grace": _GRACE,
    "term_grace": _GRACE,
    "max_message_size": _COUNT,
    "max_connections": _COUNT,
    "output_dir": _PATH,
    "cache_dir": _PATH,
    "token_dir": _PATH,
    "ssl_context": _OptionRule("an ssl.SSLContext", lambda v: isinstance(v, ssl.SSLContext)),
    "stderr": _CALLBACK,
    "roots": _list_of("paths", is_path),
    "approve_project": _CALLBACK,
    "on_elicitation": _CALLBACK,
    "on_sampling": _CALLBACK,
    "extensions": _OptionRule(
        'a mapping from identifiers to settings, such as {"com.example/name": {}}',
        lambda v: (
            isinstance(v, Mapping)
            and all("/" in str(name) and isinstance(v[name], Mapping) for name in v)
        ),
    ),
    "on_log": _CALLBACK,
    "log_level": _OptionRule(f"one of {', '.join(LOG_LEVELS)}", lambda v: v in LOG_LEVELS),
}

# The other options, each with its variable and its rule.
VARIABLES = {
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


# These options are not copied to a child host, which gets its parent's servers, hooks and folders
# from the parent itself.
_NOT_INHERITED = {"setting_sources", "hooks", "output_dir", "cache_dir", "token_dir"}
_UNSET_BY_DEFAULT = {field.name for field in attrs.fields(HostOptions) if field.default is None}
_RULES = _OPTIONS | {option: rule for option, (_, rule) in VARIABLES.items()}


def read_settings(options: HostOptions) -> Settings:
    """Check `options` and the environment. Raises `ConfigError` naming what is wrong."""
    _check(options)
    env = _environment(options.env)
    chosen = {
        option: value
        for option in attrs.fields_dict(Settings).keys() - {"env", "cwd"}
        if (value := getattr(options, option)) is not None
    }
    for option, (variable, rule) in VARIABLES.items():
        if option not in chosen and (text := env.get(variable, "").strip()):
            chosen[option] = _read_variable(variable, text, rule)
    if "ToolSearch" in options._denied_tools():
        chosen["tool_search"] = False
    return Settings(env=env, cwd=_folder(options, env), **chosen)


def inherit(options: Options, ancestors: Sequence[HostOptions], parent: Settings) -> Options:
    """The options of a child host or of a query, with the parent's wherever they are unset.

    `ancestors` are the options of the parent, of its parent, and so on.
    """
    _check(options)
    if options.sandbox_servers and not parent.sandbox_servers:
        raise ConfigError(
            "The option sandbox_servers cannot be followed: the host that was given runs its "
            "servers without it. Set it on that host, or set sandboxEnabled on single entries."
        )
    # A variable that the child sets in `env` wins over the parent's typed option.
    by_variable = {
        option
        for option, (variable, _) in VARIABLES.items()
        if options.env.get(variable) not in (None, "", parent.env.get(variable))
    }
    inherited = {
        option: getattr(ancestors[0], option)
        for option in _UNSET_BY_DEFAULT - _NOT_INHERITED - by_variable
        if getattr(options, option) is None
    }
    inherited |= {"env": {**ancestors[0].env, **options.env}, "cwd": options.cwd or parent.cwd}
    if parent.sandbox_servers:  # A child cannot turn the sandbox off.
        inherited["sandbox_servers"] = True
    # A child reads config files only if it asks for them, and not again with an ancestor's value.
    for source in ("setting_sources", "plugins"):
        if getattr(options, source) in (None, *(getattr(other, source) for other in ancestors)):
            inherited[source] = []
    # The parent has read this lock file already, and the child goes by the parent's copy.
    if options.lock_file in (None, ancestors[0].lock_file):
        inherited["lock_file"] = None
    return attrs.evolve(options, **inherited)


def _check(options: HostOptions) -> None:
    """Raise `ConfigError` if any option has a value of the wrong type or range."""
    if not isinstance(options, HostOptions):
        raise ConfigError(f"options must be a HostOptions, not a {type(options).__name__}.")
    for option, rule in _RULES.items():
        value = getattr(options, option)
        if not ((value is None and option in _UNSET_BY_DEFAULT) or rule.accepts(value)):
            # A misplaced list or string of servers may hold a token, so only numbers are shown.
            shown = repr(value) if is_number(value) else f"this {type(value).__name__}"
            raise ConfigError(f"The option {option} must be {rule.expected}, not {shown}.")
    check_hooks(options.hooks)
    if refusal := options._refusal():
        raise ConfigError(refusal)


def _environment(overlay: Mapping[str, str]) -> dict[str, str]:
    """The process environment with `overlay` checked and laid over it."""
    env = original_environ()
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


def _read_variable(variable: str, text: str, rule: _OptionRule) -> float:
    """Parse a variable's text as a switch, a count, or milliseconds that become seconds."""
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
