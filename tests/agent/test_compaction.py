"""Conversations that outgrow their model's window."""

import gc
import re
import sys

import pytest
import trio

from tests.support.agents import constant
from tests.support.claude import Claude, PlainStore, SmallModel, ask, blocks_in
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    HookMatcher,
    ModelError,
    SystemMessage,
    get_session_messages_from_store,
)
from trio_mcp_host.models import ModelReply
from trio_mcp_host.testing import FakeServer, tool_call

FIND = tool_call("ToolSearch", query="select:mcp__s__echo")
ECHO = tool_call("mcp__s__echo", text="hi")
TOO_LONG = ModelError("prompt is too long", status=400, kind="too_long")


def client_of(model, server=None, **more):
    servers = {"s": server or FakeServer()}
    return AgentClient(
        AgentOptions(model=model, mcp_servers=servers, allowed_tools=["mcp__s"], **more)
    )


def echoing(count, size=400):
    """A search, and then calls until turn `count`."""

    def work(turn):
        if turn % count == 0:
            return "Done."
        return FIND if turn == 1 else tool_call("mcp__s__echo", text=f"<{turn}>".ljust(size, "x"))

    return work


async def boundaries(client, prompt):
    await client.query(prompt)
    messages = [message async for message in client.receive_response()]
    system = [message for message in messages if isinstance(message, SystemMessage)]
    found = [m.data["compact_metadata"] for m in system if m.subtype == "compact_boundary"]
    return found, messages[-1]


@pytest.mark.parametrize("known", [True, False])
async def test_one_long_prompt_is_compacted_before_or_after_the_window_fills(autojump_clock, known):
    model, server = SmallModel(4000, echoing(60), known=known), FakeServer()
    async with client_of(model, server) as client:
        found, result = await boundaries(client, "Count the stars.")
    assert (result.result, result.num_turns, len(server.calls)) == ("Done.", 60, 58)
    assert {each["trigger"] for each in found} == {"auto"}
    assert (model.too_long == 0, 3 <= len(found) <= 8) == (known, True)
    assert all(3000 < each["pre_tokens"] < 4500 for each in found)
    task, summary, *_ = model.last.messages[0]["content"]
    assert (task["text"], f"Summary {model.summaries}." in summary["text"]) == (
        "Count the stars.",
        True,
    )
    assert f"Summary {model.summaries - 1}." in str(model.last_summarized.messages)
    assert "mcp__s__echo" in [tool["name"] for tool in model.last.tools]


async def test_the_model_sees_every_result_itself(autojump_clock):
    def work(turn):
        assert turn < 3 or f"<{turn - 1}>" in str(model.last.messages[-1])
        return echoing(40)(turn)

    async with client_of(model := SmallModel(4000, work)) as client:
        assert (await ask(client)).result == "Done."
    assert model.summaries > 1


@pytest.mark.parametrize("known", [True, False])
async def test_a_result_larger_than_the_window_stays_within_reach(autojump_clock, known):
    def work(turn):
        paths = re.findall(r"\S+\.txt", str(model.last.messages).replace("\\n", " "))
        if turn == 1:
            return tool_call("mcp__s__big")
        return (
            tool_call("ReadToolOutput", path=paths[0], pattern="needle") if turn % 2 == 0 else "."
        )

    server = FakeServer([constant("big", "hay\n" * 10_000 + "needle\n" + "hay\n" * 10_000)])
    async with client_of(model := SmallModel(4000, work, known=known), server) as client:
        for prompt in ("Go.", "/compact", "/compact", "Again."):
            assert not (await ask(client, prompt)).is_error
    assert "10001\\tneedle" in str(model.last.messages[-1])
    assert "It began with this prompt:\\nGo." in str(model.last.messages[0])


async def test_on_request_with_instructions_and_a_hook(autojump_clock):
    heard = []

    async def hook(given, tool_use_id, context):
        heard.append((given["trigger"], given["custom_instructions"]))
        return {}

    model = Claude([ECHO, "One.", "A summary.", "Two."])
    async with client_of(model, hooks={"PreCompact": [HookMatcher("manual", [hook])]}) as client:
        assert (await boundaries(client, "/compact"))[0] == []
        await ask(client)
        [found], result = await boundaries(client, "/compact Keep the numbers.")
        await ask(client, "Next.")
    assert (found["trigger"], result.subtype) == ("manual", "success")
    assert heard == [("manual", "Keep the numbers.")]
    asked = str(model.requests[2].messages)
    assert all(part in asked for part in ("User: Go.", "mcp__s__echo", ": hi", "Keep the numbers."))
    [message] = model.requests[3].messages
    assert ("A summary." in message["content"][0]["text"], message["content"][1]["text"]) == (
        True,
        "Next.",
    )


def saying(event, *texts):
    """Hooks that give the model each of `texts` once."""
    left = list(texts)

    async def hook(given, tool_use_id, context):
        specific = {"hookEventName": event, "additionalContext": left.pop(0) if left else ""}
        return {"hookSpecificOutput": specific}

    return {event: [HookMatcher(hooks=[hook])]}


@pytest.mark.parametrize(
    ("event", "turns"), [("UserPromptSubmit", []), ("PostToolUse", [ECHO]), ("Stop", ["Half."])]
)
async def test_what_a_hook_has_just_said_is_kept(autojump_clock, event, turns):
    model = Claude(["One.", *turns, TOO_LONG, "A summary.", "Two."])
    texts = ["Mind the gap."] if event == "PostToolUse" else ["", "Mind the gap."]
    async with client_of(model, hooks=saying(event, *texts)) as client:
        assert [(await ask(client)).result for _ in range(2)] == ["One.", "Two."]
    assert "Mind the gap." in str(model.requests[-1].messages[-1])


async def test_what_a_pre_compact_hook_says_is_no_objection_to_stopping(autojump_clock):
    model = Claude(["One.", TOO_LONG, "A summary.", "Two."])
    async with client_of(model, hooks=saying("PreCompact", "Mind the gap.")) as client:
        assert [(await ask(client)).result for _ in range(2)] == ["One.", "Two."]
    assert "Mind the gap." in str(model.requests[-1].messages[-1])


async def test_the_fallback_model_stands_in_for_a_summary_too(autojump_clock):
    model = Claude(["One.", ModelError("overloaded", status=429, kind="rate_limit")])
    async with client_of(model, fallback_model=Claude(["A summary."])) as client:
        await ask(client)
        assert len((await boundaries(client, "/compact"))[0]) == 1


async def test_a_hook_can_block_it(autojump_clock):
    async def hook(given, tool_use_id, context):
        return {"decision": "block", "reason": "Not now."}

    model = Claude(["One."])
    async with client_of(model, hooks={"PreCompact": [HookMatcher(hooks=[hook])]}) as client:
        await ask(client)
        found, result = await boundaries(client, "/compact")
    assert (found, result.is_error, "Not now." in result.result) == ([], True, True)


@pytest.mark.parametrize(
    "failure",
    [
        ModelError("overloaded", status=529, kind="server_error"),
        ModelReply(content=[]),
        ModelReply(content=[{"type": "text", "text": "No."}], stop_reason="refusal"),
    ],
)
@pytest.mark.parametrize("cause", [[], [TOO_LONG]])
async def test_a_failed_compaction_leaves_the_conversation_as_it_was(
    autojump_clock, failure, cause
):
    model = Claude([ECHO, "One.", *cause, failure, "Two."])
    async with client_of(model) as client:
        await ask(client)
        found, result = await boundaries(client, "More." if cause else "/compact")
        await ask(client)
    assert (found, result.is_error, "could not be compacted" in result.result) == ([], True, True)
    before, after = model.requests[1].messages, model.requests[-1].messages
    assert (after[:3], len(blocks_in(after, "thinking"))) == (before, 2)


async def test_if_an_early_compaction_fails_the_prompt_goes_on(autojump_clock, caplog):
    full = ModelReply(content=[{"type": "text", "text": "x" * 4000}], usage={"input_tokens": 7000})
    model = Claude([full, ModelError("overloaded", status=529, kind="server_error"), ECHO, "Two."])
    model.context_window = 8000
    async with client_of(model) as client:
        assert [(await ask(client)).is_error for _ in range(2)] == [False, False]
    assert "could not be compacted" in caplog.text


async def test_an_interrupted_compaction_leaves_the_conversation_as_it_was(autojump_clock):
    async def interrupt():
        await trio.sleep(0.5)
        await client.interrupt()

    async with client_of(Claude(["One.", "A summary."], delay=1)) as client:
        await ask(client)
        before = await client.get_transcript()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(interrupt)
            assert (await ask(client, "/compact")).terminal_reason == "aborted"
        assert await client.get_transcript() == before


async def test_a_reply_that_ran_into_the_windows_end_is_followed_by_a_compaction(autojump_clock):
    cut = ModelReply(content=[ECHO], stop_reason="model_context_window_exceeded")
    async with client_of(Claude([cut, "A summary.", "Done."])) as client:
        found, result = await boundaries(client, "Go.")
    assert (len(found), result.result) == (1, "Done.")


async def test_it_can_be_turned_off(autojump_clock):
    async with client_of(model := SmallModel(4000, echoing(60)), auto_compact=False) as client:
        found, result = await boundaries(client, "Go.")
        assert (found, model.summaries, result.result) == ([], 0, "prompt is too long")
        assert not (await ask(client, "/compact")).is_error


async def test_a_prompt_that_is_itself_too_long_costs_nothing_else(autojump_clock):
    async with client_of(model := SmallModel(4000, lambda turn: "Fine.")) as client:
        results = [await ask(client, prompt) for prompt in ("a", "x" * 20_000, "b")]
    assert [result.is_error for result in results] == [False, True, False]
    assert (model.summaries, len(model.last.messages)) == (0, 3)


async def test_tools_that_fill_the_window_do_not_cause_a_summary_at_every_turn(autojump_clock):
    server = FakeServer([constant(f"t{n}") for n in range(100)])
    model = SmallModel(8000, lambda turn: "Fine.")
    model.context_window = 3500
    async with client_of(model, server, tool_search=False) as client:
        for _ in range(3):
            await ask(client)
        assert (await client.get_context_usage())["percentage"] > 80
    assert (model.turns, model.summaries) == (3, 0)


async def test_context_usage(autojump_clock):
    usage = {"input_tokens": 100, "cache_read_input_tokens": 4800, "output_tokens": 100}
    model = Claude([FIND, ModelReply(content=[{"type": "text", "text": "."}], usage=usage)])
    async with client_of(model) as client:
        empty = await client.get_context_usage()
        assert (empty["maxTokens"], 100 < empty["totalTokens"] < 1000) == (None, True)
        model.context_window = 10_000
        await ask(client)
        used = await client.get_context_usage()
    assert (used["totalTokens"], used["percentage"], used["autoCompactThreshold"]) == (
        5000,
        50,
        8000,
    )
    assert sum(category["tokens"] for category in used["categories"]) == 5000
    assert [(t["name"], t["serverName"]) for t in used["mcpTools"]] == [("mcp__s__echo", "s")]


async def test_the_store_keeps_the_whole_history_and_a_resume_starts_at_the_summary(autojump_clock):
    store, first = PlainStore(), SmallModel(4000, echoing(30))
    async with client_of(first, session_store=store) as client:
        session_id = (await ask(client)).session_id
        held = await client.get_transcript()
    assert (held[0]["type"], len(held) < 40) == ("compaction", True)
    assert len(await get_session_messages_from_store(store, session_id)) == 60
    for fork in (True, False):
        second = SmallModel(8000, lambda turn: "Fine.")
        async with client_of(
            second, session_store=store, resume=session_id, fork_session=fork
        ) as c:
            await ask(c)
        assert second.last.messages[:-2] == first.last.messages


class Sink:
    """A store that only counts, so that the process's memory is the conversation's."""

    checks_parent = True
    entries = 0

    async def append(self, key, entries):
        self.entries += len(entries)
        await trio.lowlevel.checkpoint()

    async def load(self, key):
        await trio.lowlevel.checkpoint()


@pytest.mark.slow
async def test_a_thousand_turns_in_a_small_window(autojump_clock):
    """A turn's work is in proportion to the entries held, and those do not grow."""
    store, server, held, blocks = Sink(), FakeServer(), [], []
    async with client_of(SmallModel(3000, echoing(51)), server, session_store=store) as client:
        for _ in range(21):
            assert (await ask(client)).result == "Done."
            held.append(len(await client.get_transcript()))
            assert len(server.calls) >= 49
            server.calls.clear()
            if len(held) in (5, 21):
                gc.collect()
                blocks.append(sys.getallocatedblocks())
    assert (store.entries > 2100, max(held) < 30) == (True, True)
    assert blocks[1] - blocks[0] < 4000  # The 1,600 entries in between would take 20,000.
