"""Two processes hold one conversation, and no call runs twice."""

import hypothesis
import hypothesis.strategies as st
import pytest
import trio
import trio.testing

from tests.agent.test_stores import ECHO, ID, options, said, sqlite, store, talk  # noqa: F401
from tests.support.agents import constant
from tests.support.claude import PlainStore, ask
from trio_mcp_host import AgentClient, PermissionResultAllow, SessionStoreError
from trio_mcp_host.testing import FakeServer, ScriptedModel, tool_call

PAY = tool_call("mcp__s__pay")


def pays_unless_it_may_have(request):
    """A careful model, on a resumed conversation."""
    history = str(request.messages)
    return "Done." if "may have run" in history or "Paid" in history else PAY


async def pay_twice(store, *, approval_takes, resumed_after):  # noqa: F811
    server = FakeServer([constant("pay", "Paid")])

    async def can_use_tool(name, arguments, context):
        await trio.sleep(approval_takes)
        return PermissionResultAllow()

    async def first():
        asking = {"permission_mode": "default", "can_use_tool": can_use_tool}
        await talk(store, PAY, server=server, session_id=ID, **asking)

    async def second(delay):
        await trio.sleep(delay)
        model = ScriptedModel([pays_unless_it_may_have, "Done."])
        try:
            async with AgentClient(options(store, model, server, resume=ID)) as client:
                await ask(client, "Pay it, if you have not.")
        except SessionStoreError as error:
            assert "has no conversation" in str(error)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(first)
        for delay in resumed_after:
            nursery.start_soon(second, delay)
    return len(server.calls)


async def test_an_approval_that_comes_after_a_takeover_pays_nothing(autojump_clock, store):  # noqa: F811
    assert await pay_twice(store, approval_takes=64, resumed_after=[8]) == 1
    assert await said(store) == ["Go.", "Pay it, if you have not.", "Done."]


class SlowStore(PlainStore):
    """Each operation takes effect at some moment between its start and its end."""

    def __init__(self, delays):
        super().__init__()
        self._delays = iter(delays)

    async def _slowly(self, operation):
        await trio.sleep(next(self._delays, 0))
        result = await operation()
        await trio.sleep(next(self._delays, 0))
        return result

    async def append(self, key, entries):
        await self._slowly(lambda: PlainStore.append(self, key, entries))

    async def load(self, key):
        return await self._slowly(lambda: PlainStore.load(self, key))


@hypothesis.given(
    st.lists(st.sampled_from([0, 1, 3]), min_size=60, max_size=60),
    st.integers(0, 16),
    st.lists(st.integers(0, 40), min_size=1, max_size=2),
)
def test_no_interleaving_on_a_plain_store_pays_twice(delays, approval_takes, resumed_after):
    async def main():
        store = SlowStore(delays)  # noqa: F811
        return await pay_twice(store, approval_takes=approval_takes, resumed_after=resumed_after)

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) <= 1


async def test_a_plain_store_is_not_asked_for_the_conversation_at_each_turn(autojump_clock):
    class Counting(PlainStore):
        whole_loads = 0

        async def load(self, key):
            self.whole_loads += "subpath" not in key
            return await super().load(key)

    counting = Counting()
    await talk(counting, session_id=ID)
    counting.whole_loads = 0
    model = await talk(counting, *[ECHO] * 20, resume=ID)
    assert (model.result.num_turns, counting.whole_loads) == (21, 2)


async def test_a_store_that_ignores_subpaths_still_resumes(autojump_clock):
    class Flat(PlainStore):
        async def append(self, key, entries):
            await super().append({"session_id": key["session_id"]}, entries)

        async def load(self, key):
            return await super().load({"session_id": key["session_id"]})

    await talk(flat := Flat(), ECHO, session_id=ID)
    await talk(flat, ECHO, prompt="Again.", resume=ID)
    assert await said(flat) == ["Go.", "Done.", "Again.", "Done."]


@pytest.mark.parametrize(("lost", "fate"), [(3, "it did not run"), (2, "it may have run")])
async def test_after_a_kill_the_model_is_told_whether_a_call_had_begun(autojump_clock, lost, fate):
    await talk(plain := PlainStore(), ECHO, session_id=ID, tool_search=False)
    [stored] = (its for key, its in plain.lists.items() if "subpath" not in dict(key))
    del stored[-lost:]  # They are `begun`, the result and the last reply.
    model = await talk(plain, resume=ID)
    assert f"before this call had a result; {fate}." in str(model.requests[0].messages)
