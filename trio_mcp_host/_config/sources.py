"""This module finds all of a host's servers, and decides which source supplies each name.

From highest to lowest, the sources are the option `mcp_servers`, the scopes `local`, `project` and
`user`, and the plugins. The highest source that has a name supplies the whole entry. `load_servers`
reads the entries, applies Claude Code's settings to them, and also finds the folders of skills and
the lock files, since those depend on the same sources.
"""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from .._errors import ConfigError
from .._policy.locked import Pin
from .._values import absolute, env_name, home
from .entries import parse_code_entry, parse_entry
from .locks import Locks, paths_beside, read_locks
from .options import HostOptions
from .read.fields import Fields
from .read.files import FileObject, is_entry, member, parse_document, read_document
from .read.sandbox import with_file_denials, without_approval
from .restrictions import ClaudeSettings, Restrictions
from .servers import Scope, ServerConfig, StdioServer, WrittenEntry
from .settings import Settings
from .wrappers import entries_in

_MANIFEST = Path(".claude-plugin", "plugin.json")
_OPTION = "The option mcp_servers"


@attrs.frozen(eq=False, repr=False)
class _Source:
    """A table of entries from one file, or from JSON text.

    Attributes:
        scope: The scope that its servers report.
        origin: The name of the file or option, for messages.
        entries: The entries as written, by name.
        prefix: What goes before each server's name. Only a plugin has one.
        plugin_root: The plugin's folder, if the source is part of a plugin.
        restrictions: The restricting keys around the entries, in the same file.
        sandbox: The `sandbox` key at the top of the same file.
        file: The file's path, or None for JSON text.
    """

    scope: Scope
    origin: str
    entries: FileObject
    prefix: str = ""
    plugin_root: str | None = None
    restrictions: tuple[Restrictions, ...] = ()
    sandbox: object = None
    file: Path | None = None

    @classmethod
    def of(cls, scope: Scope, file: Path | None, document: FileObject) -> "_Source":
        """Split a whole config file into its entries and the keys around them."""
        origin = str(file or _OPTION)
        entries = entries_in(document, origin)
        # In a file with no wrapper, "tools" or "permissions" may be the name of a server.
        around = FileObject([pair for pair in document.items() if not is_entry(pair[1])])
        around.repeated = document.repeated
        restrictions, sandbox = (Restrictions(origin, around),), around.get("sandbox")
        return cls(scope, origin, entries, restrictions=restrictions, sandbox=sandbox, file=file)

    def lock_paths(self, cwd: Path) -> tuple[Path, ...]:
        """The places where a lock file for this source's servers may be."""
        return paths_beside(self.file, cwd if self.scope == "local" else None) if self.file else ()

    def how_to_lock(self, name: str) -> str:
        """The command or call that accepts this server's tools, for use in a message."""
        if self.scope == "plugin":  # The command line reads no plugins.
            return f"await host.update_lock({name!r})"
        flags = {"dynamic": ["--config", self.origin], "project": []}
        words = flags.get(self.scope, ["--scope", self.scope]) + ["--"] * name.startswith("-")
        return shlex.join(["trio-mcp-host", "lock", *words, name])


class SkillsFolder(NamedTuple):
    """A folder that has skills in it, or that is itself a skill."""

    path: Path
    within: Path | None  # The project's or plugin's folder. A symbolic link may not lead out of it.
    prefix: str = ""  # What goes before each skill's name.
    # If false, the skills are offered only to an agent that sets the option `skills`.
    by_default: bool = True


class Loaded(NamedTuple):
    """Everything that `load_servers` found."""

    servers: list[ServerConfig]  # Highest source first.
    # Kept to restrict servers that are added later, and the servers of child hosts.
    claude_settings: ClaudeSettings
    skills_folders: Sequence[SkillsFolder] = ()  # Highest first.
    locks: Locks = Locks()


def may_read_files(options: HostOptions) -> bool:
    """Whether `load_servers` may use the disk for these options."""
    given, sources = options.mcp_servers, options.setting_sources
    if sources is None or sources or options.plugins or options.lock_file is not None:
        return True
    # A command is looked for on the disk, and its entry may name an `envFile`.
    return not isinstance(given, Mapping) or any(
        "command" in entry if isinstance(entry, Mapping) else isinstance(entry, StdioServer)
        for entry in _code_entries(given).values()
    )


def _code_entries(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The entries in `mcp_servers`, which may be a whole file, as `json.load` gives it."""
    inner = given.get("mcpServers")
    return inner if len(given) == 1 and isinstance(inner, Mapping) else given


def load_servers(options: HostOptions, settings: Settings) -> Loaded:
    """Read every source that `options` asks for. This blocks on the file system.

    Raises:
        ConfigError: A file of servers cannot be used. A bad entry raises nothing, and has its
            `error` set.
    """
    servers: dict[str, ServerConfig] = {}
    if isinstance(options.mcp_servers, Mapping):
        for name, entry in _code_entries(options.mcp_servers).items():
            servers[name] = parse_code_entry(name, entry, settings)

    # The variables that `${...}` can refer to in any file.
    common = {
        "CLAUDE_PROJECT_DIR": str(settings.cwd),
        **settings.env,
        env_name("workspaceFolder"): str(settings.cwd),
        env_name("workspaceFolderBasename"): settings.cwd.name,
        env_name("userHome"): home(settings.env),
        env_name("pathSeparator"): os.sep,
    }
    wanted: set[str] = (
        {"project"} if options.setting_sources is None else set(options.setting_sources)
    )
    if options.strict_mcp_config:
        wanted.clear()
    path = Path(home(settings.env), ".claude.json")
    claude_json = _ClaudeJson(path, read_document(path) if wanted - {"project"} else FileObject([]))

    from_files: dict[str, _Entry] = {}
    mcp_json = os.path.normpath(settings.cwd / ".mcp.json")
    # Each place where a lock file may be, with the names of the entries that it would cover.
    beside: dict[Path, frozenset[str]] = {}
    for source in _sources(options, settings, wanted, claude_json):
        for lock in source.lock_paths(settings.cwd):
            beside[lock] = beside.get(lock, frozenset()).union(source.entries)
        names = [source.prefix + key for key in source.entries]
        own = {"CLAUDE_PLUGIN_ROOT": source.plugin_root} if source.plugin_root else {}
        variables = common | own
        for key in source.entries:
            if (name := source.prefix + key) in servers or name in from_files:
                continue
            in_mcp_json = os.path.normpath(source.origin) == mcp_json
            fields = Fields(f"{source.origin}, server {name!r}", variables)
            from_files[name] = _Entry(source, key, names, in_mcp_json, fields, options, settings)
    servers |= {name: entry.read() for name, entry in from_files.items()}

    claude = ClaudeSettings(variables=common)
    try:
        for origin, document in _settings_files(options, settings, claude_json):
            claude = claude.with_file(origin, document)
    except ConfigError as error:
        claude = attrs.evolve(claude, error=str(error))
    restricted = [
        from_files[name].restricted(server, claude, servers.keys())
        if name in from_files
        else claude.apply(server, servers)
        for name, server in servers.items()
    ]
    folders = [f for f in _skills_folders(options, settings) if os.path.isdir(f.path)]
    return Loaded(restricted, claude, folders, _locks(options, settings, beside))


@attrs.frozen(eq=False, repr=False)
class _Entry:
    """One entry of a file, with everything needed to read it.

    It is kept after the first reading, since a gateway reads the entry again with each user's own
    variables.
    """

    source: _Source
    key: str
    # The names of all the servers in the same source.
    neighbours: Sequence[str]
    # This does not follow from the scope, as `mcp_servers` may give the path of `.mcp.json`.
    in_mcp_json: bool
    fields: Fields
    options: HostOptions
    settings: Settings

    def read(self) -> ServerConfig:
        """Parse the entry, and apply the restrictions of its own file."""
        source, key, fields, settings = self.source, self.key, self.fields, self.settings
        name, entry = source.prefix + key, source.entries[key]
        if key in source.entries.repeated:
            error = f"{fields.where}: the file has this name twice. Rename or remove one."
            server = ServerConfig(name=name, scope=source.scope, error=error)
        else:
            server = parse_entry(name, source.scope, entry, fields, settings)
        server = _adjust_sandbox(server, source, fields, self.options, settings)
        if source.scope == "project":
            # The file's `sandbox` affects this server, so a change to it needs a new approval.
            if server.command and source.sandbox:
                entry = {**entry, "sandbox, at the top of the file": source.sandbox}
            written = WrittenEntry(entry, fields.variables_used, fields.env_file)
            server = attrs.evolve(server, written=written)
        if (root := source.plugin_root) and (server.command or server.headers_helper):
            cwd = root if server.headers_helper else server.cwd
            server = attrs.evolve(server, env={"CLAUDE_PLUGIN_ROOT": root, **server.env}, cwd=cwd)
        for restrictions in source.restrictions:
            server = restrictions.apply(
                server, self.neighbours, fields.variables or {}, in_mcp_json=self.in_mcp_json
            )
        step = source.how_to_lock(name)
        places = tuple(Pin(lock, key, step) for lock in source.lock_paths(settings.cwd))
        return attrs.evolve(server, lock_places=places)

    def restricted(
        self, server: ServerConfig, claude: ClaudeSettings, names: Collection[str]
    ) -> ServerConfig:
        """Apply Claude Code's settings to the result of `read`, and set its `for_user`."""

        def for_user(theirs: frozenset[str], values: Mapping[str, str]) -> ServerConfig:
            def filled(variables: Mapping[str, str]) -> dict[str, str]:
                return {k: v for k, v in variables.items() if k not in theirs} | dict(values)

            fields = Fields(
                self.fields.where,
                filled(self.fields.variables or {}),
                # Reuse the `envFile` that was approved. The file may have changed since.
                env_file=dict(self.fields.env_file),
                user_variables=theirs,
            )
            settings = attrs.evolve(self.settings, env=filled(self.settings.env))
            again = attrs.evolve(self, fields=fields, settings=settings).read()
            return claude.apply(again, names, in_mcp_json=self.in_mcp_json)

        server = claude.apply(server, names, in_mcp_json=self.in_mcp_json)
        return attrs.evolve(server, for_user=for_user)


def _locks(options: HostOptions, settings: Settings, beside: dict[Path, frozenset[str]]) -> Locks:
    """Read the lock files beside the config files, and the one that `lock_file` names."""
    if options.lock_file is None:
        return Locks(read_locks(beside), None, beside)
    given = absolute(options.lock_file, settings.cwd, settings.env)
    named = Path(os.path.realpath(given.parent), given.name)
    return Locks(read_locks([*beside, named]), named, beside)


def _adjust_sandbox(
    server: ServerConfig, source: _Source, fields: Fields, options: HostOptions, settings: Settings
) -> ServerConfig:
    """Adjust a server's sandbox for its source: a plugin, no approval, or the file's denials."""
    plugin = Path(source.plugin_root) if source.plugin_root else None
    if server.sandbox and plugin:
        server = attrs.evolve(server, sandbox=attrs.evolve(server.sandbox, plugin=plugin))
    is_unapproved = plugin or (source.scope == "project" and not options.approve_project)
    if settings.sandbox_servers and is_unapproved:
        server = without_approval(server, fields, plugin or settings.cwd)
    around = Fields(source.origin, fields.variables)
    return with_file_denials(server, source.sandbox, around, settings)


def _skills_folders(options: HostOptions, settings: Settings) -> Iterator[SkillsFolder]:
    """The folders where skills may be, highest first. They need not exist."""
    # These defaults are those of `claude_agent_sdk`.
    default = ("user", "project") if options._asks_for_skills() else ("project",)
    wanted = default if options.setting_sources is None else options.setting_sources
    if "user" in wanted:
        yield SkillsFolder(Path(home(settings.env), ".claude", "skills"), None)
    if "project" in wanted:
        is_trusted = not (options.strict_mcp_config or options.approve_project)
        yield SkillsFolder(settings.cwd / ".claude" / "skills", settings.cwd, "", is_trusted)
    for plugin in options.plugins:
        root = absolute(plugin["path"], settings.cwd, settings.env)
        name, manifest = _manifest(root)
        declared = manifest.get("skills") or []
        paths = ["skills", *(declared if isinstance(declared, list) else [declared])]
        if not os.path.isdir(root / "skills") and os.path.lexists(root / "SKILL.md"):
            paths.append(".")
        for path in paths:
            if isinstance(path, str) and path.isprintable():
                folder = root / path.replace("${CLAUDE_PLUGIN_ROOT}", str(root))
                yield SkillsFolder(Path(os.path.normpath(folder)), root, f"{name}:")


@attrs.frozen(eq=False, repr=False)
class _ClaudeJson:
    """The file `~/.claude.json`. It is read only if the scope `local` or `user` is wanted."""

    path: Path
    document: FileObject

    def projects(self, cwd: Path) -> list[FileObject]:
        """The file's settings for `cwd`, under that path as given or with its links resolved."""
        projects = member(self.document, "projects", str(self.path))
        spellings = {cwd, cwd.resolve()}
        return [member(projects, key, str(self.path)) for key in projects if Path(key) in spellings]


def _settings_files(
    options: HostOptions, settings: Settings, claude_json: _ClaudeJson
) -> Iterator[tuple[str, FileObject]]:
    """The name and contents of each of Claude Code's settings files that applies.

    As in `claude_agent_sdk`, the project's and the user's are read unless `setting_sources` is set.
    """
    wanted = {"user", "project"} if options.setting_sources is None else {*options.setting_sources}
    paths = []
    if wanted & {"project", "local"}:
        paths += [settings.cwd / ".claude" / n for n in ("settings.json", "settings.local.json")]
    # A service often keeps the HOME of the account that started it, and cannot enter that folder.
    # `lexists` is false then, so the service counts as having no user settings.
    if "user" in wanted and os.path.lexists(folder := Path(home(settings.env), ".claude")):
        paths.append(folder / "settings.json")
    for path in dict.fromkeys(paths):  # The project may be the home folder.
        yield str(path), read_document(path)
    for project in claude_json.projects(settings.cwd):
        yield str(claude_json.path), project


def _sources(
    options: HostOptions, settings: Settings, wanted: set[str], claude_json: _ClaudeJson
) -> Iterator[_Source]:
    """The sources that are files or JSON text, highest first."""
    given = options.mcp_servers
    if isinstance(given, str) and given.lstrip().startswith("{"):
        yield _Source.of("dynamic", None, parse_document(given, _OPTION))
    elif not isinstance(given, Mapping):
        yield _file("dynamic", absolute(given, settings.cwd, settings.env), required=True)

    origin = str(claude_json.path)
    if "local" in wanted:
        for project in claude_json.projects(settings.cwd):
            yield _Source(
                "local", origin, member(project, "mcpServers", origin), file=claude_json.path
            )
    if "project" in wanted:
        yield _file("project", settings.cwd / ".mcp.json")
    if "user" in wanted:
        yield _Source(
            "user",
            origin,
            member(claude_json.document, "mcpServers", origin),
            file=claude_json.path,
        )

    roots: dict[str, Path] = {}
    for plugin in options.plugins:
        root = absolute(plugin["path"], settings.cwd, settings.env)
        name, sources = _plugin(root)
        if not roots.setdefault(name, root).samefile(root):
            raise ConfigError(f"The plugins at {roots[name]} and {root} are both named {name!r}.")
        for source in sources:
            yield attrs.evolve(source, prefix=f"plugin:{name}:", plugin_root=str(root))


def _file(scope: Scope, path: Path, *, required: bool = False) -> _Source:
    return _Source.of(scope, path, read_document(path, required=required))


def _manifest(root: Path) -> tuple[str, FileObject]:
    """A plugin's name, and its `plugin.json`."""
    if not os.path.isdir(root):
        raise ConfigError(f"The option plugins names {root}, which is not a folder.")
    manifest = read_document(path := root / _MANIFEST)
    name = manifest.get("name") or root.resolve().name
    if not isinstance(name, str):
        raise ConfigError(f"{path}: 'name' must be a string.")
    return name, manifest


def _plugin(root: Path) -> tuple[str, list[_Source]]:
    """A plugin's name and its sources, highest first."""
    name, manifest = _manifest(root)
    path, sources = root / _MANIFEST, []
    declared = manifest.get("mcpServers") or []
    for item in declared if isinstance(declared, list) else [declared]:
        if isinstance(item, FileObject):
            sources.append(_Source.of("plugin", path, item))
        elif isinstance(item, str) and item.isprintable():
            file = root / item.replace("${CLAUDE_PLUGIN_ROOT}", str(root))
            sources.append(_file("plugin", file, required=True))
        else:
            raise ConfigError(f"{path}: 'mcpServers' must be an object, or the path of a file.")
    return name, [*sources, _file("plugin", root / ".mcp.json")]
