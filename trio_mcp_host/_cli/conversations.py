"""This module runs the command `conversations`, on what `run` has stored for this folder."""

import datetime
import json
import os
from collections.abc import Sequence

from rich.text import Text

from trio_mcp_host import (
    SDKSessionInfo,
    SqliteSessionStore,
    UnknownNameError,
    delete_session_via_store,
    get_session_messages_from_store,
    list_sessions_from_store,
)

from .sources import Sources
from .terminal import Terminal, clip
from .text import one_line

SHORT_ID = 8
FULL_ID = 36


async def manage_conversations(
    terminal: Terminal, sources: Sources, ids: Sequence[str], delete: bool, as_json: bool
) -> int:
    """List the stored conversations, or show or delete those whose ids start with `ids`."""
    store = SqliteSessionStore()
    known = await list_sessions_from_store(store)
    # Look up every id first, so that nothing is deleted if one of them is mistyped.
    chosen = [_choose(known, id) for id in ids]
    if delete:
        for id in dict.fromkeys(chosen):
            await delete_session_via_store(store, id)
            terminal.note(f"Deleted {id}.")
    elif chosen:
        await _show(terminal, store, chosen[0], as_json)
    elif as_json:
        await terminal.write_json({"conversations": list(map(_entry, known))})
    elif known:
        await terminal.write_report(_table(terminal, known))
    else:
        terminal.note(f"No conversation is stored for {os.getcwd()}.")
    return 0


async def find(store: SqliteSessionStore, id: str) -> str:
    """The whole id of the conversation whose id starts with `id`."""
    return id if len(id) == FULL_ID else _choose(await list_sessions_from_store(store), id)


async def latest(store: SqliteSessionStore) -> SDKSessionInfo | None:
    """The conversation that was last used in this folder."""
    listed = await list_sessions_from_store(store, limit=1)
    return listed[0] if listed else None


def _choose(known: list[SDKSessionInfo], start: str) -> str:
    """The only id that begins with `start`. Raises `UnknownNameError` for none or several."""
    ids = [each.session_id for each in known]
    match [id for id in ids if start and id.lower().startswith(start.lower())]:
        case [id]:
            return id
        case []:
            problem = f"no conversation's id starts with {start!r} in {os.getcwd()}"
        case _:
            problem = f"several conversations' ids start with {start!r}"
    raise UnknownNameError(f"{problem}\nTo list them: trio-mcp-host conversations")


def _entry(conversation: SDKSessionInfo) -> dict[str, object]:
    return {
        "id": conversation.session_id,
        "summary": conversation.summary,
        "createdAt": conversation.created_at,
        "lastModified": conversation.last_modified,
    }


def _table(terminal: Terminal, known: list[SDKSessionInfo]) -> list[Text]:
    console = terminal.out
    width = SHORT_ID if console.is_terminal else FULL_ID
    lines = [Text(f"{'Id':<{width}}  {'Last used':<16}  First prompt", "bold")]
    for each in known:
        when = datetime.datetime.fromtimestamp(each.last_modified / 1000)
        line = Text.assemble(
            (one_line(each.session_id[:width]), "cyan"),
            (f"  {when:%Y-%m-%d %H:%M}  ", "dim"),
            one_line(each.summary),
        )
        lines.append(clip(line, console.width, console) if console.is_terminal else line)
    return lines


async def _show(terminal: Terminal, store: SqliteSessionStore, id: str, as_json: bool) -> None:
    messages = [each.message for each in await get_session_messages_from_store(store, id)]
    if as_json:
        await terminal.write_json({"id": id, "messages": messages})
        return
    for message in messages:
        for block in message["content"]:
            if block["type"] == "text":
                await terminal.write_line(f"{message['role']}: {block['text']}")
            elif block["type"] == "tool_use":
                arguments = json.dumps(block["input"], ensure_ascii=False)
                await terminal.write_line(one_line(f"call: {block['name']} {arguments}"))
