"""This module defines the transcript: the append-only list of entries that is a conversation.

Current models sign their thinking over everything that came before it, and prompt caches match on a
prefix too. So an entry records what was sent or received, and is never changed. To leave something
out of later requests, the agent appends another entry that says so. `render.py` builds a request
from the entries, and a session store receives them as they are.

The stored format

An entry is a JSON object. Every entry has a `type`, the format's `version`, a `uuid`, an ISO 8601
`timestamp`, and as its `parent` the `uuid` of the previous entry (null in the first). An optional
field without a value is left out. A tool is recorded as its `definition`, its `server`, and its own
name on that server (`tool`). The types are:

    opening: The start of a conversation. It has the folder (`cwd`), the `system_prompt`, the `note`
        that describes the servers to the model, a digest of what that note says about each of the
        `servers`, whether tool `search` is on, and the first `tools`. It may have `skills`, a
        digest of each listed skill by name. If the model's tool list cannot grow, `call_tool` is
        the definition of `CallTool`.
    prompt: A user's message, as `content`, and the `context` that hooks added. `joined` is true if
        the message steered a prompt that was already running.
    reply: A model's reply: its `content` with all the provider's fields, `model`, `id`,
        `stop_reason`, `stop_details` and `usage`. `malformed` lists the ids of the calls whose
        arguments could not be read.
    begun: The `tool_use_id` of a permitted call, stored before the call runs. A call that is made
        by another call also has the tool's `name`, and the outer call's id as `within`. A program's
        call has the first 200 characters of its arguments as `excerpt`, unless a hook could redact
        the program's result.
    deferred: A call that waits for approval: its `tool_use_id`; the `id`, `name` and `input` that
        the application is shown; and the `digest` that its tool had when the call was first
        deferred. The next `begun` or `result` entry ends the wait.
    result: One call's `tool_use_id`, `content` and `is_error`. A search's result has the names that
        were `found`, and the `tools` that are new to the model. The result of `StructuredOutput`
        has the `answer`, or the `fault` that was found in it.
    called: The `tools` that the model called without having searched for them.
    saved: The `path` of a large result that was saved to a file.
    subagent: The `agent_id` and `agent_type` of a subagent that has started, the `tool_use_id` of
        the call that started it, and the `parent_agent_id` if a subagent made that call.
    notice: A `text` from the host to the model. News of servers has updated digests in `servers`,
        the `tools` that arrived, the tools that `changed`, and the names of those that are `gone`
        or `back`. A notice that asks for another reply is a `Stop` hook's `objection`, has the
        `fault` in a structured answer, or says that the reply was `unfinished`. A list of skills
        has `skills`, as in an opening. A notice that holds the text of a loaded skill names it as
        `skill`.
    error: The `kind` and `message` of a failed request. The model is not sent this entry.
    revision: A change to what later requests contain, with its `reason`: `images`, `prompt`,
        `notice`, `results`, `thinking`, `system_prompt` or `form`. `replace` maps the `uuid` of an
        earlier entry to its new content. A prompt or notice whose new content is empty is not sent.
        All thinking from the first replaced entry on is left out, or all thinking so far if nothing
        is replaced. A revision may also set a new `system_prompt` or `call_tool`.
    compaction: A fresh start. It has the fields of an opening, and the entries that were `kept`,
        among which is the summary as a notice. It also has the `trigger`, the size before
        (`pre_tokens`), the first prompt as `task` and `task_uuid`, the names of the tools that stay
        loaded (`found`), the `paths` of the latest saved results, how many `turns` the last prompt
        has had, and the ids of the calls that have ever `waited` for approval.
    spent: Nothing but the field `spent`. It is added when a prompt ends with a cost that no other
        entry has recorded.
    drop_block: The `model` that is asked from now on to drop thinking whose signature does not
        match. Without `model`, no model is asked.

Any entry has these two fields if their values have changed, and a compaction repeats them:

    spent: The conversation's `model_usage` so far. The estimated cost of replies that had no token
        counts is kept apart, as a model's `uncountedUSD`.
    handshakes: For each server that the model has called, a random id of that connection. A resumed
        conversation compares it to learn whether the server has lost its state.
"""

import datetime
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ..._tools.content import text_block
from .calls import calls_in
from .endings import Ending, answer_text, ending_of
from .turns import Turns

Entry: TypeAlias = dict[str, Any]
# A tool as it was offered to the model: its `definition` and, unless it is built in, its `server`
# and its own name on that server (`tool`).
ToolRecord: TypeAlias = Mapping[str, Any]

FORMAT = 2  # Format 1 lacked `begun` and a few fields. Its entries are read as they are.

# The fields that each type of entry must have, which `check_entry` verifies.
_OPENING = {"cwd": str, "search": bool, "note": str, "servers": dict, "tools": list}
_REQUIRED: dict[str, dict[str, type]] = {
    "opening": _OPENING,
    "prompt": {"content": list},
    "reply": {"content": list},
    "begun": {"tool_use_id": str},
    "deferred": {"tool_use_id": str, "id": str, "name": str, "input": dict, "digest": str},
    "result": {"tool_use_id": str, "content": list},
    "called": {"tools": list},
    "saved": {"path": str},
    "subagent": {"agent_id": str, "agent_type": str, "tool_use_id": str},
    "notice": {"text": str},
    "error": {"kind": str},
    "revision": {"reason": str},
    "drop_block": {},
    "spent": {"spent": dict},
    "compaction": _OPENING | {"kept": list},
}


class Transcript:
    """The part of a conversation that can still be sent, and the state that follows from it.

    Attributes:
        entries: Starts with the opening, or with the last compaction and the entries it kept.
        last_uuid: The `uuid` of the newest entry, which is the next entry's parent.
        turns: The progress of the last prompt.
        spent, handshakes: The values that the entries last recorded in these fields.
        read_spent, read_handshakes: Return the current values. The conversation sets these
            functions, and `add` records a value whenever it has changed.
        waited: The ids of all calls that have ever waited for approval. They survive a compaction,
            so a model that reuses an id cannot get a new call approved by an old answer.
        tools: Each tool that the model has been offered, by the name that the model sees.
        gone: The names in `tools` that the model has been told it can no longer call.
        servers: For each server, a digest of what the model has been told about it.
        call_ids: The ids that a new call must not use.
        fixed_tools: Whether later tools are called through `CallTool`.
        drop_block: The name of the model that is asked to drop thinking that fails its check.
    """

    def __init__(
        self, history: Iterable[Entry] = (), on_entry: Callable[[Entry], None] | None = None
    ) -> None:
        self.last_uuid: str | None = None
        self.turns = Turns()
        self.spent: Mapping[str, Any] = {}
        self.read_spent: Callable[[], Mapping[str, Any]] = lambda: self.spent
        self.handshakes: Mapping[str, str] = {}
        self.read_handshakes: Callable[[], Mapping[str, str]] = lambda: self.handshakes
        self.waited: set[str] = set()
        self._on_entry = on_entry
        self._clear()
        for entry in history:
            self._append(entry)

    def _clear(self) -> None:
        self.entries: list[Entry] = []
        self.system_prompt: str | None = None
        self.tools: dict[str, ToolRecord] = {}
        self.gone: set[str] = set()
        self.servers: dict[str, Any] = {}
        self.call_ids = set(self.waited)
        self.fixed_tools = False
        self.drop_block: str | None = None

    def add(self, type: str, **fields: Any) -> Entry:
        """Append a new entry and return it. `fields` must be JSON, and must not change later."""
        # A compaction repeats the cost, since a resume reads nothing before it.
        if (spent := self.read_spent()) != self.spent or type == "compaction":
            fields["spent"] = spent
        handshakes = self.read_handshakes()
        if handshakes != self.handshakes or (handshakes and type == "compaction"):
            fields["handshakes"] = dict(handshakes)
        if type == "compaction":
            fields |= {"turns": self.turns.count, "waited": sorted(self.waited) or None}
        entry = new_entry(type, self.last_uuid, **fields)
        self._append(entry)
        if self._on_entry:
            self._on_entry(entry)
        return entry

    def record_spent(self) -> None:
        """Record the cost of requests that led to no entry, such as an interrupted summary's."""
        if self.read_spent() != self.spent:
            self.add("spent")

    def reserve_ids(self, waited: Collection[str]) -> None:
        """Keep new calls from using the ids of these calls, which have waited for approval."""
        self.waited.update(waited)
        self.call_ids.update(waited)

    def _append(self, entry: Entry) -> None:
        self.last_uuid = entry["uuid"]
        self.spent = entry.get("spent", self.spent)
        self.handshakes = entry.get("handshakes", self.handshakes)
        if entry["type"] == "prompt" and not entry.get("joined"):
            self.turns = Turns()
        self.turns.take(entry)
        if entry["type"] == "deferred":
            self.reserve_ids([entry["tool_use_id"]])
        if entry["type"] == "compaction":
            self.reserve_ids(entry.get("waited", ()))
            self._clear()
        for each in (entry, *entry.get("kept", ())):
            self._take(each)

    def _take(self, entry: Entry) -> None:
        """Put an entry in `entries`, and update what is known of tools, servers and calls."""
        self.entries.append(entry)
        self.system_prompt = entry.get("system_prompt", self.system_prompt)
        for record in (*entry.get("tools", ()), *entry.get("changed", ())):
            self.tools[name_of(record)] = record
            self.gone.discard(name_of(record))
        self.gone.update(entry.get("gone", ()))
        self.gone.difference_update(entry.get("back", ()))
        for name, digest in entry.get("servers", {}).items():
            self.servers[name] = digest
            if digest is None:
                del self.servers[name]
        if "call_tool" in entry:
            self.fixed_tools = True
        if entry["type"] == "drop_block":
            self.drop_block = entry.get("model")
        if entry["type"] == "reply":
            self.call_ids.update(call_ids(entry))
        # No request will contain the dropped images again, so free their memory. A store keeps
        # them.
        if entry.get("reason") == "images":
            self.entries[:] = without_dropped_images(self.entries)

    def since_reply(self) -> list[Entry]:
        """Return the entries after the last reply. A refusal does not count as a reply."""
        for index in range(len(self.entries), 0, -1):
            entry = self.entries[index - 1]
            if entry["type"] == "reply" and entry.get("stop_reason") != "refusal":
                return self.entries[index:]
        return self.entries

    def since_answer(self) -> list[Entry]:
        """Return the entries that the model has not acted on yet. See `last_answer`."""
        return self.entries[last_answer(self.entries) + 1 :]

    def withdraw_reminders(self) -> None:
        """Stop sending unanswered reminders, because the prompt that they were for has ended."""
        recent = self.since_reply()
        withdrawn = {uuid for entry in recent for uuid in entry.get("replace", ())}
        if stale := [e["uuid"] for e in recent if is_reminder(e) and e["uuid"] not in withdrawn]:
            self.add("revision", reason="notice", replace={uuid: [] for uuid in stale})

    @property
    def waiting(self) -> Entry | None:
        """The `deferred` entry of the call that is waiting for approval, if there is one."""
        return waiting_call(self.entries)

    def decline_waiting(self) -> None:
        """Fail the waiting call and those after it, because a new prompt came instead."""
        if waiting := self.waiting:
            text = "The call did not run: the user sent a new message and did not approve it."
            id, content = waiting["tool_use_id"], [text_block(text)]
            self.add("result", tool_use_id=id, content=content, is_error=True)
            self.close_open_calls("An earlier call was declined")

    def close_open_calls(self, cause: str) -> None:
        """Add an error result for each call without a result, since APIs refuse such calls.

        The result gives `cause`, and says whether the call may have run. Nothing is added while a
        call waits for approval, because no request is made then.
        """
        if (turn := self.turns.last) and not self.waiting:
            for call in turn.open_calls:
                fate = "it may have run" if call.id in turn.begun else "it did not run"
                content = [text_block(f"{cause}; {fate}.{turn.effects_of(call.id)}")]
                self.add("result", tool_use_id=call.id, content=content, is_error=True)


def last_answer(entries: Sequence[Entry]) -> int:
    """Return the index of the last reply with a finished answer or a valid call, or else 0.

    The model has acted on everything before that reply. After any other kind of reply the model
    must try again, so it still needs the entries that it was replying to.
    """
    return next((n for n in reversed(range(len(entries))) if _is_answer(entries[n])), 0)


def _is_answer(entry: Entry) -> bool:
    if entry["type"] != "reply":
        return False
    ending = ending_of(entry.get("stop_reason"), entry["content"])
    if calls := calls_in(entry):
        return ending is not Ending.REFUSED and any(call.input is not None for call in calls)
    return ending is Ending.FINISHED and bool(answer_text(entry["content"]))


def is_reminder(entry: Entry) -> bool:
    """Whether the entry is a notice that asks the model to finish or to reformat its answer."""
    return entry["type"] == "notice" and ("unfinished" in entry or "fault" in entry)


class ImageFilter:
    """Removes from entries the images that a later revision has dropped.

    Give it the entries from the newest to the oldest. A store can use it while reading, and so
    never holds all of the dropped images in memory at once.
    """

    def __init__(self) -> None:
        # The newest content of each entry that has lost an image, by the entry's `uuid`.
        self._contents: dict[str, Any] = {}

    def apply(self, entry: Any) -> Any:
        """Return `entry` without its dropped images. A damaged entry is returned unchanged."""
        contents = self._contents
        match entry:
            case {"type": "revision", "replace": dict(replace)}:
                newest = {uuid: contents.get(uuid, content) for uuid, content in replace.items()}
                if entry.get("reason") == "images":
                    contents.update(newest)
                return entry | {"replace": newest}
            case {"type": "compaction", "kept": list(kept)} if contents:
                return entry | {"kept": list(map(self.apply, kept))}
            case {"uuid": str(uuid)} if uuid in contents:
                return entry | {"content": contents[uuid]}
        return entry


def without_dropped_images(entries: Sequence[Entry]) -> list[Entry]:
    return list(map(ImageFilter().apply, reversed(entries)))[::-1]


def new_entry(type: str, parent: str | None, **fields: Any) -> Entry:
    """Build an entry, leaving out the fields whose value is `None`."""
    return {
        "type": type,
        "version": FORMAT,
        "uuid": new_id(),
        "parent": parent,
        "timestamp": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        **{key: value for key, value in fields.items() if value is not None},
    }


def live_part(history: Sequence[Entry]) -> Sequence[Entry]:
    """Return the entries from the last compaction on. Requests never need the earlier ones."""
    backwards = reversed(range(len(history)))
    return history[next((n for n in backwards if history[n]["type"] == "compaction"), 0) :]


def waiting_call(history: Sequence[Entry]) -> Entry | None:
    """Return the `deferred` entry of the call that is waiting for approval, if there is one."""
    for entry in reversed(history):
        if entry["type"] in ("deferred", "begun", "result", "reply"):
            return entry if entry["type"] == "deferred" else None
    return None


def check_entry(entry: Any) -> None:
    """Raise `ValueError` if what a store gave back is not an entry."""
    if not isinstance(entry, dict):
        raise ValueError("it is not a JSON object")
    if entry.get("version") not in (1, FORMAT) or str(entry.get("type")) not in _REQUIRED:
        raise ValueError("its version or its type is unknown")
    required: dict[str, Any] = {"uuid": str, "parent": str | None, "timestamp": str}
    for field, kind in (required | _REQUIRED[entry["type"]]).items():
        if not isinstance(entry.get(field, ...), kind):
            raise ValueError(f"its {field} is missing or of the wrong type")
    if not isinstance(entry.get("handshakes", {}), dict):
        raise ValueError("its handshakes are of the wrong type")
    datetime.datetime.fromisoformat(entry["timestamp"])
    for block in entry["content"] if "content" in _REQUIRED[entry["type"]] else ():
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            raise ValueError("a block of its content has no type")


def name_of(record: ToolRecord) -> str:
    """Return the name by which the model calls a tool."""
    return str(record["definition"]["name"])


def call_ids(reply: Entry) -> list[str]:
    return [block["id"] for block in reply["content"] if block.get("type") == "tool_use"]


def new_id() -> str:
    return str(uuid.uuid4())
