"""This module decides which tools a model is offered, and tells it when they change.

A conversation's requests may only grow, so the first list of tools is never edited. `opening` gives
that list. Before each later request, `add_news` compares the host with what the transcript says
that the model knows, and appends a notice of the differences.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .._calls.reads import resource_servers
from .._calls.toolset import Toolset
from .._code.tool import RUN_CODE
from .._concurrency import map_with_checkpoints
from .._errors import HostError
from .._host.status import ServerStatus
from .._host.supervisor import Supervisor
from .._policy.web import WEB_TOOLS
from .._tools.info import ToolInfo
from .._tools.schemas import Definition, define
from .._tools.view import ToolView
from . import builtins, roster
from .transcript.entries import ToolRecord, Transcript, name_of
from .transcript.render import definition_text

# The built-in tools that depend on options, and so may come, change or go on a resume.
_FROM_OPTIONS = (*WEB_TOOLS, builtins.AGENT, RUN_CODE)
_HEADINGS = {
    "arrived": "You can now call:",
    "back": "These tools are available again:",
    "gone": "These tools are no longer available:",
}


class Toolbox:
    """The tools and servers of one conversation, as its model knows them."""

    def __init__(self, toolset: Toolset, transcript: Transcript, *, search: bool) -> None:
        self._toolset = toolset
        self._transcript = transcript
        self._search = search
        self._definitions: dict[str, tuple[ToolInfo, Definition]] = {}
        self._last_announced: tuple[object, object] = (
            None,
            None,
        )  # The tools and statuses at the last comparison. If they are the same, there is no news.

    @property
    def searching(self) -> bool:
        """Whether tool search is on. A resumed conversation keeps its first setting."""
        entries = self._transcript.entries
        wanted = entries[0]["search"] if entries else self._search
        return wanted and self._toolset.has_local(builtins.SEARCH)

    async def _tools_and_statuses(self) -> tuple[ToolView, list[ServerStatus]]:
        visible = await self._toolset.visible()
        if visible is not self._last_announced[0]:
            self._toolset.warn_of_doubtful_rules()
        return visible, [server.status for server in self._toolset.servers().values()]

    def definition(self, tool: ToolInfo) -> Definition:
        """The tool as the model's API can take it. It is cached until the tool changes."""
        known = self._definitions.get(tool.name)
        if known is None or known[0] is not tool:
            known = self._definitions[tool.name] = tool, define(tool)
        return known[1]

    def _tool_record(self, tool: ToolInfo) -> ToolRecord:
        return {"definition": self.definition(tool).wire, "server": tool.server, "tool": tool.tool}

    def load(self, tool: ToolInfo) -> None:
        """Record the definition of a tool that the model calls without having searched for it.

        Raises `HostError` if the model was given this name for a different tool.
        """
        record = self._transcript.tools.get(tool.name)
        if record is None:
            # A tool that needs no search is announced by the next `add_news` instead.
            if not self._needs_no_search(tool) and not self._toolset.policy.hides(tool):
                self._transcript.add("called", tools=[self._tool_record(tool)])
        elif (record["server"], record["tool"]) != (tool.server, tool.tool):
            raise HostError(f"The call did not run: {tool.name} is now the name of another tool.")

    def found(self, tools: Sequence[ToolInfo]) -> dict[str, Any]:
        """The fields of a search's `result` entry that load the tools which it found."""
        new = [self._tool_record(tool) for tool in tools if tool.name not in self._transcript.tools]
        return {"found": [tool.name for tool in tools] or None, "tools": new or None}

    def _local_tool_records(self, names: Sequence[str]) -> list[ToolRecord]:
        toolset = self._toolset
        return [{"definition": toolset.local[n].definition} for n in names if toolset.has_local(n)]

    def _builtins(self) -> list[str]:
        """The built-in tools to offer at the start, with those that a pending server may need."""
        servers = self._toolset.servers().values()
        resources = bool(resource_servers(self._toolset, or_pending=True))
        offered = {
            builtins.SEARCH: self.searching,
            **dict.fromkeys(builtins.RESOURCE_TOOLS, resources),
            builtins.READ_OUTPUT: True,
            **dict.fromkeys(_FROM_OPTIONS, True),
            builtins.WAIT: not self.searching
            and any(s.status.status == "pending" for s in servers),
        }
        return [name for name, on in offered.items() if on]

    async def names(self) -> list[str]:
        """Every tool that the model could call now."""
        given = (name for name in self._toolset.local if name in self._transcript.tools)
        return [*filter(self._toolset.has_local, given), *await self._toolset.visible()]

    def _needs_no_search(self, tool: ToolInfo) -> bool:
        """Whether the model gets this tool's definition without searching for it."""
        return tool.always_load or not self.searching

    def _tools_without_search(self, visible: ToolView) -> list[ToolInfo]:
        lists = visible.by_server.values()
        return [tool for its in lists for tool in (its.always_loaded if self.searching else its)]

    async def opening(self, found: Sequence[str]) -> dict[str, Any]:
        """The opening entry's tools and note of the servers. The tools in `found` stay loaded."""
        visible, statuses = await self._tools_and_statuses()
        own = self._local_tool_records(self._builtins())
        note, servers = roster.note(statuses, visible, {}, searching=self.searching)
        kept = [visible[name] for name in found if name in visible]
        tools = self._tools_without_search(visible) + [
            tool for tool in kept if not self._needs_no_search(tool)
        ]
        records = await map_with_checkpoints(self._tool_record, tools)
        self._last_announced = visible, statuses
        return {
            "search": self.searching,
            "note": note,
            "servers": servers,
            "tools": [*own, *records],
        }

    def check_for_news_again(self) -> None:
        """Have the next `add_news` compare the host with the transcript, changed or not."""
        self._last_announced = self._last_announced[0], None

    def add_news_of_restarts(self, servers: Mapping[str, Supervisor]) -> None:
        """Append a notice if any of `servers` has restarted since the model called it."""
        restarts = self._toolset.caller.restarts
        if restarts and (lost := restarts.take_news(servers)):
            self._transcript.add("notice", text=f"{roster.NEWS}\n\n{lost}")

    async def add_news(self) -> None:
        """Append a notice of what has happened to the host since the model was last told."""
        visible, statuses = await self._tools_and_statuses()
        self.add_news_of_restarts(self._toolset.fleet.servers)
        if self._last_announced[0] is visible and self._last_announced[1] == statuses:
            return
        transcript = self._transcript
        note, servers = roster.note(statuses, visible, transcript.servers, searching=self.searching)
        given = {name: record for name, record in transcript.tools.items() if "server" in record}
        wanted = {tool.name: tool for tool in self._tools_without_search(visible)}
        wanted |= {name: tool for name in given if (tool := visible.get(name))}
        records = {
            name_of(o): o for o in await map_with_checkpoints(self._tool_record, wanted.values())
        }
        # A server that was added later may be the first to have resources.
        if resource_servers(self._toolset):
            missing = [name for name in builtins.RESOURCE_TOOLS if name not in transcript.tools]
            records |= {name_of(record): record for record in self._local_tool_records(missing)}
        given |= {name: record for name in _FROM_OPTIONS if (record := transcript.tools.get(name))}
        records |= {name_of(record): record for record in self._local_tool_records(_FROM_OPTIONS)}
        connecting = {status.name for status in statuses if status.status == "pending"}
        lists = {
            "arrived": [name for name in records if name not in given],
            "back": [name for name in records if name in transcript.gone],
            "gone": [
                name
                for name, record in given.items()
                if name not in records
                and name not in transcript.gone
                and record.get("server") not in connecting
            ],
        }
        changed = [record for name, record in records.items() if given.get(name, record) != record]
        parts = [note] if note else []
        parts += [f"{_HEADINGS[key]} {', '.join(its)}" for key, its in lists.items() if its]
        parts += [f"This tool has changed: {definition_text(o['definition'])}" for o in changed]
        self._last_announced = visible, statuses
        if parts:
            transcript.add(
                "notice",
                text="\n\n".join([roster.NEWS, *parts]),
                servers=servers or None,
                tools=[records[name] for name in lists["arrived"]] or None,
                changed=changed or None,
                back=lists["back"] or None,
                gone=lists["gone"] or None,
            )
