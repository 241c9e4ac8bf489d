"""Writes the result of `RunCode`: the program's output, and what became of its calls.

After a failure, the model must know which calls ran, or it would repeat a write. That summary comes
before the output and takes few lines, so the model sees it even if the result is too large and only
its first lines are shown.
"""

import collections
import enum

import attrs

from .._calls.caller import Deferred, Denied
from .._calls.local import text_result
from .._json import JsonObject
from .steps import Ended, ProgramCall

MAX_LISTED = 20
_MAX_ARGUMENTS = 200  # Characters, as are the next two.
_MAX_DEFERRED_ARGUMENTS = 2000
_MAX_FAILURE = 1000


class Fate(enum.Enum):
    """What became of one call. The values are the words that the model is told."""

    RAN = "ran"
    FAILED = "ran and reported an error"
    MAY_HAVE_RUN = "may have run"
    NOT_RUN = "did not run"


@attrs.define(eq=False, repr=False)
class CallHistory:
    """What became of a program's calls: counts for all of them, and a line each for a few."""

    counts: dict[Fate, collections.Counter[str]] = attrs.field(factory=dict)
    last: collections.deque[str] = attrs.field(factory=lambda: collections.deque(maxlen=MAX_LISTED))
    # The first calls that failed or did not run. They are kept because `last` may have dropped
    # them.
    unsuccessful: list[str] = attrs.field(factory=list)
    deferred: list[str] = attrs.field(factory=list)
    total: int = 0

    def add(self, request: ProgramCall, fate: Fate) -> None:
        self.total += 1
        self.counts.setdefault(fate, collections.Counter())[_clip(request.name, 200)] += 1
        self.last.append(f"{self.total}. {_shown(request, _MAX_ARGUMENTS)}: {fate.value}")
        if fate is not Fate.RAN and len(self.unsuccessful) < MAX_LISTED:
            self.unsuccessful.append(self.last[-1])

    def add_refusal(self, request: ProgramCall, refusal: Denied) -> None:
        self.add(request, Fate.NOT_RUN)
        if isinstance(refusal, Deferred):
            self.deferred.append(_shown(request, _MAX_DEFERRED_ARGUMENTS))


def result_of(code: str, end: Ended, record: CallHistory, output: str) -> JsonObject:
    """Make the result of `RunCode` for a program that has ended."""
    lines = []
    if end.failure:
        place = f" at line {end.line}" if end.line else ""
        lines.append(f"The program failed{place}. {_clip(end.failure, _MAX_FAILURE)}")
        if end.line and (source := code.split("\n")[end.line - 1 : end.line]):
            lines.append(f"Line {end.line} is: {_clip(source[0].strip(), 200)}")
        lines += _totals(record)
    if end.unawaited:
        why = "were still to come" if end.failure else "were not awaited"
        lines.append(f"Calls that {why}, and did not run: {end.unawaited}.")
    if record.deferred:
        lines.append(
            "A program cannot wait for an approval that comes later, so these calls did not run. "
            f"Make each one directly, outside a program: {_some(record.deferred)}"
        )
    if end.failure and record.total:
        lines.append("Do not repeat a call that changed something. In the order that they ended:")
        lines += [line for line in record.unsuccessful if line not in record.last]
        lines += record.last
    if output:
        lines += ["Its output:", output] if lines else [output]
    text = "\n".join(lines) or "The program ended, and printed nothing."
    return text_result(text, is_error=bool(end.failure))


def _totals(record: CallHistory) -> list[str]:
    lines = []
    for fate in Fate:
        if counts := record.counts.get(fate):
            names = [f"{name} ({n} times)" if n > 1 else name for name, n in counts.items()]
            lines.append(f"Calls that {fate.value}: {_some(names)}.")
    return lines or ["No call ran."]


def _some(items: list[str]) -> str:
    more = len(items) - MAX_LISTED
    return ", ".join(items[:MAX_LISTED]) + (f", and {more} more" if more > 0 else "")


def excerpt_of(request: ProgramCall) -> str:
    """Return the start of a call's arguments, on one line."""
    return _clip(request.arguments, _MAX_ARGUMENTS)


def _shown(request: ProgramCall, size: int) -> str:
    return f"{_clip(request.name, 200)} {_clip(request.arguments, size)}"


def _clip(text: str, size: int) -> str:
    """Cut `text` to one line of about `size` characters at most."""
    return " ".join(text[:size].splitlines()) + ("..." if len(text) > size else "")
