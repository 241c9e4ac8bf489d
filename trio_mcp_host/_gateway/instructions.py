"""This module joins the servers' instructions into the one text that the gateway's greeting has.

Some clients, such as Claude Code, keep only the start of a long text, which would drop the later
servers altogether. So a long text begins with a digest in which each server has an equal share.
"""

from collections.abc import Sequence
from typing import NamedTuple

MAX_FOR_ONE_SERVER = 2048
SHORTEST_CUT = 2048  # In characters. No client that we know cuts the text shorter.

_IN_BRIEF = "The servers in brief, each with the prefix of its tools. Their instructions follow."


class Instructions(NamedTuple):
    """One server's instructions, with the prefix of its tools' names."""

    server: str
    prefix: str
    text: str


def joined(opening: Sequence[str], servers: Sequence[Instructions]) -> str:
    """Return the paragraphs of `opening`, a digest if one is needed, and each server's text."""
    whole = [
        f"Instructions from server {server}, whose tools are named {prefix}__*:\n"
        + text[:MAX_FOR_ONE_SERVER]
        for server, prefix, text in servers
    ]
    if len(servers) > 1 and len("\n\n".join([*opening, *whole])) > SHORTEST_CUT:
        room = SHORTEST_CUT - len("\n\n".join([*opening, _IN_BRIEF]))
        labels = [f"\n{each.prefix}__*: " for each in servers]
        share = (room - sum(map(len, labels))) // len(servers)
        briefs = (label + _start(s.text, share) for label, s in zip(labels, servers, strict=True))
        opening = [*opening, _IN_BRIEF + "".join(briefs)]
    return "\n\n".join([*opening, *whole])


def _start(text: str, length: int) -> str:
    """Return the start of `text` as one line of at most `length` characters."""
    line = " ".join(text[:MAX_FOR_ONE_SERVER].split())
    return line if len(line) <= length else f"{line[: length - 1]}…" if length > 1 else ""
