"""One conversation's view of a host: which tools it may see, and what it has been told."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs

from .._calls.saved import Outputs
from .._concurrency import map_with_checkpoints
from .._config.settings import Settings
from .._facade.host import Host
from .._facade.view import HostView, ServerView
from .._tools.content import Block
from .._tools.info import ToolInfo
from .._tools.permissions import Rules, Verdict, resources_of
from .._tools.schemas import Definition, define
from .._tools.view import View
from . import builtins, roster
from .approval import Approver
from .options import AgentOptions
from .tool_use import Outcome, Refusal, ToolUse
from .transcript.entries import Offer, Transcript, name_of
from .transcript.render import definition_text

logger = logging.getLogger("trio_mcp_host")

_HEADINGS = {
    "arrived": "You can now call:",
    "back": "These tools are available again:",
    "gone": "These tools are no longer available:",
}


class Toolbox:
    def __init__(
        self, host: Host, options: AgentOptions, settings: Settings, transcript: Transcript
    ) -> None:
        self.host = host
        self.transcript = transcript
        self.view = HostView(host)
        self.settings = settings
        self.outputs = Outputs(self.view.outputs, settings.max_output_tokens)
        self.hooks = self.view.hooks_with(options.hooks)
        self.approver = Approver(
            host,
            self.hooks,
            options.can_use_tool,
            options.permission_prompt_tool_name,
            options.permission_mode or "default",
        )
        self._options = options
        self._rules: tuple[tuple[str, ...], Rules] | None = None
        self._misspelt: set[str] = set()
        self._visible: View | None = None
        self._definitions: dict[str, tuple[ToolInfo, Definition]] = {}
        self._told: tuple[object, object] = None, None  # Spares a turn the search for news.

    @property
    def searching(self) -> bool:
        entries = self.transcript.entries
        if not entries:
            return self.settings.tool_search
        return entries[0]["search"] and builtins.SEARCH not in self._options.disallowed_tools

    # What the rules leave

    @property
    def rules(self) -> Rules:
        """What a rule means depends on which servers there are."""
        servers = tuple(self.view.servers)
        if self._rules is None or self._rules[0] != servers:
            rules = Rules(self._options.allowed_tools, self._options.disallowed_tools, servers)
            for problem in rules.problems:
                logger.warning("allowed_tools: %s. Until then it allows nothing", problem)
            self._rules = servers, rules
        return self._rules[1]

    def hides(self, server: str) -> bool:
        return self.rules.denies(resources_of(server))

    def servers(self) -> list[ServerView]:
        servers = list(self.view.servers.values())
        if self._options.disallowed_tools:
            return [server for server in servers if not self.hides(server.status.name)]
        return servers

    def could_run(self, tool: ToolInfo) -> bool:
        verdict = self.rules.judge(tool, self.approver.mode)
        return verdict is Verdict.ALLOW or (verdict is Verdict.ASK and self.approver.might_allow)

    def prompt_tool(self) -> ToolInfo | None:
        name = self._options.permission_prompt_tool_name
        return self.view.catalogue.find(name) if name else None

    async def visible(self) -> View:
        tools, rules = self.view.catalogue.view, self.rules
        visible = await rules.visible(tools, self.prompt_tool())
        if visible is not self._visible:
            self._visible = visible
            # Such a rule leaves a tool open, and nothing else would say so.
            for rule in rules.misspelt(tools):
                if rule not in self._misspelt:
                    self._misspelt.add(rule)
                    logger.warning(
                        "disallowed_tools: %r matches no tool, so it denies nothing", rule
                    )
        return visible

    def resource_servers(self) -> list[str]:
        """The servers whose resources the model has a chance of being allowed."""
        return [
            name
            for name, server in self.view.servers.items()
            if server.has_resources
            and server.status.status in ("connected", "pending")
            and self.could_run(resources_of(name))
        ]

    # What the model is offered

    def definition(self, tool: ToolInfo) -> Definition:
        known = self._definitions.get(tool.name)
        if known is None or known[0] is not tool:
            known = self._definitions[tool.name] = tool, define(tool)
        return known[1]

    def _offer(self, tool: ToolInfo) -> Offer:
        return {"definition": self.definition(tool).wire, "server": tool.server, "tool": tool.tool}

    def load(self, tool: ToolInfo) -> None:
        """Take note that the model is calling `tool`, which it need not have searched for."""
        offer = self.transcript.tools.get(tool.name)
        if offer is None:
            # One that belongs in the open is announced with the next news.
            if not self._is_open(tool) and not self.rules.denies(tool):
                self.transcript.add("called", tools=[self._offer(tool)])
        elif (offer["server"], offer["tool"]) != (tool.server, tool.tool):
            raise Refusal(f"The call did not run: {tool.name} is now the name of another tool.")

    async def search(self, query: str, limit: int) -> list[ToolInfo]:
        visible, ranker = await self.visible(), self._options.ranker
        return await self.view.search(query, limit, lambda tool: tool.name in visible, ranker)

    def _builtins(self) -> list[str]:
        """They are chosen once, so any that a later turn may need is among them."""
        resources = any(
            (server.has_resources or server.status.status == "pending")
            and self.could_run(resources_of(name))
            for name, server in self.view.servers.items()
        )
        offered = {
            builtins.SEARCH: self.searching,
            builtins.LIST_RESOURCES: resources,
            builtins.READ_RESOURCE: resources,
            builtins.READ_OUTPUT: True,
            builtins.WAIT: not self.searching
            and any(server.status.status == "pending" for server in self.servers()),
        }
        return [name for name, on in offered.items() if on and not self.rules.denies_name(name)]

    async def names(self) -> list[str]:
        """Every tool that the model could call now."""
        given = [name for name in builtins.DEFINITIONS if name in self.transcript.tools]
        given = [name for name in given if not self.rules.denies_name(name)]
        return [*given, *await self.visible()]

    def _is_open(self, tool: ToolInfo) -> bool:
        return tool.always_load or not self.searching

    def _open_tools(self, visible: View) -> list[ToolInfo]:
        lists = visible.by_server.values()
        return [tool for its in lists for tool in (its.always_loaded if self.searching else its)]

    async def opening(self, found: Sequence[str]) -> dict[str, Any]:
        """The fields of the entry that starts a conversation."""
        visible, statuses = await self.visible(), [server.status for server in self.servers()]
        own = [{"definition": builtins.DEFINITIONS[name]} for name in self._builtins()]
        note, servers = roster.note(statuses, visible, {}, searching=self.searching)
        kept = [visible[name] for name in found if name in visible]
        tools = self._open_tools(visible) + [tool for tool in kept if not self._is_open(tool)]
        offers = await map_with_checkpoints(self._offer, tools)
        self._told = visible, statuses
        return {
            "search": self.searching,
            "note": note,
            "servers": servers,
            "tools": [*own, *offers],
        }

    async def add_news(self) -> None:
        """Append a notice of what has happened to the host since the model was last told."""
        visible, statuses = await self.visible(), [server.status for server in self.servers()]
        if self._told[0] is visible and self._told[1] == statuses:
            return
        transcript = self.transcript
        note, servers = roster.note(statuses, visible, transcript.servers, searching=self.searching)
        given = {name: offer for name, offer in transcript.tools.items() if "server" in offer}
        wanted = {tool.name: tool for tool in self._open_tools(visible)}
        wanted |= {name: tool for name in given if (tool := visible.get(name))}
        offers = {name_of(o): o for o in await map_with_checkpoints(self._offer, wanted.values())}
        if self.resource_servers():  # A server that nobody foresaw may have brought them.
            for name in (builtins.LIST_RESOURCES, builtins.READ_RESOURCE):
                if name not in transcript.tools and not self.rules.denies_name(name):
                    offers[name] = {"definition": builtins.DEFINITIONS[name]}
        connecting = {status.name for status in statuses if status.status == "pending"}
        lists = {
            "arrived": [name for name in offers if name not in given],
            "back": [name for name in offers if name in transcript.gone],
            "gone": [
                name
                for name, offer in given.items()
                if name not in offers
                and name not in transcript.gone
                and offer["server"] not in connecting
            ],
        }
        changed = [offer for name, offer in offers.items() if given.get(name, offer) != offer]
        parts = [note] if note else []
        parts += [f"{_HEADINGS[key]} {', '.join(its)}" for key, its in lists.items() if its]
        parts += [f"This tool has changed: {definition_text(o['definition'])}" for o in changed]
        self._told = visible, statuses
        if parts:
            transcript.add(
                "notice",
                text="\n\n".join(["[News from the MCP host. The user did not write it.]", *parts]),
                servers=servers or None,
                tools=[offers[name] for name in lists["arrived"]] or None,
                changed=changed or None,
                back=lists["back"] or None,
                gone=lists["gone"] or None,
            )

    def add_result(self, call: ToolUse, outcome: Outcome) -> None:
        new = [tool for tool in outcome.found if tool.name not in self.transcript.tools]
        self.transcript.add(
            "result",
            tool_use_id=call.id,
            content=outcome.blocks,
            is_error=outcome.is_error or None,
            found=[tool.name for tool in outcome.found] or None,
            tools=[self._offer(tool) for tool in new] or None,
        )

    async def set_aside(self, blocks: Sequence[Block]) -> str:
        """Save a result's text, and say where it is."""
        text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
        return await self.outputs.save("result", text) if text else "It had no text."

    async def within_limit(self, tool: ToolInfo, outcome: Outcome) -> Outcome:
        notice = await self.outputs.limit(tool, outcome.blocks)
        if notice is None:
            return outcome
        # With its images, it is still of use.
        return attrs.evolve(outcome, blocks=notice, is_error=outcome.is_error or len(notice) == 1)
