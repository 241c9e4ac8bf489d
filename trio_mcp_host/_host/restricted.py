"""This module applies the restrictions of config files and lock files to a server's tool list.

That happens before the list enters the catalogue, so no caller can get round them: a hidden tool
does not exist for the host. A tool that needs confirmation gets the same `_meta` mark with which a
server itself says that a tool needs a person.
"""

import logging
from collections.abc import Callable, Mapping, Sequence

import attrs

from .._concurrency import map_with_checkpoints, off_loop
from .._config.servers import ServerConfig
from .._json import JsonObject
from .._policy.locked import LockChange, Pin, Placeholders
from .._policy.policy import Policy, Verdict, whole_server
from .._protocol.session import Listing
from .._tools.info import NEEDS_A_PERSON, ToolInfo
from .._tools.names import joined, legal

logger = logging.getLogger("trio_mcp_host")
lock_logger = logger.getChild("lock")

# A model reads this text, so it does not say how to accept the change.
WITHHELD = "It is withheld, as it is new or has changed since its server was locked"

_OF_THE_WHOLE_SERVER = ("resources", "prompts", "completions")


def whole(config: ServerConfig) -> ToolInfo | None:
    """Return the stand-in tool by which rules judge a server's resources and prompts.

    The result is `None` if the server's own policy hides them.
    """
    subject = whole_server(config.name)
    verdict = config.policy.judge(subject)
    if verdict is Verdict.CONFIRM:
        return attrs.evolve(subject, meta={NEEDS_A_PERSON: True})
    return None if verdict is Verdict.HIDE else subject


async def differences(
    server: str, listed: Listing, pin: Pin, own: Placeholders
) -> list[LockChange]:
    """Return how a listing differs from a lock. A long list is slow, so this uses a thread."""
    changes = pin.changes(server, listed.instructions or "", listed.tools, own)
    return await off_loop(lambda: list(changes), abandon_on_cancel=True)


def _label(change: LockChange) -> str:
    return f"{change.kind} {change.part}" + (f" {change.tool[:200]!a}" if change.tool else "")


class Restricted:
    """Applies one entry's restrictions to each listing, and remembers what it last removed."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._warned: set[str] = set()
        self.taken_away = frozenset[str]()  # The removed tools, by the server's names for them.
        # Why each was removed, if known, by `mcp__server__tool`.
        self.reasons: Mapping[str, str] = {}
        self.withheld: tuple[LockChange, ...] = ()  # What rules allow, but a lock file withholds.

    async def listing(self, listed: Listing, own: Callable[[], Placeholders]) -> Listing:
        """Return `listed` without the tools, capabilities and instructions that are forbidden.

        `own` gives the values that are specific to this user or machine, for which a lock file has
        placeholders.
        """
        config = self._config
        if config.pins:
            listed = await self._locked(listed, own())
        elif config.policy.clauses:
            listed = attrs.evolve(listed, tools=self.tools(listed.tools))
        else:
            return listed
        if whole(config) is None:
            rest = {k: v for k, v in listed.capabilities.items() if k not in _OF_THE_WHOLE_SERVER}
            listed = attrs.evolve(listed, has_resources=False, capabilities=rest)
        if config.policy.hides_all_of(config.name):
            listed = attrs.evolve(listed, instructions=None)
        return listed

    async def _locked(self, listed: Listing, own: Placeholders) -> Listing:
        """Return `listed` with both the lock files and the rules applied."""
        config = self._config
        changes = [
            change
            for pin in config.pins
            for change in await differences(config.name, listed, pin, own)
            if change.part != "server" and change.kind != "removed"
        ]
        refused = {change.tool for change in changes}

        def judge(entry: JsonObject) -> tuple[str, str | None]:
            """The tool's name in a lock, and its `mcp__` name if it is withheld."""
            key = own.name(entry["name"])
            return key, legal(joined(config.name, entry["name"])) if key in refused else None

        names = (entry["name"] for entry in listed.tools)
        judged = dict(zip(names, await map_with_checkpoints(judge, listed.tools), strict=True))

        # Rules get the whole list. Otherwise a rule that names a withheld tool would be reported as
        # misspelt.
        self.taken_away, self.reasons = frozenset(), {}
        allowed = self.tools(listed.tools) if config.policy.clauses else listed.tools
        verdicts = {entry["name"]: judged[entry["name"]] for entry in allowed}
        held = {name: issued for name, (_, issued) in verdicts.items() if issued}
        self.taken_away = self.taken_away.union(held)
        self.reasons = {**self.reasons, **dict.fromkeys(held.values(), WITHHELD)}
        keys = {None, *(key for key, _ in verdicts.values())}  # `None` stands for the instructions.
        self._report(tuple(change for change in changes if change.tool in keys))
        return attrs.evolve(
            listed,
            tools=[entry for entry in allowed if entry["name"] not in held],
            instructions=None if None in refused else listed.instructions,
        )

    def _report(self, withheld: tuple[LockChange, ...]) -> None:
        """Log what is newly withheld, in one line for each lock file."""
        before = {(change.file, change.tool) for change in self.withheld}
        self.withheld = withheld
        for pin in self._config.pins:
            if news := [
                c for c in withheld if c.file == pin.file and (c.file, c.tool) not in before
            ]:
                lock_logger.warning(
                    "server %r differs from %r, so this is withheld: %s. To accept it: %s",
                    self._config.name,
                    str(pin.file),
                    ", ".join(map(_label, news)),
                    pin.fix,
                    extra={"withheld": news},
                )

    def tools(self, entries: Sequence[JsonObject]) -> list[JsonObject]:
        """Return the entries that the rules allow, marking those that need confirmation."""
        server, clauses = self._config.name, self._config.policy.clauses
        tools = [
            ToolInfo(name=legal(joined(server, entry["name"])), server=server, tool=entry["name"])
            for entry in entries
        ]
        warnings = {warning for clause in clauses for warning in clause.warnings(tools)}
        for warning in sorted(warnings - self._warned):
            logger.warning("%s", warning)
        self._warned = warnings

        policy = Policy(tuple(clause.for_tools(tools) for clause in clauses))
        kept, hidden = [], []
        for entry, tool in zip(entries, tools, strict=True):
            verdict = policy.judge(tool)
            if verdict is Verdict.CONFIRM:
                kept.append({**entry, "_meta": {**entry.get("_meta", {}), NEEDS_A_PERSON: True}})
            elif verdict is Verdict.ALLOW:
                kept.append(entry)
            else:
                hidden.append(tool)
        self.taken_away = frozenset(tool.tool for tool in hidden)
        self.reasons = {t.name: reason for t in hidden if (reason := policy.reason_to_hide(t))}
        return kept
