"""Finding out whose a request is: from a file of users, or from the application's callback."""

import contextlib
import inspect
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

import trio

from ..._concurrency import hidden_nursery, off_loop, preload
from ..._errors import AuthError, ConfigError
from ..._values import is_list
from ..offer import policy_for
from ..user import GatewayUser, Identify, Identity, variable_name
from .file import UserList, UsersFile
from .roster import Roster, is_same

if TYPE_CHECKING:
    from .provider import Provider

logger = logging.getLogger("trio_mcp_host")

PATIENCE = 30.0  # For the callback, and for reading the file.


class NotListed(AuthError):
    """The identity provider knows this person, and the file does not let them in."""


class Directory:
    def __init__(self, roster: Roster, source: UsersFile | Identify) -> None:
        if not (isinstance(source, UsersFile) or callable(source)):
            raise ConfigError("users must be a UsersFile, or a function that takes the headers")
        self.file = source if isinstance(source, UsersFile) else None
        self.callback = None if isinstance(source, UsersFile) else source
        self.listed = UserList()
        self.provider: Provider | None = None
        self._roster = roster
        self._removals = 0
        self._loading = trio.Lock()

    async def identify(
        self, headers: Mapping[str, str], audiences: Sequence[str]
    ) -> Identity | None:
        """Raises `AuthError` for a JWT that is refused. Any other error means that we cannot say.

        A user may be removed during a wait, so the answer is that of after the last wait.
        """
        if self.callback:
            return await self._ask(self.callback, headers)
        token = bearer_token(headers)
        if identity := self.listed.with_token(token):
            return identity
        while (provider := self.provider) and token.count(".") == 2:
            audience = provider.settings.audience
            claims = await provider.verify(token, [audience] if audience else audiences)
            if provider is self.provider:
                if not (identity := self.listed.with_subject(claims.subject)):
                    raise NotListed(f"{claims.subject!r} is not a user of this gateway")
                return identity._replace(expires=claims.expires)
        return None

    async def _ask(self, callback: Identify, headers: Mapping[str, str]) -> Identity | None:
        removals, user = None, None
        with trio.fail_after(PATIENCE):
            while removals != self._removals:
                removals, result = self._removals, callback(MappingProxyType(headers))
                user = await result if inspect.isawaitable(result) else result
        if user is None:
            return None
        if not isinstance(user, GatewayUser):
            raise ConfigError(f"users returned a {type(user).__name__}, not a GatewayUser or None")
        # Until now, other users would have been served with the operator's value.
        if undeclared := user.env.keys() - self._roster.fleet.user_variables:
            raise ConfigError(f"{user.name!r} sets {min(undeclared)}; list it in user_variables")
        return Identity(user, user.name)

    def add_variables(self, names: Iterable[str]) -> None:
        """A variable stays each user's own for as long as the host runs."""
        fleet = self._roster.fleet
        if not fleet.user_variables.issuperset(names := [*map(variable_name, names)]):
            fleet.user_variables = fleet.user_variables.union(names)
            fleet.follow_config()

    async def remove(self, name: str) -> None:
        if self.file:
            raise ConfigError("a user who is in a file is removed with UsersFile.remove")
        self._removals += 1
        await self._roster.remove(name)
        await self._roster.delete_files(name)

    async def start(self, variables: Sequence[str], nursery: trio.Nursery) -> None:
        if not is_list(variables):
            raise ConfigError("user_variables must be a list of names, such as ['GITHUB_TOKEN']")
        self.add_variables(variables)
        if self.file:
            try:
                await preload("watchfiles")
            except ImportError:
                problem = "a file of users needs the serve extra: pip install '.[serve]'"
                raise ConfigError(problem) from None
            await self.load()
            await nursery.start(self._follow, self.file)

    async def load(self) -> None:
        """After a `ConfigError`, everything is as it was."""
        if not (file := self.file):
            return
        roster, shared = self._roster, self._roster.fleet.shared
        async with self._loading:
            try:
                with trio.fail_after(PATIENCE):
                    listed = await off_loop(file._read, abandon_on_cancel=True)
            except trio.TooSlowError:
                raise ConfigError(f"{file.path} was not read within {PATIENCE:g} s") from None
            for user in filter(None, [listed.others, *(i.user for i in listed.by_name.values())]):
                try:
                    policy_for(roster.fleet, user.allowed_tools, user.disallowed_tools)
                except ConfigError as error:
                    raise ConfigError(f"{file.path}, user {user.name!r}: {error}") from None
                await trio.lowlevel.checkpoint()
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
                now = listed.with_subject(subject) if subject else listed.by_name.get(name)
                if not is_same(member.identity, now):
                    closed.append(member)
                    roster.close(name)
            self.add_variables(listed.variables)
            used = {name for s in roster.fleet.servers.values() for name in s.config.personal}
            for name in sorted(listed.variables - before.variables - used):
                logger.warning("users set %s, and no entry has ${%s}", name, name)
            keys = {identity.key for identity in listed.by_name.values()}
            # One of the provider's others who is now listed, or disabled, is another user too.
            earlier = [*before.by_name.values(), *map(before.with_subject, listed.by_subject)]
            ended = {identity.key for identity in earlier if identity} - keys
            with trio.move_on_after(PATIENCE):
                for member in closed if ended else ():
                    await member.gone.wait()  # Or a refresh could store a token again.
            for key in ended:
                await roster.delete_files(key)

    async def _follow(self, file: UsersFile, task_status: trio.TaskStatus[None]) -> None:
        from watchfiles import awatch

        def look() -> tuple[str, object]:
            with contextlib.suppress(OSError):
                status = file.path.stat()
                return os.path.realpath(file.path), (status.st_ino, status.st_ctime_ns)
            return str(file.path), None

        seen: tuple[str, object] = (await off_loop(look, abandon_on_cancel=True))[0], None
        stopping, applying = trio.Event(), trio.Lock()

        async def apply() -> None:
            nonlocal seen
            async with applying:
                before, seen = seen, await off_loop(look, abandon_on_cancel=True)
                try:
                    if seen != before:
                        await self.load()
                except ConfigError as error:
                    logger.error("the users stay as they were: %s", error)

        async def watch(nursery: trio.Nursery) -> None:
            # Editors replace a file in place of writing to it, so its folder is what is watched.
            while not stopping.is_set():
                target = seen[0]
                edits = awatch(
                    *{str(file.path.parent), os.path.dirname(target)},
                    watch_filter=None,
                    stop_event=stopping,
                    debounce=100,
                    rust_timeout=0,
                    recursive=False,
                    ignore_permission_denied=True,
                )
                nursery.start_soon(apply)  # For an edit from before the watch began.
                async with contextlib.aclosing(edits):
                    async for _ in edits:
                        await apply()
                        if seen[0] != target:
                            break

        # If the watch fails, so does the gateway: it would go on serving a user who was removed.
        async with hidden_nursery() as nursery:
            nursery.start_soon(watch, nursery)
            task_status.started()
            try:
                await trio.sleep_forever()
            finally:
                stopping.set()  # A cancellation does not reach the watcher's thread.


def bearer_token(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
