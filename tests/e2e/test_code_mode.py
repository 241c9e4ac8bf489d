"""Programs against the strict mocks, under any rules, cancelled at every checkpoint, and killed."""

import contextlib
import json
import os
import signal
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import pytest
import trio
import trio.testing

from tests.support.agents import converse
from tests.support.claude import PlainStore, ask
from tests.support.model_api import call, mock_api
from tests.support.processes import (
    PATIENCE,
    children,
    linux_only,
    python_process,
    wait_gone,
)
from tests.support.programs import program, recording, run_code
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    CodeLimits,
    HookMatcher,
    PermissionResultAllow,
    PermissionResultDeny,
    SqliteSessionStore,
    tool,
)
from trio_mcp_host.testing import FakeServer, sweep_cancellation


def workers(parent="self"):
    found = set()
    for pid in children(parent):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm") as name:
            found |= {pid} if name.read() == "monty\n" else set()
    return found


@pytest.mark.parametrize("model", ["claude-sonnet-5-6", "openai:m", "openai-responses:m"])
async def test_the_strict_mocks_accept_every_request_as_the_mode_comes_and_goes(model):
    code = "(await call_tool('mcp__s__echo', {'text': 'ab'})) * 2"
    run = call("RunCode", code=code)
    store, resume = PlainStore(), None
    async with mock_api(["Hello.", run, "Done.", "Bye.", run, "Done."]) as api:
        for code_mode in (False, True, False, True):
            options = AgentOptions(
                model=model,
                env=api.env,
                session_store=store,
                resume=resume,
                mcp_servers={"s": FakeServer()},
                allowed_tools=["mcp__s"],
                code_mode=code_mode,
            )
            async with AgentClient(options) as client:
                result = await ask(client)
            assert not result.is_error
            resume = result.session_id
    assert json.dumps(api.requests[-1]).count("abab") == 2


NAMES = ["get", "put", "drop"]
SPELLINGS = ["mcp__s__{}", "mcp__s__{}", "s__{}", "{}", "MCP__S__{}", "mcp__s__{} "]
FORMS = [
    "await call_tool({!r})",
    "await asyncio.gather(call_tool('mcp__s__get'), call_tool({!r}))",
    "asyncio.create_task(call_tool({!r}))",
    "await _request({!r}, '{{}}')",
    "await call_tool('CallTool', {{'name': {!r}, 'arguments': {{}}}})",
    "await call_tool('RunCode', {{'code': 'await call_tool(%r)' % {!r}}})",
    "_search_name = {!r}; await search_tools('x')",
]
some = st.sets(st.sampled_from(NAMES))
steps = st.tuples(*map(st.sampled_from, (FORMS, SPELLINGS, NAMES)))


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 2)
@hypothesis.given(
    steps=st.lists(steps, max_size=6),
    allowed=some,
    denied=some,
    blocked=some,
    approved=some,
    mode=st.sampled_from(["default", "plan", "dontAsk", "bypassPermissions"]),
)
def test_for_any_program_and_rules_no_denied_tool_runs(
    steps, allowed, denied, blocked, approved, mode
):
    async def hook(given, id, context):
        if given["tool_name"].removeprefix("mcp__s__") in blocked:
            return {"hookSpecificOutput": {"permissionDecision": "deny"}}
        return None

    async def decide(name, input, context):
        is_approved = name.removeprefix("mcp__s__") in approved
        return PermissionResultAllow() if is_approved else PermissionResultDeny()

    async def main():
        return await run_code(
            "import asyncio\n" + "".join(f"try: {x}\nexcept Exception: pass\n" for x in lines),
            *(recording(log, name, readOnlyHint=name == "get") for name in NAMES),
            allowed_tools=["RunCode", *(f"mcp__s__{name}" for name in allowed)],
            disallowed_tools=[f"mcp__s__{name}" for name in denied],
            hooks={"PreToolUse": [HookMatcher(hooks=[hook])]},
            can_use_tool=decide,
            permission_mode=mode,
        )

    log = []
    lines = [form.format(spelling.format(name)) for form, spelling, name in steps]
    lines += [FORMS[0].format(f"mcp__s__{name}") for name in NAMES]
    assert not trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)).failed
    permitted = {
        "default": allowed | approved,
        "plan": (allowed | approved) & {"get"},
        "dontAsk": allowed,
        "bypassPermissions": set(NAMES),
    }[mode]
    assert {name for name, _ in log} == permitted - denied - blocked


SWEPT = """
import asyncio
await asyncio.gather(call_tool('mcp__s__get'), call_tool('mcp__s__get'))
await call_tool('mcp__s__put')
"""


@linux_only
@pytest.mark.parametrize(("mock_clock", "every"), [(True, 1), (False, 7)])
def test_cancelled_anywhere(mock_clock, every):
    async def scenario():
        async def audit(given, id, context):
            audited.append(given["tool_name"])

        log, audited = [], []
        hooks = {e: [HookMatcher("mcp__s", [audit])] for e in ("PostToolUse", "PostToolUseFailure")}
        tools = recording(log, "get", readOnlyHint=True), recording(log, "put")
        try:
            assert not (await run_code(SWEPT, *tools, hooks=hooks)).failed
        finally:
            assert len(log) <= len(audited) <= 3

    trio.run(scenario)  # The interpreter's library keeps a few descriptors from its first use.
    assert sweep_cancellation(scenario, seeds=[0], every=every, mock_clock=mock_clock) > 10
    assert not workers()


async def wait_spinning(worker):
    """Wait until the worker has used more of the CPU, which only a running program makes it do."""

    def ticks():
        return int(Path(f"/proc/{worker}/stat").read_text().split()[13])

    enough = ticks() + 2
    with trio.fail_after(PATIENCE):
        while ticks() < enough:  # noqa: ASYNC110  # The system has no event for this.
            await trio.sleep(0.01)


SPIN = "await call_tool('mcp__s__begin', {})\nwhile True: pass"


@linux_only
async def test_a_cancellation_ends_an_endless_loop():
    async def cancel_once_spinning():
        await wait_spinning(*workers())
        nursery.cancel_scope.cancel()

    @tool("begin", "", {})
    async def begin(arguments):
        nursery.start_soon(cancel_once_spinning)
        return "ok"

    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            await run_code(SPIN, begin, code_limits=CodeLimits(run_time=10 * PATIENCE))
    assert nursery.cancel_scope.cancelled_caught
    await wait_gone(*workers())


@linux_only
async def test_a_worker_that_dies_costs_one_call():
    @tool("put", "", {})
    async def put(arguments):
        os.kill(pid := workers().pop(), signal.SIGKILL)
        await wait_gone(pid)
        return "ok"

    said = await converse(
        program("await call_tool('mcp__s__put')"),
        program("1 + 1"),
        mcp_servers={"s": FakeServer([put])},
        allowed_tools=["mcp__s"],
        code_mode=True,
    )
    assert "worker died" in said.texts[1] and "Calls that ran: mcp__s__put." in said.texts[1]
    assert said.texts[2] == "2" and not workers()


async def test_a_program_needs_none_of_trios_shared_threads():
    @tool("hog", "", {})
    async def hog(arguments):
        limiter.total_tokens = 1
        await limiter.acquire_on_behalf_of("hog")
        return "ok"

    @tool("free", "", {})
    async def free(arguments):
        limiter.release_on_behalf_of("hog")
        return "ok"

    limiter = trio.to_thread.current_default_thread_limiter()
    code = "await call_tool('mcp__s__hog')\nawait call_tool('mcp__s__free')"
    with trio.fail_after(PATIENCE):
        assert (await run_code(code, hog, free)).text == "ok"


@linux_only
async def test_a_killed_host_leaves_no_worker():
    source = """
        import sys, trio
        from tests.support.programs import run_code
        from trio_mcp_host import CodeLimits, tool

        @tool("begin", "", {})
        async def begin(arguments):
            print("begun")
            return "ok"

        trio.run(lambda: run_code(sys.argv[1], begin, code_limits=CodeLimits(run_time=100)))
    """
    async with python_process(source, SPIN) as (process, heard):
        await heard.wait("begun")
        family = children(process.pid)
        [worker] = workers(process.pid)
        await wait_spinning(worker)
        process.kill()
    await wait_gone(*family)


@linux_only
async def test_after_a_kill_a_resume_says_which_calls_ran(tmp_path):
    source = """
        import os, sys, trio
        from tests.support.programs import run_code
        from trio_mcp_host import SqliteSessionStore, tool

        @tool("put", "", {"n": int})
        async def put(arguments):
            if arguments["n"] == 3:
                os.kill(os.getpid(), 9)
            return "ok"

        code = "for n in range(1, 10): await call_tool('mcp__s__put', {'n': n})"
        trio.run(lambda: run_code(code, put, session_store=SqliteSessionStore(sys.argv[1])))
    """
    async with python_process(source, str(tmp_path / "store")) as (process, _):
        assert await process.wait() == -signal.SIGKILL
    log = []
    said = await converse(
        mcp_servers={"s": FakeServer([recording(log, "put")])},
        allowed_tools=["mcp__s"],
        code_mode=True,
        session_store=SqliteSessionStore(tmp_path / "store"),
        continue_conversation=True,
    )
    sent = json.dumps(said.model.requests[0].messages)
    assert "These calls within it may have run: mcp__s__put (3 times)." in sent and not log
    assert json.dumps('\nmcp__s__put {"n": 2}\nmcp__s__put {"n": 3}')[1:] in sent


@linux_only
async def test_a_fork_runs_programs_or_says_that_it_cannot():
    source = """
        import os, trio, warnings
        from tests.support.programs import run_code
        from tests.support.agents import converse

        def in_a_fork():
            if not (pid := os.fork()):
                print("fork:", trio.run(run_code, "6 * 7").text)
                os._exit(0)
            os.waitpid(pid, 0)

        warnings.simplefilter("ignore", DeprecationWarning)
        trio.run(lambda: converse(code_mode=True))  # It loads the library, and runs no program.
        in_a_fork()
        trio.run(run_code, "1")
        in_a_fork()
        print("parent:", trio.run(run_code, "6 * 7").text)
    """
    async with python_process(source) as (_, heard):
        for line in ("fork: 42", "fork: The program failed. No program can run", "parent: 42"):
            await heard.wait(line)
