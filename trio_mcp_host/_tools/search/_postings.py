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

    def get(self, term: str) -> Iterable[tuple[int, int]]:
        """The slot of each tool that uses the term, and the term's strength there."""
        row = self._rows.get(term, ())
        pairs = zip(row[::2], row[1::2], strict=True)
        return [pair for pair in pairs if pair[0] not in self.hidden] if self.hidden else pairs

    def slots(self, term: str) -> set[int]:
        return set(self._rows.get(term, ())[::2]) - self.hidden

    def starting_with(self, prefix: str, limit: int) -> list[str]:
        start = bisect.bisect_left(self._sorted, prefix)
        end = bisect.bisect_left(self._sorted, prefix + "\U0010ffff")
        matches = map(self._sorted.__getitem__, range(start, end))
        return list(itertools.islice(filter(self.__contains__, matches), limit))
