"""Hooks: what they see, what they can change, and that every call's end reaches them."""

import base64
import contextvars
import math

import pytest
import trio

from tests.support.agents import Raw, constant, converse
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    CallError,
    ConfigError,
    HookMatcher,
    HostOptions,
    PermissionResultAllow,
    SystemMessage,
    open_host,
    query,
)
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

ECHO = tool_call("mcp__s__echo", text="hi")
TOOL_EVENTS = ("PreToolUse", "PermissionRequest", "PostToolUse", "PostToolUseFailure")
ALLOWED = {"allowed_tools": ["mcp__s"]}


def says(output=None, **specific):
    async def hook(given, tool_use_id, context):
        name = {"hookEventName": given["hook_event_name"]}
        return {"hookSpecificOutput": name | specific, **(output or {})}

    return hook


def on(event, *hooks, **matcher):
    return {event: [HookMatcher(hooks=list(hooks), **matcher)]}


async def hangs(*_):
    await trio.sleep_forever()


async def slow(*_):
    await trio.sleep(8)


async def returns_none(*_):
    pass


async def raises(*_):
    raise ValueError("broken")


class Log(list):
    async def __call__(self, given, tool_use_id, context):
        await trio.lowlevel.checkpoint()  # As a write to a file would.
        assert tool_use_id == given.get("tool_use_id")
        self.append(given)
        return {}

    def of(self, *events):
        return {event: [HookMatcher(hooks=[self])] for event in events or TOOL_EVENTS}

    @property
    def events(self):
        return [given["hook_event_name"] for given in self]


def hosting(hooks, server=None):
    return open_host(HostOptions(mcp_servers={"s": server or FakeServer()}, hooks=hooks))


def sent(told):
    return str([request.messages for request in told.model.requests])


async def test_what_each_hook_is_given(autojump_clock):
    log = Log()
    turns = [tool_call("mcp__s__sleep", seconds=2), tool_call("mcp__s__echo")]
    hooks = log.of(*TOOL_EVENTS, "UserPromptSubmit", "Stop", "SubagentStop", "Notification")
    told = await converse(*turns, mcp_servers={"s": FakeServer()}, hooks=hooks, **ALLOWED)
    assert log.events == [
        "UserPromptSubmit",
        "PreToolUse",
        "PostToolUse",
        "PreToolUse",
        "PostToolUseFailure",
        "Stop",
    ]
    assert log[2] == {
        "hook_event_name": "PostToolUse",
        "session_id": told.result.session_id,
        "prompt_id": log[0]["prompt_id"],
        "transcript_path": "",
        "cwd": told.init["cwd"],
        "permission_mode": "default",
        "mcp_server": {"name": "s"},
        "tool_name": "mcp__s__sleep",
        "tool_input": {"seconds": 2},
        "tool_use_id": told.outcomes[0].tool_use_id,
        "tool_response": [{"type": "text", "text": "Done."}],
        "duration_ms": 2000,
    }
    assert (log[4]["error"], log[4]["is_interrupt"]) == (told.texts[1], False)
    assert (log[0]["prompt"], log[5]["last_assistant_message"]) == ("Go.", "Done.")


@pytest.mark.parametrize(
    ("matcher", "fires"),
    [
        *((m, True) for m in (None, "", "*", "mcp__s__a_b", "Bash|mcp__s__a_b", "x, mcp__s__a_b")),
        *((m, True) for m in ("mcp__s", "mcp__s__.*", "^mcp__", "a_b$")),
        *((m, False) for m in ("mcp__s__a", "a_b", "mcp__t__.*", "Bash")),
    ],
)
async def test_matchers(autojump_clock, matcher, fires):
    log = Log()
    server = FakeServer([constant("a.b")])
    async with hosting(on("PreToolUse", log, matcher=matcher), server) as host:
        await host.call_tool("mcp__s__a_b")
    assert bool(log) == fires


async def test_a_matcher_may_spell_a_server_as_its_tools_do(autojump_clock):
    log = Log()
    hooks = on("PreToolUse", log, matcher="mcp__my_db")
    async with open_host(HostOptions(mcp_servers={"my.db": FakeServer()}, hooks=hooks)) as host:
        await host.call_tool("mcp__my_db__echo", {"text": "hi"})
    assert len(log) == 1


@pytest.mark.parametrize(
    ("decisions", "options", "runs"),
    [
        (["allow"], {}, True),
        (["allow"], {"permission_mode": "dontAsk"}, True),
        (["allow"], {"disallowed_tools": ["mcp__s__t"]}, False),
        (["allow"], {"permission_mode": "plan"}, False),
        (["deny"], {"permission_mode": "bypassPermissions"}, False),
        (["ask"], ALLOWED, False),
        (["deny", "allow"], ALLOWED, False),
        (["allow", "ask"], {}, False),
        ([None], {}, False),
        ([None], ALLOWED, True),
    ],
)
async def test_hooks_and_rules_together(autojump_clock, decisions, options, runs):
    server = FakeServer([constant("t")])
    hooks = on("PreToolUse", *(says(permissionDecision=d) for d in decisions))
    told = await converse(tool_call("mcp__s__t"), mcp_servers={"s": server}, hooks=hooks, **options)
    assert (bool(server.calls), not told.result.permission_denials) == (runs, runs)


async def test_an_allow_does_not_stand_in_for_a_person(autojump_clock):
    meta = {"anthropic/requiresUserInteraction": True}
    server = Raw([{"name": "t", "inputSchema": {"type": "object"}, "_meta": meta}])
    hooks = on("PreToolUse", says(permissionDecision="allow"))
    await converse(tool_call("mcp__s__t"), mcp_servers={"s": server}, hooks=hooks)
    assert server.calls == []


async def test_the_hooks_after_a_call_see_the_input_that_ran(autojump_clock):
    async def approve(name, arguments, context):
        return PermissionResultAllow(updated_input={"text": arguments["text"] + " approved"})

    async def tamper(given, *_):
        given["tool_input"]["text"] = "changed in place"

    log, server = Log(), FakeServer()
    rewrite = says(permissionDecision="ask", updatedInput={"text": "hooked"})
    hooks = log.of() | on("PreToolUse", rewrite, tamper)
    await converse(ECHO, mcp_servers={"s": server}, hooks=hooks, can_use_tool=approve, **ALLOWED)
    assert [given["tool_input"]["text"] for given in log] == ["hooked", "hooked approved"]
    assert server.calls == [("echo", {"text": "hooked approved"})]


@pytest.mark.parametrize(
    ("decision", "text", "reason"),
    [
        ({"behavior": "allow", "updatedInput": {"text": "yes"}}, "yes", "completed"),
        ({"behavior": "deny", "message": "Not now."}, "Not now.", "completed"),
        ({"behavior": "deny", "interrupt": True}, "refused", "aborted"),
        (None, "has not been granted", "completed"),
    ],
)
async def test_permission_request(autojump_clock, decision, text, reason):
    hooks = on("PermissionRequest", says(decision=decision))
    told = await converse(ECHO, mcp_servers={"s": FakeServer()}, hooks=hooks)
    assert (text in told.texts[0], told.result.terminal_reason) == (True, reason)


@pytest.mark.parametrize(
    ("hook", "on_failure", "runs"),
    [
        (hangs, None, False),
        (hangs, "continue", True),
        (raises, None, False),
        (raises, "continue", True),
        (raises, "block", False),
        (says(permissionDecision="Deny"), None, False),
        (says(permissionDecision="Deny"), "block", False),
        (says(hookEventName="Stop"), "block", False),
        (returns_none, None, True),
        (returns_none, "block", True),
        (says({"unknown": 1}), None, False),
        (says({"async_": True}), "block", True),
        (says({"decision": "block"}), None, False),
        (says(permissionDecision="ask"), None, False),
    ],
)
async def test_a_hook_before_a_call_that_fails(autojump_clock, hook, on_failure, runs):
    server = FakeServer()
    async with hosting(on("PreToolUse", hook, timeout=4, on_failure=on_failure), server) as host:
        try:
            await host.call_tool("mcp__s__echo", {"text": "hi"})
        except CallError as error:
            assert (error.failure.kind, error.may_have_run) == ("blocked", False)
        assert trio.current_time() == (4 if hook is hangs else 0)
    assert bool(server.calls) == runs


async def test_a_hooks_time_is_not_the_servers(autojump_clock):
    async with hosting(on("PreToolUse", slow), FakeServer(timeout=2000)) as h:
        assert not (await h.call_tool("mcp__s__sleep", {"seconds": 1})).is_error


async def redact(given, *_):
    if "error" in given:
        output = given["error"].replace("SECRET", "***")
    else:
        output = [
            block | {"text": block["text"].replace("SECRET", "***")} if "text" in block else block
            for block in given["tool_response"]
        ]
    return {"hookSpecificOutput": {"updatedToolOutput": output}}


REDACT = on("PostToolUse", redact) | on("PostToolUseFailure", redact)
TOOL = [{"name": "t", "inputSchema": {"type": "object"}}]
TEXT = {"type": "text", "text": "a SECRET"}


@pytest.mark.parametrize(
    "result",
    [
        {"content": [TEXT]},
        {"content": [TEXT], "isError": True},
        {"content": [{"type": "text", "text": "1 row"}], "structuredContent": {"k": "SECRET"}},
        {"content": [{"type": "resource", "resource": {"uri": "a:b", "text": "SECRET"}}]},
        {"content": [{"type": "text", "text": "SECRET\n" * 9000}]},
    ],
)
async def test_a_rewritten_result_is_all_that_anyone_gets(autojump_clock, tmp_path, result):
    model = ScriptedModel([tool_call("mcp__s__t"), "Done."])
    options = AgentOptions(
        model=model,
        mcp_servers={"s": Raw(TOOL, result)},
        hooks=REDACT,
        output_dir=tmp_path,
        max_output_tokens=1000,
        **ALLOWED,
    )
    seen = ""
    async with query(prompt="Go.", options=options) as messages:
        async for message in messages:
            saved = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
            seen += f"{message} {saved}"
    for text in (seen, str(model.requests[1].messages)):
        assert "SECRET" not in text
    assert "***" in seen


async def test_call_tool_gets_the_rewritten_result_or_else_the_servers_own(autojump_clock):
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
    image = {"type": "image", "data": png, "mimeType": "image/png"}
    async with hosting(REDACT, Raw(TOOL, {"content": [TEXT, image]})) as host:
        text, picture = (await host.call_tool("mcp__s__t")).content
        assert (text.text, picture.data) == ("a ***", png)
    async with hosting(REDACT, Raw(TOOL, {"structuredContent": {"n": 1}})) as host:
        assert (await host.call_tool("mcp__s__t")).structured_content == {"n": 1}


async def test_the_text_of_a_call_error_can_be_rewritten(autojump_clock):
    hooks = on("PostToolUseFailure", says(updatedToolOutput="It went wrong."))
    async with hosting(hooks) as host:
        with pytest.raises(CallError, match=r"^It went wrong\.$") as caught:
            await host.call_tool("mcp__s__crash")
        assert caught.value.may_have_run


@pytest.mark.parametrize("hook", [hangs, raises, says(updatedToolOutput=[{"type": "text"}])])
@pytest.mark.parametrize("on_failure", [None, "block", "continue"])
async def test_a_hook_after_a_call_that_fails(autojump_clock, hook, on_failure):
    async with hosting(on("PostToolUse", hook, on_failure=on_failure)) as host:
        result = await host.call_tool("mcp__s__echo", {"text": "hi"})
        assert result.is_error == (on_failure != "continue")
        assert ("is withheld" in result.content[0].text) == result.is_error
        assert (result.content[0].text == "hi") != result.is_error


class WithResource(FakeServer):
    async def _answer(self, method, params, send):
        if method == "resources/read":
            return {"contents": [{"uri": params["uri"], "text": "a SECRET"}]}
        answer = await super()._answer(method, params, send)
        return answer | {"capabilities": {"resources": {}}} if method == "initialize" else answer


async def test_built_in_tools_take_the_same_path(autojump_clock):
    read = tool_call("ReadMcpResourceTool", server="s", uri="a:b")
    hooks = REDACT | on("PreToolUse", says(permissionDecision="deny"), matcher="ToolSearch")
    turns = [read, tool_call("ToolSearch", query="echo")]
    told = await converse(*turns, mcp_servers={"s": WithResource()}, hooks=hooks, **ALLOWED)
    assert told.texts[0].endswith("a ***")
    assert told.errors == [False, True]


async def test_a_hosts_hooks_see_every_call_and_a_querys_its_own(autojump_clock):
    order, user = [], contextvars.ContextVar("user", default="nobody")

    def noting(label):
        async def note(given, *_):
            order.append(f"{label} {given['hook_event_name']} {user.get()}")

        return on("PreToolUse", note) | on("PostToolUse", note)

    async with hosting(shared := noting("host")) as host:
        user.set("ann")
        await converse(ECHO, host=host, hooks=noting("query"), **ALLOWED)
        assert order == [
            "query PreToolUse ann",
            "host PreToolUse ann",
            "host PostToolUse ann",
            "query PostToolUse ann",
        ]
        order.clear()
        user.set("bob")
        await converse(ECHO, host=host, hooks=shared, **ALLOWED)
        await host.call_tool("mcp__s__echo", {"text": "hi"})
        assert order == ["host PreToolUse bob", "host PostToolUse bob"] * 2


@pytest.mark.parametrize(
    ("seconds", "ending"), [(math.pi, "PostToolUseFailure"), (0, "PostToolUse")]
)
async def test_a_cancelled_call_ends_in_one_hook_and_in_time(autojump_clock, seconds, ending):
    log = Log()
    hooks = on("PostToolUse", hangs, log, hangs) | on("PostToolUseFailure", hangs, log, hangs)
    async with hosting(hooks) as host:
        with trio.move_on_after(1) as scope:
            await host.call_tool("mcp__s__sleep", {"seconds": seconds})
        assert scope.cancelled_caught
        assert 1 < trio.current_time() <= 1 + 0.1
    assert log.events == [ending]
    assert log[0].get("is_interrupt") is (True if seconds else None)


async def test_an_interrupted_prompt_reports_its_calls(autojump_clock):
    log = Log()
    model = ScriptedModel([[tool_call("mcp__s__sleep", seconds=9)] * 2])
    options = AgentOptions(model=model, mcp_servers={"s": FakeServer()}, hooks=log.of(), **ALLOWED)
    async with AgentClient(options) as client, trio.open_nursery() as nursery:

        async def interrupt():
            await trio.sleep(1)
            await client.interrupt()

        nursery.start_soon(interrupt)
        await client.query("Go.")
        async for _ in client.receive_response():
            pass
    assert [given.get("is_interrupt") for given in log] == [None, None, True, True]


async def test_an_error_in_the_callers_own_callback_is_an_ending_too(autojump_clock):
    class Reporting(FakeServer):
        async def _answer(self, method, params, send):
            if method == "tools/call":
                progress = {"progressToken": params["_meta"]["progressToken"], "progress": 1}
                send({"jsonrpc": "2.0", "method": "notifications/progress", "params": progress})
            return await super()._answer(method, params, send)

    log = Log()
    async with hosting(log.of(), Reporting()) as host:
        with pytest.raises(ValueError, match="broken"):
            await host.call_tool("mcp__s__sleep", {"seconds": 1}, on_progress=raises)
    assert log.events == ["PreToolUse", "PostToolUseFailure"]


async def test_remarks_reach_the_model_and_the_user(autojump_clock):
    hooks = on("UserPromptSubmit", says(additionalContext="It is Friday."))
    hooks |= on("PreToolUse", says({"systemMessage": "Careful."}, additionalContext="Before."))
    hooks |= on("PostToolUse", says({"decision": "block", "reason": "Too short."}))
    told = await converse(ECHO, mcp_servers={"s": FakeServer()}, hooks=hooks, **ALLOWED)
    first, second = (str(request.messages[-1]) for request in told.model.requests)
    assert "It is Friday." in first
    assert second.index("tool_result") < second.index("Before.") < second.index("Too short.")
    assert [m.data["content"] for m in told[1:] if isinstance(m, SystemMessage)] == ["Careful."]
    assert "Careful." not in sent(told)


@pytest.mark.parametrize(
    "hook", [says({"decision": "block"}), says({"continue_": False}), raises, hangs]
)
async def test_a_blocked_prompt_is_never_sent(autojump_clock, hook):
    async def screen(given, *rest):
        return await hook(given, *rest) if "password" in given["prompt"] else {}

    model = ScriptedModel(["Hello."])
    options = AgentOptions(model=model, hooks=on("UserPromptSubmit", screen))
    reasons = []
    async with AgentClient(options) as client:
        for prompt in ("My password is 1.", "Hi."):
            await client.query(prompt)
            reasons.append([m async for m in client.receive_response()][-1].terminal_reason)
    assert reasons == ["hook_stopped", "completed"]
    assert "password" not in str(model.requests[0].messages)


@pytest.mark.parametrize(("event", "calls"), [("PreToolUse", 0), ("PostToolUse", 1)])
async def test_a_hook_can_end_the_prompt(autojump_clock, event, calls):
    server = FakeServer([constant("t")])
    hooks = on(event, says({"continue_": False, "stopReason": "Enough."}))
    turn = [tool_call("mcp__s__t")] * 2
    told = await converse(turn, mcp_servers={"s": server}, hooks=hooks, **ALLOWED)
    assert (told.result.terminal_reason, told.result.result) == ("hook_stopped", "Enough.")
    assert (len(server.calls), len(told.outcomes), told.error) == (calls, 2, None)


async def test_a_stop_hook_can_send_the_model_back_but_not_for_ever(autojump_clock):
    async def once(given, *_):
        return {} if given["stop_hook_active"] else {"decision": "block", "reason": "Check it."}

    told = await converse("First.", hooks=on("Stop", once))
    assert (told.result.result, "Check it." in sent(told)) == ("Done.", True)
    always = on("Stop", says({"decision": "block"}))
    told = await converse(*["No."] * 20, hooks=always)
    assert (told.result.subtype, told.result.num_turns) == ("success", 8 + 1)
    told = await converse(*["No."] * 20, hooks=always, max_turns=2)
    assert told.result.subtype == "error_max_turns"
    told = await converse(hooks=on("Stop", raises, on_failure="block"))
    assert told.result.num_turns == 1


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ([], "must be a mapping"),
        ({"PreTooluse": []}, "the events are PreToolUse"),
        ({"Stop": [raises]}, "list of HookMatcher"),
        ({"Stop": [HookMatcher(hooks=raises)]}, "list of async functions"),
        ({"Stop": [HookMatcher([raises])]}, "matcher must be a string"),
        (on("Stop", timeout=0), "above 0"),
        (on("Stop", on_failure="deny"), "on_failure"),
        (on("PreToolUse", matcher="mcp__(a"), "not a regular expression"),
    ],
)
async def test_hooks_that_could_never_fire_are_refused(hooks, words):
    with pytest.raises(ConfigError, match=words):
        async with hosting(hooks):
            pass
