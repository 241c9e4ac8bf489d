"""A pattern that backtracks for ever costs its own call, and no deadline."""

import contextlib

import pytest
import trio

from tests.agent.test_structured_output import answer, shaped
from tests.support.agents import constant, converse
from trio_mcp_host import HostOptions, open_host
from trio_mcp_host._tools import validation
from trio_mcp_host.testing import FakeServer

ENDLESS = r"^(?!-)(a|a)+(\w+\s?)*$"
NEAR_MISS = "a" * 60 + "!"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@contextlib.asynccontextmanager
async def checking(schema):
    """Gives a function that calls a tool of this schema, and returns why it refused, if it did."""

    async def problem(arguments):
        result = await host.call_tool("mcp__s__t", arguments)
        return result.content[0].text if result.is_error else None

    server = FakeServer([constant("t", schema={"type": "object", "properties": {}} | schema)])
    async with open_host(HostOptions(mcp_servers={"s": server})) as host:
        yield problem


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"a": {"pattern": ENDLESS}}}, {"a": NEAR_MISS}),
        ({"properties": {"a": {"pattern": r"^(\w+\s?)*$"}}}, {"a": NEAR_MISS}),
        ({"propertyNames": {"pattern": ENDLESS}}, {NEAR_MISS: 1}),
        ({"patternProperties": {ENDLESS: {}}}, {NEAR_MISS: 1}),
        ({"additionalProperties": False, "patternProperties": {ENDLESS: {}}}, {NEAR_MISS: 1}),
        (
            {"$schema": DRAFT_7, "properties": {"a": {"pattern": ENDLESS}, "b": {"$ref": "#"}}},
            {"b": {"a": NEAR_MISS}},
        ),
    ],
)
async def test_a_near_miss_is_refused(monkeypatch, schema, arguments):
    monkeypatch.setattr(validation, "IN_THREAD", 0.01)
    async with checking(schema) as problem:
        assert NEAR_MISS in await problem(arguments)


async def test_other_tasks_run_meanwhile_and_the_check_can_be_cancelled():
    schema = {"properties": {"a": {"pattern": ENDLESS}}}
    answers = []

    async def check(text):
        answers.append(await problem({"a": text}))

    async with checking(schema) as problem, trio.open_nursery() as nursery:
        nursery.start_soon(check, NEAR_MISS)
        await trio.sleep(0.01)
        await check("aa word")
        nursery.cancel_scope.cancel()
    assert answers == [None]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"id": "é", "x-a": 1}, None),
        ({"id": "1"}, "at $.id: '1' does not match"),
        ({"x-a": "1"}, "is not of type 'integer'"),
        ({"other": 1}, "'other' was unexpected"),
    ],
)
async def test_patterns_are_still_enforced(arguments, problem):
    schema = {
        "properties": {"id": {"pattern": r"^\p{L}$"}},
        "patternProperties": {"^x-": {"type": "integer"}},
        "additionalProperties": False,
    }
    async with checking(schema) as problem_with:
        found = await problem_with(arguments)
    assert problem in found if problem else found is None


async def test_a_near_miss_in_structured_output_is_sent_back_to_the_model(monkeypatch):
    monkeypatch.setattr(validation, "IN_THREAD", 0.01)
    schema = {"type": "string", "pattern": r"^(a|aa|a?a)+$"}
    run = await converse(answer(value="a" * 26 + "!"), answer(value="a"), **shaped(schema))
    assert ("took too long" in run.texts[0], run.result.structured_output) == (True, "a")
