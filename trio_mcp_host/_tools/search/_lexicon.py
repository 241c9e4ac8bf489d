"""Provides the stemmer, the thesaurus and the glossary that search uses.

`thesaurus.txt` has about 4,400 English words and phrases. `glossary.txt` has about 200 common terms
in nine other languages. Each file explains its format at its top, and is loaded on first use.
"""

import bisect
import functools
import operator
import re
import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import snowballstemmer  # type: ignore[import-untyped]

_ACCENT = re.compile("[\u0300-\u036f]")
# The stemmer leaves the plural on an abbreviation that lacks an early vowel: PDFs, CVEs, GPUs.
_SHORT_PLURAL = re.compile("[b-df-hj-np-tv-xz]{2,}[eu]?(?<!s)s")
_SHORTEST_ROOT = 4
_LONGEST_DENSE_WORD = 8
# The weight for each kind of thesaurus line, where the query's own word has 1: synonyms, broader or
# plainer terms (`>`), and words of the same subject (`~`).
_TRUST = {"": 0.9, ">": 0.75, "~": 0.55}

# A weight, and the words that it applies to, with spaces between them. Phrases are hyphenated.
Sense = tuple[float, str]
_ENTRY = operator.itemgetter(0)


def fold(text: str) -> str:
    """Drop case and accents."""
    if text.isascii():
        return text.lower()
    bare = _ACCENT.sub("", unicodedata.normalize("NFD", text.casefold()))
    return unicodedata.normalize("NFC", bare)


@functools.lru_cache(maxsize=2048)
def stem(word: str) -> str:
    """Return the English stem of a word that has been through `fold`."""
    if _SHORT_PLURAL.fullmatch(word):
        return word[:-1]
    return _stemmer(threading.get_ident())(word)


@functools.lru_cache(maxsize=8)
def _stemmer(thread: int) -> Callable[[str], str]:
    """Return this thread's stemmer. A stemmer has state, so threads cannot share one."""
    stemmer = snowballstemmer.stemmer("english")
    stemmer.maxCacheSize = 0  # `stem` already has a cache.
    stem_word: Callable[[str], str] = stemmer.stemWord
    return stem_word


def related(*phrase: str) -> list[Sense]:
    """Return what the thesaurus has for a word or a phrase, with an item for each of its senses."""
    # Stemming all of the thesaurus would slow start-up, so only likely entries are stemmed.
    likely = _thesaurus().get(_key(phrase))
    if not likely:
        return []
    stems = list(map(stem, phrase))
    # A word starts with its stem, unless the stem ends in e, i or l: "making" has the stem "make",
    # "copy" has "copi", and "possibility" has "possibl".
    start = stems[0][:-1] if stems[0][-1] in "eil" else stems[0]
    first, last = (bisect.bisect_left(likely, edge, key=_ENTRY) for edge in (start, start + "~"))
    return [
        sense for entry, sense in likely[first:last] if list(map(stem, entry.split("-"))) == stems
    ]


def translate(word: str, *, inflected: bool) -> list[str]:
    """Return the glossary's English for a folded word. With `inflected`, allow any short ending."""
    # The entry must cover most of the word.
    shortest = max(_SHORTEST_ROOT, len(word) * 3 // 5) if inflected else len(word)
    for length in range(len(word), min(shortest, len(word)) - 1, -1):
        if english := _glossary().get(word[:length]):
            return english
    return []


def translate_run(run: str) -> Iterator[list[str]]:
    """Yield the English for each known word in text without spaces, by the longest match."""
    glossary = _glossary()
    start = 0
    while start < len(run):
        for end in range(min(len(run), start + _LONGEST_DENSE_WORD), start, -1):
            if run[start:end] in glossary:
                yield glossary[run[start:end]]
                break
        start = end


def _key(phrase: Sequence[str]) -> str:
    """Return a phrase's key in the thesaurus: two letters of each word, which inflection keeps."""
    return " ".join([word[:2] for word in phrase])


@functools.cache
def _thesaurus() -> dict[str, list[tuple[str, Sense]]]:
    """Load the thesaurus as sorted lists of (entry, sense), by `_key`."""
    table: dict[str, list[tuple[str, Sense]]] = {}
    for line in _lines("thesaurus.txt"):
        left, sign, right = line.partition("~" if "~" in line else ">")
        links = [(left, right), (right, left)] if sign == "~" else [(left, right or left)]
        for entries, others in links:
            sense = (_TRUST[sign], others)
            for entry in entries.split():
                key = _key(entry.split("-")) if "-" in entry else entry[:2]
                table.setdefault(key, []).append((entry, sense))
    return {key: sorted(likely, key=_ENTRY) for key, likely in table.items()}


@functools.cache
def _glossary() -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for line in _lines("glossary.txt"):
        english, _, foreign = line.partition(":")
        table.update(dict.fromkeys(foreign.split(), english.split()))
    return table


def _lines(name: str) -> list[str]:
    text = Path(__file__).with_name(name).read_text("utf-8")
    return [line for line in text.splitlines() if line and not line.startswith("#")]
