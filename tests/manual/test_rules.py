"""The examples of the page on rules, hooks and approvals."""

import re
import shlex

import pytest

from tests.support.agents import Raw, converse
from tests.support.beside_the_shop import add_the_shop, run_program
from tests.support.manual import example
from tests.support.model_api import call, mock_api
from tests.support.shell import last_result
from trio_mcp_host.testing import tool_call


async def test_a_rule_allows_one_tool_and_the_callback_decides_the_other(monkeypatch):
    add_the_shop()
    orders = (call("mcp__shop__order", item="cups", number=number) for number in (500, 10))
    async with mock_api([call("mcp__shop__count_stock", item="cups"), *orders, "Done."]) as api:
        await run_program(example("rules.md", "Rules"), monkeypatch, api.env)
    assert list(map(last_result, api.requests[1:])) == [
        "We have 0 cups.",
        "ERROR Only orders of up to 10 are allowed.",
        "Ordered 10 cups.",
    ]


async def test_a_hook_blocks_a_large_order(monkeypatch):
    add_the_shop()
    printed = await run_program(example("rules.md", "Hooks"), monkeypatch)
    assert printed == "A PreToolUse hook blocked mcp__shop__order: Too many.\n"


@pytest.mark.parametrize("is_error", [False, True])
async def test_a_hook_redacts_results_and_errors(is_error):
    exec(example("rules.md", "After a call"), names := {})
    result = {"content": [{"type": "text", "text": "Card 4111111111111111."}], "isError": is_error}
    run = await converse(
        tool_call("mcp__db__card"),
        mcp_servers={"db": Raw([{"name": "card"}], result)},
        allowed_tools=["mcp__db"],
        hooks=names["options"].hooks,
    )
    assert (run.texts, run.errors) == (["Card [card]."], [is_error])


async def test_a_late_approval_runs_the_call_once(monkeypatch):
    program = example("rules.md", "Approvals that wait")
    terminal = example("rules.md", "Approvals that wait", "console")
    steps, ids = re.findall(r"^\$ python rent.py(.*)\n((?:[^$].*\n)*)", terminal, re.M), ""
    assert len(steps) == 3
    async with mock_api([call("mcp__bank__pay", euros=900), "The rent is paid."]) as api:
        for arguments, shown in steps:
            given = shlex.split(arguments.replace("SESSION CALL", ids))
            printed = await run_program(program, monkeypatch, api.env, given)
            ids = ids or " ".join(printed.split()[1:3])
            assert printed == shown.replace("SESSION CALL", ids)
    assert (last_result(api.requests[1]), api.refusals) == ("Paid.", [])


async def test_another_call_s_approval_or_a_refusal_runs_nothing(monkeypatch):
    program = example("rules.md", "Approvals that wait")
    async with mock_api([call("mcp__bank__pay", euros=900), "Not paid."]) as api:
        waiting = await run_program(program, monkeypatch, api.env)
        _, session, id, *_ = waiting.split()
        assert await run_program(program, monkeypatch, api.env, ["yes", session, "x"]) == waiting
        printed = await run_program(program, monkeypatch, api.env, ["no", session, id])
    assert printed == "Not paid.\n"
    assert last_result(api.requests[1]).startswith("ERROR")
