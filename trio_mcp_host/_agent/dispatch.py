"""Running one reply's calls. Whatever goes wrong with a call is its result, for the model."""

import itertools
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import attrs
import trio

from .._errors import HostError, UnknownNameError
from .._support.concurrency import hidden_nursery
from .._tools import content
from .._tools.content import Block, text_block
from .._tools.info import ToolInfo
from .._tools.permissions import resources_of
from . import builtins
from .approval import PermissionResultDeny, ToolPermissionContext
from .history import Call
from .toolbox import Toolbox

MAX_TOGETHER = 10
SEARCH_WAIT = 5.0
REFRESH_WAIT = 2.0


@attrs.frozen
class Outcome:
    blocks: list[Block]
    is_error: bool = False
    structured: Any = None

    def for_model(self, call: Call) -> Block:
        block = {"type": "tool_result", "tool_use_id": call.id, "content": self.blocks}
        return block | {"is_error": True} if self.is_error else block


class _Refusal(Exception):
    """Its text is the call's error result."""


class Dispatch:
    """The calls of one prompt."""

    def __init__(self, toolbox: Toolbox, interrupt: Callable[[], None]) -> None:
        self.denials: list[dict[str, Any]] = []
        self._toolbox = toolbox
        self._host = toolbox.host
        self._interrupt = interrupt
        self._outcomes: dict[str, Outcome] = {}
        self._begun: set[str] = set()
        self._called: set[str] = set()

    async def run(self, calls: Sequence[Call]) -> None:
        for read_only, neighbours in itertools.groupby(calls, self._is_read_only):
            group = list(neighbours)
            if read_only and len(group) > 1:
                queue = iter(group)
                async with hidden_nursery() as nursery:
                    for _ in group[:MAX_TOGETHER]:
                        nursery.start_soon(self._work_through, queue)
            else:
                await self._work_through(group)
        # If a call changed its server's tools, the next turn should see that.
        with trio.move_on_after(REFRESH_WAIT):
            while self._called:
                if server := self._host._servers.get(self._called.pop()):
                    await server.wait_refreshed()

    def outcome_of(self, call: Call) -> Outcome:
        """Every call gets one, even if `run` was cancelled."""
        fate = "it may have run" if call.id in self._begun else "it did not run"
        interrupted = Outcome([text_block(f"The call was interrupted; {fate}.")], is_error=True)
        return self._outcomes.pop(call.id, interrupted)

    def _is_read_only(self, call: Call) -> bool:
        tool = self._host.tools.get(call.name)
        return tool is not None and tool.read_only

    async def _work_through(self, calls: Iterable[Call]) -> None:
        for call in calls:
            await trio.lowlevel.checkpoint_if_cancelled()
            try:
                self._outcomes[call.id] = await self._run(call)
            except (HostError, _Refusal) as error:
                self._outcomes[call.id] = Outcome([text_block(str(error))], is_error=True)

    async def _run(self, call: Call) -> Outcome:
        if call.input is None:
            raise _Refusal("The call did not run: its arguments were cut off or not a JSON object.")
        if call.name in builtins.DEFINITIONS and not self._toolbox.rules.denies_name(call.name):
            try:
                arguments = builtins.read_arguments(call.name, call.input)
            except ValueError as error:
                raise _Refusal(error) from None
            return await _BUILTINS[call.name](self, call, **arguments)
        since = trio.current_time()
        tool = await self._find(call.name, since)
        waited = trio.current_time() - since
        arguments = self._toolbox.definition(tool).restore(call.input)
        self._toolbox.load(tool)
        arguments = await self._permit(call, tool.name, tool, arguments)
        self._begun.add(call.id)
        self._called.add(tool.server)
        # The time that a person took to decide is not the server's.
        result = await self._host._call(tool, arguments, None, trio.current_time() - waited)
        outcome = await self._limited(tool, content.of_result(result), result.is_error)
        return attrs.evolve(outcome, structured=result.structured_content)

    async def _find(self, name: str, since: float) -> ToolInfo:
        try:
            tool = self._host.tools.get(name) or await self._host._find_tool(name, since)
            if not self._toolbox.is_prompt_tool(tool):
                return tool
        except UnknownNameError:
            pass
        hint = f" Find tools with {builtins.SEARCH}." if self._toolbox.searching else ""
        raise _Refusal(f"There is no tool named {name[:200]!r}.{hint}")

    async def _permit(
        self, call: Call, name: str, tool: ToolInfo, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        context = ToolPermissionContext(tool_use_id=call.id, tool=tool)
        answer = await self._toolbox.approver.decide(self._toolbox.rules, name, arguments, context)
        if isinstance(answer, PermissionResultDeny):
            self.denials.append(
                {"tool_name": name, "tool_use_id": call.id, "tool_input": arguments}
            )
            if answer.interrupt:
                self._interrupt()
            raise _Refusal(answer.message)
        return arguments if answer.updated_input is None else answer.updated_input

    async def _limited(self, tool: ToolInfo, blocks: list[Block], is_error: bool) -> Outcome:
        notice = await self._toolbox.outputs.limit(tool, blocks)
        if notice is None:
            return Outcome(blocks, is_error)
        return Outcome(notice, is_error or len(notice) == 1)  # With its images, it is still of use.

    # The built-in tools

    async def _wait_for_newcomers(self, limit: float) -> list[str]:
        """Wait for the servers that have yet to show their tools, and name those still missing."""
        servers = self._host._servers.values()
        newcomers = [s for s in servers if not s.has_settled and not s.status.cached]
        for server in newcomers:
            server.want()
        with trio.move_on_after(limit):
            for server in newcomers:
                await server.wait_settled()
        return [server.config.name for server in newcomers if not server.has_settled]

    async def _search(self, call: Call, query: str, max_results: int = 5) -> Outcome:
        missing = await self._wait_for_newcomers(SEARCH_WAIT)
        hits = await self._toolbox.search(call.id, query, max_results)
        lines = [f"{hit.name}: {' '.join(hit.description[:160].split())}" for hit in hits]
        lines.insert(0, "You can now call:" if hits else "No tool matches. Try other words.")
        if missing:
            lines.append(f"Still connecting, and not searched: {', '.join(missing)}")
        return Outcome([text_block("\n".join(lines))])

    async def _wait(self, call: Call) -> Outcome:
        servers = self._host._servers.values()
        waited = [s for s in servers if s.status.status == "pending"]
        for server in waited:
            server.want()
        with trio.move_on_after(self._host._shared.settings.mcp_timeout):
            for server in waited:
                await server.wait_settled()
        lines = [f"{server.config.name}: {server.status.status}" for server in waited]
        return Outcome([text_block("\n".join(lines) or "No server is connecting.")])

    async def _read_output(
        self, call: Call, path: str, offset: int = 1, limit: int = 200, pattern: str = ""
    ) -> Outcome:
        try:
            text = await self._toolbox.outputs.read(path, offset, limit, pattern)
        except OSError as error:
            raise _Refusal(f"{builtins.READ_OUTPUT} failed: {error}") from None
        return Outcome([text_block(text)])

    async def _list_resources(self, call: Call, server: str = "") -> Outcome:
        blocks = []
        names = [server] if server else self._toolbox.resource_servers()
        for name in names:
            try:
                await self._permit(call, call.name, self._resources(name), {"server": name})
                found = [
                    *await self._host.list_resources(name),
                    *await self._host.list_resource_templates(name),
                ]
            except (HostError, _Refusal) as error:
                if len(names) == 1:
                    raise
                blocks.append(text_block(f"Server {name}: {error}"))
            else:
                dumps = (
                    e.model_dump(include=_LISTED, by_alias=True, exclude_none=True) for e in found
                )
                lines = [json.dumps(dump, ensure_ascii=False) for dump in dumps] or ["none"]
                blocks.append(text_block("\n".join([f"Resources of server {name}:", *lines])))
        blocks = blocks or [text_block("No server has resources that you may read.")]
        return await self._limited(resources_of("resources"), blocks, is_error=False)

    async def _read_resource(self, call: Call, server: str, uri: str) -> Outcome:
        tool = self._resources(server)
        arguments = await self._permit(call, call.name, tool, {"server": server, "uri": uri})
        result = await self._host.read_resource(server, str(arguments.get("uri", uri)))
        return await self._limited(resources_of("resources"), content.of_resource(result), False)

    def _resources(self, server: str) -> ToolInfo:
        if server not in self._host.servers:
            known = ", ".join(self._toolbox.resource_servers()) or "none"
            raise _Refusal(f"There is no server named {server[:200]!r}. With resources: {known}")
        return resources_of(server)


_LISTED = {"uri", "uri_template", "name", "description", "mime_type"}
_BUILTINS: dict[str, Callable[..., Awaitable[Outcome]]] = {
    builtins.SEARCH: Dispatch._search,
    builtins.WAIT: Dispatch._wait,
    builtins.READ_OUTPUT: Dispatch._read_output,
    builtins.LIST_RESOURCES: Dispatch._list_resources,
    builtins.READ_RESOURCE: Dispatch._read_resource,
}
