"""A legacy server's question that comes after a call has ended reaches no other user."""

import contextlib
import contextvars
import gc
import weakref

import pytest
import trio

from tests.protocol.test_questions import ELICIT, FORM, Person, asking, user
from tests.support.played_server import LEGACY, PlayedServer, call, hosting, text
from trio_mcp_host._protocol import departed


def server_with_a_slow_tool():
    """Its tool `t` returns at once, and `hang` never does."""
    server = PlayedServer(LEGACY, [{"name": "t"}, {"name": "hang"}], resources={})
    server.handlers["tools/call"] = lambda p: text("") if p["name"] == "t" else trio.Event().wait()
    server.handlers["resources/list"] = lambda _: {"resources": []}
    return server


async def use(host, name, tool, person):
    user.set(name)
    await call(host, tool, on_elicitation=person)


@contextlib.asynccontextmanager
async def hanging(host, name, person):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(use, host, name, "hang", person)
        await trio.sleep(1)
        yield
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("hosts", [Person, lambda: None], ids=["declared", "undeclared"])
@pytest.mark.parametrize("alices", [Person, lambda: None], ids=["own callback", "none"])
async def test_a_call_that_has_just_ended_still_counts(autojump_clock, hosts, alices):
    server, bobs = server_with_a_slow_tool(), Person()
    async with hosting(server, on_elicitation=hosts()) as host, hanging(host, "bob", bobs):
        await use(host, "alice", "t", alices())
        await trio.sleep(5 - 0.25)
        await server.ask(ELICIT, **FORM)
        assert bobs.asked_as == []
        await trio.sleep(0.25)
        await server.ask(ELICIT, **FORM)
        assert bobs.asked_as == ["bob"]


async def test_so_does_one_whose_reply_is_right_before_the_question(autojump_clock):
    server, everyones, bobs = server_with_a_slow_tool(), Person(), Person()
    async with hosting(server, on_elicitation=everyones) as host, hanging(host, "bob", bobs):

        async def reply_and_ask(params):
            server._send({"jsonrpc": "2.0", "id": server.request_id, "result": text("")})
            await server.ask(ELICIT, **FORM)
            await trio.sleep_forever()

        server.handlers["tools/call"] = reply_and_ask
        await use(host, "alice", "t", Person())
        await trio.sleep(1)
    assert (everyones.asked_as, bobs.asked_as) == (["nobody"], [])


async def test_users_whose_tools_wait_for_their_answers_are_asked_in_turn(autojump_clock):
    everyones, people = Person(), {"alice": Person(), "bob": Person()}
    async with hosting(asking(LEGACY), on_elicitation=everyones) as host:
        for name in [*people, *people]:
            await use(host, name, "t", people[name])
    assert [person.asked_as for person in people.values()] == [["alice"] * 2, ["bob"] * 2]
    assert not everyones.asked_as


async def test_a_listing_that_has_ended_does_not_count(autojump_clock):
    server, bobs = server_with_a_slow_tool(), Person()
    async with hosting(server, on_elicitation=Person()) as host, hanging(host, "bob", bobs):
        await host.list_resources("s")
        await server.ask(ELICIT, **FORM)
    assert bobs.asked_as == ["bob"]


@pytest.mark.parametrize(("first", "asked"), [("bob", ["bob"]), ("alice", [])])
async def test_one_user_cannot_fill_the_memory(autojump_clock, monkeypatch, first, asked):
    monkeypatch.setattr(departed, "MAX_REMEMBERED", 2)
    server, people = server_with_a_slow_tool(), {"alice": Person(), "bob": Person()}
    async with hosting(server, on_elicitation=Person()) as host:
        for name in [first, *["bob"] * 8]:
            await use(host, name, "t", people[name])
        async with hanging(host, "bob", people["bob"]):
            await server.ask(ELICIT, **FORM)
    assert people["bob"].asked_as == asked


async def test_a_call_that_a_full_memory_dropped_still_counts(autojump_clock, monkeypatch):
    monkeypatch.setattr(departed, "MAX_REMEMBERED", 2)
    server, bobs = server_with_a_slow_tool(), Person()
    async with hosting(server, on_elicitation=Person()) as host:
        for name, person in [("alice", Person()), ("bob", bobs), ("bob", bobs)]:
            async with hanging(host, name, person):
                pass
        async with hanging(host, "bob", bobs):
            await server.ask(ELICIT, **FORM)
    assert bobs.asked_as == []


async def test_an_idle_connection_lets_go_of_the_user(autojump_clock):
    login = contextvars.ContextVar("login")
    async with hosting(server := server_with_a_slow_tool(), on_elicitation=Person()) as host:
        token = login.set(Person())
        held = weakref.ref(login.get())
        await call(host)
        login.reset(token)
        await host.list_resources("s")  # A server in process keeps each message's context.
        server.received.clear()
        await trio.sleep(2 * 5 + 1)
        gc.collect()
        assert held() is None
