"""This module finds a request's user, from a users file or from the application's function.

It also applies each new version of the file: users who were removed or changed lose their sessions,
calls and servers, and those who were removed lose their stored sign-ins.
"""

import inspect
import logging
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

import trio

from ..._concurrency import off_loop, preload
from ..._errors import AuthError, ConfigError
from ..._values import is_list
from ..offer import policy_for
from ..user import GatewayUser, Identify, Identity, variable_name
from . import stored
from .file import UserList, UsersFile
from .follower import Follower
from .roster import Member, Roster, is_same

if TYPE_CHECKING:
    from .provider import Provider

logger = logging.getLogger("trio_mcp_host")

TIMEOUT = 30.0  # For the application's function, a read of the file, and a user's tasks to end.
STORE_TIMEOUT = 5.0


class NotListed(AuthError):
    """The identity provider knows this person, but the users file does not let them in."""


class InsufficientScope(AuthError):
    """A user's JWT is valid, but lacks a scope that the users file requires."""


class Directory:
    """The source of a gateway's users. Exactly one of `file` and `callback` is set."""

    def __init__(self, roster: Roster, source: UsersFile | Identify) -> None:
        if not (isinstance(source, UsersFile) or callable(source)):
            raise ConfigError("users must be a UsersFile, or a function that takes the headers")
        self.file = source if isinstance(source, UsersFile) else None
        self.callback = None if isinstance(source, UsersFile) else source
        self.listed = UserList()
        self.provider: Provider | None = None
        self._roster = roster
        self._follower: Follower | None = None
        self._removals = 0
        self._loading = trio.Lock()
        self._deleting = trio.StrictFIFOLock()

    async def start(self, variables: Sequence[str], nursery: trio.Nursery) -> None:
        """Read the file, if there is one, and follow its edits in a task of `nursery`."""
        if not is_list(variables):
            raise ConfigError("user_variables must be a list of names, such as ['GITHUB_TOKEN']")
        self._add_variables(variables)
        if not (file := self.file):
            return
        try:
            await preload("watchfiles")
        except ImportError:
            problem = "a file of users needs the serve extra: pip install '.[serve]'"
            raise ConfigError(problem) from None
        await self.load()
        self._follower = Follower(file.path, partial(nursery.start, self.load))
        await nursery.start(self._follower.run)

    def _add_variables(self, names: Iterable[str]) -> None:
        """Make these variables personal. They stay so for as long as the host runs."""
        fleet = self._roster.fleet
        if not fleet.user_variables.issuperset(names := [*map(variable_name, names)]):
            fleet.user_variables = fleet.user_variables.union(names)
            fleet.follow_config()

    # Identifying a request

    async def identify(
        self, headers: Mapping[str, str], audiences: Sequence[str]
    ) -> Identity | None:
        """Return the request's user, or None if its token is missing or unknown.

        A user may be removed while this waits, so the answer is always looked up after the last
        wait. Raises `AuthError` for a JWT that is refused. Any other error means that the user
        could not be determined.
        """
        if self.callback:
            return await self._ask(self.callback, headers)
        if self._follower:
            await self._follower.catch_up()
        token = bearer_token(headers)
        if identity := self.listed.with_token(token):
            return identity
        while (provider := self.provider) and token.count(".") == 2:
            audience = provider.settings.audience
            verified = await provider.verify(token, [audience] if audience else audiences)
            if provider is self.provider:  # Otherwise the file has changed, so verify again.
                if not (identity := self.listed.with_subject(verified.subject)):
                    raise NotListed(f"{verified.subject!r} is not a user of this gateway")
                if missing := verified.missing_scopes:
                    raise InsufficientScope(f"The token lacks these scopes: {' '.join(missing)}")
                return identity._replace(expires=verified.expires)
        return None

    async def _ask(self, callback: Identify, headers: Mapping[str, str]) -> Identity | None:
        removals, user = None, None
        with trio.fail_after(TIMEOUT):
            while removals != self._removals:  # An answer from before a removal may be stale.
                removals, result = self._removals, callback(MappingProxyType(headers))
                user = await result if inspect.isawaitable(result) else result
        if user is None:
            return None
        if not isinstance(user, GatewayUser):
            raise ConfigError(f"users returned a {type(user).__name__}, not a GatewayUser or None")
        # It is too late to make the variable personal: others have had the operator's value.
        if undeclared := user.env.keys() - self._roster.fleet.user_variables:
            raise ConfigError(f"{user.name!r} sets {min(undeclared)}; list it in user_variables")
        return Identity(user, user.name)

    # Changes to the users

    async def remove(self, name: str) -> None:
        """End everything of a user whom the application's function no longer accepts."""
        if self.file:
            raise ConfigError("a user who is in a file is removed with UsersFile.remove")
        self._removals += 1
        await self._roster.remove(name)
        await self._delete_files(name)

    async def load(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Read the file and apply it. After a `ConfigError`, nothing has changed.

        `task_status` is told as soon as the new users are in force. Deleting the sign-ins of those
        who have left takes longer, and no request has to wait for that.
        """
        if not self.file:
            return
        async with self._loading:
            before = self.listed
            closed = await self._apply(await self._read(self.file))
        task_status.started()
        ended = self.listed.keys_ended_since(before)
        async with self._deleting:
            with trio.move_on_after(TIMEOUT):
                for member in (each for each in closed if not self._lists(each.identity)):
                    await member.gone.wait()  # Until then, a refresh could store a token again.
            for key in ended:
                await self._delete_files(key)
            await self._change_store(partial(self._delete_orphans, self.file.path))

    def _lists(self, identity: Identity | None) -> bool:
        """Whether the file still has this user, though perhaps with other rules or variables."""
        now = identity and self.listed.find(identity.user.name, identity.subject)
        return bool(identity and now and now.key == identity.key)

    async def _read(self, file: UsersFile) -> UserList:
        """Read the file, and check each user's rules against the host's servers."""
        try:
            with trio.fail_after(TIMEOUT):
                listed = await off_loop(file._read, abandon_on_cancel=True)
        except trio.TooSlowError:
            raise ConfigError(f"{file.path} was not read within {TIMEOUT:g} s") from None
        for user in filter(None, [listed.others, *(i.user for i in listed.by_name.values())]):
            try:
                policy_for(self._roster.fleet, user.allowed_tools, user.disallowed_tools)
            except ConfigError as error:
                raise ConfigError(f"{file.path}, user {user.name!r}: {error}") from None
            await trio.lowlevel.checkpoint()
        return listed

    async def _apply(self, listed: UserList) -> list[Member]:
        """Put `listed` in force, and return the members that had to be closed."""
        roster, shared = self._roster, self._roster.fleet.shared
        if not listed.provider:
            self.provider = None
        elif listed.provider != self.listed.provider:
            await preload(f"{__package__}.provider")
            from .provider import Provider

            env, context = shared.settings.env, shared.options.ssl_context
            self.provider = Provider(listed.provider, env, context)
        before, self.listed = self.listed, listed
        closed = []
        for name, member in list(roster.members.items()):
            subject = member.identity and member.identity.subject
            if not is_same(member.identity, listed.find(name, subject)):
                closed.append(member)
                roster.close(name)
        self._add_variables(listed.variables)
        used = {name for s in roster.fleet.servers.values() for name in s.config.personal}
        for name in sorted(listed.variables - before.variables - used):
            logger.warning("users set %s, and no entry has ${%s}", name, name)
        return closed

    # Stored sign-ins

    async def still_has(self, identity: Identity) -> bool:
        """Return false if the users file, with every edit saved so far, no longer has this user."""
        if not self._follower:
            return True
        await self._follower.catch_up()
        return self._lists(identity)

    async def record_owner(self, identity: Identity) -> None:
        """Before a sign-in is stored, note whose it is, so that a later start can delete it."""
        if file := self.file:
            await self._change_store(lambda store: stored.record_owner(store, file.path, identity))

    async def _delete_files(self, key: str) -> None:
        await self._change_store(lambda store: self._delete_folder(stored.token_folder(store, key)))

    def _delete_orphans(self, users_file: Path, store: Path) -> None:
        """Delete the files of former `others`, and of users who left while no gateway ran."""
        for folder in stored.find_orphans(store, users_file, lambda *who: self.listed.find(*who)):
            self._delete_folder(folder)

    def _delete_folder(self, tokens: Path) -> None:
        """Delete a former user's stored sign-ins, and their sandboxes' package caches."""
        shutil.rmtree(tokens, ignore_errors=True)
        if sys.platform == "linux":  # No other system has sandboxes.
            from ..._transports.sandbox import packages

            packages.delete_all(self._roster.fleet.shared.package_caches_of(tokens))

    async def _change_store(self, change: Callable[[Path], None]) -> None:
        if store := self._roster.fleet.shared.token_dir:
            try:
                with trio.move_on_after(STORE_TIMEOUT):
                    await off_loop(partial(change, store), abandon_on_cancel=True)
            except OSError as error:
                logger.warning("the users' stored sign-ins cannot be updated: %s", error)


def bearer_token(headers: Mapping[str, str]) -> str:
    """Return the token in the `Authorization` header, or "" if there is none."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
