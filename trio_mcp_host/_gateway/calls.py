"""Handles a gateway client's tool calls, resource reads, prompts and completions.

Each request gets a `Toolset` whose `Caller` stands for that client. So the gateway's calls go
through the same rules, hooks and deadlines as every other call on the host.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

import attrs

from .._calls import local, reads
from .._calls.caller import Approver, Call, Caller
from .._calls.hooks import Hooks
from .._calls.restarts import Restarts
from .._calls.toolset import DETAIL, LocalTool, Toolset
from .._code.tool import RUN_CODE
from .._errors import CallError, HostError, UnknownNameError
from .._json import JsonObject
from .._jsonrpc.codes import URL_REQUIRED
from .._jsonrpc.peer import OnProgress
from .._policy.policy import Policy
from .._protocol import methods
from .._protocol.origin import Answerer
from .._tools.content import text_block, text_of
from . import apps
from .activity import Recorder, note_miss
from .addresses import NOTICE_URI, VIEW_SCHEME, read_uri
from .clients import Request
from .messages import CONNECTION_ERRORS, field
from .offer import Offer, find_tool, listed_tool, served_result
from .programs import Programs
from .questions import Ask, Relay, ask_for_consent
from .rewritten import fitting_its_schema
from .roots import LIST_ROOTS, Roots
from .search import CALL, FIND, Search
from .sessions import KeptSessions
from .state import ClientState, States

Handler: TypeAlias = Callable[[Request, Toolset], Awaitable[JsonObject]]


@attrs.frozen
class Calls:
    """The handlers of the client requests that are passed on to a server."""

    _offer: Offer
    _search: Search | None
    _programs: Programs | None
    _states: States
    _kept: KeptSessions

    async def answer(
        self, handler: Handler, request: Request, ask: Ask, on_progress: OnProgress
    ) -> JsonObject:
        """Run `handler` for a request, and record the request in the activity log.

        `handler` is one of the public methods below. `ask` sends a question to the request's
        client.
        """
        recorder = Recorder(
            request.account.activity,
            request.account.masking,
            request.sender,
            request.method,
            request.params,
        )
        state = self._states.of(request)
        with recorder, state.visited_by(request, ask):
            if request.client.sessionless_address and not state.recorded:
                await self._kept.recall(request, state)
            if request.log_level:
                await state.lower_log_level(request.log_level)
            toolset = self._toolset(request, state, ask, on_progress, recorder)
            if toolset.caller.policy.has_names:
                toolset.reuse_policy_of(state.toolset)
            result = await handler(request, toolset)
            await state.wait_logs_sent()
            return result

    def _toolset(
        self,
        request: Request,
        state: ClientState,
        ask: Ask,
        on_progress: OnProgress,
        recorder: Recorder,
    ) -> Toolset:
        """Build the `Toolset` for one request, with questions and progress routed to its client."""
        fleet, relays = state.fleet, Relay.all_for(request, ask)
        answerers: dict[str, Answerer] = {**relays}
        recorded = state.recorded or request.client
        on_start: Callable[[Call], Awaitable[None]] | None
        on_start = recorded.note_call if recorded.record else None
        if "roots" in request.capabilities:
            answerers["roots"] = roots = Roots(request.client, lambda _: ask(LIST_ROOTS, {}), {})

            async def note_call_and_follow_roots(call: Call) -> None:
                await recorded.note_call(call)
                await state.follow_roots(request, roots, call)

            on_start = note_call_and_follow_roots if request.is_modern else on_start
        caller = Caller(
            policy=self._offer.toolset.caller.policy,
            hooks=Hooks(fleet.shared.hooks, fleet.shared.settings.cwd),
            user=state.user_for(request),
            approver=Approver(partial(ask_for_consent, relays["elicitation"])),
            answerers=answerers,
            on_start=on_start,
            instances=state,
            retries_logins=True,
            on_end=recorder,
            restarts=state.restarts_for(request),
            on_progress=on_progress if request.wants_progress else None,
            meta=request.meta_for_server,
            extensions=apps.to_declare(request.has_apps),
            asks_together=request.is_modern,
        )
        if request.method != "tools/call":
            return Toolset(fleet, caller, [reads.READ_RESOURCE, reads.GET_PROMPT])
        return Toolset(fleet, caller, self._search.local_tools(request) if self._search else ())

    async def call_tool(self, request: Request, toolset: Toolset) -> JsonObject:
        """Answer `tools/call`, adding a notice to the result if the server has lost its state."""
        name = field(request.params, "name", str)
        arguments = field(request.params, "arguments", dict, {})
        tell: Callable[[Restarts], str]
        try:
            if self._programs and name == RUN_CODE:
                return await self._programs.call(toolset, request, arguments)
            if self._search and (name in (FIND, CALL) or not request.has_apps):
                result = await self._search.call(toolset, request, name, arguments)
            else:
                find = partial(self._find_with_apps, request) if request.has_apps else find_tool
                call = await find(toolset, name, arguments)
                result = await toolset.run(call)
                if call.tool.output_schema is not None:
                    result = await fitting_its_schema(result, call, toolset.caller.hooks)
                result = await served_result(result, "content", call.tool.server, request.revision)
        except CallError as error:
            # Revision 2026-07-28 has no such error code. The client gets an error result instead,
            # or a missing-capability error if it cannot open URLs.
            if error.code == URL_REQUIRED and request.is_modern:
                elicit = toolset.caller.answerers["elicitation"]
                assert isinstance(elicit, Relay)
                elicit.require("url", str(error))
            elif error.code is not None and error.code not in CONNECTION_ERRORS:
                raise
            # Return the failure as a tool result, which the client's model can read and act on.
            result, tell = local.text_result(str(error), is_error=True), Restarts.take_news
        else:
            tell = Restarts.mention
        assert toolset.caller.restarts
        news = tell(toolset.caller.restarts)
        return result | {"content": [*result["content"], text_block(news)]} if news else result

    async def _find_with_apps(
        self, request: Request, toolset: Toolset, name: str, arguments: JsonObject
    ) -> Call:
        """Find a tool for a client that supports MCP Apps.

        The call may come from a view, which uses its server's own tool names and not the gateway's.
        """
        for_apps = self._offer.for_apps
        if toolset.fleet is not for_apps.fleet:
            for_apps = self._offer.over(toolset.fleet).for_apps
        toolset.caller = attrs.evolve(toolset.caller, policy=for_apps.caller.policy)
        toolset.reuse_policy_of(for_apps)
        if not listed_tool(for_apps.fleet, name):
            await self._offer.is_ready.wait()
            tool = (await apps.Apps.of(for_apps)).find_tool(name)
            if tool and not for_apps.policy.hides(tool):
                name = self._offer.name_of(tool)
                restarts = self._states.of(request).restarts_for_view()
                toolset.caller = attrs.evolve(toolset.caller, restarts=restarts)
        call = await find_tool(toolset, name, arguments)
        if call.tool.app_only and not (await apps.Apps.of(for_apps)).serves(call.tool):
            note_miss(toolset, name, arguments, call.denied("No view of its server is served."), 0)
            raise UnknownNameError(f"Unknown tool: {name[:200]}")
        return call

    async def read_resource(self, request: Request, toolset: Toolset) -> JsonObject:
        """Answer `resources/read`."""
        asked = field(request.params, "uri", str)
        found = read_uri(asked)
        if request.has_apps and found and await self._is_view_of_a_tool(*found):
            # A tool's view is served with the tool, even if rules hide the server's other
            # resources.
            toolset.caller = attrs.evolve(toolset.caller, policy=Policy())
        elif request.has_apps and not (found and found[0] in toolset.fleet.names):
            server = await self._offer.find_for_view(asked)
            return await _read(toolset, reads.READ_RESOURCE, server=server, uri=asked)
        else:
            found = self._offer.find_resource(asked, has_apps=request.has_apps)
        read = await _read(toolset, reads.READ_RESOURCE, server=found[0], uri=found[1])
        read = await served_result(read, "contents", found[0], request.revision)
        # A client expects only HTML in a view, so add no notice.
        is_view = found[1].startswith(VIEW_SCHEME)
        if not is_view and (notice := self._states.of(request).notice_for_read(found[0])):
            read["contents"].append({"uri": NOTICE_URI, "mimeType": "text/plain", "text": notice})
        return read

    async def _is_view_of_a_tool(self, server: str, uri: str) -> bool:
        await self._offer.is_ready.wait()
        return uri in (await apps.Apps.of(self._offer.for_apps)).views.get(server, ())

    async def get_prompt(self, request: Request, toolset: Toolset) -> JsonObject:
        """Answer `prompts/get`."""
        server, name = self._offer.find_prompt(field(request.params, "name", str))
        given = field(request.params, "arguments", dict, {})
        prompt = await _read(toolset, reads.GET_PROMPT, server=server, name=name, arguments=given)
        prompt = await served_result(prompt, "messages", server, request.revision)
        if notice := self._states.of(request).notice_for_read(server):
            prompt["messages"].append({"role": "user", "content": text_block(notice)})
        return prompt

    async def complete(self, request: Request, toolset: Toolset) -> JsonObject:
        """Answer `completion/complete`."""
        ref, argument = field(request.params, "ref", dict), field(request.params, "argument", dict)
        if ref.get("type") == "ref/prompt":
            server, name = self._offer.find_prompt(field(ref, "name", str))
            params: JsonObject = {"ref": {"type": "ref/prompt", "name": name}}
        else:
            server, uri = self._offer.find_resource(
                field(ref, "uri", str), has_apps=request.has_apps
            )
            params = {"ref": {"type": "ref/resource", "uri": uri}}
        name, value = field(argument, "name", str), field(argument, "value", str, "")
        params["argument"] = {"name": name, "value": value}
        if chosen := field(field(request.params, "context", dict, {}), "arguments", dict, {}):
            params["context"] = {"arguments": chosen}
        target = toolset.fleet.server(server)
        return {"completion": await toolset.request(target, "Completion", methods.complete, params)}


async def _read(toolset: Toolset, tool: LocalTool, **arguments: object) -> JsonObject:
    """Read a resource or a prompt through its local tool, so that rules and hooks apply."""
    result = await toolset.call(tool.name, arguments)
    if result["isError"]:
        raise HostError(text_of(result["content"]))
    read: JsonObject = result[DETAIL]
    return read
