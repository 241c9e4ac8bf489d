"""The mock is only worth something if it refuses what the real APIs refuse."""

import json
import math

import httpx2
import pytest

from tests.support.chat_api import check_openai
from tests.support.messages_api import check_anthropic
from tests.support.model_api import KEY, call, mock_api
from tests.support.model_checks import Refusal
from tests.support.model_fakes import assistant, image, png, result, text, tool, use, user

GO = user(text("go"))
MARK = {"cache_control": {"type": "ephemeral"}}
REFERENCE = {"type": "tool_reference", "tool_name": "t"}
MESSAGES = {"model": "m", "max_tokens": 1, "messages": [GO]}


def history(*messages):
    return {"messages": [GO, *messages]}


def returning(*blocks, is_error=False):
    return history(assistant(use()), user(result("a", *blocks, is_error=is_error)))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"surprise": 1}, "body.surprise: unknown key"),
        ({"max_tokens": "1"}, "body.max_tokens: not int"),
        ({"tools": [{"name": "t"}]}, "body.tools.0.*: missing"),
        (returning(text("a") | {"annotations": {}}), "content.0.content.0.annotations: unknown"),
        (returning({"type": "audio"}), "content.0.content.0.type"),
        (history(assistant(use())), "unpaired"),
        (history(assistant(use()), GO), "unpaired"),
        (history(assistant(text("a")), user(result("a"))), "unpaired"),
        (history(assistant(use()), user(text("a"), result("a"))), "come first"),
        (history(*[assistant(use()), user(result("a"))] * 2), "unique"),
        (history(assistant(use("a.b")), user(result("a.b"))), "illegal id"),
        (history(assistant(), GO), "message is empty"),
        (history(assistant({"type": "thinking", "thinking": "", "signature": ""})), "signature"),
        (returning(text(" ")), "text block is empty"),
        (returning(text("\ud800")), "surrogate"),
        (returning(png(), is_error=True), "must be text"),
        (returning(png(8001)), "8000 pixels"),
        (returning(*[png()] * 101), "too many images"),
        (returning(image(b"<svg>", "image/svg+xml")), "media_type"),
        (returning(image(b"\xff\xd8\xff", "image/png")), "not the image/png"),
        (returning(REFERENCE), "absent tool"),
        (returning(REFERENCE, text("a")) | {"tools": [tool()]}, "mixed"),
        ({"tools": [tool("a.b")]}, "illegal tool name"),
        ({"tools": [tool("a" * 65)]}, "illegal tool name"),
        ({"tools": [tool(), tool()]}, "unique"),
        ({"tools": [tool(type="string")]}, "must be object"),
        ({"tools": [tool(anyOf=[{}])]}, "union at the top"),
        ({"tools": [tool(properties={"a": {"type": "int"}})]}, "invalid JSON Schema"),
        ({"tools": [tool(properties={"a[]": {}})]}, "property key"),
        ({"tools": [tool(default=math.nan)]}, "NaN"),
        ({"tools": [tool() | {"defer_loading": True}]}, "every tool is deferred"),
        ({"tools": [tool() | {"defer_loading": True} | MARK]}, "cannot be a cache breakpoint"),
        ({"system": [text("a") | MARK] * 5}, "too many cache breakpoints"),
    ],
)
def test_the_messages_api_refuses(fields, cause):
    with pytest.raises(Refusal, match=cause):
        check_anthropic(MESSAGES | fields)


def function(name="t", **schema):
    parameters = {"type": "object", "properties": {}, **schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calls(id="a", name="t", arguments="{}"):
    entry = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [entry]}


ANSWER = {"role": "tool", "tool_call_id": "a", "content": "1"}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/bmp;base64,AAAA"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (history(calls(), ANSWER | {"is_error": True}), "is_error: unknown key"),
        (history(calls(), ANSWER | {"content": [PICTURE]}), "messages.2.content.0.type"),
        (history(calls(arguments={}), ANSWER), "arguments: not str"),
        (history(calls(arguments="{"), ANSWER), "not valid JSON"),
        (history(calls(name="a b"), ANSWER), "illegal tool name"),
        (history(calls("a" * 41)), "illegal id"),
        (history(calls(), GO, ANSWER), "unpaired"),
        (history(ANSWER), "unpaired"),
        (history({"role": "assistant", "content": None}), "no content"),
        (history(user(PICTURE)), "unsupported image"),
        ({"tools": []}, "1 to 128"),
        ({"tools": [function(f"t{n}") for n in range(129)]}, "1 to 128"),
        ({"tools": [function("a.b")]}, "illegal tool name"),
        ({"tools": [function(properties={"a": {"type": "array"}})]}, "missing items"),
    ],
)
def test_chat_completions_refuses(fields, cause):
    with pytest.raises(Refusal, match=cause):
        check_openai(MESSAGES | fields)


async def test_refusals_are_answered_and_recorded():
    async with mock_api([]) as api, httpx2.AsyncClient(verify=False) as client:
        url, key = f"{api.url}/v1/chat/completions", {"authorization": f"Bearer {KEY}"}
        no_key = await client.post(url, json=MESSAGES)
        bad = await client.post(url, json=MESSAGES | {"surprise": 1}, headers=key)
    assert (no_key.status_code, bad.status_code) == (401, 400)
    assert api.refusals == ["invalid key", "body.surprise: unknown key"]


async def test_other_clients_are_served_when_not_strict():
    async with (
        mock_api(lambda body: call("t", n=body["surprise"]), strict=False) as api,
        httpx2.AsyncClient(verify=False) as client,
    ):
        await client.head(api.url)
        body = json.dumps(MESSAGES | {"surprise": 1})
        response = await client.post(f"{api.url}/v1/messages?beta=true", content=body)
    assert response.json()["content"] == [use("toolu_0", n=1)]
    assert (api.refusals, api.connections) == ([], 1)
