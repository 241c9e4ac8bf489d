"""The Responses API: the mock's own rules first, then our client under them."""

import json

import openai
import pytest

from tests.support.model_api import KEY, Turn, call, mock_api, responses_body
from tests.support.model_checks import Refusal
from tests.support.model_fakes import (
    FakeNetwork,
    assistant,
    png,
    request,
    respond,
    result,
    text,
    tool,
    use,
    user,
)
from tests.support.responses_api import check_responses
from trio_mcp_host import ModelError
from trio_mcp_host.models import OpenAIResponsesModel

GO = {"role": "user", "content": "go"}
CALL = {"type": "function_call", "call_id": "a", "name": "t", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "1"}
REASONING = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "x"}
PARAMETERS = {"type": "object", "properties": {}}
FUNCTION = {"type": "function", "name": "t", "parameters": PARAMETERS, "strict": False}


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([CALL], "No tool output"),
        ([OUTPUT], "No tool call"),
        ([CALL | {"call_id": "a" * 65}], "illegal id"),
        ([REASONING, GO], "without its following item"),
        ([REASONING | {"encrypted_content": None}, CALL, OUTPUT], "not found"),
        ([{"role": "assistant", "content": [{"type": "input_text", "text": "a"}]}], "is output"),
        ([{"type": "additional_tools", "role": "user", "tools": [FUNCTION]}], "input.1"),
    ],
)
def test_the_mock_refuses(items, cause):
    with pytest.raises(Refusal, match=cause):
        check_responses({"model": "m", "store": False, "input": [GO, *items]})


@pytest.mark.parametrize(("instructions", "dropped"), [("Be brief.", []), ("Changed.", ["rs_0"])])
async def test_the_official_client_takes_the_mock_for_the_service(instructions, dropped):
    options = {"model": "gpt-6", "store": False, "tools": [FUNCTION]}
    async with (
        mock_api([["Looking.", call("t")], "Done."]) as api,
        openai.AsyncOpenAI(api_key=KEY, base_url=f"{api.url}/v1") as client,
    ):
        async with client.responses.stream(
            input=[GO], instructions="Be brief.", **options
        ) as first:
            events = [event async for event in first]
        response = openai.types.responses.Response.model_validate(events[-1].response.to_dict())
        items = [e.item.to_dict() for e in events if e.type == "response.output_item.done"]
        history = [GO, *items, OUTPUT | {"call_id": items[-1]["call_id"]}]
        async with client.responses.stream(
            input=history, instructions=instructions, **options
        ) as s:
            assert (await s.get_final_response()).output_text == "Done."
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert (api.refusals, api.apis["/v1/responses"].dropped) == ([], dropped)


async def test_tools_that_come_later_cost_no_reasoning():
    script = [["Looking.", call("ToolSearch")], call("found", '{ "a":1 }'), call("late"), "Done."]
    tools = [tool("ToolSearch")]
    fields = {"references": {}, "additions": {}, "deferred": frozenset({"found", "late", "direct"})}
    messages = []
    async with mock_api(script) as api:
        model = OpenAIResponsesModel("gpt-6", env=api.env)
        for turn in range(4):
            reply = await model.reply(request(*messages, tools=tools, **fields))
            last = reply.content[-1].get("id")
            messages += [assistant(*reply.content), user(result(last, text("ok")))]
            if turn < 2:
                fields["references"][last] = ["found"]
                tools.append(tool("late" if turn else "found"))
            if turn == 1:
                fields["additions"][len(messages)] = ["late"]
                tools.append(tool("direct"))
    assert (api.refusals, api.apis["/v1/responses"].dropped) == ([], [])
    for before, after in zip(api.requests, api.requests[1:], strict=False):
        assert after | {"input": after["input"][: len(before["input"])]} == before
    sent = api.requests[-1]["input"]
    assert [[t["name"] for t in i["tools"]] for i in sent if "tools" in i] == [["found"], ["late"]]
    assert sum(item["type"] == "reasoning" for item in sent) == 3
    assert '{ "a":1 }' in [item.get("arguments") for item in sent]
    assert sent[2]["phase"] == "commentary"


async def test_a_reply_that_was_all_reasoning_does_not_spoil_the_next_request():
    async with mock_api([Turn([], "max_tokens"), "Done."]) as api:
        model = OpenAIResponsesModel("gpt-6", env=api.env)
        first = await model.reply(request())
        await model.reply(request(assistant(*first.content), user(text("Go on."))))
    assert (first.stop_reason, api.refusals) == ("max_tokens", [])


async def test_items_go_back_without_ids_once_their_reasoning_is_left_out():
    async with mock_api([["Looking.", call("t")], "Done."]) as api:
        model = OpenAIResponsesModel("gpt-6", env=api.env)
        _, words, asked = (await model.reply(request())).content
        await model.reply(request(assistant(words, asked), user(result(asked["id"]))))
    sent = api.requests[1]["input"]
    assert not any("id" in item for item in sent)
    assert (sent[1]["content"], sent[1]["phase"]) == ("Looking.", "commentary")


def test_another_model_s_conversation_can_be_continued():
    signed = {"type": "thinking", "thinking": "A", "signature": "c2ln"}
    history = assistant(signed, text("Hm."), use("a" * 70, "a b")), user(result("a" * 70, png()))
    _, words, asked, output = check_responses(responses_body(request(*history)))["input"]
    assert (words["content"], asked["name"], asked["arguments"]) == ("Hm.", "a_b", "{}")
    assert output["output"][0]["type"] == "input_image"


def message(words, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": words}], **fields}


def event(name, **fields):
    return {"type": f"response.{name}", **fields}


ITEMS = [message("Hi.", id="m"), CALL | {"arguments": '{"a": 1}'}]
STREAMS = {
    "only the last event": [event("completed", response={"output": ITEMS})],
    "only finished items": [
        *(event("output_item.done", output_index=n, item=item) for n, item in enumerate(ITEMS)),
        event("completed", response={"output": []}),
    ],
    "no positions, and items that finish together": [
        event("output_item.added", item=message("", id="m")),
        event("output_text.delta", item_id="m", delta="Hi."),
        event("output_item.added", item=CALL | {"arguments": ""}),
        event("function_call_arguments.delta", item_id="a", delta='{"a": 1}'),
        *(event("output_item.done", item=item) for item in ITEMS),
        event("completed", response={"output": ITEMS}),
    ],
    "new ids, and deltas that fall short": [
        event("output_item.added", output_index=0, item=message("", id="x")),
        event("output_text.delta", output_index=0, item_id="y", delta="H"),
        event("output_item.added", output_index=1, item=CALL | {"arguments": ""}),
        event("function_call_arguments.delta", output_index=1, delta="{"),
        event("completed", response={"output": ITEMS}),
    ],
}


@pytest.mark.parametrize("form", STREAMS)
async def test_streams_as_other_servers_send_them(monkeypatch, form):
    model = FakeNetwork(monkeypatch).model(OpenAIResponsesModel, respond(*STREAMS[form]))
    reply = await model.reply(request())
    blocks = [{k: v for k, v in block.items() if k != "openai"} for block in reply.content]
    assert (blocks, reply.stop_reason) == ([text("Hi."), use(a=1)], "tool_use")


async def test_an_unknown_item_goes_back_and_a_refusal_is_explained(monkeypatch):
    unknown = {"type": "compaction", "encrypted_content": "x"}
    refusal = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    done = event("completed", response={"output": [unknown, refusal]})
    reply = (
        await FakeNetwork(monkeypatch).model(OpenAIResponsesModel, respond(done)).reply(request())
    )
    assert (reply.stop_reason, reply.stop_details["explanation"]) == ("refusal", "No.")
    assert json.loads(responses_body(request(assistant(*reply.content))))["input"][1] == unknown


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        (event("failed", response={"error": {"code": "bio_policy", "message": "m"}}), "refusal"),
        (event("failed", response={"error": None}), "server_error"),
        ({"type": "error", "code": "rate_limit_exceeded", "message": "m"}, "rate_limit"),
        ({"type": "error", "error": {"code": "insufficient_quota", "message": "m"}}, "quota"),
        (event("in_progress", response={}), "connection"),
    ],
)
async def test_a_failure_in_mid_stream_has_a_kind(monkeypatch, last, kind):
    model = FakeNetwork(monkeypatch).model(OpenAIResponsesModel, respond(last), max_retries=0)
    with pytest.raises(ModelError) as caught:
        await model.reply(request())
    assert caught.value.kind == kind
