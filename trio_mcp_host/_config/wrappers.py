"""This module finds the servers' entries in a config file.

Hosts put the entries under different keys, such as `mcpServers` or `servers`, and some files have
no such wrapper at all. A file may also hold unrelated settings. Anything that was probably meant as
a server is returned, so that a broken entry is reported and not silently skipped.
"""

import re
from collections.abc import Mapping

from .._errors import ConfigError
from .._values import closest
from .dialects import mcpproxy, opencode, zed
from .read.files import COMMENT_MARKS, URL_KEYS, FileObject, is_entry, member, repeated

_WRAPPERS = ("mcpServers", "servers", "mcp_servers")
_VS_CODE_KEYS = ("inputs", "sandbox")  # Keys that VS Code has beside its servers.
# These keys resemble ours, but are common in other settings, so they are not taken for typos.
_NOT_MISSPELT = ("commands", "urls")


def entries_in(document: FileObject, origin: str) -> FileObject:
    """A file's entries by name. Raises `ConfigError` if the file's structure is unusable."""
    if is_entry(document):
        raise ConfigError(
            f'{origin} has a server with no name. Write {{"mcpServers": {{"name": {{...}}}}}}.'
        )
    wrappers = [key for key in _WRAPPERS if key in document and not is_entry(document[key])]
    tables = [
        (mcpproxy.named_entries if isinstance(document[key], list) else member)(
            document, key, origin
        )
        for key in wrappers
    ]
    tables += opencode.server_tables(document, origin) + zed.server_tables(document, origin)
    # A brace in the wrong place leaves a server beside the wrapper. It is still a server.
    pairs = [pair for pair in document.items() if is_entry(pair[1])]
    if pairs and not tables:  # The file has no wrapper, so any other key is a broken server.
        pairs = [
            pair for pair in document.items() if pair[0] not in _VS_CODE_KEYS or is_entry(pair[1])
        ]
    elif not tables:  # The file holds other settings, or only misspelt servers.
        pairs = [pair for pair in document.items() if _is_meant_as_entry(*pair)]
    pairs = [pair for table in tables for pair in table.items()] + pairs
    entries = FileObject([pair for pair in pairs if not _is_comment(*pair)])
    entries.repeated = entries.repeated.union(document.repeated, *map(repeated, tables))
    return entries


def _is_meant_as_entry(name: str, value: object) -> bool:
    """Whether a top-level key looks like a misspelt wrapper or a misspelt entry."""
    if not isinstance(value, Mapping):
        return bool(closest(name, _WRAPPERS))
    if re.search(r"mcp|server", name, re.IGNORECASE) and any(map(is_entry, value.values())):
        return True
    return value.get("type") != "command" and any(
        closest(key, ("command", "args", *URL_KEYS)) for key in value if key not in _NOT_MISSPELT
    )


def _is_comment(name: str, value: object) -> bool:
    return name.startswith(COMMENT_MARKS) and not isinstance(value, Mapping)
