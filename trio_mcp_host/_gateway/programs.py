"""This module gives the gateway's clients the tool `RunCode`, whose programs call other tools."""

import attrs

from .._calls.caller import Call
from .._calls.toolset import Toolset
from .._code import steps
from .._code.adapter import ProgramAdapter
from .._code.limits import CodeLimits
from .._code.tool import RUN_CODE, code_tool, definition_for
from .._json import JsonObject
from .._jsonrpc.peer import OnProgress
from .._tools.content import text_block
from .clients import Request
from .offer import ISSUED, find_tool
from .search import FIND, READ, Search, entry_for

_HOW_TO_READ = "Here, read it in another program, with read_result(path)."


class _ClientAdapter(ProgramAdapter):
    """Lets a program call tools by their served names, and reports each call as progress."""

    search_name = FIND
    example_name = "server__tool"

    def __init__(self, on_progress: OnProgress | None) -> None:
        self._on_progress = on_progress
        self._begun = 0

    def issued(self, name: str) -> str:
        return ISSUED + name.removeprefix(ISSUED)

    async def find(
        self, toolset: Toolset, asked: steps.ProgramCall, arguments: JsonObject, id: str
    ) -> Call:
        name = asked.name
        if name in (FIND, READ):
            return await toolset.find(name, arguments, id=id)
        return (await find_tool(toolset, name.removeprefix(ISSUED), arguments))._replace(id=id)

    async def announce(
        self, within: str, id: str, asked: steps.ProgramCall, arguments: JsonObject
    ) -> None:
        if self._on_progress:
            self._begun += 1
            await self._on_progress(self._begun, None, asked.name[:200])


class Programs:
    """Runs the `RunCode` calls of one account. `entry` is the tool's entry in `tools/list`."""

    def __init__(self, search: Search, limits: CodeLimits | None) -> None:
        self._search = search
        self._limits = limits
        self.entry = entry_for(definition_for(_ClientAdapter.example_name))

    async def call(self, toolset: Toolset, request: Request, arguments: JsonObject) -> JsonObject:
        # Progress must only rise, so the client gets the count of the program's calls, and not the
        # progress that each of those calls reports.
        tool = code_tool(_ClientAdapter(toolset.caller.on_progress), self._limits)
        caller = attrs.evolve(toolset.caller, on_progress=None)
        toolset = Toolset(toolset.fleet, caller, [*self._search.local_tools(request), tool])
        call = await toolset.find(RUN_CODE, arguments)
        result = await toolset.run(call)
        # The notice of a saved result must not call the program read-only, as it may have written.
        call = call._replace(tool=attrs.evolve(call.tool, annotations={}))
        blocks = result["content"]
        if notice := await self._search.save_if_large(request.owner, call, result):
            blocks = [notice, text_block(_HOW_TO_READ)]
        assert caller.restarts and caller.instances
        if news := caller.restarts.take_news(caller.instances.fleet.servers):
            blocks = [*blocks, text_block(news)]
        return {"content": blocks, "isError": result["isError"]}
