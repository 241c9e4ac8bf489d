"""The steps that every tool call takes, whoever makes it.

    1. Find the tool, waiting for its server's list if necessary.
    2. Open a telemetry span.
    3. Run the `PreToolUse` hooks.
    4. Apply the policy, and ask for approval if the call needs it.
    5. Check that the tool has not changed during those waits.
    6. Start the deadline, and run the tool.
    7. Run the `PostToolUse` or `PostToolUseFailure` hooks.

The agent, the gateway and `Host.call_tool` differ only in the `Caller` that they pass. Every step
runs in the caller's task. So hooks, progress callbacks, questions and in-process handlers see the
right user's context variables, and cancelling the caller stops them all.
"""

import functools
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn, TypeVar

import attrs
import trio

from .. import _telemetry as telemetry
from .._errors import CallError, HostError, UnknownNameError
from .._hooks import HookEvent
from .._host import requests
from .._host.fleet import Fleet, did_you_mean
from .._host.listening import ChangeQueue, listen
from .._host.supervisor import Supervisor
from .._json import JsonObject
from .._policy.policy import Verdict
from .._protocol import methods
from .._protocol.origin import Origin
from .._protocol.session import Session
from .._tools import content
from .._tools.info import ToolInfo
from .._tools.names import could_belong_to
from . import consent
from .caller import ANYBODY, Call, Caller, Denied, guess_user
from .hooks import OUTER_CANCEL_GRACE
from .spans import CallSpan
from .visibility import Visibility

T = TypeVar("T")

MAX_CONCURRENT_READS = 10  # How many read-only calls of one reply or program may run at once.
MAX_APPROVALS = 4  # How often one call may be put up for approval, if its tool keeps changing.
REFRESH_WAIT = 2.0  # Seconds to wait for the new list of a server that has reported a change.
DETAIL = "trio-mcp-host/detail"  # The key, in a local tool's result, of data for our own code.


class LocalTool(NamedTuple):
    """A tool that the host itself provides, such as tool search.

    Local tools run without a permission rule, except for those in `_policy/web.py`.
    """

    definition: Mapping[str, Any]  # Its `name`, `description` and `input_schema`.
    run: Callable[["Toolset", Call], Awaitable[JsonObject]]
    # For a tool that reads from a server, gets that server's name from the call's arguments. The
    # server's rules and hooks then apply to the call.
    server_of: Callable[[JsonObject], object] | None = None
    # Whether this tool calls other tools. Each inner call takes every step, with `Call.within` set.
    makes_calls: bool = False
    at_once: int = 1  # How many consecutive calls of this tool in one reply may run at once.
    runs_with_reads: bool = False  # Whether its calls may run together with read-only calls.
    has_effect: bool = False  # Whether a call costs money or acts outside this process.
    has_long_results: bool = False  # Whether the limit on a result's size must be applied.
    # For a tool whose rules depend on its arguments, returns the `ToolInfo` that the policy judges.
    judged_as: Callable[[ToolInfo, JsonObject], ToolInfo] | None = None
    # Rebuilds `DETAIL` after a hook rewrites the result. If this is `None`, `DETAIL` is dropped.
    rewrite_detail: Callable[[Call, JsonObject, list[content.Block]], object] | None = None

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def info(self) -> ToolInfo:
        name = self.name
        return ToolInfo(name=name, server="", tool=name, annotations={"readOnlyHint": True})


class Toolset(Visibility):
    """Runs one caller's tool calls, and its other requests to the host's servers."""

    def __init__(self, fleet: Fleet, caller: Caller, local: Sequence[LocalTool] = ()) -> None:
        self.fleet = fleet
        self.caller = caller  # If this is replaced, calls that have not yet run are judged again.
        self.local = {tool.name: tool for tool in local} if local else {}

    def has_local(self, name: str) -> bool:
        """Return whether this local tool exists and the rules do not hide it."""
        return name in self.local and not self.policy.hides(self.local[name].info)

    def makes_calls(self, call: Call) -> bool:
        return call.is_local and self.local[call.name].makes_calls

    def concurrency_group(self, name: str) -> tuple[str, int]:
        """Return a key and a limit that say which calls may run concurrently with this tool's.

        Consecutive calls for which this returns the same pair may run together, up to the limit.
        """
        if (local := self.local.get(name)) and local.at_once > 1:
            return local.name, local.at_once
        tool = self.fleet.catalogue.tools.get(name)
        is_read_only = local.runs_with_reads if local else (tool is not None and tool.read_only)
        return "", MAX_CONCURRENT_READS if is_read_only else 1

    async def list_again(self, name: str) -> None:
        """Fetch the list of this tool's server again, in case the tool has changed unannounced."""
        tool = self.fleet.catalogue.tools.get(name)
        if tool and (session := (server := self.fleet.server(tool.server)).session):
            session.tools_changed.set()
            await requests.wait_for_tools(server, f"Tool {tool.tool!r}", 0.0)

    async def wait_for_list(self, server: Supervisor, name: str, waited: float) -> float:
        """Wait for a server's tools, within the deadline of a call of `name`.

        Returns the number of seconds that this took.
        """
        return await requests.wait_for_tools(server, f"Tool {name[:200]!r}", waited)

    # Tool calls

    async def call(self, name: str, arguments: JsonObject, *, id: str = "") -> JsonObject:
        """Find a tool, run it and return its result.

        Raises `UnknownNameError` if there is no such tool, and `CallError` if there is no result.
        """
        return await self.run(await self.find(name, arguments, id=id))

    async def find(self, name: str, arguments: JsonObject, *, id: str = "") -> Call:
        """Look up a tool, and return the `Call` to pass to `run`.

        This is separate from `call` for callers that must inspect the tool before it runs.
        """
        if not id and self.caller.hooks.layers:
            id = f"call_{uuid.uuid4().hex}"
        if name in self.local:
            return self._find_local(self.local[name], arguments, id)
        tool = self.fleet.catalogue.tools.get(name)
        if tool and (server := self.fleet.server(tool.server)).session:
            return Call(name, tool, server, arguments, id)
        return await self._wait_for_tool(Call(name, _placeholder_tool(name), None, arguments, id))

    async def run(self, call: Call) -> JsonObject:
        """Take a call from `find` through the remaining steps, and return its result."""
        caller, now = self.caller, self.fleet.now
        began = now() - call.waited if caller.on_end else 0.0
        try:
            if telemetry.is_on():
                result = await self._run_in_span(call)
            elif (
                caller.hooks.layers
                or call.waited_with is not None
                or (caller.policy.clauses and self._needs_approval(call))
            ):
                result = await self._run_with_checks(call, None)
            else:  # The fast path: there is no hook to run and nobody to ask.
                if call.on_permitted:
                    await call.on_permitted(call)
                if caller.on_start:
                    await caller.on_start(call)
                result = await self._execute(call)
        except BaseException as error:
            if caller.on_end:
                caller.on_end(call, error, now() - began)
            raise
        if caller.on_end:
            caller.on_end(call, result, now() - began)
        return result

    def _find_local(self, local: LocalTool, arguments: JsonObject, id: str) -> Call:
        """Make the `Call` for a local tool, with the server that it reads from, if there is one."""
        tool, name = local.info, local.server_of(arguments) if local.server_of else None
        if not (name and isinstance(name, str) and self.has_local(tool.name)):
            return Call(tool.name, tool, None, arguments, id, is_local=True)
        server = self.fleet.servers.get(name)
        if not (server and server.whole):
            known = ", ".join(n for n, s in self.servers().items() if s.has_resources) or "none"
            problem = f"There is no server named {name[:200]!r}. With resources: {known}"
            raise UnknownNameError(problem)
        return Call(tool.name, server.whole, server, arguments, id, is_local=True)

    async def _wait_for_tool(self, call: Call) -> Call:
        """Return the call with its tool's current definition, waiting for the list if necessary."""
        fleet, name, waited = self.fleet, call.name, call.waited
        if not (tool := fleet.catalogue.tools.get(name)):
            await trio.lowlevel.checkpoint()
        elif self.caller.policy.clauses and not (server := fleet.server(tool.server)).session:
            # The server is not connected, so its list may be out of date, and rules must not rely
            # on old annotations. Wait for a fresh list, unless the call could not run anyway.
            if self.could_run(tool):
                server = self._instance_for_caller(server)
                waited += await requests.wait_for_tools(server, f"Tool {tool.tool!r}", waited)
                fleet = self.fleet
        if not (tool := fleet.catalogue.find(name)):
            owners = [server for n, server in self.servers().items() if could_belong_to(name, n)]
            for owner in owners if self.caller.retries_logins else ():
                await owner.retry_if_signed_in()
            waited = await requests.wait_until_listed(fleet.catalogue, name, owners, waited)
            tool = fleet.catalogue.find(name) or await self._refuse_unknown(call, owners)
        return self._with_tool(call._replace(waited=waited), tool)

    async def _refuse_unknown(self, call: Call, owners: list[Supervisor]) -> NoReturn:
        """Raise the error for a name that no server lists: `Denied` or `UnknownNameError`."""
        name, policy = call.name, self.policy
        named = (server for server in self.fleet.servers if could_belong_to(name, server))
        if not owners and any(map(policy.hides_all_of, named)):  # A rule hides the whole server.
            raise call.denied(f"Permission to use {name[:200]} is denied.")
        for server in self.fleet.servers.values():
            if reason := server.restricted.reasons.get(name):
                raise _withheld_error(call, reason)
        visible = await self.visible()
        known = (tool.name for s in owners for tool in s.status.tools if tool.name in visible)
        raise UnknownNameError(f"there is no tool named {name[:200]!r}{did_you_mean(name, known)}")

    def _with_tool(self, call: Call, tool: ToolInfo) -> Call:
        """Return the call with a newer definition of its tool.

        An approval is kept only if both the definition and the server are unchanged.
        """
        server = self.fleet.server(tool.server)
        if call.server and (tool.server, tool.tool) != (call.tool.server, call.tool.tool):
            raise call.denied(f"{call.name} did not run: it is now the name of another tool.")
        is_same_server = call.server is not None and server.original is call.server.original
        holds = call.is_approved and is_same_server and tool == call.tool
        return call._replace(name=tool.name, tool=tool, server=server, is_approved=holds)

    async def _run_in_span(self, call: Call) -> JsonObject:
        with CallSpan(call, self.caller.meta) as span:
            span.note_result(result := await self._run_with_checks(call, span))
            return result

    async def _run_with_checks(self, call: Call, span: CallSpan | None) -> JsonObject:
        """Run a call with its hooks and its approval."""
        hooks = self.caller.hooks
        if hooks.layers:
            said = await consent.fire(hooks, "PreToolUse", call)
            call = consent.with_arguments(call, said.arguments)._replace(hooks_said=said)
        if call.hooks_said.arguments is None:
            call = consent.with_arguments(call, call.waited_with)
        if self._needs_approval(call):
            call = await self._approved(call)
        # From here, unless the call is denied, it fires either PostToolUse or PostToolUseFailure.
        began = trio.current_time()

        async def end(event: HookEvent, **fields: Any) -> JsonObject | None:
            duration = round((trio.current_time() - began) * 1000)
            if self.makes_calls(call):
                fields["cancel_grace"] = OUTER_CANCEL_GRACE
            return (await consent.fire(hooks, event, call, duration_ms=duration, **fields)).result

        try:
            if hooks.layers or call.is_approved:  # Otherwise no time has passed since `find`.
                call = await self._recheck_approval(call)
            if call.on_permitted:
                await call.on_permitted(call)
            if span:
                span.note_arguments(call.arguments)
            if self.caller.on_start:
                await self.caller.on_start(call)
            result = await self._execute(call)
            if not hooks.layers:
                return result
            blocks = content.of_result(result)
        except Denied:
            raise
        except Exception as error:
            text = str(error) or type(error).__name__
            rewritten = await end("PostToolUseFailure", error=text, is_interrupt=False)
            if rewritten and isinstance(error, HostError):  # Other errors are the application's.
                _replace_error_text(error, content.text_of(content.of_result(rewritten)))
            raise
        except BaseException:
            await end("PostToolUseFailure", error="The call was interrupted.", is_interrupt=True)
            raise
        if result["isError"]:
            text = content.text_of(blocks)
            return await end("PostToolUseFailure", error=text, is_interrupt=False) or result
        rewritten = await end("PostToolUse", tool_response=blocks)
        if rewritten and call.is_local and (rewrite := self.local[call.name].rewrite_detail):
            rewritten[DETAIL] = rewrite(call, result, rewritten["content"])
        return rewritten or result

    def _needs_approval(self, call: Call) -> bool:
        """Return whether the call needs approval.

        Raises `Denied` if a rule or a hook forbids it.
        """
        policy, tool = self.policy, call.tool
        if call.is_local and (judged_as := self.local[call.name].judged_as):
            tool = judged_as(tool, call.arguments)
        verdict = policy.judge(tool)
        if verdict is Verdict.ALLOW and not call.hooks_said.decision:
            return False
        if verdict is Verdict.HIDE and (reason := policy.reason_to_hide(tool)):
            raise _withheld_error(call, reason)
        return consent.needs_approval(call, verdict)

    async def _approved(self, call: Call) -> Call:
        """Wait for the approver to be free, and ask for approval if the call still needs it."""
        async with self.caller.approver.turn if self.caller.approver else nullcontext():
            # While we waited, an earlier answer may have cancelled the caller or changed its
            # policy.
            await trio.lowlevel.checkpoint_if_cancelled()
            return await consent.approved(self.caller, call) if self._needs_approval(call) else call

    async def _recheck_approval(self, call: Call) -> Call:
        """Check the call again after a wait, and ask again if its approval no longer holds.

        A hook or a person may take hours to answer, and the tool or the policy may change
        meanwhile.
        """
        for approvals_left in reversed(range(MAX_APPROVALS)):
            if call.server and not call.is_local:
                if call.is_approved:
                    with trio.move_on_after(REFRESH_WAIT):
                        await call.server.wait_refreshed(needed=True)
                call = await self._wait_for_tool(call)
            if not self._needs_approval(call):
                return call
            if approvals_left:
                call = await self._approved(call)
        raise call.denied(f"{call.name} did not run: it changed each time that it was approved.")

    def _execute(self, call: Call) -> Awaitable[JsonObject]:
        """Start a permitted call. This returns the awaitable, which saves a coroutine per call."""
        if call.is_local:
            return self.local[call.name].run(self, call)
        assert call.server
        server = self._instance_for_caller(call.server)
        what, origin = f"Tool {call.tool.tool!r}", self._origin(server)
        origin.next_session = functools.partial(requests.next_session, server, what)
        if restarts := self.caller.restarts:
            origin.before_call = restarts.guard(server, call.tool, call.denied)

        def send(session: Session) -> Awaitable[JsonObject]:
            # Check once more, with no `await` between this check and the request. The server may
            # have reconnected with a new list, or the policy may have changed.
            if self.caller.policy.clauses or server.config.pins:
                tool = self.fleet.catalogue.tools.get(call.name)
                if not tool and (reason := server.restricted.reasons.get(call.name)):
                    raise _withheld_error(call, reason)
                now = call if tool is call.tool else tool and self._with_tool(call, tool)
                if not now or self._needs_approval(now):
                    raise call.denied(f"{call.name} did not run: it has changed. Call it again.")
            return methods.call_tool(session, call.tool.tool, call.arguments, origin)

        # The deadline starts only now, so that time spent in hooks or on approval does not count.
        return requests.request(server, what, send, origin.delivery, call.waited)

    # Other requests

    async def request(
        self,
        server: Supervisor,
        what: str,
        method: Callable[..., Awaitable[T]],
        *arguments: object,
        is_call: bool = True,
    ) -> T:
        """Send a request other than a tool call, using a function from `_protocol/methods.py`.

        The request has the same deadline as a call, but no hook runs for it. `what` names the
        request in error messages.
        """
        self._check_server_visible(server)
        if self.caller.retries_logins:
            await server.retry_if_signed_in()
        server = self._instance_for_caller(server)
        origin = self._origin(server)
        return await requests.request(
            server,
            what,
            lambda session: method(session, *arguments, origin),
            origin.delivery,
            is_call=is_call,
        )

    def subscribe(self, name: str, uris: Sequence[str]) -> AbstractAsyncContextManager[ChangeQueue]:
        """Subscribe to changes in a server's lists of resources and prompts, and in `uris`."""
        self._check_server_visible(server := self.fleet.server(name))
        return listen(
            self._instance_for_caller(server), uris, self.fleet.shared.settings.mcp_timeout
        )

    def _instance_for_caller(self, server: Supervisor) -> Supervisor:
        """Return the caller's own instance of `server`, or `server` itself if it is shared.

        This may start an instance, so call it only when a request is about to be sent.
        """
        if instances := self.caller.instances:
            server, self.fleet = instances.own(server), instances.fleet
        return server

    def _check_server_visible(self, server: Supervisor) -> None:
        """Raise `UnknownNameError` unless the caller may see the server's resources and prompts."""
        if not server.whole or self.policy.hides(server.whole):
            name = server.config.name
            raise UnknownNameError(f"a rule denies all of server {name!r}, its resources too")

    def _origin(self, server: Supervisor) -> Origin:
        """Describe the caller to the protocol layer, for one request to `server`."""
        caller, answerers = self.caller, self.fleet.answerers
        if caller.answerers:
            answerers = {**answerers, **caller.answerers} if answerers else caller.answerers
        # Working out the user takes time, so skip it where nothing depends on the user. It decides
        # the order in a remote server's queue, and who is asked a server's questions.
        needs_user = server.is_remote or answerers or self.fleet.takes_questions
        user = caller.user or (guess_user(self.fleet, answerers) if needs_user else ANYBODY)
        return Origin(
            user=user.identity,
            share=user.share,
            idle=server.idle_timeout,
            meta=caller.meta,
            on_progress=caller.on_progress,
            answerers=answerers,
            extensions=caller.extensions,
            asks_together=caller.asks_together,
        )


def _withheld_error(call: Call, reason: str) -> Denied:
    return call.denied(f"Permission to use {call.name} is denied. {reason}.")


def _placeholder_tool(name: str) -> ToolInfo:
    """Return a placeholder for a tool that has not been found yet."""
    return ToolInfo(name=name, server="", tool=name)


def _replace_error_text(error: HostError, text: str) -> None:
    """Replace an error's text with a hook's version.

    The hook may have redacted the text, so everything else that the server said is removed too.
    """
    error.args, error.__notes__ = (text,), []
    if isinstance(error, CallError):
        error.failure = attrs.evolve(error.failure, cause=text, data=None, stderr="", stdout="")
        error.data = None
