"""Several callers on one host: what was approved is what ran, once, and only its caller hears."""

import collections
import contextlib
import contextvars
import itertools

import attrs
import hypothesis
import hypothesis.strategies as st
import trio
import trio.testing

from tests.calls.entry_points import ByHost, ByQuery, by_client
from tests.calls.test_one_path import CONFIRMED, Bank, hosting
from tests.support.played_server import LEGACY, MODERN, text
from trio_mcp_host import HookMatcher, HostOptions, open_gateway, open_host

who = contextvars.ContextVar("who", default=None)
times = st.sampled_from([0, 0.5, 1, 2, 8])


@attrs.frozen
class Payment:
    starts: float
    is_doubled: bool  # By a hook.
    thinking: float  # How long the person takes.
    is_approved: bool
    running: float
    patience: float  # After this, a query or a direct call is cancelled.


payments = st.builds(
    Payment, times, st.booleans(), times, st.booleans(), times, st.sampled_from([0.5, 2, 4, 512])
)
kinds = st.sampled_from(["host", "query", "query on a child", LEGACY, MODERN])
callers = st.lists(
    st.tuples(kinds, st.lists(payments, min_size=1, max_size=3)), min_size=2, max_size=4
)
upsets = st.lists(st.tuples(times, st.sampled_from(["relist", "crash"])), max_size=3)


class World:
    def __init__(self, callers):
        self.plans = {
            (user, n): payment
            for user, (_, its) in enumerate(callers)
            for n, payment in enumerate(its)
        }
        self.bank = Bank(**CONFIRMED)
        self.bank.handlers["tools/call"] = self.pay
        self.versions = itertools.count()
        self.approved = collections.defaultdict(list)
        self.ended = collections.Counter()
        self.outcomes = {}
        self.strays = []

    async def pay(self, params):
        given = params["arguments"]
        await trio.sleep(self.plans[given["user"], given["n"]].running)
        return text(f"receipt for {given['user']} {given['n']} {given['amount']}")

    async def double(self, call, tool_use_id, context):
        given = call["tool_input"]
        self.check_owner(who.get(), given)
        factor = 2 if self.plans[given["user"], given["n"]].is_doubled else 1
        return {
            "hookSpecificOutput": {"updatedInput": given | {"amount": factor * given["amount"]}}
        }

    async def audit(self, call, tool_use_id, context):
        self.check_owner(who.get(), given := call["tool_input"])
        self.ended[given["user"], given["n"]] += 1

    def check_owner(self, user, arguments):
        """Hooks and callbacks swallow what is raised in them, so this is asserted later."""
        if user != arguments["user"]:
            self.strays.append((user, arguments))

    def person(self, user):
        async def decide(arguments):
            self.check_owner(user, arguments)
            plan = self.plans[arguments["user"], arguments["n"]]
            await trio.sleep(plan.thinking)
            if plan.is_approved:
                self.approved[user, arguments["n"]].append(arguments)
            return plan.is_approved

        return decide

    async def upset(self, when, how):
        await trio.sleep(when)
        if how == "crash":
            self.bank.crash()
        else:
            self.bank.relist(description=f"Version {next(self.versions)}", **CONFIRMED)

    async def act(self, host, gateway, user, kind, its):
        who.set(user)
        async with contextlib.AsyncExitStack() as stack:
            if kind in (LEGACY, MODERN):
                entry = await stack.enter_async_context(by_client(gateway, kind, self.person(user)))
            elif kind == "host":
                entry = ByHost(host)
            else:
                if kind == "query on a child":
                    host = await stack.enter_async_context(open_host(HostOptions(), parent=host))
                entry = ByQuery(host, (), self.person(user))
            async with trio.open_nursery() as nursery:
                for n, payment in enumerate(its):
                    nursery.start_soon(self.call, entry, user, n, payment)

    async def call(self, entry, user, n, payment):
        await trio.sleep(payment.starts)
        with trio.move_on_after(payment.patience):
            self.outcomes[user, n] = await entry.call("db__pay", user=user, n=n, amount=10)

    async def run(self, callers, upsets):
        after = [HookMatcher(hooks=[self.audit])]
        hooks = {"PreToolUse": [HookMatcher(hooks=[self.double])]}
        hooks |= {"PostToolUse": after, "PostToolUseFailure": after}
        async with (
            hosting(self.bank, hooks=hooks) as host,
            open_gateway(host) as gateway,
            trio.open_nursery() as nursery,
        ):
            for upset in upsets:
                nursery.start_soon(self.upset, *upset)
            for user, (kind, its) in enumerate(callers):
                nursery.start_soon(self.act, host, gateway, user, kind, its)


@hypothesis.given(callers, upsets)
def test_what_was_approved_is_what_ran_once_and_nothing_crosses(callers, upsets):
    world = World(callers)
    trio.run(world.run, callers, upsets, clock=trio.testing.MockClock(autojump_threshold=0))

    assert world.strays == []
    for (user, n), plan in world.plans.items():
        ran = [given for given in world.bank.paid if (given["user"], given["n"]) == (user, n)]
        amount = 20 if plan.is_doubled else 10
        assert ran in ([], [{"user": user, "n": n, "amount": amount}])
        assert len(ran) <= world.ended[user, n] <= 1
        is_direct = callers[user][0] == "host"
        if ran and not is_direct:
            assert ran == world.approved[user, n][-1:]
        outcome = world.outcomes.get((user, n))
        if outcome and not outcome.is_error:
            assert ran and outcome.text == f"receipt for {user} {n} {amount}"
        if not upsets and plan.patience == 512:
            assert outcome.is_error != (is_direct or plan.is_approved)
