"""Two fixed tools in place of all the others: one to find a tool, and one to call it."""

import contextlib
import json
import secrets
from typing import Any

import attrs

from .._agent.builtins import DEFINITIONS, READ_OUTPUT, SEARCH, read_arguments
from .._calls.saved import Outputs
from .._errors import UnknownNameError
from .._facade.view import HostView
from .._json import JsonObject, dump
from .._tools import content
from .._tools.content import text_block
from .._tools.info import ToolInfo
from .._tools.search import Ranker
from .offer import Offer, served_result, tool_entry
from .questions import call_tool

FIND = "search_tools"
CALL = "call_tool"

MAX_SAVED_RESULTS = 100

_SHOWN = ("name", "description", "inputSchema", "annotations")
_TOOLS: list[JsonObject] = [
    {
        "name": FIND,
        "description": (
            f"Find tools, to call with {CALL}. Describe what you need in a few words, such as "
            '"create a calendar event". A word that starts with + is required. '
            '"select:name,name" shows tools by name.'
        ),
        "inputSchema": DEFINITIONS[SEARCH]["input_schema"],
        "annotations": {"readOnlyHint": True},
    },
    {
        "name": CALL,
        "description": f"Call a tool that {FIND} has found.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": "The tool's name"},
                "arguments": {"type": "object", "description": "As its inputSchema describes"},
            },
            "required": ["name"],
        },
    },
]
_HOW_TO_READ = (
    f"Use {CALL} with the name {READ_OUTPUT}, and arguments of this schema: "
    + json.dumps(DEFINITIONS[READ_OUTPUT]["input_schema"])
)


def error_result(text: str) -> JsonObject:
    return {"content": [text_block(text)], "isError": True}


class Search:
    def __init__(self, view: HostView, offer: Offer, ranker: Ranker | None) -> None:
        self._view = view
        self._offer = offer
        self._ranker = ranker
        self._saved: dict[str, Outputs] = {}  # By path, the oldest first.

    def tools(self) -> list[JsonObject]:
        return _TOOLS

    def instructions(self) -> str:
        servers = self._view.host.servers.values()
        names = ", ".join(s.name for s in servers if any(map(self._offer.serves, s.tools)))
        return f"Find tools with {FIND}, and call them with {CALL}. The servers are: {names}"

    async def call(
        self, name: str, given: JsonObject, caller: dict[str, Any], revision: str
    ) -> JsonObject:
        """A model wrote `given`, so what is wrong with it is a result for the model to read."""
        if name not in (FIND, CALL):
            raise UnknownNameError(f"Unknown tool: {name[:200]}")
        try:
            if name == FIND:
                return await self._find(**read_arguments(SEARCH, given))
            name, arguments = _read_call(given)
            if name == READ_OUTPUT:
                return await self._read(**read_arguments(READ_OUTPUT, arguments))
            tool = await self._offer.find_tool(name)
        except (ValueError, UnknownNameError) as error:
            return error_result(str(error).replace(SEARCH, FIND))
        result = await call_tool(self._view.host, tool, arguments, caller)
        served = await served_result(result, tool.server, revision)
        if (notice := await self._save_if_large(tool, result)) is None:
            return served
        media = [block for block in served["content"] if block["type"] in ("image", "audio")]
        return {"content": [notice, text_block(_HOW_TO_READ), *media], "isError": result.is_error}

    async def _find(self, query: str, max_results: int = 5) -> JsonObject:
        if query.strip().startswith("select:"):
            names = query.strip().removeprefix("select:").split(",")
            query = "select:" + ",".join(f"mcp__{name.strip()}" for name in names)
        hits = await self._view.search(query, max_results, self._offer.serves, self._ranker)
        entries = (tool_entry(tool, revision_is_modern=True) for tool in hits)
        shown = ({key: entry[key] for key in _SHOWN if key in entry} for entry in entries)
        lines = [json.dumps(entry, ensure_ascii=False) for entry in shown]
        return {"content": [text_block("\n".join(lines) or "No tool matches. Try other words.")]}

    async def _save_if_large(self, tool: ToolInfo, result: Any) -> JsonObject | None:
        # A modern client has no identity. Knowing the path is what entitles one to read the file.
        outputs = Outputs(self._view.outputs, self._view.settings.max_output_tokens)
        unguessable = attrs.evolve(tool, name=secrets.token_hex(16))
        blocks = await outputs.limit(unguessable, content.of_result(dump(result)))
        self._saved |= dict.fromkeys(outputs.paths, outputs)
        if len(self._saved) > MAX_SAVED_RESULTS:
            await self._saved.pop(next(iter(self._saved))).aclose()
        return blocks[0] if blocks else None

    async def _read(
        self, path: str, offset: int = 1, limit: int = 200, pattern: str = ""
    ) -> JsonObject:
        if path not in self._saved:
            return error_result("No result is saved there now. Call its tool again if you need it.")
        try:
            text = await self._saved[path].read(path, offset, limit, pattern)
        except OSError as error:
            return error_result(f"{READ_OUTPUT} failed: {error}")
        return {"content": [text_block(text)]}


def _read_call(given: JsonObject) -> tuple[str, JsonObject]:
    name, arguments = given.get("name"), given.get("arguments") or {}
    if isinstance(arguments, str):  # Models often send an object as its text.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError(f"{CALL} needs a tool's name, and its arguments as an object")
    return name, arguments
