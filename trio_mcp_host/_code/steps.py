"""Defines the values that pass between a program's worker and the host.

The worker runs a program in steps. Each step ends in `Waiting` or in `Ended`.
"""

from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, TypeAlias, TypeVar

import trio

from .._concurrency import off_loop

T = TypeVar("T")

LARGE = 50_000  # Characters of arguments, from which work on them moves to a thread.

# What a program's `await` gets: a JSON value, or a built-in exception to raise there.
AwaitResult: TypeAlias = object


class ProgramCall(NamedTuple):
    """A program asks to call a tool. `id` is the interpreter's number for the awaited result."""

    id: int
    name: str
    arguments: str  # JSON text.

    async def work_on(self, work: Callable[[], T]) -> T:
        """Run `work`, whose cost grows with the arguments, in a thread if they are large."""
        if len(self.arguments) < LARGE:
            return work()
        return await off_loop(work, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))


class Sleep(NamedTuple):
    """A program asks to be woken after `seconds`."""

    id: int
    seconds: float


class Waiting(NamedTuple):
    """None of the program's tasks can go on without an answer."""

    asked: Sequence[ProgramCall | Sleep]  # What the program has newly asked for in this step.
    awaited: Set[int]  # The ids whose answers the program can take now.
    # Whether it is in `time.sleep`. It then takes only that answer, and its other awaits stay open.
    is_blocked: bool = False


class Ended(NamedTuple):
    """The program is over. `failure` is `None` if it ran to its end."""

    failure: str | None = None
    line: int | None = None  # The line at which it failed.
    unawaited: int = 0  # Calls that were never sent, because nothing waited for them.
