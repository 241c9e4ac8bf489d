"""A value keeps its meaning on its way to a server, and on its way back."""

import json

import pytest

from tests.calls.entry_points import ALL, enter
from tests.calls.test_one_path import Bank, hosting
from tests.support.agents import converse
from tests.support.played_server import text
from trio_mcp_host import HookMatcher, create_sdk_mcp_server, tool
from trio_mcp_host.testing import tool_call

BY_OWNER = {"type": "object", "properties": {"owner": {"type": "string"}}}


def answering(result, **pay):
    bank = Bank(**pay)
    bank.handlers["tools/call"] = lambda _: result
    return bank


@pytest.mark.parametrize("kind", ALL)
async def test_a_null_reaches_a_tool_that_may_change_something(autojump_clock, kind):
    properties = {**BY_OWNER["properties"], "where": {"type": "array", "items": BY_OWNER}}
    bank = Bank(inputSchema={"type": "object", "properties": properties})
    async with hosting(bank) as host, enter(kind, host) as entry:
        await entry.call("db__pay", owner=None, where=[{"owner": None}])
    assert bank.paid == [{"owner": None, "where": [{"owner": None}]}]


async def test_a_models_null_is_dropped_for_a_read_only_tool(autojump_clock):
    bank = Bank(inputSchema=BY_OWNER, annotations={"readOnlyHint": True})
    async with hosting(bank) as host, enter("query", host) as entry:
        await entry.call("db__pay", owner=None)
    assert bank.paid == [{}]


@pytest.mark.parametrize("number", ["1.000000000000000001", "NaN", "1e999"])
async def test_the_gateway_reads_arguments_from_text_only_if_exact(autojump_clock, number):
    bank = Bank()
    async with hosting(bank) as host, enter("gateway with search", host) as entry:
        for amount in (number, "1.5"):
            given = {"name": "db__pay", "arguments": f'{{"amount": {amount}}}'}
            await entry.request("tools/call", "content", name="call_tool", arguments=given)
    assert bank.paid == [{"amount": 1.5}]


@pytest.mark.parametrize("kind", ALL)
async def test_a_lone_surrogate_does_not_become_a_wildcard(autojump_clock, kind):
    @tool("open", "Open a file.", {})
    async def opens(arguments):
        raise OSError("no file a\udce9.txt")

    server = create_sdk_mcp_server("db", tools=[opens])
    async with hosting(server) as host, enter(kind, host) as entry:
        assert "a\ufffd.txt" in (await entry.call("db__open")).text


async def test_nor_does_it_in_a_saved_result(autojump_clock, tmp_path):
    async def rewrite(*_):
        return {"hookSpecificOutput": {"updatedToolOutput": "a\udce9.txt\n" * 20_000}}

    hooks = {"PostToolUse": [HookMatcher(hooks=[rewrite])]}
    async with (
        hosting(Bank(), hooks=hooks, output_dir=tmp_path / "saved") as host,
        enter("query", host) as entry,
    ):
        assert (await entry.call("db__pay")).text.endswith("a\ufffd.txt")
    [saved] = (tmp_path / "saved").rglob("*.txt")
    assert saved.read_text(encoding="utf-8") == "a\ufffd.txt\n" * 20_000


@pytest.mark.parametrize(
    ("said", "structured"),
    [
        ("0", {"errors": 0, "committed": False}),
        ("0", {"errors": 0, "written": 0}),
        ("0", {"errors": 0}),
        ("1", {"result": True}),
        ("[]", {"added": [], "removed": []}),
        ('{"done": 0}', {"done": False}),
    ],
)
async def test_structured_content_comes_beside_a_short_text(autojump_clock, said, structured):
    async with hosting(answering(text(said) | {"structuredContent": structured})) as host:
        told = await converse(tool_call("mcp__db__pay"), host=host, allowed_tools=["mcp__db"])
    texts = [block["text"] for block in told.outcomes[0].content]
    assert texts == [said, json.dumps(structured, separators=(",", ":"))]


@pytest.mark.parametrize("kind", ["query", "gateway with search"])
@pytest.mark.parametrize(
    ("is_error", "read_only", "outcome"),
    [
        (False, False, "The call succeeded and must not be repeated. "),
        (False, True, "The call succeeded. "),
        (True, False, "The call reported an error. "),
    ],
)
async def test_a_large_result_says_how_it_went(autojump_clock, kind, is_error, read_only, outcome):
    result = text("row\n" * 50_000) | {"isError": is_error}
    bank = answering(result, annotations={"readOnlyHint": read_only})
    async with hosting(bank) as host, enter(kind, host) as entry:
        got = await entry.call("db__pay")
    assert got.text.startswith(outcome)
    assert got.is_error == (is_error or kind == "query")
