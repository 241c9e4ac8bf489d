"""This package speaks the Model Context Protocol over one connection. Start with `session.py`.

As in the specification, a *legacy* server speaks a revision up to 2025-11-25, and a *modern* one
speaks 2026-07-28. A *revision* is a dated version of the protocol, and legacy and modern are its
two *eras*. A *question* is a server's request for elicitation, sampling or roots.
"""
