"""One stored conversation, through resumes, other options, compactions and failures."""

import itertools
import json
import uuid

import hypothesis.strategies as st
import trio
import trio.testing
from hypothesis import given, settings

from tests.support.agents import constant
from tests.support.claude import Claude, PlainStore, ask
from trio_mcp_host import AgentClient, AgentOptions, HookMatcher, ModelError, tool
from trio_mcp_host.models import ModelReply
from trio_mcp_host.testing import FakeServer, tool_call

ID = str(uuid.UUID(int=1))
CALLS = [
    tool_call("mcp__s__write"),
    tool_call("mcp__s__big"),
    tool_call("ToolSearch", query="select:mcp__s__write,mcp__s__big"),
    tool_call("StructuredOutput", value=1),
    tool_call("StructuredOutput", value="one"),
]
FAILURES = ["too_long", "too_long", "server_error", "invalid_request", "thinking_mismatch"]
STOPS = ["refusal", "pause_turn", "model_context_window_exceeded"]
TURNS = st.one_of(
    st.lists(st.sampled_from(CALLS), min_size=1, max_size=3),
    st.lists(st.sampled_from(CALLS), min_size=1, max_size=3),
    st.just("Done."),
    st.sampled_from(FAILURES).map(lambda kind: ModelError("no", kind=kind)),
    st.sampled_from(STOPS).map(
        lambda reason: ModelReply(content=[{"type": "text", "text": "So"}], stop_reason=reason)
    ),
)


async def remark(given, tool_use_id, context):
    if given.get("stop_hook_active"):
        return {}
    specific = {"hookEventName": given["hook_event_name"], "additionalContext": "Mind the gap."}
    return {"hookSpecificOutput": specific}


EVENTS = ("UserPromptSubmit", "PostToolUse", "Stop", "PreCompact")
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "system_prompt": st.sampled_from(["Be brief.", "Be kind."]),
        "tool_search": st.booleans(),
        "disallowed_tools": st.sampled_from([["ToolSearch"], ["mcp__s__big"], ["mcp__s"]]),
        "hooks": st.just({event: [HookMatcher(hooks=[remark])] for event in EVENTS}),
        "output_format": st.sampled_from(["integer", "string"]).map(
            lambda kind: {"type": "json_schema", "schema": {"type": kind}}
        ),
    },
)
STEPS = ["Go.", "Go.", "/compact", "interrupt", "set_model", "store fails"]
LIVES = st.tuples(
    OPTIONS,
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    st.sampled_from([0.5, 1.25, 2.75, 4.5, 1000]),  # When it is cancelled.
)


class Store(PlainStore):
    good_appends = -1

    async def append(self, key, entries):
        self.good_appends -= 1
        if self.good_appends == 0:
            raise OSError("no space")
        await super().append(key, entries)


async def take_step(step, client, store, script):
    if step == "set_model":
        await client.set_model(Claude(script, delay=1, fixed_tools=True))
    elif step == "store fails":
        store.good_appends = 3
    elif step == "interrupt":
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, client)
            await trio.sleep(1.25)
            await client.interrupt()
    else:
        await ask(client, step)


@settings(max_examples=40)
@given(
    turns=st.lists(TURNS, min_size=6, max_size=20), lives=st.lists(LIVES, min_size=1, max_size=3)
)
def test_no_request_is_refused_and_no_call_is_lost(turns, lives):
    script, store, ran = itertools.chain(turns, itertools.repeat("Done.")), Store(), []

    @tool("write", "Writes.", {})
    async def write(arguments):
        ran.append(None)
        await trio.sleep(0.5)
        return "Written."

    def client_of(model, **more):
        return AgentClient(
            AgentOptions(
                model=model,
                mcp_servers={"s": FakeServer([write, constant("big", "hay\n" * 500)])},
                permission_mode="bypassPermissions",
                max_output_tokens=100,
                session_store=store,
                **{"resume" if store.lists else "session_id": ID} | more,
            )
        )

    async def main():
        for more, steps, lifetime in lives:
            # Each `Claude` raises if its request has thinking that is bound to something else.
            model, fallback = Claude(script, delay=1), Claude(script, delay=1)
            with trio.move_on_after(lifetime):
                async with client_of(model, fallback_model=fallback, **more) as client:
                    for step in steps:
                        await take_step(step, client, store, script)
        store.good_appends = -1
        async with client_of(Claude(["The end."])) as client:
            assert (await ask(client)).result == "The end."

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    stored = [json.loads(entry) for entries in store.lists.values() for entry in entries]
    results = [
        str(e["content"]) for e in {e["uuid"]: e for e in stored}.values() if e["type"] == "result"
    ]
    written = sum("Written." in text for text in results)
    assert written <= len(ran) <= written + sum("may have run" in text for text in results)
