"""How a server is described: by the application, and once everything is resolved."""

import abc
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs

if TYPE_CHECKING:
    import httpx2

ServerType: TypeAlias = Literal["stdio", "http", "sse", "ws", "sdk"]
Scope: TypeAlias = Literal["dynamic", "local", "project", "user", "plugin"]


@attrs.frozen(kw_only=True)
class OAuthConfig:
    """An entry's `oauth` object, for authorization servers that need more than discovery."""

    client_id: str | None = None
    client_secret: str | None = attrs.field(default=None, repr=False)
    client_metadata_url: str | None = None
    issuer: str | None = None
    scopes: tuple[str, ...] | None = None
    callback_port: int | None = None
    client_credentials: bool = False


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
    cwd: str | None = None

    url: str = ""
    headers: Mapping[str, str] = attrs.field(factory=dict)
    auth: "httpx2.Auth | None" = None
    oauth: OAuthConfig = OAuthConfig()
    sse_fallback: bool = False  # The entry named no type, so the server may be a legacy one.

    instance: object = None  # Runs in our process, whatever `type` it poses as.

    always_load: bool = False
    timeout: float | None = None  # Seconds.
    disabled: bool = False
    secrets: tuple[str, ...] = ()  # What secret-looking variables expanded to.

    @property
    def is_remote(self) -> bool:
        return self.type in ("http", "sse", "ws")

    def __repr__(self) -> str:
        return f"<{self.type} server {self.name!r}>"


@attrs.frozen(kw_only=True)
class _TypedServer:
    always_load: bool = False
    timeout: float | None = None  # Milliseconds, as in a file.
    disabled: bool = False


@attrs.frozen
class StdioServer(_TypedServer):
    """A program that speaks MCP on its standard streams."""

    command: str | os.PathLike[str]
    args: Sequence[str | os.PathLike[str]] = attrs.field(default=(), repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    cwd: str | os.PathLike[str] | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class RemoteServer(_TypedServer):
    """A server at a URL. Without `type`, the URL and the server's answers decide it."""

    url: str = attrs.field(repr=False)
    type: Literal["http", "sse", "ws"] | None = attrs.field(default=None, kw_only=True)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    auth: "httpx2.Auth | None" = attrs.field(default=None, kw_only=True, repr=False)
    oauth: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, repr=False)


class StandIn(abc.ABC):
    """A test double that says for itself what kind of server it poses as."""

    @abc.abstractmethod
    def _as_config(self, name: str) -> ServerConfig: ...


ServerEntry: TypeAlias = Mapping[str, Any] | StdioServer | RemoteServer | StandIn
