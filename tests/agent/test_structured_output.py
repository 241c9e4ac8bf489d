"""`output_format` and `structured_output`."""

import json

import pydantic
import pytest

from tests.support.agents import constant, converse
from tests.support.model_api import call, mock_api
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    ConfigError,
    HookMatcher,
    SqliteSessionStore,
    query,
)
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call


class Item(pydantic.BaseModel):
    name: str = pydantic.Field(pattern="^[a-z]+$")
    count: int = pydantic.Field(ge=1)


class Order(pydantic.BaseModel):
    items: list[Item]


ORDER = {"items": [{"name": "tea", "count": 2}]}


def shaped(schema):
    return {"output_format": {"type": "json_schema", "schema": schema}}


def answer(**arguments):
    return tool_call("StructuredOutput", **arguments)


AN_ORDER = shaped(Order.model_json_schema())


@pytest.mark.parametrize("name", ["sonnet", "openai:llama", "openai-responses:gpt-6"])
async def test_on_every_api_beside_tools_and_over_two_prompts(name):
    wrong = call("StructuredOutput", items=[{"name": "Tea", "count": 0}])
    right = call("StructuredOutput", ORDER)
    script = [call("ToolSearch", query="stock"), call("mcp__s__stock"), "Tea.", wrong, right, right]
    servers = {"mcp_servers": {"s": FakeServer([constant("stock")])}, "allowed_tools": ["mcp__s"]}
    async with (
        mock_api(script) as api,
        AgentClient(AgentOptions(model=name, env=api.env, **servers, **AN_ORDER)) as client,
    ):
        for turns in (5, 1):
            await client.query("Order tea.")
            *_, result = [message async for message in client.receive_response()]
            assert (result.subtype, result.num_turns) == ("success", turns)
            assert result.structured_output == json.loads(result.result) == ORDER
    assert (api.refusals, api.apis["/v1/responses"].dropped) == ([], [])
    assert "Now call the StructuredOutput tool" in json.dumps(api.requests[3])
    assert "$.items[0].count: 0 is less than the minimum of 1" in json.dumps(api.requests[4])


@pytest.mark.parametrize(
    ("turn", "cause"), [(answer(items="no way"), "not of type 'array'"), ("Tea.", "did not call")]
)
async def test_the_model_is_asked_five_times(turn, cause):
    seen = await converse(*[turn] * 9, **AN_ORDER)
    assert (seen.error.subtype, seen.result.num_turns) == ("error_max_structured_output_retries", 5)
    assert cause in str(seen.error)
    assert seen.result.structured_output is None


@pytest.mark.parametrize(
    "turn",
    [
        json.dumps(ORDER),
        f"```json\n{json.dumps(ORDER)}\n```\n",
        answer(items='[{"name": "tea", "count": "2"}]'),
    ],
)
async def test_an_answer_with_one_clear_meaning_is_taken(turn):
    result = (await converse(turn, **AN_ORDER)).result
    assert (result.structured_output, result.num_turns) == (ORDER, 1)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (pydantic.TypeAdapter(list[Item]).json_schema(), ORDER["items"]),
        ({"type": "boolean"}, False),
        ({"type": ["string", "null"]}, None),
    ],
)
async def test_an_answer_need_not_be_an_object(schema, value):
    result = (await converse(answer(), answer(value=value), **shaped(schema))).result
    assert (result.subtype, result.structured_output, result.num_turns) == ("success", value, 2)


async def test_references_still_hold_in_an_answer_that_is_no_object():
    pair = {"a": {"type": "integer"}, "b": {"$ref": "#/items/properties/a"}, "c": {"$ref": "#"}}
    schema = {"type": "array", "items": {"type": "object", "properties": pair}}
    run = await converse(answer(value=[]), **shaped(schema))
    offered = run.model.requests[0].tools[-1]["input_schema"]["properties"]["value"]
    _, b, c = offered["items"]["properties"].values()
    assert (b, c["type"]) == ({"type": "integer"}, "array")


async def test_calls_beside_the_answer_run_too():
    servers = {"mcp_servers": {"s": FakeServer([constant("t")])}, "allowed_tools": ["mcp__s"]}
    seen = await converse([answer(**ORDER), tool_call("mcp__s__t")], **servers, **AN_ORDER)
    assert (seen.texts[1], seen.result.structured_output) == ("ok", ORDER)


async def test_a_stop_hook_can_send_an_answer_back():
    async def review(said, call_id, context):
        return {} if said["stop_hook_active"] else {"decision": "block", "reason": "Order more."}

    hooks = {"Stop": [HookMatcher(hooks=[review])]}
    turns = answer(items=[]), tool_call("none"), answer(**ORDER)
    assert (await converse(*turns, hooks=hooks, **AN_ORDER)).result.structured_output == ORDER


async def test_a_resumed_conversation_can_gain_change_and_lose_its_format(tmp_path):
    steps = [
        ({}, "Hello.", None),
        (AN_ORDER, call("StructuredOutput", ORDER), ORDER),
        (shaped({"type": "integer"}), call("StructuredOutput", value=3), 3),
        ({}, "Bye.", None),
    ]
    stored = {"session_store": SqliteSessionStore(tmp_path / "db"), "resume": None}
    async with mock_api([turn for _, turn, _ in steps]) as api:
        for given, _, expected in steps:
            options = AgentOptions(env=api.env, **stored, **given)
            *_, result = [message async for message in query(prompt="Go.", options=options)]
            stored["resume"] = result.session_id
            assert result.structured_output == expected
    assert api.refusals == []
    for body, news in zip(api.requests[1:], ("through Struc", "integer", "is gone"), strict=True):
        assert news in json.dumps(body["messages"][-2:])


async def test_the_format_outlasts_a_compaction():
    model = ScriptedModel([answer(**ORDER), "A summary.", answer(**ORDER)])
    async with AgentClient(AgentOptions(model=model, **AN_ORDER)) as client:
        for prompt in ("Go.", "/compact", "Again."):
            await client.query(prompt)
            *_, result = [message async for message in client.receive_response()]
    assert result.structured_output == ORDER
    assert "StructuredOutput" in [tool["name"] for tool in model.requests[-1].tools]


async def test_without_the_option_there_is_no_such_tool():
    seen = await converse(answer(**ORDER))
    assert "StructuredOutput" not in seen.offered(0)
    assert (seen.errors, seen.result.structured_output) == ([True], None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output_format": Order}, "must be like"),
        ({"output_format": Order.model_json_schema()}, "must be like"),
        (shaped({"type": "object", "properties": {"a": {"type": "int"}}}), r"properties\.a\.type"),
        (shaped({"enum": {1}}), "not JSON"),
        (shaped({"items": {"$ref": "#/$defs/Gone"}}), "Gone' is not in the schema"),
        (shaped({"$ref": "other.json"}), "not in the schema"),
    ],
)
async def test_a_bad_format_is_named(options, cause):
    with pytest.raises(ConfigError, match=cause):
        await converse(**options)
