"""Turns text into the terms that are indexed and looked up.

Identifiers are split into words, case and accents are dropped, and English words are stemmed.
Chinese, Japanese and Korean, called "dense" here, are indexed as pairs of characters and as the
English words that the glossary has for them.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator

from . import _lexicon

# Indic and Thai vowel signs are not letters to `re`, but they are inside words.
_WORD = re.compile(r"(?:[^\W_]|[\u0900-\u0e4e]){1,64}")
_ASCII_WORD = re.compile(r"[A-Za-z0-9]{1,64}")
# The boundaries in camelCase. getURLs, HTMLParser and oauth2Token have two parts each.
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z](?!s\b)[a-z])")

_STOP_WORDS = frozenset(
    """
    a about after also am an and any are as at be been being but by can could did do does doing
    for from had has have he help her here him his how i if in into is it its just let like ll m
    may mcp me might much must my need of on onto or our please re s she should so some something
    than that the their them then there these they this those through to too tool tools up us use
    used using ve very via want was we were what when where whether which while who whom whose why
    will with within would you your give tell provide kindly thanks try trying able
    al como con da de del dos du el em en la las le les los na para por que um uma un una une y
    au aux dans des et pour sur auf aus das dem den der ein eine einen einer im mit und von zu zur
    """.split()
)


def words(text: str) -> list[str]:
    """Return the runs of letters and digits, with their case unchanged."""
    if text.isascii():
        return _ASCII_WORD.findall(text)
    # Normalising can turn one character into eighteen. The slice keeps callers' caps on length
    # true.
    runs = _WORD.findall(unicodedata.normalize("NFKC", text)[: 2 * len(text)])
    return ["".join(word) for run in runs for _, word in itertools.groupby(run, is_dense)]


def parts(word: str) -> list[str]:
    """Split a camelCase word into its parts, without case or accents."""
    return [_lexicon.fold(part) for part in _HUMP.split(word)]


def is_dense(word: str) -> bool:
    """Whether this is a run of Chinese, Japanese or Korean, which may be a whole sentence."""
    # The range is from kana to hangul. A regular expression for it would be slow to compile.
    return "\u3041" <= word < "\ud7a4"


def is_stop_word(word: str) -> bool:
    return word in _STOP_WORDS


def bigrams(run: str) -> list[str]:
    """Return the overlapping pairs of characters, which match words in text that has no spaces."""
    return [run[i : i + 2] for i in range(max(1, len(run) - 1))]


def terms(text: str) -> Iterator[str]:
    """Yield every term under which a text can be found, with repeats."""
    return itertools.chain.from_iterable(map(_terms_of_word, words(text)))


@functools.lru_cache(maxsize=2048)
def _terms_of_word(word: str) -> tuple[str, ...]:
    if is_dense(word):
        english = itertools.chain.from_iterable(_lexicon.translate_run(word))
        return (*bigrams(word), *map(_lexicon.stem, english))
    pieces = parts(word)
    if len(pieces) > 1:
        pieces.append("".join(pieces))  # GitHub is found by "github" too.
    return tuple(_lexicon.stem(piece) for piece in pieces if not is_stop_word(piece))
