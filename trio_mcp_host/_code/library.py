"""Holds the source of modules that the interpreter lacks, for programs to import.

This source runs in the worker and not in the host, so it is written in the interpreter's subset of
Python. Each module has only the names that models commonly use. Those behave as in CPython, which
`tests/code/test_gaps.py` checks. Any other name is absent, so using it is an error.
"""

# The helpers that `rewrite.py` makes a program call. Its methods show what each one replaces.
_GAPS = r"""
import asyncio, collections, datetime, itertools

async def _caught(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return error

def gather_(*awaitables, return_exceptions=False):
    if return_exceptions:
        caught = {id(each): _caught(each) for each in awaitables}
        awaitables = [caught[id(each)] for each in awaitables]
    return asyncio.gather(*awaitables)

def flat(items):
    return itertools.chain.from_iterable(items)

def lazy(results_for, items):
    return flat(map(lambda item: results_for([item]), items))

# Used for `any` and `all` in place of `lazy`, because a recursive function can go only about a
# dozen levels deep through the interpreter's `map`.
def first(truth, results_for, items):
    for item in items:
        for result in results_for([item]):
            if bool(result) is truth:
                return [truth]
    return []

def enumerate_(iterable, start=0):
    return map(lambda item, number: (number, item), iterable, itertools.count(start))

def zip_(*iterables, strict=False):
    if strict or not iterables:
        return iter(zip(*iterables, strict=strict))
    return map(lambda *items: items, *iterables)

def reversed_(sequence):
    return iter(reversed(sequence))

def delete(owner):
    def remove(key):
        if isinstance(owner, collections.Counter):
            owner.pop(key, None)
        elif isinstance(owner, (dict, list)):
            owner.pop(key)
        else:
            raise TypeError("del works only on an item of a dict or a list here")
    return remove

class Method:
    def __init__(self, owner, invoke):
        self.owner, self.invoke = owner, invoke

    def call(self, *arguments):
        if not any([self.owner is kind for kind in (str, dict, list, set)]):
            return self.invoke(self.owner, *arguments)
        if not isinstance(arguments[0], self.owner):
            kind, given = self.owner.__name__, type(arguments[0]).__name__
            raise TypeError(f"a method of '{kind}' objects doesn't apply to a '{given}' object")
        return self.invoke(*arguments)

_IsoCalendarDate = collections.namedtuple("IsoCalendarDate", "year week weekday")

class _Date:
    def __init__(self, date):
        self.date = date

    def isocalendar(self):
        return _IsoCalendarDate(*[int(n) for n in self.date.strftime("%G %V %u").split()])

def extended(value):
    return _Date(value) if isinstance(value, datetime.date) else value
"""

# `rewrite.py` turns `import re` into an import of this module.
_RE = r'''
import re as _re
from re import DOTALL, I, IGNORECASE, M, MULTILINE, Match, NOFLAG, PatternError, S, error, escape

U, X = UNICODE, VERBOSE = 32, 64

_CONTROLS = dict(zip("abfnrtv\\", "\a\b\f\n\r\t\v\\"))
_PIECE = r"(?s)\\g<(\w+)>|\\(0[0-7]{0,2}|[0-7]{3})|\\([0-9]{1,2})|\\(.?)|[^\\]+"

def _template(text):
    """Make a function of a replacement text. The interpreter's own `sub` ignores escapes."""
    if "\\" not in text:
        return lambda match: text
    parts = []
    for piece in _re.finditer(_PIECE, text):
        name, octal, number, other = piece.groups()
        if group := name or number:
            parts.append([int(group) if group.isdigit() else group])
        elif octal:
            parts.append(chr(int(octal, 8)))
        elif other in _CONTROLS:
            parts.append(_CONTROLS[other])
        elif other == "" or (other and other.isascii() and other.isalpha()):
            raise error(f"bad escape {piece.group()}")
        else:
            parts.append(piece.group())
    return lambda match: "".join([p if isinstance(p, str) else match[p[0]] or "" for p in parts])

# An escape, a class, flags for all that follows, flags for a group, or one character.
_TOKEN = r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?[a-zA-Z]+\)|\(\?[a-zA-Z-]+:|."

def _before_last_newline(pattern, flags):
    """Make `$` also match before a final newline, which the interpreter's own does not."""
    is_multiline, tokens = [bool(flags & M)], []
    for token in _re.findall(_TOKEN, pattern):
        if token[0] == "(":
            on, _, off = token.partition("-")
            is_multiline.append("m" in on or (is_multiline[-1] and "m" not in off))
        elif token == ")" and len(is_multiline) > 1:
            is_multiline.pop()
        tokens.append(r"(?=\n?\Z)" if token == "$" and not is_multiline[-1] else token)
    return "".join(tokens)

class Pattern:
    def __init__(self, pattern, flags):
        if flags & ~(I | M | S | U | X) or _re.search(r"(?<!\\)\(\?[imsux]*a", pattern):
            raise NotImplementedError("re has no ASCII flag here. Write a class such as [0-9].")
        self.pattern, self.flags = pattern, flags | U
        if flags & X:
            pattern, flags = f"(?x){pattern}", flags & ~X
        self._plain = self._exact = _re.compile(pattern, flags)
        if "$" in pattern:
            self._exact = _re.compile(_before_last_newline(pattern, flags), flags)

    def _for(self, string):
        """Choose the pattern for `string`. `_exact` is slower, and needed only for a newline."""
        return self._exact if isinstance(string, str) and string.endswith("\n") else self._plain

    def search(self, string):
        return self._for(string).search(string)

    def match(self, string):
        return self._for(string).match(string)

    def fullmatch(self, string):
        return self._for(string).fullmatch(string)

    def findall(self, string):
        return self._for(string).findall(string)

    def finditer(self, string):
        return iter(self._for(string).finditer(string))

    def split(self, string, maxsplit=0):
        return self._for(string).split(string, maxsplit=maxsplit)

    def sub(self, repl, string, count=0):
        return self.subn(repl, string, count)[0]

    def subn(self, repl, string, count=0):
        # The interpreter's own `sub`, and its positions of matches, take quadratic time. `split`
        # gives the text between the matches, and after each piece the groups of the next match.
        matches = list(self.finditer(string))[: max(count, 0) if count else None]
        if not matches:
            return string, 0
        first, *rest = self.split(string, count)[:: 1 + len(matches[0].groups())]
        replace, pieces = _template(repl) if isinstance(repl, str) else repl, [first]
        for match, after in zip(matches, rest):
            new = replace(match)
            pieces += ["" if new is None else new, after]
        return "".join(pieces), len(matches)

_compiled = {}

def compile(pattern, flags=0):
    if isinstance(pattern, Pattern):
        if flags:
            raise ValueError("cannot process flags argument with a compiled pattern")
        return pattern
    if (pattern, flags) not in _compiled:
        if len(_compiled) >= 64:
            _compiled.clear()
        _compiled[pattern, flags] = Pattern(pattern, flags)
    return _compiled[pattern, flags]

def search(pattern, string, flags=0):
    return compile(pattern, flags).search(string)

def match(pattern, string, flags=0):
    return compile(pattern, flags).match(string)

def fullmatch(pattern, string, flags=0):
    return compile(pattern, flags).fullmatch(string)

def findall(pattern, string, flags=0):
    return compile(pattern, flags).findall(string)

def finditer(pattern, string, flags=0):
    return compile(pattern, flags).finditer(string)

def split(pattern, string, maxsplit=0, flags=0):
    return compile(pattern, flags).split(string, maxsplit)

def sub(pattern, repl, string, count=0, flags=0):
    return compile(pattern, flags).sub(repl, string, count)

def subn(pattern, repl, string, count=0, flags=0):
    return compile(pattern, flags).subn(repl, string, count)
'''

_IO = r"""
class StringIO:
    def __init__(self, initial_value="", newline="\n"):
        if newline not in ("", "\n"):
            raise NotImplementedError("StringIO takes only '' or '\\n' as its newline here")
        self._pieces, self._size, self._at, self._newline = [], 0, 0, newline
        self.closed = False
        self.write("" if initial_value is None else initial_value)
        self._at = 0

    def _check(self):
        if self.closed:
            raise ValueError("I/O operation on closed file")

    def getvalue(self):
        self._check()
        if len(self._pieces) != 1:
            self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def write(self, text):
        self._check()
        if not isinstance(text, str):
            raise TypeError(f"string argument expected, got '{type(text).__name__}'")
        if text:
            end, self._ahead = self._at + len(text), None
            if self._at == self._size:
                self._pieces.append(text)
            else:
                old = self.getvalue()
                self._pieces = [old[: self._at].ljust(self._at, "\0"), text, old[end:]]
            self._at, self._size = end, max(self._size, end)
        return len(text)

    def writelines(self, lines):
        for line in lines:
            self.write(line)

    def read(self, size=-1):
        text = self.getvalue()[self._at : None if size is None or size < 0 else self._at + size]
        self._at, self._ahead = self._at + len(text), None
        return text

    # The lines after the position, last first. Indexing a string takes the interpreter linear
    # time, so `readline` splits the text only once.
    _ahead = None

    def readline(self):
        self._check()
        if self._ahead is None:
            import re
            line = r"[^\n]*\n|[^\n]+" if self._newline else r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+"
            self._ahead = re.findall(line, self.getvalue()[self._at :])[::-1]
        line = self._ahead.pop() if self._ahead else ""
        self._at += len(line)
        return line

    def readlines(self):
        return list(self)

    def __iter__(self):
        return self

    def __next__(self):
        if line := self.readline():
            return line
        raise StopIteration

    def tell(self):
        self._check()
        return self._at

    def seek(self, position, whence=0):
        self._check()
        if position < 0 or whence not in (0, 1, 2):
            raise ValueError(f"cannot seek to {position} from {whence}")
        if whence and position:
            raise OSError("Can't do nonzero cur-relative seeks")
        self._at, self._ahead = (position, self._at, self._size)[whence], None
        return self._at

    def truncate(self, size=None):
        size = self._at if size is None else size
        if size < 0:
            raise ValueError(f"Negative size value {size}")
        self._pieces, self._ahead = [self.getvalue()[:size]], None
        self._size = min(self._size, size)
        return size

    def flush(self):
        pass

    def close(self):
        self.closed = True

    def __enter__(self):
        self._check()
        return self

    def __exit__(self, *error):
        self.close()
"""

_OPERATOR = """
def itemgetter(key, *more):
    if more:
        return lambda value: tuple([value[each] for each in (key, *more)])
    return lambda value: value[key]

def attrgetter(name, *more):
    def get(value, path):
        for part in path.split("."):
            value = getattr(value, part)
        return value

    if more:
        return lambda value: tuple([get(value, each) for each in (name, *more)])
    return lambda value: get(value, name)

def add(a, b):
    return a + b

def mul(a, b):
    return a * b
"""

_HEAPQ = """
def nsmallest(n, iterable, key=None):
    return sorted(iterable, key=key)[: max(n, 0)]

def nlargest(n, iterable, key=None):
    return sorted(iterable, key=key, reverse=True)[: max(n, 0)]
"""

_TEXTWRAP = r"""
from os.path import commonprefix as _commonprefix

def dedent(text):
    lines = [line if line.strip(" \t") else "" for line in text.split("\n")]
    margins = [line[: len(line) - len(line.lstrip(" \t"))] for line in lines if line]
    margin = len(_commonprefix(margins))
    return "\n".join([line[margin:] for line in lines])

def indent(text, prefix, predicate=None):
    wanted = predicate or (lambda line: line.strip())
    return "".join([prefix + line if wanted(line) else line for line in text.splitlines(True)])
"""

_URLLIB_PARSE = r"""
import collections as _collections, re as _re

_Split = _collections.namedtuple("SplitResult", "scheme netloc path query fragment")
_Parsed = _collections.namedtuple("ParseResult", "scheme netloc path params query fragment")
_URL = r"(?s)(?:([A-Za-z][A-Za-z0-9+.-]*):)?(?://([^/?#]*))?([^?#]*)(?:\?([^#]*))?(?:#(.*))?"
_WITH_PARAMS = " ftp hdl prospero http imap https shttp rtsp rtsps rtspu sip sips mms sftp tel"

def urlsplit(url):
    url = _re.sub(r"^[\x00- ]+|[\t\r\n]", "", url)
    scheme, netloc, *rest = [part or "" for part in _re.match(_URL, url).groups()]
    if "[" in netloc or "]" in netloc or not netloc.isascii():
        raise NotImplementedError("a URL's host must be ASCII, and not IPv6, here")
    return _Split(scheme.lower(), netloc, *rest)

def urlparse(url):
    scheme, netloc, path, query, fragment = urlsplit(url)
    params = ""
    if scheme in _WITH_PARAMS.split(" "):
        folder, slash, last = path.rpartition("/")
        last, _, params = last.partition(";")
        path = folder + slash + last
    return _Parsed(scheme, netloc, path, params, query, fragment)

def quote(string, safe="/"):
    def escaped(byte):
        is_safe = byte < 128 and (chr(byte).isalnum() or chr(byte) in "_.-~" + safe)
        return chr(byte) if is_safe else f"%{byte:02X}"

    data = string if isinstance(string, bytes) else string.encode()
    return "".join([escaped(byte) for byte in data])

def quote_plus(string, safe=""):
    return quote(string, safe + " ").replace(" ", "+")

def unquote(string):
    parts = _re.findall(r"(?:%[0-9A-Fa-f]{2})+|[^%]+|%", string)
    for n, part in enumerate(parts):
        if part[0] == "%" and part != "%":
            parts[n] = bytes.fromhex(part.replace("%", "")).decode("utf-8", "replace")
    return "".join(parts)

def urlencode(query):
    def text(value):
        return quote_plus(value if isinstance(value, bytes) else str(value))

    pairs = query.items() if isinstance(query, dict) else query
    return "&".join([f"{text(key)}={text(value)}" for key, value in pairs])
"""

FILES = {
    "/_gaps.py": _GAPS,
    "/_regex.py": _RE,
    "/heapq.py": _HEAPQ,
    "/io.py": _IO,
    "/operator.py": _OPERATOR,
    "/textwrap.py": _TEXTWRAP,
    "/urllib/__init__.py": "",
    "/urllib/parse.py": _URLLIB_PARSE,
}
