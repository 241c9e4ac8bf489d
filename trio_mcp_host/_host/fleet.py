"""A `Fleet` holds the supervisors of all the servers of one host.

It starts and removes them, and keeps them in line with the config files after a reload. The public
`Host` is a thin layer over a fleet. A child host's fleet has a `parent`: it sees the parent's
servers behind its own, and can change only its own.
"""

import collections
import contextlib
import difflib
import functools
import itertools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import trio

from .._concurrency import closing_after_errors, hidden_nursery, off_loop
from .._config.locks import Lock, Locks
from .._config.options import HostOptions
from .._config.restrictions import ClaudeSettings
from .._config.servers import SandboxRules, ServerConfig
from .._config.settings import Settings
from .._config.sources import Loaded, SkillsFolder
from .._errors import ClosedError, HostError, UnknownNameError
from .._policy.locked import Pin
from .._policy.permissions import Denials
from .._policy.policy import Policy
from .._protocol.callbacks import answerers_for
from .._protocol.origin import Answerer
from .._tools.served import Prefixes, usable_prefixes
from . import restricted
from .shared import Shared
from .startup import Startup, start_up
from .supervisor import Supervisor

_MAX_SUGGESTED_FROM = 500
_NO_NAMES = frozenset[str]()


@contextlib.asynccontextmanager
async def open_fleet(
    options: HostOptions,
    settings: Settings,
    loaded: Loaded,
    parent: "Fleet | None",
) -> AsyncIterator["Fleet"]:
    """Start the `loaded` servers, yield after the start-up waits, and stop them all on exit."""
    if parent:
        parent.check_open()
    shared = Shared(options, settings, parent.shared if parent else None)
    try:
        async with hidden_nursery() as nursery:
            fleet = Fleet(shared, nursery, parent)
            fleet.given, fleet.claude_settings = loaded.servers, loaded.claude_settings
            fleet.own_skills_folders, fleet.locks = loaded.skills_folders, loaded.locks
            configs = fleet.under_ancestors(loaded.servers)
            try:
                fleet.loaded = {config.name: config for config in configs}
                servers = [fleet.start(config) for config in configs]
                prompt_tool = options._prompt_tool()
                fleet.startup = await start_up(
                    servers, shared.status_changes, settings, prompt_tool
                )
                async with closing_after_errors(fleet.close):
                    yield fleet
                # A cancellation or Ctrl-C skips this normal close. The nursery then cancels each
                # connection, which stops its server with the short `CANCEL_GRACE`.
                await fleet.close()
            finally:
                fleet.leave()
                shared.credentials.hurry()
    finally:
        await shared.aclose()


class Fleet:
    """The servers of one host, by name.

    `own` has the servers that this host runs, and `servers` has those and its ancestors' servers.
    An own server hides an inherited server of the same name.
    """

    def __init__(self, shared: Shared, nursery: trio.Nursery, parent: "Fleet | None") -> None:
        self.shared = shared
        self.catalogue = shared.catalogue
        self.own: dict[str, Supervisor] = {}
        inherited: Any = parent and parent.servers
        self.servers: Mapping[str, Supervisor] = (
            collections.ChainMap(self.own, inherited) if parent else self.own
        )
        self.given: Sequence[ServerConfig] = ()  # The entries from the options and config files.
        # `given`, with the ancestors' restrictions and the lock files applied.
        self.loaded: dict[str, ServerConfig] = {}
        self.added: dict[str, ServerConfig] = {}  # The entries from `Host.add_server`.
        # Set on the host of a gateway's user. It computes `given` from the parent's entries, and is
        # called again whenever those change.
        self.derive: Callable[[], Sequence[ServerConfig]] | None = None
        # The variables that each user of a gateway sets for themselves. They are withheld from the
        # environment that a server inherits from the host.
        self.user_variables = _NO_NAMES
        self.claude_settings = ClaudeSettings()
        self.own_skills_folders: Sequence[SkillsFolder] = ()
        self.locks = Locks()
        self.reloading = trio.Lock()
        self._stopping: list[Supervisor] = []  # Removed by a reload, and perhaps still running.
        self.startup = Startup(duration=0, waits=())
        self.is_closed = False
        self.now = trio.lowlevel.current_clock().current_time  # Quicker than `trio.current_time`.
        self._nursery = nursery
        self.parent = parent
        self._children: set[Fleet] = set()
        # A child host's own `on_elicitation` and `on_sampling`. They also answer the questions that
        # the parent's servers ask during the child's calls.
        self.answerers: Mapping[str, Answerer] = {}
        self.takes_questions = bool(shared.options.on_elicitation or shared.options.on_sampling)
        # Cached by `names`: the parent's names, and the result that was computed from them.
        self._names: tuple[frozenset[str], frozenset[str]] | None = None
        # Cached by `prefixes`, with the `names` that the result was computed for.
        self._prefixes: tuple[frozenset[str], Prefixes] | None = None
        if parent:
            self.answerers = parent.answerers_with(shared.options)
            parent._children.add(self)

    @property
    def names(self) -> frozenset[str]:
        """The names of `servers`. The same object is returned until they change."""
        inherited = self.parent.names if self.parent else _NO_NAMES
        if not (self._names and self._names[0] is inherited):
            self._names = inherited, inherited.union(self.own)
        return self._names[1]

    @property
    def prefixes(self) -> Prefixes:
        """The tool-name prefixes that entries ask a gateway to use for their servers."""
        if not (self._prefixes and self._prefixes[0] is self.names):
            wanted = {name: server.config.prefix for name, server in self.servers.items()}
            self._prefixes = self.names, usable_prefixes(wanted)
        return self._prefixes[1]

    @property
    def skills_folders(self) -> list[SkillsFolder]:
        """This host's folders of skills, followed by those of its ancestors."""
        if any(each.error for each in self._all_claude_settings()):
            return []  # The unreadable settings file may deny some skills, so offer none.
        return [*self.own_skills_folders, *(self.parent.skills_folders if self.parent else ())]

    def answerers_with(self, options: HostOptions) -> Mapping[str, Answerer]:
        """Return who answers servers' questions for a child host or query with `options`.

        A callback that is the same as this host's is left out, since it is not specific to the
        caller.
        """
        ours = self.shared.options
        elicit = None if options.on_elicitation == ours.on_elicitation else options.on_elicitation
        sample = None if options.on_sampling == ours.on_sampling else options.on_sampling
        return {**self.answerers, **answerers_for(elicit, sample)}

    def denied_tools(self) -> frozenset[str]:
        """Return the deny rules that bind all of this host's agents and gateway clients."""
        every = self.shared.all_options
        denied = frozenset(rule for options in every for rule in options._denied_tools())
        return denied.union(*(each.denied_local_tools for each in self._all_claude_settings()))

    def agent_policy(self, disallowed: Iterable[str]) -> Policy:
        """Return the policy of this host's denials and an agent's own `disallowed` rules."""
        files = (c for s in self._all_claude_settings() for c in (*s.hooks_for_agents, *s.web))
        return Policy((Denials(self.denied_tools().union(disallowed)), *files))

    def under_ancestors(self, configs: Sequence[ServerConfig]) -> list[ServerConfig]:
        """Return `configs` with the ancestors' settings files and the lock files applied.

        A host's settings restrict the servers of every host below it. Entries that are derived from
        the parent's already carry their locks.
        """
        result = list(configs)
        if self.parent:
            names = self.names.union(config.name for config in configs)
            for settings in self.parent._all_claude_settings():
                result = [settings.apply(config, names) for config in result]
        if withheld := self.user_variables.intersection(self.shared.settings.env):
            result = [
                attrs.evolve(c, withheld=c.withheld | withheld)
                if c.command or c.headers_helper
                else c
                for c in result
            ]
        return result if self.derive else [self._under_locks(config) for config in result]

    @property
    def named_lock(self) -> Lock | None:
        """The file of the `lock_file` option, from this host or its nearest ancestor."""
        if self.locks.named:
            return self.locks.files[self.locks.named]
        return self.parent.named_lock if self.parent else None

    def _under_locks(self, config: ServerConfig) -> ServerConfig:
        """Return `config` with a pin for each lock file that applies to it.

        A lock beside a config file applies only if it exists. The file of the `lock_file` option
        applies even if it is absent, and then accepts no tool.
        """
        places = [(pin, self.locks.files[pin.file]) for pin in config.lock_places]
        places = [(pin, lock) for pin, lock in places if lock.exists]
        if (named := self.named_lock) and all(pin.file != named.path for pin, _ in places):
            step = f"await host.update_lock({config.name!r})"
            places.append((Pin(named.path, config.name, step), named))
        pins = tuple(attrs.evolve(pin, accepted=lock.servers.get(pin.key)) for pin, lock in places)
        return attrs.evolve(config, pins=pins) if pins else config

    def follow_locks(self, files: Mapping[Path, Lock]) -> list[Supervisor]:
        """Apply lock files that were just written, in this host and all its relatives.

        Returns the servers whose restrictions have changed.
        """
        now = {path: files.get(path, lock) for path, lock in self.locks.files.items()}
        self.locks = attrs.evolve(self.locks, files=now)
        return self.parent.follow_locks(files) if self.parent else self.follow_config()

    def _all_claude_settings(self) -> list[ClaudeSettings]:
        return [self.claude_settings, *(self.parent._all_claude_settings() if self.parent else ())]

    def start(self, config: ServerConfig) -> Supervisor:
        """Create a supervisor for `config`, and start its task."""
        self.check_open()
        self.catalogue.server_names.add(config.name)
        self.shared.lock_files.update(pin.file for pin in (*config.pins, *config.lock_places))
        if config.env_file:
            self.shared.env_files.add(config.env_file)
        server = self.own[config.name] = Supervisor(config, self.shared)
        self._names = None
        self._nursery.start_soon(
            server.run, tuple(self._stopping), name=f"MCP server {config.name!r}"
        )
        return server

    async def hide_from_sandboxes(self, files: Sequence[str | os.PathLike[str]]) -> None:
        """Keep a gateway's private files from all sandboxed servers from now on.

        A running server whose sandbox can reach one of the files is restarted in a new sandbox.
        """
        if self.parent:
            await self.parent.hide_from_sandboxes(files)
            return
        paths = {Path(file).expanduser().absolute() for file in files} - self.shared.gateway_files  # noqa: ASYNC240
        self.shared.gateway_files |= paths
        given = {s: r for s in self._all_servers() if paths and (r := s.config.sandbox)}

        def can_reach_a_file(rules: SandboxRules) -> bool:
            folders = [os.path.realpath(path) for path in (*rules.allow_read, *rules.allow_write)]
            return any(Path(os.path.realpath(p)).is_relative_to(f) for p in paths for f in folders)

        for server, rules in given.items():
            if await off_loop(functools.partial(can_reach_a_file, rules), abandon_on_cancel=True):
                if server.status.status in ("pending", "connected") and not server.is_resting:
                    server.restart()

    def _all_servers(self) -> list[Supervisor]:
        return [*self.own.values(), *(s for child in self._children for s in child._all_servers())]

    def add(self, config: ServerConfig) -> Supervisor:
        """Start a server on a host that is open, and tell its watchers."""
        hidden = self.servers.get(config.name)
        server = self.start(config)
        self._announce(server, hidden)
        return server

    def add_from_code(self, config: ServerConfig) -> Supervisor:
        """Start a server for `Host.add_server`. A reload of the config files keeps it."""
        server = self.add(self._restricted(config))
        self.added[config.name] = config
        for child in self._children:
            child.follow_config()
        return server

    def _restricted(self, added: ServerConfig) -> ServerConfig:
        names = self.names | {added.name}
        return self.under_ancestors([self.claude_settings.apply(added, names)])[0]

    def follow_config(self) -> list[Supervisor]:
        """Bring each server up to date with its entry and restrictions, in child hosts too.

        A server whose entry has changed is replaced. If only the rules for its tools have changed,
        it keeps running. This method is synchronous, so that a cancellation cannot leave it half
        done and no caller finds a name without its server.

        Returns the servers that were stopped or given new restrictions.
        """
        if self.is_closed:
            return []
        if self.derive:
            self.given, self.loaded = self.derive(), {}
        given = {c.name: c for c in self.under_ancestors(self.given) if c.name not in self.added}
        wanted = given | {name: self._restricted(config) for name, config in self.added.items()}
        for name, old in self.loaded.items():
            if name not in self.own and name in given and _is_same_entry(old, given[name]):
                del wanted[name]  # The application has removed it.
        self.loaded = given
        changed, turned_off = [], set()
        for name, server in list(self.own.items()):
            if (config := wanted.get(name)) == server.config:
                # Equal entries can still differ in how they were written.
                server.config = config or server.config
                continue
            changed.append(server)
            if config and _is_same_entry(config, server.config):
                # If the rules for resources have changed, the server is replaced, since only that
                # ends the subscriptions to resources that are now denied.
                if restricted.whole(config) == server.whole:
                    server.restrict(config)
                    self._nursery.start_soon(server.apply_restrictions)
                    continue
                if server.status.status == "disabled":
                    turned_off.add(name)
            elif config and not config.disabled:
                server.drain()
            self._stopping.append(self.remove(name))
        self._stopping = [server for server in self._stopping if not server.gone.is_set()]
        for name, config in wanted.items():
            if name not in self.own:
                server = self.add(config)
                if name in turned_off:
                    server.disable("it was disabled")
        return changed + [server for child in self._children for server in child.follow_config()]

    def remove(self, name: str) -> Supervisor:
        """Forget a server and begin to stop it. A parent's server of that name shows again."""
        removed = self.own_server(name)
        del self.own[name]
        self._names = None
        removed.disable("it was removed")
        removed.retire("it was removed")
        self.catalogue.forget(name)
        if uncovered := self.servers.get(name):
            self._announce(uncovered, uncovered)
        return removed

    def _announce(self, server: Supervisor, inherited: Supervisor | None) -> None:
        """Tell watchers that `server` now has its name, hiding or uncovering `inherited`."""
        name = server.config.name
        self.shared.status_changes.publish(name, server.status)
        if inherited and inherited.status.tools:
            self.shared.tool_changes.publish(name, name)

    async def close(self) -> None:
        """Stop all servers normally, those of child hosts too, and wait out their grace periods."""
        servers = self._retire_all("the host closed")
        with trio.move_on_after(self.shared.grace.total):
            for server in servers:
                await server.gone.wait()

    def leave(self) -> None:
        """Mark the fleet closed as its block ends, and stop the servers of its child hosts.

        Our own servers end with our nursery, but a child's servers run in the child's nursery.
        """
        self.is_closed = True
        if self.parent:
            self.parent._children.discard(self)
        for child in self._children:
            child._retire_all("its parent host was stopped")

    def _retire_all(self, reason: str) -> list[Supervisor]:
        self.is_closed = True
        for server in self.own.values():
            server.retire(reason)
        for server in self._stopping:
            if server.draining:
                server.draining.cancel()
        theirs = [server for child in self._children for server in child._retire_all(reason)]
        return [*self.own.values(), *theirs]

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the host has closed")

    def server(self, name: str) -> Supervisor:
        """Return an own or inherited server. Raises `UnknownNameError` or `ClosedError`."""
        if (server := self.servers.get(name)) is None:
            raise UnknownNameError(
                f"there is no server named {name!r}{did_you_mean(name, self.servers)}"
            )
        # An own server is retired by now, and reports that itself. An inherited one is not.
        if self.is_closed and name not in self.own:
            self.check_open()
        return server

    def own_server(self, name: str) -> Supervisor:
        """Return a server that this host may control. A child must not stop a shared server."""
        server = self.server(name)
        if name not in self.own:
            raise HostError(f"server {name!r} is the parent host's, so only that can change it")
        return server

    async def wait_settled(self, names: Iterable[str], limit: float) -> None:
        """Connect these servers, and wait until none is `pending`, or for `limit` seconds."""
        servers = [self.server(name) for name in names]
        for server in servers:
            server.want()
        for server in servers:
            await server.load_modules()
        with trio.move_on_after(limit):
            for server in servers:
                await server.wait_settled()

    async def embed_in_background(self, ranker: object) -> None:
        """Run until cancelled, so that an `EmbeddingRanker` has its vectors before a search."""
        # Not `isinstance`, since `aio` and `sync` pass a proxy for the ranker.
        if embed := getattr(ranker, "_embed_in_background", None):
            shared = self.shared
            folder = shared.cache_folder.path if shared.settings.discovery_cache else None
            with shared.tool_changes.watch() as changes:
                await embed(lambda: self.catalogue.tools, changes, folder)


def _is_same_entry(one: ServerConfig, other: ServerConfig) -> bool:
    """Whether two entries differ at most in their policy and locks."""
    return attrs.evolve(one, policy=other.policy, pins=other.pins) == other


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a suggestion to append to an error about `name`, or "" if nothing is close."""
    candidates = list(itertools.islice(known, _MAX_SUGGESTED_FROM))
    close = difflib.get_close_matches(name[:100], candidates, 1)
    return f"; did you mean {close[0]!r}?" if close else ""
