"""The examples of the page on tool search, large results and code mode."""

import re

import pytest

from tests.support.agents import Raw, converse
from tests.support.beside_the_shop import add_the_shop, run_program
from tests.support.manual import example
from tests.support.model_api import call, mock_api
from tests.support.shell import last_result
from trio_mcp_host import EmbeddingRanker
from trio_mcp_host.testing import tool_call


def options_under(heading):
    exec(example("tools.md", heading), names := {})
    return names["options"]


async def test_a_search_finds_a_synonym(monkeypatch):
    add_the_shop()
    printed = await run_program(example("tools.md", "Tool search"), monkeypatch)
    assert printed == "mcp__shop__order\n"


def test_the_embedding_ranker_is_made_without_a_download():
    pytest.importorskip("onnxruntime")
    assert isinstance(options_under("Embeddings").ranker, EmbeddingRanker)


async def test_the_ranker_puts_read_only_tools_first():
    reader = {"name": "look", "description": "An invoice.", "annotations": {"readOnlyHint": True}}
    run = await converse(
        tool_call("ToolSearch", query="invoice"),
        mcp_servers={"s": Raw([{"name": "delete_invoice"}, reader])},
        ranker=options_under("Your own ranker").ranker,
    )
    assert re.findall(r"mcp__s__(\w+)", run.texts[0]) == ["look", "delete_invoice"]


async def test_the_model_searches_a_large_result(monkeypatch):
    def script(request):
        if len(api.requests) == 1:
            return call("mcp__logs__read_log")
        if saved := re.search(r"saved whole in (.*)", last_result(request)):
            return call("ReadToolOutput", path=saved[1], pattern="error")
        return "The disk is full."

    async with mock_api(script) as api:
        await run_program(example("tools.md", "Large results"), monkeypatch, api.env)
    notice, found = map(last_result, api.requests[1:])
    assert notice.startswith("ERROR The call succeeded") and notice.count("All is well.") == 10
    assert found.startswith("20001\tError: the disk is full.")


async def test_the_program_orders_what_is_sold_out(monkeypatch):
    pytest.importorskip("pydantic_monty")
    add_the_shop()
    program = call("RunCode", code=example("tools.md", "Code mode", "text"))
    async with mock_api([program, "Done."]) as api:
        await run_program(example("tools.md", "Code mode"), monkeypatch, api.env)
    [printed] = last_result(api.requests[1]).splitlines()
    assert "Ordered 10 cups." in printed
