"""Parses a search query, and expands its words into the terms that could match them.

Each word of the query becomes a `Concept`: the word's own term and further guesses, each with a
weight called its "trust". The own term has a trust of 1. The guesses are synonyms, translations,
words that begin with the word or that begin it, and compounds such as `hackernews` for "hacker
news". Paths, URLs and numbers count for little, apart from a file's extension.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from . import _lexicon
from ._lexicon import stem
from ._postings import Terms
from ._words import bigrams, is_dense, is_stop_word, parts, words

MAX_QUERY = 1000
# A search runs on the event loop, so it stops reading its query at the first of these limits.
_MAX_WORDS = 48
_MAX_TERMS = 24
_MAX_GUESSES = 200

# The trust in each kind of guess.
_TRANSLATION = 0.9
_PREFIX = 0.6
_PIECE = 0.7
_BIGRAM = 0.6
_ARGUMENT = 0.3

_SHORTEST_PREFIX = 4
_COGNATE_PREFIX = 6
_MAX_COMPLETIONS = 6
_LONGEST_COMPOUND = 24

_REQUIRED = re.compile(r"(?<!\S)\+(\w\S*)")
_URL = re.compile(r"(?<!\w)(?:https?://|www\.)([\w.-]+)[!-~]*", re.ASCII)
_PATH = re.compile(r"""(?<![^\s"'`(])(?:~?/|\.\.?/|[A-Za-z]:\\)[!-~]+""")
_EXTENSION = re.compile(r"\.([A-Za-z]\w{1,4})\W*$")


class Concept(NamedTuple):
    """One word of a query: its own `term`, and the `trust` in each term that may stand for it."""

    term: str
    trust: dict[str, float]


def selected_names(query: str) -> list[str] | None:
    """Return the names in a `select:` query, or `None` for any other query."""
    keyword, colon, names = query.partition(":")
    if not colon or keyword.strip().lower() != "select":
        return None
    return [name.strip() for name in names.split(",")]


def required_words(query: str) -> list[str]:
    """Return the words that are marked with `+`."""
    marked = " ".join(_REQUIRED.findall(query[:MAX_QUERY]))
    return list(dict.fromkeys(words(marked)))[:_MAX_TERMS]


def concepts(query: str, postings: Terms) -> list[Concept]:
    """Return a concept for each distinct word of the query, within the limits above."""
    text, arguments = _set_arguments_aside(query[:MAX_QUERY])
    found: dict[str, dict[str, float]] = {}
    guesses = 0
    for term, trust in _all_readings(text, postings):
        merge(found.setdefault(term, {}), trust)
        guesses += len(trust)
        if len(found) >= _MAX_TERMS or guesses >= _MAX_GUESSES:
            break
    for word in words(arguments)[:_MAX_TERMS]:
        term = stem(_lexicon.fold(word))
        found.setdefault(term, {term: _ARGUMENT})
    return [Concept(term, trust) for term, trust in found.items()]


def _set_arguments_aside(query: str) -> tuple[str, str]:
    """Split a query into its ordinary words, and the words of its URLs and paths.

    A URL or a path is an argument for the tool, so its words say little about which tool is wanted.
    """
    arguments = [f"url {host}" for host in _URL.findall(query)]
    query = _URL.sub(" ", query)
    arguments += [f"file path {path}" for path in _PATH.findall(query)]
    query = _PATH.sub(lambda path: " ".join(_EXTENSION.findall(path[0])), query)
    return query, " ".join(arguments)


def _all_readings(text: str, postings: Terms) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield a term and its guesses for each word, and for each phrase of two or three words.

    This is lazy, so that the work stops when the caller reaches a limit.
    """
    split = (part for word in words(text) for part in _split(word, postings))
    asked: list[str] = []
    for word in itertools.islice(split, _MAX_WORDS):
        if word not in asked:
            yield from _readings(word, postings)
        asked.append(word)
        for length in (2, 3):
            phrase = asked[-length:]
            if len(phrase) == length and (trust := _phrase(phrase, postings)):
                for member in [w for w in phrase if not is_stop_word(w)] or phrase[:1]:
                    yield stem(member), trust


def _split(word: str, postings: Terms) -> list[str]:
    """Split a camelCase word such as `readFile`, unless it is a known name like `PowerPoint`."""
    whole = _lexicon.fold(word)
    if word[0].isupper() and (stem(whole) in postings or _lexicon.related(whole)):
        return [whole]
    return parts(word)


def _readings(word: str, postings: Terms) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield the terms that one word stands for, each with its guesses."""
    if is_dense(word):
        for pair in bigrams(word):
            if pair in postings:
                yield pair, {pair: _BIGRAM}
        for english in _lexicon.translate_run(word):
            yield from _translated(english)
        return
    if is_stop_word(word) or not word:
        return
    if word.isdigit():
        yield word, {word: _ARGUMENT}
        return
    term = stem(word)
    trust = _with_synonyms(word, 1.0)
    known = len(trust) > 1 or term in postings
    english = _lexicon.translate(word, inflected=not known)
    yield from _translated(english)
    if len(term) >= _SHORTEST_PREFIX:
        # "config" finds "configuration", and "repository" finds "repo". An unknown word may be
        # misspelt at the end, or be a foreign word that starts like the English word, so only its
        # start has to match.
        start = term if known else term[:_COGNATE_PREFIX]
        near = postings.starting_with(start, _MAX_COMPLETIONS)
        near += [term[:end] for end in range(_SHORTEST_PREFIX + known, len(term))]
        merge(trust, dict.fromkeys(near, _PREFIX / (1 + known)))
    yield term, trust
    if not known and not english:
        for piece in _halves(word, postings):
            yield from _translated(_lexicon.translate(piece, inflected=True))
            yield stem(piece), _with_synonyms(piece, _PIECE)


def _translated(english: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
    for word in english:
        yield stem(word), _with_synonyms(word, _TRANSLATION / len(english) ** 0.5)


def _with_synonyms(word: str, trust: float) -> dict[str, float]:
    synonyms = {term: trust * value for term, value in _synonyms([word]).items()}
    return synonyms | {stem(word): trust}


def _synonyms(phrase: list[str]) -> dict[str, float]:
    """Return the thesaurus's terms for a word or a phrase, with the trust in each."""
    trust: dict[str, float] = {}
    for value, others in sorted(_lexicon.related(*phrase)):
        for other in others.split():
            # The index holds single words, so a phrase is joined into one word: "signin", "todo".
            trust[stem(other.replace("-", ""))] = value
            # An abbreviation also finds the words that it is short for: "pr", "pull request".
            if "-" in other and "".join(word[0] for word in other.split("-")) == stem(phrase[0]):
                trust |= dict.fromkeys(map(stem, other.split("-")), value)
    return trust


def _phrase(phrase: list[str], postings: Terms) -> dict[str, float]:
    """Return the guesses for neighbouring words together: "hacker news" may be `hackernews`."""
    trust = _synonyms(phrase)
    if (
        not is_stop_word(phrase[0])
        # Nearly every phrase fails this test, which is cheaper than stemming it.
        and postings.starting_with("".join(phrase[:-1]) + phrase[-1][:1], 1)
        and (joined := stem("".join(phrase))) in postings
    ):
        trust[joined] = _PIECE
    return trust


def _halves(word: str, postings: Terms) -> tuple[str, ...]:
    """Split a compound into two known words, or return nothing if that is not possible."""

    def known(piece: str) -> bool:
        return bool(_lexicon.translate(piece, inflected=True)) or stem(piece) in postings

    if len(word) <= _LONGEST_COMPOUND:
        for cut in range(3, len(word) - 2):
            if known(word[:cut]) and known(word[cut:]):
                return word[:cut], word[cut:]
    return ()


def merge(trust: dict[str, float], more: dict[str, float]) -> None:
    """Add `more` to `trust`, keeping the higher value for each term."""
    for term, value in more.items():
        if value > trust.get(term, 0):
            trust[term] = value
