"""This module has `open_gateway`, which puts the gateway's parts together, and the `Gateway`."""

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
    """Offer all the servers of `host` as one MCP server, for the length of an `async with` block.

    Nothing is served until you call `Gateway.serve_http` or `Gateway.serve_stdio`, or mount the
    gateway as an ASGI app. When the block ends, every client's calls are cancelled.

    Calls, searches and reads of resources and prompts take the host's call path, so its hooks and
    spans apply, in the context of the client's request. No hook sees lists or completions. If the
    host was opened with `AgentOptions`, its `disallowed_tools` hold here too. When a hook rewrites
    the result of a tool with an `outputSchema`, the hook's text becomes the `structuredContent` if
    it fits the schema. Otherwise the result is marked as an error, and says that the call
    succeeded.

    A shared server of a revision before 2026-07-28 asks questions only if the host has
    `on_elicitation` or `on_sampling`. Those callbacks get the questions that cannot be traced to
    one client, and can raise `HostError` to refuse them.

    Args:
        host: The open host whose servers are offered. For MCP Apps, open it with
            `extensions={"io.modelcontextprotocol/ui": {"mimeTypes":
            ["text/html;profile=mcp-app"]}}`.
        allowed_tools: Rules such as "db__query" or "db__*" for the tools to serve, or None for all.
            A rule may spell a tool as it is served, or in full with its server's name. A rule that
            matches nothing gets a warning.
        disallowed_tools: Rules for the tools that are never served. A denial wins.
        search: List only `search_tools` and `call_tool`, in place of all the tools. A result over
            the output limit is then saved for its client to read in parts. The latest 100 are kept.
        ranker: Ranks the results of a search, in place of the ranking by keywords.
        code_mode: Add the tool `RunCode`, which runs a model's program that calls tools.
        code_limits: The limits for those programs. This needs `code_mode`.
        token: The operator's bearer token for HTTP. By default a token is made and kept in a
            private file: see `Gateway.get_token`. False lets in every account on the machine or,
            together with `users`, means that there is no operator.
        allowed_hosts: The names, besides loopback, that a request's `Host` and `Origin` may have.
        allowed_origins: The origins of the web pages that may be clients, such as
            "https://app.example.com". There are no wildcards, and a page on loopback must be named
            too. The page still needs a token.
        users: Lets in other users besides the operator. This is a `UsersFile`, or a function that
            takes a request's headers, with their names in lower case, and returns a `GatewayUser`,
            or None for a 401. The function may be async, and on Trio it must not block. It is
            called for every request but the operator's, and for a browser at a sign-in link. If it
            raises or takes 30 s, the request gets a 503.
        user_variables: Every name that the `env` of a `GatewayUser` may set.
        issuer: The authorization server at which clients should sign in, if the `users` function
            checks JWTs.
        groups: Maps each name to the rules for the tools that are served at `/mcp/NAME`.
        public_url: The URL of `/mcp` as clients see it. Sign-in links and `issuer` need it, unless
            you use `serve_http` on loopback. Its host is allowed too.
        share: Let all clients use the host's own servers, except where an entry has `"share":
            false`. By default, each client gets its own instance of a server that keeps sessions.
        max_instances: How many such instances may run at once.
        log: A file that gets a line of JSON for each call, denial, read, server failure and
            withheld tool. It gets mode 600, and must not belong to another account. A named pipe
            with a reader works too. A thread writes each line within 0.125 s. Lines are dropped and
            counted if the disk is full or about 8 MiB are waiting. At the end, the disk gets 1 s to
            catch up, or 0.05 s after a cancellation.
        log_arguments: Add each call's arguments to the log, as the client sent them. `***` replaces
            the secrets in the user's entries and sign-ins, the gateway's and the user's tokens, the
            value of a key, flag or label that names a secret, a URL's password, a bearer token and
            a JWT. A string over 4,096 characters, nesting past 16 levels and whatever follows the
            first 16,384 characters become "(left out)".

    Yields:
        The gateway.

    Raises:
        ConfigError: An option is not valid, or the users file or the log cannot be used.
        ClosedError: The host has closed.

    Example:
        async with open_host() as host, open_gateway(host, search=True) as gateway:
            await gateway.serve_http(8000)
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
    """An open gateway, as `open_gateway` yields it.

    It is also an ASGI app for any server that runs on Trio, as in `hypercorn.trio.serve(gateway,
    config)`. It answers MCP at any path that ends in `/mcp`.

    For authors of clients, these details of the protocol hold:

    - The first greeting waits for the servers' tools, for at most `MCP_CONNECT_TIMEOUT_MS` from the
      start. A slower server is listed with the tools that it had in an earlier run.
    - A greeting retries the servers that have failed or need a sign-in, at most every 30 s.
    - Listing prompts or resources starts no server, so those of a lazy server appear once it has
      run. A server that takes over 5 s to list them is shown with its last list.
    - Resource links and embedded resources in results are renamed, but a URI within text is not.
      Results have no size limit but the host's `max_message_size`.
    - A 2026 client never gets an error code that its revision reserves or has withdrawn. Where a
      server answers -32042, the client is asked to open the page. It gets -32021 if it cannot do
      that, or cannot be asked for a consent.
    - At most 1,024 calls are held for a 2026 client's answer, or 32 for a user, and then the oldest
      is cancelled. The request with the answer must reach the same process.
    - A client may subscribe to 256 resources, and an account to 4,096, with URIs of up to 8,192
      characters. A subscription ends when its server's entry is edited or its instance ends.
    - Event streams cannot be resumed. Before 2026, a lost connection does not cancel its call, as
      the specification asks, but ending the session does.
    - When the gateway stops, each `subscriptions/listen` gets its result, and on stdio then
      `notifications/cancelled`.
    """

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
        """Handle one ASGI connection.

        Args:
            scope: The ASGI scope, of type "http" or "lifespan".
            receive: Gives the next ASGI event from the client.
            send: Sends an ASGI event to the client.
        """
        require_trio()
        await asgi.serve(self._app.handle, scope, receive, send)

    async def get_token(self) -> str | None:
        """Return the operator's bearer token, or None with `token=False`.

        If no token was given, this is the stored token, which is created if there is none yet.

        Raises:
            ConfigError: The token's file is damaged, open to other accounts or cannot be written.
        """
        await trio.lowlevel.checkpoint()
        return await self._app.admission.token.get()

    async def remove_user(self, name: str) -> None:
        """End a user's sessions, calls and servers, and delete their sign-ins.

        First make the `users` function refuse the user, or their next request lets them in again.

        Args:
            name: The name of the `GatewayUser`.

        Raises:
            ConfigError: The users come from a file. Use `UsersFile.remove` for those.
        """
        await trio.lowlevel.checkpoint()
        if directory := self._app.admission.directory:
            await directory.remove(name)

    async def reload_users(self) -> None:
        """Read the users file now, and wait until removed users' sign-ins are deleted.

        The gateway follows the file by itself. On a network drive, though, it notices an edit only
        at a user's next request. Without a users file, this does nothing.

        Raises:
            ConfigError: The file cannot be used. The users then stay as they were.
        """
        await trio.lowlevel.checkpoint()
        if directory := self._app.admission.directory:
            await directory.load()

    def reopen_log(self) -> None:
        """Open the call log again by its name, after the file was rotated.

        This does not wait. If the new file cannot be opened, a warning is logged, and lines go on
        to the old file.
        """
        if log := self._dispatcher.account.activity.log:
            log.reopen()

    async def drain(self) -> None:
        """Refuse new requests from now on, and return once those under way have been answered.

        This has no deadline, so put one around it. Clients can still answer the questions of their
        running calls. `/healthz` answers 503 from now on.
        """
        await self._dispatcher.account.activity.drain()

    async def serve_stdio(self, stream: trio.abc.Stream | None = None) -> None:
        """Serve one client on stdin and stdout, until that client leaves.

        With `share=True`, the client on stdin and stdout counts as the gateway's only client. The
        host's own servers then get its roots, and it gets their logs.

        Args:
            stream: A stream to use in place of stdin and stdout.

        Raises:
            ClosedError: The gateway has closed.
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
        """Serve Streamable HTTP at `/mcp`, until cancelled or until the host closes.

        The listener has no TLS. It keeps at most 2,048 connections, or half of `ulimit -n` if that
        is less, and then closes the longest idle one. A client has 75 s to send a request's head,
        10 s for its body, and 30 s to read each response or event. A server entry that points at
        this very port is disabled, with a warning.

        Args:
            port: The TCP port, or 0 for any free port.
            address: The address to listen on. Beyond loopback, the gateway needs a token or users.
            task_status: With `nursery.start`, this gets the URL once the gateway is listening.

        Raises:
            ConfigError: The token cannot be read, or this address needs a token or a `public_url`.
            HostError: The port cannot be opened, or the gateway has closed.
        """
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
            """Disable a server whose URL is this gateway, as its calls would loop."""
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
