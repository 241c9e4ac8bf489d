"""This module builds a model request from a transcript.

When entries are appended, the new request starts with the whole of the previous request. That keeps
the prompt cache and the model's signed thinking valid. The exception is a `revision` entry: it
changes earlier content, so the thinking that was signed over that content is left out too.

The text that this module adds to a request is part of the stored format. Rewording it would
invalidate the thinking in every conversation that is resumed afterwards.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..._tools.content import Block, text_block
from ...models import ModelRequest
from ...models._attachments import NO_ROOM, note, without_room
from .entries import Entry, ToolRecord, call_ids, last_answer, name_of

_THINKING = ("thinking", "redacted_thinking")
# Thinking with these signatures is plain text that is not tied to earlier content. It is always
# kept, since some servers refuse a tool call that comes back without it.
_UNBOUND = ("openai:reasoning", "openai:reasoning_content", "openai:content")


def render(entries: Sequence[Entry]) -> ModelRequest:
    """Build the request for `entries`, the first of which is an opening or a compaction."""
    settings = dict(entries[0])
    for entry in entries:
        if entry["type"] == "revision":
            settings |= entry
    request = _RequestBuilder(entries[0]["tools"], settings.get("call_tool"))
    for entry in revised(entries[1:]):
        request.add(entry)
    return ModelRequest(
        system="\n\n".join(filter(None, (settings.get("system_prompt"), settings["note"]))),
        messages=request.messages,
        tools=list(request.tools.values()),
        deferred=frozenset(request.deferred),
        references=request.references,
        additions=request.additions,
        prefix_id=settings["uuid"],
    )


def revised(entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries with the revisions applied, each with the `content` that is now sent."""
    places = {entry["uuid"]: index for index, entry in enumerate(entries)}
    current = [_as_sent(e) if e["type"] == "reply" else _with_context(e) for e in entries]
    # Maps the index of each revision to the index of the first entry that it changes.
    first_changed = {}
    for place, entry in enumerate(entries):
        if entry["type"] == "revision":
            replaced = {places[uuid]: new for uuid, new in entry.get("replace", {}).items()}
            for index, content in replaced.items():
                current[index] = current[index] | {"content": content}
            first_changed[place] = min(replaced, default=0)
    # A reply loses its thinking if a later revision changes the reply or anything before it.
    unbound_from = len(entries)
    for index in reversed(range(len(entries) if first_changed else 0)):
        unbound_from = min(unbound_from, first_changed.get(index, unbound_from))
        if index >= unbound_from and current[index]["type"] == "reply":
            current[index] = without_thinking(current[index])
    return current


def is_withdrawn(entry: Entry) -> bool:
    """Whether a revision has emptied this prompt or notice, so that it is no longer sent."""
    return entry.get("content") == []


def _with_context(entry: Entry) -> Entry:
    """Move the hooks' context into the prompt's content, so that a revision drops both."""
    if "context" not in entry:
        return entry
    rest = {key: value for key, value in entry.items() if key != "context"}
    return rest | {"content": [*entry["content"], text_block(entry["context"])]}


def without_thinking(reply: Entry) -> Entry:
    """Return the reply without the thinking that is signed over earlier content."""
    kept = [block for block in reply["content"] if not _is_bound(block)]
    return _as_sent(reply | {"content": kept})


def _is_bound(block: Block) -> bool:
    return block.get("type") in _THINKING and block.get("signature") not in _UNBOUND


def _as_sent(reply: Entry) -> Entry:
    """Remove what the APIs reject in a reply: a refusal, thinking at the end, and blank text."""
    kept: list[Block] = []
    for block in reversed(reply["content"] if reply.get("stop_reason") != "refusal" else ()):
        if block.get("type") in _THINKING:
            wanted = bool(kept)
        elif block.get("type") == "text":
            # White space before a thinking block is covered by its signature, so it stays.
            text = str(block.get("text") or "")
            wanted = bool(text.strip() or (text and kept and kept[-1].get("type") in _THINKING))
        else:
            wanted = True
        if wanted:
            kept.append(block)
    return reply if len(kept) == len(reply["content"]) else reply | {"content": kept[::-1]}


class _RequestBuilder:
    """Collects the fields of a `ModelRequest`, one entry at a time.

    If `call_tool` is given, the list of tools never grows. A tool that comes later is then
    described in the text of a message, and the model calls it through `CallTool`.
    """

    def __init__(self, opening: Iterable[ToolRecord], call_tool: Mapping[str, Any] | None) -> None:
        self.messages: list[dict[str, Any]] = []
        self.tools = {name_of(record): record["definition"] for record in opening}
        self.deferred: set[str] = set()
        self.references: dict[str, list[str]] = {}
        self.additions: dict[int, list[str]] = {}
        self._call_tool = call_tool
        if call_tool:
            self.tools[call_tool["name"]] = call_tool
        # The definitions of the tools that came later, by name.
        self._later: dict[str, Mapping[str, Any]] = {}
        # The tools whose definitions the model has been shown.
        self._shown = set(self.tools)
        # The position of each call in the last reply, by the call's id.
        self._calls: dict[str, int] = {}

    def add(self, entry: Entry) -> None:
        for record in (*entry.get("tools", ()), *entry.get("changed", ())):
            self._later[name := name_of(record)] = record["definition"]
            if not self._call_tool and name not in self.tools:
                self.tools[name] = record["definition"]
                self.deferred.add(name)
        match entry["type"]:
            case "prompt":
                self._extend("user", entry["content"])
            case "reply":
                self._calls = {id: place for place, id in enumerate(call_ids(entry))}
                self._extend("assistant", entry["content"])
            case "result" if entry["tool_use_id"] in self._calls:
                self._add_result(entry)
            case "notice" if not is_withdrawn(entry):
                arrived = [name_of(record) for record in entry.get("tools", ())]
                self._extend("user", [text_block(entry["text"]), *self._describe(arrived)])
                if arrived and not self._call_tool:
                    self.additions.setdefault(len(self.messages) - 1, []).extend(arrived)

    def _extend(self, role: str, blocks: Sequence[Block]) -> None:
        """Add blocks to the last message if it has this role, or else as a new message."""
        if self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": role, "content": list(blocks)})

    def _add_result(self, entry: Entry) -> None:
        id, found = entry["tool_use_id"], entry.get("found", ())
        content = [*entry["content"], *self._describe(found)]
        block = {"type": "tool_result", "tool_use_id": id, "content": content}
        if found and not self._call_tool:
            self.references[id] = list(found)
        self._extend("user", [block | {"is_error": True} if entry.get("is_error") else block])
        # Results are recorded as they come, and sent in the order of the calls, ahead of any text.
        self.messages[-1]["content"].sort(
            key=lambda block: self._calls.get(block.get("tool_use_id"), len(self._calls))
        )

    def _describe(self, names: Iterable[str]) -> list[Block]:
        """Return the definitions of new tools as text, if they are called through `CallTool`."""
        new = [name for name in names if name not in self._shown]
        if not (self._call_tool and new):
            return []
        self._shown.update(new)
        lines = (definition_text(self._later[name]) for name in new)
        return [text_block("\n".join([f"Call these through {self._call_tool['name']}:", *lines]))]


def definition_text(definition: Mapping[str, Any]) -> str:
    return json.dumps(definition, ensure_ascii=False, sort_keys=True)  # A store may reorder keys.


def without_oldest_images(entries: Sequence[Entry]) -> dict[str, list[Block]]:
    """Return a revision's `replace` that brings the images and PDFs within a request's limits.

    The oldest are replaced by notes. A prompt always keeps its PDFs, and keeps its images until the
    model has answered it. The result is empty if everything fits.
    """
    if not any(_attachments(entries)):
        return {}
    entries = revised(entries)
    found = list(_attachments(entries))
    answered = last_answer(entries)
    kept_whole = {
        n
        for n, (at, _, block) in enumerate(found)
        if entries[at]["type"] == "prompt" and (at >= answered or block["type"] == "document")
    }
    replace: dict[str, list[Block]] = {}
    for n in sorted(without_room({n: b for n, (_, _, b) in enumerate(found)}, kept_whole)):
        at, index, block = found[n]
        content = replace.setdefault(entries[at]["uuid"], list(entries[at]["content"]))
        content[index] = note(block, NO_ROOM)
    return replace


def _attachments(entries: Iterable[Entry]) -> Iterator[tuple[int, int, Block]]:
    """Yield (entry's index, block's index, block) for each image and document."""
    for at, entry in enumerate(entries):
        if entry["type"] in ("prompt", "result"):
            for index, block in enumerate(entry["content"]):
                if block.get("type") in ("image", "document"):
                    yield at, index, block
