"""How a server is described: by the application, and once everything is resolved."""

import abc
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias
from urllib.parse import urlsplit

import attrs

from .._marks import Holds
from .._policy.locked import Pin
from .._policy.policy import Policy

if TYPE_CHECKING:
    import httpx2

ServerType: TypeAlias = Literal["stdio", "http", "sse", "ws", "sdk"]
Scope: TypeAlias = Literal["dynamic", "local", "project", "user", "plugin"]


@attrs.frozen(kw_only=True)
class OAuthConfig:
    """An entry's `oauth` object, for authorization servers that need more than discovery."""

    enabled: bool = True
    client_id: str | None = None
    client_secret: str | None = attrs.field(default=None, repr=False)
    client_metadata_url: str | None = None
    issuer: str | None = None
    scopes: tuple[str, ...] | None = None
    redirect_uri: str | None = None
    client_credentials: bool = False
    auth_server_metadata_url: str | None = None
    assume_pkce_support: bool = False
    resource: str | None = None
    send_resource: bool = True
    authorization_params: Mapping[str, str] = attrs.field(factory=dict, repr=False)


@attrs.frozen(kw_only=True)
class SandboxRules:
    """What a sandboxed server is given. Paths are absolute, and their links are not resolved."""

    allow_read: tuple[Path, ...] = ()
    allow_write: tuple[Path, ...] = ()
    deny_read: tuple[Path, ...] = ()
    deny_write: tuple[Path, ...] = ()
    allowed_domains: tuple[str, ...] = ()
    denied_domains: tuple[str, ...] = ()
    plugin: Path | None = None  # The folder of the plugin that it is part of.
    unapproved_in: Path | None = None  # Its project or plugin, if nobody has approved the entry.

    @property
    def grants(self) -> bool:
        return bool(self.allow_read or self.allow_write or self.allowed_domains)


@attrs.frozen(repr=False)
class Written:
    """An entry as its file has it, and what reading it drew on. It may hold secrets."""

    entry: object
    variables: Sequence[str]
    env_file: Mapping[str, str]


@attrs.frozen(kw_only=True)
class ProjectServer:
    """An entry of the project's `.mcp.json`, as `approve_project` is asked about it.

    Its text comes from the project, so escape it before you show it.
    """

    name: str
    entry: Mapping[str, Any]  # As written, with `${VAR}` not expanded and with secrets masked.
    # A mask may cover a command. Show this to the person who approves, and never log it.
    unmasked_entry: Mapping[str, Any] = attrs.field(repr=False)
    variables: tuple[str, ...]  # The host's variables whose values the entry uses.
    env_file_names: tuple[str, ...]  # The variables that its `envFile` sets.
    digest: str  # Changes when the entry or its `envFile` does.
    can_start: bool  # False if the entry is disabled or has a mistake.


@attrs.frozen(kw_only=True, repr=False)
class ServerConfig:
    """One server, checked and expanded. With `error` set, the entry was bad and cannot start."""

    name: str
    scope: Scope = "dynamic"
    type: ServerType = "stdio"
    error: str | None = None

    command: str = ""
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = attrs.field(factory=dict)
    withheld: frozenset[str] = frozenset()  # The host's variables that it must not inherit.
    cwd: str | None = None
    env_file: Path | None = None  # Already read into `env`.
    sandbox: SandboxRules | None = None

    url: str = ""
    headers: Mapping[str, str] = attrs.field(factory=dict)
    headers_helper: str | None = None  # A shell command, which runs with `env` and in `cwd`.
    auth: "httpx2.Auth | None" = None
    oauth: OAuthConfig = OAuthConfig()
    sse_fallback: bool = False  # The entry named no type, so the server may be a legacy one.

    instance: object = None  # Runs in our process, whatever `type` it poses as.

    always_load: bool = False
    prefix: str | None = None  # For its names at a gateway, in place of `name`.
    share: bool | None = None  # Whether a gateway's clients all use one process or session.
    timeout: float | None = None  # For one call, in seconds.
    startup_timeout: float | None = None  # For one attempt to connect, in seconds.
    policy: Policy = attrs.field(factory=Policy)  # What config files say of its tools.
    pins: tuple[Pin, ...] = ()  # What each lock file that it is under has accepted.
    lock_places: tuple[Pin, ...] = attrs.field(default=(), eq=False)  # Beside its config file.
    # The values that differ from one user of the entry to the next, by name.
    personal: Mapping[str, str] = attrs.field(factory=dict, eq=False)
    disabled: bool = False
    secrets: tuple[str, ...] = ()  # What secret-looking variables expanded to.
    written: Written | None = attrs.field(default=None, eq=False)  # Only for a project's entry.
    # A file's entry, read again for one user of a gateway. It takes the names of the variables that
    # users set, and this user's values.
    for_user: "Callable[[frozenset[str], Mapping[str, str]], ServerConfig] | None" = attrs.field(
        default=None, eq=False
    )

    @property
    def is_remote(self) -> bool:
        return self.type in ("http", "sse", "ws")

    @property
    def has_fixed_credentials(self) -> bool:
        """Whether the entry itself fills the `Authorization` header."""
        names = {name.lower() for name in self.headers}
        return "authorization" in names or "@" in urlsplit(self.url).netloc

    @property
    def can_sign_in(self) -> bool:
        """Whether a token that `login` stored would be used."""
        own = self.auth or self.oauth.client_credentials or self.has_fixed_credentials
        return self.is_remote and self.oauth.enabled and not own

    def __repr__(self) -> str:
        return f"<{self.type} server {self.name!r}>"


@attrs.frozen(kw_only=True)
class _TypedServer:
    always_load: bool = False
    prefix: str | None = None
    share: bool | None = None
    timeout: float | None = None  # Milliseconds, as in a file.
    disabled: bool = False


@attrs.frozen
class StdioServer(_TypedServer):
    """A program that speaks MCP on its standard streams.

    `sandbox_enabled` and `sandbox` are a file's `sandboxEnabled` and `sandbox`. Either confines it.
    """

    command: str | os.PathLike[str]
    args: Sequence[str | os.PathLike[str]] = attrs.field(default=(), repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    cwd: str | os.PathLike[str] | None = attrs.field(default=None, kw_only=True)
    sandbox_enabled: bool | None = attrs.field(default=None, kw_only=True)
    sandbox: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class RemoteServer(_TypedServer):
    """A server at a URL. Without `type`, the URL and the server's answers decide it."""

    url: str = attrs.field(repr=False)
    type: Literal["http", "sse", "ws"] | None = attrs.field(default=None, kw_only=True)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    auth: Annotated["httpx2.Auth | None", Holds.AUTH] = attrs.field(
        default=None, kw_only=True, repr=False
    )
    oauth: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, repr=False)


class StandIn(abc.ABC):
    """A test double that says for itself what kind of server it poses as."""

    @abc.abstractmethod
    def _as_config(self, name: str) -> ServerConfig: ...


ServerEntry: TypeAlias = Annotated[
    Mapping[str, Any] | StdioServer | RemoteServer | StandIn, Holds.AUTH
]
