"""How well tools answer a query: the query half of BM25F, and a second look at the leaders."""

import math
from collections.abc import Mapping, Sequence

import attrs

from ..info import ToolInfo
from ._document import FULL_STRENGTH
from ._postings import Postings
from ._query import Concept

# The most (term, tool) pairs that one search reads. Only long queries to large catalogues reach
# it, and they lose their commonest terms, which would have moved the order least.
_MAX_POSTINGS = 8000
_NAME_BONUS = 0.3
_SERVER_BONUS = 0.3


@attrs.frozen
class Entry:
    """A tool in the index."""

    tool: ToolInfo
    terms: tuple[str, ...]
    name_terms: tuple[str, ...]


class Scores:
    """The scores of one search. `rough` has one for each tool that matches, by slot."""

    def __init__(self, concepts: Sequence[Concept], postings: Postings, size: int) -> None:
        self.rough: dict[int, float] = {}
        self._trust: dict[str, float] = {}
        self._matches: list[dict[int, float]] = []
        for weights in _affordable(concepts, postings, size):
            # A tool earns a concept once, by its best term, however many synonyms it uses.
            best: dict[int, float] = {}
            for term, weight in weights.items():
                for slot, strength in postings.get(term).items():
                    score = weight * strength
                    if slot not in best or score > best[slot]:
                        best[slot] = score
            self._matches.append(best)
            both = {slot: self.rough[slot] + best[slot] for slot in best.keys() & self.rough.keys()}
            self.rough |= best
            self.rough |= both
        for concept in concepts:
            for term, trust in concept.trust.items():
                self._trust[term] = max(trust, self._trust.get(term, 0))

    def refine(self, leaders: Mapping[int, Entry]) -> dict[int, float]:
        """Scores for the best few, with evidence that costs too much to gather for all."""
        # What a server's tools match between them shows whether it is about the query's subject.
        servers = dict.fromkeys((entry.tool.server for entry in leaders.values()), 0.0)
        for match in self._matches:
            ordered = sorted(match.keys() & leaders.keys(), key=match.__getitem__)
            for server, best in {leaders[s].tool.server: match[s] for s in ordered}.items():
                servers[server] += best
        refined = {}
        for slot, entry in leaders.items():
            # A name that the query wholly accounts for beats one with words to spare.
            asked = sum([self._trust.get(term, 0) for term in entry.name_terms])
            bonus = _NAME_BONUS * asked / (len(entry.name_terms) or 1)
            own = self.rough[slot] * (1 + bonus)
            refined[slot] = own + _SERVER_BONUS * servers[entry.tool.server]
        return refined


def _affordable(
    concepts: Sequence[Concept], postings: Postings, size: int
) -> list[dict[str, float]]:
    """Each concept's terms with their weights, less those that the budget does not reach."""

    def rarity(count: int) -> float:
        return math.log(1 + (size - count + 0.5) / (count + 0.5))

    offers = []
    for number, concept in enumerate(concepts):
        counts = {term: count for term in concept.trust if (count := postings.count(term))}
        # A rare synonym of a common word is no better evidence than that word.
        ceiling = rarity(counts.get(concept.term, 0))
        for term, count in counts.items():
            weight = concept.trust[term] * min(ceiling, rarity(count))
            offers.append((term != concept.term, -weight, number, term, count))
    chosen: list[dict[str, float]] = [{} for _ in concepts]
    spent = 0
    for _, weight, number, term, count in sorted(offers):
        if not spent or spent + count <= _MAX_POSTINGS:
            spent += count
            chosen[number][term] = -weight / FULL_STRENGTH
    return chosen
