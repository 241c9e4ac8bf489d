"""Applying what config files forbid to what a server lists.

This comes before the catalogue, so that no caller can get round it. What is hidden does not exist
for the host. What must be confirmed gets the mark that a server itself would give it.
"""

from collections.abc import Sequence

import attrs

from .._config.servers import ServerConfig
from .._json import JsonObject
from .._policy.policy import Verdict, whole_server
from .._protocol.session import Listing
from .._tools.info import NEEDS_A_PERSON, ToolInfo
from .._tools.names import joined, legal

_OF_THE_WHOLE_SERVER = ("resources", "prompts", "completions")


def whole(config: ServerConfig) -> ToolInfo | None:
    """What stands for the server's resources and prompts, or `None` if they are hidden."""
    subject = whole_server(config.name)
    verdict = config.policy.judge(subject)
    if verdict is Verdict.CONFIRM:
        return attrs.evolve(subject, meta={NEEDS_A_PERSON: True})
    return None if verdict is Verdict.HIDE else subject


def tools(config: ServerConfig, entries: Sequence[JsonObject]) -> list[JsonObject]:
    kept = []
    for entry in entries:
        name = legal(joined(config.name, entry["name"]))
        verdict = config.policy.judge(ToolInfo(name=name, server=config.name, tool=entry["name"]))
        if verdict is Verdict.CONFIRM:
            kept.append({**entry, "_meta": {**entry.get("_meta", {}), NEEDS_A_PERSON: True}})
        elif verdict is Verdict.ALLOW:
            kept.append(entry)
    return kept


def listing(config: ServerConfig, listed: Listing) -> Listing:
    if not config.policy.clauses:
        return listed
    listed = attrs.evolve(listed, tools=tools(config, listed.tools))
    if whole(config) is None:
        rest = {k: v for k, v in listed.capabilities.items() if k not in _OF_THE_WHOLE_SERVER}
        listed = attrs.evolve(listed, has_resources=False, capabilities=rest)
    if config.policy.hides_all_of(config.name):
        listed = attrs.evolve(listed, instructions=None)
    return listed
