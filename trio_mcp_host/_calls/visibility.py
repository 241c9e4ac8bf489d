"""Works out which of a host's servers and tools one caller may see, and searches those tools."""

import functools
import logging
from typing import NamedTuple

import trio

from .._concurrency import hidden_nursery
from .._host.fleet import Fleet
from .._host.supervisor import Supervisor
from .._policy.permissions import KnownTools, has_denials, interpreted, rule_warnings
from .._policy.policy import Policy, Verdict
from .._policy.served import has_served_rules, respelt, unmatched_allowances
from .._tools.info import ToolInfo
from .._tools.search import Ranker, selected_names
from .._tools.view import ToolView
from .caller import Caller

logger = logging.getLogger("trio_mcp_host")

MAX_SEARCH_RESULTS = 50
FURTHER_MATCHES = 10  # How many matches after a search's hits are named but not loaded.


class Matches(NamedTuple):
    """What a search has found, best first."""

    hits: list[ToolInfo]
    further: list[ToolInfo]  # The next best matches, which the model is only told of briefly.


class Visibility:
    """The part of `Toolset` that applies a caller's rules to the host's servers and tools."""

    fleet: Fleet
    caller: Caller
    # The cache of `visible`: all the tools, the rules that hide some, and the result.
    _visible: tuple[ToolView, Policy, ToolView] | None = None
    # The cache of `policy`: the caller's policy, the tools (if its rules depend on them), the
    # servers' names, and the result.
    _interpreted: tuple[Policy, ToolView | None, frozenset[str], Policy] | None = None

    @functools.cached_property
    def warned(self) -> set[str]:
        """The warnings about rules that have been logged already."""
        return set()

    @property
    def policy(self) -> Policy:
        """The caller's policy, with its rules resolved against the current servers and tools.

        The result is cached until the policy, the servers or the tools that it depends on change.
        """
        policy = self.caller.policy
        if not policy.has_names:
            return policy
        names, last = self.fleet.names, self._interpreted
        if last and last[0] is policy and last[2] is names:
            if last[1] is None or last[1] is self.fleet.catalogue.view:
                return last[3]
        now, tools = policy, None
        if has_served_rules(policy):
            now, tools = self._with_issued_names(), self.fleet.catalogue.view
        now = _resolved_among(now, names)
        if has_denials(policy):
            now, tools = interpreted(now, self._known_tools()), self.fleet.catalogue.view
        self._interpreted = policy, tools, names, now
        return now

    def reuse_policy_of(self, other: "Visibility") -> None:
        """Take over the cached policy of `other`.

        Resolving the rules takes a pass over all tools, which is too slow to repeat for each
        request.
        """
        if other.fleet is self.fleet and other.policy.has_names:
            self._interpreted = other._interpreted

    def _with_issued_names(self) -> Policy:
        """Return the policy with the gateway's tool names in its rules translated to the host's."""
        return respelt(self.caller.policy, self.fleet.catalogue.view, self.fleet.prefixes)

    def _known_tools(self) -> KnownTools:
        fleet = self.fleet
        taken_away = {name: s.restricted.taken_away for name, s in fleet.servers.items()}
        return KnownTools(fleet.catalogue.view, fleet.names, taken_away)

    def servers(self) -> dict[str, Supervisor]:
        """Return the servers that the rules do not hide entirely from the caller.

        No other server is started on the caller's behalf.
        """
        policy = self.policy
        return {
            name: server
            for name, server in self.fleet.servers.items()
            if not (policy.hides_all_of(name) or server.config.policy.hides_all_of(name))
        }

    def sees_whole(self, name: str) -> bool:
        """Return whether the server exists, and the caller may see its resources and prompts."""
        server = self.fleet.servers.get(name)
        return bool(server and server.whole and not self.policy.hides(server.whole))

    def could_run(self, tool: ToolInfo) -> bool:
        """Return whether a call of `tool` is allowed, or a hook or a person could approve it."""
        verdict, caller = self.policy.judge(tool), self.caller
        if verdict in (Verdict.ASK, Verdict.CONFIRM):
            return caller.has_someone_to_ask or bool(caller.hooks.matching("PreToolUse"))
        return verdict is Verdict.ALLOW

    async def visible(self) -> ToolView:
        """Return the servers' tools that the caller may see.

        The same object is returned until the tools or the rules change.
        """
        tools, policy = self.fleet.catalogue.view, self.policy.hiding()
        if not (self._visible and self._visible[0] is tools and self._visible[1] == policy):
            self._visible = tools, policy, await tools.without(policy.hides, key=policy)
        return self._visible[2]

    def warn_of_doubtful_rules(self) -> None:
        """Log a warning, once, for each rule that is probably misspelt or matches no tool."""
        policy, listed = self._with_issued_names(), self._known_tools()
        idle = unmatched_allowances(policy, listed, self.fleet.prefixes)
        for doubt in (*rule_warnings(policy, listed), *idle):
            if doubt not in self.warned:
                self.warned.add(doubt)
                logger.warning("%s", doubt)

    async def search(self, query: str, limit: int, ranker: Ranker | None) -> Matches:
        """Return the visible tools that best match `query`.

        If nothing matches, remote servers whose lists came from the cache are asked for their
        current tools, and the search is repeated.
        """
        before, limit = self.fleet.catalogue.view, min(limit, MAX_SEARCH_RESULTS)
        if not (found := await self._search_listed(query, limit + FURTHER_MATCHES, ranker)):
            async with hidden_nursery() as nursery:
                for server in self.servers_to_recheck():
                    nursery.start_soon(server.recheck_tools)
            if self.fleet.catalogue.view is not before:
                found = await self._search_listed(query, limit + FURTHER_MATCHES, ranker)
        if selected_names(query) is not None:  # The query names each tool, so no limit applies.
            return Matches(found, [])
        return Matches(found[:limit], found[limit:])

    def servers_to_recheck(self) -> list[Supervisor]:
        """Return the servers whose tools are listed again after a search that finds nothing."""
        return [server for server in self.servers().values() if server.may_have_unlisted_tools]

    async def _search_listed(self, query: str, limit: int, ranker: Ranker | None) -> list[ToolInfo]:
        index = self.fleet.catalogue.index
        visible = await self.visible()

        def may_see(tool: ToolInfo) -> bool:
            return tool.name in visible

        if ranker:
            try:
                with trio.fail_after(self.fleet.shared.settings.mcp_timeout):
                    return await index.search_with(ranker, query, limit, may_see)
            except Exception as error:
                logger.warning("the ranker failed, so keywords alone decide: %r", error)
        return index.search(query, limit, may_see)


@functools.lru_cache(maxsize=256)
def _resolved_among(policy: Policy, servers: frozenset[str]) -> Policy:
    return policy.among(servers)
