"""This module names a conversation's built-in tools, and implements two of them.

`ToolSearch` finds tools and loads their definitions. `WaitForMcpServers` is offered when search is
off, so that the model can wait for servers that are still connecting.
"""

import json
from functools import partial

from .._calls import local, reads
from .._calls.caller import Call
from .._calls.local import define, local_tool, text_result
from .._calls.saved import Outputs
from .._calls.toolset import DETAIL, LocalTool, Toolset
from .._code.tool import RUN_CODE
from .._json import JsonObject, as_json
from .._tools import content
from .._tools.info import ToolInfo
from .._tools.search import Ranker
from .reports import Extras

SEARCH = "ToolSearch"
WAIT = "WaitForMcpServers"
READ_OUTPUT: str = local.READ_OUTPUT["name"]
RESOURCE_TOOLS = reads.LIST_RESOURCES.name, reads.READ_RESOURCE.name
AGENT = "Agent"  # Implemented in `delegation.py`.
STRUCTURED_OUTPUT = "StructuredOutput"  # Implemented in `structured.py`.

# Seconds that a search waits for servers whose tools are not known yet.
SEARCH_WAIT = 5.0
MAX_SCHEMA_SHOWN = 2000  # Characters.

_SEARCH = local.search_definition(
    SEARCH, "Find tools and load their definitions, so that you can call them.", "loads"
)
_WAIT = define(WAIT, "Wait for the MCP servers that are still connecting, to get their tools.")


def local_tools(outputs: Outputs, ranker: Ranker | None) -> list[LocalTool]:
    """The built-in tools that every conversation can run. `Toolbox` chooses which to offer."""
    return [
        local_tool(_SEARCH, partial(_search, ranker=ranker), rewrite_detail=_hits_left),
        local_tool(_WAIT, _wait),
        local.output_reader(outputs.read),
        reads.LIST_RESOURCES,
        reads.READ_RESOURCE,
    ]


async def _search(
    toolset: Toolset, call: Call, query: str, max_results: int = 5, *, ranker: Ranker | None
) -> JsonObject:
    """Run the tool search, after a short wait for servers that are still connecting."""
    servers = toolset.servers()
    newcomers = [name for name, s in servers.items() if not (s.has_settled or s.status.cached)]
    await toolset.fleet.wait_settled(newcomers, SEARCH_WAIT)
    hits, further = await toolset.search(query, max_results, ranker)
    # A program in code mode gets data, and loads no definitions.
    if call.within:
        return local.hits_as_data(hits)
    lines = ["You can now call:" if hits else "No tool matches. Try other words."]
    lines += map(_line_of, hits)
    if toolset.has_local(RUN_CODE):
        lines += [_output_of(hit) for hit in hits if hit.output_schema]
    if further:
        lines.append('Further matches, which "select:name" loads:')
        lines += (local.in_brief(tool.name, tool) for tool in further)
    if missing := [name for name in newcomers if not servers[name].has_settled]:
        lines.append(f"Still connecting, and not searched: {', '.join(missing)}")
    return text_result("\n".join(lines)) | {DETAIL: Extras(found=hits)}


def _line_of(hit: ToolInfo) -> str:
    return f"{hit.name}: {' '.join(hit.description[:160].split())}"


def _output_of(hit: ToolInfo) -> str:
    schema = json.dumps(as_json(hit.output_schema), ensure_ascii=False, separators=(",", ":"))
    cut = "... (search_tools gives all of it)" if len(schema) > MAX_SCHEMA_SHOWN else ""
    return f"In a program, {hit.name} gives: {schema[:MAX_SCHEMA_SHOWN]}{cut}"


def _hits_left(call: Call, result: JsonObject, blocks: list[content.Block]) -> Extras:
    """The hits to load after a hook has rewritten a search's result.

    A hit whose line the hook changed or removed is not loaded, as that would show what it hid.
    """
    lines = {line.rstrip() for line in content.text_of(blocks).splitlines()}
    hits = result.get(DETAIL, Extras()).found
    return Extras(found=[hit for hit in hits if _line_of(hit).rstrip() in lines])


async def _wait(toolset: Toolset, call: Call) -> JsonObject:
    # The tools of a cached server are on offer already, and a wait would start it.
    pending = {
        name: server
        for name, server in toolset.servers().items()
        if server.status.status == "pending" and not server.status.cached
    }
    await toolset.fleet.wait_settled(pending, toolset.fleet.shared.settings.mcp_timeout)
    lines = [f"{name}: {server.status.status}" for name, server in pending.items()]
    return text_result("\n".join(lines) or "No server is connecting.")
