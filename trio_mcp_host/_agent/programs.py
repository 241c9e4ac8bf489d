"""This module connects code mode to a conversation.

`_code` runs the program. The `ProgramAdapter` here says which tools a program may call, and turns
its calls and their results into the conversation's messages.
"""

import contextlib

import attrs

from .._calls.caller import Call, Denied
from .._calls.hook_outputs import AFTER_CALL
from .._calls.local import text_result
from .._calls.toolset import Toolset
from .._code.adapter import ProgramAdapter
from .._code.report import excerpt_of
from .._code.steps import ProgramCall
from .._code.tool import RUN_CODE, code_tool
from .._errors import HostError, UnknownNameError
from .._json import JsonObject, as_json
from .._tools import content
from . import builtins, reports
from .conversation import Conversation, name_of_model
from .messages import AssistantMessage, ToolUseBlock
from .transcript.entries import new_id

# The built-in tools that a program may call. The others give text that is meant for the model, or
# make calls of their own.
_FOR_PROGRAMS = (builtins.SEARCH, builtins.READ_OUTPUT, *builtins.RESOURCE_TOOLS)


class ConversationAdapter(ProgramAdapter):
    """What a `RunCode` program may call in a conversation, and who is told of its calls."""

    search_name = builtins.SEARCH
    example_name = "mcp__server__tool"

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    async def find(
        self, toolset: Toolset, asked: ProgramCall, arguments: JsonObject, id: str
    ) -> Call:
        conversation, name = self._conversation, asked.name
        conversation.follow_reload()  # A program may run for long between two turns.
        if name in toolset.local:
            if name not in _FOR_PROGRAMS:
                raise HostError(f"A program cannot call {name}. Call it directly.")
            return await toolset.find(name, arguments, id=id)
        with contextlib.suppress(UnknownNameError):
            call = await toolset.find(name, arguments, id=id)
            if not conversation.reserved.hides(call.tool):
                # A program's call loads no definition. But if the model has one under this name,
                # `load` checks that the name still means the same tool.
                if call.name in conversation.transcript.tools:
                    conversation.toolbox.load(call.tool)
                restore = conversation.toolbox.definition(call.tool).restore
                restored = await asked.work_on(lambda: restore(arguments))
                return call._replace(arguments=restored, excerpt=self._excerpt(asked))
        raise HostError(f"There is no tool named {name[:200]!r}. Find tools with search_tools.")

    def _excerpt(self, asked: ProgramCall) -> str:
        """The part of the arguments to show the model if the program is interrupted.

        No hook sees the result of an interrupted call. So there is no excerpt if a hook on
        `RunCode`'s results exists, since that hook might have redacted it.
        """
        hooks = self._conversation.hooks
        may_redact = any(hooks.matching(event, [RUN_CODE]) for event in AFTER_CALL)
        return "" if may_redact else excerpt_of(asked)

    def obstacle(self) -> str | None:
        if self._conversation.writer.failure:
            return "The conversation could not be stored."
        return None

    async def announce(
        self, within: str, id: str, asked: ProgramCall, arguments: JsonObject
    ) -> None:
        conversation = self._conversation
        copy = await asked.work_on(lambda: as_json(arguments))
        await conversation.emit(
            AssistantMessage(
                [ToolUseBlock(id, asked.name, copy)],
                name_of_model(conversation.model),
                parent_tool_use_id=within,
                session_id=conversation.session_id,
                uuid=new_id(),
            )
        )

    def conclude(self, within: str, id: str, outcome: JsonObject | HostError) -> None:
        conversation = self._conversation
        if isinstance(outcome, Denied):
            conversation.permission_denials.append(as_json(outcome.denial))
            if outcome.interrupt:
                conversation.interrupt()
        result = (
            text_result(str(outcome), is_error=True) if isinstance(outcome, HostError) else outcome
        )
        entry = {
            "tool_use_id": id,
            "content": content.of_result(result),
            "is_error": result["isError"] or None,
        }
        message = reports.of_results([entry], {id: as_json(result.get("structuredContent"))})
        conversation.emit.post(attrs.evolve(message, parent_tool_use_id=within))

    async def finish(self) -> None:
        # A hook may have said the same thing about a thousand calls, so drop the repeats.
        hooks = self._conversation.hooks
        hooks.for_model = list(dict.fromkeys(hooks.for_model))
        hooks.for_user = list(dict.fromkeys(hooks.for_user))
        await self._conversation.emit.flush()


def equip(conversation: Conversation) -> None:
    """Give the conversation the `RunCode` tool, if its options have `code_mode`."""
    if (options := conversation.options).code_mode:
        adapter = ConversationAdapter(conversation)
        conversation.toolset.local[RUN_CODE] = code_tool(adapter, options.code_limits)
