"""What a model gets of a result that has `structuredContent`."""

import json

import pytest

from tests.support.agents import Raw, converse
from trio_mcp_host import UserMessage
from trio_mcp_host.testing import tool_call

ROWS = {"rows": [{"id": 1, "name": "é"}, {"id": 2, "name": "b"}]}
IMAGE = {"type": "image", "data": "R0lGODlh", "mimeType": "image/gif"}
LINK = {"type": "resource_link", "uri": "db://rows", "name": "rows"}
LONG = "line\n" * 100


async def added(content, structured):
    """The JSON that follows the result's own blocks, if any."""
    blocks = [{"type": "text", "text": b} if isinstance(b, str) else b for b in content]
    server = Raw([{"name": "t"}], {"content": blocks, "structuredContent": structured})
    run = await converse(
        tool_call("mcp__s__t"), mcp_servers={"s": server}, allowed_tools=["mcp__s"]
    )
    [shown] = (b.content for m in run if isinstance(m, UserMessage) for b in m.content)
    return [json.loads(block["text"]) for block in shown[len(content) :]]


@pytest.mark.parametrize(
    ("content", "structured"),
    [
        (["2 rows"], ROWS),
        ([LINK], ROWS),
        ([IMAGE], ROWS),
        ([], ROWS),
        (["2"], {"count": 2, **ROWS}),
        ([json.dumps({"rows": []})], ROWS),
        (["2 rows"], [1, 2]),
    ],
)
async def test_data_that_the_content_lacks_follows_it(content, structured):
    assert await added(content, structured) == [structured]


@pytest.mark.parametrize(
    ("content", "structured"),
    [
        ([json.dumps(ROWS, indent=2)], ROWS),
        (["2 rows", json.dumps(ROWS)], ROWS),
        ([f"Found:\n```json\n{json.dumps(ROWS)}\n```"], ROWS),
        (["hello"], {"result": "hello"}),
        (["42"], {"result": 42}),
        (["42"], {"result": "42"}),
        (list(map(json.dumps, ROWS["rows"])), {"result": ROWS["rows"]}),
        ([IMAGE], {"content": [IMAGE]}),
        (["Done."], {}),
    ],
)
async def test_data_that_the_content_holds_is_not_repeated(content, structured):
    assert await added(content, structured) == []


async def test_a_long_field_that_is_the_text_is_not_repeated_beside_the_others():
    assert await added([LONG], {"stdout": LONG, "exit": 1}) == [{"stdout": "(as above)", "exit": 1}]
