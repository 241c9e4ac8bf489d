"""This module handles roots, the folders that a server is told to work in."""

import os
from collections.abc import Sequence
from pathlib import Path

import trio

from .._json import JsonObject

# The time that a server gets to ask for its roots, and again to apply the answer.
SETTLE_TIME = 0.2


def folders_of(cwd: Path, roots: Sequence[str | os.PathLike[str]]) -> list[Path]:
    return [Path(os.path.normpath(cwd / os.path.expanduser(root))) for root in roots]


def list_roots(cwd: Path, roots: Sequence[str | os.PathLike[str]]) -> JsonObject:
    paths = folders_of(cwd, roots)
    return {"roots": [{"uri": path.as_uri(), "name": path.name} for path in paths]}


class RootsUptake:
    """Delays requests while a legacy server switches to new roots.

    Such a server asks for its roots in the background, and never says when it has applied them. A
    call that reached it meanwhile would run in the old folders.
    """

    def __init__(self) -> None:
        self.is_pending = False
        self._settled_at = 0.0
        self._open_questions = 0
        self._answered = trio.lowlevel.ParkingLot()

    def expect(self) -> None:
        """Note that the server has been told of new roots, and should soon ask for them."""
        self.is_pending, self._settled_at = True, trio.current_time() + SETTLE_TIME

    def note_question(self) -> None:
        self._open_questions += 1

    def note_answer(self) -> None:
        self._open_questions -= 1
        self._settled_at = trio.current_time() + SETTLE_TIME
        self._answered.unpark_all()

    async def wait(self) -> None:
        """Wait until no request for roots is open, and `SETTLE_TIME` has passed."""
        while self._open_questions or trio.current_time() < self._settled_at:
            await trio.sleep_until(self._settled_at)
            if self._open_questions:
                await self._answered.park()
        self.is_pending = False
