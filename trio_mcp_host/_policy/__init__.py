"""Decides which tools a caller may see and call, from the rules in options and config files.

Nothing here does I/O. `policy.py` is the place to start.
"""
