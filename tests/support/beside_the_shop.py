"""Runs a program of the manual in this process, in a folder that may have the tutorial's server."""

import contextlib
import io
import json
import sys

import trio

from tests.support.manual import example


def add_the_shop():
    with open("shop.py", "w") as program, open(".mcp.json", "w") as config:
        program.write(example("tutorial.md"))
        json.dump(
            {"mcpServers": {"shop": {"command": sys.executable, "args": ["shop.py"]}}}, config
        )


async def run_program(code, monkeypatch, env=None, arguments=()):
    """Returns what it printed. It gets a thread, since it calls `trio.run`."""
    for name, value in (env or {}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["example.py", *arguments])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        await trio.to_thread.run_sync(exec, code, {"__name__": "__main__"})
    return printed.getvalue()
