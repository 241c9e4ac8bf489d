"""`agents=` and the `Agent` tool."""

import json

import pytest
import trio

from tests.agent.test_deferral import no_prompt
from tests.support.agents import constant, converse
from tests.support.claude import PlainStore, SmallModel, ask
from tests.support.subagents import EachModel, delegate, helper, text_of, top
from tests.support.web import URL, fetched, searched
from trio_mcp_host import (
    AgentClient,
    AgentDefinition,
    AgentOptions,
    AssistantMessage,
    ConfigError,
    HookMatcher,
    ModelError,
    PermissionResultAllow,
    PermissionResultDefer,
    PermissionResultDeny,
    ResultError,
    SessionStoreError,
    SqliteSessionStore,
    StreamEvent,
    TaskNotificationMessage,
    TaskProgressMessage,
    TaskStartedMessage,
    UnknownNameError,
    UserMessage,
    delete_session_via_store,
    get_subagent_messages_from_store,
    list_subagents_from_store,
    query,
    sync,
    tool,
)
from trio_mcp_host.models import Price
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

READ, WRITE = tool_call("mcp__s__read"), tool_call("mcp__s__write", row=1)
SLEEP = tool_call("mcp__s__sleep", seconds=8)
DOLLAR_A_TOKEN = {"scripted": Price(input=1_000_000, output=0)}


def server():
    return FakeServer([constant("read", "Read.", readOnlyHint=True), constant("write", "Written.")])


async def run(agent, *turns, s=None, **options):
    options = {"mcp_servers": {"s": s or server()}, "allowed_tools": ["mcp__s"], **options}
    return await converse(*turns or [delegate()], agents={"helper": agent}, **options)


def client_of(agent, *turns, s=None, **options):
    options = {"mcp_servers": {"s": s or FakeServer()}, "allowed_tools": ["mcp__s"], **options}
    model = ScriptedModel([*(turns or [delegate()]), "Done."])
    return AgentClient(AgentOptions(model=model, agents={"helper": agent}, **options))


def reports(messages):
    return [text_of(block) for message in top(messages, UserMessage) for block in message.content]


def statuses(messages):
    return [m.status for m in messages if isinstance(m, TaskNotificationMessage)]


def offered(agent, request=0):
    return {definition["name"] for definition in agent.model.requests[request].tools}


def told(agent):
    """The results that a subagent's model last had."""
    return json.dumps(agent.model.requests[-1].messages[1:])


def hook(function, *events, matcher=None):
    async def call(input, id, context):
        return function(input)

    return {event: [HookMatcher(matcher, [call])] for event in events}


# What the two models and the application see


async def test_a_subagent_has_its_own_prompt_and_tools_and_reports_back(autojump_clock):
    agent = helper(["Reading.", READ], tools=["mcp__s__read", "Bash"], effort="low")
    said = await run(agent, system_prompt="You lead.")
    first = agent.model.requests[0]
    assert (first.system, first.effort) == ("You help.", "low")
    assert first.messages == [{"role": "user", "content": [{"type": "text", "text": "Help."}]}]
    assert offered(agent) == {"mcp__s__read", "ReadToolOutput"}
    assert "- helper: It helps." in json.dumps(said.model.requests[0].tools)
    [report] = reports(said)
    assert report.endswith("or an approval from the user.]\nReport.")
    assert "Read." not in json.dumps(said.model.requests[-1].messages)
    assert (said.init["agents"], "Agent" in said.init["tools"]) == (["helper"], True)
    assert [(type(m).__name__, getattr(m, "parent_tool_use_id", None)) for m in said[2:-3]] == [
        ("TaskStartedMessage", None),
        ("UserMessage", "call_1_0"),
        ("TaskProgressMessage", None),
        ("AssistantMessage", "call_1_0"),
        ("UserMessage", "call_1_0"),
        ("TaskUpdatedMessage", None),
        ("TaskNotificationMessage", None),
    ]
    started, _, progress, reply, _, _, ended = said[2:-3]
    assert [block.name for block in reply.content] == ["mcp__s__read"]
    assert (started.tool_use_id, started.description) == ("call_1_0", "A job")
    assert (progress.last_tool_name, progress.task_id) == ("mcp__s__read", started.task_id)
    assert (ended.status, ended.summary, ended.usage["tool_uses"]) == ("completed", "Report.", 1)
    assert (said.result.result, said.result.num_turns) == ("Done.", 2)


async def test_without_agents_there_is_no_tool(autojump_clock):
    said = await converse(delegate())
    assert "Agent" not in said.offered(0)
    assert said.texts[0].startswith("There is no tool named 'Agent'")


@pytest.mark.parametrize("forward", [False, True])
async def test_its_text_is_forwarded_only_on_request(autojump_clock, forward):
    said = await run(
        helper(model=ScriptedModel(["Report."])),
        forward_subagent_text=forward,
        include_partial_messages=True,
    )
    theirs = [type(m) for m in said if getattr(m, "parent_tool_use_id", None)]
    assert theirs == [UserMessage, *[StreamEvent, AssistantMessage] * forward]


async def test_it_inherits_the_model_that_the_parent_has_now(autojump_clock):
    async with client_of(helper(model="inherit")) as client:
        await client.set_model(model := ScriptedModel([delegate(), "Report.", "Done."]))
        assert (await ask(client)).result == "Done."
    assert model.requests[1].system.startswith("You help.")


async def test_a_hundred_run_at_once_and_the_next_is_refused(autojump_clock):
    began = trio.current_time()
    said = await run(helper(READ, delay=4), [delegate()] * 101)
    assert trio.current_time() - began == 8
    assert statuses(said) == ["completed"] * 100
    assert "has had its 100 (max_subagents)" in reports(said)[-1]


async def test_the_limit_on_number_is_for_each_prompt(autojump_clock):
    turns = [delegate(), delegate(), "One.", delegate()]
    async with client_of(agent := helper(), *turns, max_subagents=1) as client:
        await ask(client)
        await ask(client)
    assert len(agent.model.requests) == 2


async def test_subagents_nest_three_deep(autojump_clock):
    said = await run(agent := helper(delegate()))
    depths = [m.data["spawn_depth"] for m in said if isinstance(m, TaskStartedMessage)]
    assert depths == [1, 2, 3]
    assert ["Agent" in offered(agent, n) for n in range(3)] == [True, True, False]


async def test_no_call_runs_before_the_reader_has_seen_it(autojump_clock):
    s = server()
    options = client_of(helper(WRITE), [delegate()] * 3, s=s).options
    seen = 0
    async with query(prompt="Go.", options=options) as messages:
        async for message in messages:
            await trio.sleep(1)
            assert len(s.calls) <= seen
            seen += isinstance(message, AssistantMessage) and bool(message.parent_tool_use_id)
    assert len(s.calls) == 3


# Rights


@pytest.mark.parametrize(
    ("parents", "own"),
    [
        ({"allowed_tools": []}, {"permissionMode": "bypassPermissions", "tools": ["mcp__s"]}),
        ({"disallowed_tools": ["mcp__s__write"]}, {"tools": ["mcp__s__write"]}),
        ({"permission_mode": "plan"}, {"permissionMode": "bypassPermissions"}),
        ({}, {"permissionMode": "plan"}),
        (
            {"permission_mode": "bypassPermissions", "allowed_tools": []},
            {"permissionMode": "default"},
        ),
        ({}, {"tools": []}),
        ({}, {"tools": ["mcp__s__read"]}),
        ({}, {"disallowedTools": ["mcp__s__write"]}),
        ({}, {"disallowedTools": ["mcp__s__Write"]}),
        ({}, {"mcpServers": []}),
    ],
)
async def test_the_stricter_of_the_two_decides(autojump_clock, parents, own):
    said = await run(helper(WRITE, **own), s=(s := server()), **parents)
    assert (s.calls, statuses(said)) == ([], ["completed"])
    assert [denial["tool_name"] for denial in said.result.permission_denials] == ["mcp__s__write"]
    assert '- mcp__s__write {"row": 1}' in reports(said)[0]


async def test_a_subagent_of_a_subagent_has_no_more_than_that(autojump_clock):
    inner, s = helper(WRITE), server()
    agents = {"outer": helper(delegate("inner"), tools=["Agent(inner)"]), "inner": inner}
    said = await converse(
        delegate("outer"), agents=agents, mcp_servers={"s": s}, permission_mode="bypassPermissions"
    )
    assert (s.calls, statuses(said)) == ([], ["completed"] * 2)
    assert "- outer" not in json.dumps(inner.model.requests[0].tools)


@pytest.mark.parametrize("rule", ["Agent", "Task", "Agent(helper)", "Task(other, Help*)"])
async def test_a_rule_denies_subagents(autojump_clock, rule):
    said = await run(agent := helper(), disallowed_tools=[rule])
    assert ("Agent" in said.offered(0), agent.model.requests) == (False, [])


@pytest.mark.parametrize("key", ["deny", "ask"])
async def test_so_does_a_rule_in_claude_codes_settings(autojump_clock, tmp_path, key):
    (tmp_path / ".claude").mkdir()
    settings = {"permissions": {key: ["Agent(helper)"]}}
    (tmp_path / ".claude/settings.json").write_text(json.dumps(settings))
    said = await converse(delegate(), agents={"helper": helper(), "other": helper()}, cwd=tmp_path)
    assert said.texts == [
        "No subagent was started: there is no type 'helper'. The types are: other."
    ]


async def test_a_change_of_mode_reaches_a_running_subagent(autojump_clock):
    s = server()
    async with client_of(helper(delegate(), WRITE), s=s) as client:
        await client.query("Go.")
        async for message in client.receive_response():
            if isinstance(message, TaskProgressMessage) and message.last_tool_name != "Agent":
                await client.set_permission_mode("plan")
    assert (s.calls, len(message.permission_denials)) == ([], 3)


async def test_it_sees_only_its_servers_and_its_own_end_with_it(autojump_clock):
    own = FakeServer([constant("peek", "Peeked.")])
    agent = helper(tool_call("mcp__own__peek"), mcpServers=["s", {"own": own}])
    said = await run(
        agent,
        delegate(),
        tool_call("mcp__own__peek"),
        mcp_servers={"s": server(), "secret": FakeServer()},
        permission_mode="bypassPermissions",
    )
    assert "mcp__s__read" in agent.model.requests[0].system
    assert "secret" not in agent.model.requests[0].system
    assert "Peeked." in told(agent)
    assert reports(said)[1].startswith("There is no tool named")
    assert (len(own.calls), own.connections) == (1, 0)


async def test_its_own_servers_are_under_the_parents_rules(autojump_clock):
    own = FakeServer([constant("peek")])
    said = await run(helper(tool_call("mcp__own__peek"), mcpServers=[{"own": own}]))
    assert (own.calls, len(said.result.permission_denials)) == ([], 1)


async def test_it_cannot_read_the_parents_saved_results(autojump_clock):
    def read_it(request):
        return tool_call("ReadToolOutput", path=request.messages[0]["content"][0]["text"])

    def pass_path(request):
        notice = request.messages[-1]["content"][0]["content"][0]["text"]
        return delegate(prompt=notice.split("saved whole in ")[1].split("\n")[0])

    s, agent = FakeServer([constant("read", "secret\n" * 900)]), helper(read_it)
    await run(agent, READ, pass_path, s=s, max_output_tokens=500, session_store=PlainStore())
    assert "Saved results: none" in told(agent)


async def test_questions_come_one_at_a_time_and_name_the_subagent(autojump_clock):
    asked = []

    async def can_use_tool(name, input, context):
        asked.append((trio.current_time(), context.agent_id))
        await trio.sleep(1)
        return PermissionResultAllow()

    said = await run(helper(WRITE), [delegate()] * 2, allowed_tools=[], can_use_tool=can_use_tool)
    assert asked[1][0] - asked[0][0] == 1
    assert {id for _, id in asked} == {m.task_id for m in said if isinstance(m, TaskStartedMessage)}


async def test_a_denial_that_interrupts_ends_the_whole_prompt(autojump_clock):
    async def can_use_tool(name, input, context):
        return PermissionResultDeny(interrupt=True)

    said = await run(helper(WRITE), [delegate()] * 2, allowed_tools=[], can_use_tool=can_use_tool)
    assert said.result.terminal_reason.startswith("aborted")
    assert (statuses(said), len(said.result.permission_denials)) == (["stopped"] * 2, 1)


async def test_a_deferral_is_a_refusal_that_the_parent_can_take_up(autojump_clock):
    async def can_use_tool(name, input, context):
        return PermissionResultDefer()

    options = {"allowed_tools": [], "can_use_tool": can_use_tool, "session_store": PlainStore()}
    said = await run(agent := helper(WRITE), delegate(), WRITE, s=(s := server()), **options)
    assert "did not run" in told(agent)
    assert 'make it yourself.\n- mcp__s__write {"row": 1}\n' in reports(said)[0]
    assert [denial["tool_input"] for denial in said.result.permission_denials] == [{"row": 1}]
    assert (said.result.deferred_tool_use.name, s.calls) == ("mcp__s__write", [])


async def test_a_subagent_that_was_deferred_starts_once_it_is_allowed(autojump_clock):
    defer = {"hookSpecificOutput": {"permissionDecision": "defer"}}
    hooks, store, agent = hook(lambda _: defer, "PreToolUse"), PlainStore(), helper(WRITE)
    said = await run(agent, [delegate()] * 2, hooks=hooks, session_store=store)
    assert (said.result.deferred_tool_use.name, agent.model.requests) == ("Agent", [])
    again = {"session_store": store, "resume": said.result.session_id}
    options = client_of(agent, "Done.", s=(s := server()), **again).options
    messages = [message async for message in query(prompt=no_prompt(), options=options)]
    assert (statuses(messages), len(s.calls), messages[-1].result) == (
        ["completed"] * 2,
        2,
        "Done.",
    )


async def test_a_message_sent_meanwhile_joins_the_parents_next_turn(autojump_clock):
    async with client_of(agent := helper(READ), s=server()) as client:
        await client.query("Go.")
        async for message in client.receive_response():
            if isinstance(message, TaskProgressMessage):
                await client.query("And be quick.")
    assert "And be quick." in str(client.options.model.requests[1].messages)
    assert "And be quick." not in told(agent)


async def test_it_hears_that_a_server_has_lost_what_the_parent_set_up(autojump_clock):
    agent = helper(tool_call("mcp__s__echo", text="x"))
    turns = [tool_call("mcp__s__echo", text="use"), [tool_call("mcp__s__crash"), delegate()]]
    await run(agent, *turns, s=FakeServer())
    assert "has restarted" in json.dumps(agent.model.requests[-1].messages)


async def test_its_skills_are_loaded_first_and_are_among_the_parents(autojump_clock, tmp_path):
    for name in ("pdf", "tax"):
        (folder := tmp_path / ".claude/skills" / name).mkdir(parents=True)
        (folder / "SKILL.md").write_text(f"---\ndescription: About {name}.\n---\nDo {name} well.")
    agent = helper(tool_call("Skill", skill="tax"), skills=["pdf"], tools=[])
    await run(agent, cwd=tmp_path)
    assert "Do pdf well." in str(agent.model.requests[0].messages)
    assert "There is no skill named 'tax'. Skills: pdf" in told(agent)
    for parents in ({"skills": ["tax"]}, {"disallowed_tools": ["Skill(pdf)"]}):
        said = await run(agent := helper(skills=["pdf"]), cwd=tmp_path, **parents)
        assert ("It needs the skill 'pdf'" in reports(said)[0], agent.model.requests) == (True, [])
    for tools, has_skills in ((None, True), ([], False)):
        await run(agent := helper(tools=tools), cwd=tmp_path)
        assert ("About tax." in agent.model.requests[0].system) == has_skills


@pytest.mark.parametrize(
    ("parents", "own", "searches"),
    [
        (["WebSearch"], None, 1),
        (["WebSearch"], ["WebSearch"], 1),
        (["WebSearch"], ["mcp__*"], 0),
        ([], ["WebSearch"], 0),
    ],
)
async def test_it_searches_the_web_only_if_both_may(autojump_clock, parents, own, searches):
    def reply(request):
        return searched() if request.server_tools else "Report."

    model = ScriptedModel([tool_call("WebSearch", query="trio"), reply, reply])
    options = {"tools": [*parents, "Task"], "permission_mode": "bypassPermissions"}
    said = await run(helper(model=model, tools=own), **options)
    assert sum(bool(request.server_tools) for request in model.requests) == searches
    assert sum(of["webSearchRequests"] for of in said.result.model_usage.values()) == searches


@pytest.mark.parametrize("others", [[], ["mcp__*"]])
async def test_its_tools_may_name_the_domains_that_it_can_fetch(autojump_clock, others):
    calls = [tool_call("WebFetch", url=url, prompt="?") for url in ("https://other.example/", URL)]
    model = ScriptedModel([*calls, fetched(), "Report."])
    agent = helper(model=model, tools=["WebFetch(domain:docs.example.com)", *others])
    said = await run(agent, tools=["WebFetch"], allowed_tools=["WebFetch"])
    assert [d["tool_input"] for d in said.result.permission_denials] == [calls[0]["input"]]
    assert "WebFetch" in offered(agent) and "It is about Trio." in told(agent)
    with pytest.raises(ConfigError, match="cannot be followed"):
        await run(helper(tools=["WebFetch(example.com)"]), tools=["WebFetch"])


async def test_it_is_not_offered_a_web_tool_that_its_model_lacks(autojump_clock):
    agent = helper()
    agent.model.server_tools = {"web_search"}
    await run(agent, tools=["WebSearch", "WebFetch"])
    assert offered(agent) & {"WebSearch", "WebFetch"} == {"WebSearch"}


# Hooks


async def test_hooks_see_a_subagents_events_with_its_id(autojump_clock):
    seen = []
    events = "UserPromptSubmit PreToolUse PostToolUse SubagentStart SubagentStop Stop".split()
    said = await run(helper(READ), hooks=hook(seen.append, *events))
    id = said[2].task_id
    assert [(i["hook_event_name"], i.get("tool_name"), i.get("agent_id")) for i in seen] == [
        ("UserPromptSubmit", None, None),
        ("PreToolUse", "Agent", None),
        ("SubagentStart", None, id),
        ("PreToolUse", "mcp__s__read", id),
        ("PostToolUse", "mcp__s__read", id),
        ("SubagentStop", None, id),
        ("PostToolUse", "Agent", None),
        ("Stop", None, None),
    ]
    assert (seen[5]["agent_type"], seen[5]["last_assistant_message"]) == ("helper", "Report.")
    assert len({(i["session_id"], i["prompt_id"]) for i in seen}) == 1


async def test_its_two_hooks_are_matched_by_type_and_speak_to_the_subagent(autojump_clock):
    def answer(input):
        if input["hook_event_name"] == "SubagentStart":
            return {"hookSpecificOutput": {"additionalContext": "Be brief."}}
        return {} if input["stop_hook_active"] else {"decision": "block", "reason": "Check it."}

    for matcher, requests in (("other", 1), ("helper", 2)):
        hooks = hook(answer, "SubagentStart", "SubagentStop", matcher=matcher)
        said = await run(agent := helper(), hooks=hooks)
        assert len(agent.model.requests) == requests
    assert "Be brief." in str(agent.model.requests[0].messages)
    assert "Check it." in told(agent)
    assert "Check it." not in str(said.model.requests[-1].messages)


@pytest.mark.parametrize(("event", "matcher"), [("PreToolUse", "Task"), ("SubagentStart", None)])
async def test_a_hook_blocks_a_subagent(autojump_clock, event, matcher):
    hooks = hook(lambda input: {"decision": "block", "reason": "No."}, event, matcher=matcher)
    said = await run(agent := helper(), hooks=hooks)
    assert (agent.model.requests, said.result.result) == ([], "Done.")
    assert f"A {event} hook blocked" in reports(said)[0]


async def test_a_hook_that_ends_the_prompt_ends_it_for_all(autojump_clock):
    hooks = hook(lambda _: {"continue_": False, "stopReason": "Enough."}, "PostToolUse")
    agents = {"fast": helper(READ), "slow": helper(WRITE, delay=4)}
    said = await converse(
        [delegate("fast"), delegate("slow")],
        agents=agents,
        mcp_servers={"s": (s := server())},
        allowed_tools=["mcp__s"],
        hooks=hooks,
    )
    assert (said.result.terminal_reason, said.result.result) == ("hook_stopped", "Enough.")
    assert len(s.calls) == 1


# Cost


async def test_the_cost_counts_a_subagent_and_usage_does_not(autojump_clock):
    said = await run(helper(READ, tokens=2), prices=DOLLAR_A_TOKEN, max_budget_usd=100)
    assert (said.result.total_cost_usd, said.result.usage["input_tokens"]) == (4, 0)


async def test_parallel_subagents_stop_at_the_parents_budget(autojump_clock):
    agent = helper(*[READ] * 9, tokens=1, delay=1)
    model = EachModel([[delegate()] * 20], tokens=1)
    client = client_of(agent, s=server(), prices=DOLLAR_A_TOKEN, max_budget_usd=5)
    async with client:
        await client.set_model(model)
        result = await ask(client)
    assert (result.subtype, result.total_cost_usd) == ("error_max_budget_usd", 5)


async def test_so_do_those_whose_model_is_dearer_than_the_parents(autojump_clock):
    agent = helper(READ, tokens=1, delay=1)
    agent.model.name = "dear"
    prices = {"scripted": Price(input=0, output=0), "dear": DOLLAR_A_TOKEN["scripted"]}
    async with client_of(agent, s=server(), prices=prices, max_budget_usd=2) as client:
        await client.set_model(EachModel([[delegate()] * 20], tokens=1))
        assert (await ask(client)).total_cost_usd == 2


async def test_so_do_those_that_are_the_first_to_ask_after_a_resume(autojump_clock):
    defer = {"hookSpecificOutput": {"permissionDecision": "defer"}}
    hooks, store = hook(lambda _: defer, "PreToolUse"), PlainStore()
    agent = helper(READ, tokens=1, delay=1)
    said = await run(agent, [delegate()] * 20, hooks=hooks, session_store=store)
    again = {"session_store": store, "resume": said.result.session_id}
    options = client_of(agent, prices=DOLLAR_A_TOKEN, max_budget_usd=2, **again).options
    with pytest.raises(ResultError, match="Reached the budget"):
        [_ async for _ in query(prompt=no_prompt(), options=options)]
    assert len(agent.model.requests) == 2


async def test_and_so_do_their_searches(autojump_clock):
    def reply(request):
        return searched() if request.server_tools else tool_call("WebSearch", query="trio")

    model = EachModel([reply], tokens=1, delay=1)
    model.server_tools = {"web_search"}
    options = {"tools": ["WebSearch"], "allowed_tools": ["WebSearch"], "max_budget_usd": 0.015}
    prices = {"scripted": Price(input=1, output=1)}
    await run(helper(model=model), [delegate()] * 9, prices=prices, **options)
    assert sum(bool(request.server_tools) for request in model.requests) == 2


async def test_its_own_budget_ends_only_the_subagent(autojump_clock):
    said = await run(helper(*[READ] * 9, tokens=1, maxBudgetUsd=2), prices=DOLLAR_A_TOKEN)
    assert "Reached the budget of $2 (maxBudgetUsd)." in reports(said)[0]
    assert (said.result.result, said.result.model_usage["scripted"]["inputTokens"]) == ("Done.", 2)


# Stopping


async def test_stop_task_ends_one_subagent_and_its_cost_stays(autojump_clock):
    options = {"prices": DOLLAR_A_TOKEN, "max_budget_usd": 100}
    messages, began = [], trio.current_time()
    async with client_of(helper(SLEEP, tokens=1), [delegate()] * 2, **options) as client:

        async def stop_soon(task_id):
            await trio.sleep(1)
            await client.stop_task(task_id)

        await client.query("Go.")
        async with trio.open_nursery() as nursery:
            async for message in client.receive_response():
                messages.append(message)
                if isinstance(message, TaskStartedMessage) and message.tool_use_id == "call_1_0":
                    nursery.start_soon(stop_soon, id := message.task_id)
        await client.stop_task(id)  # It has ended, which a caller cannot know in time.
        with pytest.raises(UnknownNameError, match="there is no task 'x'"):
            await client.stop_task("x")
    assert statuses(messages) == ["stopped", "completed"]
    assert reports(messages)[0] == (
        "The subagent did not finish. The application stopped it. "
        "These calls within it may have run: mcp__s__sleep."
    )
    assert (message.result, message.total_cost_usd, trio.current_time() - began) == ("Done.", 3, 8)


async def test_an_interrupt_stops_every_subagent_and_says_what_may_have_run(autojump_clock):
    @tool("hang", "", {})
    async def hang(arguments):
        await client.interrupt()
        await trio.sleep_forever()

    agent = helper(delegate(), tool_call("mcp__s__hang"), tokens=1)
    async with client_of(agent, s=FakeServer([hang]), prices=DOLLAR_A_TOKEN) as client:
        await client.query("Go.")
        messages = [message async for message in client.receive_response()]
        assert (await ask(client)).result == "Done."
    assert statuses(messages) == ["stopped"] * 3
    assert reports(messages)[0].endswith("may have run: Agent (2 times), mcp__s__hang.")
    assert messages[-1].model_usage["scripted"]["inputTokens"] == 4


async def test_an_interrupt_at_the_news_of_its_end_keeps_its_report(autojump_clock):
    agents = {"fast": helper(), "slow": helper(delay=8)}
    model, messages = ScriptedModel([[delegate("fast"), delegate("slow")]]), []
    async with AgentClient(AgentOptions(model=model, agents=agents)) as client:
        await client.query("Go.")
        async for message in client.receive_response():
            messages.append(message)
            if isinstance(message, TaskNotificationMessage):
                await client.interrupt()
    assert statuses(messages) == ["completed", "stopped"]
    assert reports(messages)[0].endswith("Report.")


# Bad input


@pytest.mark.parametrize(
    ("call", "agent", "words"),
    [
        (delegate("absent"), {}, "there is no type 'absent'. The types are: helper."),
        (delegate(prompt=" "), {}, "the prompt is empty"),
        (tool_call("Agent", prompt="Help."), {}, "Agent needs 'subagent_type'"),
        (delegate(), {"mcpServers": ["t"]}, "there is no server named 't'"),
        (delegate(), {"model": EachModel([WRITE]), "maxTurns": 2}, "mcp__s__write (2 times)"),
        (delegate(), {"model": EachModel([READ])}, "Reached the limit of 100 turns"),
        (delegate(), {"model": EachModel([ModelError("It is down.")])}, "It is down."),
        (delegate(), {"model": EachModel([KeyError("secret")])}, "It raised KeyError."),
        (delegate(prompt="x" * 9000), {"model": SmallModel(900, str)}, "too long"),
    ],
)
async def test_a_failure_is_an_error_for_its_own_call(autojump_clock, call, agent, words):
    said = await converse(
        [call, delegate("sound")],
        agents={"helper": helper(**agent), "sound": helper(delay=1)},
        mcp_servers={"s": server()},
        allowed_tools=["mcp__s"],
    )
    failed, sound = top(said, UserMessage)[0].content
    assert (failed.is_error, sound.is_error, said.result.result) == (True, None, "Done.")
    assert words.removesuffix(".") in text_of(failed)


async def test_a_subagent_that_fills_its_window_compacts(autojump_clock):
    model = SmallModel(3000, lambda n: READ | {"id": f"c{n}"} if n < 12 else "Report.")
    said = await run(helper(model=model), s=FakeServer([constant("read", "word " * 300)]))
    assert model.summaries
    assert reports(said)[0].endswith("Report.")
    assert "compact_boundary" not in [getattr(message, "subtype", "") for message in said]


@pytest.mark.parametrize(
    ("agents", "words"),
    [
        ([helper()], "agents must be like"),
        ({"": helper()}, "has the name ''"),
        ({"a": {"prompt": ""}}, "must be an AgentDefinition"),
        ({"a": AgentDefinition("", None)}, "prompt must be a string"),
        ({"a": helper(tools="mcp__s")}, "tools must be a list"),
        ({"a": helper(tools=["Skill(pdf)"])}, "list their names in skills"),
        ({"a": helper(memory="user")}, "memory cannot be followed"),
        ({"a": helper(model="haiku")}, r"agents\['a'\] has a model of its own: no key"),
        ({"a": helper(effort=3)}, "effort is 3"),
        ({"a": helper(permissionMode="auto")}, "permissionMode is 'auto'"),
        ({"a": helper(maxTurns=0)}, "maxTurns is 0"),
        ({"a": helper(maxBudgetUsd=-1)}, "maxBudgetUsd is -1"),
        ({"a": helper(model=SmallModel(9, str), maxBudgetUsd=1)}, "needs the price"),
    ],
)
async def test_a_faulty_definition_is_refused_before_anything_starts(agents, words):
    with pytest.raises(ConfigError, match=words):
        await converse(agents=agents, mcp_servers={"s": (s := server())})
    assert not s.starts


# Stores


@pytest.fixture(params=["sqlite", "plain"])
def either_store(request, tmp_path):
    return SqliteSessionStore(tmp_path / "store") if request.param == "sqlite" else PlainStore()


async def test_transcripts_are_stored_and_go_with_a_fork(autojump_clock, either_store):
    store = either_store
    said = await run(helper(delegate(), READ), session_store=store, max_subagents=2)
    first = said.result.session_id
    fork = await converse(session_store=store, resume=first, fork_session=True)
    for id in (first, fork.result.session_id):
        outer, inner = await list_subagents_from_store(store, id)
        messages = await get_subagent_messages_from_store(store, id, inner)
        assert [m.type for m in messages] == ["user", "assistant"] * 3
        assert messages[-1].message["content"] == [{"type": "text", "text": "Report."}]
        assert (messages[0].parent_tool_use_id, messages[0].parent_agent_id) == ("call_1_0", outer)
    with pytest.raises(SessionStoreError, match="has no subagent"):
        await get_subagent_messages_from_store(store, first, "../claims")


def test_the_blocking_functions_read_the_store_in_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("TRIO_MCP_HOST_STORE", str(tmp_path / "store"))
    options = AgentOptions(
        model=ScriptedModel([delegate(), "Report.", "Done."]), agents={"helper": helper(model=None)}
    )
    *_, result = sync.query(prompt="Go.", options=options)
    [id] = sync.list_subagents(result.session_id)
    assert len(sync.get_subagent_messages(result.session_id, id)) == 2
    assert sync.get_subagent_messages(result.session_id, "x") == []
    assert sync.list_subagents(result.session_id, tmp_path / "elsewhere") == []


async def test_a_deletion_takes_running_subagents_along(autojump_clock, tmp_path):
    store, s = SqliteSessionStore(tmp_path / "store"), server()
    agent = helper(READ, WRITE)
    async with client_of(agent, [delegate(prompt="Xyzzy")] * 2, s=s, session_store=store) as client:
        await client.query("Go.")
        async for message in client.receive_response():
            if isinstance(message, TaskProgressMessage):
                await delete_session_via_store(store, message.session_id)
    assert (message.terminal_reason, s.calls) == ("store_error", [])
    assert b"Xyzzy" not in store.path.read_bytes()


async def test_a_takeover_stops_a_subagents_calls(autojump_clock, either_store):
    s = server()
    async with client_of(helper(WRITE), s=s, session_store=either_store) as client:
        await client.query("Go.")
        async for message in client.receive_response():
            if isinstance(message, TaskProgressMessage):
                await converse(session_store=either_store, resume=message.session_id)
    assert (message.terminal_reason, s.calls) == ("store_error", [])


async def test_a_resume_tells_the_model_of_other_subagents(autojump_clock):
    store = PlainStore()
    options = {"session_store": store}
    options["resume"] = (await converse(**options)).result.session_id
    for agents, news in [
        ({"one": helper()}, "You can now call: Agent"),
        ({"one": helper()}, None),
        ({"two": helper()}, "- two: It helps."),
        (None, "no longer available: Agent"),
    ]:
        said = await converse(agents=agents, **options)
        last = str(said.model.requests[0].messages[-1])
        assert news in last if news else "News" not in last
