"""`open_gateway` and the `Gateway`: every server of a host, behind one."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Annotated, Literal
from urllib.parse import urlsplit

import trio

from .._code.limits import CodeLimits
from .._code.tool import check_code_mode
from .._concurrency import hidden_nursery, preload, require_trio
from .._errors import ConfigError, HostError
from .._facade.host import Host
from .._host.status import ServerStatus
from .._marks import Holds
from .._tools.search import Ranker
from .activity import Activity
from .capacity import MAX_INSTANCES, Capacity
from .control import Control
from .dispatch import Dispatcher
from .logfile import LogFile
from .offer import policy_for
from .service import Service
from .token import Token
from .unread import Unread
from .user import OPERATOR, Identify
from .users.directory import Directory
from .users.file import UsersFile, is_safe_url
from .users.groups import group_policies
from .users.roster import Roster
from .wire import asgi, cors, stdio
from .wire.admission import Admission, read_public_url
from .wire.app import App
from .wire.asgi import Event, Receive, SendEvent
from .wire.routes import Router, is_loopback

logger = logging.getLogger("trio_mcp_host")


@contextlib.asynccontextmanager
async def open_gateway(
    host: Host,
    *,
    allowed_tools: Sequence[str] | None = None,
    disallowed_tools: Sequence[str] = (),
    search: bool = False,
    ranker: Annotated[Ranker | None, Holds.OBJECT] = None,
    code_mode: bool = False,
    code_limits: CodeLimits | None = None,
    token: str | Literal[False] | None = None,
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    users: UsersFile | Identify | None = None,
    user_variables: Sequence[str] = (),
    issuer: str | None = None,
    groups: Mapping[str, Sequence[str]] | None = None,
    public_url: str | None = None,
    share: bool = False,
    max_instances: int = MAX_INSTANCES,
    log: str | os.PathLike[str] | None = None,
    log_arguments: bool = False,
) -> AsyncIterator["Gateway"]:
    """Offer `host` as one MCP server. When the block ends, every client's calls are cancelled.

    Without `allowed_tools`, all are served. With `search`, clients see two tools, one to find the
    others and one to call them. `code_mode` adds `RunCode`, which runs a program that calls tools.

    A server that keeps sessions is run again for each client that calls it, up to `max_instances`
    in all. With `share`, all clients use the host's own, unless its entry has `"share": false`.

    Over HTTP, a request must be addressed to loopback or to one of `allowed_hosts`, and have the
    bearer token. If `token` is not given, one is made and kept in a private file: see
    `Gateway.get_token`. `token=False` lets in every account on the machine. A web page can be a
    client only if its origin is among `allowed_origins`.

    `users` lets in others besides the holder of that token, who is the operator. It is a file, or
    an async function that takes a request's headers and returns a `GatewayUser`, or None to refuse.
    With a function, `user_variables` names all that any user's `env` may set, and `issuer` is where
    clients are sent to sign in. With `users`, `token=False` means that there is no operator.

    `groups` maps each name to the rules for what is served at `/mcp/NAME`. `public_url` is the
    address of `/mcp` as clients see it.

    `log` is a file that gets a line of JSON for each call, denial, read, server failure and
    withheld tool. With `log_arguments`, a call's line has its arguments, with secrets masked.
    """
    require_trio()
    bearer = Token(token)
    if isinstance(allowed_hosts, str):
        raise ConfigError("allowed_hosts must be a list of names, such as ['mcp.example.com']")
    if log_arguments and log is None:
        raise ConfigError("log_arguments needs a log")
    if users is None and (user_variables or issuer):
        raise ConfigError("user_variables and issuer go with users")
    if not (issuer is None or (isinstance(issuer, str) and is_safe_url(issuer))):
        raise ConfigError("issuer must be a URL that starts with https://")
    if public_url is not None:
        public_url = read_public_url(public_url)
        allowed_hosts = [*allowed_hosts, public_url]
    origins = cors.read_origins(allowed_origins)
    await check_code_mode(code_mode, code_limits)
    fleet = host._fleet
    fleet.check_open()
    policy = policy_for(fleet, allowed_tools, disallowed_tools)
    narrower, unread = group_policies(fleet, groups), Unread(is_operator=True)
    activity = Activity(None if log is None else LogFile(log), logs_arguments=log_arguments)
    activity.own_secrets = bearer.known
    service = Service(
        activity=activity,
        search=search,
        ranker=ranker,
        code_mode=code_mode,
        code_limits=code_limits,
        share=share,
        capacity=Capacity(max_instances, has_users=users is not None),
    )
    async with (
        activity.log.writing() if activity.log else contextlib.nullcontext(),
        hidden_nursery() as nursery,
        service.open_account(OPERATOR, fleet, policy, unread, is_operator=True) as dispatcher,
    ):
        own_files = (log, users.path if isinstance(users, UsersFile) else None)
        await fleet.hide_from_sandboxes([file for file in own_files if file])
        roster = Roster(service, dispatcher, narrower, nursery)
        roster.links.public_url = public_url
        if directory := None if users is None else Directory(roster, users):
            await directory.start(user_variables, nursery)
        admission = Admission(bearer, roster, directory, issuer)
        router = Router(allowed_hosts, origins, accepts_ip=admission.needs_credentials)
        app = App(admission, router, Control(service))
        nursery.start_soon(app.attend_slow_requests)
        if search and ranker:
            nursery.start_soon(fleet.embed_in_background, ranker)
        yield Gateway(host, dispatcher, app)
        nursery.cancel_scope.cancel()


class Gateway:
    """An ASGI app for any server that runs on Trio, with the MCP endpoint at `/mcp`."""

    def __init__(self, host: Host, dispatcher: Dispatcher, app: App) -> None:
        self._host = host
        self._dispatcher = dispatcher
        self._app = app

    async def __call__(
        self,
        scope: Event,
        receive: Annotated[Receive, Holds.CALLBACK],
        send: Annotated[SendEvent, Holds.CALLBACK],
    ) -> None:
        require_trio()
        await asgi.serve(self._app.handle, scope, receive, send)

    async def get_token(self) -> str | None:
        """The bearer token that HTTP clients must send, or None with `token=False`.

        If none was given, this is the user's stored token, which is made if there is none yet.
        Raises `ConfigError` if its file is damaged, open to other accounts or cannot be written.
        """
        await trio.lowlevel.checkpoint()
        return await self._app.admission.token.get()

    async def remove_user(self, name: str) -> None:
        """End a user's sessions, calls and servers, and delete their sign-ins.

        First make the `users` function refuse them, or their next request lets them in again.
        """
        await trio.lowlevel.checkpoint()
        if directory := self._app.admission.directory:
            await directory.remove(name)

    async def reload_users(self) -> None:
        """Read the file of users now. After a `ConfigError`, everything is as it was."""
        await trio.lowlevel.checkpoint()
        if directory := self._app.admission.directory:
            await directory.load()

    def reopen_log(self) -> None:
        """Open the call log again by its name, as after it was rotated. It does not wait."""
        if log := self._dispatcher.account.activity.log:
            log.reopen()

    async def drain(self) -> None:
        """Refuse new requests from now on, and return once those under way have been answered.

        Put a deadline around it. `/healthz` answers 503 from now on.
        """
        await self._dispatcher.account.activity.drain()

    async def serve_stdio(self, stream: trio.abc.Stream | None = None) -> None:
        """Serve one client on stdin and stdout, or on `stream`, until it leaves.

        With `share=True`, the client on stdin and stdout is taken for the only one: the host's own
        servers get its roots, and it gets their logs.
        """
        self._dispatcher.check_open()
        is_alone = stream is None and self._dispatcher.states.share
        await stdio.serve(self._dispatcher, stream or stdio.StandardStreams(), is_alone=is_alone)

    async def serve_http(
        self,
        port: int,
        address: str = "127.0.0.1",
        *,
        task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Serve until cancelled. `nursery.start` returns the URL, which tells what port 0 chose."""
        self._dispatcher.check_open()
        admission = self._app.admission
        if not (await self.get_token() or admission.directory or is_loopback(address)):
            raise ConfigError(f"the gateway needs a token before it will listen on {address}")
        if admission.directory and admission.directory.provider:
            if not (admission.roster.links.public_url or is_loopback(address)):
                raise ConfigError("with an identity provider, the gateway needs its public URL")
        await preload(f"{__package__}.wire.listener")
        from .wire.listener import serve

        try:
            listeners = await trio.open_tcp_listeners(port, host=address)
        except (OSError, OverflowError) as error:
            raise HostError(f"the gateway cannot listen on {address}:{port}: {error}") from None
        port = listeners[0].socket.getsockname()[1]

        async def refuse_if_own(server: ServerStatus) -> None:
            with contextlib.suppress(ValueError, HostError):
                url = urlsplit(server.config.get("url", ""))
                if url.port == port and (
                    url.hostname == address or self._app.router.allows(url.hostname)
                ):
                    if server.status != "disabled":
                        logger.warning("server %r is the gateway itself; remove it", server.name)
                        await self._host.set_enabled(server.name, False)

        with contextlib.ExitStack() as sockets:
            for listener in listeners:
                sockets.enter_context(listener.socket)
            async with self._host.watch() as statuses, hidden_nursery() as nursery:
                for server in self._host.servers.values():
                    await refuse_if_own(server)
                nursery.start_soon(serve, self._app.handle, listeners)
                url = f"http://{f'[{address}]' if ':' in address else address}:{port}/mcp"
                if is_loopback(address):
                    admission.roster.links.public_url = admission.roster.links.public_url or url
                task_status.started(url)
                async for server in statuses:
                    await refuse_if_own(self._host.servers.get(server.name, server))
                nursery.cancel_scope.cancel()  # The host has closed.
