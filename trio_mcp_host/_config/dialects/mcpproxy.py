"""This module reads MCPProxy's file, whose `mcpServers` is a list of entries with a `name`.

It translates `working_dir` and `oauth.extra_params`, and fails each program that `isolation` or
`docker_isolation` covers. MCPProxy's `protocol`, `quarantined`, `enabled_tools` and
`disabled_tools` are read with the other hosts' keys of the same meaning.
"""

from typing import Any

from ..._errors import ConfigError
from ..read.fields import Fields, put, rename
from ..read.files import FileObject
from ..read.restrictions import is_off


def named_entries(document: FileObject, key: str, origin: str) -> FileObject:
    """Turn the list of entries under `key` into a table by name."""
    if key in document.repeated:
        raise ConfigError(f"{origin} has {key!r} twice. Join the two.")
    pairs = []
    for number, entry in enumerate(document[key], 1):
        if not (isinstance(entry, dict) and isinstance(entry.get("name"), str)):
            raise ConfigError(
                f'{origin}: item {number} of {key!r} must be an object with a "name". Add one.'
            )
        if not entry.get("enabled_tools"):  # Here an empty list is the same as no list.
            entry.pop("enabled_tools", None)
        _resolve_isolation(entry, document.get("docker_isolation"))
        pairs.append((entry["name"], entry))
    return FileObject(pairs)


def _resolve_isolation(entry: dict[str, Any], of_file: object) -> None:
    """Work out whether MCPProxy would run this entry in Docker, and mark the entry if so.

    We cannot provide that isolation. The mark is an `isolation` or `docker_isolation` key, which
    `refuse_unknown_restrictions` later refuses. If the entry would not be isolated, its `isolation`
    key is removed.

    The entry's own setting wins over `of_file`, the file's. In each, `mode` wins over `enabled`.
    """
    own = entry.get("isolation") or {}
    if not isinstance(own, dict):
        return
    entry.pop("isolation", None)
    if not entry.get("command") or "docker" in str(entry["command"]):
        return  # MCPProxy isolates only a program, and not one that starts a container itself.
    for key, table in (("isolation", own), ("docker_isolation", of_file)):
        if isinstance(table, dict) and (table.get("mode") or table.get("enabled") is not None):
            if not is_off(table.get("mode") or table["enabled"]):
                entry[key] = True
            return


def translate(entry: dict[str, Any], fields: Fields) -> None:
    rename(entry, {"working_dir": "cwd"})
    if isinstance(oauth := entry.get("oauth"), dict) and "extra_params" in oauth:
        entry["oauth"] = oauth = fields.table("oauth", oauth)
        params = fields.table("oauth.extra_params", oauth.pop("extra_params", None))
        if "resource" in params:
            put(oauth, "resource", params.pop("resource"), "extra_params.resource")
        put(oauth, "authorizationParams", params, "extra_params")
