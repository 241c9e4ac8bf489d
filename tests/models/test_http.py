"""The clients over real HTTP, against the strict mock."""

import contextlib
import gc
import logging
import traceback

import pytest
import trio

from tests.support.model_api import KEY, Error, Turn, call, mock_api
from tests.support.model_fakes import assistant, png, request, result, text, tool, user
from trio_mcp_host import ModelError
from trio_mcp_host.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel

THINKING = {"type": "thinking", "thinking": "Let me see.", "signature": "c2ln"}


@pytest.fixture(params=[AnthropicModel, OpenAIModel, OpenAIResponsesModel])
def client(request):
    """Makes a client for each API in turn, from an environment."""
    name = "claude" if request.param is AnthropicModel else "gpt"
    return lambda env: request.param(name, env=env)


def texts(reply):
    return [block["text"] for block in reply.content]


async def test_a_tool_turn_on_one_connection(client):
    script = [[THINKING, "Looking.", call("t", path="é\u2028"), call("t")], "Done."]
    async with mock_api(script) as api, client(api.env) as model:
        first = await model.reply(request(system="Be brief.", tools=[tool()]))
        thinking, words, one, two = first.content
        results = user(result(one["id"], png(), is_error=True), result(two["id"]), text("More."))
        second = await model.reply(request(assistant(*first.content), results))
    assert (thinking["thinking"], words["text"]) == ("Let me see.", "Looking.")
    assert (one["name"], one["input"], two["input"]) == ("t", {"path": "é\u2028"}, {})
    assert (first.stop_reason, first.model, first.id) == ("tool_use", model.name, "msg_1")
    assert (first.usage["input_tokens"], first.usage["output_tokens"]) == (10, 5)
    assert (texts(second), second.stop_reason) == (["Done."], "end_turn")
    assert "Let me see." in str(api.requests[1])
    assert (api.refusals, api.connections) == ([], 1)


async def test_a_bare_client_keeps_no_connection(client):
    async with mock_api(["a", "b"]) as api:
        model = client(api.env)
        await model.reply(request())
        await model.reply(request())
    assert api.connections == 2


async def test_a_client_outlasts_the_first_of_its_users(client):
    async with mock_api(["a", "b"]) as api, client(api.env) as model:
        async with model:
            await model.reply(request())
        await model.reply(request())
    assert api.connections == 1


async def test_events_are_those_of_the_messages_api(client):
    from anthropic.types import RawMessageStreamEvent
    from pydantic import TypeAdapter

    events = []

    async def on_event(event):
        events.append(TypeAdapter(RawMessageStreamEvent).validate_python(event))

    async with mock_api([["Hello", call("t", a=1)]]) as api:
        await client(api.env).reply(request(), on_event)
    edges = [e.type.removeprefix("content_") for e in events if e.type != "content_block_delta"]
    assert edges == [
        "message_start",
        *["block_start", "block_stop"] * 2,
        "message_delta",
        "message_stop",
    ]
    assert [e.delta.text for e in events[2:4]] == ["He", "llo"]


@pytest.mark.parametrize(
    ("arguments", "stop_reason"),
    [
        ('{"path": "/tm', "max_tokens"),
        ("{}", "max_tokens"),
        ("", "max_tokens"),
        ('{"a": 1}', "refusal"),
        ('{"path": "/tm', "tool_use"),
        ("[1]", "tool_use"),
        ('{"a": NaN}', "tool_use"),
        ('{"a": 1e999}', "tool_use"),
        pytest.param("[" * 200_000, "tool_use", id="deep"),
    ],
)
async def test_arguments_cut_off_or_broken_cost_that_call(client, arguments, stop_reason):
    async with mock_api([Turn([call("t", a=1), call("t", arguments)], stop_reason)]) as api:
        reply = await client(api.env).reply(request())
    assert [block["input"] for block in reply.content] == [{"a": 1}, None]
    assert reply.stop_reason == stop_reason


async def test_a_real_drop_is_retried(client, hasty_clock):
    async with mock_api([Turn("half", end="drop"), Error(529), "whole"]) as api:
        reply = await client(api.env).reply(request())
    assert texts(reply) == ["whole"]


@pytest.mark.parametrize("how", ["cancel", "raise"])
async def test_stopping_in_mid_stream_leaves_nothing_behind(client, how):
    async def on_event(event):
        if how == "raise":
            raise KeyError("the caller's own")
        scope.cancel()
        await trio.lowlevel.checkpoint()

    async with mock_api([Turn("a", end="hang"), "b"]) as api, client(api.env) as model:
        with trio.CancelScope() as scope, pytest.raises(KeyError, match="the caller's own"):
            await model.reply(request(), on_event)
        assert scope.cancelled_caught == (how == "cancel")
        gc.collect()  # Trio warns of any async generator that was left open.
        assert texts(await model.reply(request())) == ["b"]


async def test_an_error_body_that_is_left_unread_leaves_nothing_behind(client):
    script = [Error(400, "x" * 500_000), "b"]
    async with mock_api(script) as api, client(api.env) as model:
        with contextlib.suppress(ModelError):
            await model.reply(request())
        gc.collect()
        assert texts(await model.reply(request())) == ["b"]
    assert api.connections == 2


async def test_a_redirect_is_not_followed(client):
    async with mock_api([]) as other:
        moved = Error(307, headers={"location": f"{other.url}/v1/messages"})
        async with mock_api([moved]) as api:
            with pytest.raises(ModelError, match=f"redirects to {other.url}"):
                await client(api.env).reply(request())
    assert other.connections == 0


async def test_the_key_shows_nowhere(client, caplog):
    caplog.set_level(logging.INFO)
    script = [Error(500, KEY, {"retry-after": "0"}), Error(401, f"\x1b[2J{KEY} is wrong")]
    async with mock_api(script) as api:
        model = client(api.env)
        with pytest.raises(ModelError, match=r"refused the key .*\*\*\* is wrong") as caught:
            await model.reply(request())
    assert "trying again" in caplog.text
    shown = "".join(traceback.format_exception(caught.value)) + repr(model) + caplog.text
    assert KEY not in shown
    assert "\x1b" not in str(caught.value)
    assert (caught.value.status, caught.value.__context__) == (401, None)
