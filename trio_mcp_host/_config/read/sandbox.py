"""This module reads an entry's `sandboxEnabled` and `sandbox`, and a file's top-level `sandbox`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from ..._values import absolute, closest
from ..domains import DomainRule
from ..servers import SandboxRules, ServerConfig
from ..settings import Settings
from .fields import BadEntry, Fields
from .files import COMMENT_MARKS
from .restrictions import is_off

SANDBOX_KEYS = ("sandboxEnabled", "sandbox")
_SECTIONS = {
    "filesystem": ("allowRead", "allowWrite", "denyRead", "denyWrite"),
    "network": ("allowedDomains", "deniedDomains"),
}
# These variables only give locations and hold no secret, so an unapproved entry may use them.
_LOCATION_VARIABLES = frozenset(
    "CLAUDE_PLUGIN_ROOT CLAUDE_PROJECT_DIR HOME PATH pathSeparator userHome workspaceFolder "
    "workspaceFolderBasename".split()
)


def read_sandbox(
    server: ServerConfig, entry: Mapping[str, Any], fields: Fields, settings: Settings
) -> SandboxRules | None:
    """The entry's sandbox rules, or None if the server runs without a sandbox.

    An entry that has rules is sandboxed even if it leaves out `sandboxEnabled`.
    """
    written = entry.get("sandbox")
    has_rules = written is not None and not is_off(written)
    is_asked = fields.switch("sandboxEnabled", entry.get("sandboxEnabled", has_rules))
    if server.type != "stdio":
        if is_asked:
            raise BadEntry(
                f"only a stdio server can have a sandbox, and this one is of type {server.type}. "
                "Remove sandboxEnabled and sandbox."
            )
        return None
    if not (is_asked or settings.sandbox_servers):
        return None
    return _rules(written if has_rules and written is not True else None, fields, settings)


def with_file_denials(
    server: ServerConfig, written: object, fields: Fields, settings: Settings
) -> ServerConfig:
    """Add the denials of the file's top-level `sandbox` to a server that has a sandbox.

    As in VS Code, the top-level rules can only deny. Any that allow get a warning.
    """
    if not (own := server.sandbox) or not isinstance(written, Mapping):
        return server
    try:
        shared = _rules(written, fields, settings)
    except BadEntry as error:
        return attrs.evolve(server, error=server.error or f"{fields.where}: {error}")
    if shared.grants:
        fields.warn("the sandbox at the top of the file only denies. Move allow rules to an entry.")
    rules = attrs.evolve(
        own,
        deny_read=own.deny_read + shared.deny_read,
        deny_write=own.deny_write + shared.deny_write,
        denied_domains=own.denied_domains + shared.denied_domains,
    )
    return attrs.evolve(server, sandbox=rules)


def without_approval(server: ServerConfig, fields: Fields, folder: Path) -> ServerConfig:
    """Restrict an entry that nobody has approved, for a host with `sandbox_servers`.

    The entry comes from the project or plugin in `folder`, which may be hostile. It fails if it
    asks for anything that reaches outside a default sandbox: more folders or hosts, the user's
    variables, an `envFile` or a `headersHelper`.
    """
    variables = fields.variables or {}
    used = [
        name
        for name in fields.variables_used
        if name in variables and name not in _LOCATION_VARIABLES
    ]
    asked = {
        "folders or hosts in its sandbox": server.sandbox and server.sandbox.grants,
        f"your variables ({', '.join(dict.fromkeys(used))})": used,
        "an envFile": server.env_file,
        "a headersHelper, which would run outside the sandbox": server.headers_helper,
    }
    if wants := [what for what, is_asked in asked.items() if is_asked]:
        how = "approve it with approve_project, or " if server.scope == "project" else ""
        error = (
            f"{fields.where}: it asks for {' and '.join(wants)}, which under sandbox_servers only "
            f"an approved entry gets. To give that, {how}put the entry in mcp_servers."
        )
        # Leave out the command and the URL, so that nothing can start or contact the server.
        return ServerConfig(
            name=server.name,
            scope=server.scope,
            type=server.type,
            error=server.error or error,
            disabled=server.disabled,
            secrets=server.secrets,
        )
    rules = server.sandbox and attrs.evolve(server.sandbox, unapproved_in=folder)
    return attrs.evolve(server, sandbox=rules)


def _rules(written: object, fields: Fields, settings: Settings) -> SandboxRules:
    """Check and expand a `sandbox` object."""
    lists: dict[str, list[str]] = {}
    sandbox = _table("sandbox", written, tuple(_SECTIONS), fields)
    for name, keys in _SECTIONS.items():
        section = _table(f"sandbox.{name}", sandbox.get(name), keys, fields)
        for key in keys:
            field = f"sandbox.{name}.{key}"
            items = fields.items(field, section.get(key))
            if not all(isinstance(item, str | Path) for item in items):
                raise BadEntry(f"each item of {field} must be a string.")
            lists[key] = [fields.text(field, item) for item in items]
            if not all(text.strip() for text in lists[key]):
                raise BadEntry(f"{field} has an empty item.")

    def paths(key: str) -> tuple[Path, ...]:
        if any("*" in text for text in lists[key]):
            raise BadEntry(f"sandbox.filesystem.{key} takes no patterns. Name each file or folder.")
        return tuple(absolute(text, settings.cwd, settings.env) for text in lists[key])

    def domains(key: str) -> tuple[str, ...]:
        for number, text in enumerate(lists[key], 1):
            try:
                DomainRule.parse(text)
            except ValueError as error:
                # An item with a slash or an @ may be a URL with a secret in it, so it is not
                # quoted.
                item = f"item {number}" if {*text} & {*"/@"} else repr(text[:200])
                raise BadEntry(f"{item} of sandbox.network.{key} is wrong: {error}.") from None
        return tuple(lists[key])

    return SandboxRules(
        allow_read=paths("allowRead"),
        allow_write=paths("allowWrite"),
        deny_read=paths("denyRead"),
        deny_write=paths("denyWrite"),
        allowed_domains=domains("allowedDomains"),
        denied_domains=domains("deniedDomains"),
    )


def _table(field: str, value: object, known: tuple[str, ...], fields: Fields) -> dict[str, Any]:
    """Read an object and refuse its unknown keys, since any of them may be a restriction."""
    table = fields.table(field, value)
    for key in table:
        if key not in known and not key.startswith(COMMENT_MARKS):
            meant = closest(key, known)
            hint = f"Did you mean {meant!r}?" if meant else f"It takes {', '.join(known)}."
            raise BadEntry(f"{field} has {key[:200]!r}, which this host cannot follow. {hint}")
    return table
