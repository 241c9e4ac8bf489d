"""The one path of a tool call, whoever makes it.

    span -> PreToolUse -> rules -> deadline -> server -> PostToolUse | PostToolUseFailure

All of it runs in the caller's task. That is how hooks, progress, questions and in-process handlers
get the right user's context variables, and why cancelling the caller stops them all. Requests for
resources and prompts take only the middle: a deadline, one outcome, and no second run.
"""

import json
import sys
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import attrs
import trio

from .. import _telemetry as telemetry
from .._calls.hook_outputs import Answer
from .._calls.hooks import Hooks, text_of
from .._concurrency import preload
from .._errors import CallError, CallTimeoutError, HostError
from .._failure import Failure
from .._hooks import HookEvent
from .._json import as_json, dump
from .._jsonrpc.failures import AuthNeeded, ConnectionLost, Fault, Silence
from .._jsonrpc.peer import Delivery
from .._protocol import methods
from .._protocol.origin import Origin
from .._protocol.session import Session
from .._tools import content
from .._tools.info import ToolInfo
from .._tools.names import joined, legal
from .supervisor import Supervisor

if TYPE_CHECKING:
    import mcp_types

T = TypeVar("T")

MAX_DATA_SHOWN = 2000
NO_ANSWER = Answer()

_CONNECTING = "the server was still connecting"


@attrs.define
class Call:
    """One call of a tool, and whose it is."""

    tool: ToolInfo
    arguments: Mapping[str, Any]
    caller: Origin = attrs.field(factory=lambda: Origin(user=None))
    waited: float = 0.0  # How much of the deadline went on finding the tool.
    id: str = ""
    hooks: Hooks | None = None
    # The caller's rules. Given what the hooks said, it returns the arguments to run with or raises.
    permit: Callable[["Call", Answer], Awaitable[Mapping[str, Any]]] | None = None

    async def fire(self, event: HookEvent, **fields: Any) -> Answer:
        if not self.hooks:
            return NO_ANSWER
        tool = self.tool
        if tool.server:
            fields["mcp_server"] = {"name": tool.server}
        fields |= {"tool_name": tool.name, "tool_input": dict(self.arguments)}
        return await self.hooks.fire(event, names_for_hooks(tool), tool_use_id=self.id, **fields)


def plain(value: Any) -> Any:
    try:
        return as_json(value)
    except ValueError as error:
        cause = f"the request is not JSON: {error}"
        raise Fault(cause, kind="bad-request", may_have_run=False) from None


async def classes() -> Any:
    if not hasattr(sys.modules.get("trio_mcp_host._facade.results"), "_build_each"):
        await preload("trio_mcp_host._facade.results")
    return sys.modules["trio_mcp_host._facade.results"]


def names_for_hooks(tool: ToolInfo) -> list[str]:
    """As in a rule, a matcher may have the original name, or the server alone."""
    if not tool.server:
        return [tool.name]
    servers = (f"mcp__{spelling}" for spelling in (tool.server, legal(tool.server)))
    return [tool.name, joined(tool.server, tool.tool), *servers]


def call_tool(server: Supervisor, call: Call) -> Awaitable["mcp_types.CallToolResult"]:
    name, what, caller = call.tool.tool, f"Tool {call.tool.tool!r}", call.caller
    caller.next_session = partial(_wait_for_session, server, what, has_begun=True)

    async def send(session: Session) -> "mcp_types.CallToolResult":
        caller.meta = plain(caller.meta)
        result = await methods.call_tool(session, name, plain(call.arguments), caller)
        return cast("mcp_types.CallToolResult", await (await classes()).call_result(result))

    if not (call.hooks or call.permit or telemetry.is_on()):  # The other steps would do nothing.
        return request(server, what, send, call.waited)
    # The deadline starts last, as the time that a hook or a person takes is not the server's.
    run = partial(request, server, what, send, call.waited)
    return take_path(call, run, lambda result: (content.of_result(dump(result)), result.is_error))


async def take_path(
    call: Call,
    run: Callable[[], Awaitable[T]],
    read: Callable[[T], tuple[list[content.Block], bool]],
) -> "T | mcp_types.CallToolResult":
    """`run` the call, between its hooks. `read` gives a result's blocks, and whether it failed."""
    if not telemetry.is_on():
        return await _between_hooks(call, run, read)
    with _span(call) as span:
        try:
            result: Any = await _between_hooks(call, run, read)
        finally:
            if telemetry.wants_content():
                span.attributes["gen_ai.tool.call.arguments"] = telemetry.as_content(call.arguments)
        if result.is_error:
            span.attributes["error.type"] = "tool_error"
        elif telemetry.wants_content():  # As the hooks left it, since they may have redacted it.
            blocks = (
                content.of_result(dump(result)) if hasattr(result, "content") else read(result)[0]
            )
            span.attributes["gen_ai.tool.call.result"] = telemetry.as_content(blocks)
        return cast("T | mcp_types.CallToolResult", result)


def _span(call: Call) -> telemetry.Operation:
    """A server's tool has one span for both conventions: the request adds its attributes to it."""
    tool = call.tool
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool.tool,
        "gen_ai.tool.type": "extension" if tool.server else "function",
        "gen_ai.tool.call.id": call.id or None,
        "mcp.method.name": "tools/call" if tool.server else None,
        "trio_mcp_host.server.name": tool.server or None,
    }
    return telemetry.Operation(
        f"{'tools/call' if tool.server else 'execute_tool'} {tool.tool}",
        attributes,
        metric="gen_ai.execute_tool.duration",
        is_client=bool(tool.server),
        parent=telemetry.remote_context(call.caller.meta),
    )


async def _between_hooks(
    call: Call,
    run: Callable[[], Awaitable[T]],
    read: Callable[[T], tuple[list[content.Block], bool]],
) -> "T | mcp_types.CallToolResult":
    answer = await call.fire("PreToolUse")
    if answer.arguments is not None:
        call.arguments = answer.arguments
    if call.permit:
        call.arguments = await call.permit(call, answer)
    elif answer.decision in ("ask", "deny"):
        raise _blocked(call.tool, answer)
    if not call.hooks:
        return await run()
    began = trio.current_time()

    async def end(event: HookEvent, **fields: Any) -> "mcp_types.CallToolResult | None":
        duration = round((trio.current_time() - began) * 1000)
        return (await call.fire(event, duration_ms=duration, **fields)).result

    try:
        result = await run()
        blocks, is_error = read(result)
    except Exception as error:
        text = str(error) or type(error).__name__
        rewritten = await end("PostToolUseFailure", error=text, is_interrupt=False)
        if rewritten and isinstance(error, HostError):  # Any other is the application's own.
            _reword(error, text_of(content.of_result(dump(rewritten))))
        raise
    except BaseException:
        await end("PostToolUseFailure", error="The call was interrupted.", is_interrupt=True)
        raise
    if is_error:
        return await end("PostToolUseFailure", error=text_of(blocks), is_interrupt=False) or result
    return await end("PostToolUse", tool_response=blocks) or result


def _reword(error: HostError, text: str) -> None:
    """The hook may have redacted it, so none of the server's own words may stay."""
    error.args = (text,)
    if isinstance(error, CallError):
        error.failure = attrs.evolve(error.failure, cause=text, data=None, stderr="", stdout="")
        error.data = None


def _blocked(tool: ToolInfo, answer: Answer) -> CallError:
    cause = "a PreToolUse hook blocked it"
    if answer.decision == "ask":
        cause = "a PreToolUse hook wants it confirmed, and call_tool has nobody to ask"
    failure = Failure(kind="blocked", cause=f"{cause}: {answer.reason}" if answer.reason else cause)
    message = f"Tool {tool.tool!r} on server {tool.server!r} did not run, as {failure}"
    return CallError(message, server=tool.server, may_have_run=False, failure=failure)


async def request(
    server: Supervisor,
    what: str,
    action: Callable[[Session], Awaitable[T]],
    waited: float = 0.0,
    *,
    is_call: bool = True,
) -> T:
    """Run `action` once the server is there, all within the call's deadline."""
    session = None
    if not server.session:
        await server.load_modules()
    deadline = trio.current_time() + server.call_timeout - waited
    server.begin_request()
    try:
        with Delivery() as delivery, trio.move_on_at(deadline):
            for tries_left in (1, 0):
                session = server.session
                session = session or await _wait_for_session(server, what)
                try:
                    result = await action(session)
                except Fault as fault:
                    # Only what a dying connection certainly did not deliver goes to the next one.
                    undelivered = isinstance(fault, ConnectionLost) and not fault.may_have_run
                    if not (undelivered and tries_left) or isinstance(fault, AuthNeeded):
                        raise await _error(server, what, fault, session) from None
                else:
                    server.note_answer()
                    return result
    finally:
        server.end_request(is_call=is_call)
    if delivery.may_have_run:
        raise _timeout(server, what, "it may have run", may_have_run=True)
    raise _timeout(server, what, "it had not been sent" if session else _CONNECTING)


async def wait_for_tools(server: Supervisor, what: str, since: float) -> None:
    """Wait, within a call's deadline, until the server is there and its list is up to date."""
    with trio.move_on_at(since + server.call_timeout):
        (await _wait_for_session(server, what)).expire_tools()
        await server.wait_refreshed(needed=True)
        return
    raise _timeout(server, what, _CONNECTING)


def _timeout(
    server: Supervisor, what: str, fate: str, *, may_have_run: bool = False
) -> CallTimeoutError:
    name, cause = server.config.name, f"timed out after {server.call_timeout:g} s"
    return CallTimeoutError(
        f"{what} on server {name!r} {cause}; {fate}",
        server=name,
        may_have_run=may_have_run,
        failure=Failure(kind="timeout", cause=f"it {cause}"),
    )


async def _wait_for_session(server: Supervisor, what: str, *, has_begun: bool = False) -> Session:
    status = await server.wait_settled()
    if session := server.session:
        return session
    state = "is closed" if server.is_retired else f"has the status {status.status}"
    cause = f": {status.error}" if status.error else ""
    fate = "was left running as a task" if has_begun else "did not run"
    message = f"{what} {fate}, as server {status.name!r} {state}{cause}"
    failure = status.failure or Failure(kind="closed", cause=f"it {state}")
    raise CallError(message, server=status.name, may_have_run=has_begun, failure=failure)


async def _error(server: Supervisor, what: str, fault: Fault, session: Session) -> CallError:
    if isinstance(fault, AuthNeeded):
        server.note_challenge(fault)
        await server.wait_settled()  # So that the caller finds `needs-auth` already there.
    failure = server.explain(fault, session if isinstance(fault, ConnectionLost) else None)
    fate = "" if failure.code else " and may have run" if fault.may_have_run else " and did not run"
    message = f"{what} on server {server.config.name!r} failed{fate}: {failure}"
    if failure.data is not None:  # It often names the argument that a model has to correct.
        message += f" (data: {json.dumps(failure.data, ensure_ascii=False)[:MAX_DATA_SHOWN]})"
    return (CallTimeoutError if isinstance(fault, Silence) else CallError)(
        message,
        server=server.config.name,
        may_have_run=fault.may_have_run,
        failure=failure,
    )
