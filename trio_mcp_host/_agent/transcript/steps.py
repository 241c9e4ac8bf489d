"""This module decides what the agent loop does next.

The decision depends on the transcript and not on any state in the loop, so a conversation that is
resumed in another process continues the same way. Each step appends entries, and the loop then
calls `next_step` again.
"""

from typing import TypeAlias

import attrs

from .calls import ToolUse
from .endings import GO_ON, START_AGAIN, Ending
from .entries import Transcript
from .turns import Turn

# Limits on the counts in `Turns`: `fruitless`, `faults` and `unfinished`.
MAX_FRUITLESS_TURNS = 5
MAX_FAULTY_ANSWERS = 5
MAX_REQUESTS_TO_FINISH = 3

TOO_LONG = "model_context_window_exceeded"


@attrs.frozen
class AskModel:
    """Send the next request to the model."""


@attrs.frozen
class AskToFinish:
    """Add a notice with this text, which asks the model to finish an incomplete reply."""

    text: str


@attrs.frozen
class RunCalls:
    """Run these calls, which have no result yet."""

    calls: list[ToolUse]


@attrs.frozen
class Compact:
    """Compact the conversation, because the model's window filled up in the middle of a reply."""


@attrs.frozen
class CheckAnswer:
    """Check the finished answer. `output_format` or a `Stop` hook may still reject it."""

    turn: Turn


@attrs.frozen
class Finish:
    """End the prompt. The fields go into its `ResultMessage`."""

    reason: str  # The result's `terminal_reason`.
    error: str | None = None
    text: str = attrs.field(default="", kw_only=True)
    status: int | None = attrs.field(default=None, kw_only=True)  # The model API's HTTP status.
    kind: str | None = attrs.field(default=None, kw_only=True)  # The `ModelError.kind`.


DEFERRED = Finish("tool_deferred")

Step: TypeAlias = AskModel | AskToFinish | RunCalls | Compact | CheckAnswer | Finish


def next_step(
    transcript: Transcript, *, max_turns: int | None = None, stop_reason: str | None = None
) -> Step:
    """Return the next step. `stop_reason` is given if a hook has asked to end the prompt."""
    turns = transcript.turns
    if transcript.waiting:
        return DEFERRED
    if (turn := turns.last) is None:
        return AskModel()
    if step := _failure_in(turn) or _unfinished_part_of(turn):
        return step
    if turn.answer is None and len(turns.faults) >= MAX_FAULTY_ANSWERS:
        error = f"No answer fitted output_format in {MAX_FAULTY_ANSWERS} attempts"
        return Finish("structured_output_retry_exhausted", f"{error}: {turns.faults[-1]}")
    if stop_reason is not None:
        return Finish("hook_stopped", text=stop_reason)
    if max_turns is not None and turns.count >= max_turns:
        return Finish("max_turns", f"Reached the limit of {max_turns} turns (max_turns).")
    if turns.unfinished > MAX_REQUESTS_TO_FINISH:
        error = f"The model's answer was cut off or unfinished {turns.unfinished} times in a row"
        return Finish("model_error", f"{error} (stop_reason {turn.stop_reason!r}).")
    if turns.fruitless >= MAX_FRUITLESS_TURNS:
        error = f"The model's replies were cut off or malformed {turns.fruitless} times in a row."
        return Finish("model_error", error)
    if turn.is_unfinished and not turn.was_asked_to_finish:
        return AskToFinish(GO_ON if turn.can_be_continued else START_AGAIN)
    return AskModel()


def _failure_in(turn: Turn) -> Finish | None:
    """Return the step that ends the prompt, if the reply leaves no way to continue."""
    if turn.ending is Ending.REFUSED:
        details = turn.reply.get("stop_details", {})
        why = ": ".join(str(details[k]) for k in ("category", "explanation") if details.get(k))
        error = f"The model refused to go on{f' ({why})' if why else ''}."
        return Finish("refusal", error, kind="refusal")
    if turn.ending is Ending.CUT_OFF and not (turn.text or turn.calls):
        error = "The model used up max_tokens before it answered; raise that, or lower effort."
        return Finish("model_error", error)
    return None


def _unfinished_part_of(turn: Turn) -> Step | None:
    """Return the work that remains of this turn, or `None` if nothing remains."""
    if turn.ending is Ending.WINDOW_FULL:
        return None if turn.was_compacted else Compact()
    if calls := turn.open_calls:
        return RunCalls(calls)
    has_finished = turn.answer is not None or (turn.ending is Ending.FINISHED and not turn.calls)
    if has_finished and not (turn.was_reminded or turn.was_objected_to):
        return CheckAnswer(turn)
    return None
