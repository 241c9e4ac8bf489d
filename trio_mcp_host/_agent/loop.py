"""This module has the agent loop, which takes the steps that the transcript calls for.

`next_step` reads the transcript and says what to do, such as to ask the model or to run calls. Each
step appends entries, until the step is to finish.

The loop is a plain coroutine that hands each message to `emit`. It is not a generator, because a
generator must not yield from inside a nursery or a cancel scope.
"""

import collections
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from .._errors import ModelError
from .._json import as_json
from ..models import ModelReply
from . import reports
from .conversation import Conversation, name_of_model
from .dispatch import Dispatch
from .messages import Emit, StreamEvent, SystemMessage
from .model.asking import ModelAsker
from .model.compaction import Compactor
from .transcript.calls import ToolUse, read_reply
from .transcript.entries import Entry, call_ids, new_id
from .transcript.steps import (
    TOO_LONG,
    AskModel,
    AskToFinish,
    CheckAnswer,
    Compact,
    Finish,
    RunCalls,
    next_step,
)
from .transcript.turns import Turn, Turns

MAX_OBJECTIONS = 8  # How often `Stop` hooks may send an answer back with no call in between.
MAX_COMPACTIONS = 3  # For one request that is too long. Each keeps less than the last.

INTERRUPTED = "The call was interrupted"

# Adds a message that the user sent meanwhile to the running prompt.
_Join: TypeAlias = Callable[[Emit], Awaitable[None]]


class Loop:
    """Takes the steps of one prompt."""

    def __init__(self, conversation: Conversation, interrupt: Callable[[], None]) -> None:
        self.asker = ModelAsker(conversation)
        self.dispatch = Dispatch(conversation, interrupt)
        self.compactor = Compactor(conversation, self.asker)
        self.turns = Turns()  # Empty until `begin` replaces it with the transcript's turns.
        self._conversation = conversation
        self._transcript = conversation.transcript
        self._hooks = conversation.hooks
        self._reported: set[str] = set()  # The last reply's calls whose results have been emitted.
        self._is_calling_tools = False  # From a reply's calls until their results have been read.
        self._steering: collections.deque[_Join] = collections.deque()

    def begin(self, prompt: Entry | None) -> None:
        """Start on the transcript's last prompt, which may have had turns in another process."""
        self.compactor.prompt, self.turns = prompt, self._transcript.turns
        self._reported = set(self.turns.last.results if self.turns.last else ())

    def steer(self, join: _Join) -> None:
        """If the prompt is calling tools, await `join` before the model is next asked."""
        if self._is_calling_tools:
            self._steering.append(join)

    async def compact_on_request(self, instructions: str, emit: Emit) -> Finish:
        """Carry out the command `/compact`."""
        has_compacted = await self.compactor.compact("manual", instructions or None, emit)
        await self.relay_hooks(emit)
        return Finish("completed", text="" if has_compacted else "There is nothing to compact.")

    async def take_steps(self, emit: Emit) -> Finish:
        """Take steps until the prompt ends. A deferred call is first decided on again."""
        max_turns = self._conversation.options.max_turns
        if self._transcript.waiting and self.turns.last:
            self._conversation.ledger.check()
            await self._run_calls(self.turns.last.open_calls, emit)
        while True:  # noqa: ASYNC913 - Every step waits, or leads to one that does.
            step = next_step(
                self._transcript, max_turns=max_turns, stop_reason=self._hooks.stop_reason
            )
            if isinstance(step, Finish):
                if step.kind == "refusal":
                    await self.asker.note_failure("refusal", str(step.error))
                return step
            self._conversation.ledger.check()
            match step:
                case AskModel() if self._steering:
                    await self._steering.popleft()(emit)
                case AskModel():
                    await self._ask_model(emit)
                case AskToFinish(notice):
                    self._transcript.add("notice", text=notice, unfinished=True)
                case RunCalls(calls):
                    await self._run_calls(calls, emit)
                case Compact():
                    await self.report_results(emit)
                    is_first = self.turns.fruitless < 2
                    if not await self.compactor.if_too_long(emit, keep_media=is_first):
                        return Finish(TOO_LONG, "The conversation is too long for the model.")
                case CheckAnswer(turn):
                    if (text := await self._accepted_answer(turn, emit)) is not None:
                        return Finish("completed", text=text)

    async def _run_calls(self, calls: list[ToolUse], emit: Emit) -> None:
        before, self._is_calling_tools = self._transcript.last_uuid, True
        await self.dispatch.run(calls)
        # The call was deferred again, which must store nothing, not even a hook's context.
        if self._transcript.last_uuid == before:
            self._hooks.for_model.clear()
        await self.report_results(emit)
        await self.relay_hooks(emit)
        self._is_calling_tools = False

    async def _ask_model(self, emit: Emit) -> None:
        """Get the model's next reply, store it and emit it."""
        reply = await self._next_reply(emit)
        blocks, malformed = read_reply(reply, self._transcript.call_ids)
        entry = self._transcript.add(
            "reply",
            content=as_json(blocks),
            malformed=malformed or None,
            model=reply.model or name_of_model(self.asker.model),
            id=reply.id,
            stop_reason=reply.stop_reason,
            stop_details=as_json(reply.stop_details),
            usage=as_json(reply.usage),
        )
        self._reported, self._is_calling_tools = set(), bool(call_ids(entry))
        await self._conversation.writer.try_flush()
        await emit(reports.of_reply(entry, self._conversation.session_id))
        await self._conversation.writer.flush()

    async def _next_reply(self, emit: Emit) -> ModelReply:
        """Ask the model, and compact the conversation if the request is too long for it."""
        conversation = self._conversation

        async def pass_on(event: dict[str, Any]) -> None:
            await emit(StreamEvent(new_id(), conversation.session_id, event))

        # A reply that the API paused must be continued with nothing after it.
        if self._transcript.entries[-1]["type"] != "reply":
            await conversation.catch_up()
        on_event = pass_on if conversation.options.include_partial_messages else None
        await self.compactor.if_nearly_full(emit)
        compactions = 0
        while True:
            await self.relay_hooks(emit)
            await self._conversation.writer.flush()
            try:
                return await self.asker.next_reply(on_event)
            except ModelError as error:
                if compactions == MAX_COMPACTIONS:
                    raise
                if error.kind != "too_long":
                    if reply := await self.compactor.reply_if_shorter(error, on_event, emit):
                        return reply
                    raise
                if not await self.compactor.if_too_long(emit, keep_media=not compactions):
                    raise
            compactions += 1

    async def report_results(self, emit: Emit) -> None:
        """Emit the last reply's results that have not been emitted yet.

        A call that still has no result, and was not deferred, gets one that says it was
        interrupted.
        """
        await self._conversation.emit.flush()
        if not (turn := self.turns.last):
            return
        self._transcript.close_open_calls(INTERRUPTED)
        if new := [c.id for c in turn.calls if c.id in turn.results and c.id not in self._reported]:
            self._reported.update(new)
            message = reports.of_results([turn.results[id] for id in new], self.dispatch.structured)
            self.dispatch.structured.clear()
            await emit(message)
            await self.relay_hooks(emit)

    async def _accepted_answer(self, turn: Turn, emit: Emit) -> str | None:
        """Check the answer against `output_format` and the `Stop` hooks.

        Returns the result's text, or `None` if a notice now asks the model for another answer.
        """
        text = turn.text
        if output_format := self._conversation.output_format:
            if (answer := turn.answer or await output_format.answer_in(text)) is None:
                self._transcript.add("notice", **output_format.reminder)
                return None
            text = answer
        hooks, is_active = self._hooks, self.turns.was_ever_objected_to
        await hooks.fire("Stop", stop_hook_active=is_active, last_assistant_message=text)
        if hooks.stop_reason is not None or self.turns.objections >= MAX_OBJECTIONS:
            hooks.for_model.clear()
        await self.relay_hooks(emit, is_objection=True)
        return None if turn.was_objected_to else text

    async def relay_hooks(self, emit: Emit, *, is_objection: bool = False) -> None:
        """Pass on what hooks have said: a notice to the model, and messages to the user."""
        for_model, for_user = self._hooks.take_remarks()
        if for_model:
            text = "\n\n".join(for_model)
            self._transcript.add("notice", text=text, objection=is_objection or None)
        for text in for_user:
            data = {"type": "system", "subtype": "informational", "content": text}
            await emit(SystemMessage("informational", data))
