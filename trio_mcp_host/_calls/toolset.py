"""A host as one caller sees it, and the one path that every call takes.

    find > span > PreToolUse > judge > approve > still the same tool? > deadline > run > PostToolUse

The agent, the gateway and `Host.call_tool` differ only in the `Caller` that they bring. All of the
path runs in the caller's task. That is how hooks, progress, questions and in-process handlers get
the right user's context variables, and why cancelling the caller stops them all.
"""

import functools
import logging
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn, TypeVar

import attrs
import trio

from .. import _telemetry as telemetry
from .._concurrency import hidden_nursery
from .._errors import CallError, HostError, UnknownNameError
from .._hooks import HookEvent
from .._host import requests
from .._host.fleet import Fleet, did_you_mean
from .._host.listening import ChangeQueue, listen
from .._host.supervisor import Supervisor
from .._json import JsonObject
from .._policy.permissions import KnownTools, has_denials, interpreted, rule_warnings
from .._policy.policy import Policy, Verdict
from .._policy.served import has_served_rules, respelt, unmatched_allowances
from .._protocol import methods
from .._protocol.origin import Origin
from .._protocol.session import Session
from .._tools import content
from .._tools.info import ToolInfo
from .._tools.names import could_belong_to
from .._tools.search import Ranker, selected_names
from .._tools.view import ToolView
from . import consent
from .caller import ANYBODY, Call, Caller, Denied, guess_user
from .hooks import OUTER_CANCEL_GRACE
from .spans import CallSpan

logger = logging.getLogger("trio_mcp_host")

T = TypeVar("T")

MAX_SEARCH_RESULTS = 50
MAX_TOGETHER = 10  # Read-only calls of one reply or program.
FURTHER_MATCHES = 10  # Those after a search's hits, which are named and not loaded.
MAX_APPROVALS = 4  # Of one call, whose tool changes each time that somebody approves it.
REFRESH_WAIT = 2.0  # For the new list of a server that has said that its tools changed.
DETAIL = "trio-mcp-host/detail"  # The key of what a local tool's result holds for our own code.


@attrs.frozen
class LocalTool:
    """A tool that the host itself provides. Only those of `_policy/web.py` need a rule."""

    definition: Mapping[str, Any]  # Its `name`, `description` and `input_schema`.
    run: Callable[["Toolset", Call], Awaitable[JsonObject]]
    # From a call's arguments, the name of a server to read from, whose rules and hooks then apply.
    server_of: Callable[[JsonObject], object] | None = None
    # Whether it makes calls of its own. Each of those takes the whole path, with `within` set.
    makes_calls: bool = False
    at_once: int = 1  # How many neighbouring calls of it in one reply may run together.
    runs_with_reads: bool = False  # Whether its calls may run together with read-only calls.
    has_effect: bool = False  # Whether a call costs money or acts outside this process.
    has_long_results: bool = False  # Whether the limit on a result's size must be applied.
    # What the policy judges for a call with these arguments, where a rule can depend on them.
    judged_as: Callable[[ToolInfo, JsonObject], ToolInfo] | None = None
    # The `DETAIL` for a result whose blocks a hook has rewritten. Without this, it is dropped.
    rewrite_detail: Callable[[Call, JsonObject, list[content.Block]], object] | None = None

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def info(self) -> ToolInfo:
        name = self.name
        return ToolInfo(name=name, server="", tool=name, annotations={"readOnlyHint": True})


class Matches(NamedTuple):
    """What a search has found, best first."""

    hits: list[ToolInfo]
    further: list[ToolInfo]  # The next best, which a model hears of only in brief.


class Toolset:
    def __init__(self, fleet: Fleet, caller: Caller, local: Sequence[LocalTool] = ()) -> None:
        self.fleet = fleet
        self.caller = caller  # If it is replaced, calls that have yet to run are judged anew.
        self.local = {tool.name: tool for tool in local} if local else {}
        self._visible: tuple[ToolView, Policy, ToolView] | None = None
        self._interpreted: tuple[Policy, ToolView | None, frozenset[str], Policy] | None = None
        self.warned: set[str] = set()

    # What the caller may see

    @property
    def policy(self) -> Policy:
        """The caller's policy. What a rule means can depend on the servers and tools there are."""
        policy = self.caller.policy
        if not policy.clauses:
            return policy
        names, last = self.fleet.names, self._interpreted
        if last and last[0] is policy and last[2] is names:
            if last[1] is None or last[1] is self.fleet.catalogue.view:
                return last[3]
        now, tools = policy, None
        if has_served_rules(policy):
            now, tools = self._respelt(), self.fleet.catalogue.view
        now = _among(now, names)
        if has_denials(policy):
            now, tools = interpreted(now, self._listed()), self.fleet.catalogue.view
        self._interpreted = policy, tools, names, now
        return now

    def reuse_policy_of(self, other: "Toolset") -> None:
        """Working out what rules mean takes a pass over all tools, too much for each request."""
        if other.fleet is self.fleet and other.policy.clauses:
            self._interpreted = other._interpreted

    def _respelt(self) -> Policy:
        return respelt(self.caller.policy, self.fleet.catalogue.view, self.fleet.prefixes)

    def _listed(self) -> KnownTools:
        fleet = self.fleet
        taken_away = {name: s.restricted.taken_away for name, s in fleet.servers.items()}
        return KnownTools(fleet.catalogue.view, fleet.names, taken_away)

    def servers(self) -> dict[str, Supervisor]:
        """The servers of which the caller may see anything. No other is started for it."""
        policy = self.policy
        return {
            name: server
            for name, server in self.fleet.servers.items()
            if not (policy.hides_all_of(name) or server.config.policy.hides_all_of(name))
        }

    def sees_whole(self, name: str) -> bool:
        """Whether there is such a server, and the caller may see its resources and prompts."""
        server = self.fleet.servers.get(name)
        return bool(server and server.whole and not self.policy.hides(server.whole))

    def has_local(self, name: str) -> bool:
        return name in self.local and not self.policy.hides(self.local[name].info)

    def makes_calls(self, call: Call) -> bool:
        return call.is_local and self.local[call.name].makes_calls

    def company(self, name: str) -> tuple[str, int]:
        """Neighbouring calls of equal company may run together, as many at once as it says."""
        if (local := self.local.get(name)) and local.at_once > 1:
            return local.name, local.at_once
        tool = self.fleet.catalogue.tools.get(name)
        is_read_only = local.runs_with_reads if local else (tool is not None and tool.read_only)
        return "", MAX_TOGETHER if is_read_only else 1

    def could_run(self, tool: ToolInfo) -> bool:
        """Whether a call of `tool` has any chance of being permitted."""
        verdict, caller = self.policy.judge(tool), self.caller
        if verdict in (Verdict.ASK, Verdict.CONFIRM):
            return caller.has_someone_to_ask or bool(caller.hooks.matching("PreToolUse"))
        return verdict is Verdict.ALLOW

    async def visible(self) -> ToolView:
        """The servers' tools that the caller may see. It is the same object until they change."""
        tools, policy = self.fleet.catalogue.view, self.policy.hiding()
        if not (self._visible and self._visible[0] is tools and self._visible[1] == policy):
            self._visible = tools, policy, await tools.without(policy.hides, key=policy)
        return self._visible[2]

    def warn_of_doubtful_rules(self) -> None:
        """Say once what each misspelt rule was taken for."""
        policy, listed = self._respelt(), self._listed()
        idle = unmatched_allowances(policy, listed, self.fleet.prefixes)
        for doubt in (*rule_warnings(policy, listed), *idle):
            if doubt not in self.warned:
                self.warned.add(doubt)
                logger.warning("%s", doubt)

    async def search(self, query: str, limit: int, ranker: Ranker | None) -> Matches:
        """The best matches. If there is none, cached remote servers are asked for new tools."""
        before, limit = self.fleet.catalogue.view, min(limit, MAX_SEARCH_RESULTS)
        if not (found := await self._search_listed(query, limit + FURTHER_MATCHES, ranker)):
            async with hidden_nursery() as nursery:
                for server in self.servers_to_recheck():
                    nursery.start_soon(server.recheck_tools)
            if self.fleet.catalogue.view is not before:
                found = await self._search_listed(query, limit + FURTHER_MATCHES, ranker)
        if selected_names(query) is not None:  # Each was asked for, so no limit applies.
            return Matches(found, [])
        return Matches(found[:limit], found[limit:])

    def servers_to_recheck(self) -> list[Supervisor]:
        """Those whose lists are fetched again after a search that finds nothing."""
        return [server for server in self.servers().values() if server.may_have_unlisted_tools]

    async def _search_listed(self, query: str, limit: int, ranker: Ranker | None) -> list[ToolInfo]:
        index = self.fleet.catalogue.index
        visible = await self.visible()

        def may_see(tool: ToolInfo) -> bool:
            return tool.name in visible

        if ranker:
            try:
                with trio.fail_after(self.fleet.shared.settings.mcp_timeout):
                    return await index.search_with(ranker, query, limit, may_see)
            except Exception as error:
                logger.warning("the ranker failed, so keywords alone decide: %r", error)
        return index.search(query, limit, may_see)

    async def list_again(self, name: str) -> None:
        """A server that has stayed connected may have changed this tool and not said so."""
        tool = self.fleet.catalogue.tools.get(name)
        if tool and (session := (server := self.fleet.server(tool.server)).session):
            session.tools_changed.set()
            await requests.wait_for_tools(server, f"Tool {tool.tool!r}", 0.0)

    async def wait_for_list(self, server: Supervisor, name: str, waited: float) -> float:
        """Wait for a server's tools, within the deadline of a call of `name`. Returns how long."""
        return await requests.wait_for_tools(server, f"Tool {name[:200]!r}", waited)

    # The path

    async def call(self, name: str, arguments: JsonObject, *, id: str = "") -> JsonObject:
        """The tool's result. Raises `UnknownNameError`, or `CallError` if there is no result."""
        return await self.run(await self.find(name, arguments, id=id))

    async def find(self, name: str, arguments: JsonObject, *, id: str = "") -> Call:
        """The first step, for a caller that must see the tool before it hands the call to `run`."""
        if not id and self.caller.hooks.layers:
            id = f"call_{uuid.uuid4().hex}"
        if name in self.local:
            return self._find_local(self.local[name], arguments, id)
        tool = self.fleet.catalogue.tools.get(name)
        if tool and (server := self.fleet.server(tool.server)).session:
            return Call(name, tool, server, arguments, id)
        return await self._wait_for_tool(Call(name, _unlisted(name), None, arguments, id))

    async def run(self, call: Call) -> JsonObject:
        """Take a call that `find` has returned along the rest of the path."""
        caller = self.caller
        began = trio.current_time() - call.waited if caller.on_end else 0.0
        try:
            if telemetry.is_on():
                result = await self._run_in_span(call)
            elif (
                caller.hooks.layers
                or call.waited_with is not None
                or (caller.policy.clauses and self._needs_approval(call))
            ):
                result = await self._run_guarded(call, None)
            else:  # No hook and no person has a say, so the steps that wait for them are skipped.
                if call.on_permitted:
                    await call.on_permitted(call)
                if caller.on_start:
                    await caller.on_start(call)
                result = await self._execute(call)
        except BaseException as error:
            if caller.on_end:
                caller.on_end(call, error, trio.current_time() - began)
            raise
        if caller.on_end:
            caller.on_end(call, result, trio.current_time() - began)
        return result

    def _find_local(self, local: LocalTool, arguments: JsonObject, id: str) -> Call:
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
        """The call with its tool as that is listed now, once the server has had time to say."""
        fleet, name, waited = self.fleet, call.name, call.waited
        if not (tool := fleet.catalogue.tools.get(name)):
            await trio.lowlevel.checkpoint()
        elif self.caller.policy.clauses and not (server := fleet.server(tool.server)).session:
            # Rules must not go by the hints in an old list. But no server is started for a call
            # that could not run anyway.
            if self.could_run(tool):
                server = self._own(server)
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
        name, policy = call.name, self.policy
        named = (server for server in self.fleet.servers if could_belong_to(name, server))
        if not owners and any(map(policy.hides_all_of, named)):  # Whatever tools it may have.
            raise call.denied(f"Permission to use {name[:200]} is denied.")
        for server in self.fleet.servers.values():
            if reason := server.restricted.reasons.get(name):
                raise _withheld(call, reason)
        visible = await self.visible()
        known = (tool.name for s in owners for tool in s.status.tools if tool.name in visible)
        raise UnknownNameError(f"there is no tool named {name[:200]!r}{did_you_mean(name, known)}")

    def _with_tool(self, call: Call, tool: ToolInfo) -> Call:
        """An approval holds only for the tool and the server that it was given for."""
        server = self.fleet.server(tool.server)
        if call.server and (tool.server, tool.tool) != (call.tool.server, call.tool.tool):
            raise call.denied(f"{call.name} did not run: it is now the name of another tool.")
        is_same_server = call.server is not None and server.original is call.server.original
        holds = call.is_approved and is_same_server and tool == call.tool
        return call._replace(name=tool.name, tool=tool, server=server, is_approved=holds)

    async def _run_in_span(self, call: Call) -> JsonObject:
        with CallSpan(call, self.caller.meta) as span:
            span.note_result(result := await self._run_guarded(call, span))
            return result

    async def _run_guarded(self, call: Call, span: CallSpan | None) -> JsonObject:
        hooks = self.caller.hooks
        if hooks.layers:
            said = await consent.fire(hooks, "PreToolUse", call)
            call = consent.with_arguments(call, said.arguments)._replace(hooks_said=said)
        if call.hooks_said.arguments is None:
            call = consent.with_arguments(call, call.waited_with)
        if self._needs_approval(call):
            call = await self._approved(call)
        # Unless it is denied after all, the call now ends in exactly one of two events.
        began = trio.current_time()

        async def end(event: HookEvent, **fields: Any) -> JsonObject | None:
            duration = round((trio.current_time() - began) * 1000)
            if self.makes_calls(call):
                fields["cancel_grace"] = OUTER_CANCEL_GRACE
            return (await consent.fire(hooks, event, call, duration_ms=duration, **fields)).result

        try:
            if hooks.layers or call.is_approved:  # Otherwise no time has passed since `find`.
                call = await self._still_approved(call)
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
            if rewritten and isinstance(error, HostError):  # Any other is the application's own.
                _reword(error, content.text_of(content.of_result(rewritten)))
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
        """Raises `Denied` if the policy or a hook forbids the call."""
        policy, tool = self.policy, call.tool
        if call.is_local and (judged_as := self.local[call.name].judged_as):
            tool = judged_as(tool, call.arguments)
        verdict = policy.judge(tool)
        if verdict is Verdict.HIDE and (reason := policy.reason_to_hide(tool)):
            raise _withheld(call, reason)
        return consent.needs_approval(call, verdict)

    async def _approved(self, call: Call) -> Call:
        async with self.caller.approver.turn if self.caller.approver else nullcontext():
            # The answer before this one may have cancelled the caller, or changed its policy.
            await trio.lowlevel.checkpoint_if_cancelled()
            return await consent.approved(self.caller, call) if self._needs_approval(call) else call

    async def _still_approved(self, call: Call) -> Call:
        """An answer may take hours, in which the tool or the policy may have changed."""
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
        if call.is_local:
            return self.local[call.name].run(self, call)
        assert call.server
        server = self._own(call.server)
        what, origin = f"Tool {call.tool.tool!r}", self._origin(server)
        origin.next_session = functools.partial(requests.next_session, server, what)
        if restarts := self.caller.restarts:
            origin.before_call = restarts.guard(server, call.tool, call.denied)

        def send(session: Session) -> Awaitable[JsonObject]:
            # The last look, with no wait between it and the request. The server may have
            # reconnected with a new list, or the policy may have changed.
            if self.caller.policy.clauses or server.config.pins:
                tool = self.fleet.catalogue.tools.get(call.name)
                if not tool and (reason := server.restricted.reasons.get(call.name)):
                    raise _withheld(call, reason)
                now = call if tool is call.tool else tool and self._with_tool(call, tool)
                if not now or self._needs_approval(now):
                    raise call.denied(f"{call.name} did not run: it has changed. Call it again.")
            return methods.call_tool(session, call.tool.tool, call.arguments, origin)

        # The deadline starts last, as the time that a hook or a person takes is not the server's.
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
        """Send one of `methods` as this caller, within a call's deadline. No hook sees it."""
        self._check_whole(server)
        if self.caller.retries_logins:
            await server.retry_if_signed_in()
        server = self._own(server)
        origin = self._origin(server)
        return await requests.request(
            server,
            what,
            lambda session: method(session, *arguments, origin),
            origin.delivery,
            is_call=is_call,
        )

    def subscribe(self, name: str, uris: Sequence[str]) -> AbstractAsyncContextManager[ChangeQueue]:
        """Changes to a server's lists of resources and prompts, and to `uris`."""
        self._check_whole(server := self.fleet.server(name))
        return listen(self._own(server), uris, self.fleet.shared.settings.mcp_timeout)

    def _own(self, server: Supervisor) -> Supervisor:
        """Where this caller's requests for `server` go. Ask only when one is about to be sent."""
        if instances := self.caller.instances:
            server, self.fleet = instances.own(server), instances.fleet
        return server

    def _check_whole(self, server: Supervisor) -> None:
        if not server.whole or self.policy.hides(server.whole):
            name = server.config.name
            raise UnknownNameError(f"a rule denies all of server {name!r}, its resources too")

    def _origin(self, server: Supervisor) -> Origin:
        caller, answerers = self.caller, self.fleet.answerers
        if caller.answerers:
            answerers = {**answerers, **caller.answerers} if answerers else caller.answerers
        # A server's own process has no queue, so there the user matters only to a question.
        matters = server.is_remote or answerers or self.fleet.takes_questions
        user = caller.user or (guess_user(self.fleet, answerers) if matters else ANYBODY)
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


def _withheld(call: Call, reason: str) -> Denied:
    return call.denied(f"Permission to use {call.name} is denied. {reason}.")


def _unlisted(name: str) -> ToolInfo:
    return ToolInfo(name=name, server="", tool=name)


@functools.lru_cache(maxsize=256)
def _among(policy: Policy, servers: frozenset[str]) -> Policy:
    return policy.among(servers)


def _reword(error: HostError, text: str) -> None:
    """The hook may have redacted the error, so none of the server's own words may stay."""
    error.args, error.__notes__ = (text,), []
    if isinstance(error, CallError):
        error.failure = attrs.evolve(error.failure, cause=text, data=None, stderr="", stdout="")
        error.data = None
