"""A program's calls as part of a conversation: which it may make, and how they are shown."""

import contextlib

import attrs

from .._calls.caller import Call, Denied
from .._calls.hook_outputs import AFTER_CALL
from .._calls.local import text_result
from .._calls.toolset import Toolset
from .._code.door import Door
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

# The other built-in tools speak to the model, or make calls of their own.
_FOR_PROGRAMS = (builtins.SEARCH, builtins.READ_OUTPUT, *builtins.RESOURCE_TOOLS)


class ConversationDoor(Door):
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
                # A definition is not loaded for a program's sake, but one that was must still hold.
                if call.name in conversation.transcript.tools:
                    conversation.toolbox.load(call.tool)
                restore = conversation.toolbox.definition(call.tool).restore
                restored = await asked.work_on(lambda: restore(arguments))
                return call._replace(arguments=restored, excerpt=self._excerpt(asked))
        raise HostError(f"There is no tool named {name[:200]!r}. Find tools with search_tools.")

    def _excerpt(self, asked: ProgramCall) -> str:
        """No hook can rewrite the result of an interrupted call, so none may be waiting to."""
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
        hooks = self._conversation.hooks  # One may have said the same of a thousand calls.
        hooks.for_model = list(dict.fromkeys(hooks.for_model))
        hooks.for_user = list(dict.fromkeys(hooks.for_user))
        await self._conversation.emit.flush()


def equip(conversation: Conversation) -> None:
    """Give it `RunCode`, if its options ask for that."""
    if (options := conversation.options).code_mode:
        door = ConversationDoor(conversation)
        conversation.toolset.local[RUN_CODE] = code_tool(door, options.code_limits)
