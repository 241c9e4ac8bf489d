"""This module implements search mode, where a client sees just `search_tools` and `call_tool`.

A result of `call_tool` that is over the output limit is saved to a file, and the model reads it in
parts through `call_tool` again. `RunCode` uses the same search and the same saved results.
"""

import contextlib
import json
import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs

from .._calls import local
from .._calls.caller import Call
from .._calls.local import text_result
from .._calls.saved import IF_STILL_NEEDED, Outputs
from .._calls.toolset import LocalTool, Toolset
from .._errors import UnknownNameError
from .._json import JsonObject
from .._tools import content
from .._tools.arguments import read_exactly
from .._tools.content import text_block
from .._tools.search import Ranker, selected_names
from .clients import Request
from .offer import ISSUED, Offer, find_tool, listed_tool, served_result, tool_entry

FIND = "search_tools"
CALL = "call_tool"
READ: str = local.READ_OUTPUT["name"]

MAX_SAVED_RESULTS = 100

_SHOWN = ("name", "description", "inputSchema", "annotations")
_FIND = local.search_definition(FIND, f"Find tools, to call with {CALL}.", "shows")
_FURTHER = 'Further matches, whose definitions "select:name" shows:'
_CALL = local.define(
    CALL,
    f"Call a tool that {FIND} has found.",
    ["name"],
    name=("string", "The tool's name"),
    arguments=("object", "As its inputSchema describes"),
)


def entry_for(tool: Mapping[str, Any]) -> JsonObject:
    """Convert the definition of a tool of the gateway's own to an entry of `tools/list`."""
    return {
        "name": tool["name"],
        "description": tool["description"],
        "inputSchema": tool["input_schema"],
    }


TOOLS = [entry_for(_FIND) | {"annotations": {"readOnlyHint": True}}, entry_for(_CALL)]
_HOW_TO_READ = f"Use {CALL} with the name {READ}, and arguments of this schema: " + json.dumps(
    local.READ_OUTPUT["input_schema"]
)


class Search:
    """The two search tools of one account, and its saved results."""

    def __init__(self, offer: Offer, ranker: Ranker | None, *, shows_output: bool) -> None:
        self._shown = (*_SHOWN, "outputSchema") if shows_output else _SHOWN
        self._offer = offer
        self._ranker = ranker
        self._finder = local.local_tool(_FIND, self._find)
        # By path, each saved result with the client that owns it. The oldest is first.
        self._saved: dict[str, tuple[object, Outputs]] = {}

    async def instructions(self) -> str:
        lists = (await self._offer.toolset.visible()).by_server
        names = ", ".join(server for server, tools in lists.items() if tools)
        return f"Find tools with {FIND}, and call them with {CALL}. The servers are: {names}"

    def local_tools(self, request: Request) -> list[LocalTool]:
        return [self._finder, local.output_reader(partial(self._read, request.owner))]

    async def call(
        self, toolset: Toolset, request: Request, name: str, given: JsonObject
    ) -> JsonObject:
        """Run `search_tools` or `call_tool`.

        A model wrote the arguments, so a mistake in them gives an error result that the model can
        read, and not a JSON-RPC error.
        """
        if name == FIND:
            return await toolset.call(FIND, given)
        if name != CALL:
            raise UnknownNameError(f"Unknown tool: {name[:200]}")
        try:
            name, arguments = _read_call(given)
            call = await (toolset.find if name == READ else partial(find_tool, toolset))(
                name, arguments
            )
        except (ValueError, UnknownNameError) as error:
            return text_result(str(error), is_error=True)
        result = await toolset.run(call)
        if name == READ:
            return result
        served = await served_result(result, "content", call.tool.server, request.revision)
        if (notice := await self.save_if_large(request.owner, call, result)) is None:
            return served
        media = [block for block in served["content"] if _is_media(block)]
        return {"content": [notice, text_block(_HOW_TO_READ), *media], "isError": result["isError"]}

    async def _find(
        self, toolset: Toolset, call: Call, query: str, max_results: int = 5
    ) -> JsonObject:
        """Run the search tool. A program in code mode gets data, and a model gets JSON lines."""
        if (names := selected_names(query)) is not None:
            query = "select:" + ",".join(map(self._as_issued, names))
        await self._offer.is_ready.wait()
        offer = self._offer
        offer = offer if toolset.fleet is offer.toolset.fleet else offer.over(toolset.fleet)
        await offer.retry_logins()
        hits, further = await offer.toolset.search(query, max_results, self._ranker)
        name_of = self._offer.name_of
        if call.within:
            return local.hits_as_data(hits, name_of)
        entries = (tool_entry(tool, name_of(tool), revision_is_modern=True) for tool in hits)
        shown = ({key: entry[key] for key in self._shown if key in entry} for entry in entries)
        lines = [json.dumps(entry, ensure_ascii=False) for entry in shown]
        result = text_result("\n".join(lines) or "No tool matches. Try other words.")
        if further:  # A separate block, so that each line of the first block stays valid JSON.
            lines = [local.in_brief(name_of(tool), tool) for tool in further]
            result["content"].append(text_block("\n".join([_FURTHER, *lines])))
        return result

    def _as_issued(self, name: str) -> str:
        tool = listed_tool(self._offer.toolset.fleet, name)
        return tool.name if tool else ISSUED + name

    async def save_if_large(
        self, owner: object, call: Call, result: JsonObject
    ) -> JsonObject | None:
        """If a result's text is over the limit, save it and return the notice to send instead."""
        # Two clients without a session may have the same `owner`, so the path is made unguessable.
        shared = self._offer.toolset.fleet.shared
        outputs = Outputs(shared.outputs, shared.settings.max_output_tokens)
        tool = attrs.evolve(call.tool, name=secrets.token_hex(16))
        # Only text counts. Images and PDFs go to the client, which has its own limits for them.
        texts = [block for block in content.of_result(result) if block["type"] == "text"]
        notice = await outputs.limit(tool, texts, is_error=result["isError"])
        self._saved |= dict.fromkeys(outputs.paths, (owner, outputs))
        if len(self._saved) > MAX_SAVED_RESULTS:
            await self._saved.pop(next(iter(self._saved)))[1].aclose()
        return notice[0] if notice else None

    async def release_saved(self) -> None:
        """Give up all the saved results in one call, as each call may be shielded for a while."""
        saved, self._saved = self._saved.values(), {}
        files = {path: size for _, outputs in saved for path, size in outputs._files.items()}
        await self._offer.toolset.fleet.shared.outputs.release(files)

    async def _read(
        self, owner: object, path: str, offset: int, limit: int, pattern: str
    ) -> str | JsonObject:
        if path not in self._saved or self._saved[path][0] != owner:
            raise OSError(f"No result is saved there now; {IF_STILL_NEEDED}.")
        return await self._saved[path][1].read(path, offset, limit, pattern)


def _read_call(given: JsonObject) -> tuple[str, JsonObject]:
    """Return the tool's name and arguments from the arguments of `call_tool`."""
    name, arguments = given.get("name"), given.get("arguments") or {}
    if isinstance(arguments, str):  # Models often send the object as a string of JSON.
        with contextlib.suppress(ValueError):
            arguments = read_exactly(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError(f"{CALL} needs a tool's name, and its arguments as an object")
    return name, arguments


def _is_media(block: JsonObject) -> bool:
    """Whether a block holds an image, audio or a document, which the saved text lacks."""
    if block["type"] == "resource":
        return any(shown["type"] != "text" for shown in content.of_result({"content": [block]}))
    return block["type"] in ("image", "audio")
