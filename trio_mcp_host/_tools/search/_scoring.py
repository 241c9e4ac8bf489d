"""Scores tools against a query's concepts, in two passes.

`rough_scores` is the query's half of BM25F, and scores every tool that matches a term. `refine`
then adjusts the scores of the best few. It favours a tool whose whole name is in the query, a tool
that has all of the query's own words, and a tool whose server matches as a whole.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from ..info import ToolInfo
from ._document import FULL_STRENGTH
from ._postings import Terms
from ._query import Concept, merge

# The most (term, tool) pairs that one search reads. Only a query to a large catalogue reaches this.
# It then loses its weakest guesses and commonest terms, which affect the order least.
_MAX_POSTINGS = 2500
# The share of its weight that a term adds for each further concept that it stands for.
_REPEAT = 0.25
_NAME_BONUS = 0.3
_LITERAL_BONUS = 0.8
_SERVER_BONUS = 0.5


class IndexedTool(NamedTuple):
    """A tool in the index."""

    server: str
    tool: ToolInfo
    terms: tuple[str, ...]
    name_terms: tuple[str, ...]


def rough_scores(concepts: Sequence[Concept], postings: Terms, size: int) -> dict[int, float]:
    """Return a score for each tool that matches, by slot. `size` is the number of all tools."""
    scores: dict[int, float] = {}
    for weights in _affordable(concepts, postings, size):
        # Two terms for the same concept do not count double: two equal scores add up to 1.4 times
        # one.
        earned: dict[int, float] = {}
        for term, weight in weights.items():
            for slot, strength in postings.get(term):
                score = weight * strength
                earned[slot] = math.hypot(earned[slot], score) if slot in earned else score
        for slot, score in earned.items():
            scores[slot] = scores[slot] + score if slot in scores else score
    return scores


def refine(
    leaders: Mapping[int, IndexedTool],
    rough: Mapping[int, float],
    concepts: Sequence[Concept],
    slots_of: Callable[[str], Set[int]],
) -> list[tuple[ToolInfo, float]]:
    """Adjust the scores of the `leaders`, and return those tools with their scores, best first."""
    trust: dict[str, float] = {}
    for concept in concepts:
        merge(trust, concept.trust)
    # A server whose tools match on average is probably about the query's subject. The average
    # includes two extra zeros, so that a server with one tool does not get that tool's score again.
    subject = {}
    for server in {entry.server for entry in leaders.values()}:
        slots = slots_of(server)
        subject[server] = math.fsum(map(rough.__getitem__, rough.keys() & slots)) / (len(slots) + 2)
    own = {concept.term for concept in concepts}
    ranked = []
    for slot, entry in leaders.items():
        # The share of the tool's name that is in the query.
        asked = sum(trust.get(term, 0) for term in entry.name_terms) / (len(entry.name_terms) or 1)
        score = rough[slot] + _SERVER_BONUS * subject[entry.server]
        # The share of the query's own words that the tool has. The fourth power makes this small
        # unless the tool has nearly all of them.
        literal = (len(own.intersection(entry.terms)) / (len(own) or 1)) ** 4
        ranked.append((entry.tool, score * (1 + _NAME_BONUS * asked + _LITERAL_BONUS * literal)))
    return sorted(ranked, key=lambda pair: (-pair[1], pair[0].name))


def _affordable(concepts: Sequence[Concept], postings: Terms, size: int) -> list[dict[str, float]]:
    """Return each concept's terms with their weights, as far as `_MAX_POSTINGS` allows.

    The query's own terms are taken first, and then the guesses in order of weight.
    """

    def rarity(count: int) -> float:
        return math.log(1 + (size - count + 0.5) / (count + 0.5))

    offers = []
    for number, concept in enumerate(concepts):
        counts = {term: count for term in concept.trust if (count := postings.count(term))}
        # A rare synonym of a common word must not weigh more than the word itself.
        ceiling = rarity(counts.get(concept.term, 0))
        for term, count in counts.items():
            weight = concept.trust[term] * min(ceiling, rarity(count))
            offers.append((term != concept.term, -weight, number, term, count))
    chosen: list[dict[str, float]] = [{} for _ in concepts]
    # A term's postings are read once, for the first concept that wants them. Further concepts only
    # add to the term's weight. The weights in `offers` are negated, for sorting.
    owners: dict[str, dict[str, float]] = {}
    spent = 0
    for _, weight, number, term, count in sorted(offers):
        if term in owners:
            owners[term][term] -= _REPEAT * weight / FULL_STRENGTH
        elif not spent or spent + count <= _MAX_POSTINGS:
            spent += count
            owners[term] = chosen[number]
            owners[term][term] = -weight / FULL_STRENGTH
    return chosen
