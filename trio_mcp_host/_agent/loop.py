"""The agent loop: model, tools, model, until the model has nothing more to call.

It is a plain coroutine that hands each message to `emit`, and not a generator, because a generator
must not yield from inside a nursery or a cancel scope.
"""

import copy
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import attrs
import trio

from .. import _telemetry as telemetry
from .._calls.hooks import text_of
from .._errors import ModelError, SessionStoreError
from .._tools.content import Block, text_block
from ..models import ModelReply
from . import builtins
from .conversation import Conversation, name_of_model
from .dispatch import Dispatch
from .messages import (
    AssistantMessage,
    ContentBlock,
    Emit,
    ResultMessage,
    StreamEvent,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserMessage,
)
from .model.asking import REFUSED, Asker
from .model.compaction import Compactor, read_command
from .model.cost import OverBudget
from .stores.journal import Writer
from .tool_use import Outcome, ToolUse, read_reply
from .tracing import traced_prompt
from .transcript.entries import Entry, copied, new_id
from .transcript.render import revised

MAX_FRUITLESS_TURNS = 5  # In a row, in which the model made no call that could be read.
MAX_OBJECTIONS = 8  # In a row, by `Stop` hooks, with no call in between.
MAX_COMPACTIONS = 3  # For one request. Each keeps less than the one before.

# The `subtype` for each `terminal_reason` that is a limit of the application's.
_LIMITS = {
    "max_turns": "error_max_turns",
    "budget_exhausted": "error_max_budget_usd",
    "structured_output_retry_exhausted": "error_max_structured_output_retries",
}


@attrs.frozen
class _Ending:
    reason: str
    error: str | None = None
    status: int | None = None
    kind: str | None = None  # Of the model's error.


class Run:
    """One prompt, from `init` to its result."""

    def __init__(self, conversation: Conversation, prompt: Sequence[Block]) -> None:
        self._conversation = conversation
        self._transcript = conversation.transcript
        self._hooks = conversation.hooks
        self._prompt = prompt
        self._asked_in = telemetry.current_context()  # A client runs it later, in its own task.
        self._scope = trio.CancelScope()
        self._asker = Asker(conversation)
        self._dispatch = Dispatch(conversation.toolbox, self.interrupt, self._record)
        self._compactor = Compactor(conversation, self._asker)
        self._attempts = (
            conversation.output_format.attempts() if conversation.output_format else None
        )
        self._writer = Writer(conversation.journal)
        self._unanswered: list[ToolUse] = []
        self._outcomes: dict[str, Outcome] = {}
        self._turns = 0
        self._objections: int | None = None  # Until a `Stop` hook has made one.
        self._text = ""
        self._stop_reason: str | None = None

    def interrupt(self) -> None:
        self._scope.cancel()
        self._writer.hurry()

    async def to_result(self, emit: Emit) -> ResultMessage:
        """Emit every message but the result."""
        return await traced_prompt(self._conversation, self._asked_in, lambda: self._run(emit))

    async def _run(self, emit: Emit) -> ResultMessage:
        began = trio.current_time()
        try:
            ending = await self._to_ending(emit)
        except BaseException:
            self._close_calls()
            await self._writer.finish_in_haste()
            raise
        await self._writer.finish()
        if self._writer.failure:
            ending = _Ending("store_error", str(self._writer.failure))
        return self._result(ending, began)

    async def _to_ending(self, emit: Emit) -> _Ending:
        await self._conversation.catch_up()
        init = await self._conversation.init_message()
        instructions = read_command(self._prompt)
        earlier = {e["uuid"] for e in self._transcript.since_reply() if e["type"] == "prompt"}
        prompt, ending = None, _Ending("aborted", "The prompt was interrupted.")
        with self._scope:
            self._hooks.reset()
            if instructions is None:
                prompt = self._compactor.prompt = await self._submit()
            await self._writer.try_flush(verify=True)
            await emit(init)
            try:
                await self._writer.flush()
                if instructions is not None:
                    ending = await self._compact(instructions, emit)
                elif prompt:
                    ending = await self._loop(emit)
                else:
                    await self._relay_hooks(emit)
                    ending = _Ending("hook_stopped")
            except ModelError as error:
                ending = _Ending("api_error", str(error), error.status, error.kind)
            except SessionStoreError as error:
                ending = _Ending("store_error", str(error))
            except OverBudget as error:
                ending = _Ending("budget_exhausted", str(error))
        if self._unanswered:
            await emit(self._answer_calls())
            await self._relay_hooks(emit)
        failed_at_once = ending.error and ending.reason != "aborted" and not self._turns
        if prompt and (ending.kind == "refusal" or failed_at_once):
            self._withdraw(prompt, earlier if ending.kind in REFUSED else ())
        return ending

    async def _compact(self, instructions: str, emit: Emit) -> _Ending:
        if not await self._compactor.compact("manual", instructions or None, emit):
            self._text = "There is nothing to compact."
        await self._relay_hooks(emit)
        return _Ending("completed")

    async def _submit(self) -> Entry | None:
        """Add the prompt to the transcript, unless a hook turns it away."""
        self._conversation.prompt_id = new_id()
        said = await self._hooks.fire("UserPromptSubmit", prompt=text_of(self._prompt))
        context, self._hooks.for_model = "\n\n".join(self._hooks.for_model), []
        if said.decision != "deny" and self._hooks.stop_reason is None:
            return self._transcript.add("prompt", content=self._prompt, context=context or None)
        reason = said.reason or self._hooks.stop_reason
        self._text = f"A UserPromptSubmit hook blocked the prompt{f': {reason}' if reason else '.'}"
        return None

    async def _relay_hooks(self, emit: Emit) -> None:
        """Pass on what hooks have had to say to the model, and to the user."""
        for_model, for_user = self._hooks.take_remarks()
        if for_model:
            self._transcript.add("notice", text="\n\n".join(for_model))
        for text in for_user:
            data = {"type": "system", "subtype": "informational", "content": text}
            await emit(SystemMessage("informational", data))

    async def _may_stop(self, emit: Emit) -> bool:
        """Whether the `Stop` hooks let the model's reply be its last."""
        active = self._objections is not None
        await self._hooks.fire("Stop", stop_hook_active=active, last_assistant_message=self._text)
        objections = (self._objections or 0) + 1
        if self._hooks.stop_reason is not None or objections > MAX_OBJECTIONS:
            self._hooks.for_model.clear()
        goes_on = bool(self._hooks.for_model)
        self._objections = objections
        await self._relay_hooks(emit)
        return not goes_on

    def _withdraw(self, prompt: Entry, earlier: Container[str]) -> None:
        """A prompt that was not taken would spoil later ones too. The results of its calls stay.

        `earlier` are prompts that were cut short before any reply, and so went along with it.
        """
        unanswered = any(e["uuid"] == prompt["uuid"] for e in self._transcript.since_reply())
        content = [] if unanswered else [text_block("[A prompt was left out: it was refused.]")]
        entries = revised(self._transcript.entries)
        replace: dict[str, list[Block]] = {
            e["uuid"]: [] for e in entries if e["uuid"] in earlier and e["content"]
        }
        replace[prompt["uuid"]] = content
        self._transcript.add("revision", reason="prompt", replace=replace)

    def _result(self, ending: _Ending, began: float) -> ResultMessage:
        failed = _LIMITS.get(ending.reason, "error_during_execution")
        ledger = self._conversation.ledger
        answered = self._attempts if ending.reason == "completed" else None
        return ResultMessage(
            subtype=failed if ending.error else "success",
            duration_ms=round((trio.current_time() - began) * 1000),
            duration_api_ms=round(self._asker.api_time * 1000),
            is_error=bool(ending.error),
            num_turns=self._turns,
            session_id=self._conversation.session_id,
            stop_reason=self._stop_reason,
            usage=dict(self._asker.usage),
            total_cost_usd=ledger.total,
            model_usage=ledger.model_usage,
            result=None if ending.reason in _LIMITS else ending.error or self._text,
            structured_output=answered.answer if answered else None,
            permission_denials=self._dispatch.denials,
            errors=[ending.error] if ending.error else None,
            api_error_status=ending.status,
            uuid=new_id(),
            terminal_reason=ending.reason,
        )

    async def _loop(self, emit: Emit) -> _Ending:
        fruitless = 0
        while True:
            reply = await self._ask_model(emit)
            message = self._add_reply(reply)
            await self._writer.try_flush()
            await emit(message)
            # No call runs that a resumed conversation would not know of.
            await self._writer.flush()
            calls = self._unanswered
            if ending := await self._failure_in(reply):
                return ending
            self._conversation.ledger.check()
            if reply.stop_reason == "model_context_window_exceeded":
                if calls:
                    await emit(self._answer_calls())
                if not await self._compactor.if_too_long(emit):
                    return _Ending(reply.stop_reason, "The conversation is too long for the model.")
            elif calls:
                await self._run_calls(calls)
                await emit(self._answer_calls())
                await self._relay_hooks(emit)
            if await self._is_answered(reply, calls):
                if await self._may_stop(emit):
                    return _Ending("completed")
            elif calls:
                self._objections = self._objections and 0
            if self._attempts and (failure := self._attempts.failure):
                return _Ending("structured_output_retry_exhausted", failure)
            if self._hooks.stop_reason is not None:
                self._text = self._hooks.stop_reason
                return _Ending("hook_stopped")
            if self._turns == self._conversation.options.max_turns:
                return _Ending(
                    "max_turns", f"Reached the limit of {self._turns} turns (max_turns)."
                )
            sent_back = self._objections and reply.stop_reason != "pause_turn"
            fruitless = 0 if sent_back or any(c.input is not None for c in calls) else fruitless + 1
            if fruitless == MAX_FRUITLESS_TURNS:
                error = f"The model's replies were cut off or malformed {fruitless} times in a row."
                return _Ending("model_error", error)

    async def _run_calls(self, calls: Sequence[ToolUse]) -> None:
        if self._attempts:
            self._attempts.accepted = False  # A `Stop` hook may have sent an answer back.
            for call in calls:
                if call.name == builtins.STRUCTURED_OUTPUT:
                    await self._record(call, await self._attempts.take_call(call))
        await self._dispatch.run([call for call in calls if call.id not in self._outcomes])

    async def _is_answered(self, reply: ModelReply, calls: Sequence[ToolUse]) -> bool:
        """Whether the model has finished, and in the format that was asked for."""
        if reply.stop_reason == "model_context_window_exceeded":
            return False
        has_stopped = not calls and reply.stop_reason != "pause_turn"
        if self._attempts is None:
            return has_stopped
        if has_stopped and (reminder := await self._attempts.take_text(self._text)):
            self._transcript.add("notice", text=reminder)
            return False
        if (calls or has_stopped) and self._attempts.accepted:
            self._text = self._attempts.text
            return True
        return False

    async def _ask_model(self, emit: Emit) -> ModelReply:
        conversation = self._conversation

        async def pass_on(event: dict[str, Any]) -> None:
            await emit(StreamEvent(new_id(), conversation.session_id, event))

        if self._transcript.entries[-1]["type"] != "reply":  # A paused turn goes on as it is.
            await conversation.catch_up()
        on_event = pass_on if conversation.options.include_partial_messages else None
        await self._compactor.if_nearly_full(emit)
        compactions = 0
        while True:
            await self._relay_hooks(emit)
            await self._writer.flush()
            try:
                return await self._asker.next_reply(on_event)
            except ModelError as error:
                may_compact = error.kind == "too_long" and compactions < MAX_COMPACTIONS
                if not (may_compact and await self._compactor.if_too_long(emit)):
                    raise
            compactions += 1

    async def _failure_in(self, reply: ModelReply) -> _Ending | None:
        if reply.stop_reason == "refusal":
            details = reply.stop_details or {}
            why = ": ".join(str(details[k]) for k in ("category", "explanation") if details.get(k))
            error = f"The model refused to go on{f' ({why})' if why else ''}."
            await self._asker.note_failure("refusal", error)
            return _Ending("refusal", error, kind="refusal")
        if reply.stop_reason == "max_tokens" and not (self._text or self._unanswered):
            error = "The model used up max_tokens before it answered; raise that, or lower effort."
            return _Ending("model_error", error)
        return None

    def _add_reply(self, reply: ModelReply) -> AssistantMessage:
        blocks, self._unanswered = read_reply(reply, self._transcript.call_ids)
        entry = self._transcript.add(
            "reply",
            content=copied(blocks),
            model=reply.model or name_of_model(self._asker.model),
            id=reply.id,
            stop_reason=reply.stop_reason,
            stop_details=copied(reply.stop_details),
            usage=copied(reply.usage),
        )
        calls = {call.id: call for call in self._unanswered}
        content = [public for block in blocks if (public := _public_block(block, calls))]
        self._turns += 1
        self._stop_reason = reply.stop_reason
        self._text = "\n".join(block.text for block in content if isinstance(block, TextBlock))
        return AssistantMessage(
            content=content,
            model=entry["model"],
            usage=dict(reply.usage),
            message_id=reply.id,
            stop_reason=reply.stop_reason,
            session_id=self._conversation.session_id,
            uuid=entry["uuid"],
        )

    async def _record(self, call: ToolUse, outcome: Outcome) -> None:
        self._add_result(call, outcome)
        await self._writer.try_flush()
        if self._writer.failure:  # Another process may have taken over, and make the calls anew.
            self._dispatch.halted = True

    def _add_result(self, call: ToolUse, outcome: Outcome) -> None:
        self._outcomes[call.id] = outcome
        self._conversation.toolbox.add_result(call, outcome)

    def _close_calls(self) -> None:
        for call in self._unanswered:
            if call.id not in self._outcomes:
                self._add_result(call, self._dispatch.outcome_of(call))

    def _answer_calls(self) -> UserMessage:
        self._close_calls()
        answered = [(call, self._outcomes.pop(call.id)) for call in self._unanswered]
        self._unanswered = []
        blocks, details = zip(*itertools.starmap(_public_result, answered), strict=True)
        detail = details[0] if len(details) == 1 else list(details)
        return UserMessage(list(blocks), new_id(), tool_use_result=detail)


def _public_result(call: ToolUse, outcome: Outcome) -> tuple[ToolResultBlock, object]:
    """A result's block and its `tool_use_result`."""
    content = copy.deepcopy(outcome.blocks)
    if outcome.is_error and all(block["type"] == "text" for block in content):
        text = "\n".join(block["text"] for block in content)
        return ToolResultBlock(call.id, text, is_error=True), f"Error: {text}"
    block = ToolResultBlock(call.id, content, outcome.is_error or None)
    if outcome.structured is None:
        return block, content
    return block, {"content": content, "structuredContent": outcome.structured}


def _public_block(block: Mapping[str, Any], calls: Mapping[str, ToolUse]) -> ContentBlock | None:
    """A copy, so that the application cannot change a call by accident."""
    match block.get("type"):
        case "text" if str(block.get("text") or "").strip():
            return TextBlock(block["text"])
        case "thinking":
            return ThinkingBlock(block.get("thinking", ""), block.get("signature", ""))
        case "tool_use":
            call = calls[block["id"]]
            return ToolUseBlock(call.id, call.name, copy.deepcopy(call.input or {}))
    return None
