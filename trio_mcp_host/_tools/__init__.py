"""Describes the servers' tools: their names, schemas and results, and how to search them.

Nothing here talks to a server. `catalogue.py` is the place to start. This package uses three names
for a tool:

- The original name is the server's own, such as `query`.
- The issued name is what the host and the model use, such as `mcp__db__query` (`names.py`).
- The served name is what a gateway's clients see, such as `db__query` (`served.py`).
"""
