"""This module reports connections and requests to OpenTelemetry, by its conventions for MCP."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import trio

from .. import _telemetry as telemetry
from .._config.servers import ServerConfig
from .._json import JsonObject
from .transport import ServerEndpoint

_PROTOCOLS = {"http": "http", "sse": "http", "ws": "websocket"}


def server_attributes(config: ServerConfig) -> dict[str, Any]:
    """Return the span attributes that describe a server.

    The session id is left out, since whoever has it may be able to use the session.
    """
    attributes: dict[str, Any] = {"trio_mcp_host.server.name": config.name}
    if protocol := _PROTOCOLS.get(config.type):
        attributes |= {"network.transport": "tcp", "network.protocol.name": protocol}
        attributes |= telemetry.address_of(config.url)
    elif config.type == "stdio":
        attributes["network.transport"] = "pipe"
    return attributes


@contextlib.contextmanager
def session_duration(config: ServerConfig, version: str) -> Iterator[dict[str, Any]]:
    """Record how long the block lasts, as a connection's duration. It may add attributes."""
    began, attributes = trio.current_time(), {"mcp.protocol.version": version}
    try:
        yield attributes
    finally:
        if telemetry.is_on():
            lasted, about = trio.current_time() - began, server_attributes(config) | attributes
            telemetry.record("mcp.client.session.duration", lasted, about)


async def traced_request(
    endpoint: ServerEndpoint,
    number: int,
    method: str,
    params: Mapping[str, Any] | None,
    version: str | None,
    send: Callable[[Mapping[str, Any] | None], Awaitable[JsonObject]],
) -> JsonObject:
    """Call `send` under a span, and pass the trace context to the server in `_meta`.

    A tool call that already has a span gets the attributes on that span, and no new one.
    """
    given = params or {}
    meta = given.get("_meta", {})
    attributes = server_attributes(endpoint.config) | {
        "mcp.method.name": method,
        "mcp.protocol.version": version or meta.get("io.modelcontextprotocol/protocolVersion"),
        "jsonrpc.request.id": str(number),
    }
    name: str | None = method
    if method == "tools/call":
        attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": given["name"]}
        if call := telemetry.current_operation():
            call.attributes |= attributes
            name = None
    elif method == "prompts/get":
        attributes["gen_ai.prompt.name"] = str(given.get("name"))
        name = f"{method} {given.get('name')}"
    elif method.startswith("resources/") and "uri" in given:
        attributes["mcp.resource.uri"] = endpoint.redact(str(given["uri"]))
    with telemetry.Operation(
        name,
        attributes,
        metric="mcp.client.operation.duration",
        is_client=True,
        parent=telemetry.remote_context(meta),
    ) as request:
        if fields := telemetry.trace_fields():
            params = {**given, "_meta": meta | fields}
        result = await send(params)
        if method == "tools/call" and result.get("isError") is True:
            request.attributes["error.type"] = "tool_error"
        return result
