"""Describes and works around the gaps between the interpreter's Python and CPython.

`library.py` and `rewrite.py` close the common gaps, where that can be done with exactly CPython's
behaviour. This module has the code that runs before each program, and the text that tells the model
which gaps remain.

A program can use these modules:

- Whole or nearly whole: base64, bisect, copy, csv, datetime, decimal, fnmatch, hashlib, itertools,
  json, math, os.path, random, re, statistics, time and tomllib.
- In part: asyncio (`gather`, `sleep`, `create_task`, `wait`, `run`), collections (`Counter`,
  `defaultdict`, `deque`, `namedtuple`), dataclasses, functools and typing.
- From `library.py`: `io.StringIO`; `textwrap.dedent` and `indent`; `heapq.nlargest` and
  `nsmallest`; `operator.itemgetter`, `attrgetter`, `add` and `mul`; and from `urllib.parse`,
  `urlparse`, `urlsplit`, `urlencode`, `quote`, `quote_plus` and `unquote`.

The two modules also add lazy generator expressions, `enumerate`, `zip` and `reversed`;
`gather(return_exceptions=True)`; `re.subn`, `re.VERBOSE`, and a function or an escape as the
replacement in `re.sub`; `del d[key]`; `isocalendar()`; and a built-in type's method as a `key`, or
as the function of `map` or `filter`.

Besides what `MISSING` lists, these are errors: `del` of a slice, `re.ASCII`, and a generator
expression whose `:=` sets a name that is used outside it.
"""

# Part of the description of `RunCode`.
MISSING = (
    "It is a subset of Python, without yield, async with, async for, exception classes, super, "
    "method decorators such as property, del of a name, or third-party packages. "
    "asyncio has no Semaphore, Queue or timeouts; gather in batches. "
    "re skips an empty match that touches the match before it. "
    "Most of json, re, csv, datetime, math, statistics, decimal, random, collections, itertools, "
    "base64 and hashlib is there, and io.StringIO, but only a little of the other modules."
)

# At the top level, the interpreter takes `id` in `[id for id in ids]` for the built-in function,
# unless there is a global of that name. So each built-in is made a global before the program runs.
_BUILT_INS = """
    abs all any bin bool bytes chr complex dict divmod enumerate eval exec filter float format
    frozenset getattr hasattr hash hex id int isinstance issubclass iter len list locals map max
    min next object oct open ord pow print property range repr reversed round set setattr slice
    sorted str sum tuple type zip
""".split()

# Runs in the worker after the prelude, and shares the program's globals.
SOURCE = "\n".join(
    [
        "import _gaps",
        *(f"{name} = {name}" for name in _BUILT_INS),
        # The interpreter's versions return lists, which unlike iterators can be read twice.
        *(f"{name} = _gaps.{name}_" for name in ("enumerate", "reversed", "zip")),
    ]
)
