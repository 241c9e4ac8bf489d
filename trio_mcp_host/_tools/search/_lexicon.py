"""What search knows about language: stems, a thesaurus and a glossary."""

import functools
import importlib.resources
import re
import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence

_ACCENT = re.compile("[\u0300-\u036f]")
_SHORTEST_ROOT = 4
_LONGEST_DENSE_WORD = 8


def fold(text: str) -> str:
    """Drop case and accents."""
    if text.isascii():
        return text.lower()
    bare = _ACCENT.sub("", unicodedata.normalize("NFD", text.casefold()))
    return unicodedata.normalize("NFC", bare)


@functools.lru_cache(maxsize=2048)
def stem(word: str) -> str:
    """The English stem of a folded word."""
    return _stemmer(threading.get_ident())(word)


@functools.lru_cache(maxsize=8)
def _stemmer(thread: int) -> Callable[[str], str]:
    """One for each thread that runs a host, because a stemmer has state."""
    import snowballstemmer  # type: ignore[import-untyped]

    stemmer = snowballstemmer.stemmer("english")
    stemmer.maxCacheSize = 0  # The C build's own cache would double ours.
    stem_word: Callable[[str], str] = stemmer.stemWord
    return stem_word


def load() -> None:
    """Read the word lists now, so that the first search need not."""
    _thesaurus()
    _glossary()


def related(*phrase: str) -> list[list[str]]:
    """For each sense of a word or phrase, what can stand for it. Phrases are hyphenated."""
    # Stemming all of the thesaurus would slow start-up, so only likely entries are stemmed.
    likely = _thesaurus().get(_key(phrase))
    if not likely:
        return []
    stems = list(map(stem, phrase))
    # A stem differs from the start of its word in the last letter at most.
    start = stems[0][:-1]
    return [
        others
        for entry, others in likely
        if entry.startswith(start) and list(map(stem, entry.split("-"))) == stems
    ]


def translate(word: str, *, inflected: bool) -> list[str]:
    """The English for a folded word, if the glossary has it."""
    # An ending is shorter than its root.
    shortest = max(_SHORTEST_ROOT, len(word) * 3 // 5) if inflected else len(word)
    for length in range(len(word), min(shortest, len(word)) - 1, -1):
        if english := _glossary().get(word[:length]):
            return english
    return []


def translate_run(run: str) -> Iterator[list[str]]:
    """The English for each known word in a run without spaces, taking the longest each time."""
    glossary = _glossary()
    start = 0
    while start < len(run):
        for end in range(min(len(run), start + _LONGEST_DENSE_WORD), start, -1):
            if run[start:end] in glossary:
                yield glossary[run[start:end]]
                break
        start = end


def _key(phrase: Sequence[str]) -> str:
    """The first two letters of each word, which inflection leaves alone."""
    return " ".join([word[:2] for word in phrase])


@functools.cache
def _thesaurus() -> dict[str, list[tuple[str, list[str]]]]:
    table: dict[str, list[tuple[str, list[str]]]] = {}
    for line in _lines("thesaurus.txt"):
        entries, _, suggested = line.partition(">")
        others = (suggested or entries).split()
        for entry in entries.split():
            table.setdefault(_key(entry.split("-")), []).append((entry, others))
    return table


@functools.cache
def _glossary() -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for line in _lines("glossary.txt"):
        english, _, foreign = line.partition(":")
        table.update(dict.fromkeys(foreign.split(), english.split()))
    return table


def _lines(name: str) -> list[str]:
    text = importlib.resources.files(__package__).joinpath(name).read_text("utf-8")
    return [line for line in text.splitlines() if line and not line.startswith("#")]
