"""The tutorial's folder, which the examples on other pages refer to."""

import shlex
import sys
from pathlib import Path

from tests.support.manual import example
from tests.support.shell import Shell


def shop_shell(folder):
    """Save `shop.py` and `.mcp.json` in the current folder, and give a shell that can run them."""
    Path("shop.py").write_text(example("tutorial.md", "A server to talk to"))
    Path(".mcp.json").write_text(example("tutorial.md", "A server to talk to", "json"))
    shell = Shell(folder)
    python = shlex.quote(sys.executable)
    for name, command in [("python", python), ("trio-mcp-host", f"{python} -m trio_mcp_host")]:
        (shell.bin / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (shell.bin / name).chmod(0o755)
    return shell


async def output_of(shell, code):
    done = await shell.execute([sys.executable, "-c", code], {})
    assert done.returncode == 0, done.stderr
    return done.stdout
