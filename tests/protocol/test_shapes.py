"""Whatever is mended or checked as JSON, the classes of `mcp.types` accept."""

import copy

import mcp_types as types
import pydantic
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_mcp_host._facade import results
from trio_mcp_host._protocol import repair, shapes
from trio_mcp_host._protocol.questions import is_answer
from trio_mcp_host._tools import content

META = {"_meta": {"a": None}}
NOTED = {"annotations": {"audience": ["user"], "priority": 0.5, "lastModified": "x"}, **META}
ICON = {"src": "i:a", "mimeType": "image/png", "sizes": ["1x1"], "theme": "dark"}
NAMED = {"name": "n", "title": "t", "description": "d", "icons": [ICON]}
RESOURCE = {"uri": "r:a", "mimeType": "text/plain", "size": 1, **NAMED, **NOTED}
TEMPLATE = {"uriTemplate": "r:{a}", "mimeType": "text/plain", **NAMED, **NOTED}
ARGUMENT = {"name": "a", "title": "t", "description": "d", "required": True}
PROMPT = {"arguments": [ARGUMENT], **NAMED, **META}
CONTENTS = [{"uri": "r:a", "mimeType": "a/b", key: "AA==", **META} for key in ("text", "blob")]
BLOCKS = [
    {"type": "text", "text": "t", **NOTED},
    *({"type": kind, "data": "AA==", "mimeType": "a/b", **NOTED} for kind in ("image", "audio")),
    {"type": "resource_link", **RESOURCE},
    *({"type": "resource", "resource": contents, **NOTED} for contents in CONTENTS),
]
ASKED = {"message": "m", "task": {"ttl": 1}, "_meta": {"progressToken": 1}}
TOOL_BLOCKS = [
    {"type": "tool_use", "name": "n", "id": "i", "input": {}},
    {"type": "tool_result", "toolUseId": "i", "content": BLOCKS[:1], "isError": False},
]
SAMPLING = {
    "messages": [{"role": "user", "content": each} for each in (BLOCKS[0], TOOL_BLOCKS)],
    "maxTokens": 1,
    "modelPreferences": {"hints": [{"name": "n"}], "costPriority": 0.5, "speedPriority": 1},
    "systemPrompt": "s",
    "includeContext": "none",
    "temperature": 0.5,
    "stopSequences": ["s"],
    "metadata": {},
}

NAMES = st.sampled_from(
    "type text blob data uri resource content contents _meta meta mime_type uri_template is_error"
    " structured_content structuredContent resultType result_type has_more ttl_ms other".split()
)
ODD = st.sampled_from([None, True, 0, -1, 2, 1.5, 10**400, "", "7", "nan", "true", "text", "image"])
VALUES = st.recursive(
    ODD,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
thorough = settings(max_examples=max(300, settings().max_examples))


@pytest.fixture(autouse=True, scope="module")
def classes_are_loaded():
    trio.run(results.load)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from containers(inner)


@st.composite
def bent(draw, *valid):
    """One of these, with up to three fields at any depth replaced, added or removed."""
    value = copy.deepcopy(draw(st.sampled_from(valid)))
    for _ in range(draw(st.integers(0, 3))):
        every = list(containers(value))
        place = every[draw(st.integers(0, len(every) - 1))]
        keys = list(place) if isinstance(place, dict) else list(range(len(place)))
        action = draw(st.sampled_from(["replace", "add", "remove"]))
        if keys and action == "replace":
            place[draw(st.sampled_from(keys))] = draw(VALUES)
        elif keys and action == "remove":
            del place[draw(st.sampled_from(keys))]
        elif isinstance(place, dict):
            place[draw(NAMES)] = draw(VALUES)
    return value


def blocks_in(*ways):
    return [way(block) for way in ways for block in BLOCKS]


@thorough
@given(
    bent(
        *blocks_in(
            lambda block: {"content": [block], "isError": False, **META},
            lambda block: {"content": [block], "resultType": "complete"},
            lambda block: {"content": [block, BLOCKS[0]], "structuredContent": [block, 1]},
        ),
        {"toolResult": 1},
        {"content": [{"type": "text", "text": "t"}], "structuredContent": {}, "isError": True},
    )
)
def test_any_call_result_is_mended(result):
    mended = trio.run(repair.call_result, result)
    assert repair.usual_call_result(result) in (None, mended)
    built = trio.run(results.call_result, mended)
    assert [block.type for block in built.content] == [b["type"] for b in mended["content"]]
    assert built.is_error is mended["isError"]
    assert built.structured_content == result.get("structuredContent")
    assert all(map(repair.is_block, mended["content"]))
    assert content.of_result(mended)
    if "content" in result:  # A field that we do not know keeps it from taking the short cut.
        assert trio.run(repair.call_result, result | {"new": 1}) == mended | {"new": 1}


@thorough
@given(bent({"contents": CONTENTS, "ttlMs": 5, "cacheScope": "public", **META}))
def test_any_resource_is_mended(result):
    mended = trio.run(repair.resource_result, result, "r:a")
    assert len(trio.run(results.resource_result, mended).contents) == len(mended["contents"])
    assert content.of_result(
        {"content": [{"type": "resource", "resource": r} for r in mended["contents"]]}
    )


@thorough
@given(
    bent(*blocks_in(lambda b: {"messages": [{"role": "user", "content": b}], "description": ""}))
)
def test_any_prompt_is_mended(result):
    mended = trio.run(repair.prompt_result, result)
    assert len(trio.run(results.prompt_result, mended).messages) == len(mended["messages"])


@given(bent({"values": ["a"], "total": 1, "hasMore": False}))
def test_any_completion_is_mended(found):
    mended = repair.completion(found)
    assert results.completion(mended).values == mended["values"]


@thorough
@given(bent(*BLOCKS))
def test_a_block_that_is_valid_as_it_stands_needs_no_mending(block):
    if repair.is_block(block):
        read = pydantic.TypeAdapter(types.ContentBlock).validate_python(block, by_name=False)
        assert read.type == repair.block(block)["type"]
        assert content.of_result({"content": [block]})


SHAPES = {
    "Resource": (shapes.RESOURCE, RESOURCE),
    "ResourceTemplate": (shapes.TEMPLATE, TEMPLATE),
    "Prompt": (shapes.PROMPT, PROMPT),
    "ElicitRequestFormParams": (shapes.FORM_QUESTION, ASKED | {"requestedSchema": {}}),
    "ElicitRequestURLParams": (shapes.URL_QUESTION, ASKED | {"mode": "url", "url": "u"}),
    "CreateMessageRequestParams": (shapes.SAMPLING_QUESTION, SAMPLING),
    "ElicitResult": (shapes.ELICITATION_ANSWER, {"action": "accept", "content": {"a": ["b"]}}),
    "CreateMessageResult": (
        shapes.SAMPLING_ANSWER,
        {"role": "assistant", "content": BLOCKS[0], "model": "m", "stopReason": "endTurn"},
    ),
}


@pytest.mark.parametrize("name", SHAPES)
@given(st.data())
def test_what_a_shape_accepts_its_class_accepts(name, data):
    shape, valid = SHAPES[name]
    assert shape(valid | {"other": None}) == valid | {"other": None}
    try:
        read = shape(data.draw(bent(valid)), drop_invalid=data.draw(st.booleans()))
    except ValueError:
        return
    getattr(types, name).model_validate(read, by_name=False)


@pytest.mark.parametrize("block", BLOCKS)
async def test_fields_that_we_do_not_know_are_kept(block):
    block, new = block | {"new": 1}, {"new": [None]}
    assert repair.is_block(block)
    assert repair.is_block(block | {"annotations": None})
    call = {"content": [block], "isError": False, **new}
    assert await repair.call_result(call) == call
    prompt = {"messages": [{"role": "user", "content": block, **new}], **new}
    assert await repair.prompt_result(prompt) == prompt
    read = {"contents": [c | new for c in CONTENTS], "ttlMs": 0, "cacheScope": "private", **new}
    assert await repair.resource_result(read, "r:a") == read


@pytest.mark.parametrize(
    "block",
    [
        "t",
        {"text": "t"},
        {"type": "text", "text": 1},
        {"type": "image", "data": "", "mime_type": ""},
    ],
)
def test_a_block_that_needs_mending_is_not_valid_as_it_stands(block):
    assert not repair.is_block(block)
    assert repair.is_block(repair.block(block))


def test_an_answer_must_fit_its_question():
    assert is_answer("elicitation/create", {"action": "decline"})
    assert not is_answer("elicitation/create", {"action": "accept", "content": {"a": {}}})
    assert not is_answer("sampling/createMessage", {"action": "decline"})


@pytest.mark.parametrize("spelling", ["on", "OFF", "t", "f", "y", "n", "1", "No", 1.0, 0, True])
def test_a_boolean_may_be_spelled_as_the_classes_allow(spelling):
    prompt = {"name": "p", "arguments": [{"name": "a", "required": spelling}]}
    [argument] = shapes.PROMPT(prompt, drop_invalid=True)["arguments"]
    assert argument["required"] is types.Prompt.model_validate(prompt).arguments[0].required
