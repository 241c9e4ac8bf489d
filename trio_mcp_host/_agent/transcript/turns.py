"""How far one prompt has come, as its entries tell it."""

import collections
from collections.abc import Mapping
from typing import Any

import attrs

from .calls import ToolUse, calls_in
from .endings import Ending, answer_text, ending_of

MAX_LISTED = 20  # Of the calls of a program that was interrupted.


@attrs.define
class Turn:
    """One reply of the model, and what has followed it."""

    reply: Mapping[str, Any]
    calls: list[ToolUse]
    ending: Ending
    earlier_text: str = ""  # Of the replies that were cut off, and that this one continues.
    begun: set[str] = attrs.field(factory=set)  # The ids of the calls that may have run.
    # For each call that makes calls of its own: how many it has begun of each tool.
    begun_within: dict[str, collections.Counter[str]] = attrs.field(factory=dict)
    # And the last of those that a program made, with the start of their arguments.
    last_within: dict[str, list[str]] = attrs.field(factory=dict)
    results: dict[str, Mapping[str, Any]] = attrs.field(factory=dict)  # Entries, by the call's id.
    answer: str | None = None  # JSON that fits `output_format`.
    was_reminded: bool = False  # To give its answer in that format.
    was_objected_to: bool = False  # By a `Stop` hook.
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
        """Whether the model must be told to finish. After calls, their results tell it."""
        return not self.calls and self.ending not in (Ending.FINISHED, Ending.PAUSED)

    @property
    def can_be_continued(self) -> bool:
        """After a compaction the model no longer has the words to go on from."""
        is_part = self.ending is Ending.CUT_OFF or (
            self.ending is Ending.PAUSED and bool(self.earlier_text)
        )
        return is_part and not (self.calls or self.was_compacted)

    @property
    def open_calls(self) -> list[ToolUse]:
        return [call for call in self.calls if call.id not in self.results]

    def effects_of(self, id: str) -> str:
        """After a space, what calls a call has made. Empty if it made none."""
        counts = self.begun_within.get(id, collections.Counter())
        names = ", ".join(f"{name} ({n} times)" if n > 1 else name for name, n in counts.items())
        text = f" These calls within it may have run: {names}." if names else ""
        if last := self.last_within.get(id):
            text += "\n".join([" The last to begin, in order:", *last])
        return text


@attrs.define
class Turns:
    """The turns since a prompt. A compaction drops entries, but changes none of these counts."""

    count: int = 0
    last: Turn | None = None
    fruitless: int = 0  # Replies in a row in which the model made no call that could be read.
    unfinished: int = 0  # Replies in a row that were not finished, and had no call.
    objections: int = 0  # By `Stop` hooks, with no call in between.
    was_ever_objected_to: bool = False
    faults: list[str] = attrs.field(factory=list)  # Of each answer that did not fit its format.

    def take(self, entry: Mapping[str, Any]) -> None:
        if entry["type"] == "compaction":  # A resume reads nothing before it.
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
            turn.ending = Ending.CUT_OFF  # Adding nothing does not finish the text.
        self.unfinished = self.unfinished + 1 if turn.is_unfinished else 0
        if reply["version"] == 1:  # That format did not record which calls had begun.
            turn.begun.update(call.id for call in turn.calls)
        self.count += 1
        self.fruitless = 0 if any(c.input is not None for c in turn.calls) else self.fruitless + 1

    def _take_later_entry(self, turn: Turn, entry: Mapping[str, Any]) -> None:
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
