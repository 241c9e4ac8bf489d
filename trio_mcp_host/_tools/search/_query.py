"""From a query to concepts: for each thing asked for, the terms that would answer it."""

import itertools
import re
from collections.abc import Iterator

import attrs

from . import _lexicon
from ._lexicon import stem
from ._postings import Postings
from ._words import bigrams, is_dense, is_stop_word, parts, words

MAX_QUERY = 1000
_MAX_WORDS = 48

# How far each kind of guess is trusted, where the query's own word is 1.
_TRANSLATION = 0.9
_SYNONYM = 0.8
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


@attrs.frozen
class Concept:
    """The query's own `term`, and how far each term that may stand for it is trusted."""

    term: str
    trust: dict[str, float]


def selected_names(query: str) -> list[str] | None:
    """The names in a `select:` query, or None for any other query."""
    keyword, colon, names = query.partition(":")
    if not colon or keyword.strip().lower() != "select":
        return None
    return [name.strip() for name in names.split(",")]


def required_words(query: str) -> list[str]:
    marked = " ".join(_REQUIRED.findall(query[:MAX_QUERY]))
    return list(dict.fromkeys(words(marked)))[:_MAX_WORDS]


def concepts(query: str, postings: Postings) -> list[Concept]:
    text, arguments = _set_arguments_aside(query[:MAX_QUERY])
    asked = [part for word in words(text)[: 2 * _MAX_WORDS] for part in _split(word, postings)]
    found: dict[str, dict[str, float]] = {}
    for position, word in enumerate(asked):
        if len(found) >= _MAX_WORDS:
            break
        for term, trust in _readings(word, postings):
            merge(found.setdefault(term, {}), trust)
        for length in (2, 3):
            phrase = asked[max(0, position + 1 - length) : position + 1]
            if len(phrase) == length and (trust := _phrase(phrase, postings)):
                for member in [w for w in phrase if not is_stop_word(w)] or phrase[:1]:
                    merge(found.setdefault(stem(member), {}), trust)
    for word in words(arguments)[:_MAX_WORDS]:
        term = stem(_lexicon.fold(word))
        found.setdefault(term, {term: _ARGUMENT})
    return [Concept(term, trust) for term, trust in found.items()]


def _set_arguments_aside(query: str) -> tuple[str, str]:
    """A URL or a path is what a tool is given. Its kind says more about the tool than its words."""
    arguments = [f"url {host}" for host in _URL.findall(query)]
    query = _URL.sub(" ", query)
    arguments += [f"file path {path}" for path in _PATH.findall(query)]
    query = _PATH.sub(lambda path: " ".join(_EXTENSION.findall(path[0])), query)
    return query, " ".join(arguments)


def _split(word: str, postings: Postings) -> list[str]:
    """`readFile` is two words, but `PowerPoint` is one."""
    whole = _lexicon.fold(word)
    if word[0].isupper() and (stem(whole) in postings or _lexicon.related(whole)):
        return [whole]
    return parts(word)


def _readings(word: str, postings: Postings) -> Iterator[tuple[str, dict[str, float]]]:
    if is_dense(word):
        for pair in bigrams(word):
            if pair in postings:
                yield pair, {pair: _BIGRAM}
        for english in _lexicon.translate_run(word):
            yield from _translated(english)
        return
    if is_stop_word(word) or not word:
        return
    term = stem(word)
    trust = _with_synonyms(word, 1.0)
    known = len(trust) > 1 or term in postings
    english = _lexicon.translate(word, inflected=not known)
    yield from _translated(english)
    if len(term) >= _SHORTEST_PREFIX:
        # "config" finds "configuration", and "repository" finds "repo". A word that nothing here
        # knows may be misspelt at the end, or be the English word in another language's dress.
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
    terms = []
    for other in itertools.chain.from_iterable(_lexicon.related(*phrase)):
        # The index holds single words, so a phrase is looked for as one: "signin", "todo".
        terms.append(other.replace("-", ""))
        # An abbreviation also finds the words that it is short for: "pr", "pull request".
        if "-" in other and "".join(word[0] for word in other.split("-")) == phrase[0]:
            terms += other.split("-")
    return dict.fromkeys(map(stem, terms), _SYNONYM)


def _phrase(phrase: list[str], postings: Postings) -> dict[str, float]:
    """Terms for neighbouring words taken together: "hacker news" may be `hackernews`."""
    trust = _synonyms(phrase)
    if (
        not is_stop_word(phrase[0])
        # Nearly every phrase fails this test, which is cheaper than stemming it.
        and postings.starting_with("".join(phrase[:-1]) + phrase[-1][:1], 1)
        and (joined := stem("".join(phrase))) in postings
    ):
        trust[joined] = _PIECE
    return trust


def _halves(word: str, postings: Postings) -> tuple[str, ...]:
    """The two known words that a compound is made of, if there are such."""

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
        trust[term] = max(value, trust.get(term, 0))
