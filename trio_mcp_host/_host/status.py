"""This module defines `ServerStatus`, the public snapshot of one server."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from .._config.servers import Scope
from .._failure import Failure
from .._policy.locked import LockChange
from .._tools.info import ToolInfo

Status: TypeAlias = Literal["pending", "connected", "failed", "needs-auth", "disabled"]


@attrs.frozen(kw_only=True)
class ServerStatus:
    """A snapshot of one server. Secrets are masked in its errors and its `config`.

    Attributes:
        name: The server's name in its config.
        status: "pending", "connected", "failed", "needs-auth" or "disabled".
        scope: Where its entry came from, such as "project" for `.mcp.json` or "dynamic" for the
            options.
        error: For people: why the server failed and what to fix or, if it is `pending` again, why
            it dropped.
        failure: The same as `error`, as data.
        challenge: The `WWW-Authenticate` header with which the server last refused the host.
        can_sign_in: Whether `login` is the way to give the server credentials.
        cached: Whether `tools` is a saved list, because the server is not connected yet or was
            stopped as idle.
        server_info: The `name` and `version` that the server reports.
        protocol_version: The revision of MCP that the handshake agreed.
        capabilities: The capabilities that the server declares.
        instructions: The server's instructions for a model.
        tools: The server's tools, without those that restrictions hide.
        withheld: The tools and instructions that a lock file withholds.
        config: The server's entry.
        refused_hosts: Each `host:port` that the server's sandbox has refused, with the reason and
            the line that would allow it.
        mask: Set by the host, and not readable. It masks secrets in the result of `to_dict`.
    """

    name: str
    status: Status
    scope: Scope
    error: str | None = None
    failure: Failure | None = attrs.field(default=None, repr=False)
    challenge: str | None = None
    can_sign_in: bool = attrs.field(default=False, repr=False)
    cached: bool = False
    server_info: Mapping[str, str] | None = None
    protocol_version: str | None = None
    capabilities: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    instructions: str | None = attrs.field(default=None, repr=False)
    tools: tuple[ToolInfo, ...] = attrs.field(default=(), repr=False)
    withheld: tuple[LockChange, ...] = attrs.field(default=(), repr=False)
    config: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    refused_hosts: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    _mask: Callable[[str], str] = attrs.field(default=str, repr=False, eq=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the status as JSON, in the form of `AgentClient.get_mcp_status`.

        Fields that have no value are left out.
        """
        fields = {
            "name": self.name,
            "status": self.status,
            "scope": self.scope,
            "config": dict(self.config),
            "serverInfo": self.server_info and dict(self.server_info),
            "error": self.error,
            "challenge": self.challenge,
            "refusedHosts": dict(self.refused_hosts) or None,
            "tools": [_summary(tool, self._mask(tool.description)) for tool in self.tools],
            "withheld": [_withheld(change) for change in self.withheld] or None,
        }
        return {key: value for key, value in fields.items() if value is not None}


def _withheld(change: LockChange) -> dict[str, Any]:
    name = {} if change.tool is None else {"tool": change.tool}
    return {"part": change.part, **name, "kind": change.kind, "fix": change.fix}


def _summary(tool: ToolInfo, description: str) -> dict[str, Any]:
    hints = {key: tool.annotations.get(f"{key}Hint") for key in _HINTS}
    annotations = {key: value for key, value in hints.items() if isinstance(value, bool)}
    return {"name": tool.tool, "description": description, "annotations": annotations}


_HINTS = ("readOnly", "destructive", "openWorld")
