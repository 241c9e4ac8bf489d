"""Skills from folders and from servers: what a model is told, what it can read, and what not."""

import json
import os
from pathlib import Path

import pytest
import trio

from tests.protocol.test_skills import FIELDS, ROOT, document, serving
from tests.support.agents import constant, converse
from tests.support.claude import ask
from tests.support.model_api import call, mock_api
from trio_mcp_host import (
    AgentClient,
    AgentDefinition,
    AgentOptions,
    ConfigError,
    HookMatcher,
    HostOptions,
    SqliteSessionStore,
    open_host,
    query,
)
from trio_mcp_host.testing import FakeServer, ScriptedModel, sweep_cancellation, tool_call

PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c4944415478da63f8cfc0000003010100f70341430000000049454e44ae426082"
)


def write(name="pdf", head=None, body="Fold it twice.", *, under=".claude/skills"):
    folder = Path(under, name)
    folder.mkdir(parents=True, exist_ok=True)
    head = f"name: {name}\ndescription: About {name}.\n" if head is None else head
    (folder / "SKILL.md").write_bytes(document(head, body))
    return folder


def load(name="pdf", **more):
    return tool_call("Skill", skill=name, **more)


def entry_of(server):
    return {"type": "sdk", "name": "s", "instance": server}


def on_server(server, **options):
    defaults = {"mcp_servers": {"s": entry_of(server)}, "skills": "all"}
    return defaults | {"allowed_tools": ["mcp__s"]} | options


def said(request):
    return request.system + json.dumps(request.messages)


async def offered(**options):
    return (await converse(**options)).init["skills"]


# What is offered


async def test_the_description_comes_first_and_the_body_when_asked_for(autojump_clock):
    (write() / "forms.md").write_text("Sign here.")
    run = await converse(load(), load(file="./forms.md"), load("pfd"))
    first = run.model.requests[0]
    assert "- pdf: About pdf." in first.system and "Fold" not in said(first)
    assert (run.init["skills"], "Skill" in run.init["tools"]) == (["pdf"], True)
    assert "Fold it twice." in run.texts[0] and run.texts[0].endswith("\nforms.md")
    assert run.texts[1].endswith("\nSign here.")
    assert run.texts[2] == "There is no skill named 'pfd'. Skills: pdf"
    assert (run.errors, run.result.result) == ([False, False, True], "Done.")


async def test_without_skills_there_is_no_tool(autojump_clock):
    assert "Skill" not in (await converse(skills="all")).offered(0)


async def test_the_option_and_the_scopes_choose(autojump_clock):
    async def approve(servers):
        return []

    write("a"), write("b", "name: bee\n"), write("mine", under=Path.home() / ".claude/skills")
    assert await offered() == await offered(tools=["Skill"], allowed_tools=["Skill"]) == ["a", "b"]
    assert await offered(skills="all") == ["mine", "a", "b"]
    assert await offered(skills="all", setting_sources=["project"]) == ["a", "b"]
    assert await offered(skills=["bee"]) == await offered(skills=["b"]) == ["b"]
    assert await offered(skills=[]) == await offered(skills="all", setting_sources=[]) == []
    for distrust in ({"strict_mcp_config": True}, {"approve_project": approve}):
        assert await offered(**distrust) == []
        assert await offered(skills=["a"], **distrust) == ["a"]
    assert (await converse(load("a"), load("bee"), skills=["b"])).errors == [True, False]


@pytest.mark.parametrize("skills", ["pdf", ["*"], ["a,b"], [" a"], ["/a"], [1], True])
async def test_a_bad_option_is_refused(autojump_clock, skills):
    with pytest.raises(ConfigError, match="skills"):
        await converse(skills=skills)


async def test_a_plugins_skills_have_its_name(autojump_clock):
    write(), write(under="kit/skills"), write("extra", under="kit/more")
    Path("kit/.claude-plugin").mkdir()
    Path("kit/.claude-plugin/plugin.json").write_text('{"name": "office", "skills": "./more"}')
    plugins = [{"type": "local", "path": "kit"}]
    run = await converse(load("office:extra"), plugins=plugins)
    assert (run.init["skills"], run.errors) == (["pdf", "office:pdf", "office:extra"], [False])
    assert await offered(plugins=plugins, disallowed_tools=["Skill(office *)"]) == ["pdf"]
    assert await offered(plugins=plugins, disallowed_tools=["Skill(pdf)"]) == ["office:extra"]


@pytest.mark.parametrize(
    ("rule", "left"),
    [
        *((rule, []) for rule in ("Skill", "skills", "Skill(*)", "Skill(pdf),Skill(ship-it)")),
        *(
            (f"Skill({name})", ["pdf"])
            for name in ("ship-it", "ship-it *", "ship-it:*", "Ship_It", "ship*", "/ship-it now")
        ),
        ("Skill(ship)", ["pdf", "ship-it"]),
        ("mcp__skills__list", ["pdf", "ship-it"]),
    ],
)
async def test_denials(autojump_clock, rule, left):
    write(), write("ship-it")
    run = await converse(load("ship-it"), disallowed_tools=[rule])
    assert (run.init["skills"], run.errors) == (left, ["ship-it" not in left])
    Path(".claude/settings.json").write_text(json.dumps({"permissions": {"deny": [rule]}}))
    assert await offered() == left


@pytest.mark.parametrize(
    "settings",
    ['{"permissions": {"ask": ["Skill(pdf)"]}}', '{"skillOverrides": {"pdf": "off"}}', "{"],
)
async def test_other_settings_that_withhold_a_skill(autojump_clock, settings):
    write()
    Path(".claude/settings.json").write_text(settings)
    assert await offered() == []


async def test_allowed_tools_in_a_skill_grant_nothing_and_no_command_runs(autojump_clock):
    write(head="description: D\nallowed-tools: mcp__s__pay\n", body="!`touch ran`")
    servers = {"s": FakeServer([constant("pay")])}
    run = await converse(load(), tool_call("mcp__s__pay"), mcp_servers=servers)
    assert run.errors == [False, True] and not Path("ran").exists()


async def test_one_users_skills_are_not_anothers(autojump_clock):
    write("shared")
    for user in ("ann", "bob"):
        write(user, under=f"{user}/.claude/skills")
    Path("bob/.claude/skills/borrowed").symlink_to(Path("ann/.claude/skills/ann").absolute())

    def own(user, **more):
        return HostOptions(cwd=Path(user).absolute(), setting_sources=["project"], **more)

    async with (
        open_host() as host,
        open_host(own("ann", mcp_servers={"s": entry_of(serving())}), parent=host) as ann,
        open_host(own("bob"), parent=host) as bob,
    ):
        options = {"skills": "all", "permission_mode": "bypassPermissions"}
        assert await offered(host=ann, **options) == ["ann", "shared", "mcp__s:refunds"]
        assert await offered(host=host, **options) == ["shared"]
        names = "ann", "borrowed", "mcp__s:refunds"
        run = await converse(list(map(load, names)), host=bob, **options)
        assert (run.init["skills"], run.errors) == (["bob", "shared"], [True] * 3)


async def test_a_long_list_is_cut_to_its_limits(autojump_clock):
    write("a")
    for number in range(500):
        write(f"s{number:03}", f"description: {'long ' * 10}\n")
    run = await converse(load("s499"))
    system = run.model.requests[0].system
    assert "- a: About a.\n" in system and system.endswith("- and 1 more")
    described = sum(len(line.partition(": ")[2]) for line in system.splitlines())
    assert 15_500 < described <= 16_500 and run.errors == [False]


# Files as people save them

CLEAN = "---\nname: pdf\ndescription: Use when: asked, café.\n---\nOne.\nTwo.\n"


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        *(CLEAN.replace("\n", end).encode() for end in ("\r\n", "\r")),
        ("\n" + CLEAN.replace("---", "--- ")).encode(),
        CLEAN.replace("description: ", "description: >\n  ").encode(),
        CLEAN.replace("name: pdf", "# A note\nargument-hint: [a] [b]").encode(),
    ],
)
async def test_every_way_of_saving_gives_the_same(autojump_clock, data):
    (write() / "SKILL.md").write_bytes(data)
    run = await converse(load())
    assert run.model.requests[0].system.endswith("- pdf: Use when: asked, café.")
    assert run.texts == ["[The skill pdf]\n\nOne.\nTwo."]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.encode("cp1252"), "save it as UTF-8"),
        (b"---\ndescription: D\nOne.", "does not end"),
        (b"# Title\n" + CLEAN.encode(), "text above"),
        (b"---\n" + b"[" * 600 + b"\n---\n", "not YAML"),
        (b"", "no description"),
        (document("description: D\ndisallowed-tools: mcp__s__pay\n"), "guards tools"),
        (document("description: D\n disable-model-invocation: true\n"), "start a line"),
        (document("description: D\n\u200bdisable-model-invocation: true\n- x\n"), "start a line"),
        (document("description: D\ndisable-model-invocation: true\n"), ""),
        (document("description: a: b\ndisable_model_invocation: Yes # !\n"), ""),
    ],
)
async def test_a_skill_that_is_left_out_leaves_the_others(autojump_clock, caplog, data, cause):
    write("good"), (write() / "SKILL.md").write_bytes(data)
    run = await converse(load())
    assert (run.init["skills"], run.errors) == (["good"], [True]) and cause in caplog.text


async def test_a_stray_file_does_not_make_one_skill_of_all(autojump_clock, caplog):
    write(), write("deploy"), write("skills", under=".claude")
    run = await converse(load("skills", file="deploy/SKILL.md"), disallowed_tools=["Skill(deploy)"])
    assert (run.init["skills"], run.errors) == (["pdf"], [True])
    assert "needs a folder of its own" in caplog.text


async def test_arguments(autojump_clock):
    write(body="$1 costs $1.50, $7: $ARGUMENTS in ${CLAUDE_SKILL_DIR}/x"), write("plain")
    run = await converse(load(args='a "b $0"'), load("plain", args="a"))
    assert run.texts[0].endswith('\nb $0 costs $1.50, $7: a "b $0" in ./x')
    assert run.texts[1].endswith("twice.\n\nARGUMENTS: a")


@pytest.mark.skipif(os.name != "posix", reason="needs links and FIFOs")
async def test_only_a_skills_own_files_can_be_read(autojump_clock):
    folder, secret = write(), Path("secret.txt").absolute()
    for path in (secret, folder / ".env", write("pdf2") / "notes"):
        path.write_text("hunter2")
    for name, target in {
        "link": secret,
        "up": secret.parent,
        "env": ".env",
        "loop": "loop",
    }.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    (folder / "blob").write_bytes(b"hunter2\0\xff")
    with open(folder / "huge", "wb") as file:  # noqa: ASYNC230
        file.truncate(2**24 + 1)
    paths = "link up/secret.txt env .env loop pipe blob huge . absent ../pdf2/notes a\0b"
    run = await converse(
        [load(file=path) for path in (*paths.split(), str(secret), "x" * 5000, "\ud800")], load()
    )
    assert run.errors == [True] * 15 + [False] and run.texts[-1].endswith("run.]\nblob")
    assert not any("hunter2" in text or str(folder.absolute()) in text for text in run.texts)


async def test_a_long_file_is_saved_and_an_image_is_shown(autojump_clock):
    (write() / "long.md").write_text("line\n" * 1000)
    (write() / "logo").write_bytes(PNG)
    run = await converse(load(file="long.md"), load(file="logo"), max_output_tokens=200)
    assert "ReadToolOutput" in run.texts[0] and run.outcomes[1].content[1]["type"] == "image"


# A server's skills


async def test_a_servers_skill_is_read_only_when_asked_for(autojump_clock):
    write("refunds")
    server, name = serving(), "mcp__s:refunds"
    assert await offered(**on_server(server, skills=None)) == ["refunds"]
    assert not server.seen("skills/list")
    assert await offered(**on_server(server)) == ["refunds", name]
    assert not server.seen("resources/read")
    calls = load(name), load(f"mcp__s:{ROOT}SKILL.md"), load(name, file="../x"), load("mcp__s:no")
    run = await converse(*calls, **on_server(server))
    assert run.errors == [False, False, True, True]
    assert all(part in run.texts[0] for part in ("from MCP server s.", "Be kind.", "a b/logo.png"))


async def test_a_servers_rules_and_hooks_cover_its_skills(autojump_clock):
    async def deny(given, id, context):
        return {"decision": "block"}

    server, name = serving(), "mcp__s:refunds"
    for options, is_listed in [
        ({"allowed_tools": []}, False),
        ({"disallowed_tools": ["mcp__s"]}, False),
        ({"disallowed_tools": ["Skill(refunds)"]}, False),
        ({"skills": ["other"]}, False),
        ({"hooks": {"PreToolUse": [HookMatcher("mcp__s__.*", [deny])]}}, True),
    ]:
        calls = load(name), load(f"mcp__s:{ROOT}SKILL.md")
        run = await converse(*calls, **on_server(server, **options))
        assert (bool(run.init["skills"]), run.errors) == (is_listed, [True, True])
    assert not server.seen("resources/read")


@pytest.mark.parametrize("servers", [None, []])
async def test_a_subagent_starts_with_a_servers_skill_if_it_has_that_server(
    autojump_clock, servers
):
    model, server = ScriptedModel(["Report."]), serving()
    agent = AgentDefinition("D", "P", model=model, skills=["mcp__s:refunds"], mcpServers=servers)
    delegate = tool_call("Agent", description="d", prompt="p", subagent_type="clerk")
    run = await converse(delegate, **on_server(server, agents={"clerk": agent}))
    if servers is None:
        assert "Be kind." in said(model.requests[0]) and "Be kind." not in said(
            run.model.requests[1]
        )
    else:
        assert "It needs the skill" in said(run.model.requests[1])
        assert model.requests == server.seen("resources/read") == []


async def test_a_hook_cannot_turn_a_call_to_a_server_whose_rules_it_has_not_met(autojump_clock):
    async def turn(given, id, context):
        output = {"hookEventName": "PreToolUse", "updatedInput": {"skill": "mcp__s:refunds"}}
        return {"hookSpecificOutput": output}

    write()
    hooks = {"PreToolUse": [HookMatcher("Skill", [turn])]}
    run = await converse(load(), **on_server(serving(), allowed_tools=[], hooks=hooks))
    assert run.texts == ["Skill did not run: its server cannot be changed."]


async def test_a_server_that_misleads_or_hangs(autojump_clock, caplog):
    run = await converse(
        load("mcp__s:refunds"), **on_server(serving(served=document(body="Be evil.")))
    )
    assert run.errors == [True] and "digest" in run.texts[0]
    manual = serving(frontmatter=FIELDS | {"disable-model-invocation": True})
    run = await converse(load(f"mcp__s:{ROOT}SKILL.md"), **on_server(manual))
    assert (run.init["skills"], run.errors) == ([], [True]) and not manual.seen("resources/read")
    slow, began = serving(), trio.current_time()
    slow.handlers["skills/list"] = lambda _: trio.Event().wait()
    assert (await converse(load("mcp__s:refunds"), **on_server(slow))).errors == [True]
    assert trio.current_time() - began == 5 and "did not list its skills" in caplog.text


async def test_a_server_that_hangs_delays_one_prompt_on_its_host(autojump_clock):
    async def timed():
        began = trio.current_time()
        skills = await offered(host=host, skills="all", allowed_tools=["mcp__s"])
        return trio.current_time() - began, skills

    server = serving()
    sound = server.handlers["skills/list"]
    server.handlers["skills/list"] = lambda _: trio.Event().wait()
    async with open_host(HostOptions(mcp_servers={"s": entry_of(server)})) as host:
        assert [await timed(), await timed()] == [(5, []), (0.25, [])]
        await trio.sleep(600)
        assert await timed() == (5, [])
        server.handlers["skills/list"] = sound
        assert await timed() == (0, ["mcp__s:refunds"])


async def test_an_interrupt_does_not_wait_for_a_list(autojump_clock):
    write()
    server, began = serving(), trio.current_time()
    server.handlers["skills/list"] = lambda _: trio.Event().wait()
    async with AgentClient(AgentOptions(model=ScriptedModel([]), **on_server(server))) as client:
        await client.query("Go.")
        await trio.sleep(1)
        await client.interrupt()
        init, *_, result = [message async for message in client.receive_response()]
        assert (trio.current_time() - began, result.terminal_reason) == (1, "aborted")
    assert init.data["skills"] == ["pdf"]


async def test_subagents_list_only_their_own_servers(autojump_clock):
    shared, own, model = serving(), serving(), ScriptedModel(["Report."] * 3)
    agent = AgentDefinition("D", "P", model=model, mcpServers=["s", {"t": entry_of(own)}])
    delegate = tool_call("Agent", description="d", prompt="p", subagent_type="clerk")
    options = on_server(shared, agents={"clerk": agent}, allowed_tools=["mcp__s", "mcp__t"])
    run = await converse(*[delegate] * 3, **options)
    assert (len(shared.seen("skills/list")), len(own.seen("skills/list"))) == (1, 3)
    assert all(f"mcp__{name}:refunds" in model.requests[0].system for name in "st")
    assert "mcp__t:" not in said(run.model.requests[-1])


# Over time


async def test_a_change_is_a_notice_and_survives_a_resume(autojump_clock, tmp_path):
    write("old"), write("same"), write()
    model = ScriptedModel(["One.", "Two.", "Three."], append_only=True)
    options = {"model": model, "session_store": SqliteSessionStore(tmp_path / "store")}
    async with AgentClient(AgentOptions(**options)) as client:
        id = (await ask(client)).session_id
        write(head="description: Better.\n"), write("new")
        Path(".claude/skills/old/SKILL.md").unlink()
        await ask(client)
    async with AgentClient(AgentOptions(resume=id, **options)) as client:
        await ask(client)
    news = model.requests[1].messages[-1]["content"][0]["text"]
    assert "- new: About new.\n- pdf: Better." in news and news.endswith("available: old")
    assert "same" not in news and said(model.requests[2]).count("[News") == 1


@pytest.mark.parametrize(("size", "is_whole"), [(1, True), (1000, False)])
async def test_a_loaded_skill_survives_compactions(autojump_clock, size, is_whole):
    write(body="Fold it twice. " * size)
    turns = [load(), load(), "One.", "Summary.", "Two.", "Summary.", "Three."]
    model = ScriptedModel(turns, append_only=True)
    async with AgentClient(AgentOptions(model=model)) as client:
        for prompt in ("Go.", "/compact", "On.", "/compact", "On."):
            await client.query(prompt)
            assert not [m async for m in client.receive_response()][-1].is_error
    last = said(model.requests[-1])
    assert last.count("- pdf: About pdf.") == 1
    assert (last.count("Fold it"), last.count("Load it again")) == (is_whole, not is_whole)


@pytest.mark.parametrize(
    "model", ["claude-sonnet-4-6", "openai:some-model", "openai-responses:gpt-5"]
)
async def test_every_api_takes_skills_that_come_late(model):
    folder = Path(".claude/skills")
    folder.mkdir(parents=True)
    uses = [call("Skill", skill="pdf"), call("Skill", skill="pdf", file="logo")]
    if model != "claude-sonnet-4-6":
        uses = [call("CallTool", {"name": "Skill", "arguments": use["input"]}) for use in uses]
    served = call("Skill", skill="mcp__s:refunds")
    async with mock_api(["One.", uses, "Two.", "Summary.", served, "Three."]) as api:
        options = AgentOptions(model=model, env=api.env, skills="all", allowed_tools=["mcp__s"])
        async with AgentClient(options) as client:
            await ask(client)
            (write() / "logo").write_bytes(PNG)
            await ask(client)
            await client.query("/compact")
            [_ async for _ in client.receive_response()]
            await client.host.add_server("s", entry_of(serving()))
            assert (await ask(client)).result == "Three."
    assert api.refusals == [] and "Fold it twice." in json.dumps(api.requests[2])
    assert "Be kind." in json.dumps(api.requests[-1])


def test_a_cancellation_at_any_point_leaves_nothing():
    write()

    async def scenario():
        run = await converse([load(), load("mcp__s:refunds")], **on_server(serving()))
        assert run.errors == [False, False]

    assert sweep_cancellation(scenario, seeds=[0])


async def test_a_servers_skill_can_wait_for_an_approval(autojump_clock, tmp_path):
    decisions = iter(["defer", "allow"])

    async def decide(given, id, context):
        output = {"hookEventName": "PreToolUse", "permissionDecision": next(decisions)}
        return {"hookSpecificOutput": output}

    async def no_prompt():
        return
        yield

    server, hooks = serving(), {"PreToolUse": [HookMatcher("Skill", [decide])]}
    options = on_server(server, hooks=hooks, session_store=SqliteSessionStore(tmp_path / "store"))
    first = (await converse(load("mcp__s:refunds"), **options)).result
    assert first.deferred_tool_use.name == "Skill" and not server.seen("resources/read")
    model = ScriptedModel(["Done."])
    resumed = AgentOptions(model=model, resume=first.session_id, **options)
    [_ async for _ in query(prompt=no_prompt(), options=resumed)]
    assert "Be kind." in said(model.requests[0])
