"""The OpenTelemetry span of a tool call.

The GenAI conventions and the MCP conventions each define a span for a call. A server's tool gets a
single span that follows both: this module starts it, and the request adds its own attributes.
"""

from collections.abc import Mapping
from typing import Any

from .. import _telemetry as telemetry
from .._json import JsonObject
from .._tools import content
from .caller import Call, Denied


class CallSpan(telemetry.Operation):
    """The span and the duration metric of one call, as a context manager."""

    def __init__(self, call: Call, meta: Mapping[str, Any] | None) -> None:
        is_remote = not call.is_local
        name = call.tool.tool if is_remote else call.name
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "extension" if is_remote else "function",
            "gen_ai.tool.call.id": call.id or None,
            "mcp.method.name": "tools/call" if is_remote else None,
            "trio_mcp_host.server.name": call.tool.server or None,
        }
        super().__init__(
            f"{'tools/call' if is_remote else 'execute_tool'} {name}",
            attributes,
            metric="gen_ai.execute_tool.duration",
            is_client=is_remote,
            parent=telemetry.remote_context(meta),
        )

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Denied):
            self.attributes["error.type"] = "refused"
            self.note_arguments(error.denial["tool_input"])
        super().__exit__(kind, error, traceback)

    # Arguments and results are recorded after the hooks have run, since a hook may redact them.

    def note_arguments(self, arguments: JsonObject) -> None:
        if telemetry.wants_content():
            self.attributes["gen_ai.tool.call.arguments"] = telemetry.as_content(arguments)

    def note_result(self, result: JsonObject) -> None:
        if result["isError"]:
            self.attributes["error.type"] = "tool_error"
        elif telemetry.wants_content():
            blocks = content.of_result(result)
            self.attributes["gen_ai.tool.call.result"] = telemetry.as_content(blocks)
