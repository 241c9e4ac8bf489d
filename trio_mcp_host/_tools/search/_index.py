"""Keeps the search index of a host's tools, and answers queries from it.

Indexing thousands of tools takes about a second, so it is done in short slices with a checkpoint
between them. New tools are added to the postings hidden, and are all shown at once when the last is
in. Removed tools are hidden at once, and taken out of the postings during the next `put`. A search
therefore sees a server's old list or its new list, and never a mixture.

A "slot" is the number by which the postings know a tool.
"""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple, Protocol

import attrs
import trio

from ..._concurrency import map_with_checkpoints
from ..info import ToolInfo
from . import _document, _lexicon, _query, _words
from ._postings import Layers, Postings, Terms
from ._scoring import IndexedTool, refine, rough_scores

_TERMS_PER_SLICE = 400
_LEAST_COST = 50  # The least that one tool counts towards a slice, in terms.
# How many of the best matches get the second, more costly score of `refine`.
_LEADERS = 50
# A tool's whole name is indexed as a term with this prefix, which no word has.
_EXACT = "="

# Says whether the searcher may see a tool. `None` means that it may see all tools.
Visible = Callable[[ToolInfo], bool] | None


class Ranker(Protocol):
    """The protocol for the `ranker` option, which orders the results of a tool search.

    A ranker is not asked about a `select:` query. It gets only tools that have every `+word` of the
    query, and a tool whose name is exactly the query comes first whatever the ranker says. If the
    ranker raises, or takes longer than `MCP_TIMEOUT`, a warning is logged and the keyword ranking
    is used.

    Example:
        class ReadOnlyFirst:
            async def rank(self, query, tools, scores):
                matches = [tool for tool in tools if tool.name in scores]
                return sorted(matches, key=lambda tool: (not tool.read_only, -scores[tool.name]))

        options = AgentOptions(ranker=ReadOnlyFirst())
    """

    async def rank(
        self, query: str, tools: Sequence[ToolInfo], scores: Mapping[str, float]
    ) -> Sequence[ToolInfo]:
        """Choose and order the tools for a query.

        Args:
            query: What the model or the client searched for.
            tools: Every tool that the search may return.
            scores: A positive keyword score for each of the best keyword matches, by issued name.

        Returns:
            The tools that answer the query, best first. A tool that is not in `tools` is ignored.
        """


class Index:
    """A keyword index whose tools are added and removed a server at a time.

    With a `parent`, it also searches the parent's tools, except those of the servers in `hiding`.
    The results are the same as from a single index of all those tools.
    """

    def __init__(self, parent: "Index | None" = None, hiding: Collection[str] = ()) -> None:
        self._parent = parent
        self._hiding = hiding
        self._postings = Postings()
        self._entries: dict[int, IndexedTool] = {}
        self._servers: dict[str, dict[int, IndexedTool]] = {}
        # Hidden tools whose postings the next `put` takes out.
        self._retired: list[tuple[int, tuple[str, ...]]] = []
        # Servers take turns to run a slice. Trio runs every runnable task before it checks I/O
        # again, so otherwise the slices of 200 servers would add up to one long stall.
        self._turn = trio.Lock()

    async def put(self, server: str, tools: Sequence[ToolInfo]) -> None:
        """Replace a server's tools, all at once at the end. If cancelled, it changes nothing."""
        before = self._servers.get(server)
        wanted = set(map(id, tools))
        kept = {slot: entry for slot, entry in (before or {}).items() if id(entry.tool) in wanted}
        indexed = {id(entry.tool) for entry in kept.values()}
        staged: dict[int, IndexedTool] = {}
        steps = self._stage(server, [tool for tool in tools if id(tool) not in indexed], staged)
        try:
            while True:
                async with self._turn:
                    if not _run_slice(steps):
                        break
        except BaseException:
            self._retire(staged)
            raise
        # The tools that were to be kept have been removed meanwhile, so start again.
        if kept and self._servers.get(server) is not before:
            self._retire(staged)
            await self.put(server, tools)
            return
        for slot in kept:
            del self._servers[server][slot]
        self.remove(server)
        self._servers[server] = kept | staged
        self._entries |= staged
        self._postings.toggle(staged)

    def remove(self, server: str) -> None:
        """Forget a server's tools, if it has any."""
        entries = self._servers.pop(server, {})
        for slot in entries:
            del self._entries[slot]
        self._postings.toggle(entries)
        self._retire(entries)

    def search(self, query: str, limit: int, visible: Visible = None) -> list[ToolInfo]:
        """Return the best matches for keywords and `+required` words, or the tools of `select:`."""
        search = _SearchSteps(self._corpus(), visible)
        if (names := _query.selected_names(query)) is not None:
            return search.named(names)
        ranked = search.rank(query, limit, search.required(query))
        return _first(limit, [*search.named([query.strip()]), *(tool for tool, _ in ranked)])

    async def search_with(
        self, ranker: Ranker, query: str, limit: int, visible: Visible = None
    ) -> list[ToolInfo]:
        """Like `search`, in the order that `ranker` gives."""
        await trio.lowlevel.checkpoint()
        corpus = self._corpus()
        search = _SearchSteps(corpus, visible)
        if (names := _query.selected_names(query)) is not None:
            return search.named(names)
        required = search.required(query)
        scores = {tool.name: score for tool, score in search.rank(query, limit, required)}
        tools = [corpus.entry(s).tool for s in (corpus.slots() if required is None else required)]
        tools.sort(key=lambda tool: tool.name)
        if visible is not None:
            tools = list(itertools.compress(tools, await map_with_checkpoints(visible, tools)))
        offered = {tool.name: tool for tool in tools}
        ranked = await ranker.rank(query, tools, scores) if tools else ()
        # Whatever a ranker returns, a hidden tool stays hidden.
        kept = [offered[tool.name] for tool in ranked if tool.name in offered]
        return _first(limit, _SearchSteps(self._corpus(), visible).named([query.strip()]) + kept)

    def _corpus(self) -> "_Corpus":
        """Return what can be searched now: the own tools, layered over the parent's."""
        own = _Corpus(
            terms=self._postings,
            size=len(self._entries),
            entry=self._entries.__getitem__,
            slots=self._entries.keys,
            slots_of=lambda server: self._servers.get(server, {}).keys(),
        )
        if self._parent is None:
            return own
        parent = self._parent._corpus()
        hidden = {slot for server in self._hiding for slot in parent.slots_of(server)}
        # The parent may have issued a name after this child did. The child's tool keeps the name.
        for entry in self._entries.values():
            rivals = parent.terms.slots(_EXACT + entry.tool.name)
            hidden |= {slot for slot in rivals if parent.entry(slot).tool.name == entry.tool.name}

        # Slots are numbered as in `Layers`: the parent's are even, and the child's are odd.
        def renumber(own_slots: Iterable[int], parent_slots: Iterable[int]) -> set[int]:
            inherited = {2 * slot for slot in parent_slots if slot not in hidden}
            return inherited | {2 * slot + 1 for slot in own_slots}

        return _Corpus(
            terms=Layers(self._postings, parent.terms, hidden),
            size=own.size + parent.size - len(hidden),
            entry=lambda slot: (own if slot % 2 else parent).entry(slot // 2),
            slots=lambda: renumber(own.slots(), parent.slots()),
            slots_of=lambda server: renumber(own.slots_of(server), parent.slots_of(server)),
        )

    def _stage(
        self, server: str, tools: Sequence[ToolInfo], staged: dict[int, IndexedTool]
    ) -> Iterator[int]:
        """Add hidden postings for `tools`, yielding the cost of each step in terms."""
        yield from self._purge()
        for tool in tools:
            strengths = {sys.intern(t): value for t, value in _document.strengths(tool).items()}
            strengths |= {_EXACT + tool.name: 0, _EXACT + tool.tool: 0}
            slot = self._postings.add(strengths)
            staged[slot] = IndexedTool(server, tool, tuple(strengths), _document.name_terms(tool))
            yield max(len(strengths), _LEAST_COST)
        # Purge what other servers retired meanwhile, because hidden postings slow every search.
        yield from self._purge()

    def _purge(self) -> Iterator[int]:
        """Take retired tools out of the postings, yielding the cost of each step in terms."""
        while self._retired:
            slot, terms = self._retired.pop()
            self._postings.drop(slot, terms)
            yield max(len(terms), _LEAST_COST)

    def _retire(self, entries: Mapping[int, IndexedTool]) -> None:
        """Queue tools for `_purge`. Their slots must be hidden, as staged slots already are."""
        self._retired += [(slot, entry.terms) for slot, entry in entries.items()]


class _Corpus(NamedTuple):
    """All that one index can find, with its parent's tools. Valid until the next checkpoint."""

    terms: Terms
    size: int
    entry: Callable[[int], IndexedTool]
    slots: Callable[[], Set[int]]
    slots_of: Callable[[str], Set[int]]


@attrs.frozen(eq=False, repr=False)
class _SearchSteps:
    """The steps of one search, which share a corpus and a filter."""

    _corpus: _Corpus
    _visible: Visible

    def named(self, names: Sequence[str]) -> list[ToolInfo]:
        """Return the tools with these issued or original names, in the order of the names."""
        tools: list[ToolInfo] = []
        for name in dict.fromkeys(names):
            found = [
                self._corpus.entry(slot).tool for slot in self._corpus.terms.slots(_EXACT + name)
            ]
            # One tool's original name may be another's issued name. The issued name comes first.
            tools += sorted(found, key=lambda tool: (tool.name != name, tool.name))
        return list(filter(self._visible, _first(len(tools), tools)))

    def required(self, query: str) -> set[int] | None:
        """Return the slots that have every `+word`, or `None` if the query requires no word."""
        slots = None
        for word in _query.required_words(query):
            if _words.is_dense(word):
                terms = _words.bigrams(word)
            else:
                terms = list(_words.terms(_lexicon.fold(word)))
                if not any(term in self._corpus.terms for term in terms):
                    terms = list(_words.terms(word))[:-1] or terms  # +readFile finds read_file.
            for term in terms:
                found = self._corpus.terms.slots(term)
                slots = found if slots is None else slots & found
                if not slots:
                    return slots
        return slots

    def rank(
        self, query: str, limit: int, required: set[int] | None
    ) -> list[tuple[ToolInfo, float]]:
        """Return the best visible tools with their scores: at least `limit`, if so many match."""
        concepts = _query.concepts(query, self._corpus.terms)
        rough = rough_scores(concepts, self._corpus.terms, self._corpus.size)
        if required is not None:
            rough = {slot: rough.get(slot, sys.float_info.min) for slot in required}
        leaders: dict[int, IndexedTool] = {}
        entry, visible = self._corpus.entry, self._visible
        wanted = max(limit, _LEADERS)
        # Break ties by name. The order of slots depends on which server connected first.
        by_score = sorted(rough, key=rough.__getitem__, reverse=True)
        for _, tied in itertools.groupby(by_score, key=rough.__getitem__):
            by_name = sorted(tied, key=lambda slot: entry(slot).tool.name)
            shown = (s for s in by_name if visible is None or visible(entry(s).tool))
            for slot in itertools.islice(shown, min(wanted - len(leaders), len(by_name))):
                leaders[slot] = entry(slot)
            if len(leaders) == wanted:
                break
        return refine(leaders, rough, concepts, self._corpus.slots_of)


def _run_slice(steps: Iterator[int]) -> bool:
    """Run steps until they have cost one slice, and return whether there may be more."""
    return any(spent >= _TERMS_PER_SLICE for spent in itertools.accumulate(steps))


def _first(limit: int, tools: Sequence[ToolInfo]) -> list[ToolInfo]:
    """Return the first `limit` distinct tools."""
    return list({tool.name: tool for tool in tools}.values())[: max(limit, 0)]
