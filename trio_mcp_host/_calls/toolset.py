"""A host as one caller sees it, and the one path that every call takes.

    find > span > PreToolUse > judge > approve > still the same tool? > deadline > run > PostToolUse

The agent, the gateway and `Host.call_tool` differ only in the `Caller` that they bring. All of the
path runs in the caller's task. That is how hooks, progress, questions and in-process handlers get
the right user's context variables, and why cancelling the caller stops them all.
"""

import functools
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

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
from .._policy.permissions import doubts
from .._policy.policy import Policy, Verdict
from .._protocol import methods
from .._protocol.origin import Origin
from .._protocol.session import Session
from .._tools import content
from .._tools.info import ToolInfo
from .._tools.names import could_belong_to
from .._tools.search import Ranker
from .._tools.view import View
from . import consent
from .caller import Call, Caller, Denied, guess_user
from .hook_outputs import Answer
from .spans import CallSpan

logger = logging.getLogger("trio_mcp_host")

T = TypeVar("T")

MAX_SEARCH_RESULTS = 50
MAX_JUDGEMENTS = 4  # Of one call, whose tool changes each time that somebody approves it.
REFRESH_WAIT = 2.0  # For the new list of a server that has said that its tools changed.


@attrs.frozen
class LocalTool:
    """A tool that the host itself provides. It changes nothing, so it needs no rule."""

    definition: Mapping[str, Any]  # Its `name`, `description` and `input_schema`.
    run: Callable[["Toolset", Call], Awaitable[JsonObject]]
    # Whether its `server` argument names a server to read from, whose rules and hooks then apply.
    reads_server: bool = False

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def info(self) -> ToolInfo:
        name = self.name
        return ToolInfo(name=name, server="", tool=name, annotations={"readOnlyHint": True})


class Toolset:
    def __init__(self, fleet: Fleet, caller: Caller, local: Iterable[LocalTool] = ()) -> None:
        self.fleet = fleet
        self.caller = caller  # If it is replaced, calls that have yet to run are judged anew.
        self.local = {tool.name: tool for tool in local}
        self._visible: tuple[View, Policy, View] | None = None
        self._warned: set[str] = set()

    # What the caller may see

    @property
    def policy(self) -> Policy:
        """The caller's policy. What a rule means can depend on which servers there are now."""
        policy = self.caller.policy
        return _among(policy, frozenset(self.fleet.servers)) if policy.clauses else policy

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

    def could_run(self, tool: ToolInfo) -> bool:
        """Whether a call of `tool` has any chance of being permitted."""
        verdict, caller = self.policy.judge(tool), self.caller
        if verdict in (Verdict.ASK, Verdict.CONFIRM):
            return caller.has_someone_to_ask or bool(caller.hooks.matching("PreToolUse"))
        return verdict is Verdict.ALLOW

    async def visible(self) -> View:
        """The servers' tools that the caller may see. It is the same object until they change."""
        tools, policy = self.fleet.catalogue.view, self.policy.hiding()
        if not (self._visible and self._visible[0] is tools and self._visible[1] == policy):
            self._visible = tools, policy, await tools.without(policy.hides, key=policy)
            self.warn_of_doubtful_rules()
        return self._visible[2]

    def warn_of_doubtful_rules(self) -> None:
        """A misspelt denial leaves a tool open, and nothing else would say so."""
        for doubt in doubts(self.caller.policy, self.fleet.catalogue.view, self.fleet.servers):
            if doubt not in self._warned:
                self._warned.add(doubt)
                logger.warning("%s", doubt)

    async def search(self, query: str, limit: int, ranker: Ranker | None) -> list[ToolInfo]:
        index, limit = self.fleet.catalogue.index, min(limit, MAX_SEARCH_RESULTS)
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

    # The path

    async def call(self, name: str, arguments: JsonObject, *, id: str = "") -> JsonObject:
        """The tool's result. Raises `UnknownNameError`, or `CallError` if there is no result."""
        return await self.run(await self.find(name, arguments, id=id))

    async def find(self, name: str, arguments: JsonObject, *, id: str = "") -> Call:
        """The first step, for a caller that must see the tool before it hands the call to `run`."""
        if not id and self.caller.hooks:
            id = f"call_{uuid.uuid4().hex}"
        if local := self.local.get(name):
            return self._find_local(local, arguments, id)
        return await self._find_on_server(name, arguments, id, waited=0)

    async def run(self, call: Call) -> JsonObject:
        if not telemetry.is_on():
            return await self._run_permitted(await self._permit(call))
        with CallSpan(call, self.caller.meta) as span:
            span.note_arguments(call := await self._permit(call))
            span.note_result(result := await self._run_permitted(call))
            return result

    def _find_local(self, local: LocalTool, arguments: JsonObject, id: str) -> Call:
        tool, name = local.info, arguments.get("server") if local.reads_server else None
        if not (name and isinstance(name, str) and self.has_local(tool.name)):
            return Call(tool.name, tool, None, arguments, id)
        server = self.fleet.servers.get(name)
        if not (server and server.whole):
            known = ", ".join(n for n, s in self.servers().items() if s.has_resources) or "none"
            problem = f"There is no server named {name[:200]!r}. With resources: {known}"
            raise UnknownNameError(problem)
        return Call(tool.name, server.whole, server, arguments, id)

    async def _find_on_server(
        self, name: str, arguments: JsonObject, id: str, waited: float
    ) -> Call:
        if tool := self.fleet.catalogue.tools.get(name):
            server = self.fleet.server(tool.server)
            # Rules must not go by the hints in an old list, so the server has to list the tool
            # afresh. It is not started for a call that could not run anyway.
            if server.session or not (self.caller.policy.clauses and self.could_run(tool)):
                return Call(name, tool, server, arguments, id, waited)
            waited += await requests.wait_for_tools(server, f"Tool {tool.tool!r}", waited)
        await trio.lowlevel.checkpoint()
        owners = [s for n, s in self.servers().items() if could_belong_to(name, n)]
        waited = await requests.wait_until_listed(self.fleet.catalogue, name, owners, waited)
        if tool := self.fleet.catalogue.find(name):
            return Call(tool.name, tool, self.fleet.server(tool.server), arguments, id, waited)
        hidden = [server for server in self.fleet.servers if could_belong_to(name, server)]
        if not owners and hidden and self.policy.hides_all_of(hidden[0]):
            # The call will be denied, whether or not that server has such a tool.
            return Call(name, ToolInfo(name=name, server=hidden[0], tool=name), None, arguments, id)
        visible = await self.visible()
        known = (tool.name for s in owners for tool in s.status.tools if tool.name in visible)
        raise UnknownNameError(f"there is no tool named {name[:200]!r}{did_you_mean(name, known)}")

    async def _permit(self, call: Call) -> Call:
        """The call as it may run. Raises `Denied`."""
        hooks, said = self.caller.hooks, _NOTHING_SAID
        if not (hooks or self.caller.policy.clauses):
            return call
        if hooks:
            said = await consent.fire(hooks, "PreToolUse", call)
            call = consent.with_arguments(call, said.arguments)
        for _ in range(MAX_JUDGEMENTS):
            if self._needs_approval(call, said):
                call = await self._approve(call, said)
            # The answer may have taken hours, in which the tool or the policy may have changed.
            judged, call = call, await self._find_again(call)
            if call.tool == judged.tool and call.server is judged.server:
                self._needs_approval(call, said)
                return call
        raise Denied(call, f"{call.name} did not run: it changed each time that it was approved.")

    def _needs_approval(self, call: Call, hooks_said: Answer) -> bool:
        return consent.needs_approval(call, self.policy.judge(call.tool), hooks_said)

    async def _approve(self, call: Call, hooks_said: Answer) -> Call:
        if not (approver := self.caller.approver):
            return await consent.approved(self.caller, call, hooks_said)
        async with approver.turn:
            # The answer before this one may have cancelled the caller, or changed its policy.
            await trio.lowlevel.checkpoint_if_cancelled()
            if self._needs_approval(call, hooks_said):
                call = await consent.approved(self.caller, call, hooks_said)
        if call.server:
            with trio.move_on_after(REFRESH_WAIT):
                await call.server.wait_refreshed(needed=True)
        return call

    async def _find_again(self, call: Call) -> Call:
        if local := self.local.get(call.name):
            return self._find_local(local, call.arguments, call.id)
        again = await self._find_on_server(call.name, call.arguments, call.id, call.waited)
        if (again.tool.server, again.tool.tool) != (call.tool.server, call.tool.tool):
            raise Denied(call, f"{call.name} did not run: it is now the name of another tool.")
        return again

    async def _run_permitted(self, call: Call) -> JsonObject:
        """From here on, the call ends in exactly one of `PostToolUse` and `PostToolUseFailure`."""
        hooks = self.caller.hooks
        if self.caller.on_start:
            await self.caller.on_start(call)
        if not hooks:
            return await self._execute(call)
        began = trio.current_time()

        async def end(event: HookEvent, **fields: Any) -> JsonObject | None:
            duration = round((trio.current_time() - began) * 1000)
            return (await consent.fire(hooks, event, call, duration_ms=duration, **fields)).result

        try:
            result = await self._execute(call)
            blocks = content.of_result(result)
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
        return await end("PostToolUse", tool_response=blocks) or result

    def _execute(self, call: Call) -> Awaitable[JsonObject]:
        if local := self.local.get(call.name):
            return local.run(self, call)
        assert call.server
        what, origin = f"Tool {call.tool.tool!r}", self._origin(call.server)
        origin.next_session = functools.partial(requests.next_session, call.server, what)

        def send(session: Session) -> Awaitable[JsonObject]:
            # If the server has reconnected since the call was judged, it has a new list.
            now = self.fleet.catalogue.tools.get(call.name)
            if now is not call.tool and now != call.tool and self.caller.policy.clauses:
                if now is None or self.policy.judge(now) is not Verdict.ALLOW:
                    raise Denied(call, f"{call.name} did not run: it has changed. Call it again.")
            return methods.call_tool(session, call.tool.tool, call.arguments, origin)

        # The deadline starts last, as the time that a hook or a person takes is not the server's.
        return requests.request(call.server, what, send, call.waited)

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
        origin = self._origin(server)
        return await requests.request(
            server, what, lambda session: method(session, *arguments, origin), is_call=is_call
        )

    def subscribe(self, name: str, uris: Sequence[str]) -> AbstractAsyncContextManager[ChangeQueue]:
        """Changes to a server's lists of resources and prompts, and to `uris`."""
        self._check_whole(server := self.fleet.server(name))
        return listen(server, uris, self.fleet.shared.settings.mcp_timeout)

    def _check_whole(self, server: Supervisor) -> None:
        if not server.whole or self.policy.hides(server.whole):
            name = server.config.name
            raise UnknownNameError(f"a rule denies all of server {name!r}, its resources too")

    def _origin(self, server: Supervisor) -> Origin:
        caller, answerers = self.caller, self.fleet.answerers
        if caller.answerers:
            answerers = {**answerers, **caller.answerers}
        user = caller.user or guess_user(self.fleet, answerers)
        return Origin(
            user=user.identity,
            share=user.share,
            idle=server.idle_timeout,
            meta=caller.meta,
            on_progress=caller.on_progress,
            answerers=answerers,
        )


_NOTHING_SAID = Answer()


@functools.lru_cache(maxsize=256)
def _among(policy: Policy, servers: frozenset[str]) -> Policy:
    return policy.among(servers)


def _reword(error: HostError, text: str) -> None:
    """The hook may have redacted the error, so none of the server's own words may stay."""
    error.args, error.__notes__ = (text,), []
    if isinstance(error, CallError):
        error.failure = attrs.evolve(error.failure, cause=text, data=None, stderr="", stdout="")
        error.data = None
