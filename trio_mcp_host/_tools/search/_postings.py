"""Which tools use each term."""

import bisect
import itertools
from array import array
from collections.abc import Iterable, Mapping


class Postings:
    """One table for all servers, so that a search costs the same however tools are spread.

    A tool is known by its slot, a number that is never used again. A slot in `hidden` is being
    added or taken out, a little at a time, and no lookup can tell that it is there.
    """

    def __init__(self) -> None:
        self.hidden: set[int] = set()
        # Slot and strength alternate: 8 bytes a pair, where a dict would need about 70.
        self._rows: dict[str, array[int]] = {}
        self._sorted: list[str] = []

    def add(self, slot: int, strengths: Mapping[str, int]) -> None:
        for term, strength in strengths.items():
            row = self._rows.get(term)
            if row is None:
                row = self._rows[term] = array("I")
                bisect.insort(self._sorted, term)
            row.append(slot)
            row.append(strength)

    def drop(self, slot: int, terms: Iterable[str]) -> None:
        for term in terms:
            row = self._rows[term]
            # Slots only grow, so each row is in order.
            at = 2 * bisect.bisect_left(range(0, len(row), 2), slot, key=row.__getitem__)
            del row[at : at + 2]
            if not row:
                del self._rows[term]
                del self._sorted[bisect.bisect_left(self._sorted, term)]
        self.hidden.remove(slot)

    def __contains__(self, term: str) -> bool:
        row = self._rows.get(term)
        return row is not None and not self.hidden.issuperset(row[::2])

    def count(self, term: str) -> int:
        """How many tools use the term."""
        slots = self._rows.get(term, ())[::2]
        return len(slots) - (len(self.hidden.intersection(slots)) if self.hidden else 0)

    def get(self, term: str) -> dict[int, int]:
        """The term's strength in each tool that uses it."""
        row = self._rows.get(term, ())
        found = dict(zip(row[::2], row[1::2], strict=True))
        if self.hidden:
            for slot in self.hidden.intersection(found):
                del found[slot]
        return found

    def starting_with(self, prefix: str, limit: int) -> list[str]:
        start = bisect.bisect_left(self._sorted, prefix)
        end = bisect.bisect_left(self._sorted, prefix + "\U0010ffff")
        matches = map(self._sorted.__getitem__, range(start, end))
        return list(itertools.islice(filter(self.__contains__, matches), limit))
