"""This module holds the state that all the servers of one host share.

It also decides what a child host takes from its parent. The guard process is always the parent's,
and the cache and the folder of saved results are unless the child names its own. Hooks, the
catalogue and the watchers are layered over the parent's. Stored tokens are never inherited.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import platformdirs
import trio

from .._auth.credentials import Credentials
from .._config.options import HostOptions, StrPath
from .._config.servers import ServerConfig
from .._config.settings import Options, Settings, inherit, read_settings
from .._hooks import HookTable
from .._jsonrpc.transport import Grace, HostFiles
from .._protocol.origin import SoleClient
from .._tools.catalogue import Catalogue
from .._tools.output_folder import OutputFolder
from .._transports.platform import Guard
from .._values import absolute, home
from .broadcast import Broadcast
from .cache import Cache, CacheFolder
from .status import ServerStatus

_APP = "trio-mcp-host"


class Shared:
    """One host's options, settings, tool catalogue, credentials and folders."""

    def __init__(self, options: HostOptions, settings: Settings, parent: "Shared | None") -> None:
        def folder(given: StrPath) -> Path:
            return settings.cwd / Path(given).expanduser()

        self.options = options
        self.settings = settings
        self.parent = parent
        self.all_options: list[HostOptions] = [options, *(parent.all_options if parent else ())]
        self.grace = Grace(settings.close_grace, settings.term_grace)
        self.hooks: list[HookTable] = layer_hooks(options.hooks, parent.hooks if parent else [])
        self.catalogue: Catalogue = Catalogue(parent.catalogue if parent else None)
        own = self.catalogue.server_names
        self.status_changes: Broadcast[ServerStatus] = Broadcast(
            parent.status_changes if parent else None, own
        )
        self.tool_changes: Broadcast[str] = Broadcast(parent.tool_changes if parent else None, own)
        self.writing_locks: trio.Lock = parent.writing_locks if parent else trio.Lock()
        self.guard: Guard = parent.guard if parent else Guard()
        self.outputs: OutputFolder = (
            parent.outputs
            if parent and options.output_dir in (None, parent.options.output_dir)
            else OutputFolder(
                folder(options.output_dir) if options.output_dir else None, self.guard.watch_folder
            )
        )
        self.cache_folder: CacheFolder = (
            parent.cache_folder
            if parent and options.cache_dir in (None, parent.options.cache_dir)
            else CacheFolder(
                folder(options.cache_dir or platformdirs.user_cache_path(_APP) / "tools")
            )
        )
        # Stored tokens belong to one person, so a child has none unless it names its own folder. A
        # folder that an ancestor uses does not count, since the two hosts may simply have been
        # given the same options.
        self.token_dir: Path | None = folder(options.token_dir) if options.token_dir else None
        if not parent:
            self.token_dir = self.token_dir or default_token_dir()
        elif self.token_dir and parent._uses_token_dir(os.path.realpath(self.token_dir)):
            self.token_dir = None
        self.package_caches = self.package_caches_of(self.token_dir) if self.token_dir else None
        self.credentials = Credentials(self.token_dir, settings, options.ssl_context, self.guard)
        # The advice for `needs-auth`, on the host of a gateway's user.
        self.how_to_sign_in: str | None = None
        self.env_files: set[Path] = set()  # The `envFile` of every entry that it has had.
        self.lock_files: set[Path] = set()  # The lock files of those entries.
        # The one gateway client for which these servers run, if they are instances.
        self.sole_client: SoleClient | None = None
        self.gateway_files: set[Path] = set()  # The users files and logs of its gateways.

    def host_files(self) -> HostFiles:
        """Return the files of this host and its ancestors that a sandbox must protect."""
        options, cwd, env = self.options, self.settings.cwd, self.settings.env
        config = [plugin["path"] for plugin in options.plugins]
        given = options.mcp_servers
        if not isinstance(given, Mapping) and not str(given).lstrip().startswith("{"):
            config.append(given)
        files = [*self.env_files, Path(home(env), ".claude.json")]
        folders = [self.cache_folder.path, platformdirs.user_data_path(_APP)]
        folders += [Path(path) for path in (self.token_dir, options.output_dir) if path]
        above = self.parent.host_files() if self.parent else HostFiles()
        return HostFiles(
            config=(*above.config, *(absolute(path, cwd, env) for path in config)),
            locks=(*above.locks, *self.lock_files),
            secret_files=(*above.secret_files, *files),
            secret_folders=(*above.secret_folders, *(absolute(p, cwd, env) for p in folders)),
            copied_files=(*above.copied_files, *self.gateway_files),
            cache=self.package_caches,
        )

    def package_caches_of(self, token_dir: Path) -> Path:
        """The folder for the sandboxes' package caches of the user whose tokens are in `token_dir`.

        A token folder is the only thing by which a host knows whose servers it runs. A child host
        without one may be anybody's, so its sandboxes keep no packages between starts.
        """
        user = hashlib.sha256(os.fsencode(token_dir)).hexdigest()
        return self.cache_folder.path / "sandboxes" / user

    def _uses_token_dir(self, path: str) -> bool:
        """Whether the tokens at `path` are this host's, an ancestor's or the command line's."""
        if self.token_dir and os.path.realpath(self.token_dir) == path:
            return True
        if self.parent:
            return self.parent._uses_token_dir(path)
        return os.path.realpath(default_token_dir()) == path

    def cache_for(self, config: ServerConfig) -> Cache:
        account = str(self.token_dir) if self.token_dir and self.options.token_dir else ""
        return Cache(self.cache_folder, config, self.settings, account, self.options.env)

    def sign_in_advice(self, config: ServerConfig) -> str:
        """Return what the user should do about a server that is `needs-auth`.

        The `login` command is suggested only if this host uses the same token folder as that
        command.
        """
        if not config.can_sign_in:
            return "check the credentials that it is given"
        if self.how_to_sign_in:
            return self.how_to_sign_in
        if not self.token_dir:
            return "give its entry the user's credentials, or the child host a token_dir of its own"
        if self.token_dir != default_token_dir():
            return f"sign in with `login(host, {config.name!r})`"
        return f"sign in with `trio-mcp-host login {config.name}`"

    def for_child(self, options: Options) -> tuple[Options, Settings]:
        """Return the options and settings of a child host, or of a query on this host."""
        options = inherit(options, self.all_options, self.settings)
        return options, read_settings(options)

    async def aclose(self) -> None:
        """End the watchers' channels, and release whatever is not borrowed from the parent."""
        self.status_changes.close()
        self.tool_changes.close()
        if not (self.parent and self.outputs is self.parent.outputs):
            await self.outputs.aclose()
        if not self.parent:
            await self.guard.aclose()


def default_token_dir() -> Path:
    return platformdirs.user_data_path(_APP) / "tokens"


def layer_hooks(own: HookTable | None, outer: list[HookTable]) -> list[HookTable]:
    """Put `own` hooks in front of the `outer` layers, leaving out those that are there already.

    The same options are often given to a host and to its queries, and a hook must then run only
    once.
    """
    new = {
        event: [m for m in matchers if not any(m in layer.get(event, ()) for layer in outer)]
        for event, matchers in (own or {}).items()
    }
    return [new, *outer] if any(new.values()) else outer
