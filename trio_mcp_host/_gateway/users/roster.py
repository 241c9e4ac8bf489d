"""This module keeps the users who are being served now, each in a task of their own.

A user's task starts at their first request. It owns their child host and their account at each
address, so cancelling that one task ends their sessions, calls and servers.
"""

import contextlib
import contextvars
import logging
from collections.abc import Mapping

import trio

from ..._concurrency import hidden_nursery
from ..._errors import HostError
from ..._host.fleet import Fleet
from ..._jsonrpc.codes import INTERNAL_ERROR
from ..._policy.policy import Policy
from ..dispatch import Dispatcher
from ..links import SignInLinks
from ..messages import ProtocolError
from ..offer import policy_for
from ..service import Service
from ..sign_in import SignInTools
from ..unread import Unread
from ..user import OPERATOR, Identity
from .servers import open_own_servers

logger = logging.getLogger("trio_mcp_host")

MAX_USERS = 1000


class Member:
    """A user who is being served, with their accounts. `identity` is None for the operator."""

    def __init__(self, identity: Identity | None, unread: Unread) -> None:
        self.identity = identity
        self.unread = unread
        self.exchanges = 0  # HTTP requests that are under way, at all addresses.
        self.scope = trio.CancelScope()
        self.gone = trio.Event()  # Set once the user's task has ended.
        self.dispatchers: dict[str | None, Dispatcher] = {}  # By group, and None for `/mcp`.
        self.wanted: set[str | None] = set()  # The groups for which a request needs an account.
        self.changed = trio.lowlevel.ParkingLot()  # Woken when either of those changes.

    async def dispatcher(self, group: str | None) -> Dispatcher:
        """Return the account for `group`. If there is none yet, the user's task opens it."""
        if (dispatcher := self.dispatchers.get(group)) and not dispatcher.is_closed:
            return dispatcher
        while not self.scope.cancel_called:
            if dispatcher := self.dispatchers.get(group):
                return dispatcher
            if group not in self.wanted:
                self.wanted.add(group)
                self.changed.unpark_all()
            await self.changed.park()
        raise ProtocolError(INTERNAL_ERROR, "The user's account has closed", status=503)

    def close(self) -> None:
        self.scope.cancel()
        for dispatcher in self.dispatchers.values():
            dispatcher.close()
        self.changed.unpark_all()


class Roster:
    """The members of a gateway. Past `MAX_USERS`, the longest idle member is closed."""

    def __init__(
        self,
        service: Service,
        operator: Dispatcher,
        groups: Mapping[str, Policy],
        nursery: trio.Nursery,
    ) -> None:
        self.fleet = operator.account.fleet
        self.groups = groups
        self.links = SignInLinks()
        self.members: dict[str, Member] = {}  # The least recently seen first.
        self.operator = Member(None, operator.account.unread)
        self.operator.dispatchers[None] = operator
        self._policy = operator.account.policy
        self._service = service
        self._nursery = nursery
        # Users' tasks start in this context, so that none inherits the variables of a request.
        self._context = contextvars.copy_context()
        if groups:
            nursery.start_soon(self._run, self.operator)

    def member(self, identity: Identity) -> Member:
        """Return the user's member. If their rules or variables have changed, start a new one."""
        member = self.members.pop(identity.user.name, None)
        if member and (member.scope.cancel_called or not is_same(member.identity, identity)):
            member.close()
            member = None
        if not member:
            self._make_room()
            member = Member(identity, Unread(is_operator=False))
            self._context.copy().run(self._nursery.start_soon, self._run, member)
        self.members[identity.user.name] = member
        return member

    def _make_room(self) -> None:
        if len(self.members) >= MAX_USERS:
            idle = next((name for name, m in self.members.items() if not m.exchanges), None)
            if idle is None:
                problem = f"The gateway is at its limit of {MAX_USERS} users at once"
                raise ProtocolError(INTERNAL_ERROR, problem, status=503)
            self.close(idle)

    def close(self, name: str) -> Member | None:
        """Cancel a user's task, without waiting. Their stored sessions can still be restored."""
        if member := self.members.pop(name, None):
            member.close()
        return member

    async def remove(self, name: str) -> None:
        """Cancel a user's task, delete their open sessions' records, and wait for both."""
        dispatchers = self.members[name].dispatchers.values() if name in self.members else ()
        records = [c.record for each in dispatchers for c in each.sessions.values() if c.record]
        member = self.close(name)
        async with hidden_nursery() as nursery:
            for record in records:
                nursery.start_soon(record.delete)
        if member:
            await member.gone.wait()

    async def _run(self, member: Member) -> None:
        """The user's task: open their servers, and then an account for each wanted group."""
        identity, policy = member.identity, self._policy
        try:
            with member.scope:
                async with contextlib.AsyncExitStack() as stack:
                    fleet = self.fleet
                    if identity:
                        user = identity.user
                        policy &= policy_for(fleet, user.allowed_tools, user.disallowed_tools)
                        fleet = await stack.enter_async_context(open_own_servers(fleet, identity))
                        stack.callback(self.links.forget, fleet)
                    accounts = await stack.enter_async_context(hidden_nursery())
                    while True:
                        while missing := member.wanted - member.dispatchers.keys():
                            await accounts.start(self._serve, member, fleet, policy, missing.pop())
                        await member.changed.park()
        except HostError as error:
            name = identity.user.name if identity else OPERATOR
            logger.error("user %r cannot be served: %s", name, error)
        finally:
            member.close()
            member.gone.set()

    async def _serve(
        self,
        member: Member,
        fleet: Fleet,
        policy: Policy,
        group: str | None,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Keep one account open until cancelled."""
        identity = member.identity
        async with self._service.open_account(
            identity.user.name if identity else OPERATOR,
            fleet,
            policy & self.groups[group] if group else policy,
            member.unread,
            is_operator=not identity,
            group=group,
            key=identity.key if identity else None,
        ) as dispatcher:
            if identity:
                tools = dispatcher.sign_in = SignInTools(dispatcher.account, identity, self.links)
                await dispatcher.account.nursery.start(tools.announce_changes)
            member.dispatchers[group] = dispatcher
            member.changed.unpark_all()
            task_status.started()
            await trio.sleep_forever()


def is_same(one: Identity | None, other: Identity | None) -> bool:
    """Whether two identities are the same user with the same rules and variables."""
    return bool(one and other and (one.user, one.key) == (other.user, other.key))
