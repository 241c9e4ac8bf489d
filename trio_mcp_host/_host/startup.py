"""The two waits between starting every server and `init`.

Who is waited for is a pure function of the servers and the settings. A wait that runs out cancels
nothing: its servers stay `pending` and go on connecting.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import attrs
import trio

from .._config.servers import ServerConfig
from .._config.settings import Settings
from .._tools.names import could_belong_to
from .status import Broadcast, ServerStatus, Status
from .supervisor import Supervisor

Phase: TypeAlias = Literal["blocking", "first-turn"]

BRIEF_WAIT = 2.0


@attrs.frozen(kw_only=True)
class StartupWait:
    """One phase's wait for one server: why, for how long at most, and how it ended."""

    server: str
    phase: Phase
    reason: str
    limit: float
    waited: float
    status: Status


@attrs.frozen(kw_only=True)
class Startup:
    """Where the time to `init` went. Servers that were not waited for have no entry."""

    duration: float
    waits: tuple[StartupWait, ...]


@attrs.frozen
class _Claim:
    limit: float
    reason: str


def _blocking(server: ServerConfig, settings: Settings) -> _Claim | None:
    if not settings.nonblocking:
        return _Claim(settings.connect_timeout, "MCP_CONNECTION_NONBLOCKING is off")
    if server.always_load:
        return _Claim(settings.connect_timeout, "it has alwaysLoad")
    return None


def _first_turn(server: ServerConfig, settings: Settings, code_is_external: bool) -> _Claim | None:
    if settings.startup_wait is not None:
        return _Claim(settings.startup_wait, "CLAUDE_CODE_MCP_STARTUP_WAIT_MS is set")
    if code_is_external:
        return _Claim(settings.mcp_timeout, "mcp_servers has a stdio or remote server")
    if not settings.tool_search:
        return _Claim(BRIEF_WAIT, "tool search is off")
    return _Claim(BRIEF_WAIT, "it has alwaysLoad") if server.always_load else None


def _essential(server: ServerConfig, settings: Settings, prompts: bool) -> _Claim | None:
    if prompts:
        return _Claim(settings.mcp_timeout, "it holds the permission prompt tool")
    return _Claim(settings.mcp_timeout, "it runs in process") if server.type == "sdk" else None


async def start_up(
    servers: Sequence[Supervisor],
    changes: Broadcast[ServerStatus],
    settings: Settings,
    prompt_tool: str | None,
) -> Startup:
    began = trio.current_time()
    for server in servers:
        await server.prepared.wait()
    prompters = [s for s in servers if prompt_tool and could_belong_to(prompt_tool, s.config.name)]
    for server in prompters:
        await server.load_modules()
        server.want()
    awaited = [s for s in servers if s in prompters or not (s.status.cached or s.is_resting)]
    code_is_external = any(
        server.config.scope == "dynamic" and server.config.type != "sdk"
        for server in servers
        if not server.config.disabled
    )

    blocking = {server: [_blocking(server.config, settings)] for server in awaited}
    waits = await _wait("blocking", blocking, changes)
    first_turn = {
        server: [
            _essential(server.config, settings, server in prompters),
            _first_turn(server.config, settings, code_is_external),
        ]
        for server in awaited
    }
    waits += await _wait("first-turn", first_turn, changes)
    return Startup(duration=trio.current_time() - began, waits=tuple(waits))


async def _wait(
    phase: Phase, claims: Mapping[Supervisor, list[_Claim | None]], changes: Broadcast[ServerStatus]
) -> list[StartupWait]:
    """Wait for each pending server until it settles, or its longest claim runs out."""
    covered = {
        server: claim
        for server, its in claims.items()
        if server.status.status == "pending"
        and (claim := max(filter(None, its), key=lambda claim: claim.limit, default=None))
        and claim.limit > 0
    }
    began = trio.current_time()
    for server in covered:  # The limits are the servers' time, and our own imports use none of it.
        await server.wait_attempt_begun()
    loaded = trio.current_time()
    waiting = {server.config.name: loaded + claim.limit for server, claim in covered.items()}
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
    for server in claims:
        await server.catch_up()
    return [
        StartupWait(
            server=server.config.name,
            phase=phase,
            reason=claim.reason,
            limit=claim.limit,
            waited=(ended | waiting)[server.config.name] - began,
            status=server.status.status,
        )
        for server, claim in covered.items()
    ]
