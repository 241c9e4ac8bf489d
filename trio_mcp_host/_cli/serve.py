"""This module runs `serve`, which offers every server through one gateway, and `token`."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import attrs
import trio
from rich.text import Text

from trio_mcp_host import (
    ConfigError,
    EmbeddingRanker,
    Host,
    HostOptions,
    ServerStatus,
    UsersFile,
    open_gateway,
    open_host,
)

from .consent import Consent
from .elicitation import refuse_question
from .serve_signals import delaying_term, reload_on_hangup, stop_when_drained
from .serve_watch import answers_folder, apply_edits
from .sources import Sources
from .terminal import Terminal

TOKEN_VARIABLE = "TRIO_MCP_HOST_TOKEN"
# This variable lists the configs that are served by gateways among our ancestor processes. Each
# gateway adds its own, and its servers inherit the list.
GATEWAYS_ABOVE = "TRIO_MCP_HOST_GATEWAYS"
# Some servers list their views only to a client that declares MCP Apps.
APPS = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}


@attrs.frozen(kw_only=True)
class Flags:
    """The options of `serve`. `commands.py` describes each."""

    http: tuple[str, int] | None
    no_token: bool
    allow_host: tuple[str, ...]
    allow_origin: tuple[str, ...]
    allow: list[str]
    deny: list[str]
    search: bool
    embeddings: bool
    code: bool
    lazy: bool
    idle_stop: float | None
    root: tuple[str, ...]
    share: bool
    max_instances: int
    watch: bool
    users: str | None
    group: dict[str, list[str]]
    public_url: str | None
    log: str | None
    log_arguments: bool
    grace: float


async def serve_all(terminal: Terminal, sources: Sources, flags: Flags) -> int:
    # Many clients give a server a pipe for stderr and never read it, so writing must not block.
    with terminal.nonblocking_stderr(), contextlib.ExitStack() as until_closed:
        await _serve(terminal, sources, flags, until_closed)
    return 0


async def _serve(
    terminal: Terminal, sources: Sources, flags: Flags, until_closed: contextlib.ExitStack
) -> None:
    """Run the gateway. `until_closed` is exited only after the host has stopped its servers."""
    token = os.environ.pop(TOKEN_VARIABLE, None) or None  # No server may inherit it.
    files = [Path.cwd() / file for file in sources.candidates()]
    if flags.no_token and token:
        raise ConfigError(
            f"{TOKEN_VARIABLE} is set, and --no-token is given; leave one of them out"
        )
    if flags.no_token and flags.http and flags.http[0] not in ("127.0.0.1", "::1", "localhost"):
        raise ConfigError(f"anyone could call these tools on {flags.http[0]}; leave out --no-token")
    if (flags.users is not None or flags.group or flags.public_url) and not flags.http:
        raise ConfigError("--users, --group and --public-url go with --http")
    if flags.users is not None and flags.no_token:
        raise ConfigError("--no-token would let in anybody; leave out that or --users")
    if flags.log_arguments and flags.log is None:
        raise ConfigError("--log-arguments goes with --log FILE")
    if flags.log and not flags.http and _is_stdout(flags.log):
        raise ConfigError(f"{flags.log} carries the client's messages; give --log another file")
    # On stdio, stdin carries the client's messages, so no question can be asked later.
    consent = Consent(terminal, may_ask_again=bool(flags.http))
    options = attrs.evolve(
        HostOptions(**sources.options(terminal)),
        approve_project=consent,
        on_elicitation=refuse_question,
        on_sampling=refuse_question,
        extensions=APPS,
        env={GATEWAYS_ABOVE: _with_this_gateway(files)},
        startup_wait=0,
        roots=flags.root or None,
        lazy=flags.lazy,
        idle_stop=flags.idle_stop,
    )
    async with (
        open_host(options) as host,
        open_gateway(
            host,
            allowed_tools=flags.allow or None,
            disallowed_tools=flags.deny,
            search=flags.search or flags.embeddings,
            ranker=EmbeddingRanker() if flags.embeddings else None,
            code_mode=flags.code,
            token=False if flags.no_token else token,
            allowed_hosts=flags.allow_host,
            users=None if flags.users is None else UsersFile(flags.users),
            groups=flags.group,
            public_url=flags.public_url,
            share=flags.share or not flags.http,  # On stdio there is only one client.
            max_instances=flags.max_instances,
            log=flags.log,
            log_arguments=flags.log_arguments,
            allowed_origins=flags.allow_origin,
        ) as gateway,
        trio.open_nursery() as nursery,
    ):
        consent.is_serving = True
        sources.check_for_servers(host, terminal)
        nursery.start_soon(_report_failures, host, terminal)

        async def reload() -> None:
            gateway.reopen_log()
            # Reload the users first. If a new entry used a variable not yet known to be per-user,
            # every user would be served with the operator's value.
            try:
                await gateway.reload_users()
            except ConfigError as error:
                terminal.warn(f"the users stay as they were: {error}")
            try:
                await host.reload_config()
            except (ConfigError, OSError) as error:
                terminal.warn(f"the servers stay as they were: {error}")
            terminal.note("Reloaded")

        await nursery.start(reload_on_hangup, reload)
        terminated, serving = until_closed.enter_context(delaying_term()), nursery.cancel_scope
        nursery.start_soon(stop_when_drained, terminated, gateway, flags.grace, serving, terminal)
        if flags.watch:
            answers = await answers_folder() if sources.has_project else None
            watched = files + sources.settings_files()
            await nursery.start(apply_edits, host, watched, answers, consent.has_asked, terminal)
        if flags.http:
            address, port = flags.http
            url = await nursery.start(gateway.serve_http, port, address)
            terminal.note(f"Serving at {url}")
            # A client cannot connect to the address that stands for every interface.
            url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
            if flags.users is None:
                _show_own_entry(terminal, url, await gateway.get_token(), was_given=bool(token))
            else:  # An operator may forward this entry, so it never has the operator's token.
                url = (flags.public_url or url).rstrip("/").removesuffix("/mcp") + "/mcp"
                advice = "Each user pastes this into their editor, with their own token for TOKEN"
                _show_entry(terminal, advice, url, "TOKEN")
        else:
            await gateway.serve_stdio()
            nursery.cancel_scope.cancel()


def _show_own_entry(terminal: Terminal, url: str, token: str | None, *, was_given: bool) -> None:
    """Print the entry for the operator's own editor.

    The token is shown only on a terminal, since any other stderr may end up in a log.
    """
    advice = "Paste this into your editor's MCP config"
    if token is None:
        terminal.warn("there is no token, so every account on this machine can call these tools")
    elif was_given:
        token, advice = "TOKEN", f"{advice}, with the value of {TOKEN_VARIABLE} for TOKEN"
    elif not terminal.err.is_terminal:
        token, advice = "TOKEN", f"{advice}, with what `trio-mcp-host token` prints for TOKEN"
    _show_entry(terminal, advice, url, token)


def _show_entry(terminal: Terminal, advice: str, url: str, token: str | None) -> None:
    entry: dict[str, object] = {"type": "http", "url": url}
    if token:
        entry["headers"] = {"Authorization": f"Bearer {token}"}
    terminal.note(f"{advice}:")
    # This line is not wrapped, or it would be pasted with line breaks inside its strings.
    terminal.tell(Text(json.dumps({"mcpServers": {"all": entry}}), "cyan"))


def _is_stdout(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.stat(path), os.fstat(1))
    return False


async def own_token() -> str | None:
    """The gateway's token: the one in the environment, or else the stored one, made if need be."""
    async with (
        open_host(HostOptions(setting_sources=[])) as host,
        open_gateway(host, token=os.environ.get(TOKEN_VARIABLE) or None) as gateway,
    ):
        return await gateway.get_token()


async def print_token(terminal: Terminal, sources: Sources) -> int:
    await terminal.write_line(f"{await own_token()}")
    return 0


def _with_this_gateway(files: list[Path]) -> str:
    """The value of `GATEWAYS_ABOVE` for our servers, with the config `files` added.

    Raises:
        ConfigError: A gateway above us already serves these files. The config must list its own
            gateway, and would start new ones without end.
    """
    served = json.dumps([os.path.realpath(file) for file in files])
    this = hashlib.sha256(served.encode()).hexdigest()[:16]
    above = os.environ.get(GATEWAYS_ABOVE, "").split()
    if this in above:
        names = " or ".join(map(str, files))
        raise ConfigError(f"{names} lists the gateway that serves it; remove that entry")
    return " ".join([*above, this])


async def _report_failures(host: Host, terminal: Terminal) -> None:
    """Warn about each server that is broken now, or that breaks later."""

    def report(server: ServerStatus) -> None:
        if server.status in ("failed", "needs-auth"):
            terminal.warn(f"server {server.name!r}: {server.status}: {server.error}")

    async with host.watch() as statuses:
        for server in host.servers.values():
            report(server)
        async for server in statuses:
            report(server)
