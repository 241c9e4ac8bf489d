"""One conversation's view of a host: which tools it may see, and which it has found."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import trio

from .._config.settings import Settings
from .._servers.host import Host
from .._support.concurrency import map_politely
from .._tools.info import ToolInfo
from .._tools.outputs import Outputs
from .._tools.permissions import Rules, Verdict, resources_of
from .._tools.schemas import Definition, define
from ..models import ModelRequest
from . import builtins
from .approval import Approver
from .options import AgentOptions

logger = logging.getLogger("trio_mcp_host")

MAX_SEARCH_RESULTS = 50


class Toolbox:
    def __init__(self, host: Host, options: AgentOptions, settings: Settings) -> None:
        self.host = host
        self.searching = settings.tool_search
        self.outputs = Outputs(host._shared.outputs, settings.max_output_tokens)
        self.approver = Approver(
            host,
            options.can_use_tool,
            options.permission_prompt_tool_name,
            options.permission_mode or "default",
        )
        self._options = options
        self._rules: tuple[tuple[str, ...], Rules] | None = None
        self._visible: tuple[object, Mapping[str, ToolInfo]] = None, {}
        self._definitions: dict[str, tuple[ToolInfo, Definition]] = {}
        self._found: dict[str, None] = {}
        self._references: dict[str, Sequence[str]] = {}

    @property
    def rules(self) -> Rules:
        """What a rule means depends on which servers there are."""
        servers = tuple(self.host._servers)
        if self._rules is None or self._rules[0] != servers:
            rules = Rules(self._options.allowed_tools, self._options.disallowed_tools, servers)
            for problem in rules.problems:
                logger.warning("allowed_tools: %s. Until then it allows nothing", problem)
            self._rules = servers, rules
        return self._rules[1]

    def is_prompt_tool(self, tool: ToolInfo) -> bool:
        name = self._options.permission_prompt_tool_name
        return name is not None and tool.name == getattr(self._prompt_tool(), "name", None)

    def _prompt_tool(self) -> ToolInfo | None:
        name = self._options.permission_prompt_tool_name
        return self.host._shared.catalogue.find(name) if name else None

    async def visible(self) -> Mapping[str, ToolInfo]:
        tools, rules, hidden = self.host.tools, self.rules, self._prompt_tool()
        if not (self._options.disallowed_tools or hidden):
            return tools
        if self._visible[0] is not tools:
            denied = await map_politely(rules.denies, tools.values())
            pairs = zip(tools.values(), denied, strict=True)
            self._visible = tools, {t.name: t for t, no in pairs if not no and t is not hidden}
        return self._visible[1]

    def definition(self, tool: ToolInfo) -> Definition:
        known = self._definitions.get(tool.name)
        if known is None or known[0] is not tool:
            known = self._definitions[tool.name] = tool, define(tool)
        return known[1]

    def load(self, tool: ToolInfo) -> None:
        self._found[tool.name] = None

    async def search(self, call_id: str, query: str, limit: int) -> list[ToolInfo]:
        visible, index = await self.visible(), self.host._shared.catalogue.index
        limit = min(limit, MAX_SEARCH_RESULTS)

        def may_see(tool: ToolInfo) -> bool:
            return tool.name in visible

        hits = None
        if self._options.ranker:
            try:
                with trio.fail_after(self.host._shared.settings.mcp_timeout):
                    hits = await index.search_with(self._options.ranker, query, limit, may_see)
            except Exception as error:
                logger.warning("the ranker failed, so keywords alone decide: %r", error)
        if hits is None:
            hits = index.search(query, limit, may_see)
        for tool in hits:
            self.load(tool)
        if hits:
            self._references[call_id] = [tool.name for tool in hits]
        return hits

    def resource_servers(self) -> list[str]:
        """The servers whose resources the model has a chance of being allowed."""
        hopeful = {Verdict.ALLOW, Verdict.ASK} if self.approver.can_ask else {Verdict.ALLOW}
        return [
            name
            for name, server in self.host._servers.items()
            if server.has_resources
            and server.status.status in ("connected", "pending")
            and self.rules.judge(resources_of(name), self.approver.mode) in hopeful
        ]

    def builtins(self) -> list[str]:
        resources = bool(self.resource_servers())
        offered = {
            builtins.SEARCH: self.searching,
            builtins.LIST_RESOURCES: resources,
            builtins.READ_RESOURCE: resources,
            builtins.READ_OUTPUT: self.outputs.any_saved,
            builtins.WAIT: not self.searching
            and any(server.status == "pending" for server in self.host.servers.values()),
        }
        return [name for name, on in offered.items() if on and not self.rules.denies_name(name)]

    async def request(self, messages: Sequence[Mapping[str, Any]]) -> ModelRequest:
        visible = await self.visible()
        loaded = [t for t in visible.values() if t.always_load or not self.searching]
        # Found tools go last, in the order of finding, so that what came before stays as it was.
        found = [visible[name] for name in self._found if name in visible] * self.searching
        found = [tool for tool in found if not tool.always_load]
        definitions = await map_politely(self.definition, loaded + found)
        note = builtins.note(self.host.servers.values(), visible.values(), searching=self.searching)
        return ModelRequest(
            system="\n\n".join(filter(None, (self._options.system_prompt, note))),
            messages=messages,
            tools=[
                *(builtins.DEFINITIONS[name] for name in self.builtins()),
                *(definition.wire for definition in definitions),
            ],
            deferred=frozenset(tool.name for tool in found),
            references=dict(self._references),
        )
