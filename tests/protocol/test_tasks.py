"""A tool that the server runs as a task is still one call, in either form."""

import mcp_types as types
import pytest
import trio

from tests.support import remote_host
from tests.support.played_server import (
    LEGACY,
    META,
    MODERN,
    Error,
    PlayedServer,
    call,
    hosting,
    in_turn,
    text,
)
from tests.support.remote_server import EVENTS, RemoteServer, reply
from trio_mcp_host import CallError, CallTimeoutError

FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}


class Worker(PlayedServer):
    """Its task takes 10 s, and asks to be polled every 2 s."""

    def __init__(self, revision):
        tools = [{"name": "t", "execution": {"taskSupport": "required"}}, {"name": "quick"}]
        legacy = {"tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}}
        super().__init__(revision, tools, **(legacy if revision == LEGACY else {}))
        self.ending = {"status": "completed", "result": text("done")}
        self.handlers |= {
            "tools/call": self.begin,
            "tasks/get": lambda _: self.state(),
            "tasks/result": lambda _: self.ending.get("result") or Error(**self.ending["error"]),
            "tasks/cancel": lambda _: {},
        }

    def begin(self, params):
        self.began = trio.current_time()
        if self.revision == LEGACY:
            return {"task": self.state()} if "task" in params else text("at once")
        assert f"{META}tasks" in params["_meta"][f"{META}clientCapabilities"]["extensions"]
        return {"resultType": "task", **self.state()}

    def state(self):
        age = trio.current_time() - self.began
        interval = "pollInterval" if self.revision == LEGACY else "pollIntervalMs"
        working = {"status": "working", "statusMessage": "early" if age < 5 else "late"}
        return {"taskId": "7", interval: 2000, **(working if age < 10 else self.ending)}


@pytest.fixture(params=[LEGACY, MODERN])
def server(request):
    return Worker(request.param)


async def test_it_is_polled_as_asked_with_progress_and_no_idle_timeout(autojump_clock, server):
    steps = []

    async def note(*step):
        steps.append(step)

    async with hosting(server, tool_idle_timeout=1) as host:
        assert await call(host, on_progress=note) == "done"
        assert trio.current_time() == 10
    assert steps == [(1, None, "early"), (2, None, "late")]
    assert len(server.seen("tasks/get")) == 5
    assert not server.seen("tasks/cancel")


@pytest.mark.parametrize("how", ["deadline", "cancel", "cancel the host", "disable"])
async def test_whatever_ends_the_call_cancels_the_task(autojump_clock, server, how):
    with trio.move_on_after(3 if how == "cancel the host" else 99):
        async with hosting(server, tool_timeout=3 if how == "deadline" else 99) as host:
            async with trio.open_nursery() as nursery:

                async def disable():
                    await trio.sleep(3)
                    await host.set_enabled("s", False)

                if how == "disable":
                    nursery.start_soon(disable)
                with trio.move_on_after(3 if how == "cancel" else 99):
                    with pytest.raises(CallError) as caught:
                        await call(host)
                    assert caught.value.may_have_run
                    assert isinstance(caught.value, CallTimeoutError) == (how == "deadline")
                assert trio.current_time() == 3
    assert [params["taskId"] for params in server.seen("tasks/cancel")] == ["7"]


async def test_a_task_that_begins_after_its_call_was_cancelled_is_cancelled(autojump_clock, server):
    async def begin_slowly(params):
        await trio.sleep(2)
        return server.begin(params)

    server.handlers["tools/call"] = begin_slowly
    async with hosting(server) as host:
        with trio.move_on_after(1):
            await call(host)
        await trio.sleep(2)
    assert [params["taskId"] for params in server.seen("tasks/cancel")] == ["7"]


async def test_a_dropped_connection_goes_back_to_the_task(autojump_clock, server):
    async def crash():
        await trio.sleep(3)
        server.crash()

    async with hosting(server) as host, trio.open_nursery() as nursery:
        nursery.start_soon(crash)
        assert await call(host) == "done"
    assert (len(server.seen("tools/call")), len(server.seen("server/discover"))) == (1, 2)


async def test_a_task_that_the_server_has_lost_is_not_run_again(autojump_clock, server):
    server.handlers["tasks/get"] = lambda _: Error(-32602, "Task not found")
    async with hosting(server) as host:
        with pytest.raises(CallError, match="Task not found") as caught:
            await call(host)
    assert caught.value.may_have_run
    assert len(server.seen("tools/call")) == 1


async def test_a_failed_task_gives_its_error(autojump_clock, server):
    server.ending = {"status": "failed", "error": {"code": -32603, "message": "disk", "data": 5}}
    async with hosting(server) as host:
        with pytest.raises(CallError, match="disk") as caught:
            await call(host)
    assert (caught.value.code, caught.value.data) == (-32603, 5)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ({"status": "cancelled", "statusMessage": "by Ann"}, "ended as cancelled.*by Ann"),
        ({"status": "completed"}, "no result"),
        ({"status": "completed", "result": {"resultType": "x/pending"}}, "x/pending"),
        ({"status": "paused"}, "status 'paused'"),
    ],
)
async def test_a_task_with_no_result_is_no_success(autojump_clock, ending, cause):
    server = Worker(MODERN)
    server.ending = ending
    async with hosting(server) as host:
        with pytest.raises(CallError, match=cause):
            await call(host)


async def test_a_legacy_task_that_did_not_complete_is_no_success(autojump_clock):
    async with hosting(server := Worker(LEGACY)) as host:
        server.ending = {"status": "failed", "result": text("half")}
        assert (await host.call_tool("mcp__s__t")).is_error
        server.ending = {"status": "cancelled", "statusMessage": "by Ann", "result": text("half")}
        with pytest.raises(CallError, match=r"ended as cancelled.*by Ann"):
            await call(host)


async def test_the_result_of_a_legacy_task_that_has_ended_is_not_awaited_for_ever(autojump_clock):
    async def never(params):
        await trio.sleep_forever()

    server = Worker(LEGACY)
    server.handlers["tasks/result"] = never
    async with hosting(server, tool_idle_timeout=1) as host:
        with pytest.raises(CallTimeoutError):
            await call(host)
        assert trio.current_time() == 11


async def test_a_tasks_question_is_asked_once(autojump_clock):
    asked = []

    async def answer(server, params):
        asked.append(params.message)
        return types.ElicitResult(action="decline")

    server = Worker(MODERN)
    question = {"who": {"method": "elicitation/create", "params": FORM}}
    waiting = {"status": "input_required", "inputRequests": question}
    server.handlers["tasks/get"] = in_turn(waiting, waiting, server.ending)
    server.handlers["tasks/update"] = lambda _: {}
    async with hosting(server) as host:
        assert await call(host, on_elicitation=answer) == "done"
    [update] = server.seen("tasks/update")
    assert (asked, update["inputResponses"]) == (["Who?"], {"who": {"action": "decline"}})


async def test_a_legacy_task_keeps_its_progress_token_and_is_woken_by_its_status(autojump_clock):
    server, steps = Worker(LEGACY), []

    async def note(*step):
        steps.append(step)

    async def finish_early():
        await trio.sleep(1)
        token = server.seen("tools/call")[0]["_meta"]["progressToken"]
        server.notify("progress", progressToken=token, progress=50, total=100)
        server.began = -10
        server.notify("tasks/status", **server.state())

    async with hosting(server) as host, trio.open_nursery() as nursery:
        nursery.start_soon(finish_early)
        assert await call(host, on_progress=note) == "done"
        assert (trio.current_time(), steps[-1]) == (1, (50, 100, None))
        assert await call(host, "quick") == "at once"


@pytest.mark.parametrize("trouble", ["cut", "hang up", "503"])
async def test_a_poll_that_http_loses_is_made_again(nursery, trouble):
    server = await RemoteServer(modern=True).start(nursery)

    async def script(request):
        if request.rpc == "tools/call":
            begun = {"resultType": "task", "taskId": "7", "status": "working", "pollIntervalMs": 1}
            await request.respond(200, reply(request.message, begun))
        elif request.rpc == "tasks/get" and len(server.seen("tasks/get")) > 1:
            ended = {"taskId": "7", "status": "completed", "result": text("done")}
            await request.respond(200, reply(request.message, ended))
        elif request.rpc == "tasks/get" and trouble == "hang up":
            await remote_host.hang_up(request)
        elif request.rpc == "tasks/get":
            await request.respond(*((200, "", EVENTS) if trouble == "cut" else (503,)))

    server.script = script
    async with remote_host.hosting(server.entry()) as host:
        assert await remote_host.call(host) == "done"
    assert len(server.seen("tools/call")) == 1
