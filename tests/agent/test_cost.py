"""`total_cost_usd`, `model_usage` and `max_budget_usd`."""

import math
import subprocess
import sys

import pytest
import trio

from tests.support.agents import constant, converse
from tests.support.claude import PlainStore, ask
from tests.support.model_api import Error, mock_api
from tests.support.model_fakes import FakeNetwork, chunk, respond
from trio_mcp_host import AgentClient, AgentOptions, ConfigError, SqliteSessionStore, query
from trio_mcp_host.models import ModelReply, OpenAIModel, Price
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

COUNTED = {"usage": {"prompt_tokens": 1}}
DOLLAR_EACH = {"scripted": Price(input=1, output=0)}


def turn(*blocks, **fields):
    content = list(blocks) or [{"type": "text", "text": "Done."}]
    return ModelReply(content=content, **{"usage": {"input_tokens": 1_000_000}, **fields})


@pytest.mark.parametrize(
    ("name", "dollars"),
    [("sonnet", (2, 10)), ("openai:gpt-4o", (2.5, 10)), ("openai-responses:gpt-5", (1.25, 10))],
)
async def test_a_query_says_what_it_cost(name, dollars):
    async with mock_api(["Hello."]) as api:
        options = AgentOptions(model=name, env=api.env, max_budget_usd=1)
        *_, result = [message async for message in query(prompt="Go.", options=options)]
    [share] = result.model_usage.values()
    assert (share["inputTokens"], share["outputTokens"]) == (10, 5)
    assert share["contextWindow"] >= 128_000
    expected = (10 * dollars[0] + 5 * dollars[1]) / 1e6
    assert result.total_cost_usd == share["costUSD"] == pytest.approx(expected)


async def test_a_stand_in_is_charged_at_its_own_price():
    async with mock_api([Error(404), "Hello."]) as api:
        options = AgentOptions(model="sonnet", fallback_model="opus", env=api.env)
        *_, result = [message async for message in query(prompt="Go.", options=options)]
    assert list(result.model_usage) == ["claude-opus-5-6"]
    assert result.total_cost_usd == pytest.approx((10 * 4 + 5 * 20) / 1e6)


async def test_own_prices_come_first_and_cached_tokens_default_to_the_input_s():
    usage = {"input_tokens": 1, "cache_read_input_tokens": 10, "cache_creation_input_tokens": 100}
    prices = {"scripted": Price(input=1e6, output=0, cache_read=1e5)}
    result = (await converse(turn(usage=usage, model="claude-opus-5-6"), prices=prices)).result
    assert result.total_cost_usd == pytest.approx(102)


@pytest.mark.parametrize(("reply", "prices"), [(turn(), {}), (turn(usage={}), DOLLAR_EACH)])
async def test_without_a_price_or_a_count_the_cost_is_not_known(reply, prices):
    result = (await converse(reply, prices=prices)).result
    assert (result.total_cost_usd, result.model_usage["scripted"]["costUSD"]) == (None, None)


async def test_one_unknown_share_makes_the_total_unknown():
    result = (await converse(turn(tool_call("none"), model="claude-opus-5-6"), turn())).result
    assert (result.total_cost_usd, result.model_usage["claude-opus-5-6"]["costUSD"]) == (None, 4)


async def test_the_budget_ends_a_query_before_its_next_call():
    turns = [turn(tool_call("mcp__s__t"))] * 5
    options = {"mcp_servers": {"s": FakeServer([constant("t")])}, "allowed_tools": ["mcp__s"]}
    seen = await converse(*turns, prices=DOLLAR_EACH, max_budget_usd=2.5, **options)
    assert (seen.error.subtype, seen.result.total_cost_usd) == ("error_max_budget_usd", 3)
    assert seen.texts[:2] == ["ok", "ok"]
    assert "it did not run" in seen.texts[2]


async def test_a_client_s_cost_and_budget_run_over_its_prompts():
    model = ScriptedModel([turn()] * 3)
    results = []
    async with AgentClient(
        AgentOptions(model=model, prices=DOLLAR_EACH, max_budget_usd=2)
    ) as client:
        for _ in range(3):
            await client.query("Go.")
            results.append([message async for message in client.receive_response()][-1])
        with pytest.raises(ConfigError, match="needs the price of 'other'"):
            await client.set_model(
                type("Other", (ScriptedModel,), {"name": "other", "_is_free": False})([])
            )
    assert [(r.total_cost_usd, r.is_error) for r in results] == [(1, False), (2, True), (2, True)]
    assert [r.model_usage["scripted"]["costUSD"] for r in results] == [1, 2, 2]
    assert len(model.requests) == 2


@pytest.mark.parametrize("prices", [{}, DOLLAR_EACH])
async def test_a_scripted_model_works_with_a_budget(prices):
    seen = await converse(tool_call("none"), prices=prices, max_budget_usd=1)
    assert (seen.result.result, seen.result.total_cost_usd) == ("Done.", 0)


async def test_a_budget_is_not_kept_blind(monkeypatch):
    monkeypatch.setattr(ScriptedModel, "_is_free", False)
    seen = await converse(turn(tool_call("none"), usage={}), prices=DOLLAR_EACH, max_budget_usd=1)
    assert (seen.error.subtype, len(seen.model.requests)) == ("error_max_budget_usd", 1)
    assert "does not count tokens" in str(seen.error)


@pytest.mark.parametrize("usages", [({"input_tokens": 1}, {}), ({}, {"input_tokens": 1})])
async def test_one_reply_without_counts_makes_the_cost_unknown(usages):
    turns = turn(tool_call("none"), usage=usages[0]), turn(usage=usages[1])
    result = (await converse(*turns, prices=DOLLAR_EACH)).result
    assert (result.total_cost_usd, result.model_usage["scripted"]["costUSD"]) == (None, None)


async def test_replies_without_counts_are_estimated_for_the_budget(monkeypatch):
    monkeypatch.setattr(ScriptedModel, "_is_free", False)
    options = {
        "prices": {"scripted": Price(input=0, output=1000)},
        "max_budget_usd": 2.5,
        "session_store": PlainStore(),
    }
    dollar = turn({"type": "text", "text": "x" * 4000}, tool_call("no"), usage={})
    seen = await converse(turn(tool_call("none")), *[dollar] * 9, **options)
    assert (len(seen.model.requests), seen.result.total_cost_usd) == (4, None)
    assert "Reached the budget" in str(seen.error)
    resumed = await converse(resume=seen.result.session_id, **options)
    assert (resumed.model.requests, resumed.result.total_cost_usd) == ([], None)
    assert "Reached the budget" in str(resumed.error)


@pytest.mark.parametrize(("budget", "subtype"), [(1, "success"), (1e-9, "error_max_budget_usd")])
async def test_a_call_that_came_as_an_error_is_charged_an_estimate(monkeypatch, budget, subtype):
    error = {"code": "tool_use_failed", "failed_generation": '{"name": "t", "arguments": {}}'}
    answers = respond({"error": error}), respond(chunk("stop", content="ok") | COUNTED)
    model = FakeNetwork(monkeypatch).model(OpenAIModel, *answers)
    prices = {model.name: Price(input=1, output=1)}
    options = AgentOptions(model=model, prices=prices, max_budget_usd=budget)
    async with AgentClient(options) as client:
        await client.query("Go.")
        *_, result = [message async for message in client.receive_response()]
    assert result.subtype == subtype
    assert result.total_cost_usd > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_budget_usd": 1}, "needs the price of 'scripted'"),
        *(({"max_budget_usd": bad}, "above 0") for bad in (0, -1, math.nan, "5", True)),
        ({"prices": {"m": (1, 2)}}, "prices must be like"),
    ],
)
async def test_a_bad_budget_starts_nothing(options, cause, monkeypatch):
    monkeypatch.setattr(ScriptedModel, "_is_free", False)
    server = FakeServer([])
    with pytest.raises(ConfigError, match=cause):
        await converse(mcp_servers={"s": server}, **options)
    assert server.starts == []


PROGRAM = """
import sys, trio
from trio_mcp_host import AgentOptions, query
from trio_mcp_host.models import ModelReply

class Model:
    async def reply(self, request, on_event=None):
        return ModelReply(content=[], model="claude-sonnet-5-6", usage={"input_tokens": 500_000})

async def main():
    async for message in query(prompt="Go.", options=AgentOptions(model=Model())):
        pass
    print(message.total_cost_usd, "genai_prices" in sys.modules)

trio.run(main)
"""


@pytest.mark.slow
def test_the_default_model_s_price_loads_nothing():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["1.0", "False"]


ID = "00000000-0000-0000-0000-000000000001"


async def stored_prompt(store, prompt="Go.", *, prices=DOLLAR_EACH, **more):
    model = ScriptedModel([turn()])
    options = AgentOptions(model=model, session_store=store, prices=prices, **more)
    async with AgentClient(options) as client:
        return await ask(client, prompt)


@pytest.mark.parametrize("make_store", [PlainStore, SqliteSessionStore])
async def test_cost_and_budget_count_across_resumes_and_compactions(autojump_clock, make_store):
    store = make_store()
    results = [await stored_prompt(store, session_id=ID)]
    for prompt in ("Go.", "/compact", "Go.", "Go."):
        results.append(await stored_prompt(store, prompt, resume=ID, max_budget_usd=3.5))
    assert [result.total_cost_usd for result in results] == [1, 2, 3, 4, 4]
    assert [result.is_error for result in results] == [False, False, False, True, True]
    assert (results[-1].num_turns, results[-1].subtype) == (0, "error_max_budget_usd")
    assert results[1].model_usage["scripted"]["inputTokens"] == 2_000_000
    assert results[1].usage["input_tokens"] == 1_000_000
    assert (await stored_prompt(store, resume=ID, fork_session=True)).total_cost_usd == 5


async def test_a_cost_that_led_to_no_entry_is_stored(autojump_clock):
    class NoSummary(ScriptedModel):
        async def reply(self, request, on_event=None):
            if self.requests:
                await trio.sleep_forever()
            return await super().reply(request, on_event)

    await stored_prompt(store := PlainStore(), session_id=ID)
    model = NoSummary([turn(stop_reason="max_tokens")])
    options = AgentOptions(model=model, session_store=store, prices=DOLLAR_EACH, resume=ID)
    with trio.move_on_after(1):
        async with AgentClient(options) as client:
            await ask(client, "/compact")
    assert (await stored_prompt(store, resume=ID)).total_cost_usd == 3


async def test_an_earlier_cost_that_was_not_known_needs_a_price_for_a_budget(autojump_clock):
    await stored_prompt(store := PlainStore(), session_id=ID, prices={})
    with pytest.raises(ConfigError, match="needs the price of 'scripted'"):
        await stored_prompt(store, resume=ID, prices={}, max_budget_usd=5)
    assert (await stored_prompt(store, resume=ID, max_budget_usd=5)).total_cost_usd == 2
