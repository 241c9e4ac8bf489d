"""Finding a few tools among thousands."""

from ._embeddings import EmbeddingRanker
from ._index import Index, Ranker

__all__ = ["EmbeddingRanker", "Index", "Ranker"]
