"""This module handles calls that are deferred until the application has an answer.

A deferred call has a `deferred` entry in place of a result. To decide on it later, the call takes
the ordinary path again, and nothing is stored unless it gets an answer. So any number of workers
may try at once, and only the worker that stores the `begun` entry runs the call.

The entry holds a digest of the tool, so that an approval does not carry over to a changed tool.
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
    """If `call` is the deferred call, give it the arguments that the application was shown.

    If its tool has changed since then, it also gets a new id, which no earlier approval names.
    """
    if waiting is None or waiting["tool_use_id"] != call.id:
        return call
    renamed = "" if (digest := _digest(call)) == waiting["digest"] else f"{call.id}-{digest[:8]}"
    return call._replace(renamed=renamed, waited_with=as_json(waiting["input"]))


def _digest(call: Call) -> str:
    """A digest of everything about the tool on which a person or a rule may have decided."""
    tool = call.tool
    parts = tool.server, tool.tool, tool.title, tool.description, tool.needs_a_person
    schemas = tool.input_schema, tool.output_schema, tool.annotations
    text = "" if call.is_local else json.dumps(as_json([parts, schemas]), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


class DecisionOrder:
    """Keeps a reply's calls from running while an earlier call may still be deferred.

    Calls that run together are also decided at the same time. So a call that is permitted waits for
    the decisions on the calls before it, and is held back if any of those is deferred.

    A call that was deferred earlier is decided alone, before the others. An entry for any other
    call would end its wait.
    """

    def __init__(self, uses: Sequence[ToolUse], waiting: Entry | None, *, may_defer: bool) -> None:
        self._may_defer = may_defer or waiting is not None
        # The `deferred` entry that these calls are being decided again for, if there is one.
        self._waited: Entry = waiting or {}
        self._places = {use.id: place for place, use in enumerate(uses)}
        self._undecided: dict[str, trio.Event] = {}
        # The earliest call in the reply that has been deferred.
        self._first: tuple[ToolUse, Deferred] | None = None

    def is_held(self, use: ToolUse) -> bool:
        """Whether this call, or one before it, has been deferred."""
        return self._first is not None and self._places[self._first[0].id] <= self._places[use.id]

    async def join(self, use: ToolUse) -> None:
        """Mark the call as undecided, and wait until it may be decided. Then check `is_held`."""
        ahead = self._undecided.get(self._waited.get("tool_use_id", ""))
        if self._may_defer:
            self._undecided[use.id] = trio.Event()
        if ahead is not None:
            await ahead.wait()
            # The call ahead may have raised, and so cancelled this one.
            await trio.lowlevel.checkpoint_if_cancelled()

    def leave(self, use: ToolUse) -> None:
        """Mark the call as decided, which lets those behind it go on."""
        if use.id in self._undecided:
            self._undecided.pop(use.id).set()

    def defer(self, use: ToolUse, deferral: Deferred) -> None:
        if not self.is_held(use):
            self._first = use, deferral

    async def wait_for_earlier(self, use: ToolUse, call: Call) -> None:
        """Wait for the decisions on all earlier calls. Raises `Deferred` if one was deferred."""
        place = self._places[use.id]
        for decided in [e for id, e in self._undecided.items() if self._places[id] < place]:
            await decided.wait()
        if self.is_held(use):
            raise call.deferred("an earlier call is waiting")

    def record(self, transcript: Transcript) -> None:
        """Add a `deferred` entry for the first deferred call, unless an equal entry is there."""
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
