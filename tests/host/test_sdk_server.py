"""`tool` and `create_sdk_mcp_server`, and servers of the `mcp` package, run in process."""

import contextlib
import datetime
import enum
from typing import Annotated, Literal, NotRequired, Optional, Required, TypedDict

import mcp_types
import pydantic
import pytest
import trio
import typing_extensions
from mcp.server import Server
from mcp.server.mcpserver import Context, MCPServer

from trio_mcp_host import (
    CallTimeoutError,
    ConfigError,
    HostOptions,
    SdkMcpTool,
    ToolAnnotations,
    create_sdk_mcp_server,
    open_host,
    tool,
)

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


async def echo(arguments):
    return arguments


def serving(handler=echo, schema=None, annotations=None, **options):
    """A host with the one tool `mcp__s__t`."""
    made = tool("t", "A tool.", {} if schema is None else schema, annotations)(handler)
    return hosting(create_sdk_mcp_server("s", tools=[made], **options))


def hosting(entry):
    return open_host(HostOptions(mcp_servers={"s": entry}))


def wrapping(instance):
    return hosting({"type": "sdk", "name": "s", "instance": instance})


async def listed(**options):
    async with serving(**options) as host:
        return host.tools["mcp__s__t"]


async def called(handler=echo, schema=None, **arguments):
    async with serving(handler, schema) as host:
        return await host.call_tool("mcp__s__t", arguments)


def texts(result):
    return [block.text for block in result.content]


def object_of(properties, required=None):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


# Schemas


class Point(TypedDict):
    x: int
    label: NotRequired[Annotated[str, "A name"]]


POINT = object_of({"x": INTEGER, "label": STRING | {"description": "A name"}}, ["x"])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (str, STRING),
        (int, INTEGER),
        (float, {"type": "number"}),
        (bool, {"type": "boolean"}),
        (list, {"type": "array", "items": {}}),
        (list[int], {"type": "array", "items": INTEGER}),
        (dict, {"type": "object", "additionalProperties": True}),
        (dict[str, Point], {"type": "object", "additionalProperties": POINT}),
        (Annotated[int, "How many"], INTEGER | {"description": "How many"}),
        (Annotated[int, pydantic.Field(ge=1)], INTEGER | {"minimum": 1}),
        (
            list[Annotated[str, "A tag"]],
            {"type": "array", "items": STRING | {"description": "A tag"}},
        ),
        (int | str, {"anyOf": [INTEGER, STRING]}),
        (Optional[int], {"anyOf": [INTEGER, {"type": "null"}]}),  # noqa: UP045
        (Point, POINT),
        (list[Point], {"type": "array", "items": POINT}),
        (Point | None, {"anyOf": [POINT, {"type": "null"}]}),
        (Literal["a", "b"], STRING | {"enum": ["a", "b"]}),
        (datetime.date, STRING | {"format": "date"}),
        ({"type": "integer", "maximum": 3}, INTEGER | {"maximum": 3}),
        ("integer", INTEGER),
    ],
)
async def test_a_dict_of_types(kind, expected):
    assert (await listed(schema={"p": kind})).input_schema == object_of({"p": expected})


class Loose(TypedDict, total=False):
    a: int
    b: Required[int]


class Strict(Loose):
    c: int


class Quoted(TypedDict):
    a: "NotRequired[int]"
    b: "Annotated[NotRequired[int], 'Bee']"
    c: "int"


class Backported(typing_extensions.TypedDict):
    a: typing_extensions.ReadOnly[NotRequired[int]]
    b: typing_extensions.ReadOnly[int]


class Line(TypedDict):
    start: Point
    end: Point


class Form(pydantic.BaseModel):
    a: int


A_B = {"a": INTEGER, "b": INTEGER}
RAW = {"type": "object", "properties": {"a": {"enum": [1]}}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({}, object_of({})),
        (RAW, RAW),
        ({"type": "object"}, {"type": "object"}),
        ({"type": str, "title": str}, object_of({"type": STRING, "title": STRING})),
        ({"type": "string", "a": "integer"}, object_of({"type": STRING, "a": INTEGER})),
        ({"_a": int, "b-c": int}, object_of({"_a": INTEGER, "b-c": INTEGER})),
        (Point, POINT),
        (Line, object_of({"start": POINT, "end": POINT})),
        (Loose, object_of(A_B, ["b"])),
        (Strict, object_of(A_B | {"c": INTEGER}, ["b", "c"])),
        (Quoted, object_of(A_B | {"b": INTEGER | {"description": "Bee"}, "c": INTEGER}, ["c"])),
        (Backported, object_of(A_B, ["b"])),
        (Form, object_of({"a": INTEGER})),
    ],
)
async def test_whole_schemas(schema, expected):
    assert (await listed(schema=schema)).input_schema == expected


class Opaque:
    pass


class Tree(TypedDict):
    children: "list[Tree]"


class Dangling(TypedDict):
    a: "Undefined"  # noqa: F821


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"a": Opaque}, "Opaque"),
        ({"a": "the city"}, "'the city' is not a type"),
        ({"properties": {"a": STRING}, "required": ["a"]}, "needs 'type': 'object'"),
        (str, "must describe an object"),
        (Dangling, "Undefined"),
        (Tree, "recursion"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_at_once(schema, cause):
    with pytest.raises(ConfigError, match=f"tool 't': its input_schema is not usable: .*{cause}"):
        create_sdk_mcp_server("s", tools=[tool("t", "", schema)(echo)])


@pytest.mark.parametrize(
    ("tools", "cause"),
    [([echo], "made with @tool"), ([tool("t", "", {})(echo)] * 2, "two tools of the same name")],
)
def test_bad_tools_are_refused_at_once(tools, cause):
    with pytest.raises(ConfigError, match=f"server 's'.*{cause}"):
        create_sdk_mcp_server("s", tools=tools)


async def test_a_tool_keeps_its_handler_and_its_class_takes_a_parameter():
    made = SdkMcpTool[Point]("t", "", Point, echo)
    assert made == tool("t", "", Point)(echo)
    assert await made.handler({"x": 1}) == {"x": 1}


# Calls


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("schema", "arguments", "problem"),
    [
        ({"a": int}, {}, "at $: 'a' is a required property"),
        ({"a": int}, {"a": "1"}, "at $.a: '1' is not of type 'integer'"),
        ({"a": list[Point]}, {"a": [{"x": None}]}, "at $.a[0].x: None is not of type 'integer'"),
        ({"a": Colour}, {"a": "blue"}, "at $.a: 'blue' is not one of ['red']"),
        (RAW, {"b": 1}, "'b' was unexpected"),
    ],
)
async def test_bad_arguments_never_reach_the_handler(schema, arguments, problem):
    seen = []

    async def handler(arguments):
        seen.append(arguments)

    result = await called(handler, schema, **arguments)
    assert result.is_error
    assert problem in result.content[0].text
    assert seen == []


async def test_the_handler_gets_its_own_copy_of_plain_arguments():
    async def handler(arguments):
        arguments["points"].append("mine")
        return repr(arguments)

    points = [{"x": 1}]
    result = await called(handler, {"points": list[Point], "n": float}, points=points, n=2)
    assert texts(result) == ["{'points': [{'x': 1}, 'mine'], 'n': 2}"]
    assert points == [{"x": 1}]


HELLO = {"type": "text", "text": "hello"}


@pytest.mark.parametrize(
    ("value", "expected", "is_error"),
    [
        ({"content": [HELLO, HELLO]}, ["hello", "hello"], False),
        ({"content": [HELLO], "is_error": True}, ["hello"], True),
        ({"content": [HELLO], "isError": True}, ["hello"], True),
        ({"content": []}, [], False),
        (None, [], False),
        ("hello", ["hello"], False),
        (0, ["0"], False),
        ([HELLO], ["hello"], False),
        ({"day": datetime.date(2020, 1, 2)}, ['{"day": "2020-01-02"}'], False),
        ({"content": [mcp_types.TextContent(text="hello")]}, ["hello"], False),
        (mcp_types.CallToolResult(content=[HELLO], is_error=True), ["hello"], True),
    ],
)
async def test_result_forms(value, expected, is_error):
    async def handler(arguments):
        return value

    result = await called(handler)
    assert (texts(result), result.is_error) == (expected, is_error)


async def test_other_content_arrives_whole():
    content = [
        {"type": "image", "data": "aGk=", "mimeType": "image/png"},
        {"type": "resource_link", "name": "a", "uri": "file:///a"},
        {"type": "resource", "resource": {"uri": "file:///a", "blob": "aGk="}},
    ]
    result = await called(content=content, structuredContent={"n": 1})
    assert result.model_dump(by_alias=True, exclude_none=True)["content"] == content
    assert result.structured_content == {"n": 1}


async def raises(arguments):
    raise ValueError("no such city")


async def raises_silently(arguments):
    raise TimeoutError


async def raises_in_a_nursery(arguments):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(raises, arguments)


async def returns_an_object(arguments):
    return {"content": [Opaque()]}


@pytest.mark.parametrize(
    ("handler", "text"),
    [
        (raises, "no such city"),
        (raises_silently, "TimeoutError"),
        (raises_in_a_nursery, "no such city"),
        (returns_an_object, "Opaque"),
        (lambda arguments: "hello", "must be an async function"),
    ],
)
async def test_a_handlers_fault_costs_one_call(handler, text):
    async with serving(handler) as host:
        result = await host.call_tool("mcp__s__t")
        assert host.servers["s"].status == "connected"
    assert result.is_error
    assert text in result.content[0].text


# What a server and a tool say of themselves


async def test_a_server_without_tools_connects_under_its_name_and_version():
    async with hosting(create_sdk_mcp_server("calculator", "2.1")) as host:
        assert host.servers["s"].server_info == {"name": "calculator", "version": "2.1"}
        assert host.tools == {}


@pytest.mark.parametrize(
    "annotations",
    [
        ToolAnnotations(readOnlyHint=True, openWorldHint=False),
        ToolAnnotations(read_only_hint=True, open_world_hint=False),
        mcp_types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
        {"readOnlyHint": True, "open_world_hint": False},
    ],
)
async def test_annotations_in_any_spelling(annotations):
    info = await listed(annotations=annotations)
    assert info.annotations == {"readOnlyHint": True, "openWorldHint": False}
    assert info.read_only


@pytest.mark.parametrize("key", ["maxResultSizeChars", "max_result_size_chars"])
async def test_a_size_limit_travels_in_meta(key):
    info = await listed(annotations=ToolAnnotations(**{key: 9000}))
    assert (info.meta, info.annotations) == ({"anthropic/maxResultSizeChars": 9000}, {})


# Time


class Sleeper:
    def __init__(self):
        self.ended = []

    async def __call__(self, arguments):
        try:
            await trio.sleep(arguments["seconds"])
            return "awake"
        finally:
            self.ended.append(trio.current_time())


async def test_timeout_is_in_milliseconds_and_cancels_the_handler(autojump_clock):
    sleeper = Sleeper()
    async with serving(sleeper, timeout=1500) as host:
        with pytest.raises(CallTimeoutError):
            await host.call_tool("mcp__s__t", {"seconds": 60})
        assert trio.current_time() == 1.5
        assert texts(await host.call_tool("mcp__s__t", {"seconds": 1})) == ["awake"]
        assert sleeper.ended == [1.5, 2.5]


async def test_cancelling_a_call_cancels_its_handler_alone(autojump_clock):
    sleeper = Sleeper()
    async with serving(sleeper) as host, trio.open_nursery() as nursery:
        nursery.start_soon(host.call_tool, "mcp__s__t", {"seconds": 4})
        with trio.move_on_after(1):
            await host.call_tool("mcp__s__t", {"seconds": 60})
    assert sleeper.ended == [1, 4]


async def test_no_handler_outlives_a_cancelled_host(autojump_clock):
    sleeper = Sleeper()
    with trio.move_on_after(1):
        async with serving(sleeper) as host:
            await host.call_tool("mcp__s__t", {"seconds": 60})
    assert sleeper.ended == [1]


async def test_one_server_serves_two_hosts_at_once():
    entry = create_sdk_mcp_server("s", tools=[tool("t", "", {})(echo)])
    async with hosting(entry) as first:
        async with hosting(entry) as second:
            assert texts(await second.call_tool("mcp__s__t", {"content": "two"})) == ["two"]
        assert texts(await first.call_tool("mcp__s__t", {"content": "one"})) == ["one"]


# Servers of the mcp package


async def test_an_mcp_server_object_serves_tools_resources_and_prompts():
    events = []

    @contextlib.asynccontextmanager
    async def lifespan(server):
        events.append("up")
        yield
        events.append("down")

    server = MCPServer("mine", lifespan=lifespan, log_level=None)

    @server.tool()
    async def add(a: int, b: int, context: Context) -> int:
        await context.report_progress(1, 2)
        return a + b

    @server.resource("note://one")
    async def note() -> str:
        return "A note."

    @server.prompt()
    async def greet(name: str) -> str:
        return f"Greet {name}."

    async def on_progress(progress, total, message):
        events.append((progress, total))

    async with wrapping(server) as host:
        result = await host.call_tool("mcp__s__add", {"a": 1, "b": 2}, on_progress=on_progress)
        assert result.structured_content == {"result": 3}
        assert (await host.read_resource("s", "note://one")).contents[0].text == "A note."
        prompt = await host.get_prompt("s", "greet", {"name": "them"})
        assert prompt.messages[0].content.text == "Greet them."
    assert events == ["up", (1, 2), "down"]


async def test_a_low_level_server_is_called_and_cancelled(autojump_clock):
    sleeper = Sleeper()

    async def list_tools(context, params):
        return mcp_types.ListToolsResult(tools=[{"name": "t", "inputSchema": {"type": "object"}}])

    async def call_tool(context, params):
        text = await sleeper(params.arguments)
        return mcp_types.CallToolResult(content=[{"type": "text", "text": text}])

    async with wrapping(Server("low", on_list_tools=list_tools, on_call_tool=call_tool)) as host:
        with trio.move_on_after(1):
            await host.call_tool("mcp__s__t", {"seconds": 60})
        assert texts(await host.call_tool("mcp__s__t", {"seconds": 1})) == ["awake"]
        assert sleeper.ended == [1, 2]


async def test_any_other_object_fails_alone():
    async with wrapping(Opaque()) as host:
        assert host.servers["s"].status == "failed"
        assert "use create_sdk_mcp_server" in host.servers["s"].error


@pytest.mark.parametrize("value", [object(), b"\xff", 10**5000], ids=["object", "bytes", "huge"])
def test_a_schema_that_has_no_json_form_is_refused(value):
    @tool("odd", "", {"type": "object", "properties": {"a": {"default": value}}})
    async def odd(arguments):
        return ""

    with pytest.raises(ConfigError, match=r"tool 'odd'.* not JSON"):
        create_sdk_mcp_server("s", tools=[odd])
