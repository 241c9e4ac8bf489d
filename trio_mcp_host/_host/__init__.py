"""This package starts a host's servers, keeps them connected and stops them.

Start with `supervisor.py`, which runs one server, and `fleet.py`, which holds all the supervisors
of a host. `requests.py` sends a request to a supervised server within a deadline. The public `Host`
class is in `_facade`.

A *child host* is one that is opened with a `parent`, and uses the parent's servers beside its own.
The *guard* is a small process that kills the servers if the host dies (`_transports/platform.py`).
"""
