"""This module reads all the pages of a list, with limits on their number and total size."""

import json
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from .._concurrency import map_with_checkpoints
from .._json import JsonObject
from .._jsonrpc.failures import Fault
from .._jsonrpc.transport import ServerEndpoint
from . import repair
from .envelope import finished

logger = logging.getLogger("trio_mcp_host")

T = TypeVar("T")

MAX_PAGES = 1000
MAX_LIST_SIZE = 4  # For all pages together, as a multiple of `max_message_size`.

_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False)


async def read_pages(
    endpoint: ServerEndpoint,
    fetch: Callable[[JsonObject | None], Awaitable[JsonObject]],
    key: str,
    read: Callable[[object], T],
) -> tuple[list[T], float]:
    """Return the entries under `key` of every page, and the shortest `ttlMs` in seconds.

    `fetch(params)` requests one page. `read` converts one entry, and raises `ValueError` to have it
    left out with a warning. A cursor that was seen before ends the list.
    """
    entries: list[T] = []
    dropped: list[str] = []
    room = MAX_LIST_SIZE * endpoint.settings.max_message_size

    def count(entry: object) -> None:
        nonlocal room
        room -= len(_ENCODER.encode(entry))

    def take(entry: object) -> None:
        count(entry)
        try:
            entries.append(read(entry))
        except ValueError as error:
            if len(dropped) < 20:
                name = repair.dig(entry, "name") or repair.dig(entry, "uri")
                dropped.append(endpoint.redact(f"{name!r}, as {error}")[:300])

    cursors: set[int] = set()
    ttls = []
    params = previous = None
    for _ in range(MAX_PAGES):
        page = await fetch(params)
        if key not in page:  # If the list is present, accept it whatever the `resultType` says.
            finished(page)
        ttls.append(repair.milliseconds(page.get("ttlMs")))
        listed = repair.items(page, key)
        # Some servers ignore the cursor. A repeated page adds no entries, but counts toward the
        # size limit.
        await map_with_checkpoints(count if listed == previous else take, listed)
        previous = listed
        if room < 0:
            cause = f"its list is over the limit of {MAX_LIST_SIZE} x max_message_size"
            raise Fault(cause, kind="too-large")
        cursor = str(page.get("nextCursor") or "")
        if not cursor or hash(cursor) in cursors:
            if dropped:
                logger.warning(
                    "%r: left out of its list: %s", endpoint.config.name, "; ".join(dropped)
                )
            return entries, min(ttls) / 1000
        cursors.add(hash(cursor))
        params = {"cursor": cursor}
    raise Fault(f"its list is over the limit of {MAX_PAGES} pages", kind="too-large")
