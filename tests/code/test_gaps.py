"""What we add to the interpreter must do what CPython does, and leave line numbers true."""

import builtins
import contextlib
import random
import warnings

import pytest
import trio

from tests.support.office import Office
from tests.support.programs import run_code
from trio_mcp_host._code.rewrite import rewritten

pytest.importorskip("pydantic_monty")

ATTEMPT = """
def attempt(work):
    try:
        print(repr(work()))
    except Exception as error:
        print(type(error).__name__)
"""


def texts(*parts, longest=8):
    dice = random.Random(0)
    return ["".join(dice.choices(parts, k=dice.randrange(longest))) for _ in range(300)]


def for_each(values, imports, *expressions):
    lines = [f"    attempt(lambda: {expression})" for expression in expressions]
    return "\n".join([imports, f"for x in {values!r}:", *lines])


def file_operations():
    dice = random.Random(0)
    choices = (
        r"write('é\r\nb\rc\n') write('') write(1) writelines(['x','y\n']) read() read(2) readline()"
        " readlines() tell() seek(0) seek(3) seek(40) seek(-1) seek(0,2) seek(1,1) truncate()"
        " truncate(2) getvalue()"
    ).split()
    for opening in ("", r"'a\r\nb\rc'", r"'a\r\nb\rc', newline=''") * 8:
        yield f"with io.StringIO({opening}) as f:"
        yield from (f"    attempt(lambda: f.{step})" for step in dice.choices(choices, k=20))
        yield f"attempt(lambda: f.{dice.choice(['read()', 'tell()', 'getvalue()'])})"


PROGRAMS = {
    "StringIO": "\n".join(["import io", *file_operations()]),
    "textwrap": for_each(
        texts(" ", "  ", "\t", "\n", "\n ", "a", "é", longest=14),
        "import textwrap",
        "textwrap.dedent(x)",
        "textwrap.indent(x, '> ')",
    ),
    "urlparse": for_each(
        texts("HTTP:", "x+y:", "//", "/", "a.b", ":80", ";p", "?", "#", "@", "\n"),
        "from urllib.parse import urlparse, urlsplit",
        "urlparse(x)",
        "urlsplit(x)",
    ),
    "quoting": for_each(
        texts("%", "%C3", "%a9", "%2", "é", " ", "/", "+", "~", "z", "="),
        "import urllib.parse\nfrom urllib import parse",
        "[parse.quote(x), parse.quote(x, safe='é='), parse.quote_plus(x), parse.unquote(x)]",
        "[urllib.parse.urlencode({x: [x], 1: None}), parse.urlencode([(x, x.encode())])]",
    ),
    "templates": for_each(
        texts(r"\1", r"\2", r"\g<n>", r"\g<0>", r"\n", r"\\", r"\.", r"\0", r"\101", "$1", "n"),
        "import re as regex\nfrom re import sub\np = regex.compile('(?P<n>a)(b)?')",
        "[p.sub(x, 'éabca'), p.subn(x, 'aaa', 2), sub(p, x, 'ab', count=-1)]",
        "regex.subn('(?P<n>A)(b)?', x, 'aba', flags=regex.I)",
    ),
    "functions as replacements": r"""
import re
print(re.sub(r"\d+", lambda m: str(int(m[0]) * 2), "é1 b22"), re.sub("a", lambda m: None, "bab"))
print((None or re.compile("^", re.M)).subn(lambda m: "> ", "a\nb"))
print(re.subn("b+", lambda m: "-", "babb"), re.subn("", "-", "éa", count=2))
attempt(lambda: re.sub("a", lambda m: 1, "a"))
""",
    "isocalendar": for_each(
        list(range(0, 3000, 13)),
        "from datetime import datetime, timedelta",
        "tuple((datetime(2020, 12, 21) + timedelta(x)).isocalendar())",
        "(datetime(2020, 12, 21) + timedelta(x)).date().isocalendar().week",
    ),
    "heapq and operator": for_each(
        [-1, 0, 1, 2, 9],
        "import heapq, datetime\nfrom operator import attrgetter, itemgetter"
        "\nr = ['b1', 'a2', 'b0']",
        "[heapq.nlargest(x, r, key=itemgetter(0)), heapq.nsmallest(x, r), itemgetter(0, x)(r)]",
        "attrgetter('day', 'year')(datetime.date(2020, 1, x))",
    ),
    "methods as values": """
d = {"é": 1, "B": 3, "a": 2}
print("é", max(d, key=d.get), sorted(d, key=str.lower), sorted(d, key=(None or ["a", *d]).index))
print(list(map(str.split, ["a,b"], [","])), list(filter(str.isupper, d)))
print(list(map("<{}>".format, d)))
print(f"é {max(d, key=d.get)} {min(d, key=d.get)!r:>5}")
attempt(lambda: list(map(str.lower, [b"A"])))
""",
    "del": """
from collections import Counter
d, c = {"a": [1, 2, 3], (1, 2): 0, "b": {"c": 1}}, Counter("ab")
del d["a"][-1], d[1, 2], c["z"], c["a"]
if d: del (d  # [
    )["b"][
    max(d["b"], key=d["b"].get)]; print(d, c)
def remove(owner, key):
    del owner[key]
for owner, key in [(d, "z"), ([], 0), ((1,), 0), ({1}, 1), ([1], "a")]:
    attempt(lambda: remove(owner, key))
""",
    "next": """
print(next(n for n in [1, 2] if n > 1), next((n for n in []), "none"), next(iter([3])))
attempt(lambda: next(n for n in []))
""",
    "generators": """
import datetime, itertools, random, time
seen, log = set(), []
for row in (y for x in [[1, 1], [2, 1]] if x for y in x if y not in seen):
    seen.add(row), print(row)
for items in (n for n in range(5)), enumerate("abc", 1), zip("abc", range(9)), reversed([1, 2, 3]):
    print([list(itertools.islice(items, 2)) for _ in range(4)])
print(any(log.append(n) or n > 1 for n in[1, 2, 3]), log, next(1 / n for n in (1, 0)))
print(all(datetime.datetime.now().year + random.random() + time.time() > n for n in [1]))
print(next(half for n in [1, 4] if (half := n // 2)))
def deep(n): return n == 0 or all(deep(k) for k in [n - 1])
print(deep(100), all(1 / n > 1 for n in [1, 0]), any(b for a in [[0], [2], 0] for b in a))
async def rows(): return [("é", 1, 2)]
print(next((  # A comment.
    (a, [*(c for c in b)], next(c for c in b))
    for a, *b in await rows()
    if a
)), f"{any(n for n in [0])}")
def walk(tree, queue):
    for n, node in enumerate(queue):
        queue.extend(child for child in tree[node] if all(child != old for old in queue))
    return queue
print(walk({1: [2], 2: [3, 1], 3: []}, [1]), dict(zip("ab", (n for n in itertools.count()))))
attempt(lambda: list(zip("a", "bc", strict=True)))
""",
    "the end of a text": for_each(
        texts("a", "1", "$", "\n", "\n", longest=5),
        "import json, re",
        r"[re.findall(p, x) for p in (r'\d$', '(?m)a$', r'[$]\$?$', '(?m:1$)|a$', '(?s:.)$')]",
        r"[bool(re.match(r'^\w+$', x)), re.sub('a$', '-', x), re.split('1$', x)]",
        r"re.findall('a $  # (', x, re.M | re.X)",
    ),
    "re as a value": r"""
import re
replace = re.sub
print(replace("a", r"\n$0", "a"), list(filter(re.compile("a").match, "ab")))
print(next(re.finditer("a", "ba")).start(), isinstance(re.compile("a"), re.Pattern))
""",
    "gather": """
import asyncio
async def invert(n):
    return 1 / n
same = invert(2)
for each in await asyncio.gather(same, invert(0), same, return_exceptions=True):
    print(type(each).__name__)
print(await asyncio.gather(invert(1), return_exceptions=False))
""",
    "variables named like built-ins": "\n".join(
        f"print([f'{{{name}}}' for {name} in [1]])" for name in dir(builtins) if name[0].islower()
    ),
    "a built-in that a loop replaces": "for n in 0, 1:\n    print(n and id)\n    id = 5",
    "the program's own names": """
import io
class Own:
    def sub(self, n): return n
    def get(self, n): return -n
re = Own()
len = isinstance = None
def next(items): return "own"
print(re.sub(1), max([1, 2], key=re.get), next(n for n in [1]), io.StringIO("a").read())
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
async def test_it_does_what_cpython_does(name):
    code = ATTEMPT + PROGRAMS[name]
    with contextlib.closing(Office()) as office:
        expected, _ = await trio.to_thread.run_sync(office.run_on_cpython, code)
    assert (await run_code(code)).text.split("\n") == expected.split("\n")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_an_error_has_the_programs_own_line(newline):
    lines = ["import re", "d = {'é': 1}", "del d[", "  'é']", "re.sub('a', lambda m: d['b'], 'a')"]
    said = await run_code(newline.join(lines))
    assert "at line 5. KeyError" in said.text
    assert f"Line 5 is: {lines[4]}" in said.text


async def test_the_added_modules_are_no_way_to_files():
    assert (await run_code("open('/io.py').read()")).failed
    assert "No module named 'socket'" in (await run_code("import socket")).text


@pytest.mark.parametrize("code", ["f'{max(d, key=d.get) = }'", "del a[1:]"])
def test_what_cannot_be_rewritten_is_left_as_it_is(code):
    assert rewritten(code) == code


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("del d[", "line 1. SyntaxError"),
        ("\0", "SyntaxError"),
        ("(" * 999, "SyntaxError"),
        ("1" + "+1" * 20_000, "nested too deeply"),
        ("any((last := n) for n in [1, 2]), last", "Use a loop"),
        ("import re\nre.findall(r'(?a)\\w', 'é')", "no ASCII flag"),
        ("import re\nre.findall(r'\\w', 'é', re.A)", "no attribute 'A'"),
        ("(\n n\n for n in [1]\n)\n1 / 0", "line 5. ZeroDivisionError"),
    ],
    ids=range(8),
)
async def test_what_would_give_another_result_is_refused(code, problem):
    said = await run_code(code)
    assert said.failed and problem in said.text


@pytest.mark.parametrize("start", ["#" * 90_000, 'f"{" ".join(["a"])}"'], ids=["long", "quotes"])
async def test_every_program_that_runs_has_the_additions(start):
    assert (await run_code(start + "\nimport re\nre.sub('a', r'b\\n', 'a')")).text == "b\n"


def test_an_odd_escape_warns_nobody():
    with warnings.catch_warnings(record=True, action="always") as heard:
        assert rewritten(r"del d['\d\\\'']") == r"_gaps.delete((d))(('\d\\\''))"
    assert heard == []
