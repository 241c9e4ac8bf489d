"""This module holds the classes that describe a server.

An application writes a `StdioServer`, a `RemoteServer` or a dict. `entries.py` turns each of those,
and each entry of a file, into a `ServerConfig`, which is what the rest of the package works with.
"""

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
    """The folders and hosts that a sandboxed server may use.

    Paths are absolute, and their symbolic links are not resolved.
    """

    allow_read: tuple[Path, ...] = ()
    allow_write: tuple[Path, ...] = ()
    deny_read: tuple[Path, ...] = ()
    deny_write: tuple[Path, ...] = ()
    allowed_domains: tuple[str, ...] = ()
    denied_domains: tuple[str, ...] = ()
    plugin: Path | None = None  # The folder of the plugin that the server is part of.
    # The folder of the server's project or plugin, if nobody has approved the entry.
    unapproved_in: Path | None = None

    @property
    def grants(self) -> bool:
        """Whether the rules allow any folder or host, and do not only deny."""
        return bool(self.allow_read or self.allow_write or self.allowed_domains)


@attrs.frozen(repr=False)
class WrittenEntry:
    """A project's entry as its file has it, which is what an approval is about.

    It may hold secrets, so its `repr` shows nothing.

    Attributes:
        entry: The entry, with `${VAR}` not expanded.
        variables: The names of the host's variables that the entry uses.
        env_file: The variables that its `envFile` sets.
    """

    entry: object
    variables: Sequence[str]
    env_file: Mapping[str, str]


@attrs.frozen(kw_only=True)
class ProjectServer:
    """An entry of the project's `.mcp.json`, as it is passed to `approve_project`.

    Its text comes from the project, so escape it before you show it.

    Attributes:
        name: The server's name.
        entry: The entry as written, with `${VAR}` not expanded and with secrets masked.
        unmasked_entry: The same with nothing masked. Masked text could be a command, so show this
            to the person who approves. Never log it.
        variables: The names of the host's variables whose values the entry uses.
        env_file_names: The names of the variables that its `envFile` sets.
        digest: A hash that changes when the entry or its `envFile` does. Store it with an approval,
            to know when to ask again.
        can_start: False if the entry is disabled or has a mistake.
    """

    name: str
    entry: Mapping[str, Any]
    unmasked_entry: Mapping[str, Any] = attrs.field(repr=False)
    variables: tuple[str, ...]
    env_file_names: tuple[str, ...]
    digest: str
    can_start: bool


@attrs.frozen(kw_only=True, repr=False)
class ServerConfig:
    """One server's entry, checked and with its variables expanded.

    If `error` is set, the entry was bad and the server cannot start. The fields come in groups: for
    a stdio server, for a remote server, for an in-process server, and for any server. A reload
    leaves a server alone if its new config equals its old one.
    """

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
    # The entry named no type, so the legacy SSE transport is tried if HTTP is refused.
    sse_fallback: bool = False

    # If this is set, the server runs in our process, even if `type` says otherwise, as a test
    # double's may.
    instance: object = None

    always_load: bool = False
    prefix: str | None = None  # What a gateway puts before its tools, in place of `name`.
    share: bool | None = None  # Whether a gateway's clients all use one process or session.
    timeout: float | None = None  # For one call, in seconds.
    startup_timeout: float | None = None  # For one attempt to connect, in seconds.
    policy: Policy = attrs.field(factory=Policy)  # What config files say of its tools.
    pins: tuple[Pin, ...] = ()  # What was accepted in each lock file that covers this server.
    # Where a lock file beside its config file would be, whether or not one exists.
    lock_places: tuple[Pin, ...] = attrs.field(default=(), eq=False)
    # The values that may differ between users of the entry, by name: the variables that a file's
    # entry uses, or the `env` and `headers` of an entry from code.
    personal: Mapping[str, str] = attrs.field(factory=dict, eq=False)
    disabled: bool = False
    secrets: tuple[str, ...] = ()  # The values of secret-looking variables, to be masked.
    written: WrittenEntry | None = attrs.field(
        default=None, eq=False
    )  # Only for a project's entry.
    # Reads a file's entry again for one user of a gateway. Its arguments are the names of the
    # variables that users set, and this user's values.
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


@attrs.frozen(kw_only=True, init=False, eq=False, repr=False)
class _TypedServer:
    """The fields that `StdioServer` and `RemoteServer` share."""

    always_load: bool = False
    prefix: str | None = None
    share: bool | None = None
    timeout: float | None = None  # Milliseconds, as in a file.
    disabled: bool = False


@attrs.frozen
class StdioServer(_TypedServer):
    """A server that the host runs as a program, and talks to on its stdin and stdout.

    Pass it in `HostOptions.mcp_servers`. `${VAR}` is not expanded. A bad value raises nothing: the
    server's status is `failed`. For a key of `.mcp.json` that is not an argument here, such as
    `excludeTools`, write the entry as a dict.

    Args:
        command: The program. No shell is involved.
        args: The program's arguments.
        env: Variables for this server. It also inherits the host's, except for model keys and the
            gateway's token.
        cwd: Where the program runs, relative to the host's `cwd`.
        sandbox_enabled: Whether to run it in a sandbox. By default, true if `sandbox` is given.
        sandbox: The folders and hosts that it may use in the sandbox, as in a file's entry.
        always_load: Have start-up wait for the server, and show the model its tools without a
            search.
        prefix: What a gateway puts before its tools and prompts, in place of its name. At most 24
            letters, digits, `-` and single `_`.
        share: Whether all of a gateway's clients use one process. `None` lets the gateway decide.
        timeout: The limit for one tool call, in milliseconds as in a file.
        disabled: List the server, but do not start it.

    Example:
        options = HostOptions(mcp_servers={"git": StdioServer("uvx", ["mcp-server-git"])})
    """

    command: str | os.PathLike[str]
    args: Sequence[str | os.PathLike[str]] = attrs.field(default=(), repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    cwd: str | os.PathLike[str] | None = attrs.field(default=None, kw_only=True)
    sandbox_enabled: bool | None = attrs.field(default=None, kw_only=True)
    sandbox: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class RemoteServer(_TypedServer):
    """A server that the host reaches at a URL.

    Pass it in `HostOptions.mcp_servers`. `${VAR}` is not expanded. A bad value raises nothing: the
    server's status is `failed`. For a key of `.mcp.json` that is not an argument here, such as
    `excludeTools`, write the entry as a dict.

    Args:
        url: The server's MCP endpoint.
        type: The transport. By default it is detected from the URL and the server's answers.
        headers: Headers for every request. Their values must be printable ASCII.
        auth: An `httpx2.Auth` that authorizes the requests, in place of a stored login.
        oauth: Settings for an authorization server that needs more than discovery, with the keys
            listed below. `{"enabled": False}` turns signing in off.
        always_load: Have start-up wait for the server, and show the model its tools without a
            search.
        prefix: What a gateway puts before its tools and prompts, in place of its name. At most 24
            letters, digits, `-` and single `_`.
        share: Whether all of a gateway's clients use one session. `None` lets the gateway decide.
        timeout: The limit for one tool call, in milliseconds as in a file.
        disabled: List the server, but do not connect to it.

    The keys of `oauth`, here and in a file:

    - `clientId`, `clientSecret`: a client that was registered in advance.
    - `clientMetadataUrl`: the HTTPS URL of a client metadata document.
    - `issuer`: the authorization server that the client belongs to.
    - `scopes`: a list, or one string with spaces between the scopes.
    - `callbackPort`: makes the redirect URI `http://localhost:PORT/callback`.
    - `redirectUri`: the whole redirect URI, with a port, on `localhost`, `127.0.0.1` or `[::1]`.
    - `grantType`: `"client_credentials"` signs in without a user. It needs `clientId`,
      `clientSecret` and `issuer`.
    - `authorizationParams`: parameters to add to the address that the browser visits. An empty
      value leaves a parameter out. Those that secure the flow, such as `state`, cannot be set.
    - `resource`: the resource to ask a token for, in place of the one that the server names.
    - `sendResource`: `False` leaves the `resource` parameter out.
    - `assumePkceSupport`: `True` goes on where the metadata lists no PKCE method. S256 is still
      used.
    - `authServerMetadataUrl`: the authorization server's metadata, in place of discovery. It must
      be HTTPS, or HTTP on loopback. The document is trusted, with the issuer that it names.

    The last three each set aside a check that MCP requires, for this server alone.

    Example:
        docs = RemoteServer("https://example.com/mcp", headers={"Authorization": f"Bearer {token}"})
        options = HostOptions(mcp_servers={"docs": docs})
    """

    url: str = attrs.field(repr=False)
    type: Literal["http", "sse", "ws"] | None = attrs.field(default=None, kw_only=True)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    auth: Annotated["httpx2.Auth | None", Holds.AUTH] = attrs.field(
        default=None, kw_only=True, repr=False
    )
    oauth: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, repr=False)


class StandIn(abc.ABC):
    """The base of test doubles that can be passed as an entry, such as `FakeServer`.

    A double builds its own `ServerConfig`, so it can pose as a server of any type.
    """

    @abc.abstractmethod
    def _as_config(self, name: str) -> ServerConfig: ...


ServerEntry: TypeAlias = Annotated[
    Mapping[str, Any] | StdioServer | RemoteServer | StandIn, Holds.AUTH
]
