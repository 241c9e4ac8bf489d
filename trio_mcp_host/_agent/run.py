"""This module takes one prompt from its `init` message to its `ResultMessage`.

A `Run` shows the prompt to the hooks, adds it to the transcript and lets the `Loop` take its steps.
However the loop ends, the run leaves the transcript valid for the next prompt and stores it.
"""

import contextvars
import json
from collections.abc import Container
from functools import partial

import trio

from .. import _telemetry as telemetry
from .._context import values_of
from .._errors import ModelError, SessionStoreError
from .._json import as_json
from .._tools.content import Block, text_block, text_of
from . import reports
from .conversation import Conversation
from .cost import OverBudget
from .dispatch import Unavailable
from .handoff import Outbox
from .loop import INTERRUPTED, Loop
from .messages import Emit, ResultMessage, SystemMessage
from .model.asking import REFUSED
from .model.compaction import read_command
from .prompts import UserPrompt
from .stores.journal import Writer
from .tracing import traced_prompt
from .transcript.entries import Entry, new_id
from .transcript.render import revised
from .transcript.steps import DEFERRED, Finish

# The `subtype` for each `terminal_reason` that is a limit of the application's.
_LIMITS = {
    "max_turns": "error_max_turns",
    "budget_exhausted": "error_max_budget_usd",
    "structured_output_retry_exhausted": "error_max_structured_output_retries",
}


class Run:
    """One prompt. With `None` as `prompt`, it continues the prompt whose call was deferred."""

    def __init__(self, conversation: Conversation, prompt: UserPrompt | None) -> None:
        # The sender's context variables, under which a client runs this prompt.
        self.context = contextvars.copy_context()
        # Whether this message has joined an earlier prompt, and so needs no run of its own.
        self.has_joined = False
        self._conversation = conversation
        self._transcript = conversation.transcript
        self._hooks = conversation.hooks
        self._prompt = prompt.blocks if prompt else []
        is_verbatim = not prompt or prompt.is_verbatim or conversation.options.verbatim_prompts
        # The text after `/compact`, or `None` if the prompt is not that command.
        self._instructions = None if is_verbatim else read_command(self._prompt)
        # The parent span is taken now, since a client runs the prompt later in another task.
        self._asked_in = telemetry.current_context()
        self._scope = trio.CancelScope()
        # Skills are listed before `_scope` is entered, so an interrupt needs this scope too.
        self._listing_skills = trio.CancelScope()
        self._loop = Loop(conversation, self.interrupt)
        self._writer = Writer(conversation.journal)

    def stop(self) -> None:
        """Cancel the prompt's work. `to_result` still returns, with the reason `aborted`."""
        self._listing_skills.cancel()
        self._scope.cancel()

    def interrupt(self) -> None:
        """Like `stop`, and also shorten the wait for the store."""
        self.stop()
        self._writer.hurry()

    def steer(self, later: "Run") -> None:
        """If this prompt is calling tools, have the message of `later` join its next turn.

        If there is no next turn, `later.has_joined` stays false.
        """
        if later._prompt and later._instructions is None:
            self._loop.steer(partial(self._join, later))

    async def to_result(self, emit: Emit) -> ResultMessage:
        """Run the prompt and return its result. Every earlier message goes to `emit`."""
        return await traced_prompt(self._conversation, self._asked_in, lambda: self._run(emit))

    async def _run(self, emit: Emit) -> ResultMessage:
        """Take the prompt to its end, and store its last entries even if it is cancelled."""
        began = trio.current_time()
        self._conversation.writer = self._writer
        self._conversation.web.asker = self._loop.asker
        self._conversation.emit = Outbox(emit)
        self._conversation.interrupt = self.interrupt
        self._conversation.permission_denials = self._loop.dispatch.denials
        try:
            finish = await self._to_finish(emit)
        except BaseException:
            # If this run has had no turn, any open call belongs to another process.
            if self._loop.turns.last:
                self._transcript.close_open_calls(INTERRUPTED)
            await self._store_last(in_haste=True)
            raise
        await self._store_last(in_haste=False)
        if self._writer.failure:
            finish = Finish("store_error", str(self._writer.failure))
        return self._result(finish, began)

    async def _store_last(self, *, in_haste: bool) -> None:
        """Store the cost and any unwritten entries. `in_haste` is for a run that is cancelled."""
        self._transcript.record_spent()
        await (self._writer.finish_in_haste() if in_haste else self._writer.finish())

    async def _to_finish(self, emit: Emit) -> Finish:
        """Emit `init`, run the prompt, and turn each expected failure into a `Finish`."""
        with self._listing_skills:
            await self._conversation.refresh_skills()
        # An empty stream that finds no deferred call must store nothing.
        if self._prompt or self._transcript.waiting:
            await self._conversation.catch_up()
        init = await self._conversation.init_message()
        earlier = {e["uuid"] for e in self._transcript.since_reply() if e["type"] == "prompt"}
        finish = Finish("aborted", "The prompt was interrupted.")
        with self._scope:
            self._hooks.reset()
            blocked = await self._submit() if self._prompt else self._take_up_waiting()
            await self._writer.try_flush(verify=True)
            await emit(init)
            try:
                await self._writer.flush()
                if blocked:
                    await self._loop.relay_hooks(emit)
                    finish = blocked
                elif self._instructions is not None:
                    finish = await self._loop.compact_on_request(self._instructions, emit)
                else:
                    finish = await self._take_steps(emit)
            except ModelError as error:
                finish = Finish("api_error", str(error), status=error.status, kind=error.kind)
            except SessionStoreError as error:
                finish = Finish("store_error", str(error))
            except Unavailable as error:
                finish = Finish("tool_deferred_unavailable", str(error))
            except OverBudget as error:
                finish = Finish("budget_exhausted", str(error))
        await self._loop.report_results(emit)
        # A prompt that the model or its API would not take must not be sent again.
        failed_at_once = finish.error and finish.reason != "aborted" and not self._loop.turns.count
        if (prompt := self._loop.compactor.prompt) and (finish.kind == "refusal" or failed_at_once):
            self._withdraw(prompt, earlier if finish.kind in REFUSED else ())
        if finish.kind in REFUSED:
            for entry in [e for e in self._transcript.since_reply() if e.get("joined")]:
                self._withdraw(entry, ())
        return finish

    async def _take_steps(self, emit: Emit) -> Finish:
        """Run the loop. A subagent overrides this to load its skills first."""
        return await self._loop.take_steps(emit)

    async def _submit(self) -> Finish | None:
        """Show the prompt to the hooks, and add it to the transcript unless it is a command.

        Returns a `Finish` if the prompt goes no further. A new prompt declines a deferred call.
        """
        self._conversation.prompt_id = new_id()
        blocked, context = await self._show_to_hooks(self._prompt)
        if blocked:
            return Finish("hook_stopped", text=blocked)
        self._transcript.withdraw_reminders()
        if self._instructions is not None:
            return DEFERRED if self._transcript.waiting else None
        if self._transcript.waiting:
            self._transcript.decline_waiting()
            await self._conversation.catch_up()
        entry = self._transcript.add("prompt", content=self._prompt, context=context)
        self._loop.begin(entry)
        return None

    async def _show_to_hooks(self, prompt: list[Block]) -> tuple[str | None, str | None]:
        """Fire `UserPromptSubmit`. Returns the reason for a block, and the context to add."""
        said = await self._hooks.fire("UserPromptSubmit", prompt=text_of(prompt))
        context, self._hooks.for_model = "\n\n".join(self._hooks.for_model), []
        if said.decision != "deny" and self._hooks.stop_reason is None:
            return None, context or None
        reason = said.reason or self._hooks.stop_reason
        event = self._hooks.event_for("UserPromptSubmit")
        return f"A {event} hook blocked the prompt{f': {reason}' if reason else '.'}", None

    def _take_up_waiting(self) -> Finish | None:
        """Continue the prompt whose call was deferred. Returns a `Finish` if there is none."""
        transcript = self._transcript
        if not (transcript.waiting and transcript.turns.last):
            error = "No call is waiting for an answer: it has been decided, or none was deferred."
            return Finish("nothing_deferred", error)
        self._conversation.prompt_id = self._conversation.prompt_id or new_id()
        prompts = [e for e in transcript.entries if e["type"] == "prompt" and not e.get("joined")]
        self._loop.begin(prompts[-1] if prompts else None)
        return None

    async def _join(self, later: "Run", emit: Emit) -> None:
        """Add the message of `later` to this prompt, if the hooks allow it."""
        with values_of(later.context):
            blocked, context = await self._show_to_hooks(later._prompt)
        later.has_joined = True
        if blocked:
            self._hooks.for_user.append(blocked)
        else:
            self._transcript.add("prompt", content=later._prompt, context=context, joined=True)
        # Post the message before the next wait, so that the sender hears of it even if the prompt
        # ends during that wait.
        data = {"type": "system", "subtype": "steering", "content": as_json(later._prompt)}
        self._conversation.emit.post(SystemMessage("steering", data | {"blocked": bool(blocked)}))
        await self._writer.flush()
        await self._conversation.emit.flush()
        await self._loop.relay_hooks(emit)

    def _withdraw(self, prompt: Entry, earlier: Container[str]) -> None:
        """Leave a refused prompt out of later requests, which it would get refused too.

        If the prompt has had replies, they and their results stay, and a note takes its place.
        `earlier` has the ids of prompts that were interrupted before any reply. They were sent in
        the same request, so they are left out too.
        """
        unanswered = any(e["uuid"] == prompt["uuid"] for e in self._transcript.since_reply())
        content = [] if unanswered else [text_block("[A prompt was left out: it was refused.]")]
        entries = revised(self._transcript.entries)
        replace: dict[str, list[Block]] = {
            e["uuid"]: [] for e in entries if e["uuid"] in earlier and e["content"]
        }
        replace[prompt["uuid"]] = content
        self._transcript.add("revision", reason="prompt", replace=replace)

    def _result(self, finish: Finish, began: float) -> ResultMessage:
        """Build the message that ends a prompt, from how it finished and what it used."""
        conversation, last = self._conversation, self._loop.turns.last
        failed = _LIMITS.get(finish.reason, "error_during_execution")
        is_structured = conversation.output_format and last and finish.reason == "completed"
        waiting = None if finish.reason == "store_error" else self._transcript.waiting
        stop_reason = last.stop_reason if last else None
        return ResultMessage(
            subtype=failed if finish.error else "success",
            duration_ms=round((trio.current_time() - began) * 1000),
            duration_api_ms=round(self._loop.asker.api_time * 1000),
            is_error=bool(finish.error),
            num_turns=self._loop.turns.count,
            session_id=conversation.session_id,
            stop_reason=finish.reason if finish.reason.startswith(DEFERRED.reason) else stop_reason,
            usage=dict(self._loop.asker.usage),
            total_cost_usd=conversation.ledger.total,
            model_usage=conversation.ledger.model_usage,
            result=None if finish.reason in _LIMITS else finish.error or finish.text,
            structured_output=json.loads(finish.text) if is_structured else None,
            permission_denials=self._loop.dispatch.denials,
            deferred_tool_use=reports.deferred_tool_use(waiting),
            errors=[finish.error] if finish.error else None,
            api_error_status=finish.status,
            uuid=new_id(),
            terminal_reason=finish.reason,
        )
