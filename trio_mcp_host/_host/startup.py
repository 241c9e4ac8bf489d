"""This module runs the two waits between starting every server and entering the host's block.

A query yields `init` at the same moment. For each phase, pure functions of the entry and the
settings give each server's reasons to be waited for, and the reason with the longest limit applies.
A wait that runs out cancels nothing: its servers stay `pending` and go on connecting.

The first server of a kind, such as HTTP or OAuth, needs modules that take a few tenths of a second
to import. Every limit starts after those imports.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import attrs
import trio

from .._config.servers import ServerConfig
from .._config.settings import Settings
from .._tools.names import could_belong_to
from .broadcast import Broadcast
from .status import ServerStatus, Status
from .supervisor import Supervisor

Phase: TypeAlias = Literal["blocking", "first-turn"]

BRIEF_WAIT = 2.0


@attrs.frozen(kw_only=True)
class StartupWait:
    """How start-up waited for one server in one phase.

    Attributes:
        server: The server's name.
        phase: "blocking" or "first-turn".
        reason: Why the server was waited for, such as "it has alwaysLoad".
        limit: The longest that the wait could have taken, in seconds.
        waited: How long it did take, in seconds.
        status: The server's status when the phase ended.
    """

    server: str
    phase: Phase
    reason: str
    limit: float
    waited: float
    status: Status


@attrs.frozen(kw_only=True)
class Startup:
    """Where a host's start-up time went. `Host.startup` returns it.

    Attributes:
        duration: The seconds from starting the servers until the host was ready.
        waits: One entry for each server and phase. A server that was not waited for has none.
    """

    duration: float
    waits: tuple[StartupWait, ...]


class _WaitReason(NamedTuple):
    """A reason to wait for a server, and for how many seconds at most."""

    limit: float
    reason: str


def _blocking(server: ServerConfig, settings: Settings) -> _WaitReason | None:
    if not settings.nonblocking:
        return _WaitReason(settings.connect_timeout, "MCP_CONNECTION_NONBLOCKING is off")
    if server.always_load:
        return _WaitReason(settings.connect_timeout, "it has alwaysLoad")
    return None


def _first_turn(
    server: ServerConfig, settings: Settings, code_is_external: bool
) -> _WaitReason | None:
    """Return the usual reason to wait in phase 2. The first rule that applies wins.

    `code_is_external` says that `options.mcp_servers` has an enabled stdio or remote server.
    """
    if settings.startup_wait is not None:
        return _WaitReason(settings.startup_wait, "CLAUDE_CODE_MCP_STARTUP_WAIT_MS is set")
    if code_is_external:
        return _WaitReason(settings.mcp_timeout, "mcp_servers has a stdio or remote server")
    if not settings.tool_search:
        return _WaitReason(BRIEF_WAIT, "tool search is off")
    return _WaitReason(BRIEF_WAIT, "it has alwaysLoad") if server.always_load else None


def _essential(
    server: ServerConfig, settings: Settings, has_prompt_tool: bool
) -> _WaitReason | None:
    """Return the reason, if any, to wait in phase 2 whatever `_first_turn` says."""
    if has_prompt_tool:
        return _WaitReason(settings.mcp_timeout, "it holds the permission prompt tool")
    return _WaitReason(settings.mcp_timeout, "it runs in process") if server.type == "sdk" else None


async def start_up(
    servers: Sequence[Supervisor],
    changes: Broadcast[ServerStatus],
    settings: Settings,
    prompt_tool: str | None,
) -> Startup:
    """Run both waits for servers whose tasks have been started, and report on them."""
    began = trio.current_time()
    for server in servers:
        await server.prepared.wait()
    prompt_servers = [
        s for s in servers if prompt_tool and could_belong_to(prompt_tool, s.config.name)
    ]
    for server in prompt_servers:
        await server.load_modules()
        server.want()
    awaited = [s for s in servers if s in prompt_servers or not (s.status.cached or s.is_resting)]
    code_is_external = any(
        server.config.scope == "dynamic" and server.config.type != "sdk"
        for server in servers
        if not server.config.disabled
    )

    blocking = {server: [_blocking(server.config, settings)] for server in awaited}
    waits = await _wait("blocking", blocking, changes)
    first_turn = {
        server: [
            _essential(server.config, settings, server in prompt_servers),
            _first_turn(server.config, settings, code_is_external),
        ]
        for server in awaited
    }
    waits += await _wait("first-turn", first_turn, changes)
    return Startup(duration=trio.current_time() - began, waits=tuple(waits))


async def _wait(
    phase: Phase,
    reasons: Mapping[Supervisor, list[_WaitReason | None]],
    changes: Broadcast[ServerStatus],
) -> list[StartupWait]:
    """Wait for each pending server until it settles, or until its longest limit runs out."""
    covered = {
        server: why
        for server, its in reasons.items()
        if server.status.status == "pending"
        and (why := max(filter(None, its), key=lambda why: why.limit, default=None))
        and why.limit > 0
    }
    began = trio.current_time()
    for server in covered:  # The limits start once our own imports are done.
        await server.wait_attempt_begun()
    loaded = trio.current_time()
    waiting = {server.config.name: loaded + why.limit for server, why in covered.items()}
    ended = {s.config.name: loaded for s in covered if s.status.status != "pending"}
    waiting = {name: deadline for name, deadline in waiting.items() if name not in ended}
    with changes.watch() as statuses:
        while waiting:
            with trio.move_on_at(max(waiting.values())) as last_limit:
                name = (await statuses.receive()).name
                if name in waiting:
                    ended[name] = min(trio.current_time(), waiting.pop(name))
            if last_limit.cancelled_caught:
                break
    # An attempt and a wait often end at the same instant, and `init` must then say `failed`.
    for server in reasons:
        await server.wait_timeout_reported()
    return [
        StartupWait(
            server=server.config.name,
            phase=phase,
            reason=why.reason,
            limit=why.limit,
            waited=(ended | waiting)[server.config.name] - began,
            status=server.status.status,
        )
        for server, why in covered.items()
    ]
