"""This module decides whether a model's reply is complete, and extracts its text.

Answers and compaction summaries are both judged here. The model clients only translate each API's
stop reasons, and pass on any that they do not know. A stop reason that is not listed here never
counts as finished.
"""

import enum
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...models._history import OPENAI


class Ending(enum.Enum):
    """How a reply ended."""

    FINISHED = enum.auto()  # The reply is a complete answer, or makes calls.
    PAUSED = enum.auto()  # The API continues the reply if it is sent back unchanged.
    CUT_OFF = enum.auto()  # The reply reached `max_tokens`. The text so far is usable.
    WINDOW_FULL = enum.auto()
    REFUSED = enum.auto()
    UNUSABLE = enum.auto()  # The text is not used as an answer, and the calls do not run.


_ENDINGS = {
    # Only an application's own model gives no stop reason. The built-in clients retry instead.
    None: Ending.FINISHED,
    "end_turn": Ending.FINISHED,
    "stop_sequence": Ending.FINISHED,
    "tool_use": Ending.FINISHED,
    "pause_turn": Ending.PAUSED,
    "max_tokens": Ending.CUT_OFF,
    "model_context_window_exceeded": Ending.WINDOW_FULL,
    "refusal": Ending.REFUSED,
}

# What the model is told after a reply that was not finished.
GO_ON = (
    "Your reply was cut off at the limit on its length. Go on from exactly where it stopped. "
    "What you write is joined to it with nothing between, so repeat nothing, add no preface, "
    "and begin with a space or a line break if one belongs there."
)
START_AGAIN = "Your last reply was not finished, and has been discarded. Give it again, whole."


def ending_of(stop_reason: str | None, content: Sequence[Mapping[str, Any]]) -> Ending:
    """Classify a reply by its stop reason and its content."""
    ending = _ENDINGS.get(stop_reason, Ending.UNUSABLE)
    if ending is Ending.FINISHED and not any(b.get("type") == "tool_use" for b in content):
        only_commentary = any(map(_is_commentary, content)) and not answer_text(content)
        # The reply announces a call and contains none.
        if stop_reason == "tool_use" or only_commentary:
            return Ending.UNUSABLE
    return ending


def answer_text(content: Sequence[Mapping[str, Any]]) -> str:
    """Return a reply's text, without the parts that the Responses API marks as commentary."""
    passages: list[str] = []
    for is_text, group in itertools.groupby(content, lambda block: block.get("type") == "text"):
        blocks = [block for block in group if is_text and not _is_commentary(block)]
        texts = [str(block.get("text") or "") for block in blocks]
        # A citation splits the text where the cited words begin and end, even within a sentence.
        passages += ["".join(texts)] if any(b.get("citations") for b in blocks) else texts
    return "\n".join(passage for passage in passages if passage.strip())


def _is_commentary(block: Mapping[str, Any]) -> bool:
    return bool(block.get(OPENAI, {}).get("item", {}).get("phase") == "commentary")
