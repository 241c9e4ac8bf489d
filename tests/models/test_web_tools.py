"""`WebSearch` and `WebFetch` on the wire, before the strict mocks."""

import contextlib

import pytest
import trio

from tests.support.agents import Transcript
from tests.support.claude import PlainStore, ask
from tests.support.model_api import Error, Turn, call, mock_api
from tests.support.web import URL, failed, fetched, searched
from trio_mcp_host import AgentClient, AgentOptions, ConfigError, UserMessage, query
from trio_mcp_host.models import AnthropicModel, OpenAIResponsesModel

CLAUDE, GPT = "claude-sonnet-5-6", "openai-responses:gpt-5.5"
SEARCH = call("WebSearch", query="trio", allowed_domains=["example.com"], blocked_domains=[])


@contextlib.asynccontextmanager
async def serving(*script):
    async with mock_api(script) as api:

        def options(model=CLAUDE, tools=("WebSearch",), **more):
            return AgentOptions(model=model, tools=tools, allowed_tools=tools, env=api.env, **more)

        yield api, options
    assert api.refusals == [] and not api.apis["/v1/responses"].dropped


async def converse(options):
    return Transcript([message async for message in query(prompt="Go.", options=options)])


@pytest.mark.parametrize("model", [CLAUDE, GPT])
async def test_a_search_on_each_api(model):
    script = SEARCH, searched(), SEARCH, failed("web_search", "unavailable"), "Done."
    async with serving(*script) as (api, options):
        run = await converse(options(model))
    assert run.errors == [False, True]
    assert run.texts[0].endswith(f"\n\nTrio has nurseries. [1]\n\nSources:\n[1] Trio {URL}")
    use, result = run[2].content
    assert (use.name, use.input["query"], result.tool_use_id) == ("web_search", "trio", use.id)
    assert [source["url"] for source in result.content["content"]] == [URL]
    assert isinstance(run[3], UserMessage) and run[3].tool_use_result["citations"][0]["url"] == URL
    [share] = run.result.model_usage.values()
    assert share["webSearchRequests"] == 1 and 0.01 < run.result.total_cost_usd < 0.012
    [tool] = api.requests[1]["tools"]
    assert tool.get("filters", tool)["allowed_domains"] == ["example.com"]
    if model == GPT:
        assert tool["external_web_access"] is False and api.requests[1]["max_tool_calls"] == 1


async def test_a_paused_fetch_is_sent_back_as_it_came():
    use, *rest = fetched()
    script = call("WebFetch", url=URL, prompt="?"), Turn([use], "pause_turn"), rest, "Done."
    async with serving(*script) as (api, options):
        run = await converse(options(tools=["WebFetch"]))
    assert run.errors == [False] and "about Trio" in run.texts[0]
    assert api.requests[2]["messages"][-1]["content"][-1] == use
    assert run.result.total_cost_usd < 0.001


@pytest.mark.parametrize(
    ("model", "tool"), [(GPT, "WebFetch"), ("openai:qwen", "WebSearch"), ("qwen", "WebSearch")]
)
async def test_a_model_without_the_tool_is_refused_at_the_start(model, tool):
    async with serving() as (api, options):
        with pytest.raises(ConfigError, match=f"has no {tool}"):
            await converse(options(model, [tool]))
    assert api.requests == []


async def test_a_filter_that_openai_cannot_keep_is_an_error():
    script = call("WebSearch", query="trio", blocked_domains=["example.com"]), "Done."
    async with serving(*script) as (api, options):
        run = await converse(options(GPT))
    assert run.errors == [True] and "allowed_domains" in run.texts[0] and len(api.requests) == 2


async def test_the_history_suits_every_api():
    once = SEARCH, searched(), "Done."
    async with serving(*once, *once, SEARCH, "Done.", *once) as (api, options):
        async with AgentClient(options()) as client:
            for model in (CLAUDE, GPT, "openai:qwen", CLAUDE):
                await client.set_model(model)
                assert (await ask(client)).result == "Done."
    assert "has no WebSearch" in api.requests[7]["messages"][-1]["content"]


async def test_the_fallback_model_searches_on_its_own_api():
    async with serving(Error(404), SEARCH, searched(), "Done.") as (api, options):
        run = await converse(options(fallback_model=GPT))
    assert run.errors == [False] and api.requests[2]["tools"][0]["type"] == "web_search"


async def test_a_resume_may_add_the_tool_and_keeps_its_cost_past_a_compaction():
    store = PlainStore()
    script = "Hello.", SEARCH, searched(), "Done.", "A summary.", SEARCH, searched(), "Done."
    async with serving(*script) as (api, options):
        first = await converse(options(tools=[], session_store=store))
        again = options(session_store=store, resume=first.result.session_id)
        async with AgentClient(again) as client:
            await ask(client)
            assert not (await ask(client, "/compact")).is_error
        last = await converse(again)
    for n in (1, 5):
        assert "WebSearch" in [tool["name"] for tool in api.requests[n]["tools"]]
    assert last.errors == [False] and last.result.model_usage[CLAUDE]["webSearchRequests"] == 2
    entries = "".join(entry for entries in store.lists.values() for entry in entries)
    assert entries.count('"type": "begun"') == 2 and "sealed" not in entries


@pytest.mark.parametrize("model", [CLAUDE, GPT])
@pytest.mark.parametrize("end", ["hang", "drop"])
async def test_a_search_that_is_cut_short_is_charged(model, end, monkeypatch):
    """The stream that hangs is cancelled as soon as its answer begins."""
    kind = AnthropicModel if model == CLAUDE else OpenAIResponsesModel
    reply = kind.reply

    async def watch(event):
        if end == "hang" and "nurseries" in str(event):
            cancelled.set()

    async def interrupt():
        await cancelled.wait()
        await client.interrupt()

    cancelled = trio.Event()
    monkeypatch.setattr(kind, "reply", lambda self, request, _: reply(self, request, watch))
    async with serving(SEARCH, Turn(searched(), end=end)) as (_, options):
        async with AgentClient(options(model, max_budget_usd=0.01)) as client:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(interrupt)
                result = await ask(client)
                nursery.cancel_scope.cancel()
    [share] = result.model_usage.values()
    assert share["webSearchRequests"] == 1 and 0.01 < result.total_cost_usd < 0.012
