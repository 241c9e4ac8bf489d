"""Running one reply's calls. Whatever goes wrong with a call is its result, for the model."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import trio

from .._calls.hook_outputs import Answer
from .._concurrency import hidden_nursery
from .._errors import HostError, UnknownNameError
from .._host.calls import NO_ANSWER, Call, take_path
from .._json import dump
from .._tools import content
from .._tools.content import text_block
from .._tools.info import ToolInfo
from .._tools.permissions import resources_of
from . import builtins
from .approval import PermissionResultDeny
from .builtin_calls import BuiltinCall
from .tool_use import Outcome, Refusal, ToolUse
from .toolbox import Toolbox

if TYPE_CHECKING:
    import mcp_types

MAX_TOGETHER = 10
REFRESH_WAIT = 2.0


class Dispatch:
    """The calls of one prompt."""

    def __init__(
        self,
        toolbox: Toolbox,
        interrupt: Callable[[], None],
        on_outcome: Callable[[ToolUse, Outcome], Awaitable[None]],
    ) -> None:
        self.denials: list[dict[str, Any]] = []
        self.halted = False  # Calls under way go on, and no other begins.
        self._toolbox = toolbox
        self._view = toolbox.view
        self._interrupt = interrupt
        self._on_outcome = on_outcome
        self._begun: set[str] = set()
        self._called: set[str] = set()

    async def run(self, calls: Sequence[ToolUse]) -> None:
        for read_only, neighbours in itertools.groupby(calls, self._is_read_only):
            group = list(neighbours)
            if read_only and len(group) > 1:
                queue = iter(group)
                async with hidden_nursery() as nursery:
                    for _ in group[:MAX_TOGETHER]:
                        nursery.start_soon(self._work_through, queue)
            else:
                await self._work_through(group)
        # If a call changed its server's tools, the next turn should see that.
        with trio.move_on_after(REFRESH_WAIT):
            while self._called:
                await self._view.wait_refreshed(self._called.pop())

    def outcome_of(self, call: ToolUse) -> Outcome:
        """For a call that was left without one, because `run` was cancelled or halted."""
        fate = "it may have run" if call.id in self._begun else "it did not run"
        return Outcome([text_block(f"The call was interrupted; {fate}.")], is_error=True)

    def _is_read_only(self, call: ToolUse) -> bool:
        tool = self._view.catalogue.tools.get(call.name)
        return tool is not None and tool.read_only

    async def _work_through(self, calls: Iterable[ToolUse]) -> None:
        for call in calls:
            await trio.lowlevel.checkpoint_if_cancelled()
            if self.halted:
                return
            try:
                outcome = await self._run(call)
            except HostError as error:
                outcome = Outcome([text_block(str(error))], is_error=True)
            self._begun.discard(call.id)
            await self._on_outcome(call, outcome)

    async def _run(self, call: ToolUse) -> Outcome:
        if call.input is None:
            raise Refusal("The call did not run: its arguments were cut off or malformed.")
        toolbox = self._toolbox
        if toolbox.hooks.stop_reason is not None:
            raise Refusal("The call did not run: a hook has ended the prompt.")
        if call.name in builtins.DEFINITIONS and not toolbox.rules.denies_name(call.name):
            return await self._run_builtin(call, call.input)
        since = trio.current_time()
        tool = await self._find(call, call.input)
        toolbox.load(tool)

        async def permit(asked: Call, hooks_said: Answer) -> Mapping[str, Any]:
            arguments = await self._permit(asked, tool, hooks_said)
            self._begun.add(call.id)
            self._called.add(tool.server)
            return arguments

        made = self._make(call, tool, toolbox.definition(tool).restore(call.input))
        made.waited, made.permit = trio.current_time() - since, permit
        return await toolbox.within_limit(tool, _outcome(await self._view.call_tool(made)))

    async def _run_builtin(self, call: ToolUse, arguments: dict[str, Any]) -> Outcome:
        made = self._make(call, _stand_in(call.name), arguments)
        builtin = BuiltinCall(made, self._toolbox, self._permit)
        made.permit = builtin.permit
        result = await take_path(made, builtin.run, lambda o: (o.blocks, o.is_error))
        return await builtin.within_limit(
            result if isinstance(result, Outcome) else _outcome(result)
        )

    def _make(self, call: ToolUse, tool: ToolInfo, arguments: dict[str, Any]) -> Call:
        return Call(tool, arguments, id=call.id, hooks=self._toolbox.hooks)

    async def _find(self, call: ToolUse, arguments: dict[str, Any]) -> ToolInfo:
        toolbox, view = self._toolbox, self._view
        if call.name not in view.catalogue.tools:
            owners = view.possible_owners(call.name)
            if owners and all(map(toolbox.hides, owners)):  # A denial, which starts no server.
                made = self._make(call, _stand_in(call.name), arguments)
                await self._permit(made, resources_of(owners[0]), NO_ANSWER)
        try:
            tool = await view.find_tool(
                call.name, lambda server: not toolbox.hides(server), toolbox.could_run
            )
            if tool is not toolbox.prompt_tool():
                return tool
        except UnknownNameError:
            pass  # Its hint might name a hidden tool.
        hint = f" Find tools with {builtins.SEARCH}." if toolbox.searching else ""
        raise Refusal(f"There is no tool named {call.name[:200]!r}.{hint}")

    async def _permit(self, call: Call, tool: ToolInfo, hooks_said: Answer) -> Mapping[str, Any]:
        answer = await self._toolbox.approver.decide(self._toolbox.rules, call, tool, hooks_said)
        arguments = dict(call.arguments)
        if isinstance(answer, PermissionResultDeny):
            denial = {"tool_name": call.tool.name, "tool_use_id": call.id, "tool_input": arguments}
            self.denials.append(denial)
            if answer.interrupt:
                self._interrupt()
            raise Refusal(answer.message)
        return arguments if answer.updated_input is None else answer.updated_input


def _stand_in(name: str) -> ToolInfo:
    """For a name that no server lists, such as a built-in tool's."""
    return ToolInfo(name=name, server="", tool=name, annotations={"readOnlyHint": True})


def _outcome(result: "mcp_types.CallToolResult") -> Outcome:
    return Outcome(content.of_result(dump(result)), result.is_error, result.structured_content)
