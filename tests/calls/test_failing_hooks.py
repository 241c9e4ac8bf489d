"""A hook that fails blocks, through every entry point, and the refusal says what to do."""

import pytest
import trio

from tests.calls.entry_points import ALL, WITH_RULES, Outcome, enter
from tests.calls.test_one_path import CARD, CONFIRMED, Bank, Person, hosting
from tests.support.agents import constant, converse
from trio_mcp_host import AgentClient, AgentOptions, HookMatcher, query
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

everywhere = pytest.mark.parametrize("kind", ALL)
WAY_OUT = 'on_failure="continue"'


async def raises(*_):
    raise ValueError(CARD)


async def hangs(*_):
    await trio.sleep_forever()


def returning(output=None, /, **specific):
    async def hook(*_):
        return {**(output or {}), "hookSpecificOutput": specific} if specific else output

    return hook


def on(event, hook, **options):
    return {event: [HookMatcher(hooks=[hook], timeout=4, **options)]}


@everywhere
@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (raises, "raises failed (it raised ValueError)"),
        (hangs, "timed out"),
        (returning({"permissionDecision": "deny"}), "'permissionDecision' belongs in hookSpec"),
        (returning(decision="block"), "has the key 'decision'"),
        (returning({CARD: 1}), "has the key"),
    ],
)
async def test_a_failure_before_a_call_blocks_it(autojump_clock, kind, hook, cause):
    bank = Bank()
    async with hosting(bank, hooks=on("PreToolUse", hook)) as host, enter(kind, host) as entry:
        outcome = await entry.call("db__pay")
    assert (outcome.is_error, bank.paid, CARD in outcome.text) == (True, [], False)
    assert cause in outcome.text
    assert WAY_OUT in outcome.text


@everywhere
@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (raises, "it raised ValueError"),
        (hangs, "timed out"),
        (returning(updatedToolOuput="x"), "has the key 'updatedToolOuput'"),
    ],
)
async def test_a_failure_after_a_call_withholds_its_result(autojump_clock, kind, hook, cause):
    server = FakeServer([constant("pay", CARD)])
    async with hosting(server, hooks=on("PostToolUse", hook)) as host, enter(kind, host) as entry:
        outcome = await entry.call("db__pay")
    assert (outcome.is_error, len(server.calls), CARD in outcome.text) == (True, 1, False)
    assert outcome.text.startswith("The call ran and succeeded, so do not repeat it.")
    assert cause in outcome.text
    assert WAY_OUT in outcome.text


@everywhere
async def test_a_withheld_error_is_not_called_a_success(autojump_clock, kind):
    hooks = on("PostToolUseFailure", raises)
    async with hosting(FakeServer(), hooks=hooks) as host, enter(kind, host) as entry:
        outcome = await entry.call("db__crash")
    assert outcome.is_error
    assert outcome.text.startswith("The call ended in an error, and may have run.")


@pytest.mark.parametrize("kind", WITH_RULES)
@pytest.mark.parametrize(
    "hook",
    [
        raises,
        returning(decision={"behavior": "allow", "updated_input": {}}),
        returning({"decision": "block"}, decision={"behavior": "allow"}),
    ],
)
async def test_a_failure_at_a_permission_request_denies(autojump_clock, kind, hook):
    bank = Bank(**CONFIRMED)
    async with (
        hosting(bank, hooks=on("PermissionRequest", hook)) as host,
        enter(kind, host, person=Person()) as entry,
    ):
        assert (await entry.call("db__pay")).is_error
    assert bank.paid == []


@everywhere
async def test_hooks_with_no_say(autojump_clock, kind):
    matchers = [
        HookMatcher(hooks=[returning(None), returning({})]),
        HookMatcher(hooks=[raises, hangs, returning({"x": 1})], timeout=4, on_failure="continue"),
    ]
    hooks = {"PreToolUse": matchers, "PostToolUse": matchers}
    async with hosting(FakeServer(), hooks=hooks) as host, enter(kind, host) as entry:
        assert await entry.call("db__echo", text="hi") == Outcome("hi", False)


@pytest.mark.parametrize(
    ("event", "specific"),
    [
        ("PreToolUse", {"permissionDecision": "ask", "permissionDecisionReason": ""}),
        ("PermissionRequest", {"decision": {"behavior": "allow", "updatedPermissions": []}}),
        ("PostToolUse", {"updatedToolOutput": None, "updatedMCPToolOutput": "ok"}),
        ("UserPromptSubmit", {"sessionTitle": "A", "suppressOriginalPrompt": True}),
        ("Stop", {}),
    ],
)
async def test_the_keys_of_claude_agent_sdk_are_accepted(autojump_clock, caplog, event, specific):
    top = {"continue_": True, "suppressOutput": True, "async_": True, "asyncTimeout": 1}
    top |= {"stopReason": "", "reason": "", "systemMessage": ""}
    hook = returning(top, hookEventName=event, additionalContext="", **specific)
    hooks = on("PermissionRequest", returning(decision={"behavior": "allow"})) | on(event, hook)
    servers = {"db": FakeServer([constant("pay")])}
    told = await converse(tool_call("mcp__db__pay"), mcp_servers=servers, hooks=hooks)
    assert (told.texts, told.result.result, caplog.messages) == (["ok"], "Done.", [])


@pytest.mark.parametrize("refusal", [raises, returning({"decision": "block"})])
async def test_the_prompt_hook_can_block_a_command(autojump_clock, refusal):
    async def screen(given, *rest):
        return await refusal() if CARD in given["prompt"] else None

    model = ScriptedModel(["Hello.", "A summary."])
    async with AgentClient(AgentOptions(model=model, hooks=on("UserPromptSubmit", screen))) as c:
        ends = []
        for prompt in ("Hi.", f"/compact my card is {CARD}", "/compact"):
            await c.query(prompt)
            result = [m async for m in c.receive_response()][-1]
            ends.append((result.terminal_reason, len(model.requests)))
    assert ends == [("completed", 1), ("hook_stopped", 1), ("completed", 2)]
    assert CARD not in str([request.messages for request in model.requests])


@pytest.mark.parametrize(
    ("option", "marked", "result"),
    [
        (True, False, "Sent."),
        (False, True, "Sent."),
        (False, False, "There is nothing to compact."),
    ],
)
async def test_a_verbatim_prompt_is_no_command(autojump_clock, option, marked, result):
    async def prompts():
        yield {"message": {"role": "user", "content": "/compact it"}, "client_composed": marked}

    options = AgentOptions(model=ScriptedModel(["Sent."]), verbatim_prompts=option)
    assert [m async for m in query(prompt=prompts(), options=options)][-1].result == result
