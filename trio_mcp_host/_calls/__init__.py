"""Runs every tool call along one path, whether it comes from an agent, a gateway or `Host`.

The path applies the caller's hooks, rules and approvals. `toolset.py` is the place to start.
"""
