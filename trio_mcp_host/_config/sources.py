"""Where servers come from, and which source wins a name."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from .._errors import ConfigError
from .entries import parse_code_entry, parse_file_entry
from .files import JsonObject, entries_in, member, parse_document, read_document
from .options import HostOptions
from .servers import Scope, ServerConfig
from .settings import Settings
from .values import absolute, env_name, home


@attrs.frozen
class _Source:
    scope: Scope
    origin: str
    entries: JsonObject = attrs.field(repr=False)
    prefix: str = ""
    variables: Mapping[str, str] = attrs.field(factory=dict)


def load_servers(options: HostOptions, settings: Settings) -> list[ServerConfig]:
    """Every server, highest source first. Raises `ConfigError` if a file cannot be used."""
    servers: dict[str, ServerConfig] = {}
    if isinstance(options.mcp_servers, Mapping):
        entries: Any = options.mcp_servers
        if entries.keys() == {"mcpServers"} and isinstance(entries["mcpServers"], Mapping):
            entries = entries["mcpServers"]  # A whole file, as `json.load` gives it.
        for name, entry in entries.items():
            servers[name] = parse_code_entry(name, entry, settings)

    editor_variables = {
        env_name("workspaceFolder"): str(settings.cwd),
        env_name("workspaceFolderBasename"): settings.cwd.name,
        env_name("userHome"): home(settings.env),
    }
    for source in _sources(options, settings):
        variables = {**settings.env, **editor_variables, **source.variables}
        for key, entry in source.entries.items():
            if (name := source.prefix + key) not in servers:
                servers[name] = parse_file_entry(
                    name,
                    entry,
                    settings,
                    scope=source.scope,
                    origin=source.origin,
                    variables=variables,
                    repeated=key in source.entries.repeated,
                )
    return list(servers.values())


def _sources(options: HostOptions, settings: Settings) -> Iterator[_Source]:
    given = options.mcp_servers
    if isinstance(given, str) and given.lstrip().startswith("{"):
        origin = "The option mcp_servers"
        yield _Source("dynamic", origin, entries_in(parse_document(given, origin), origin))
    elif not isinstance(given, Mapping):
        yield _file("dynamic", absolute(given, settings.cwd, settings.env), required=True)
    if not options.strict_mcp_config:
        yield from _setting_sources(options, settings)

    roots: dict[str, Path] = {}
    for plugin in options.plugins:
        root = absolute(plugin["path"], settings.cwd, settings.env)
        name, sources = _plugin(root)
        if not roots.setdefault(name, root).samefile(root):
            raise ConfigError(f"The plugins at {roots[name]} and {root} are both named {name!r}.")
        variables = {"CLAUDE_PLUGIN_ROOT": str(root)}
        for source in sources:
            yield attrs.evolve(source, prefix=f"plugin:{name}:", variables=variables)


def _file(scope: Scope, path: Path, *, required: bool = False) -> _Source:
    return _Source(scope, str(path), entries_in(read_document(path, required=required), str(path)))


def _setting_sources(options: HostOptions, settings: Settings) -> Iterator[_Source]:
    wanted = {"project"} if options.setting_sources is None else set(options.setting_sources)
    path = Path(home(settings.env), ".claude.json")
    origin = str(path)
    personal = read_document(path) if wanted & {"local", "user"} else JsonObject([])
    if "local" in wanted:
        projects = member(personal, "projects", origin)
        spellings = {settings.cwd, settings.cwd.resolve()}
        for folder in projects:
            if Path(folder) in spellings:
                project = member(projects, folder, origin)
                yield _Source("local", origin, member(project, "mcpServers", origin))
    if "project" in wanted:
        yield _file("project", settings.cwd / ".mcp.json")
    if "user" in wanted:
        yield _Source("user", origin, member(personal, "mcpServers", origin))


def _plugin(root: Path) -> tuple[str, list[_Source]]:
    """A plugin's name and its sources, highest first."""
    if not os.path.isdir(root):
        raise ConfigError(f"The option plugins names {root}, which is not a folder.")
    path = root / ".claude-plugin" / "plugin.json"
    manifest = read_document(path)
    name = manifest.get("name") or root.resolve().name
    if not isinstance(name, str):
        raise ConfigError(f"{path}: 'name' must be a string.")

    sources = []
    declared = manifest.get("mcpServers") or []
    for item in declared if isinstance(declared, list) else [declared]:
        if isinstance(item, JsonObject):
            sources.append(_Source("plugin", str(path), entries_in(item, str(path))))
        elif isinstance(item, str) and item.isprintable():
            file = root / item.replace("${CLAUDE_PLUGIN_ROOT}", str(root))
            sources.append(_file("plugin", file, required=True))
        else:
            raise ConfigError(f"{path}: 'mcpServers' must be an object, or the path of a file.")
    return name, [*sources, _file("plugin", root / ".mcp.json")]
