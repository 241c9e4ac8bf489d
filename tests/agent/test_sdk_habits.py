"""What programs for claude_agent_sdk do with options, messages and the permission context."""

import asyncio
import contextlib
import dataclasses
import pprint
import typing

import attrs
import pytest
import trio

from tests.support.agents import constant, converse
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    ConfigError,
    HookMatcher,
    HostOptions,
    Message,
    PermissionResultAllow,
    SqliteSessionStore,
    aio,
    list_sessions_from_store,
    open_host,
    query,
    sync,
)
from trio_mcp_host._records import snapshot
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call
from trio_mcp_host.types import (
    ContentBlock,
    PermissionRuleValue,
    PermissionUpdate,
    SystemPromptPreset,
)

READ = "mcp__db__read"


def db():
    return {"db": FakeServer([constant("read")])}


async def test_options_can_be_changed_until_a_query_is_made(autojump_clock):
    seen = []

    async def hook(input, tool_use_id, context):
        seen.append(input["tool_name"])

    options = AgentOptions(tool_search=False)
    options.model = ScriptedModel([tool_call(READ), "Done."])
    options.mcp_servers.update(db())
    options.allowed_tools.append(READ)
    options.hooks = {"PreToolUse": [HookMatcher(hooks=[hook])]}
    async with query(prompt="Go.", options=options) as messages:
        options.disallowed_tools.append(READ)
        options.allowed_tools.clear()
        options.mcp_servers.clear()
        options.hooks["PreToolUse"][0].hooks.clear()
        options.max_turns = 1
        *_, result = [message async for message in messages]
    assert (result.result, result.permission_denials, seen) == ("Done.", [], [READ])


async def test_a_client_reads_its_options_each_time_that_it_connects(autojump_clock):
    model = ScriptedModel([tool_call(READ), "Done."] * 2)
    client = AgentClient(AgentOptions(model=model, mcp_servers=db(), tool_search=False))
    client.options.allowed_tools.append(READ)
    denials = []
    for _ in range(2):
        async with client:
            client.options.allowed_tools.clear()
            await client.set_permission_mode("default")  # This builds the rules again.
            await client.query("Go.")
            *_, result = [message async for message in client.receive_response()]
            denials.append(len(result.permission_denials))
    assert denials == [0, 1]


async def test_an_open_host_keeps_the_options_that_it_was_opened_with(autojump_clock):
    options = AgentOptions(model=ScriptedModel([tool_call(READ), "Done."]), mcp_servers=db())
    async with open_host(options) as host:
        options.model, options.max_turns = None, 1
        *_, result = [message async for message in query(prompt="Go.", host=host)]
    assert result.result == "Done."


def test_assigning_to_a_misspelt_option_is_an_error():
    with pytest.raises(AttributeError, match="did you mean 'disallowed_tools'"):
        AgentOptions().disalowed_tools = [READ]
    with pytest.raises(AttributeError, match="HostOptions has no option 'disallowed_tools'"):
        HostOptions().disallowed_tools = [READ]


def test_options_are_copied_as_dataclasses_are():
    options = AgentOptions(env={"KEY": "a secret"}, max_turns=3, cli_path="/bin/claude")
    changed = attrs.evolve(options, max_turns=4)
    assert dataclasses.replace(options, max_turns=4) == changed
    assert AgentOptions(**vars(options) | {"max_turns": 4}) == changed
    assert AgentOptions(**dataclasses.asdict(changed)) == changed
    assert "a secret" not in pprint.pformat(options, width=20)


async def test_a_dataclass_can_extend_the_options(autojump_clock):
    @dataclasses.dataclass
    class Mine(AgentOptions):
        team: str = "a"

    options = Mine(team="b", model=ScriptedModel(["Done."]), max_thinking_tokens=0)
    *_, result = [m async for m in query(prompt="Go.", options=options)]
    assert result.result == "Done."


@pytest.mark.parametrize("kind", typing.get_args(Message) + typing.get_args(ContentBlock))
def test_every_message_and_block_reads_as_a_dataclass(kind):
    """A new one needs `@also_dataclass` and `slots=False`."""
    fields = dict.fromkeys(attrs.fields_dict(kind), "x")
    value = kind(**fields)
    assert vars(value) == dataclasses.asdict(value) == fields
    assert dataclasses.replace(value) == value


async def test_tools_may_name_the_built_in_tools_that_exist_here(autojump_clock):
    run = await converse(tools=["Skill", "Task", "ToolSearch", "ReadMcpResourceTool"])
    assert run.result.result == "Done."


async def test_options_that_mean_nothing_here_are_accepted(autojump_clock):
    run = await converse(
        cli_path="/no/such/claude",
        add_dirs=["/srv"],
        max_buffer_size=1,
        extra_args={"debug-to-stderr": None},
        sandbox={"enabled": False},
        user=None,
        settings=None,
        allowed_tools=None,
        mcp_servers=None,
        tools=None,
    )
    assert run.result.result == "Done."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sandbox", {"enabled": True}),
        ("user", "nobody"),
        ("settings", '{"permissions": {"deny": ["mcp__db"]}}'),
        ("extra_args", {"disallowedTools": "mcp__db"}),
        ("task_budget", {"total": 1000}),
        ("resume_session_at", "an id"),
    ],
)
async def test_an_option_that_restricts_is_refused(autojump_clock, name, value):
    with pytest.raises(ConfigError, match=f"{name} cannot be followed: "):
        await converse(**{name: value})
    options = AgentOptions()
    setattr(options, name, value)
    with pytest.raises(ConfigError, match=f"{name} cannot be followed: "):
        async with open_host(options):
            pass


@pytest.mark.parametrize(
    ("given", "thinking"),
    [
        ({"max_thinking_tokens": 2000}, {"type": "enabled", "budget_tokens": 2000}),
        ({"max_thinking_tokens": 0}, {"type": "disabled"}),
        ({"max_thinking_tokens": 0, "thinking": {"type": "adaptive"}}, {"type": "adaptive"}),
    ],
)
async def test_max_thinking_tokens_is_translated(autojump_clock, given, thinking):
    assert (await converse(**given)).model.requests[0].thinking == thinking


@pytest.mark.parametrize("budget", [-1, "2000", True])
async def test_a_bad_max_thinking_tokens_is_refused(budget):
    with pytest.raises(ConfigError, match="max_thinking_tokens is"):
        await converse(max_thinking_tokens=budget)


async def test_the_permission_context_has_the_question_and_a_hooks_reason(autojump_clock):
    seen = {}

    async def ask(input, tool_use_id, context):
        decision = {"permissionDecision": "ask", "permissionDecisionReason": "It is payroll."}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}

    async def can_use_tool(name, input, context):
        seen.update(vars(context))
        return PermissionResultAllow()

    hooks = {"PreToolUse": [HookMatcher(hooks=[ask])]}
    run = await converse(tool_call(READ), mcp_servers=db(), hooks=hooks, can_use_tool=can_use_tool)
    assert run.texts == ["ok"]
    assert (
        seen.items()
        >= {
            "title": f"The agent wants to use {READ}",
            "display_name": "read",
            "description": "The read tool.",
            "decision_reason": "It is payroll.",
            "agent_id": None,
            "blocked_path": None,
            "signal": None,
            "suggestions": [],
        }.items()
    )


async def test_a_variable_gives_a_program_a_store(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIO_MCP_HOST_STORE", str(path := tmp_path / "new" / "talk.db"))
    id = (await converse()).result.session_id
    assert len((await converse(resume=id)).model.requests[0].messages) == 3
    assert SqliteSessionStore().path == path
    await converse(session_store=SqliteSessionStore(tmp_path / "own.db"))
    await converse(env={"TRIO_MCP_HOST_STORE": ""})
    assert [info.session_id for info in await list_sessions_from_store(SqliteSessionStore())] == [
        id
    ]


@pytest.mark.parametrize("door", [aio, sync], ids=["aio", "sync"])
def test_the_session_functions_use_that_store(door, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="set TRIO_MCP_HOST_STORE"):
        door.list_sessions()
    monkeypatch.setenv("TRIO_MCP_HOST_STORE", str(tmp_path / "talk.db"))
    (here := tmp_path / "a_b").mkdir()
    options = AgentOptions(model=ScriptedModel(["Done."]), cwd=here)
    id = list(sync.query(prompt="Go.", options=options))[-1].session_id
    [info] = door.list_sessions(here)
    assert (info.session_id, info.custom_title or info.summary) == (id, "Go.")
    assert door.get_session_info(id, here).created_at == info.created_at
    assert [message.type for message in door.get_session_messages(id, here, 1, 1)] == ["assistant"]
    alike = tmp_path / "a.b"  # It has the same key in the store.
    assert (door.get_session_info(id, alike), door.get_session_messages(id, alike)) == (None, [])
    door.delete_session(id, here)
    assert (door.get_session_info(id, here), door.get_session_messages(id, here)) == (None, [])


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (SystemPromptPreset(type="preset", preset="claude_code", append="Be brief."), "Be brief."),
        ({"type": "preset", "preset": "claude_code"}, None),
        ({"type": "custom", "prompt": "Be brief."}, "Be brief."),
    ],
)
async def test_a_preset_is_the_text_that_it_appends(autojump_clock, given, sent):
    runs = [await converse(system_prompt=prompt) for prompt in (given, sent)]
    assert runs[0].model.requests[0].system == runs[1].model.requests[0].system


@pytest.mark.parametrize(
    ("update", "is_denied"),
    [
        (PermissionUpdate("addRules", [PermissionRuleValue(READ)], "allow"), False),
        (PermissionUpdate("setMode", mode="acceptEdits"), False),
        (PermissionUpdate("addRules", [PermissionRuleValue("mcp__db")], "deny"), True),
        (PermissionUpdate("removeRules", [PermissionRuleValue(READ)], "allow"), True),
        (PermissionUpdate("setMode", mode="plan"), True),
    ],
)
async def test_an_update_that_would_restrict_denies_its_call(autojump_clock, update, is_denied):
    async def can_use_tool(name, input, context):
        return PermissionResultAllow(updated_permissions=[*context.suggestions, update])

    run = await converse(tool_call(READ), mcp_servers=db(), can_use_tool=can_use_tool)
    assert run.errors == [is_denied]


@pytest.mark.parametrize("on_trio", [True, False], ids=["trio", "asyncio"])
def test_closing_a_response_leaves_its_messages_for_the_next_reader(on_trio):
    async def program():
        async with aio.AgentClient(AgentOptions(model=ScriptedModel(["Done."]))) as client:
            await client.query("Go.")
            async with contextlib.aclosing(client.receive_response()) as messages:
                assert (await anext(messages)).subtype == "init"
            assert [message async for message in messages] == []
            return [type(message).__name__ async for message in client.receive_response()]

    rest = trio.run(program) if on_trio else asyncio.run(program())
    assert rest == ["AssistantMessage", "ResultMessage"]


def test_errors_can_be_imported_from_the_private_module():
    from trio_mcp_host.aio._errors import MessageParseError, ProcessError

    assert ProcessError is aio.ProcessError
    assert issubclass(MessageParseError, aio.ClaudeSDKError)


def test_a_snapshot_takes_values_that_are_deep_or_contain_themselves():
    deep, loop = [], {}
    for _ in range(10_000):
        deep = [deep]
    loop["self"] = loop
    copy = snapshot(AgentOptions(output_format={"deep": deep, "loop": loop})).output_format
    assert copy["loop"]["self"] is copy["loop"] is not loop
    assert copy["deep"][0] is not deep[0]
