"""What a program does not use, it does not wait for."""

import json
import subprocess
import sys

import pytest
import trio

from tests.support import stdio_server
from tests.support.model_api import call, mock_api
from tests.support.outside import ROOT

PROGRAM = """
import json, sys, threading
sys.path.insert(0, {root!r})
on_the_loop = set()

def note(event, arguments):
    if event == "import" and running and threading.current_thread() is threading.main_thread():
        on_the_loop.add(arguments[0].partition(".")[0])

running = False
sys.addaudithook(note)
import trio
{imports}
servers = {{"s": {entry!r}}}

async def main():
    global running
    running = True
{body}

trio.run(main)
print(json.dumps([list(sys.modules), list(on_the_loop)]))
"""
SLOW = {"mcp", "mcp_types", "pydantic", "pydantic_core", "httpx2", "jsonschema", "anyio", "yaml"}


def imported_by(imports, body):
    code = PROGRAM.format(root=str(ROOT), entry=stdio_server.entry(), imports=imports, body=body)
    modules, on_the_loop = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not SLOW & set(on_the_loop)
    return set(modules)


def test_a_stdio_query_leaves_mcp_out():
    imports = """
from trio_mcp_host import AgentOptions, query
from trio_mcp_host.models import ModelReply
assert not {"mcp_types", "pydantic"} & set(sys.modules)

class Model:
    name = "m"
    async def reply(self, request, on_event=None):
        if len(request.messages) > 1:
            assert "hello" in str(request.messages[-1]), request.messages
            return ModelReply(content=[{"type": "text", "text": "Done."}], stop_reason="end_turn")
        call = {"type": "tool_use", "id": "1", "name": "mcp__s__echo", "input": {"text": "hello"}}
        return ModelReply(content=[call], stop_reason="tool_use")
"""
    body = """
    options = AgentOptions(mcp_servers=servers, model=Model(), allowed_tools=["mcp__s__echo"])
    async for message in query(prompt="Go.", options=options):
        pass
    assert message.result == "Done.", message
"""
    assert not {"mcp", "jsonschema", "yaml"} & imported_by(imports, body)


@pytest.mark.parametrize("model", [None, "opus", "haiku", "claude-haiku-5-5-20260101"])
async def test_a_query_on_a_carried_model_knows_its_cost_without_the_price_list(model):
    async with mock_api([call("mcp__s__echo", text="hello"), "Done."]) as api:
        body = f"""
    options = AgentOptions(
        mcp_servers=servers, allowed_tools=["mcp__s"], tool_search=False, setting_sources=[],
        model={model!r}, max_budget_usd=1, env={api.env!r},
    )
    async for message in query(prompt="Go.", options=options):
        pass
    [usage] = message.model_usage.values()
    assert message.result == "Done." and usage["costUSD"] and usage["contextWindow"], message
"""
        imports = "from trio_mcp_host import AgentOptions, query"
        modules = await trio.to_thread.run_sync(imported_by, imports, body)
    assert "hello" in str(api.requests[-1]["messages"][-1])
    assert not {"genai_prices", "pydantic", "pydantic_core", "mcp", "mcp_types", "rich"} & modules


def test_a_query_on_the_default_model_reaches_init_without_http():
    body = """
    env = {"ANTHROPIC_API_KEY": "dummy", "ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}
    options = AgentOptions(mcp_servers=servers, env=env)
    async with query(prompt="Go.", options=options) as messages:
        assert (await anext(messages)).data["mcp_servers"][0]["status"] == "connected"
        assert not {"httpx2", "jsonyx", "sqlite3", "decimal"} & set(sys.modules)
        assert "trio_mcp_host._agent.stores.sqlite" not in sys.modules
        assert not _lexicon._thesaurus.cache_info().currsize
"""
    imports = "from trio_mcp_host import AgentOptions, query\n"
    imported_by(imports + "from trio_mcp_host._tools.search import _lexicon", body)


def test_a_stdio_host_loads_neither_the_agent_nor_http():
    body = """
    async with open_host(HostOptions(mcp_servers=servers)) as host:
        result = await host.call_tool("mcp__s__echo", {"text": "hello"})
    assert result.content[0].text == "hello"
"""
    modules = imported_by("from trio_mcp_host import HostOptions, open_host", body)
    assert not {"mcp", "httpx2", "trio_mcp_host._agent.loop"} & modules
