"""Conversations with Claude over HTTP, behind gateways that refuse or edit what they are sent."""

import json
import types

import pytest

from tests.support.claude import ask, blocks_in
from tests.support.messages_api import BINDING_BETA, check_rules, sign
from tests.support.model_api import Error, call, mock_api
from tests.support.model_checks import Refusal
from trio_mcp_host import AgentClient, AgentOptions
from trio_mcp_host.models import AnthropicModel
from trio_mcp_host.testing import FakeServer

FIND = call("ToolSearch", query="select:mcp__s__echo")
ECHO = call("mcp__s__echo", text="hi")
THROUGH = call("CallTool", {"name": "mcp__s__echo", "arguments": {"text": "hi"}})


def client_of(api, server=None, **more):
    servers = {"s": server or FakeServer()}
    return AgentClient(
        AgentOptions(env=api.env, mcp_servers=servers, allowed_tools=["mcp__s"], **more)
    )


def messages_api(api):
    return api.apis["/v1/messages"]


def thoughts(body):
    return len(blocks_in(body["messages"], "thinking"))


async def test_behind_a_gateway_claude_gets_deferred_tools_and_cache_breakpoints():
    async with mock_api([FIND, ECHO, "Done."]) as api, client_of(api) as client:
        assert (await ask(client)).result == "Done."
    last = api.requests[-1]
    assert (api.refusals, thoughts(last), last["tools"][-1]["defer_loading"]) == ([], 2, True)
    assert json.dumps(last).count("cache_control") == 3


async def test_a_late_tool_brings_its_beta_header():
    async with mock_api(["One.", "Two."]) as api, client_of(api, tool_search=False) as client:
        await ask(client)
        await client.host.add_server("late", FakeServer())
        await ask(client)
    assert (api.refusals, api.requests[1]["messages"][-1]["role"]) == ([], "system")
    assert ["anthropic-beta" in headers for headers in api.headers] == [False, True]


@pytest.mark.parametrize(
    "refuses", [["defer_loading"], ["tool_reference"], ["cache_control", "defer_loading"]], ids=str
)
async def test_a_form_that_is_refused_is_tried_once_in_each_conversation(refuses, caplog):
    server, more = FakeServer(), call("ToolSearch", query="select:mcp__s__sleep")
    async with mock_api([FIND, THROUGH, more, "One.", FIND, "Two."]) as api:
        messages_api(api).refuses = refuses
        model = AnthropicModel(env=api.env)
        for answer in ("One.", "Two."):
            async with client_of(api, server, model=model) as client:
                assert (await ask(client)).result == answer
    assert server.calls == [("echo", {"text": "hi"})]
    refused = [refusal.partition(":")[0] for refusal in api.refusals]
    assert (refused, thoughts(api.requests[-4])) == ([*refuses, refuses[-1]], 2)
    assert ("cache_control" in str(api.requests[-1])) != ("cache_control" in refuses)
    assert "needs nothing special" in caplog.text


async def test_a_model_that_takes_no_system_message_gets_a_late_tool_as_text():
    script = ["One.", Error(400, "Bad request"), "Two."]
    async with mock_api(script) as api, client_of(api, tool_search=False) as client:
        await ask(client)
        await client.host.add_server("late", FakeServer())
        assert (await ask(client)).result == "Two."
    last = api.requests[-1]["messages"][-1]
    assert (api.refusals, last["role"], "input_schema" in str(last)) == ([], "user", True)


async def test_one_conversations_400_does_not_cost_another_its_thinking():
    script = [FIND, "One.", FIND, Error(400, "Could not process image"), "Plain.", "Two."]
    async with mock_api(script) as api:
        model = AnthropicModel(env=api.env)
        async with client_of(api, model=model) as alice, client_of(api, model=model) as bob:
            answers = [(await ask(client)).result for client in (alice, bob, alice)]
    assert (answers, api.refusals) == (["One.", "Plain.", "Two."], [])
    assert ("CallTool" in str(api.requests[-2]), thoughts(api.requests[-1])) == (True, 2)


@pytest.mark.parametrize("name", ["set_cache_control", "cache_control", "tool_reference"])
async def test_a_400_that_quotes_one_users_tool_changes_no_other_conversation(name):
    refusal = Error(400, f"tools.2.input_schema: the schema of {name} is invalid")
    bobs = iter([FIND, "One.", "Two."])

    def script(body):
        if "Alice" not in str(body):
            return next(bobs)
        return FIND if len(body["messages"]) == 1 else refusal

    async with mock_api(script) as api:
        model = AnthropicModel(env=api.env)
        async with client_of(api, model=model) as alice, client_of(api, model=model) as bob:
            assert (await ask(bob)).result == "One."
            assert (await ask(alice, "I am Alice.")).is_error
            assert (await ask(bob)).result == "Two."
    last = api.requests[-1]
    assert (api.refusals, thoughts(last), last["tools"][-1].get("defer_loading")) == ([], 2, True)
    assert json.dumps(last).count("cache_control") == 3


async def test_a_wrapper_that_hides_fixed_tools_gets_no_request_refused():
    async with mock_api([FIND, THROUGH, "Done."]) as api:
        inner = AnthropicModel(env=api.env, native_tool_search=False)
        async with client_of(api, model=types.SimpleNamespace(reply=inner.reply)) as client:
            assert (await ask(client)).result == "Done."
    assert (api.refusals, api.requests[-1]["tools"][-1]["name"]) == ([], "CallTool")


def stamping(api, *, drop=None):
    """A gateway that puts something new in the system prompt from the second request on."""

    def edit(body):
        body = body | {"system": "Stamped."} if len(api.requests) > 1 else body
        return {key: value for key, value in body.items() if key != drop}

    return edit


async def test_thinking_that_is_bound_elsewhere_is_dropped_by_the_api_from_then_on(caplog):
    async with mock_api([ECHO, ECHO, "One.", "Two."]) as api, client_of(api) as client:
        messages_api(api).edit = stamping(api)
        assert [(await ask(client)).result for _ in range(2)] == ["One.", "Two."]
    assert len(api.refusals) == caplog.text.count("bound to a different conversation") == 1
    assert all(headers["anthropic-beta"] == BINDING_BETA for headers in api.headers[2:])
    assert (thoughts(api.requests[-1]), messages_api(api).dropped) == (3, 3)


@pytest.mark.parametrize(
    ("drop", "refuses", "thinking", "refusals"),
    [
        ("thinking", [], None, 2),
        (None, ["block_binding"], None, 2),
        (None, [], {"type": "enabled", "budget_tokens": 1024}, 1),
    ],
)
async def test_where_drop_block_cannot_be_sent_the_thinking_is_left_out(
    drop, refuses, thinking, refusals
):
    async with mock_api([ECHO, ECHO, "Done."]) as api, client_of(api, thinking=thinking) as client:
        messages_api(api).edit, messages_api(api).refuses = stamping(api, drop=drop), refuses
        assert (await ask(client)).result == "Done."
    assert (len(api.refusals), thoughts(api.requests[-1])) == (refusals, 1)
    assert "block_binding" not in str(api.requests[-1])


async def test_a_400_about_credit_costs_no_result_however_often_it_comes():
    broke = Error(400, "Your credit balance is too low to access the Anthropic API.")
    async with mock_api([ECHO, broke, broke, "Done."]) as api, client_of(api) as client:
        assert [(await ask(client)).is_error for _ in range(3)] == [True, True, False]
    [result] = blocks_in(api.requests[-1]["messages"], "tool_result")
    assert (api.refusals, result["content"][0]["text"]) == ([], "hi")


def three_turns():
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in "ab"]
    body = {"model": "claude-x", "max_tokens": 9, "system": "s", "tools": tools, "messages": []}
    for number in range(3):
        body["messages"].append({"role": "user", "content": "Go."})
        thought = {"type": "thinking", "thinking": "", "signature": sign(body, number)}
        content = [thought, {"type": "text", "text": "So."}]
        body["messages"].append({"role": "assistant", "content": content})
    body["messages"].append({"role": "user", "content": "Go."})
    return body


LATER = {"name": "c", "input_schema": {"type": "object"}, "defer_loading": True}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("edit", "refusal"),
    [
        (lambda body: body.update(system="t"), "bound to"),
        (lambda body: body["tools"].pop(), "bound to"),
        (lambda body: body["tools"][1].update(defer_loading=True), "bound to"),
        (lambda body: body["messages"][2].update(content="Stop."), "messages.3.* bound to"),
        (lambda body: body["messages"][3]["content"].pop(0), "messages.5.* bound to"),
        (lambda body: body["messages"].insert(6, SYSTEM), "system message"),
        (lambda body: body["messages"][1]["content"].pop(0), None),
        (lambda body: body["messages"][5]["content"].pop(0), None),
        (lambda body: body["tools"].append(LATER), None),
        (lambda body: body["tools"][0].update(cache_control={"type": "ephemeral"}), None),
        (lambda body: body["messages"].append(SYSTEM), None),
    ],
)
def test_what_the_mock_counts_as_a_change(edit, refusal):
    edit(body := three_turns())
    if refusal is None:
        assert check_rules(body) is body
    else:
        with pytest.raises(Refusal, match=refusal):
            check_rules(body)
