"""Test your own agent with no model, no process and no waiting: minutes pass in milliseconds.

pip install pytest pytest-trio
pytest test_my_agent.py
"""

import math

import pytest
import trio
from trio.testing import MockClock

from trio_mcp_host import AgentOptions, ResultMessage, query
from trio_mcp_host.models import Model
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

pytestmark = pytest.mark.trio


async def my_agent(model: Model, worker: FakeServer) -> str | None:
    """The code under test. It promises an answer within five minutes."""
    options = AgentOptions(
        model=model,
        mcp_servers={"worker": worker},
        allowed_tools=["mcp__worker__*"],
        strict_mcp_config=True,
    )
    with trio.move_on_after(300):
        async with query(prompt="Do the job.", options=options) as messages:
            async for message in messages:
                if isinstance(message, ResultMessage):
                    return message.result
    return "That took too long."


async def test_it_waits_for_a_slow_server(autojump_clock: MockClock) -> None:
    model = ScriptedModel([tool_call("mcp__worker__sleep", seconds=60), "Done."])
    assert await my_agent(model, FakeServer(ready_after=4)) == "Done."
    assert trio.current_time() == 64


async def test_it_answers_without_a_server_that_hangs(autojump_clock: MockClock) -> None:
    model = ScriptedModel(["I have no tools."])
    assert await my_agent(model, FakeServer(ready_after=math.inf)) == "I have no tools."
    assert trio.current_time() == 30  # MCP_TIMEOUT


async def test_it_gives_up_on_time(autojump_clock: MockClock) -> None:
    model = ScriptedModel([tool_call("mcp__worker__sleep", seconds=3600)])
    worker = FakeServer()
    assert await my_agent(model, worker) == "That took too long."
    assert trio.current_time() == 300
    assert worker.connections == 0
