"""Implements code mode, in which a model writes a Python program that calls tools.

The program runs in a worker process of the Monty interpreter, with no files, network or
environment. Each call that it makes comes back to the host, and passes the same rules and hooks as
a direct call. Its `tool_use_id` is that of `RunCode`, followed by `/` and a number.

- `tool.py` defines the tool `RunCode`, and is the place to start.
- `program.py` runs a program's calls, and `worker.py` drives the interpreter.
- `gaps.py`, `library.py` and `rewrite.py` add parts of Python that the interpreter lacks.
"""
