"""This package holds a conversation as a list of entries, and what is derived from that list.

`entries.py` defines the list, `render.py` turns it into a model request, and `steps.py` reads from
it what the agent loop does next. Nothing here does I/O.
"""
