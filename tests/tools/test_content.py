"""What a model gets of a result that has `structuredContent`."""

import json

import pytest

from trio_mcp_host._tools.content import of_result

ROWS = {"rows": [{"id": 1, "name": "é"}, {"id": 2, "name": "b"}]}
IMAGE = {"type": "image", "data": "R0lGODlh", "mimeType": "image/gif"}
LINK = {"type": "resource_link", "uri": "db://rows", "name": "rows"}
LONG = "line\n" * 100


def added(content, structured):
    """The JSON that follows the result's own blocks, if any."""
    blocks = [{"type": "text", "text": b} if isinstance(b, str) else b for b in content]
    raw = {"content": blocks, "structuredContent": structured}
    shown = of_result(raw)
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
def test_data_that_the_content_lacks_follows_it(content, structured):
    assert added(content, structured) == [structured]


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
def test_data_that_the_content_holds_is_not_repeated(content, structured):
    assert added(content, structured) == []


def test_a_long_field_that_is_the_text_is_not_repeated_beside_the_others():
    assert added([LONG], {"stdout": LONG, "exit": 1}) == [{"stdout": "(as above)", "exit": 1}]
