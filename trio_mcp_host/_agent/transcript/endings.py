"""Whether a model's output is complete, and what its text is. Answers and summaries both ask here.

The stream readers only translate each API's reason for stopping. They pass on one that they do not
know, and a reason that is not listed here never counts as finished.
"""

import enum
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...models._history import OPENAI


class Ending(enum.Enum):
    FINISHED = enum.auto()  # With an answer, or with calls.
    PAUSED = enum.auto()  # The API goes on when it is sent the reply as it is.
    CUT_OFF = enum.auto()  # Sound as far as it goes.
    WINDOW_FULL = enum.auto()
    REFUSED = enum.auto()
    UNUSABLE = enum.auto()  # Its text is no answer, and its calls do not run.


_ENDINGS = {
    None: Ending.FINISHED,  # Only from an application's own model. Our clients try again.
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
    ending = _ENDINGS.get(stop_reason, Ending.UNUSABLE)
    if ending is Ending.FINISHED and not any(b.get("type") == "tool_use" for b in content):
        only_commentary = any(map(_is_commentary, content)) and not answer_text(content)
        if stop_reason == "tool_use" or only_commentary:  # The server has lost a call.
            return Ending.UNUSABLE
    return ending


def answer_text(content: Sequence[Mapping[str, Any]]) -> str:
    """A reply's text, without what the model has marked as commentary on its work."""
    passages: list[str] = []
    for is_text, group in itertools.groupby(content, lambda block: block.get("type") == "text"):
        blocks = [block for block in group if is_text and not _is_commentary(block)]
        texts = [str(block.get("text") or "") for block in blocks]
        # A citation splits the text where the cited words begin and end, even within a sentence.
        passages += ["".join(texts)] if any(b.get("citations") for b in blocks) else texts
    return "\n".join(passage for passage in passages if passage.strip())


def _is_commentary(block: Mapping[str, Any]) -> bool:
    return bool(block.get(OPENAI, {}).get("item", {}).get("phase") == "commentary")
