"""Calls that wait for an answer: what an approval is given for, and the calls that wait behind it.

A deferral is a `deferred` entry in place of a result. Deciding again is the ordinary path once
more, and it stores nothing unless the call gets an answer. So any number of workers may try, and
the one that stores `begun` runs the call.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import trio

from .._calls.caller import Call, Deferred
from .._json import as_json
from .transcript.calls import ToolUse
from .transcript.entries import Entry, Transcript


def matched_to_waiting(call: Call, waiting: Entry | None) -> Call:
    """A call with what the application was shown of it, if it is the one that waits.

    If its tool has changed, it gets an id that no earlier approval names.
    """
    if waiting is None or waiting["tool_use_id"] != call.id:
        return call
    renamed = "" if (digest := _digest(call)) == waiting["digest"] else f"{call.id}-{digest[:8]}"
    return call._replace(renamed=renamed, waited_with=as_json(waiting["input"]))


def _digest(call: Call) -> str:
    """Of all that a person or a rule may have gone by."""
    tool = call.tool
    parts = tool.server, tool.tool, tool.title, tool.description, tool.needs_a_person
    schemas = tool.input_schema, tool.output_schema, tool.annotations
    text = "" if call.is_local else json.dumps(as_json([parts, schemas]), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


class DecisionOrder:
    """The open calls of one reply. None of them starts while one before it may yet be deferred.

    Calls that run together are decided together, so a call that is permitted may have to wait for
    the decisions on those before it. But a call that has waited is decided alone: an entry for any
    other would end its wait.
    """

    def __init__(self, uses: Sequence[ToolUse], waiting: Entry | None, *, may_defer: bool) -> None:
        self._may_defer = may_defer or waiting is not None
        self._waited: Entry = waiting or {}
        self._places = {use.id: place for place, use in enumerate(uses)}
        self._undecided: dict[str, trio.Event] = {}
        self._first: tuple[ToolUse, Deferred] | None = None  # In the reply's order.

    def is_held(self, use: ToolUse) -> bool:
        return self._first is not None and self._places[self._first[0].id] <= self._places[use.id]

    async def join(self, use: ToolUse) -> None:
        """Take the call's place, and return when it may be decided, unless it `is_held` by then."""
        ahead = self._undecided.get(self._waited.get("tool_use_id", ""))
        if self._may_defer:
            self._undecided[use.id] = trio.Event()
        if ahead is not None:
            await ahead.wait()
            await trio.lowlevel.checkpoint_if_cancelled()  # It may have left with an exception.

    def leave(self, use: ToolUse) -> None:
        if use.id in self._undecided:
            self._undecided.pop(use.id).set()

    def defer(self, use: ToolUse, deferral: Deferred) -> None:
        if not self.is_held(use):
            self._first = use, deferral

    async def wait_for_earlier(self, use: ToolUse, call: Call) -> None:
        """Raises `Deferred` if one of them is."""
        place = self._places[use.id]
        for decided in [e for id, e in self._undecided.items() if self._places[id] < place]:
            await decided.wait()
        if self.is_held(use):
            raise call.deferred("an earlier call is waiting")

    def record(self, transcript: Transcript) -> None:
        """Add an entry for the first call that was deferred, unless it waits just as it did."""
        if self._first is None:
            return
        use, call = self._first[0], self._first[1].call
        fields: Mapping[str, Any] = {
            "tool_use_id": use.id,
            "id": call.shown_id,
            "name": call.name,
            "input": as_json(call.arguments),
        }
        waiting = transcript.waiting or {}
        if any(waiting.get(key) != value for key, value in fields.items()):
            is_same_call = self._waited.get("tool_use_id") == use.id
            digest = self._waited["digest"] if is_same_call else _digest(call)
            transcript.add("deferred", **fields, digest=digest)
