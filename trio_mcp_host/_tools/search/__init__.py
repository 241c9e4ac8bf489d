"""Finding a few tools among thousands."""

from ._index import Index, Ranker

__all__ = ["Index", "Ranker"]
