"""This module builds and runs an account: all the parts that serve one user at one address."""

import contextlib
from collections.abc import AsyncIterator

import attrs

from .._code.limits import CodeLimits
from .._concurrency import closing_after_errors, hidden_nursery
from .._host.fleet import Fleet
from .._policy.policy import Policy
from .._tools.search import Ranker
from .account import Account
from .activity import Activity, Masking
from .capacity import Capacity
from .changes import Changes
from .dispatch import Dispatcher
from .offer import Offer
from .programs import Programs
from .records import RecordStore
from .search import Search
from .sessions import KeptSessions
from .state import States
from .unread import Unread


@attrs.frozen(kw_only=True)
class Service:
    """The gateway's settings, and the parts that all its accounts share."""

    activity: Activity
    search: bool  # Whether clients get the search tools in place of the servers' tools.
    ranker: Ranker | None
    code_mode: bool
    code_limits: CodeLimits | None
    share: bool
    capacity: Capacity
    records: RecordStore = attrs.field(factory=RecordStore, init=False)
    dispatchers: set[Dispatcher] = attrs.field(factory=set, init=False)  # One for each account.

    @contextlib.asynccontextmanager
    async def open_account(
        self,
        name: str,
        fleet: Fleet,
        policy: Policy,
        unread: Unread,
        *,
        is_operator: bool = False,
        group: str | None = None,
        key: str | None = None,
    ) -> AsyncIterator[Dispatcher]:
        """Yield a new account's dispatcher. Its sessions, streams and calls end with the block."""
        offer = Offer(fleet, policy)
        async with hidden_nursery() as nursery:
            account = Account(
                name=name,
                key=key or name,
                is_operator=is_operator,
                group=group,
                offer=offer,
                activity=self.activity,
                masking=Masking(self.activity, fleet),
                changes=Changes(offer, nursery),
                unread=unread,
                nursery=nursery,
            )
            finder = Search(offer, self.ranker, shows_output=self.code_mode)
            programs = Programs(finder, self.code_limits) if self.code_mode else None
            states = States(account, self.capacity, share=self.share, has_fixed_tools=self.search)
            kept = KeptSessions(account, states, self.records)
            dispatcher = Dispatcher(states, kept, finder if self.search else None, programs)
            self.dispatchers.add(dispatcher)

            async def close() -> None:
                dispatcher.close()
                await states.wait_stopped()

            try:
                await nursery.start(account.changes.follow_tools, self.search)
                await nursery.start(account.changes.follow_servers)
                await nursery.start(
                    self.activity.follow, fleet, {} if is_operator else {"user": name}
                )
                nursery.start_soon(offer.learn_tools)
                async with closing_after_errors(close):
                    yield dispatcher
                await close()
            finally:
                self.dispatchers.remove(dispatcher)
                dispatcher.close()
                # The operator's saved results are deleted when the host closes.
                if not is_operator:
                    await finder.release_saved()
            nursery.cancel_scope.cancel()
