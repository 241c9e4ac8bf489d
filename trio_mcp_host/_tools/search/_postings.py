"""Stores the inverted index: for each term, the tools that use it and how strongly.

A *strength* is a term's weight in one tool, which `_document.py` computes.
"""

import bisect
import itertools
import struct
import sys
from array import array
from collections.abc import Iterable, Mapping, Set
from typing import Protocol

import attrs

_PAIR = struct.Struct("II")


class Terms(Protocol):
    """The read-only part of `Postings`, which `Layers` also implements."""

    def __contains__(self, term: str) -> bool: ...

    def count(self, term: str) -> int:
        """Return how many tools use the term."""

    def get(self, term: str) -> Iterable[tuple[int, int]]:
        """Return the slot of each tool that uses the term, with the term's strength there."""

    def slots(self, term: str) -> set[int]: ...

    def starting_with(self, prefix: str, limit: int) -> list[str]:
        """Return the first `limit` terms with this prefix, in alphabetical order."""


class Postings:
    """One table for all servers, so that a search's cost does not grow with their number.

    A tool is known by its slot, a number that is never used again. A slot is hidden while its
    server's tools are being added or taken out, since searches may run in the midst of that. No
    lookup finds a hidden slot.
    """

    def __init__(self) -> None:
        # Where runs of hidden slots start and stop, in order: [3, 5, 8, 9] hides 3, 4 and 8.
        self._hidden: list[int] = []
        self._slots = itertools.count()
        # For each term, packed pairs of slot and strength. That is 8 bytes a pair, where a dict
        # would need about 70. The garbage collector does not track bytearrays, whereas this many
        # `array` objects would trigger a long full collection.
        self._rows: dict[str, bytearray] = {}
        self._sorted: list[str] = []

    def add(self, strengths: Mapping[str, int]) -> int:
        """Add a tool, hidden, and return its slot."""
        slot = next(self._slots)
        self.toggle([slot])
        for term, strength in strengths.items():
            row = self._rows.get(term)
            if row is None:
                row = self._rows[term] = bytearray()
                bisect.insort(self._sorted, term)
            row += _PAIR.pack(slot, strength)
        return slot

    def toggle(self, slots: Iterable[int]) -> None:
        """Show those of these slots that are hidden, and hide the others."""
        edges = set(self._hidden)
        for slot in slots:
            edges ^= {slot, slot + 1}  # An edge shared with a neighbouring run cancels out.
        self._hidden = sorted(edges)

    def drop(self, slot: int, terms: Iterable[str]) -> None:
        """Take out a hidden tool."""
        for term in terms:
            row = self._rows[term]
            # Slots only grow, so each row is in order.
            at = _PAIR.size * bisect.bisect_left(array("I", row)[::2], slot)
            del row[at : at + _PAIR.size]
            if not row:
                del self._rows[term]
                del self._sorted[bisect.bisect_left(self._sorted, term)]
        self.toggle([slot])  # No row has it now, so it need not be hidden any longer.

    def __contains__(self, term: str) -> bool:
        return term in self._rows and self.count(term) > 0

    def count(self, term: str) -> int:
        row = self._rows.get(term, b"")
        return len(self._shown(term)) // 2 if row and self._hidden else len(row) // _PAIR.size

    def get(self, term: str) -> Iterable[tuple[int, int]]:
        row = self._shown(term)
        return zip(row[::2], row[1::2], strict=True)

    def slots(self, term: str) -> set[int]:
        return set(self._shown(term)[::2])

    def starting_with(self, prefix: str, limit: int) -> list[str]:
        start = bisect.bisect_left(self._sorted, prefix)
        if start == len(self._sorted) or not self._sorted[start].startswith(prefix):
            return []
        end = bisect.bisect_left(self._sorted, prefix + "\U0010ffff", start)
        matches = map(self._sorted.__getitem__, range(start, end))
        return list(itertools.islice(filter(self.__contains__, matches), limit))

    def _shown(self, term: str) -> "array[int]":
        """Return the term's row without the hidden slots. Slots and strengths alternate in it."""
        row = array("I", self._rows.get(term, b""))
        if self._hidden:
            slots = row[::2]
            # Hidden slots come in runs, so a whole run is cut out at a time, from the end
            # backwards.
            end = len(slots)
            while end:
                run = bisect.bisect_right(self._hidden, slots[end - 1])
                start = bisect.bisect_left(slots, self._hidden[run - 1], 0, end) if run else 0
                if run % 2:  # After an odd number of edges, the run is a hidden one.
                    del row[2 * start : 2 * end]
                end = start
        return row


@attrs.frozen(eq=False, repr=False)
class Layers:
    """A child host's postings and its parent host's, as one table.

    The parent's `shadowed` slots are left out, such as those of a server that the child replaces.
    Both hosts number their slots from zero. So the parent's slot n is 2n here, and the child's is
    2n + 1.
    """

    _own: Postings
    _parent: Terms
    _shadowed: Set[int]

    def __contains__(self, term: str) -> bool:
        return term in self._own or (term in self._parent and self._inherited_count(term) > 0)

    def count(self, term: str) -> int:
        return self._own.count(term) + self._inherited_count(term)

    def get(self, term: str) -> Iterable[tuple[int, int]]:
        pairs = [(2 * slot, n) for slot, n in self._parent.get(term) if slot not in self._shadowed]
        return pairs + [(2 * slot + 1, n) for slot, n in self._own.get(term)]

    def slots(self, term: str) -> set[int]:
        return {slot for slot, _ in self.get(term)}

    def starting_with(self, prefix: str, limit: int) -> list[str]:
        inherited = self._parent.starting_with(prefix, sys.maxsize if self._shadowed else limit)
        terms = sorted({*inherited, *self._own.starting_with(prefix, limit)})
        return list(itertools.islice(filter(self.__contains__, terms), limit))

    def _inherited_count(self, term: str) -> int:
        if self._shadowed:
            return len(self._parent.slots(term) - self._shadowed)
        return self._parent.count(term)
