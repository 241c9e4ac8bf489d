"""Replies as servers really stream them."""

import copy

import pytest

from tests.support.model_checks import sse
from tests.support.model_fakes import (
    FakeNetwork,
    block_events,
    chunk,
    message_events,
    request,
    respond,
    text,
    use,
)
from trio_mcp_host import ModelError
from trio_mcp_host.models import AnthropicModel, OpenAIModel

DONE = "data: [DONE]\n\n"
COUNTED = {"usage": {"prompt_tokens": 1}}
USAGE = {"choices": []} | COUNTED


@pytest.fixture
def read(monkeypatch):
    def read(kind, *steps, on_event=None):
        return FakeNetwork(monkeypatch).model(kind, respond(*steps)).reply(request(), on_event)

    return read


async def test_unknown_blocks_deltas_and_events_pass_unchanged(read):
    events = message_events(
        *block_events(0, {"type": "redacted_thinking", "data": "opaque"}),
        {"type": "new_event"},
        *block_events(
            1,
            {"type": "summary", "content": None},
            {"type": "summary_delta", "content": "So "},
            {"type": "summary_delta", "content": "far.", "count": 2},
        ),
        *block_events(
            2,
            {"type": "server_tool_use", "input": {}},
            {"type": "input_json_delta", "partial_json": '{"q": 1}'},
        ),
        *block_events(3, text("x"), {"type": "citations_delta", "citation": {"n": 1}}),
        stop_reason="pause_turn",
    )
    seen = []

    async def on_event(event):
        seen.append(event)

    reply = await read(AnthropicModel, *copy.deepcopy(events), on_event=on_event)
    assert reply.content == [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "summary", "content": "So far.", "count": 2},
        {"type": "server_tool_use", "input": {"q": 1}},
        {**text("x"), "citations": [{"n": 1}]},
    ]
    assert (reply.stop_reason, seen) == ("pause_turn", events)


async def test_a_refusal_keeps_its_details(read):
    details = {"type": "refusal", "category": "cyber", "explanation": "No."}
    end = {"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": details}}
    assert (await read(AnthropicModel, end)).stop_details == details


async def test_a_reply_may_come_whole_in_its_first_event(read):
    message = {"content": [use(a=1)], "stop_reason": "tool_use"}
    events = {"type": "message_start", "message": message}, {"type": "message_stop"}
    reply = await read(AnthropicModel, *events)
    assert (reply.content, reply.stop_reason) == ([use(a=1)], "tool_use")


@pytest.mark.parametrize(("first_id", "words"), [("other", ["new"]), ("msg", ["new", "old"])])
async def test_a_reply_that_begins_again_replaces_the_first(read, first_id, words):
    start = {"type": "message_start", "message": {"id": first_id}}
    first = start, *block_events(0, text("old")), *block_events(1, text("old"))
    reply = await read(AnthropicModel, *first, *message_events(*block_events(0, text("new"))))
    assert reply.content == list(map(text, words))


async def test_a_call_may_start_without_input(read):
    start = {"type": "tool_use", "id": "a", "name": "t"}
    delta = {"type": "input_json_delta", "partial_json": '{"a": 1}'}
    events = message_events(*block_events(0, start, delta), *block_events(1, start))
    reply = await read(AnthropicModel, *events)
    assert [block["input"] for block in reply.content] == [{"a": 1}, {}]


async def test_later_usage_replaces_earlier_but_for_nulls(read):
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 7, "output_tokens": 1}}}
    usage = {"input_tokens": None, "output_tokens": 9}
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
    assert (await read(AnthropicModel, start, end)).usage == {"input_tokens": 7, "output_tokens": 9}


async def test_a_stream_may_be_split_anywhere(read):
    stream = "".join(map(sse, message_events(*block_events(0, text("hi"))))).replace("\n", "\r\n")
    assert (await read(AnthropicModel, *stream)).content == [text("hi")]


def piece(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


TWO_CALLS = {
    "interleaved": [
        piece("one", '{"a"', index=0, id="x"),
        piece("two", "{", index=1, id="y"),
        piece(None, ": 1}", index=0),
        piece(None, "}", index=1),
    ],
    "always index 0": [
        piece("one", '{"a": 1}', index=0, id="x"),
        piece("two", "", index=0, id="y"),
    ],
    "no index": [piece("one", '{"a"', id="x"), piece(None, ": 1}"), piece("two", "{}", id="y")],
    "no index or id": [piece("one", '{"a": 1}'), piece("two", "{}")],
    "id and name repeated": [
        piece("one", '{"a"', index=0, id="x"),
        piece("one", ": 1}", index=0, id="x"),
        piece("two", None, index=1, id="y"),
    ],
    "a new id for each piece": [
        piece("one", '{"a"', index=0, id="x"),
        piece("", ": 1}", index=0, id="z"),
        piece("two", None, index=1, id="y"),
    ],
    "name in pieces": [
        piece("o", None, index=0, id="x"),
        piece("ne", '{"a": 1}', index=0),
        piece("two", None, index=1, id="y"),
    ],
    "arguments as objects": [piece("one", {"a": 1}, index=0), piece("two", {}, index=1)],
}


@pytest.mark.parametrize("form", TWO_CALLS)
@pytest.mark.parametrize("end", [[chunk("tool_calls")], [chunk("stop"), DONE]])
async def test_calls_as_compatible_servers_send_them(read, form, end):
    reply = await read(OpenAIModel, *TWO_CALLS[form], *end)
    assert [(b["name"], b["input"]) for b in reply.content] == [("one", {"a": 1}), ("two", {})]
    assert len({block["id"] for block in reply.content} - {""}) == 2
    assert reply.stop_reason == "tool_use"


@pytest.mark.parametrize(
    ("last", "stop_reason"),
    [
        (chunk("eos", content="no"), "end_turn"),
        (chunk("stop", content=[text("no")]), "end_turn"),
        (chunk("length", content="no"), "max_tokens"),
        (chunk("content_filter", content="no"), "refusal"),
        (chunk("stop", refusal="no"), "refusal"),
    ],
)
async def test_finish_reasons(read, last, stop_reason):
    reply = await read(OpenAIModel, {"choices": []}, chunk(content=None), last, DONE)
    assert (reply.content, reply.stop_reason) == ([text("no")], stop_reason)


async def test_cached_tokens_are_counted_once(read):
    details = {"cached_tokens": 60, "cache_write_tokens": 10}
    usage = {"prompt_tokens": 100, "completion_tokens": 5, "prompt_tokens_details": details}
    reply = await read(OpenAIModel, chunk("stop"), {"choices": None, "usage": usage}, DONE)
    assert reply.usage == {
        "input_tokens": 30,
        "output_tokens": 5,
        "cache_read_input_tokens": 60,
        "cache_creation_input_tokens": 10,
    }


async def test_what_a_server_wants_back_is_kept(read):
    signed = piece("t", "{}", index=0, id="x", extra_content={"signature": "s"})
    thinking, use = (await read(OpenAIModel, chunk(reasoning="Hm."), signed, DONE)).content
    assert thinking == {"type": "thinking", "thinking": "Hm.", "signature": "openai:reasoning"}
    assert use["extra_content"] == {"signature": "s"}


@pytest.mark.parametrize(
    ("kind", "events"),
    [
        (OpenAIModel, [chunk(content="DELETE"), DONE]),
        (OpenAIModel, [piece("delete", None, index=0, id="x"), DONE]),
        (OpenAIModel, [piece("delete", None, index=0, id="x"), USAGE, DONE]),
        (OpenAIModel, [piece("delete", " ", index=0, id="x") | COUNTED, DONE]),
        (OpenAIModel, [piece("delete", None, index=0), piece("list", "{}", index=1), DONE]),
        (OpenAIModel, [chunk(role="assistant") | COUNTED, DONE]),
        (OpenAIModel, [chunk(content="DELETE") | COUNTED, DONE]),
        (OpenAIModel, [chunk(content="DELETE") | COUNTED, USAGE, DONE]),
        (OpenAIModel, [chunk(content="DELETE"), USAGE, chunk(content=" FROM"), USAGE, DONE]),
        (AnthropicModel, message_events(stop_reason=None)),
    ],
)
async def test_a_stream_that_ends_with_no_reason_is_no_reply(monkeypatch, kind, events):
    with pytest.raises(ModelError, match="before the reply was complete"):
        await FakeNetwork(monkeypatch).model(kind, respond(*events), max_retries=0).reply(request())


@pytest.mark.parametrize(
    ("content", "stop_reason"),
    [(chunk(content="4"), "end_turn"), (piece("list", "{}", index=0, id="x"), "tool_use")],
)
async def test_a_server_that_gives_no_reason_ends_with_its_usage(read, content, stop_reason):
    reply = await read(OpenAIModel, content, chunk(content="", refusal=""), USAGE, DONE)
    assert (len(reply.content), reply.stop_reason) == (1, stop_reason)
