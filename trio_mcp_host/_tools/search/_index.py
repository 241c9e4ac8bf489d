"""The index of every server's tools."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Protocol

import attrs
import trio

from ..._concurrency import map_with_checkpoints
from ..info import ToolInfo
from . import _document, _lexicon, _query, _words
from ._postings import Layers, Postings, Terms
from ._scoring import IndexedTool, refine, rough_scores

_TERMS_PER_SLICE = 400
_LEAST_COST = 50  # A tool with few distinct terms takes time too.
_LEADERS = 50
# Marks a whole name among the terms. No word starts with it.
_EXACT = "="

Visible = Callable[[ToolInfo], bool] | None


class Ranker(Protocol):
    """Orders tools for a query, in place of the keyword ranking."""

    async def rank(
        self, query: str, tools: Sequence[ToolInfo], scores: Mapping[str, float]
    ) -> Sequence[ToolInfo]:
        """Return those of `tools` that answer `query`, best first.

        `tools` is every tool that the search may return. `scores` has a positive keyword score,
        by issued name, for the best keyword matches among them.
        """


class Index:
    """Keyword search over tools that come and go a server at a time.

    With a `parent`, it searches the parent's tools too, but for those of the servers in `hiding`.
    The results are those that a single index of the same tools would give.
    """

    def __init__(self, parent: "Index | None" = None, hiding: Collection[str] = ()) -> None:
        self._parent = parent
        self._hiding = hiding
        self._postings = Postings()
        self._entries: dict[int, IndexedTool] = {}
        self._servers: dict[str, dict[int, IndexedTool]] = {}
        # Hidden tools whose postings the next `put` takes out.
        self._retired: list[tuple[int, tuple[str, ...]]] = []
        # Trio runs every runnable task before it looks at I/O again. If 200 servers each ran a
        # slice in one round, the slices would add up to one long stall, so they take turns.
        self._turn = trio.Lock()

    async def put(self, server: str, tools: Sequence[ToolInfo]) -> None:
        """Replace a server's tools, all at once at the end. Cancelled, it changes nothing."""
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
        if kept and self._servers.get(server) is not before:  # They were removed meanwhile.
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
        self._retire(entries)

    def search(self, query: str, limit: int, visible: Visible = None) -> list[ToolInfo]:
        """The best matches for keywords and `+required` words, or the tools of `select:a,b`."""
        search = _Search(self._corpus(), visible)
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
        search = _Search(corpus, visible)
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
        return _first(limit, _Search(self._corpus(), visible).named([query.strip()]) + kept)

    def _corpus(self) -> "_Corpus":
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
        # The parent may since have issued a name that is taken here.
        for entry in self._entries.values():
            rivals = parent.terms.slots(_EXACT + entry.tool.name)
            hidden |= {slot for slot in rivals if parent.entry(slot).tool.name == entry.tool.name}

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
        # Again, for what other servers retired meanwhile: hidden postings slow every search.
        yield from self._purge()

    def _purge(self) -> Iterator[int]:
        while self._retired:
            slot, terms = self._retired.pop()
            self._postings.drop(slot, terms)
            yield max(len(terms), _LEAST_COST)

    def _retire(self, entries: Mapping[int, IndexedTool]) -> None:
        self._postings.toggle(entries)
        self._retired += [(slot, entry.terms) for slot, entry in entries.items()]


@attrs.frozen(kw_only=True)
class _Corpus:
    """All that one index can find, its parent's tools included. It holds until a checkpoint."""

    terms: Terms
    size: int
    entry: Callable[[int], IndexedTool]
    slots: Callable[[], Set[int]]
    slots_of: Callable[[str], Set[int]]


@attrs.frozen
class _Search:
    _corpus: _Corpus
    _visible: Visible

    def named(self, names: Sequence[str]) -> list[ToolInfo]:
        """The tools with these issued or original names, in the order of the names."""
        tools: list[ToolInfo] = []
        for name in dict.fromkeys(names):
            found = [
                self._corpus.entry(slot).tool for slot in self._corpus.terms.slots(_EXACT + name)
            ]
            # One tool's original name may be another's issued name, which has the better claim.
            tools += sorted(found, key=lambda tool: (tool.name != name, tool.name))
        return list(filter(self._visible, _first(len(tools), tools)))

    def required(self, query: str) -> set[int] | None:
        """The slots that have every `+word`, or None if nothing is required."""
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
        concepts = _query.concepts(query, self._corpus.terms)
        rough = rough_scores(concepts, self._corpus.terms, self._corpus.size)
        if required is not None:
            rough = {slot: rough.get(slot, sys.float_info.min) for slot in required}
        leaders: dict[int, IndexedTool] = {}
        entry, visible = self._corpus.entry, self._visible
        wanted = max(limit, _LEADERS)
        # Ties go by name, never by slot, which depends on which server connected first.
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
    """Take a slice's worth of steps, and say whether there may be more."""
    return any(spent >= _TERMS_PER_SLICE for spent in itertools.accumulate(steps))


def _first(limit: int, tools: Sequence[ToolInfo]) -> list[ToolInfo]:
    return list({tool.name: tool for tool in tools}.values())[: max(limit, 0)]
