"""Nested hosts: a child has its parent's servers and its own, and nobody else has those."""

import json
import math
import threading

import pytest
import trio

from tests.support.agents import constant, converse, drain
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    AuthError,
    CallError,
    ConfigError,
    HookMatcher,
    HostError,
    HostOptions,
    UnknownNameError,
    login,
    open_host,
)
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call


def answering(text, **options):
    return FakeServer([constant("who", text)], **options)


def hosting(parent=None, options=None, **servers):
    return open_host(HostOptions(mcp_servers=servers, **(options or {})), parent=parent)


async def who(host, server):
    return (await host.call_tool(f"mcp__{server}__who")).content[0].text


async def test_a_child_has_both_and_its_own_are_private(autojump_clock):
    shared, anns = answering("shared"), answering("ann")
    async with hosting(db=shared, mail=answering("nobody")) as parent:
        async with hosting(parent, mail=anns, diary=answering("")) as ann, hosting(parent) as bob:
            assert list(ann.servers) == ["db", "mail", "diary"]
            assert [await who(ann, "db"), await who(ann, "mail")] == ["shared", "ann"]
            assert len(ann.search_tools("who")) == 3
            for other in (parent, bob):
                assert list(other.servers) == ["db", "mail"]
                assert await who(other, "mail") == "nobody"
                assert "diary" not in str([*other.tools, *other.search_tools("diary who")])
                with pytest.raises(UnknownNameError) as caught:
                    await other.wait_ready("dairy")
                assert "diary" not in str(caught.value)
        assert (anns.connections, shared.connections, len(shared.starts)) == (0, 1, 1)
        with pytest.raises(HostError, match="closed"):
            await who(ann, "db")


async def test_a_childs_failed_server_still_hides_the_parents(autojump_clock):
    async with hosting(mail=answering("operator")) as parent:
        async with hosting(parent, mail=answering("ann", type="http", needs_auth=True)) as ann:
            with pytest.raises(CallError, match="needs-auth"):
                await who(ann, "mail")
            assert (parent.servers["mail"].status, dict(ann.tools)) == ("connected", {})


async def test_children_nest_and_follow_their_ancestors(autojump_clock):
    async with hosting() as root, hosting(root, b=answering("b")) as middle:
        async with hosting(middle) as leaf, leaf.watch() as changes, leaf.watch_tools() as names:
            await root.add_server("a", answering("a"))
            await root.add_server("b", answering("hidden"))
            assert [await who(leaf, "a"), await who(leaf, "b")] == ["a", "b"]
            assert (drain(changes), names.receive_nowait()) == (["pending", "connected"], "a")
            await middle.remove_server("b")
            assert (drain(changes), await who(leaf, "b")) == (["disabled", "connected"], "hidden")
            async with root.watch() as at_the_root:
                await leaf.add_server("a", answering("own"))
                assert (await who(leaf, "a"), drain(at_the_root)) == ("own", [])


async def test_a_child_cannot_change_its_parents_servers(autojump_clock, tmp_path):
    async with hosting(db=answering("", type="http")) as parent:
        async with hosting(parent, {"token_dir": tmp_path}) as child:
            for command in (child.remove_server, child.reconnect, lambda s: login(child, s)):
                with pytest.raises(HostError, match="parent"):
                    await command("db")
            with pytest.raises(HostError, match="parent"):
                await child.set_enabled("db", False)
            assert (await child.wait_ready("db")).status == "connected"


async def test_a_child_signs_in_only_to_a_folder_of_its_own(autojump_clock):
    async with hosting() as parent, hosting(parent, mail=answering("", type="http")) as child:
        with pytest.raises(AuthError, match="token_dir"):
            await login(child, "mail")


async def test_a_child_takes_its_parents_options_but_reads_no_file_unasked(autojump_clock):
    await trio.Path(".mcp.json").write_text('{"mcpServers": {"f": {"command": 5}}}')
    options = {"tool_timeout": 4, "env": {"MCP_TIMEOUT": "2000"}}
    async with hosting(None, options) as parent:
        async with hosting(parent, s=FakeServer(), slow=FakeServer(ready_after=9)) as child:
            assert (trio.current_time(), child.servers["slow"].status) == (2, "failed")
            assert child.servers["f"] is parent.servers["f"]
            with pytest.raises(CallError, match="after 4 s"):
                await child.call_tool("mcp__s__sleep", {"seconds": 8})
        own = {"tool_timeout": 16, "setting_sources": ["project"]}
        async with hosting(parent, own, s=FakeServer()) as child:
            await child.call_tool("mcp__s__sleep", {"seconds": 8})
            assert child.servers["f"] is not parent.servers["f"]


@pytest.mark.parametrize(
    ("option", "parents", "default"),
    [
        ("lazy", True, False),
        ("close_grace", 8, 2),
        ("term_grace", 8, 1),
        ("max_message_size", 4096, 16 * 2**20),
        ("max_connections", 4, 128),
        ("log_level", "error", "info"),
        ("extensions", {"com.example/a": {}}, {}),
    ],
)
async def test_a_childs_option_wins_even_at_its_default(autojump_clock, option, parents, default):
    def value(host):
        return getattr(host._fleet.shared.settings, option)

    async with hosting() as plain, hosting(None, {option: parents}) as parent:
        async with hosting(parent) as silent, hosting(silent, {option: default}) as stating:
            assert [value(plain), value(silent), value(stating)] == [default, parents, default]
        await converse(host=plain, **{option: default})
        with pytest.raises(ConfigError, match=f"{option} has no effect"):
            await converse(host=parent, **{option: default})


async def test_a_child_of_a_lazy_host_can_start_its_servers_at_once(autojump_clock):
    async with hosting(None, {"lazy": True, "idle_stop": 4}) as parent:
        own = {"lazy": False, "idle_stop": math.inf}
        async with hosting(parent, own, s=FakeServer(type="http")) as child:
            await trio.sleep(8)
            assert child.servers["s"].status == "connected"
        told = await converse(host=parent, lazy=False, mcp_servers={"s": FakeServer()})
        assert told.init["mcp_servers"] == [{"name": "s", "status": "connected"}]


async def test_a_childs_variable_wins_over_its_parents_option(autojump_clock):
    async with hosting(None, {"tool_timeout": 4}) as parent:
        async with hosting(parent, {"env": {"MCP_TOOL_TIMEOUT": "2000"}}) as child:
            async with hosting(child, s=FakeServer()) as grandchild:
                with pytest.raises(CallError, match="after 2 s"):
                    await grandchild.call_tool("mcp__s__sleep", {"seconds": 8})


async def test_options_shared_by_three_generations_read_a_file_once(autojump_clock):
    await trio.Path(".mcp.json").write_text('{"mcpServers": {"f": {"command": 5}}}')
    options = {"setting_sources": ["project"]}
    async with hosting(None, options) as root, hosting(root, options) as child:
        async with hosting(child, options) as grandchild:
            assert grandchild.servers["f"] is root.servers["f"]


async def test_a_parents_hooks_see_its_childrens_calls_once(autojump_clock):
    seen = []

    def noting(label):
        async def note(given, *_):
            seen.append((label, given["mcp_server"]["name"]))

        return HookMatcher(hooks=[note])

    audit = noting("parent")
    async with hosting(None, {"hooks": {"PostToolUse": [audit]}}, a=answering("")) as parent:
        hooks = {"PostToolUse": [noting("child"), audit]}
        async with hosting(parent, {"hooks": hooks}, b=answering("")) as child:
            await who(child, "b")
            await who(parent, "a")
    assert seen == [("parent", "b"), ("child", "b"), ("parent", "a")]


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_child_that_outlives_its_parent_is_closed_with_it(autojump_clock, cancelled):
    server = answering("ann")

    async def keep(parent, task_status):
        async with hosting(parent, mail=server) as child, child.watch() as changes:
            task_status.started(child)
            async for _ in changes:
                pass
            await trio.sleep(1)
            assert server.connections == 0
            with pytest.raises(HostError, match="closed"):
                await child.add_server("more", FakeServer())

    async with trio.open_nursery() as nursery:
        with trio.CancelScope() as scope:
            async with hosting() as parent:
                await nursery.start(keep, parent)
                if cancelled:
                    scope.cancel()
                    await trio.lowlevel.checkpoint()
    with pytest.raises(HostError, match="closed"):
        async with hosting(parent):
            pass


async def test_a_parent_must_be_a_host():
    with pytest.raises(ConfigError, match="parent must be"):
        async with hosting(HostOptions()):
            pass


async def test_reloading_touches_only_the_entries_that_changed(autojump_clock):
    async def save(**commands):
        servers = {name: {"command": command} for name, command in commands.items()}
        await trio.Path(".mcp.json").write_text(json.dumps({"mcpServers": servers}))

    await save(same="a", edited="a", gone="a", taken="a")
    async with hosting(None, {"lazy": True}, code=FakeServer()) as host:
        await host.remove_server("taken")
        await host.add_server("taken", FakeServer())
        before = host.servers
        await trio.Path(".mcp.json").write_text("{")
        with pytest.raises(ConfigError):
            await host.reload_config()
        assert host.servers == before
        await save(same="a", edited="b", new="a", taken="b")
        async with host.watch() as changes:
            await host.reload_config()
            await host.reload_config()
            assert drain(changes) == ["disabled", "disabled", "pending", "pending"]
        assert sorted(host.servers) == ["code", "edited", "new", "same", "taken"]
        assert host.servers["edited"].config["command"] == "b"
        assert all(host.servers[name] is before[name] for name in ("code", "same", "taken"))


async def test_a_query_may_bring_servers_of_its_own(autojump_clock):
    diary = answering("ann")
    turns = [tool_call("mcp__diary__who"), tool_call("mcp__db__who")]
    rules = {"allowed_tools": ["mcp__diary", "mcp__db"]}
    async with hosting(db=answering("shared")) as host:
        told = await converse(*turns, host=host, mcp_servers={"diary": diary}, **rules)
        assert (told.texts, diary.connections) == (["ann", "shared"], 0)
        options = AgentOptions(model=ScriptedModel([]), mcp_servers={"diary": diary})
        async with AgentClient(options, host=host) as client:
            assert list(client.host.servers) == ["db", "diary"]
            told = await converse(tool_call("ToolSearch", query="diary who"), host=host)
            assert "diary" not in str([told.init, told.texts, told.model.requests[0]])


async def test_options_that_opened_the_host_start_nothing_twice(autojump_clock):
    async def answer(server, question):
        raise NotImplementedError

    servers = {"db": answering("shared")}
    async with hosting(**servers) as host, hosting(host) as child:
        await converse(host=host, mcp_servers=servers)
        await converse(host=child, mcp_servers=servers)
        await converse(host=host, mcp_servers=servers, on_elicitation=answer)
        with pytest.raises(ConfigError, match="tool_timeout has no effect"):
            await converse(host=host, on_elicitation=answer, tool_timeout=1)
    assert len(servers["db"].starts) == 1


async def test_a_hosts_denials_hold_on_its_children(autojump_clock):
    db, own = answering(""), answering("")
    options = AgentOptions(mcp_servers={"db": db}, disallowed_tools=["mcp__db__who"])
    call = tool_call("mcp__db__who")
    async with open_host(options) as parent, hosting(parent) as child:
        await converse(call, host=child, permission_mode="bypassPermissions")
        await converse(call, host=child, mcp_servers={"db": own}, allowed_tools=["mcp__db"])
    assert db.calls == own.calls == []


async def test_a_query_takes_its_hosts_model_and_limits_but_none_of_its_grants(autojump_clock):
    db, calls = FakeServer(), [tool_call("mcp__db__crash"), tool_call("mcp__db__echo", text="")]
    limits = {"model": ScriptedModel([calls] * 3), "max_turns": 1, "permission_mode": "plan"}
    given = AgentOptions(mcp_servers={"db": db}, allowed_tools=["mcp__db"], **limits)
    async with open_host(given) as host, AgentClient(host=host) as client:
        await client.query("Go.")
        *_, results, end = [message async for message in client.receive_response()]
    assert (end.subtype, db.calls) == ("error_max_turns", [])
    assert "plan mode" in results.content[0].content
    assert "not been granted" in results.content[1].content


@pytest.mark.parametrize("sources", [None, [], ()])
async def test_a_child_with_no_file_to_read_needs_no_thread(sources):
    remote = {"mine": {"url": "http://127.0.0.1:9/mcp"}}
    options = HostOptions(
        mcp_servers=remote, setting_sources=sources, lazy=True, discovery_cache=False
    )
    async with open_host(HostOptions(setting_sources=[])) as parent:
        async with open_host(options, parent=parent):
            pass  # The first such host may import something, in a thread.
        trio.to_thread.current_default_thread_limiter().total_tokens = 0
        with trio.fail_after(30):
            async with open_host(options, parent=parent) as child:
                assert list(child.servers) == ["mine"]


@pytest.mark.parametrize("is_whole_file", [False, True])
async def test_an_env_file_is_not_read_on_the_event_loop(is_whole_file, tmp_path, monkeypatch):
    threads = []

    def read_text(*arguments, **keywords):
        threads.append(threading.current_thread())
        return "A=1"

    monkeypatch.setattr("trio_mcp_host._config.read.stdio.read_text", read_text)
    servers = {"s": {"command": "true", "envFile": str(tmp_path / "env"), "disabled": True}}
    servers = {"mcpServers": servers} if is_whole_file else servers
    async with open_host(HostOptions(mcp_servers=servers, setting_sources=[])):
        assert threads and threading.current_thread() not in threads
