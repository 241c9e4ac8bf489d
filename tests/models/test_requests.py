"""From a `ModelRequest` to each API's body. Every body here also passes that API's checks."""

import copy
import json
import math
import struct

import hypothesis
import pytest
from hypothesis import strategies as st

from tests.support.chat_api import check_openai
from tests.support.messages_api import check_anthropic
from tests.support.model_api import anthropic_body, openai_body, responses_body
from tests.support.model_fakes import assistant, image, png, request, result, text, tool, use, user
from tests.support.responses_api import check_responses

MARK = {"cache_control": {"type": "ephemeral"}}


def anthropic(request, **options):
    return check_anthropic(anthropic_body(request, **options))


def openai(request, **options):
    return check_openai(openai_body(request, **options))


def returning(*blocks, is_error=False):
    return request(assistant(use()), user(result("a", *blocks, is_error=is_error)))


def last_result(body):
    return body["messages"][-1]["content"][0]


def searched():
    return request(
        assistant(use("a", "ToolSearch"), use("b", "ToolSearch"), use("c", "direct")),
        user(result("a", text("found, gone")), result("b", text("gone")), result("c")),
        tools=[tool("found"), tool("ToolSearch"), tool("direct")],
        deferred=frozenset({"found", "direct"}),
        references={"a": ["found", "gone"], "b": ["gone"], "not in the history": ["direct"]},
    )


def test_native_tool_search():
    body = anthropic(searched(), native_tool_search=True)
    assert body["tools"] == [
        tool("ToolSearch") | MARK,
        tool("found") | {"defer_loading": True},
    ]
    assert body["messages"][-1]["content"] == [
        result("a", {"type": "tool_reference", "tool_name": "found"}),
        result("b", text("gone")),
        result("c") | MARK,
    ]


def test_native_only_on_anthropics_own_url():
    own = anthropic(searched(), native_tool_search=None)
    other = anthropic(searched(), native_tool_search=None, base_url="http://gateway.test")
    assert own == anthropic(searched(), native_tool_search=True)
    assert (other["tools"], other["messages"]) == (searched().tools, searched().messages)


def test_cache_breakpoints_leave_room_for_one_more():
    turns = [assistant(text("a")), user(text("b"))] * 3
    body = anthropic(request(*turns, system="s", tools=[tool()]), extra_body=MARK)
    marked = [n for n, m in enumerate(body["messages"]) if "cache_control" in m["content"][-1]]
    assert (body["system"], marked) == ([text("s") | MARK], [4, 6])


def test_thinking_and_unknown_blocks_go_back_to_where_they_came_from():
    signed = {"type": "thinking", "thinking": "A", "signature": "c2ln"}
    unsigned = {"type": "thinking", "thinking": "B", "signature": "openai:reasoning"}
    unknown, extra = {"type": "new", "data": [1]}, {"extra_content": {"signature": "s"}}
    mixed = request(assistant(signed, unsigned, unknown, use() | extra), user(result("a")))
    assert json.loads(anthropic_body(mixed))["messages"][1] == assistant(signed, unknown, use())
    call = {"id": "a", "type": "function", "function": {"name": "t", "arguments": "{}"}, **extra}
    assert json.loads(openai_body(mixed))["messages"][1] == {
        "role": "assistant",
        "content": None,
        "reasoning": "B",
        "tool_calls": [call],
    }


def test_an_error_keeps_its_image_and_its_mark():
    failed = returning(text("no"), png(), is_error=True)
    mark = "The tool reported an error:"
    assert last_result(anthropic(failed))["content"] == [text(mark), text("no"), png()]
    answer, follow_up = openai(failed)["messages"][-2:]
    assert answer["content"].startswith(f"{mark}\nno\n")
    assert follow_up["content"][1]["image_url"]["url"].endswith(png()["source"]["data"])


def jpeg(width, height):
    comment = b"\xff\xfe" + struct.pack(">H", 1002) + bytes(1000)
    frame = b"\xff\xc0" + struct.pack(">HBHH", 17, 8, height, width)
    return image(b"\xff\xd8" + comment + frame, "image/jpeg")


@pytest.mark.parametrize(
    ("picture", "cause"),
    [(png(1, 8001), "8000 pixels"), (jpeg(8001, 1), "8000 pixels"), (png(1, 1, 4 << 20), "5 MB")],
)
def test_an_image_over_a_limit_costs_only_itself(picture, cause):
    fine = [png(8000, 8000, 1 << 20), jpeg(8000, 8000), image(b"\xff\xd8\xff", "image/jpeg")]
    note, *kept = last_result(anthropic(returning(picture, *fine)))["content"]
    assert cause in note["text"]
    assert kept == fine


@pytest.mark.parametrize(
    ("count", "size", "kept"), [(20, 0, 20), (21, 0, 11), (30, 0, 20), (7, 2_900_000, 4)]
)
def test_the_oldest_images_make_room(count, size, kept):
    pictures = [png(n, 1, size) for n in range(count)]
    content = last_result(json.loads(anthropic_body(returning(*pictures))))["content"]
    assert [block for block in content if block["type"] == "image"] == pictures[-kept:]
    assert openai_body(returning(*pictures)).count(b"data:image/png") == kept


def test_openai_gets_the_tools_it_has_room_for(caplog):
    names = [f"mcp__s__t{n}" for n in range(200)]
    crowded = request(
        assistant(use("a", names[150]), use("b", "ToolSearch")),
        user(result("a"), result("b")),
        tools=[tool(name) for name in [*names, "ReadToolOutput"]],
        references={"b": [names[199]]},
    )
    shown = [entry["function"]["name"] for entry in openai(crowded)["tools"]]
    assert shown == [*names[:125], names[150], names[199], "ReadToolOutput"]
    assert "only 128 of 201 tools" in caplog.text
    assert len(json.loads(openai_body(crowded, max_tools=500))["tools"]) == 201


words = st.text(st.characters(), min_size=1, max_size=6) | st.sampled_from([" ", "\n", "\ud83d"])
names = st.sampled_from(["one", "two", "ToolSearch"])
values = words | st.sampled_from([math.nan, math.inf, 1, None])
texts = words.map(text)


@st.composite
def conversations(draw):
    messages, references = [], {}
    for turn in range(draw(st.integers(0, 3))):
        ids = [f"{'x' * draw(st.sampled_from([1, 60]))}{turn}_{n}" for n in range(3)]
        ids = ids[: draw(st.integers(0, 3))]
        calls = [use(id, draw(names | words), value=draw(values)) for id in ids]
        contents = st.lists(texts | st.just(png()), max_size=3)
        results = [result(id, *draw(contents), is_error=draw(st.booleans())) for id in ids]
        messages.append(assistant(*draw(st.lists(texts, max_size=2)), *calls))
        messages.append(user(*results, *draw(st.lists(texts, max_size=2))))
        references |= {id: draw(st.lists(names, unique=True)) for id in ids}
    tools = [
        tool(name, properties={"p": {"default": draw(values)}})
        for name in draw(st.lists(names, unique=True))
    ]
    fields = {"tools": tools, "deferred": draw(st.frozensets(names)), "references": references}
    return request(*messages, system=draw(words | st.just("")), **fields)


@hypothesis.given(conversations())
def test_any_conversation_is_valid_and_left_unchanged(conversation):
    before = copy.deepcopy(conversation)
    anthropic(conversation, native_tool_search=True)
    anthropic(conversation, base_url="http://gateway.test")
    openai(conversation)
    check_responses(responses_body(conversation))
    check_responses(responses_body(conversation, native_tool_search=False))
    assert conversation == before
