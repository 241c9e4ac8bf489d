"""How well tools answer a query: the query half of BM25F, and a second look at the leaders."""

import math
from collections.abc import Callable, Mapping, Sequence, Set

import attrs

from ..info import ToolInfo
from ._document import FULL_STRENGTH
from ._postings import Terms
from ._query import Concept, merge

# The most (term, tool) pairs that one search reads. Only queries to large catalogues reach it, and
# they lose their weakest guesses and commonest terms, which would have moved the order least.
_MAX_POSTINGS = 2500
_REPEAT = 0.25
_NAME_BONUS = 0.3
_LITERAL_BONUS = 0.8
_SERVER_BONUS = 0.5


@attrs.frozen
class IndexedTool:
    """A tool in the index."""

    server: str
    tool: ToolInfo
    terms: tuple[str, ...]
    name_terms: tuple[str, ...]


def rough_scores(concepts: Sequence[Concept], postings: Terms, size: int) -> dict[int, float]:
    """A score for each tool that matches, by slot, out of `size` tools in all."""
    scores: dict[int, float] = {}
    for weights in _affordable(concepts, postings, size):
        # A second word for the same thing adds a little: two equal ones are worth 1.4 of one.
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
    """The leading tools, best first, after evidence that costs too much to gather for all."""
    trust: dict[str, float] = {}
    for concept in concepts:
        merge(trust, concept.trust)
    # A server whose tools match on the whole is about the query's subject. Two blanks join the
    # average, because a server of one tool says nothing that the tool did not.
    subject = {}
    for server in {entry.server for entry in leaders.values()}:
        slots = slots_of(server)
        subject[server] = math.fsum(map(rough.__getitem__, rough.keys() & slots)) / (len(slots) + 2)
    own = {concept.term for concept in concepts}
    ranked = []
    for slot, entry in leaders.items():
        # A name that the query wholly accounts for beats one with words to spare.
        asked = sum(trust.get(term, 0) for term in entry.name_terms) / (len(entry.name_terms) or 1)
        score = rough[slot] + _SERVER_BONUS * subject[entry.server]
        # A tool that has all of the query's own words needs no guesses. Having some says little.
        literal = (len(own.intersection(entry.terms)) / (len(own) or 1)) ** 4
        ranked.append((entry.tool, score * (1 + _NAME_BONUS * asked + _LITERAL_BONUS * literal)))
    return sorted(ranked, key=lambda pair: (-pair[1], pair[0].name))


def _affordable(concepts: Sequence[Concept], postings: Terms, size: int) -> list[dict[str, float]]:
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
    # A term is read once, for the concept with the best claim. The others add to its weight.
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
