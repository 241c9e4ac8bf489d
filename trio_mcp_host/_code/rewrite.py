"""Rewrites constructs that the interpreter lacks into calls of the module `_gaps`.

`library.py` has the source of `_gaps`, and of `_regex`, which replaces `re`. The program is parsed
with CPython's `ast`, but the edits are made in the source text, and none adds or removes a line
break. So a line number in an error refers to the program as the model wrote it. Within a generator
expression of several lines, it may be another line of that expression.
"""

import ast
import collections
import itertools
import re
from collections.abc import Iterable

# These functions consume a whole generator, so it need not be lazy, and a list is faster.
_TAKE_ALL = {"dict", "list", "max", "min", "set", "sorted", "sum", "tuple"}
# The interpreter can call these methods, but cannot pass them on, as in `key=counts.get`.
_PASSED_ON = {*dir(str), *dir(dict), *dir(list), *dir(set), *dir(re.Pattern)} - {"flags", "pattern"}
_TO_BRACKET = re.compile(rb"(?:[^#\[]|#.*)*+\[")
_BACKSLASH = re.compile(r"""(\\[\\'"\r\n]|\\N\{)|\\""")
_F_STRING = re.compile(r"""(?i)\b(?:f|fr|rf)(["'])(?:\{[^{}\n]*+\}|(?!\1)[^{\n])*+\1""")


def rewritten(code: str) -> str:
    """Return the program as the interpreter should run it.

    Raises `SyntaxError` for a program that cannot be rewritten. Such a program is not run as it is,
    because it might give wrong results without an error.
    """
    code = code.removeprefix("\ufeff")
    if "\0" in code:  # Checked here because Python's own error gives no line number.
        line = code.count("\n", 0, code.index("\0")) + 1
        raise SyntaxError("it has a null character", (None, line, None, None))
    # `ast.parse` would emit a warning in the application for an escape such as "\d". So it parses a
    # copy of the same length, in which those backslashes are replaced.
    plain = _BACKSLASH.sub(lambda match: match[1] or "_", code)
    try:
        try:
            tree = ast.parse(plain)
        except SyntaxError:
            tree = ast.parse(plain := _F_STRING.sub(_with_other_quotes, plain))
        rewriter = _SourceRewriter(code.encode(), plain.encode(), tree)
        return rewriter.text_of(tree, 0, len(code.encode()))
    except (RecursionError, MemoryError):
        raise SyntaxError("it is nested too deeply") from None


def _with_other_quotes(f_string: re.Match[str]) -> str:
    """Swap the quotes inside an f-string's fields, so that Python 3.11 can parse it.

    The interpreter accepts an f-string's own kind of quote in a field, as Python 3.12 does.
    """
    prefix, quote, rest = f_string[0].partition(f_string[1])
    return prefix + quote + rest[:-1].replace(quote, "'" if quote == '"' else '"') + quote


class _SourceRewriter(ast.NodeVisitor):
    """Visits a program's tree, and collects edits to its source. All offsets count UTF-8 bytes."""

    def __init__(self, code: bytes, source: bytes, tree: ast.Module) -> None:
        # Each edit is (start, end, new text). Edits at the same offset apply in this order.
        self.edits: list[tuple[int, int, str]] = []
        self._code = code
        self._source = source  # The copy that was parsed. Its offsets are the same as in `code`.
        self._lines = [0, *itertools.accumulate(map(len, source.splitlines(keepends=True)))]
        self._bindings = _bindings(tree)
        self._uses = _uses(ast.walk(tree))
        # Visiting a call marks its arguments in the next three collections, before they are
        # visited. These arguments are used as functions, as in `key=`.
        self._passed_on: set[ast.expr] = set()
        # These are consumed whole, as by `sum`.
        self._taken_whole: set[ast.expr] = set()
        # These are given to `any` or `all`. The value is the truth value at which that function
        # stops.
        self._sought: dict[ast.expr, bool] = {}
        # The spans of the f-string fields that have been visited.
        self._fields: set[tuple[int, int]] = set()

    def text_of(self, node: ast.AST, done: int, until: int) -> str:
        """Return the code from offset `done` to `until`, with the edits for `node` applied."""
        outer, self.edits, pieces = self.edits, [], []
        self.visit(node)
        for start, end, text in sorted(self.edits, key=lambda edit: edit[0]):
            pieces += [self._code[done:start], text.encode()]
            done = end
        self.edits = outer
        return b"".join([*pieces, self._code[done:until]]).decode()

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            if alias.name == "re":
                start, _ = self._span(alias)
                self.edits.append((start, start + 2, "_regex" if alias.asname else "_regex as re"))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        if node.module == "re":
            start = self._source.index(b"re", self._span(node)[0])
            self.edits.append((start, start + 2, "_regex"))

    def visit_Call(self, node: ast.Call) -> None:
        function, name = node.func, self._meaning(node.func)
        method = function.attr if isinstance(function, ast.Attribute) else None
        self._passed_on |= {keyword.value for keyword in node.keywords if keyword.arg == "key"}
        if name in ("map", "filter"):
            self._passed_on |= {*node.args[:1]}
        if name in _TAKE_ALL or method == "join":
            self._taken_whole |= {*node.args[:1]}
        if name in ("any", "all"):
            self._sought |= dict.fromkeys(node.args, name == "any")
        if name == "asyncio.gather" and function.lineno == function.end_lineno:
            self.edits.append((*self._span(function), "_gaps.gather_"))
        elif isinstance(function, ast.Attribute) and method == "isocalendar":
            self._wrap("_gaps.extended(", function.value, ")")
        else:
            self.visit(function)
        for argument in [*node.args, *node.keywords]:
            self.visit(argument)

    def visit_Starred(self, node: ast.Starred) -> None:
        self._taken_whole.add(node.value)
        self.visit(node.value)

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> None:
        """Make a generator expression lazy. The interpreter would evaluate it as a list.

        `(a for b in c if d)` becomes `_gaps.lazy(lambda item: [a for b in item if d], c)`.
        """
        start, end = self._span(node)
        first, *inner = node.generators
        parts = [node.elt, *first.ifs, *inner]
        if node in self._taken_whole:
            self.generic_visit(node)
            return
        if not self._fits_in_lambda([each for part in parts for each in ast.walk(part)]):
            problem = "a generator expression cannot await, or set an outer name. Use a loop."
            raise SyntaxError(problem, (None, node.lineno, None, None))

        def enclosed(part: ast.expr) -> str:
            return f"({self.text_of(part, *self._span(part))})"

        text = "\n" * (node.elt.lineno - node.lineno) + enclosed(node.elt)
        is_sought = node in self._sought and not inner
        opening = f"_gaps.first({self._sought[node]}, " if is_sought else "_gaps.lazy("
        for loop in reversed(node.generators):
            conditions = "".join(f" if {enclosed(condition)}" for condition in loop.ifs)
            results = f"[{text} for {enclosed(loop.target)} in _gaps_item{conditions}]"
            text = f"{opening}lambda _gaps_item: {results}, {enclosed(loop.iter)})"
            if loop is not node.generators[-1]:
                text = f"_gaps.flat({text})"
        breaks = self._code.count(b"\n", start, end) - text.count("\n")
        self.edits.append((start, end, "(" + text + "\n" * breaks + ")"))

    def visit_Attribute(self, node: ast.Attribute) -> None:
        """Wrap a built-in type's method that is passed as a function, as in `key=counts.get`."""
        if node in self._passed_on and node.attr in _PASSED_ON:
            self._wrap("_gaps.Method(", node.value, f", lambda o, *a: o.{node.attr}(*a))")
            _, end = self._span(node)
            self.edits.append((end - len(node.attr), end, "call"))
        else:
            self.visit(node.value)

    def visit_Delete(self, node: ast.Delete) -> None:
        """`del a[b], c[d]` becomes `_gaps.delete(a)(b), _gaps.delete(c)(d)`."""
        items = [target for target in node.targets if isinstance(target, ast.Subscript)]
        keys = (inner for item in items for inner in ast.walk(item.slice))
        if len(items) < len(node.targets) or any(isinstance(key, ast.Slice) for key in keys):
            return
        start, first = self._span(node)[0], self._span(items[0])[0]
        if self._source[start:first].strip(b" ") != b"del":
            return
        self.edits.append((start, first, ""))
        for item in items:
            self._wrap("_gaps.delete(", item.value, ")")
            (_, owner_end), (_, end) = self._span(item.value), self._span(item)
            opening = _TO_BRACKET.match(self._source, owner_end)
            assert opening
            self.edits.append((opening.end() - 1, opening.end(), "(("))
            self.visit(item.slice)
            self.edits.append((end - 1, end, "))"))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> None:
        """Rewrite inside an f-string's field, where that is safe.

        A field is skipped if Python 3.11 reports a wrong position for it, or if it prints its own
        source, as `{x=}` does.
        """
        start, end = span = self._span(node.value)
        try:
            found = ast.parse(self._source[start:end], mode="eval").body
        except SyntaxError:
            return
        is_shown = self._source[end:].lstrip(b") ").startswith(b"=")
        if ast.dump(found) == ast.dump(node.value) and not (is_shown or span in self._fields):
            self._fields.add(span)
            self.visit(node.value)

    def _fits_in_lambda(self, nodes: list[ast.AST]) -> bool:
        """Whether the nodes work in a lambda: no `await`, and no `:=` to a name used elsewhere."""
        uses = _uses(nodes)
        assigned = [node.target.id for node in nodes if isinstance(node, ast.NamedExpr)]
        is_contained = all(uses[name] == self._uses[name] for name in assigned)
        return is_contained and not any(isinstance(node, ast.Await) for node in nodes)

    def _meaning(self, node: ast.expr) -> str:
        """Return the full name of the import or built-in that `node` must be, or "" if unsure."""
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            return f"{self._meaning(node.value)}.{node.attr}"
        if not isinstance(node, ast.Name):
            return ""
        meaning, *others = self._bindings.get(node.id, {node.id})
        return "" if others else meaning

    def _wrap(self, before: str, node: ast.expr, after: str) -> None:
        """Put `node` in brackets, between the texts `before` and `after`."""
        start, end = self._span(node)
        self.edits.append((start, start, before + "("))
        self.visit(node)
        self.edits.append((end, end, ")" + after))

    def _span(self, node: ast.expr | ast.stmt | ast.alias) -> tuple[int, int]:
        assert node.end_lineno and node.end_col_offset is not None
        start = self._lines[node.lineno - 1] + node.col_offset
        return start, self._lines[node.end_lineno - 1] + node.end_col_offset


def _uses(nodes: Iterable[ast.AST]) -> collections.Counter[str]:
    """Count how often each name appears."""
    return collections.Counter(node.id for node in nodes if isinstance(node, ast.Name))


def _bindings(tree: ast.Module) -> dict[str, set[str]]:
    """Map each name that the program binds to the imports that bind it, plus "" for other ways."""
    bound = collections.defaultdict(set)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                bound[alias.asname or alias.name].add(module + alias.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound[node.id].add("")
        elif isinstance(node, ast.arg):
            bound[node.arg].add("")
        elif not isinstance(node, ast.alias) and isinstance(getattr(node, "name", None), str):
            bound[vars(node)["name"]].add("")  # Such as `def`, `class` and `except ... as`.
    return bound
