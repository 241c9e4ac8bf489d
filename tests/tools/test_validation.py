"""A pattern that backtracks for ever costs its own call, and no deadline."""

import pytest
import trio

from tests.agent.test_structured_output import answer, shaped
from tests.support.agents import converse
from trio_mcp_host._tools import validation
from trio_mcp_host._tools.validation import Checker

ENDLESS = r"^(?!-)(a|a)+(\w+\s?)*$"
NEAR_MISS = "a" * 60 + "!"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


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
    assert NEAR_MISS in await Checker(schema).problem(arguments)


async def test_other_tasks_run_meanwhile_and_the_check_can_be_cancelled():
    checker = Checker({"properties": {"a": {"pattern": ENDLESS}}})
    answers = []

    async def check(text):
        answers.append(await checker.problem({"a": text}))

    async with trio.open_nursery() as nursery:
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
    found = await Checker(schema).problem(arguments)
    assert problem in found if problem else found is None


async def test_a_near_miss_in_structured_output_is_sent_back_to_the_model(monkeypatch):
    monkeypatch.setattr(validation, "IN_THREAD", 0.01)
    schema = {"type": "string", "pattern": r"^(a|aa|a?a)+$"}
    run = await converse(answer(value="a" * 26 + "!"), answer(value="a"), **shaped(schema))
    assert ("took too long" in run.texts[0], run.result.structured_output) == (True, "a")
