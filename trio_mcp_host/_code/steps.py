"""What passes between a program and the host."""

from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, TypeAlias, TypeVar

import trio

from .._concurrency import off_loop

T = TypeVar("T")

LARGE = 50_000  # Characters.

AwaitResult: TypeAlias = object  # A JSON value, or a built-in exception to raise in the program.


class ProgramCall(NamedTuple):
    id: int
    name: str
    arguments: str  # JSON text.

    async def work_on(self, work: Callable[[], T]) -> T:
        """Do work that grows with the arguments. If they are large, it is done in a thread."""
        if len(self.arguments) < LARGE:
            return work()
        return await off_loop(work, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))


class Sleep(NamedTuple):
    id: int
    seconds: float


class Waiting(NamedTuple):
    """None of the program's tasks can go on without an answer."""

    asked: Sequence[ProgramCall | Sleep]  # Since the last step.
    awaited: Set[int]  # The ids for which it takes an answer now.
    is_blocked: bool = False  # In `time.sleep`. What it awaited before, it still does.


class Ended(NamedTuple):
    failure: str | None = None
    line: int | None = None  # Of the failure.
    unawaited: int = 0  # Calls that were never sent, because nothing waited for them.
