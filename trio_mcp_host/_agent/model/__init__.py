"""This package sends a conversation's requests to its model.

`asking.py` sends a request and recovers from its failure. `compaction.py` and `keeping.py` shorten
a conversation that no longer fits the model's context window.
"""
