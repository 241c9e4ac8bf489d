"""This module serves the application's Python functions as an MCP server in the host's process.

The server speaks just enough of the protocol to list and call tools, so it needs no import of
`mcp.server`. `input_schemas.py` turns a tool's declared parameters into JSON Schema.
"""

import inspect
import json
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    TypeAlias,
)

import attrs
import mcp_types
import pydantic_core
import trio
from mcp_types.version import LATEST_HANDSHAKE_VERSION
from typing_extensions import TypeVar

from .._concurrency import leaves_of
from .._context import on_callers_loop
from .._errors import ConfigError
from .._json import JsonObject, as_json, to_utf8
from .._jsonrpc.codes import METHOD_NOT_FOUND
from .._transports.in_process import Incoming, LocalServer
from .input_schemas import json_schema_for

if TYPE_CHECKING:
    from .._tools.validation import Checker

logger = logging.getLogger("trio_mcp_host")

Arguments = TypeVar("Arguments", default=Any)
Handler: TypeAlias = Callable[[Arguments], Awaitable[Mapping[str, Any] | str]]

_SIZE_LIMIT = ("maxResultSizeChars", "max_result_size_chars")


class ToolAnnotations(mcp_types.ToolAnnotations, extra="allow"):
    """Hints about a tool, for the `annotations` of `tool`.

    Each hint can be given in the protocol's spelling, as below, or in Python's, as in
    `read_only_hint`.

    Attributes:
        title: A name to show to people.
        readOnlyHint: The tool changes nothing.
        destructiveHint: The tool may delete or overwrite data.
        idempotentHint: Repeating a call has no further effect.
        openWorldHint: The tool reaches outside systems, such as the web.
        maxResultSizeChars: The tool's own limit on the size of a result that a model is given
            whole, in characters.
    """

    if TYPE_CHECKING:

        def __init__(self, **hints: bool | int | str | None) -> None: ...


@attrs.frozen
class SdkMcpTool(Generic[Arguments]):
    """An in-process tool. Make one with `tool`, and serve it with `create_sdk_mcp_server`.

    Attributes:
        name: The tool's name on its server.
        description: What a model is told about the tool.
        input_schema: The tool's parameters, in one of the forms that `tool` takes.
        handler: The function that runs a call.
        annotations: Hints about the tool, if any.
    """

    name: str
    description: str
    input_schema: type | Mapping[str, Any]
    handler: Handler[Arguments]
    annotations: mcp_types.ToolAnnotations | Mapping[str, Any] | None = None


def tool(
    name: str,
    description: str,
    input_schema: type | Mapping[str, Any],
    annotations: mcp_types.ToolAnnotations | Mapping[str, Any] | None = None,
) -> Callable[[Handler], SdkMcpTool]:
    """Return a decorator that makes an in-process tool of an async function.

    The function takes one dict of arguments, which have been checked against the schema. It returns
    a string, or `{"content": [...], "is_error": ...}`. If it raises, the caller gets an error
    result with the exception's text. It runs on the host's event loop, with its caller's context
    variables, so it must not block.

    The schema's patterns are matched off the event loop, and a call is refused if they take more
    than one second of CPU time. Only `patternProperties` under `unevaluatedProperties` has no such
    limit.

    Args:
        name: The tool's name. Callers see it as `mcp__<server>__<name>`.
        description: What a model is told about the tool.
        input_schema: A JSON Schema of type `object`, a `TypedDict`, or a dict from parameter names
            to types. In such a dict every parameter is required. `Annotated[str, "text"]` gives a
            parameter a description.
        annotations: A `ToolAnnotations`, or a dict of the same hints.

    Returns:
        A decorator, which returns an `SdkMcpTool`.

    Example:
        @tool("add", "Add two numbers.", {"a": int, "b": int})
        async def add(arguments):
            return str(arguments["a"] + arguments["b"])
    """
    return lambda handler: SdkMcpTool(name, description, input_schema, handler, annotations)


def create_sdk_mcp_server(
    name: str,
    version: str = "1.0.0",
    tools: Sequence[SdkMcpTool] | None = None,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Return an entry for `mcp_servers` that serves `tools` in the host's own process.

    Args:
        name: The name that the server reports. Its tools are named after the entry's key in
            `mcp_servers`.
        version: The version that the server reports.
        tools: Tools made with `tool`.
        timeout: The deadline of one call, in milliseconds. By default the host's `tool_timeout`
            applies.

    Raises:
        ConfigError: A tool was not made with `tool`, two tools have the same name, or an
            `input_schema` cannot be used.

    Example:
        options = HostOptions(mcp_servers={"maths": create_sdk_mcp_server("maths", tools=[add])})
        async with open_host(options) as host:
            result = await host.call_tool("mcp__maths__add", {"a": 1, "b": 2})
    """
    entry = {"type": "sdk", "name": name, "instance": ToolServer(name, version, tools or ())}
    return entry if timeout is None else entry | {"timeout": timeout}


class ToolServer(LocalServer):
    """Serves a list of `SdkMcpTool`. Each request runs in its own task, and can be cancelled."""

    def __init__(self, name: str, version: str, tools: Sequence[SdkMcpTool]) -> None:
        self._info = {"name": name, "version": version}
        self._set_tools(tools)

    def _set_tools(self, tools: Sequence[SdkMcpTool]) -> None:
        if not all(isinstance(tool, SdkMcpTool) for tool in tools):
            raise ConfigError(f"server {self._info['name']!r}: each tool must be made with @tool")
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise ConfigError(f"server {self._info['name']!r} has two tools of the same name")
        entries = {tool.name: _entry(tool) for tool in tools}
        self._entries = {name: _as_listed(entry) for name, entry in entries.items()}
        self._checkers = {name: _checker(entry) for name, entry in entries.items()}

    async def _serve(
        self, incoming: trio.MemoryReceiveChannel[Incoming], send: Callable[[JsonObject], None]
    ) -> None:
        """Answer each request of one connection in a task of its own, in the sender's context."""
        running: dict[object, trio.CancelScope] = {}

        async def respond(request: JsonObject) -> None:
            with running[request["id"]]:
                result = await self._answer(request["method"], request.get("params", {}), send)
                missing = {"code": METHOD_NOT_FOUND, "message": "Method not found"}
                outcome = {"error": missing} if result is None else {"result": result}
                send({"jsonrpc": "2.0", "id": request["id"], **outcome})
            del running[request["id"]]

        async with trio.open_nursery() as nursery:
            async for message in incoming:
                if "id" in message:
                    running[message["id"]] = trio.CancelScope()
                    message.context.run(nursery.start_soon, respond, message)
                elif message["method"] == "notifications/cancelled":
                    if scope := running.get(message["params"]["requestId"]):
                        scope.cancel()
            nursery.cancel_scope.cancel()

    async def _answer(
        self, method: str, params: JsonObject, send: Callable[[JsonObject], None]
    ) -> JsonObject | None:
        """Return the result of a request, or `None` if the method is unknown."""
        if method == "initialize":
            return {
                "protocolVersion": LATEST_HANDSHAKE_VERSION,
                "capabilities": {"tools": {}},
                "serverInfo": self._info,
            }
        if method == "tools/list":
            return {"tools": list(self._entries.values())}
        if method != "tools/call":
            return None
        name, arguments = params["name"], params.get("arguments", {})
        if name not in self._tools:
            return _error_result(f"There is no tool named {name!r}")
        try:
            if problem := await self._checkers[name].problem(arguments):
                return _error_result(problem)
            pending = on_callers_loop(self._tools[name].handler)(arguments)
            if not inspect.isawaitable(pending):
                return _error_result(f"Tool {name!r} must be an async function")
            result = await pending
            content = {"content": result} if isinstance(result, str | list) else result
            copy: JsonObject = json.loads(
                pydantic_core.to_json(content, by_alias=True, inf_nan_mode="null")
            )
        except Exception as raised:
            # An exception group's own text would not say what went wrong.
            error = next(leaves_of(raised))
            # Log where the tool failed, but not the message, which may hold a secret.
            frames = "".join(traceback.format_tb(error.__traceback__, limit=-3)).rstrip()
            logger.warning("tool %r raised %s:\n%s", name, type(error).__name__, frames)
            return _error_result(str(error) or type(error).__name__)
        return copy if isinstance(copy, dict) else {"content": copy}


def _error_result(text: str) -> JsonObject:
    return {"content": to_utf8(text).decode(), "isError": True}


def _entry(tool: SdkMcpTool) -> JsonObject:
    """Return the tool's entry for `tools/list`."""
    hints = tool.annotations or {}
    if isinstance(hints, Mapping):
        hints = ToolAnnotations(**hints)
    annotations = hints.model_dump(by_alias=True, exclude_none=True)
    limits = [annotations.pop(key) for key in _SIZE_LIMIT if key in annotations]
    return {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": json_schema_for(tool.name, tool.input_schema),
        "annotations": annotations,
        "_meta": {"anthropic/maxResultSizeChars": limits[0]} if limits else {},
    }


def _as_listed(entry: JsonObject) -> JsonObject:
    """Copy an entry as a transport would deliver it. A schema may hold a date, or infinity."""
    try:
        listed: JsonObject = json.loads(json.dumps(as_json(entry)))
    except ValueError as error:
        raise ConfigError(f"tool {entry['name']!r} has a value that is not JSON: {error}") from None
    return listed


def _checker(entry: JsonObject) -> "Checker":
    from .._tools.validation import Checker  # Imported late: it is slow to load.

    return Checker(entry["inputSchema"])
