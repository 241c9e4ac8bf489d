"""This module tracks the progress of one prompt, from the transcript's entries."""

import collections
from collections.abc import Mapping
from typing import Any

import attrs

from .calls import ToolUse, calls_in
from .endings import Ending, answer_text, ending_of

MAX_LISTED = 20  # How many of an interrupted program's calls the model is shown.


@attrs.define
class Turn:
    """One reply of the model, and what has happened since.

    Attributes:
        reply: The `reply` entry.
        calls: The tool calls in the reply.
        ending: How the reply ended.
        earlier_text: The text of the earlier replies that were cut off, which this one continues.
        begun: The ids of the calls that may have run.
        begun_within: For each call that makes calls of its own, such as a subagent or a program,
            how many inner calls it has begun of each tool.
        last_within: For each program, its latest inner calls with the start of their arguments.
        results: The `result` entries so far, by the call's id.
        answer: The JSON that the model gave for `output_format`, if it was valid.
        was_reminded: Whether the model has since been told to answer in that format.
        was_objected_to: Whether a `Stop` hook has rejected the answer.
        was_compacted: Whether the conversation has been compacted since.
        was_asked_to_finish: Whether the model has since been told to finish the reply.
    """

    reply: Mapping[str, Any]
    calls: list[ToolUse]
    ending: Ending
    earlier_text: str = ""
    begun: set[str] = attrs.field(factory=set)
    begun_within: dict[str, collections.Counter[str]] = attrs.field(factory=dict)
    last_within: dict[str, list[str]] = attrs.field(factory=dict)
    results: dict[str, Mapping[str, Any]] = attrs.field(factory=dict)
    answer: str | None = None
    was_reminded: bool = False
    was_objected_to: bool = False
    was_compacted: bool = False
    was_asked_to_finish: bool = False

    @property
    def stop_reason(self) -> str | None:
        return self.reply.get("stop_reason")

    @property
    def text(self) -> str:
        return self.earlier_text + answer_text(self.reply["content"])

    @property
    def is_unfinished(self) -> bool:
        """Whether the model needs a notice to finish. A reply with calls gets results instead."""
        return not self.calls and self.ending not in (Ending.FINISHED, Ending.PAUSED)

    @property
    def can_be_continued(self) -> bool:
        """Whether the next reply can continue this one's text, instead of starting again.

        It cannot after a compaction, because the model no longer sees the text.
        """
        is_part = self.ending is Ending.CUT_OFF or (
            self.ending is Ending.PAUSED and bool(self.earlier_text)
        )
        return is_part and not (self.calls or self.was_compacted)

    @property
    def open_calls(self) -> list[ToolUse]:
        return [call for call in self.calls if call.id not in self.results]

    def effects_of(self, id: str) -> str:
        """Describe the inner calls that this call began: "" or text that starts with a space."""
        counts = self.begun_within.get(id, collections.Counter())
        names = ", ".join(f"{name} ({n} times)" if n > 1 else name for name, n in counts.items())
        text = f" These calls within it may have run: {names}." if names else ""
        if last := self.last_within.get(id):
            text += "\n".join([" The last to begin, in order:", *last])
        return text


@attrs.define
class Turns:
    """The turns since the last prompt. A compaction does not reset these counts.

    Attributes:
        count: How many replies the prompt has had.
        last: The latest turn.
        fruitless: How many replies in a row have had no call with readable arguments.
        unfinished: How many replies in a row were incomplete and had no call.
        objections: How many answers `Stop` hooks have rejected, with no call in between.
        was_ever_objected_to: Whether a `Stop` hook has rejected any answer to this prompt.
        faults: What was wrong with each answer that did not fit `output_format`.
    """

    count: int = 0
    last: Turn | None = None
    fruitless: int = 0
    unfinished: int = 0
    objections: int = 0
    was_ever_objected_to: bool = False
    faults: list[str] = attrs.field(factory=list)

    def take(self, entry: Mapping[str, Any]) -> None:
        """Update the counts for an entry that has just been appended."""
        # A compaction records the count, since a resume starts there.
        if entry["type"] == "compaction":
            self.count = int(entry.get("turns", self.count))
        if entry["type"] == "reply":
            self._take_reply(entry)
        elif turn := self.last:
            self._take_later_entry(turn, entry)

    def _take_reply(self, reply: Mapping[str, Any]) -> None:
        if self.last and self.last.calls and not self.last.was_objected_to:
            self.objections = 0
        earlier = self.last.text if self.last and self.last.can_be_continued else ""
        ending = ending_of(reply.get("stop_reason"), reply["content"])
        turn = self.last = Turn(reply, calls_in(reply), ending, earlier)
        if earlier and turn.text == earlier and ending is Ending.FINISHED and not turn.calls:
            turn.ending = Ending.CUT_OFF  # An empty continuation does not finish a cut-off text.
        self.unfinished = self.unfinished + 1 if turn.is_unfinished else 0
        if reply["version"] == 1:  # Format 1 did not record which calls had begun.
            turn.begun.update(call.id for call in turn.calls)
        self.count += 1
        self.fruitless = 0 if any(c.input is not None for c in turn.calls) else self.fruitless + 1

    def _take_later_entry(self, turn: Turn, entry: Mapping[str, Any]) -> None:
        """Update `turn` with an entry that came after its reply."""
        if "fault" in entry:
            self.faults.append(entry["fault"])
        match entry["type"]:
            case "begun" if "within" in entry:
                counts = turn.begun_within.setdefault(entry["within"], collections.Counter())
                counts[entry["name"]] += 1
                if "excerpt" in entry:
                    last = turn.last_within.setdefault(entry["within"], [])
                    last.append(f"{entry['name']} {entry['excerpt']}")
                    del last[:-MAX_LISTED]
            case "begun":
                turn.begun.add(entry["tool_use_id"])
            case "result":
                turn.results[entry["tool_use_id"]] = entry
                turn.answer = entry.get("answer", turn.answer)
            case "notice" if "fault" in entry:
                turn.was_reminded = True
            case "notice" if entry.get("unfinished"):
                turn.was_asked_to_finish = True
            case "notice" if entry.get("objection"):
                turn.was_objected_to = self.was_ever_objected_to = True
                self.objections, self.fruitless = self.objections + 1, 0
            case "compaction":
                turn.was_compacted = True
