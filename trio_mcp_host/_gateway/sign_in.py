"""This module has the tools `sign_in` and `sign_out`, with which a user manages their own OAuth.

`sign_in` only hands out a link. The pages behind the link are in `wire/sign_in.py`.
"""

import contextlib
from collections.abc import Callable

import trio

from .._calls import local
from .._calls.caller import Call
from .._calls.toolset import Toolset
from .._errors import HostError
from .._facade.host import Host
from .._facade.login import logout
from .._host.supervisor import Supervisor
from .._json import JsonObject
from .account import Account
from .clients import Request
from .links import LIFETIME, SignInLinks
from .messages import field
from .search import entry_for
from .user import Identity

SIGN_IN = "sign_in"
SIGN_OUT = "sign_out"
SIGN_IN_TOOLS = (SIGN_IN, SIGN_OUT)

_DESCRIPTIONS = {
    SIGN_IN: "Get a link at which the user signs in to a server, whose tools then appear.",
    SIGN_OUT: "Revoke and delete the user's sign-in to a server.",
}


class SignInTools:
    """The two tools, for one account of a user who is not the operator."""

    def __init__(self, account: Account, identity: Identity, links: SignInLinks) -> None:
        self._account = account
        self._identity = identity
        self._links = links

    def _servers(self, is_wanted: Callable[[Supervisor], object]) -> list[str]:
        """Return the visible servers that this user can sign in to, and for which `is_wanted`."""
        own = self._account.fleet.own
        names = [name for name, s in own.items() if s.status.can_sign_in and is_wanted(s)]
        visible = self._account.offer.toolset.servers() if names else ()
        return [name for name in names if name in visible]

    def entries(self) -> list[JsonObject]:
        """Return the `tools/list` entries of those of the two tools that have a use now.

        `sign_in` stays listed after a sign-in, because a server may later refuse the token, or ask
        for more scopes for a single call.
        """
        servers = {
            SIGN_IN: self._servers(
                lambda s: s.status.status == "needs-auth" or s.challenge or s.has_token
            ),
            SIGN_OUT: self._servers(lambda s: s.has_token),
        }
        return [entry_for(_definition(tool, names)) for tool, names in servers.items() if names]

    async def announce_changes(self, *, task_status: trio.TaskStatus[None]) -> None:
        """Tell the clients whenever `entries` changes, until cancelled."""
        with self._account.fleet.shared.status_changes.watch() as statuses:
            before = self.entries()
            task_status.started()
            async for _ in statuses:
                if (now := self.entries()) != before:
                    before = now
                    self._account.changes.announce("tools")

    async def call(self, request: Request, toolset: Toolset) -> JsonObject:
        name = field(request.params, "name", str)
        tool = local.local_tool(_definition(name, []), self._run)
        toolset = Toolset(toolset.fleet, toolset.caller, [tool])
        return await toolset.call(name, field(request.params, "arguments", dict, {}))

    async def _run(self, toolset: Toolset, call: Call, server: str) -> JsonObject:
        try:
            if server not in (names := self._servers(lambda _: True)):
                raise HostError(f"The servers to sign in to are: {', '.join(names) or 'none'}")
            if call.name == SIGN_IN:
                return local.text_result(await self._sign_in(toolset, server))
            had_token = await logout(host := Host(self._account.fleet), server)
            await host.wait_ready(server)
            return local.text_result("Signed out." if had_token else "The user was not signed in.")
        except HostError as error:
            return local.text_result(str(error), is_error=True)

    async def _sign_in(self, toolset: Toolset, server: str) -> str:
        """Give the user a link at which to sign in to `server`. Returns the text for the model."""
        if not self._links.public_url:
            raise HostError("The gateway can give no link until its operator sets its public URL.")
        link = self._links.make(self._identity, self._account.fleet, server)
        url = self._links.url(link.id)
        question = {"mode": "url", "url": url, "message": f"Sign in to {server}."}
        # Most clients cannot open a link. For those, the link goes into the result as text.
        with contextlib.suppress(HostError):
            answer = await toolset.caller.answerers["elicitation"](server, question)
            if answer["action"] != "accept":
                return f"The user chose not to sign in to {server}."
            with trio.move_on_at(link.deadline):
                await link.done.wait()
                return f"Signed in to {server}."
            return f"The user did not sign in to {server} in time."
        return (
            f"Show the user this link, at which to sign in to {server}. It works only for them, "
            f"and for {LIFETIME / 60:g} minutes: {url}"
        )


def _definition(tool: str, servers: list[str]) -> JsonObject:
    server = ("string", f"One of: {', '.join(servers)}")
    return dict(local.define(tool, _DESCRIPTIONS[tool], ["server"], server=server))
