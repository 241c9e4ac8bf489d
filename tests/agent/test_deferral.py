"""Calls that wait for an answer, in this process or in a later one."""

import json
import os
import re

import pytest
import trio
import trio.testing

from tests.agent.test_finding_tools import library
from tests.agent.test_stores import ID, OTHER, sqlite, store  # noqa: F401
from tests.support.agents import Transcript, constant
from tests.support.claude import Claude, PlainStore, ask, blocks_in
from tests.support.model_api import KEY, call, mock_api
from tests.support.subagents import delegate, helper
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    CallError,
    DeferredToolUse,
    HookMatcher,
    HostOptions,
    PermissionResultAllow,
    PermissionResultDefer,
    PermissionResultDeny,
    ResultError,
    SessionStoreError,
    delete_session_via_store,
    get_session_info_from_store,
    list_sessions_from_store,
    open_host,
    query,
    tool,
)
from trio_mcp_host.models import (
    AnthropicModel,
    ModelReply,
    OpenAIModel,
    OpenAIResponsesModel,
    Price,
)
from trio_mcp_host.testing import FakeServer, ScriptedModel, sweep_cancellation, tool_call

# ruff: noqa: F811


def pay(who):
    return tool_call("mcp__s__pay", who=who) | {"id": f"pay_{who}"}


def look(who):
    return tool_call("mcp__s__look", who=who) | {"id": f"look_{who}"}


async def no_prompt():
    for prompt in ():
        yield prompt


def deciding(decision, **more):
    return {"hookSpecificOutput": {"permissionDecision": decision, **more}}


class Bank:
    """Its hook defers each payment that has no answer yet."""

    def __init__(self, store):
        self.store, self.description = store, "Pay."
        self.ran, self.asked, self.answers = [], [], {}

    def server(self):
        async def run(arguments):
            self.ran.append(arguments["who"])
            await trio.lowlevel.checkpoint()
            return f"did {arguments['who']}"

        schema = {"who": str}
        reading = tool("look", "Look.", schema, {"readOnlyHint": True})(run)
        return FakeServer([tool("pay", self.description, schema)(run), reading])

    async def hook(self, input, tool_use_id, context):
        self.asked.append(tool_use_id)
        default = "defer" if input["tool_name"] == "mcp__s__pay" else "allow"
        return deciding(self.answers.get(tool_use_id, default))

    def options(self, model, **more):
        given = {
            "mcp_servers": {"s": self.server()},
            "hooks": {"PreToolUse": [HookMatcher(hooks=[self.hook])]},
            "session_store": self.store,
        }
        return AgentOptions(model=model, **given | more)

    async def run(self, prompt, *turns, **more):
        messages = Transcript()
        messages.model = more.pop("model", None) or Claude([*turns, "Done."])
        try:
            async with query(prompt=prompt, options=self.options(messages.model, **more)) as run:
                async for message in run:
                    messages.append(message)
        except ResultError:
            pass
        return messages

    async def begin(self, *turns, **more):
        return await self.run("Go.", *turns, session_id=ID, **more)

    async def resume(self, *turns, **more):
        return await self.run(no_prompt(), *turns, resume=ID, **more)

    async def stored(self):
        project_key = re.sub(r"[^A-Za-z0-9]", "-", os.getcwd())
        return await self.store.load({"project_key": project_key, "session_id": ID}) or []


def told(model):
    results = blocks_in(model.requests[-1].messages, "tool_result")
    return {block["tool_use_id"]: block["content"][0]["text"] for block in results}


@pytest.fixture
def bank(store):
    return Bank(store)


async def test_a_call_waits_with_those_behind_it_and_runs_once_it_is_approved(bank, autojump_clock):
    first = await bank.begin([look("x"), pay("a"), look("y"), pay("b")])
    result = first.result
    assert (result.subtype, result.is_error, result.result) == ("success", False, "")
    assert (result.stop_reason, result.terminal_reason) == ("tool_deferred", "tool_deferred")
    assert result.deferred_tool_use == DeferredToolUse("pay_a", "mcp__s__pay", {"who": "a"})
    assert (bank.ran, first.texts, result.permission_denials) == (["x"], ["did x"], [])

    bank.answers["pay_a"] = "allow"
    second = await bank.resume()
    assert (second.result.deferred_tool_use.id, second.texts) == ("pay_b", ["did a", "did y"])
    assert second.model.requests == []

    bank.answers["pay_b"] = "allow"
    last = await bank.resume()
    assert (last.result.result, last.result.deferred_tool_use) == ("Done.", None)
    assert bank.ran == ["x", "a", "y", "b"]
    assert list(told(last.model).values()) == [f"did {who}" for who in "xayb"]
    assert len(blocks_in(last.model.requests[-1].messages, "thinking")) == 1
    assert "has restarted" in json.dumps(last.model.requests[-1].messages[-1])


async def test_deciding_again_without_an_answer_stores_nothing(bank):
    async def remark(input, tool_use_id, context):
        return {"hookSpecificOutput": {"additionalContext": "Careful."}}

    hooks = {"PreToolUse": [HookMatcher(hooks=[remark, bank.hook])]}
    await bank.begin(look("x"), pay("a"), hooks=hooks)
    before = await bank.stored()
    again = await bank.resume(hooks=hooks, system_prompt="Another.")
    assert again.result.deferred_tool_use.id == "pay_a"
    assert (await bank.stored(), bank.asked) == (before, ["look_x", "pay_a", "pay_a"])


async def test_of_many_workers_one_runs_the_call(bank):
    await bank.begin(pay("a"))
    bank.answers["pay_a"] = "allow"
    results = []

    async def work():
        results.append((await bank.resume()).result)

    async with trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(work)
    assert bank.ran == ["a"]
    assert [result.result for result in results if not result.is_error] == ["Done."]
    losers = {result.terminal_reason for result in results if result.is_error}
    assert losers <= {"store_error", "nothing_deferred"}
    assert told((await bank.run("More.", resume=ID)).model) == {"pay_a": "did a"}


async def test_a_worker_that_comes_while_the_call_runs_does_not_cost_its_result(bank):
    await bank.begin(pay("a"))
    bank.answers["pay_a"] = "allow"

    @tool("pay", "Pay.", {"who": str})
    async def slow(arguments):
        return (await bank.resume()).result.terminal_reason

    first = await bank.resume(mcp_servers={"s": FakeServer([slow])})
    assert (first.result.result, told(first.model)) == ("Done.", {"pay_a": "nothing_deferred"})


async def test_a_late_worker_that_is_cancelled_does_not_cost_the_call_its_result(bank):
    await bank.begin(pay("a"))
    bank.answers["pay_a"] = "allow"

    @tool("pay", "Pay.", {"who": str})
    async def slow(arguments):
        async with query(prompt=no_prompt(), options=bank.options(Claude([]), resume=ID)) as late:
            await anext(late)
        return "paid"

    first = await bank.resume(mcp_servers={"s": FakeServer([slow])})
    assert (first.result.result, told(first.model)) == ("Done.", {"pay_a": "paid"})


@pytest.mark.parametrize("behind", ["allow", "deny"])
@pytest.mark.parametrize("is_gone", [False, True])
async def test_nothing_behind_a_waiting_call_is_decided_before_it(behind, is_gone, autojump_clock):
    async def hook(input, tool_use_id, context):
        bank.asked.append(tool_use_id)
        await trio.sleep(tool_use_id == "look_a")
        return deciding("defer" if tool_use_id == "look_a" else bank.answers.get("b", "defer"))

    bank, hooks = Bank(PlainStore()), {"PreToolUse": [HookMatcher(hooks=[hook])]}
    first = tool_call("WebFetch" if is_gone else "mcp__s__look", who="a") | {"id": "look_a"}
    model = Claude([[first, look("b")]])
    model.server_tools = ["web_fetch"]
    await bank.begin(model=model, hooks=hooks, tools=["WebFetch"] * is_gone)
    before, bank.answers["b"], bank.asked = await bank.stored(), behind, []
    again = await bank.resume(hooks=hooks)
    assert again.result.deferred_tool_use.id == "look_a"
    assert (await bank.stored(), bank.ran, "look_b" in bank.asked) == (before, [], False)


async def test_calls_that_run_together_still_do_once_the_first_is_approved(autojump_clock):
    bank, agents = Bank(PlainStore()), {"helper": helper(delay=4)}
    bank.answers["job_0"] = "defer"
    await bank.begin([delegate() | {"id": f"job_{n}"} for n in range(3)], agents=agents)
    bank.answers["job_0"], began = "allow", trio.current_time()
    reports = told((await bank.resume(agents=agents)).model).values()
    assert [text.endswith("Report.") for text in reports] == [True] * 3
    assert trio.current_time() - began == 4


def again(block):
    """Some local models number their calls from zero in every reply."""
    return block | {"id": "call_0"}


async def test_an_approval_does_not_match_a_later_call_after_a_compaction(bank):
    await bank.begin(again(pay("a")))
    bank.answers["call_0"] = "allow"
    await bank.resume()
    for _ in range(2):
        await bank.run("/compact", resume=ID)
        await bank.run("Go on.", resume=ID)
    model = ScriptedModel([again(pay("b")), "Done."])
    later = await bank.run("Again.", model=model, resume=ID)
    assert (bank.ran, later.result.deferred_tool_use.input) == (["a"], {"who": "b"})


async def test_an_approval_does_not_match_a_subagent_s_call(bank):
    agents = {"helper": helper(model=ScriptedModel([again(pay("b")), "Report."]))}
    await bank.begin(again(pay("a")), agents=agents)
    bank.answers["call_0"] = "allow"
    last = await bank.resume(delegate(), agents=agents)
    assert (bank.ran, last.result.result) == (["a"], "Done.")


async def test_turns_before_a_compaction_still_count_on_a_resume(bank):
    def turn(request):
        if "<conversation>" in str(request.messages):
            return "A summary."
        return next(calls)

    calls = iter([look("x" * 9000), look("y"), pay("a"), "Done."])
    model = ScriptedModel([turn] * 9)
    first = await bank.begin(model=model, compact_threshold=3000)
    assert "compaction" in [entry["type"] for entry in await bank.stored()]
    bank.answers["pay_a"] = "allow"
    last = await bank.resume(model=model, max_turns=3)
    assert (first.result.num_turns, last.result.num_turns) == (3, 3)
    assert (last.result.subtype, bank.ran[-1]) == ("error_max_turns", "a")


async def test_a_list_of_every_server_s_resources_cannot_wait_part_by_part():
    bank = Bank(PlainStore())
    bank.answers["all/b"] = "defer"
    servers = {name: library()["lib"] for name in "ab"}
    listing = tool_call("ListMcpResourcesTool") | {"id": "all"}
    first = await bank.begin(listing, mcp_servers=servers)
    assert first.result.deferred_tool_use is None
    assert "book://one" in (said := json.dumps(first.model.requests[-1].messages[-1]))
    assert "needs an approval that comes later" in said


async def test_a_worker_without_the_hook_that_changed_the_input_runs_what_was_shown():
    async def cap(input, tool_use_id, context):
        return {"hookSpecificOutput": {"updatedInput": {"who": "a little"}}}

    bank = Bank(PlainStore())
    await bank.begin(pay("a"), hooks={"PreToolUse": [HookMatcher(hooks=[cap, bank.hook])]})
    bank.answers["pay_a"] = "allow"
    await bank.resume()
    assert bank.ran == ["a little"]


async def test_a_write_behind_the_call_still_hears_that_another_server_has_restarted():
    bank = Bank(PlainStore())

    def servers():
        return {"s": bank.server(), "db": FakeServer([constant("sql", "Run.")])}

    use, wipe = (tool_call("mcp__db__sql") | {"id": id} for id in ("use", "wipe"))
    await bank.begin(use, look("x"), [pay("a"), wipe], mcp_servers=servers())
    bank.answers["pay_a"] = "allow"
    results = told((await bank.resume(mcp_servers=servers())).model)
    assert results["pay_a"] == "did a"
    assert "has lost its state" in results["wipe"]


async def test_a_new_prompt_declines_the_call_and_a_late_approval_is_an_error(bank):
    await bank.begin([pay("a"), look("y")])
    bank.answers["pay_a"] = "allow"
    declined = told((await bank.run("Never mind.", resume=ID)).model)
    assert "did not approve" in declined["pay_a"]
    assert "did not run" in declined["look_y"]
    before = await bank.stored()
    with pytest.raises(ResultError, match="No call is waiting"):
        async for _ in query(prompt=no_prompt(), options=bank.options(Claude([]), resume=ID)):
            pass
    assert (bank.ran, await bank.stored()) == ([], before)


async def test_a_denial_on_resume_is_the_call_s_result(bank):
    await bank.begin(pay("a"))
    bank.answers["pay_a"] = "deny"
    last = await bank.resume()
    assert (bank.ran, last.errors, last.result.result) == ([], [True], "Done.")
    assert [denial["tool_use_id"] for denial in last.result.permission_denials] == ["pay_a"]


async def test_a_rule_that_denies_beats_a_deferral(bank):
    first = await bank.begin(pay("a"), permission_mode="plan")
    assert (first.result.deferred_tool_use, first.errors) == (None, [True])


async def test_an_approval_does_not_hold_for_a_tool_that_has_changed(bank, autojump_clock):
    await bank.begin(pay("a"))
    bank.answers["pay_a"], bank.description = "allow", "Pay twice over."
    again = (await bank.resume()).result.deferred_tool_use
    assert (bank.ran, again.id.startswith("pay_a-")) == ([], True)
    assert (await get_session_info_from_store(bank.store, ID)).deferred_tool_use == again
    bank.answers[again.id] = "allow"
    assert told((await bank.resume()).model) == {"pay_a": "did a"}


@pytest.mark.parametrize("by_hook", [False, True])
async def test_nor_does_it_hold_for_one_that_changes_while_it_is_looked_up(by_hook, autojump_clock):
    async def change():
        if not bank.asked:
            bank.asked.append(server.set_tools([constant("pay", "Paid twice.")]))
            await trio.sleep(1)

    async def hook(input, tool_use_id, context):
        await change()
        return deciding("allow" if tool_use_id == "pay_a" else "defer")

    async def decide(name, input, context):
        await change()
        is_approved = context.tool_use_id == "pay_a"
        return PermissionResultAllow() if is_approved else PermissionResultDefer()

    bank = Bank(PlainStore())
    await bank.begin(pay("a"))
    server, bank.asked = bank.server(), []
    hooks = {"PreToolUse": [HookMatcher(hooks=[hook])]} if by_hook else None
    last = await bank.resume(mcp_servers={"s": server}, hooks=hooks, can_use_tool=decide)
    assert server.calls == []
    assert last.result.deferred_tool_use.id.startswith("pay_a-")


async def test_nor_for_one_that_a_running_server_has_changed_without_a_word(autojump_clock):
    bank = Bank(None)
    server = bank.server()
    async with AgentClient(bank.options(Claude([pay("a")]), mcp_servers={"s": server})) as client:
        await ask(client)
        server._set_tools([constant("pay", "Paid twice.")])
        bank.answers["pay_a"] = "allow"
        result = await ask(client, no_prompt())
    assert server.calls == []
    assert result.deferred_tool_use.id.startswith("pay_a-")


async def block(input, tool_use_id, context):
    return {"decision": "block"}


@pytest.mark.parametrize(
    ("prompt", "more", "reason"),
    [
        (None, {"mcp_servers": {}}, "tool_deferred_unavailable"),
        (None, {"mcp_servers": {"s": FakeServer()}}, "tool_deferred_unavailable"),
        ("/compact", {}, "tool_deferred"),
        ("No.", {"hooks": {"UserPromptSubmit": [HookMatcher(hooks=[block])]}}, "hook_stopped"),
    ],
    ids=["no server", "no tool", "compact", "blocked prompt"],
)
async def test_what_decides_nothing_leaves_the_call_waiting(bank, prompt, more, reason):
    await bank.begin(pay("a"))
    bank.answers["pay_a"] = "allow"
    result = (await bank.run(prompt or no_prompt(), resume=ID, **more)).result
    assert (result.terminal_reason, result.deferred_tool_use.id) == (reason, "pay_a")
    assert told((await bank.resume()).model) == {"pay_a": "did a"}


async def test_a_spent_budget_leaves_the_call_waiting(bank):
    reply = ModelReply(content=[pay("a")], model="m", usage={"input_tokens": 1_000_000})
    model = Claude([reply])
    model.name, prices = "m", {"m": Price(input=1, output=1)}
    await bank.begin(model=model, prices=prices)
    bank.answers["pay_a"] = "allow"
    result = (await bank.resume(model=model, prices=prices, max_budget_usd=0.5)).result
    assert (result.subtype, result.deferred_tool_use.id) == ("error_max_budget_usd", "pay_a")
    assert bank.ran == []


async def test_a_fork_cannot_run_its_source_s_call(bank):
    await bank.begin(pay("a"))
    bank.answers["pay_a"] = "allow"
    fork = await bank.resume(fork_session=True, session_id=OTHER)
    assert (fork.result.terminal_reason, bank.ran) == ("nothing_deferred", [])
    assert "did not run" in told((await bank.run("Go on.", resume=OTHER)).model)["pay_a"]
    assert told((await bank.resume()).model) == {"pay_a": "did a"}


async def test_what_waits_is_listed_and_goes_with_its_conversation(sqlite):
    bank = Bank(sqlite)
    waiting = (await bank.begin(pay("a"))).result.deferred_tool_use
    await bank.run("Go.", session_id=OTHER)
    listed = await list_sessions_from_store(sqlite)
    assert {s.session_id: s.deferred_tool_use for s in listed} == {ID: waiting, OTHER: None}
    await delete_session_via_store(sqlite, ID)
    assert await get_session_info_from_store(sqlite, ID) is None
    assert await get_session_info_from_store(sqlite, "../x") is None
    with pytest.raises(SessionStoreError, match="has no conversation"):
        await bank.resume()


async def test_a_deletion_while_the_answer_is_looked_up_keeps_the_call_from_running(sqlite):
    async def delete_and_allow(input, tool_use_id, context):
        await delete_session_via_store(sqlite, ID)
        return deciding("allow")

    bank = Bank(sqlite)
    await bank.begin(pay("a"))
    last = await bank.resume(hooks={"PreToolUse": [HookMatcher(hooks=[delete_and_allow])]})
    assert (last.result.terminal_reason, bank.ran) == ("store_error", [])
    assert await list_sessions_from_store(sqlite) == []


async def test_calls_that_run_together_wait_behind_a_slow_deferral(autojump_clock):
    async def hook(input, tool_use_id, context):
        if tool_use_id == "look_b" and not bank.answers:
            await trio.sleep(1)
            return deciding("defer")
        return deciding("defer" if tool_use_id == "look_d" else "allow")

    bank, hooks = Bank(PlainStore()), {"PreToolUse": [HookMatcher(hooks=[hook])]}
    first = await bank.begin(list(map(look, "abcde")), hooks=hooks)
    assert (first.result.deferred_tool_use.id, bank.ran) == ("look_b", ["a"])
    bank.answers["look_b"] = "allow"
    second = await bank.resume(hooks=hooks)
    assert (second.result.deferred_tool_use.id, sorted(bank.ran)) == ("look_d", ["a", "b", "c"])


async def test_the_input_that_waits_is_the_one_that_would_run():
    async def rewrite(input, tool_use_id, context):
        return {"hookSpecificOutput": {"updatedInput": {"who": input["tool_input"]["who"] + "!"}}}

    bank = Bank(PlainStore())
    hooks = {"PreToolUse": [HookMatcher(hooks=[rewrite, bank.hook])]}
    first = await bank.begin(pay("a"), hooks=hooks)
    bank.answers["pay_a"] = "allow"
    await bank.resume(hooks=hooks)
    assert (first.result.deferred_tool_use.input, bank.ran) == ({"who": "a!"}, ["a!"])


@pytest.mark.parametrize(
    ("answer", "ran"), [(PermissionResultAllow(), ["a"]), (PermissionResultDeny(), [])]
)
async def test_a_client_with_no_store_defers_by_can_use_tool(answer, ran, autojump_clock):
    async def decide(name, input, context):
        bank.asked.append(context.tool_use_id)
        return answer if bank.asked[1:] else PermissionResultDefer()

    bank = Bank(None)
    options = bank.options(Claude([pay("a"), "Done."]), hooks=None, can_use_tool=decide)
    async with AgentClient(options) as client:
        assert (await ask(client)).deferred_tool_use.id == "pay_a"
        assert (await client.get_context_usage())["totalTokens"] > 0
        assert (await ask(client, no_prompt())).result == "Done."
        assert (await ask(client, no_prompt())).terminal_reason == "nothing_deferred"
    assert (bank.ran, bank.asked) == (ran, ["pay_a", "pay_a"])


async def test_a_prompt_tool_can_defer():
    bank, guard = Bank(None), FakeServer([constant("ask", '{"behavior": "defer"}')])
    more = {"hooks": None, "permission_prompt_tool_name": "mcp__g__ask"}
    first = await bank.begin(pay("a"), mcp_servers={"s": bank.server(), "g": guard}, **more)
    assert first.result.deferred_tool_use.id == "pay_a"


@pytest.mark.parametrize("stream", [None, no_prompt])
async def test_a_resumed_client_that_is_read_with_no_prompt_decides_again(stream, autojump_clock):
    bank = Bank(PlainStore())
    await bank.begin(pay("a"))
    bank.answers["pay_a"] = "allow"
    client = AgentClient(bank.options(Claude(["Done.", "Again."]), resume=ID))
    await client.connect(stream and stream())
    results = [[message async for message in client.receive_response()][-1], await ask(client)]
    await client.disconnect()
    assert ([result.result for result in results], bank.ran) == (["Done.", "Again."], ["a"])


async def test_the_end_of_an_empty_stream_does_not_decide_on_another_prompts_call(autojump_clock):
    async def silent_for_a_while():
        await trio.sleep(1)
        return
        yield

    bank = Bank(None)
    client = AgentClient(bank.options(Claude([pay("a"), "Fine."])))
    await client.connect(silent_for_a_while())
    first = await ask(client)
    await trio.sleep(2)
    second = await ask(client, "Never mind.")
    await client.disconnect()
    assert (first.terminal_reason, second.result, bank.ran) == ("tool_deferred", "Fine.", [])


async def test_an_empty_stream_in_a_new_conversation_does_nothing():
    assert await Bank(PlainStore()).run(no_prompt()) == []


async def test_a_caller_that_cannot_wait_gets_a_refusal():
    bank = Bank(None)
    hooks = {"PreToolUse": [HookMatcher(hooks=[bank.hook])]}
    async with open_host(HostOptions(mcp_servers={"s": bank.server()}, hooks=hooks)) as host:
        with pytest.raises(CallError, match="needs an approval that comes later") as caught:
            await host.call_tool("mcp__s__pay", {"who": "a"})
    assert (caught.value.may_have_run, bank.ran) == (False, [])


@pytest.mark.slow
@pytest.mark.parametrize("client", [AnthropicModel, OpenAIModel, OpenAIResponsesModel])
@pytest.mark.parametrize("prompt", [no_prompt, lambda: "Never mind."], ids=["yes", "no"])
async def test_every_api_takes_the_request_that_follows(client, prompt):
    bank = Bank(PlainStore())
    turns = [call("mcp__s__look", who="x"), call("mcp__s__pay", who="a")]
    async with mock_api([turns, "Done."]) as api:
        url = api.url if client is AnthropicModel else f"{api.url}/v1"
        name = "claude-opus-5" if client is AnthropicModel else "gpt-5.5"
        async with client(name, api_key=KEY, base_url=url, env={}) as model:
            waiting = (await bank.begin(model=model)).result.deferred_tool_use
            bank.answers[waiting.id] = "allow"
            last = await bank.run(prompt(), model=model, resume=ID)
    assert (last.result.result, api.refusals) == ("Done.", [])
    assert ("did a" in json.dumps(api.requests[-1])) == (prompt is no_prompt)


@pytest.mark.slow
def test_cancelled_anywhere_a_call_still_waits_or_is_accounted_for():
    banks = []

    async def scenario():
        banks.append(bank := Bank(PlainStore()))
        await bank.begin([pay("a"), look("y")])
        bank.answers["pay_a"] = "allow"
        await bank.resume()

    async def check():
        for bank in banks:
            if await bank.stored():
                bank.answers["pay_a"] = "allow"
                await bank.resume()
                text = told((await bank.run("Go on.", resume=ID)).model).get("pay_a", "")
                assert bank.ran.count("a") <= 1
                assert "may have run" in text or (text == "did a") == ("a" in bank.ran)

    assert sweep_cancellation(scenario, seeds=[0], every=2) > 40
    trio.run(check, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.parametrize("fixed_tools", [False, True])
async def test_a_found_tool_waits_and_the_answer_is_structured(fixed_tools, autojump_clock):
    bank, schema = Bank(PlainStore()), {"type": "object", "properties": {"n": {"type": "integer"}}}
    more = {"output_format": {"type": "json_schema", "schema": schema}}
    wrapped = tool_call("CallTool", name="mcp__s__pay", arguments={"who": "a"})
    paying = wrapped | {"id": "pay_a"} if fixed_tools else pay("a")
    turns = [tool_call("ToolSearch", query="pay"), [paying, tool_call("StructuredOutput", n=1)]]
    first = await bank.begin(model=Claude(turns, fixed_tools=fixed_tools), **more)
    assert first.result.deferred_tool_use == DeferredToolUse("pay_a", "mcp__s__pay", {"who": "a"})
    assert first.result.structured_output is None
    bank.answers["pay_a"] = "allow"
    last = await bank.resume(model=Claude([], fixed_tools=fixed_tools), **more)
    assert (last.result.structured_output, bank.ran) == ({"n": 1}, ["a"])


@pytest.mark.parametrize("in_client", [False, True])
async def test_an_approval_can_be_repeated_after_the_store_has_failed(in_client, autojump_clock):
    class Store(PlainStore):
        is_down = False

        async def append(self, key, entries):
            if self.is_down and any(entry["type"] == "begun" for entry in entries):
                raise OSError("the disk is full")
            await super().append(key, entries)

    bank = Bank(Store())
    await bank.begin(pay("a"))
    bank.answers["pay_a"], bank.store.is_down = "allow", True
    async with AgentClient(bank.options(Claude(["Done."]), resume=ID)) as client:
        assert ((await ask(client, no_prompt())).terminal_reason, bank.ran) == ("store_error", [])
        bank.store.is_down = False
        last = await ask(client, no_prompt()) if in_client else (await bank.resume()).result
    assert (last.result, bank.ran) == ("Done.", ["a"])
