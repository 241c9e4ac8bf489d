"""Python functions as a server that runs in the host's own process."""

import inspect
import json
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Literal,
    NotRequired,
    Required,
    TypeAlias,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import attrs
import mcp_types
import pydantic
import pydantic_core
import trio
from mcp_types.version import LATEST_HANDSHAKE_VERSION
from typing_extensions import ReadOnly, TypedDict, TypeVar, is_typeddict

from .._concurrency import leaves_of, on_callers_loop
from .._errors import ConfigError
from .._json import JsonObject, to_utf8
from .._jsonrpc.codes import METHOD_NOT_FOUND
from .._transports.in_process import Incoming, LocalServer

if TYPE_CHECKING:
    from .._tools.validation import Checker

logger = logging.getLogger("trio_mcp_host")

Arguments = TypeVar("Arguments", default=Any)
Handler: TypeAlias = Callable[[Arguments], Awaitable[Mapping[str, Any] | str]]

_typed_dict: Any = TypedDict
_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_SIZE_LIMIT = ("maxResultSizeChars", "max_result_size_chars")


class ToolAnnotations(mcp_types.ToolAnnotations, extra="allow"):
    """A tool's hints, in either spelling, and its own output limit as `maxResultSizeChars`."""

    if TYPE_CHECKING:

        def __init__(self, **hints: bool | int | str | None) -> None: ...


@attrs.frozen
class SdkMcpTool(Generic[Arguments]):
    """What `tool` makes of a function."""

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
    """Make a tool of an async function that takes a dict of arguments.

    `input_schema` is a JSON Schema, a `TypedDict`, or a dict of names to types, all required. The
    function returns text, or `{"content": [...], "is_error": ...}`. If it raises, the caller gets
    an error result with the exception's text.
    """
    return lambda handler: SdkMcpTool(name, description, input_schema, handler, annotations)


def create_sdk_mcp_server(
    name: str,
    version: str = "1.0.0",
    tools: Sequence[SdkMcpTool] | None = None,
    timeout: float | None = None,
) -> dict[str, Any]:
    """An entry for `mcp_servers` that serves `tools`. `timeout` is in milliseconds a call."""
    entry = {"type": "sdk", "name": name, "instance": ToolServer(name, version, tools or ())}
    return entry if timeout is None else entry | {"timeout": timeout}


class ToolServer(LocalServer):
    def __init__(self, name: str, version: str, tools: Sequence[SdkMcpTool]) -> None:
        self._info = {"name": name, "version": version}
        self._set_tools(tools)

    def _set_tools(self, tools: Sequence[SdkMcpTool]) -> None:
        if not all(isinstance(tool, SdkMcpTool) for tool in tools):
            raise ConfigError(f"server {self._info['name']!r}: each tool must be made with @tool")
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise ConfigError(f"server {self._info['name']!r} has two tools of the same name")
        self._entries = {tool.name: _entry(tool) for tool in tools}
        self._checkers = {name: _checker(entry) for name, entry in self._entries.items()}

    async def _serve(
        self, incoming: trio.MemoryReceiveChannel[Incoming], send: Callable[[JsonObject], None]
    ) -> None:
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
            return _failure(f"There is no tool named {name!r}")
        try:
            if problem := await self._checkers[name].problem(arguments):
                return _failure(problem)
            pending = on_callers_loop(self._tools[name].handler)(arguments)
            if not inspect.isawaitable(pending):
                return _failure(f"Tool {name!r} must be an async function")
            result = await pending
            content = {"content": result} if isinstance(result, str | list) else result
            copy: JsonObject = json.loads(
                pydantic_core.to_json(content, by_alias=True, inf_nan_mode="null")
            )
        except Exception as raised:
            error = next(leaves_of(raised))  # A nursery's own text says nothing.
            # Its author needs to hear of it, but the text may hold a secret.
            frames = "".join(traceback.format_tb(error.__traceback__, limit=-3)).rstrip()
            logger.warning("tool %r raised %s:\n%s", name, type(error).__name__, frames)
            return _failure(str(error) or type(error).__name__)
        return copy if isinstance(copy, dict) else {"content": copy}


def _failure(text: str) -> JsonObject:
    return {"content": to_utf8(text).decode(), "isError": True}


def _entry(tool: SdkMcpTool) -> JsonObject:
    hints = tool.annotations or {}
    if isinstance(hints, Mapping):
        hints = ToolAnnotations(**hints)
    annotations = hints.model_dump(by_alias=True, exclude_none=True)
    limits = [annotations.pop(key) for key in _SIZE_LIMIT if key in annotations]
    return {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": _schema(tool),
        "annotations": annotations,
        "_meta": {"anthropic/maxResultSizeChars": limits[0]} if limits else {},
    }


def _schema(tool: SdkMcpTool) -> JsonObject:
    given = tool.input_schema
    if isinstance(given, Mapping) and given.get("type") == "object":
        return dict(given)
    try:
        if isinstance(given, Mapping):
            kind = _typed_dict("Arguments", {name: _parameter(given[name]) for name in given})
        else:
            kind = _for_pydantic(given)
        schema = pydantic.TypeAdapter(kind).json_schema(schema_generator=_Plain)
        if schema.get("type", "object") != "object":
            raise TypeError("it must describe an object, such as {'text': str}")
    except (TypeError, NameError, RuntimeError) as error:  # Pydantic's own, and RecursionError.
        reason = str(error).partition("\n")[0].partition(". Set")[0]
        raise ConfigError(f"tool {tool.name!r}: its input_schema is not usable: {reason}") from None
    schema.pop("title", None)
    return schema


def _parameter(given: object) -> Any:
    """One value of a dict of parameters: a type, a JSON Schema, or a JSON type's name."""
    if isinstance(given, Mapping):
        return Annotated[Any, pydantic.WithJsonSchema(dict(given))]
    if given in _JSON_TYPES:
        return _parameter({"type": given})
    if isinstance(given, str | list):
        raise TypeError(f"{given!r} is not a type, and a JSON Schema needs 'type': 'object'")
    return _for_pydantic(given)


def _for_pydantic(kind: Any) -> Any:
    """Make `Annotated[str, "text"]` a description, and take `typing.TypedDict` on Python 3.11."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        notes = (pydantic.Field(description=n) if isinstance(n, str) else n for n in arguments[1:])
        return Annotated[_for_pydantic(arguments[0]), *notes]
    if origin in (Required, NotRequired, ReadOnly):
        return _for_pydantic(arguments[0])
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        fields = {name: _field(hints[name], name in kind.__required_keys__) for name in hints}
        return _typed_dict(kind.__name__, fields)
    if arguments and origin is not Literal:
        generic: Any = Union if origin is UnionType else origin
        return generic[tuple(map(_for_pydantic, arguments))]
    return kind


def _field(hint: Any, required: bool) -> Any:
    # `__required_keys__` does not see a marker in an annotation that is a string.
    inner = hint
    while (marker := get_origin(inner)) in (Annotated, ReadOnly):
        inner = get_args(inner)[0]
    optional = marker is NotRequired or not (required or marker is Required)
    return NotRequired[_for_pydantic(hint)] if optional else _for_pydantic(hint)


class _Plain(pydantic.json_schema.GenerateJsonSchema):
    """Titles only cost tokens, and a model reads a nested object best where it is used."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def generate_inner(self, schema: Any) -> JsonObject:
        if schema.get("type") != "typed-dict" or schema["cls"].__module__ != __name__:
            return super().generate_inner(schema)
        # One of `_for_pydantic`'s copies, so nothing else refers to it.
        inline: Any = {key: value for key, value in schema.items() if key != "ref"}
        return {k: v for k, v in super().generate_inner(inline).items() if k != "title"}


def _checker(entry: JsonObject) -> "Checker":
    from .._tools.validation import Checker  # Only programs with in-process tools pay for it.

    return Checker(entry["inputSchema"])
