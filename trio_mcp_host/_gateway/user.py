"""This module defines a gateway's user, as the application names them and as the gateway does."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, NamedTuple, TypeAlias

import attrs

from .._config.read.stdio import ALWAYS_INHERITED
from .._errors import ConfigError
from .._marks import Holds
from .._values import env_name, is_env_name, is_list, is_os_text

OPERATOR = "operator"
MAX_NAME = 300


def _rules(rules: Sequence[str]) -> tuple[str, ...]:
    if not (is_list(rules) and all(isinstance(rule, str) and rule.strip() for rule in rules)):
        raise ConfigError('the rules for a user must be a list of names, such as ["db__*"]')
    return tuple(rule.strip() for rule in rules)


def variable_name(name: str) -> str:
    """Check and normalise the name of a variable that users may set."""
    if not is_env_name(name):
        raise ConfigError("a variable's name is text that is not empty and has no '=' or NUL")
    if env_name(name) in ALWAYS_INHERITED:
        raise ConfigError(f"every program needs the gateway's {name}; choose another name")
    return env_name(name)


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    if not (isinstance(env, Mapping) and all(map(is_os_text, env.values()))):
        raise ConfigError("a user's env must map names to strings that have no NUL")
    return {variable_name(name): value for name, value in env.items()}


@attrs.frozen
class GatewayUser:
    """A user of the gateway, as the `users` function of `open_gateway` returns them.

    If the function returns a known name with other rules or variables, the user has changed. Their
    calls are then cut off, and their servers are started again.

    Attributes:
        name: Printable text of 1 to 300 characters, other than "operator". It appears in the call
            log, and the user's sign-ins are stored under it.
        allowed_tools: Rules such as "db__*" for the tools that this user gets, or None for all.
            They can only narrow what the gateway serves.
        disallowed_tools: Rules for the tools that this user never gets. A denial wins.
        env: The user's values for `${VAR}` in the entries of config files. Each name must be in the
            gateway's `user_variables`, and a server that uses one runs apart for each user. A value
            may stand in an entry's `env`, `headers`, `args` and `cwd`, in `oauth.clientId` and
            `oauth.clientSecret`, and percent-encoded in a URL's path, query or password. Anywhere
            else it fails the entry, as it does in a script such as that of `sh -c`, `node -e` or
            `ssh`. For a script, put the value in `env` and write `$${VAR}`.

    Raises:
        ConfigError: The name, a rule or a variable is not valid.
    """

    name: str = attrs.field()
    allowed_tools: Sequence[str] | None = attrs.field(
        default=None, kw_only=True, converter=attrs.converters.optional(_rules)
    )
    disallowed_tools: Sequence[str] = attrs.field(default=(), kw_only=True, converter=_rules)
    env: Mapping[str, str] = attrs.field(
        factory=dict, kw_only=True, converter=_variables, repr=False
    )

    @name.validator
    def _check_name(self, _: object, name: str) -> None:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME):
            raise ConfigError(f"a user's name is printable text of 1 to {MAX_NAME} characters")
        if name == OPERATOR:
            raise ConfigError(f"{OPERATOR!r} is the name of whoever has the gateway's own token")


Identify: TypeAlias = Annotated[
    Callable[[Mapping[str, str]], Awaitable[GatewayUser | None] | GatewayUser | None],
    Holds.CALLBACK,
]


class Identity(NamedTuple):
    """A user whose credential has been checked."""

    user: GatewayUser
    # What the user's sign-ins and sessions are stored under. For a user from a file it covers their
    # token and subject, so a later user of the same name inherits nothing.
    key: str
    subject: str | None = None  # Who they are at the identity provider.
    expires: float = math.inf  # When the credential expires, in seconds since the epoch.
