"""MCPProxy, whose `mcpServers` is a list of entries that each have a `name`."""

from typing import Any

from ..._errors import ConfigError
from ..read.fields import Fields, put, rename
from ..read.files import FileObject


def named_entries(document: FileObject, key: str, origin: str) -> FileObject:
    """The list under `key`, by name."""
    if key in document.repeated:
        raise ConfigError(f"{origin} has {key!r} twice. Join the two.")
    isolation = document.get("docker_isolation")
    isolation = isolation if isinstance(isolation, dict) else {}
    isolates = isolation.get("enabled") or isolation.get("mode") not in (None, "", "none")
    pairs = []
    for number, entry in enumerate(document[key], 1):
        if not (isinstance(entry, dict) and isinstance(entry.get("name"), str)):
            raise ConfigError(
                f'{origin}: item {number} of {key!r} must be an object with a "name". Add one.'
            )
        if not entry.get("enabled_tools"):  # Here an empty list is the same as no list.
            entry.pop("enabled_tools", None)
        # The file's isolation holds for each program that has none of its own. The entry is then
        # refused, as any is that has a restriction which this host cannot follow.
        if isolates and entry.get("command") and not entry.get("isolation"):
            entry["docker_isolation"] = True
        pairs.append((entry["name"], entry))
    return FileObject(pairs)


def translate(entry: dict[str, Any], fields: Fields) -> None:
    rename(entry, {"working_dir": "cwd"})
    if isinstance(oauth := entry.get("oauth"), dict) and "extra_params" in oauth:
        entry["oauth"] = oauth = fields.table("oauth", oauth)
        params = fields.table("oauth.extra_params", oauth.pop("extra_params", None))
        if "resource" in params:
            put(oauth, "resource", params.pop("resource"), "extra_params.resource")
        put(oauth, "authorizationParams", params, "extra_params")
