"""Finds the tools that best match a query, among thousands and with no model or network.

The ranking is BM25F. The same tools and query always give the same order.

- `_words` and `_lexicon` turn text into terms, and know synonyms and translations.
- `_document` says how strongly each term describes a tool, and `_postings` stores that.
- `_query` turns a query into concepts, and `_scoring` scores the tools against those.
- `_index` joins these parts, and is the place to start.
- `_embeddings`, with `_encoder` and `_vector_file`, is the optional ranker with a local model.

A search runs on the event loop, so every step has a cap on its work.
"""

from ._index import Index, Ranker
from ._query import selected_names

__all__ = ["Index", "Ranker", "selected_names"]
