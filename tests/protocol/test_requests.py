"""Extensions, completion, subscriptions, and results that need care."""

import pytest
import trio
import trio.testing

from tests.support.played_server import (
    LEGACY,
    META,
    MODERN,
    Error,
    PlayedServer,
    call,
    hosting,
    in_turn,
)
from trio_mcp_host import CallError, CallTimeoutError, ConfigError

MINE = {"com.example/mine": {"level": 2}}
PENDING = {"resultType": "com.example/pending", "ticket": 4}
UPDATED = "notifications/resources/updated"


async def never(params):
    await trio.sleep_forever()


@pytest.fixture(params=[LEGACY, MODERN])
def revision(request):
    return request.param


async def test_an_application_can_use_an_extension_that_we_lack(autojump_clock, revision):
    server = PlayedServer(revision, extensions=MINE, future={"x": 1})
    server.handlers["mine/do"] = lambda params: PENDING | {"said": params["text"]}
    async with hosting(server, extensions=MINE) as host:
        assert host.servers["s"].capabilities == server.capabilities
        assert await host.request("s", "mine/do", {"text": "hi"}) == PENDING | {"said": "hi"}
        with pytest.raises(CallError) as caught:
            await host.request("s", "mine/undo")
        with pytest.raises(ValueError, match="use call_tool"):
            await host.request("s", "tools/call", {"name": "t"})
    assert caught.value.code == -32601
    if revision == LEGACY:
        declared = server.seen("initialize")[0]["capabilities"]
    else:
        declared = server.seen("mine/do")[0]["_meta"][f"{META}clientCapabilities"]
    assert declared["extensions"].items() >= MINE.items()


async def test_an_unknown_result_type_is_no_empty_success(autojump_clock, revision):
    server = PlayedServer(revision, prompts={}, completions={})
    for method in ("tools/call", "prompts/list", "completion/complete"):
        server.handlers[method] = lambda _: PENDING
    async with hosting(server, extensions=MINE) as host:
        for ask in (
            call,
            lambda h: h.list_prompts("s"),
            lambda h: h.complete("s", "a", prompt="p"),
        ):
            with pytest.raises(CallError, match=r"com\.example/pending"):
                await ask(host)
        server.handlers["tools/list"] = lambda _: PENDING
        assert "com.example/pending" in (await host.reconnect("s")).error


async def test_meta_is_sent_but_cannot_replace_the_envelope(autojump_clock):
    async with hosting(server := PlayedServer(MODERN)) as host:
        await call(host, meta={"tenant": "a", f"{META}protocolVersion": "mine"})
    sent = server.seen("tools/call")[0]["_meta"]
    assert (sent["tenant"], sent[f"{META}protocolVersion"]) == ("a", MODERN)


async def test_a_tools_icons_and_the_like_are_kept(autojump_clock, revision):
    kept = {
        "icons": [{"src": "https://example.com/i.png"}],
        "execution": {"taskSupport": "optional"},
    }
    tool = {"name": "t", "annotations": {"title": "Tea"}, **kept}
    async with hosting(PlayedServer(revision, [tool])) as host:
        found = host.tools["mcp__s__t"]
    assert (list(found.icons), found.execution) == tuple(kept.values())
    assert found.annotations == {"title": "Tea"}


async def test_an_unanswered_read_meets_the_idle_timeout(autojump_clock, revision):
    server = PlayedServer(revision, resources={})
    server.handlers["resources/read"] = never
    async with hosting(server, tool_idle_timeout=8) as host:
        with pytest.raises(CallTimeoutError, match="IDLE_TIMEOUT"):
            await host.read_resource("s", "a://b")
        assert trio.current_time() == 8


async def test_other_tasks_run_while_a_result_of_many_blocks_is_read(autojump_clock):
    server, count, counts = PlayedServer(), 20_000, [0]

    class Block(dict):
        def __contains__(self, key):
            counts[-1] += key == "text"
            return super().__contains__(key)

    async def other():
        while sum(counts) < count:
            counts.append(0)
            await trio.lowlevel.checkpoint()

    blocks = [Block(type="text", text=str(n)) for n in range(count)]
    server.handlers["tools/call"] = lambda _: {"content": blocks}
    async with hosting(server) as host, trio.open_nursery() as nursery:
        nursery.start_soon(other)
        result = await host.call_tool("mcp__s__t")
    assert [block.text for block in result.content] == list(map(str, range(count)))
    assert max(counts) <= 1000


async def test_a_result_of_too_many_blocks_costs_only_its_call(autojump_clock):
    server = PlayedServer()
    server.handlers["tools/call"] = in_turn({"content": ["a"] * 100_001}, {"content": "few"})
    async with hosting(server) as host:
        with pytest.raises(CallError, match="limit of 100000 blocks"):
            await call(host)
        assert await call(host) == "few"


@pytest.mark.parametrize("given", [["com.example/mine"], {"mine": {}}, {"com.example/mine": True}])
async def test_extensions_of_the_wrong_form_are_refused(given):
    with pytest.raises(ConfigError, match="extensions"):
        async with hosting(PlayedServer(), extensions=given):
            pass


async def test_completion(autojump_clock, revision):
    server = PlayedServer(revision, completions={})
    server.handlers["completion/complete"] = lambda _: {
        "completion": {"values": ["ab", 7], "total": "?"}
    }
    async with hosting(server) as host:
        found = await host.complete("s", "x", "a", template="n://{x}", context={"y": "1"})
        with pytest.raises(TypeError, match="either prompt= or template="):
            await host.complete("s", "x")
    assert (found.values, found.total) == (["ab", "7"], None)
    [params] = server.seen("completion/complete")
    assert params["ref"] == {"type": "ref/resource", "uri": "n://{x}"}
    assert params["context"] == {"arguments": {"y": "1"}}
    async with hosting(PlayedServer(revision)) as host:
        assert (await host.complete("s", "x", prompt="p")).values == []


class Publisher(PlayedServer):
    def __init__(self, revision):
        changes = {"listChanged": True}
        super().__init__(revision, resources={"subscribe": True, **changes}, prompts=changes)
        self.streams = {}
        self.handlers["resources/subscribe"] = self.handlers["resources/unsubscribe"] = lambda _: {}
        self.handlers["subscriptions/listen"] = self.listen

    async def listen(self, params):
        stream, wanted = self.request_id, params["notifications"]
        self.streams[stream] = wanted
        meta = {f"{META}subscriptionId": stream}
        self.notify("subscriptions/acknowledged", notifications=wanted, _meta=meta)
        await trio.sleep_forever()

    def publish(self, what, **params):
        if self.revision == LEGACY:
            self.notify(what, **params)
        for stream in self.streams:
            self.notify(what, **params, _meta={f"{META}subscriptionId": stream})


async def unread(changes):
    found = []
    with trio.move_on_after(5):
        async for change in changes:
            found.append(
                change.params.uri if change.method == UPDATED else change.method.split("/")[1]
            )
    return found


async def test_each_subscriber_hears_of_its_own_resources_and_of_the_lists(
    autojump_clock, revision
):
    async with hosting(server := Publisher(revision)) as host:
        async with host.subscribe("s", "n://a") as first, host.subscribe("s", "n://b") as second:
            for uri in ("n://a", "n://a", "n://a/part", "n://ab", "n://b"):
                server.publish("resources/updated", uri=uri)
            server.publish("prompts/list_changed")
            assert await unread(first) == ["n://a", "n://a/part", "prompts"]
            assert await unread(second) == ["n://b", "prompts"]


async def test_duplicates_are_merged_and_a_full_queue_keeps_its_list_changes(autojump_clock):
    uris = [f"n://a/{number}" for number in range(4096 + 1)]
    async with (
        hosting(server := Publisher(LEGACY)) as host,
        host.subscribe("s", "n://a") as changes,
    ):
        server.publish("prompts/list_changed")
        for uri in [*uris, uris[-1]]:
            server.publish("resources/updated", uri=uri)
        await trio.sleep(1)
        assert await unread(changes) == ["prompts", *uris[2:]]


async def test_a_resource_is_let_go_with_its_last_subscriber(autojump_clock, revision):
    async with hosting(server := Publisher(revision)) as host:
        async with host.subscribe("s", "n://a"):
            async with host.subscribe("s", "n://a"):
                pass
            await trio.testing.wait_all_tasks_blocked()
            assert not server.seen("resources/unsubscribe")
    if revision == LEGACY:
        assert server.seen("resources/unsubscribe") == [{"uri": "n://a"}]
    else:
        assert {each["requestId"] for each in server.seen("notifications/cancelled")} == {
            *server.streams
        }


async def test_a_subscription_outlasts_a_crash_and_ends_with_its_server(autojump_clock, revision):
    async with hosting(server := Publisher(revision)) as host:
        async with host.subscribe("s", "n://a") as changes:
            server.streams.clear()
            server.crash()
            assert await unread(changes) == ["resources", "prompts", "n://a"]
            server.publish("resources/updated", uri="n://a")
            assert await unread(changes) == ["n://a"]
            await host.remove_server("s")
            assert [change async for change in changes] == []


async def test_a_subscription_that_cannot_be_had_says_why_on_entry(autojump_clock, revision):
    refusing, silent = Publisher(revision), Publisher(revision)
    for method in ("resources/subscribe", "subscriptions/listen"):
        refusing.handlers[method] = lambda _: Error(-32602, "No such note")
        silent.handlers[method] = never
    causes = {
        refusing: "No such note",
        silent: "did not confirm",
        PlayedServer(revision): "offers no",
    }
    for server, cause in causes.items():
        async with hosting(server) as host:
            with pytest.raises(CallError, match=cause):
                async with host.subscribe("s", "n://a"):
                    pass
