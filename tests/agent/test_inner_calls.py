"""`RunCode`, as a local tool that makes calls of its own."""

import pytest
import trio

from tests.support.agents import constant, converse
from tests.support.programs import program
from trio_mcp_host import AgentClient, AgentOptions, SqliteSessionStore, tool
from trio_mcp_host.testing import FakeServer, ScriptedModel

pytest.importorskip("pydantic_monty")


async def test_an_interrupt_tells_the_model_which_inner_calls_may_have_run(tmp_path):
    @tool("hang", "Hangs.", {})
    async def hang(arguments):
        await client.interrupt()
        await trio.sleep_forever()

    options = AgentOptions(
        model=ScriptedModel(
            [program("for name in ['a', 'a', 'hang', 'b']: await call_tool('mcp__s__' + name, {})")]
        ),
        mcp_servers={"s": FakeServer([constant("a"), constant("b"), hang])},
        code_mode=True,
        allowed_tools=["mcp__s"],
        session_store=SqliteSessionStore(tmp_path / "store"),
    )
    async with AgentClient(options) as client:
        await client.query("Go.")
        *_, results, _ = [message async for message in client.receive_response()]
        entries = await client.get_transcript()
    assert [e.get("within") for e in entries if e["type"] == "begun"] == [None, *["call_1_0"] * 3]
    assert results.content[0].content == (
        "The call was interrupted; it may have run. "
        "These calls within it may have run: mcp__s__a (2 times), mcp__s__hang. "
        "The last to begin, in order:\nmcp__s__a {}\nmcp__s__a {}\nmcp__s__hang {}"
    )


async def test_it_runs_in_plan_mode_and_its_result_is_limited():
    said = await converse(
        program("print('x' * 1000)"), code_mode=True, permission_mode="plan", max_output_tokens=100
    )
    assert said.texts[0].startswith(
        "The call succeeded and must not be repeated. The result is too"
    )
