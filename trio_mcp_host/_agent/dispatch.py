"""This module runs the calls of a model's reply, and adds their results to the transcript.

Each call goes through the conversation's `Toolset`. A call that fails, is denied or names no tool
gets an error result, so that the model can try something else.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import attrs
import trio

from .._calls.caller import Call, Deferred, Denied
from .._calls.reads import LIST_RESOURCES, resource_servers
from .._calls.toolset import DETAIL, REFRESH_WAIT
from .._concurrency import hidden_nursery
from .._errors import HostError, UnknownNameError
from .._json import as_json
from .._tools import content
from .._tools.content import text_block
from . import builtins, reports
from .conversation import Conversation
from .deferral import DecisionOrder, matched_to_waiting
from .messages import Message
from .transcript.calls import ToolUse

# Is awaited once a call has been permitted, just before it runs.
_Start: TypeAlias = Callable[[Call], Awaitable[None]]


class Unavailable(Exception):
    """A deferred call's tool cannot be reached, so the call stays undecided."""


class _CallResult(NamedTuple):
    """One call's outcome, as the transcript stores it and as the application sees it."""

    fields: dict[str, Any]  # Of the call's `result` entry.
    message: Message | None = None  # To yield once that entry has been stored.


class Dispatch:
    """Runs the calls of one prompt, reply by reply."""

    def __init__(self, conversation: Conversation, interrupt: Callable[[], None]) -> None:
        self.denials: list[dict[str, Any]] = []
        # Each result's `structuredContent`, by its call's id. The transcript has it only as text.
        self.structured: dict[str, Any] = {}
        self._conversation = conversation
        self._toolset = conversation.toolset
        self._interrupt = interrupt
        self._order = DecisionOrder(
            (), None, may_defer=False
        )  # `run` makes a new one for each reply.

    async def run(self, uses: Sequence[ToolUse]) -> None:
        """Give each call a result, up to the first call that is deferred.

        Neighbouring calls run together if their tools allow it. If the store fails, the calls that
        are under way go on, and no other call begins.
        """
        conversation, caller = self._conversation, self._toolset.caller
        has_guard = bool(caller.hooks.matching("PreToolUse")) or caller.has_someone_to_ask
        may_defer = conversation.can_wait and has_guard
        self._order = DecisionOrder(uses, conversation.transcript.waiting, may_defer=may_defer)
        tools = self._toolset.fleet.catalogue.tools
        called = {tool.server for use in uses if (tool := tools.get(use.name))}
        for (_, at_once), neighbours in itertools.groupby(
            uses, lambda use: self._toolset.concurrency_group(use.name)
        ):
            group = list(neighbours)
            if min(at_once, len(group)) > 1:
                queue = iter(group)
                async with hidden_nursery() as nursery:
                    for _ in group[:at_once]:
                        nursery.start_soon(self._work_through, queue)
            else:
                await self._work_through(group)
        # If a hook has ended the prompt, nothing waits: the open calls get the hook's reason.
        if caller.hooks.stop_reason is None:
            self._order.record(conversation.transcript)
        # If a call changed its server's tools, the next turn should see that.
        with trio.move_on_after(REFRESH_WAIT):
            for server in filter(None, map(self._toolset.fleet.servers.get, called)):
                await server.wait_refreshed()

    async def _work_through(self, uses: Iterable[ToolUse]) -> None:
        """Run calls one after another. Several tasks may share one iterator of `uses`."""
        conversation = self._conversation
        for use in uses:
            await trio.lowlevel.checkpoint_if_cancelled()
            if conversation.writer.failure:  # Another process may have taken over.
                return
            try:
                await self._order.join(use)
                if self._order.is_held(use):
                    return
                fields, message = await self._result_of(use, partial(self._start, use))
            except Deferred as deferral:
                self._order.defer(use, deferral)
                return
            finally:
                self._order.leave(use)
            self._end_any_wait()
            conversation.transcript.add("result", tool_use_id=use.id, **fields)
            await conversation.writer.try_flush()
            if message:
                await conversation.emit(message)
            await conversation.root.emit.flush()  # Send what a subagent posted as it ended.

    async def _start(self, use: ToolUse, call: Call) -> None:
        """The last step before a permitted call runs. Raises `Deferred` if it must wait."""
        now = matched_to_waiting(call, self._conversation.transcript.waiting)
        if now.shown_id != call.shown_id:
            raise now.deferred("its tool has changed since it was approved")
        await self._order.wait_for_earlier(use, call)
        self._order.leave(use)
        self._end_any_wait()

    def _end_any_wait(self) -> None:
        """If a deferred call's server has restarted, note that for the model.

        A call is normally refused until the model has been told of its server's restart. A deferred
        call is often approved in a new process, where every server has restarted. So the notice is
        added now, which lets the call run, and the model reads it with the results. Calls to other
        servers are still checked.
        """
        waiting, fleet = self._conversation.transcript.waiting, self._toolset.fleet
        if waiting and (tool := fleet.catalogue.tools.get(waiting["name"])):
            servers = {tool.server: fleet.server(tool.server)}
            self._conversation.toolbox.add_news_of_restarts(servers)

    async def _result_of(
        self, use: ToolUse, start: _Start, *, may_wait: bool = True
    ) -> _CallResult:
        """Run one call. Raises `Deferred` if the call is deferred and is able to wait."""
        conversation = self._conversation
        if use.name == builtins.STRUCTURED_OUTPUT and conversation.output_format:
            return _CallResult(await conversation.output_format.result_of(use.input))
        if (
            use.name == LIST_RESOURCES.name
            and use.input is not None
            and not use.input.get("server")
        ):
            return await self._list_all_resources(use, start)
        try:
            call = await self._find_or_wait_on(use)
            result = await self._toolset.run(call._replace(on_permitted=start))
        except HostError as error:
            if isinstance(error, Deferred) and conversation.can_wait and may_wait:
                raise
            if isinstance(error, Denied):
                self.denials.append(as_json(error.denial))
                if error.interrupt:
                    self._interrupt()
            return _CallResult({"content": [text_block(str(error))], "is_error": True})
        blocks, is_error = content.of_result(result), result["isError"]
        if notice := await self._limited(call, blocks, is_error=is_error):
            # A notice alone is an error. If some blocks were kept beside it, the result stands.
            blocks, is_error = notice, is_error or len(notice) == 1
        detail = result.get(DETAIL)
        extras = detail if isinstance(detail, reports.Extras) else reports.Extras()
        self.structured[use.id] = extras.tool_use_result or result.get("structuredContent")
        loaded = conversation.toolbox.found(extras.found)
        fields = {"content": blocks, "is_error": is_error or None, **loaded}
        return _CallResult(fields, extras.message)

    async def _limited(
        self, call: Call, blocks: list[content.Block], *, is_error: bool
    ) -> list[content.Block] | None:
        """What the model gets in place of a result that is too large, or `None` if it fits."""
        tool = call.tool
        if self._toolset.makes_calls(call):
            # Drop `readOnlyHint`, so that the notice tells the model not to repeat the call.
            tool = attrs.evolve(tool, annotations={})
        elif not (call.server or self._toolset.local[call.name].has_long_results):
            return None
        return await self._conversation.outputs.limit(tool, blocks, is_error=is_error)

    async def _list_all_resources(self, use: ToolUse, start: _Start) -> _CallResult:
        """List the resources of every server, with one call for each.

        That way each list meets its own server's rules and hooks. If there are several servers,
        none of these calls can be deferred, since deciding again would repeat the others.
        """
        names, blocks = resource_servers(self._toolset), []
        if len(names) == 1:
            return await self._result_of(ToolUse(use.id, use.name, {"server": names[0]}), start)
        for name in names:
            await trio.lowlevel.checkpoint_if_cancelled()
            of_server = ToolUse(f"{use.id}/{name}", use.name, {"server": name})
            part, _ = await self._result_of(of_server, start, may_wait=False)
            text = content.text_of(part["content"])
            blocks.append(text_block(f"Server {name}: {text}" if part["is_error"] else text))
        notice = await self._conversation.outputs.limit(LIST_RESOURCES.info, blocks, is_error=False)
        blocks = notice or blocks or [text_block("No server has resources that you may read.")]
        return _CallResult({"content": blocks, "is_error": bool(notice) or None})

    async def _find_or_wait_on(self, use: ToolUse) -> Call:
        """Find the call's tool. For a deferred call, ask the server for its list again first.

        Raises `Unavailable` if a deferred call's tool is not there.
        """
        waiting = self._conversation.transcript.waiting
        if not (waiting and waiting["tool_use_id"] == use.id):
            return await self._find(use)
        try:
            await self._toolset.list_again(use.name)
            return matched_to_waiting(await self._find(use), waiting)
        except Denied:
            raise
        except HostError as error:
            raise Unavailable(f"{use.name} is still waiting. {error}") from None

    async def _find(self, use: ToolUse) -> Call:
        """Find the call's tool, and turn the model's arguments into those that its server takes.

        Raises `HostError`, with a message for the model, if the call cannot be made.
        """
        toolbox = self._conversation.toolbox
        if use.input is None:
            raise HostError("The call did not run: its arguments were cut off or malformed.")
        if self._toolset.caller.hooks.stop_reason is not None:
            raise HostError("The call did not run: a hook has ended the prompt.")
        try:
            call = await self._toolset.find(use.name, use.input, id=use.id)
        except UnknownNameError:
            if use.name in self._toolset.local:
                raise
            call = None
        if call is None or self._conversation.reserved.hides(call.tool):
            hint = f" Find tools with {builtins.SEARCH}." if toolbox.searching else ""
            raise HostError(f"There is no tool named {use.name[:200]!r}.{hint}")
        if call.is_local:
            return call
        toolbox.load(call.tool)
        return call._replace(arguments=toolbox.definition(call.tool).restore(use.input))
