"""What a prompt does next is read from its transcript, wherever that was left."""

import pytest

from tests.agent.test_stores import ID, options
from tests.support.agents import constant
from tests.support.claude import PlainStore, ask
from trio_mcp_host import AgentClient, HookMatcher
from trio_mcp_host._agent.transcript.entries import Transcript
from trio_mcp_host._agent.transcript.steps import next_step
from trio_mcp_host.models import ModelReply
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

CALL = tool_call("mcp__s__t")
TEXT = [{"type": "text", "text": "Well,"}]
FORMAT = {"type": "json_schema", "schema": {"type": "object", "required": ["n"]}}


def objects_once():
    async def hook(stop, tool_use_id, context):
        return {} if stop["stop_hook_active"] else {"decision": "block", "reason": "More."}

    return {"Stop": [HookMatcher(hooks=[hook])]}


@pytest.mark.parametrize(
    ("turns", "more", "steps"),
    [
        ([[CALL, CALL], "Done."], {}, "AskModel RunCalls AskModel CheckAnswer"),
        (["One.", "Two."], {"hooks": objects_once()}, "AskModel CheckAnswer AskModel CheckAnswer"),
        ([ModelReply(content=TEXT, stop_reason="pause_turn"), "Done."], {}, "AskModel CheckAnswer"),
        ([ModelReply(content=TEXT, stop_reason="refusal")], {}, "AskModel Finish"),
        (
            [ModelReply(content=TEXT, stop_reason="model_context_window_exceeded"), "So.", "Done."],
            {},
            "AskModel Compact AskToFinish AskModel CheckAnswer",
        ),
        (
            ["Three.", tool_call("StructuredOutput"), tool_call("StructuredOutput", n=3)],
            {"output_format": FORMAT},
            "AskModel CheckAnswer AskModel RunCalls AskModel RunCalls CheckAnswer",
        ),
    ],
)
async def test_each_prefix_of_a_stored_prompt_names_the_step_that_came_next(
    autojump_clock, turns, more, steps
):
    store, server = PlainStore(), FakeServer([constant("t")])
    async with AgentClient(
        options(store, ScriptedModel(turns), server, session_id=ID, **more)
    ) as c:
        await ask(c, "Go.")
    [key] = (dict(key) for key in store.lists if "subpath" not in dict(key))
    entries = await store.load(key)
    read = [next_step(Transcript(entries[:end])) for end in range(2, len(entries) + 1)]
    names = [type(step).__name__ for step in read]
    assert [name for n, name in enumerate(names) if names[n - 1 : n] != [name]] == steps.split()
