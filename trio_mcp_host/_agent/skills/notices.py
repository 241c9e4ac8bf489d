"""This module tells a model which skills it can load.

The opening entry has the whole list. A conversation's requests may only grow, so later changes are
appended as notices. Each of those entries has the field `skills`, which maps every skill's name to
a digest of its description. The next change is found by comparing with that field.
"""

import zlib
from collections.abc import Sequence
from typing import Any

from ..._protocol.skills import MAIN
from ..._tools.content import text_of
from ...models._tokens import estimate
from ..roster import NEWS
from ..transcript.calls import calls_in
from ..transcript.entries import Entry, Transcript, new_entry
from .folders import OfferedSkill
from .library import DEFINITION, SKILL, Library, path_meant

# Skills past this number are not listed, but can still be loaded by name.
MAX_LISTED = 500
MAX_DESCRIPTIONS = 16_000  # Characters, for all the descriptions of one list together.

_OFFER = {"definition": DEFINITION}


async def with_skills(opening: dict[str, Any], library: Library) -> dict[str, Any]:
    """Add the list of skills and the `Skill` tool to an opening entry, if there are any skills."""
    await library.update()
    if not (listed := library.listed):
        return opening
    return opening | {
        "note": "\n\n".join(filter(None, [opening["note"], _list(listed)])),
        "tools": [*opening["tools"], _OFFER],
        "skills": _digests(listed),
    }


async def add_news(transcript: Transcript, library: Library) -> None:
    """Append a notice of the skills that have come, changed or gone."""
    await library.update()
    listed, has_tool = library.listed, SKILL in transcript.tools
    if not (listed or has_tool):
        return
    lists = (entry["skills"] for entry in reversed(transcript.entries) if "skills" in entry)
    told: dict[str, int] = next(lists, {})
    if told == (now := _digests(listed)) and has_tool:
        return
    parts = [NEWS]
    if new := [skill for skill in listed[:MAX_LISTED] if told.get(skill.name) != now[skill.name]]:
        parts.append(_list(new))
    if gone := sorted(told.keys() - {skill.name for skill in listed}):
        parts.append(f"These skills are no longer available: {', '.join(gone)}")
    tools = None if has_tool else [_OFFER]
    transcript.add("notice", text="\n\n".join(parts), skills=now, tools=tools)


def _digests(listed: Sequence[OfferedSkill]) -> dict[str, int]:
    return {skill.name: zlib.crc32(skill.description.encode()) for skill in listed[:MAX_LISTED]}


def _list(listed: Sequence[OfferedSkill]) -> str:
    """The text that lists skills for the model."""
    shown = listed[:MAX_LISTED]
    # Only the longest descriptions are cut, each to the same length.
    room, longest = MAX_DESCRIPTIONS, MAX_DESCRIPTIONS
    for done, size in enumerate(sorted(len(skill.description) for skill in shown)):
        longest = room // (len(shown) - done)
        if size > longest:
            break
        room -= size
    lines = [f"These skills can be loaded with {SKILL}:"]
    for skill in shown:
        origin = f" (from MCP server {skill.server})" if skill.server else ""
        lines.append(f"- {skill.name}{origin}: {skill.description[:longest]}")
    if len(listed) > len(shown):
        lines.append(f"- and {len(listed) - len(shown)} more")
    return "\n".join(lines)


def kept_skills(entries: Sequence[Entry], unseen: Sequence[Entry], share: int) -> list[Entry]:
    """Notices that keep the skills which were loaded in `entries` through a compaction.

    The latest skills stay whole, as far as they fit in `share` tokens. The others are only named,
    so that the model can load them again. A skill whose result is among `unseen`, the entries that
    the compaction keeps anyway, needs no notice.

    The text is what the model was given, so anything that a hook removed from it stays out.
    """
    is_kept = {entry.get("tool_use_id") for entry in unseen}
    names: dict[str, str] = {}  # By the id of the call that loads the skill.
    texts: list[tuple[str, str | None]] = []
    for entry in entries:
        if entry["type"] == "reply":
            for call in calls_in(entry):
                if call.name == SKILL and call.input and path_meant(call.input.get("file")) == MAIN:
                    names[call.id] = str(call.input.get("skill"))
        elif entry["type"] == "notice" and "skill" in entry:
            texts.append((entry["skill"], entry["text"]))
        elif entry["type"] == "result" and not entry.get("is_error"):
            if name := names.get(id := entry["tool_use_id"]):
                texts.append((name, None if id in is_kept else text_of(entry["content"])))
    kept, seen = [], set()
    for name, text in reversed(texts):
        if text and name not in seen:
            if estimate(text) > share:
                text = f"[You had loaded the skill {name}. Load it again if you still need it.]"
            share -= estimate(text)
            kept.append(new_entry("notice", None, text=text, skill=name))
        seen.add(name)
    return kept[::-1]
