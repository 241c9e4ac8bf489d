"""What the built-in tools do."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

from .._calls.hook_outputs import Answer
from .._errors import HostError
from .._host.calls import NO_ANSWER, Call
from .._json import dump
from .._tools import content
from .._tools.content import text_block
from .._tools.info import ToolInfo
from .._tools.permissions import resources_of
from . import builtins
from .tool_use import Outcome, Refusal
from .toolbox import Toolbox

SEARCH_WAIT = 5.0

_LISTED = {"uri", "uri_template", "name", "description", "mime_type"}
_RESOURCES = resources_of("resources")  # Names the file of a large result, whichever server's.


@attrs.frozen
class BuiltinCall:
    _call: Call
    _toolbox: Toolbox
    _permit: Callable[[Call, ToolInfo, Answer], Awaitable[Mapping[str, Any]]]

    async def permit(self, call: Call, hooks_said: Answer) -> Mapping[str, Any]:
        """Built-in tools need no rule, but a server's resources are judged as that server's."""
        given = self._arguments()
        if server := given.get("server"):
            return {
                **given,
                **await self._permit_resources(server, call, hooks_said),
                "server": server,
            }
        if hooks_said.decision in ("ask", "deny"):
            return await self._permit(call, call.tool, hooks_said)
        return given

    def _arguments(self) -> dict[str, Any]:
        try:
            return builtins.read_arguments(self._call.tool.name, dict(self._call.arguments))
        except ValueError as error:
            raise Refusal(error) from None

    async def within_limit(self, outcome: Outcome) -> Outcome:
        """The other built-in tools keep their own results short."""
        if self._call.tool.name in (builtins.LIST_RESOURCES, builtins.READ_RESOURCE):
            return await self._toolbox.within_limit(_RESOURCES, outcome)
        return outcome

    async def run(self) -> Outcome:
        tools: dict[str, Callable[..., Awaitable[Outcome]]] = {
            builtins.SEARCH: self._search,
            builtins.WAIT: self._wait,
            builtins.READ_OUTPUT: self._read_output,
            builtins.LIST_RESOURCES: self._list_resources,
            builtins.READ_RESOURCE: self._read_resource,
        }
        return await tools[self._call.tool.name](**self._arguments())

    async def _search(self, query: str, max_results: int = 5) -> Outcome:
        servers = self._toolbox.servers()
        newcomers = [s for s in servers if not s.has_settled and not s.status.cached]
        await self._toolbox.view.wait_settled([s.status.name for s in newcomers], SEARCH_WAIT)
        hits = await self._toolbox.search(query, max_results)
        lines = [f"{hit.name}: {' '.join(hit.description[:160].split())}" for hit in hits]
        lines.insert(0, "You can now call:" if hits else "No tool matches. Try other words.")
        if missing := [server.status.name for server in newcomers if not server.has_settled]:
            lines.append(f"Still connecting, and not searched: {', '.join(missing)}")
        return Outcome([text_block("\n".join(lines))], found=hits)

    async def _wait(self) -> Outcome:
        # The tools of one that is cached are on offer already, and a wait would start it.
        uncached = (server for server in self._toolbox.servers() if not server.status.cached)
        pending = [server for server in uncached if server.status.status == "pending"]
        names = [server.status.name for server in pending]
        await self._toolbox.view.wait_settled(names, self._toolbox.settings.mcp_timeout)
        lines = [f"{server.status.name}: {server.status.status}" for server in pending]
        return Outcome([text_block("\n".join(lines) or "No server is connecting.")])

    async def _read_output(
        self, path: str, offset: int = 1, limit: int = 200, pattern: str = ""
    ) -> Outcome:
        try:
            text = await self._toolbox.outputs.read(path, offset, limit, pattern)
        except OSError as error:
            raise Refusal(f"{builtins.READ_OUTPUT} failed: {error}") from None
        return Outcome([text_block(text)])

    async def _list_resources(self, server: str = "") -> Outcome:
        host, blocks = self._toolbox.host, []
        names = [server] if server else self._toolbox.resource_servers()
        for name in names:
            try:
                if not server:
                    of_one = attrs.evolve(self._call, arguments={"server": name})
                    await self._permit_resources(name, of_one, NO_ANSWER)
                found = [
                    *await host.list_resources(name),
                    *await host.list_resource_templates(name),
                ]
            except HostError as error:
                if len(names) == 1:
                    raise
                blocks.append(text_block(f"Server {name}: {error}"))
                continue
            dumps = (e.model_dump(include=_LISTED, by_alias=True, exclude_none=True) for e in found)
            lines = [json.dumps(dump, ensure_ascii=False) for dump in dumps] or ["none"]
            blocks.append(text_block("\n".join([f"Resources of server {name}:", *lines])))
        blocks = blocks or [text_block("No server has resources that you may read.")]
        return Outcome(blocks)

    async def _read_resource(self, server: str, uri: str) -> Outcome:
        return Outcome(
            content.of_resource(dump(await self._toolbox.host.read_resource(server, uri)))
        )

    async def _permit_resources(
        self, server: str, call: Call, hooks_said: Answer
    ) -> Mapping[str, Any]:
        if server not in self._toolbox.view.servers:
            known = ", ".join(self._toolbox.resource_servers()) or "none"
            raise Refusal(f"There is no server named {server[:200]!r}. With resources: {known}")
        return await self._permit(call, resources_of(server), hooks_said)
