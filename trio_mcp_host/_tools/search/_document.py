"""Works out how strongly each term describes one tool: the document's half of BM25F.

A term counts for more in the tool's name than in its description, and for least in its schema. Only
the start of a long description or schema is read.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Mapping

from ..info import ToolInfo
from ._words import terms

FULL_STRENGTH = 1000

_MAX_NAME = 200
_MAX_TEXT = 1500
_MAX_TERMS = 400
_MAX_SCHEMA_NODES = 100
_SATURATION = 0.9  # BM25's k1.
_LENGTH_BIAS = 0.6  # BM25's b.


def strengths(tool: ToolInfo) -> dict[str, int]:
    """Return each of the tool's terms with its strength, from 0 up to `FULL_STRENGTH`."""
    description = tool.description[:_MAX_TEXT].strip()
    # The first line says what a tool does. The rest is usage notes, which often mention other
    # tools.
    summary, _, notes = description.partition("\n")
    # BM25 compares a field's length with the average over all documents. Constants are used here
    # instead, so that a tool need not be indexed again when other servers come and go.
    fields = (
        # text, weight, usual number of terms
        (tool.tool[:_MAX_NAME], 3.0, 3),
        (tool.title[:_MAX_NAME], 1.0, 3),
        (tool.server[:_MAX_NAME], 1.5, 2),
        (summary, 1.0, 15),
        (notes, 0.35, 30),
        (" ".join(_schema_texts(tool.input_schema))[:_MAX_TEXT], 0.3, 30),
    )
    use: dict[str, float] = {}
    for text, weight, usual in fields:
        counts = Counter(terms(text))
        share = weight / (1 + _LENGTH_BIAS * max(0, counts.total() / usual - 1))
        for term, count in counts.items():
            use[term] = use.get(term, 0) + count * share
    kept = itertools.islice(use.items(), _MAX_TERMS)
    return {term: int(FULL_STRENGTH * n / (n + _SATURATION)) for term, n in kept}


def name_terms(tool: ToolInfo) -> tuple[str, ...]:
    """Return the terms of the tool's name, without those that repeat its server's name."""
    server = set(terms(tool.server[:_MAX_NAME]))
    return tuple(term for term in terms(tool.tool[:_MAX_NAME]) if term not in server)


def _schema_texts(schema: object) -> Iterator[str]:
    """Yield a schema's parameter names, descriptions and choices, outermost first.

    The schema is not trusted to be well formed.
    """
    queue = deque([schema])
    for _ in range(_MAX_SCHEMA_NODES):
        if not queue:
            return
        node = queue.popleft()
        if isinstance(node, str):
            yield node[:_MAX_NAME]
        elif isinstance(node, list):
            queue.extend(node[:_MAX_SCHEMA_NODES])
        elif isinstance(node, Mapping):
            for key in ("description", "enum", "items", "anyOf", "oneOf", "allOf"):
                if key in node:
                    queue.append(node[key])
            for key in ("properties", "$defs"):
                if isinstance(named := node.get(key), Mapping):
                    for pair in itertools.islice(named.items(), _MAX_SCHEMA_NODES):
                        queue.extend(pair)
