"""Only a finished answer is a success, and only a finished summary replaces the history."""

import pytest

from tests.support.agents import converse
from tests.support.claude import Claude, ask
from tests.support.model_api import Turn, call, mock_api
from trio_mcp_host import AgentClient, AgentOptions, ModelError
from trio_mcp_host.models import ModelReply, Price
from trio_mcp_host.testing import FakeServer, tool_call

every_api = pytest.mark.parametrize("model", ["sonnet", "openai:gpt-4o", "openai-responses:gpt-5"])
CUT = Turn("DELETE FROM orders", "max_tokens")


async def results(model, turns, prompts=("Go.",), **more):
    async with mock_api(turns) as api:
        async with AgentClient(AgentOptions(model=model, env=api.env, **more)) as client:
            found = [await ask(client, prompt) for prompt in prompts]
    assert api.refusals == []
    return found[-1], api.requests


def text(words, **more):
    return {"type": "text", "text": words, **more}


@every_api
async def test_an_answer_that_is_cut_off_is_continued_and_joined(model):
    result, requests = await results(model, [CUT, Turn(" WHERE", "max_tokens"), " id = 1"])
    assert (result.subtype, result.result) == ("success", "DELETE FROM orders WHERE id = 1")
    assert "Go on from exactly where it stopped" in str(requests[1])


@every_api
@pytest.mark.parametrize("reason", ["max_tokens", "server_timeout", "steered", "abort"])
async def test_an_answer_that_is_never_finished_is_an_error(model, reason):
    result, requests = await results(model, [Turn("DELETE FROM orders", reason)] * 9)
    assert (result.is_error, result.terminal_reason, len(requests)) == (True, "model_error", 4)
    assert ("DELETE" in result.result, reason in result.result) == (False, True)


@every_api
async def test_a_reply_that_stops_for_an_unknown_reason_is_not_used(model):
    server = FakeServer()
    turns = [Turn(call("mcp__s__echo", text="x"), "schema_enforcement_failed")]
    turns += [Turn("DELETE", "abort"), Turn("Let me look.", "tool_use"), "Whole."]
    result, _ = await results(model, turns, mcp_servers={"s": server}, allowed_tools=["mcp__s"])
    assert (result.result, server.calls) == ("Whole.", [])


async def test_adding_nothing_does_not_finish_an_answer(autojump_clock):
    run = await converse(ModelReply(content=[text("DELETE")], stop_reason="max_tokens"), [], [], [])
    assert run.result.terminal_reason == "model_error"


async def test_after_a_compaction_a_cut_off_answer_starts_again(autojump_clock):
    cut = ModelReply(content=[text("DELETE")], stop_reason="max_tokens")
    run = await converse(cut, ModelError("long", kind="too_long"), "A summary.", "Whole.")
    assert run.result.result == "Whole."
    assert "Give it again, whole" in str(run.model.requests[-1].messages)


async def test_an_own_model_need_not_give_a_stop_reason(autojump_clock):
    run = await converse(ModelReply(content=[text("Yes.")], stop_reason=None))
    assert (run.result.subtype, run.result.result) == ("success", "Yes.")


async def test_broken_streams_count_toward_the_budget(hasty_clock):
    prices = {"m": Price(input=3000, output=0)}  # Three cents for each stream.
    turns = [Turn("So", end="drop")] * 9
    result, requests = await results("m", turns, prices=prices, max_budget_usd=0.05)
    assert (result.subtype, len(requests)) == ("error_max_budget_usd", 2)
    assert (result.usage["input_tokens"], result.total_cost_usd) == (20, pytest.approx(0.06))


async def test_citations_do_not_break_a_sentence(autojump_clock):
    cited = [{"type": "char_location", "cited_text": "x"}]
    blocks = [text("It is "), text("green", citations=cited), text(" "), text("now.")]
    assert (await converse(blocks)).result.result == "It is green now."


async def test_commentary_is_no_part_of_the_answer():
    remark = text("Let me think.", phase="commentary")
    result, _ = await results("openai-responses:gpt-5", [[remark], [remark, "42"]])
    assert result.result == "42"


@pytest.mark.parametrize(("properties", "taken"), [({}, 3), ({"output": {"type": "string"}}, 4)])
async def test_an_answer_in_an_envelope_is_taken_unless_the_schema_has_that_key(
    autojump_clock, properties, taken
):
    schema = {"type": "object", "properties": properties, "required": ["count"]}
    run = await converse(
        tool_call("StructuredOutput", output={"other": 2}),
        tool_call("StructuredOutput", output={"count": 3}),
        tool_call("StructuredOutput", count=4),
        output_format={"type": "json_schema", "schema": schema},
    )
    assert run.result.structured_output == {"count": taken}


@every_api
@pytest.mark.parametrize("reason", ["max_tokens", "server_timeout"])
async def test_an_unfinished_summary_is_asked_for_again(model, reason):
    turns = ["One.", Turn("Half a", reason), "A whole summary.", "Two."]
    _, requests = await results(model, turns, ["Go.", "/compact", "Next."])
    assert ("A whole summary." in str(requests[-1]), "Half a" in str(requests[-1])) == (True, False)


async def test_without_a_finished_summary_the_history_is_kept(autojump_clock):
    cut = ModelReply(content=[text("Half a")], stop_reason="max_tokens")
    model = Claude(["One.", cut, cut, cut, "Two."])
    async with AgentClient(AgentOptions(model=model)) as client:
        errors = [(await ask(client, prompt)).is_error for prompt in ("Go.", "/compact", "Next.")]
    assert (errors, "One." in str(model.requests[-1].messages)) == ([False, True, False], True)
