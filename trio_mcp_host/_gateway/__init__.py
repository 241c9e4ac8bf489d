"""This package offers all the servers of a host to MCP clients, as if they were one server.

`gateway.py` puts the parts together. A message arrives through `wire/`, which finds its user
(`users/`) and hands it to that user's `Dispatcher` (`dispatch.py`). Lists come from `offer.py`.
Calls go through `calls.py` to the host's call path, and `state.py` picks the server process.

Four words have a fixed meaning here. An *account* is one user at one address (`/mcp` or a group's).
A *client* is one editor or program of that user. A *legacy* client or server speaks a revision
before 2026-07-28, which has sessions, and a *modern* one speaks 2026-07-28, which has none. An
*instance* is a process or session of a server that runs for a single client.
"""
