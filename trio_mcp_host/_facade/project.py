"""This module implements the `approve_project` option, which decides which project servers may run.

The entries of `.mcp.json` are parsed once, shown to the callback, and started from those same
values. So a file that changes during the question cannot swap in another command.
"""

import copy
import hashlib
import json
from collections.abc import Sequence

from .._config.options import ApproveProject
from .._config.servers import ProjectServer, ServerConfig
from .._errors import ConfigError
from .._secrets import public_entry


async def keep_approved(configs: list[ServerConfig], approve: ApproveProject) -> list[ServerConfig]:
    """Ask `approve` about the project's entries, and make the others impossible to start."""
    offered = [_describe(config) for config in configs if config.scope == "project"]
    if not offered:
        return configs
    names = await approve(offered)
    if not isinstance(names, Sequence | set | frozenset) or isinstance(names, str):
        raise ConfigError("approve_project must return a list of the names that it approves.")
    return [
        config if config.scope != "project" or config.name in names else _emptied(config)
        for config in configs
    ]


def _describe(config: ServerConfig) -> ProjectServer:
    """Return an entry as the callback sees it, with a digest by which to remember an approval."""
    written = config.written
    assert written, "Every entry of a project has it."
    # The digest leaves out the values of the host's variables, so that a new API key needs no new
    # approval.
    text = json.dumps([_numbers_as_written(written.entry), written.env_file], sort_keys=True)
    return ProjectServer(
        name=config.name,
        entry=public_entry(written.entry),
        unmasked_entry=copy.deepcopy(written.entry) if isinstance(written.entry, dict) else {},
        variables=tuple(dict.fromkeys(written.variables)),
        env_file_names=tuple(written.env_file),
        digest=hashlib.sha256(text.encode()).hexdigest(),
        can_start=not (config.error or config.disabled),
    )


def _numbers_as_written(value: object) -> object:
    """Replace floats with their text, since the arguments 1.1 and 1.10 differ for a server."""
    if isinstance(value, dict):
        return {key: _numbers_as_written(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_numbers_as_written, value))
    return str(value) if isinstance(value, float) else value


def _emptied(config: ServerConfig) -> ServerConfig:
    """Return an unapproved entry without its command or URL, so that nothing can start it."""
    return ServerConfig(
        name=config.name,
        scope=config.scope,
        type=config.type,
        error=config.error or "its entry in .mcp.json is not approved.",
        disabled=config.disabled or not config.error,
        secrets=config.secrets,
    )
