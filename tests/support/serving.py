"""Runs the manual's commands and programs that serve a gateway, each on a free port."""

import contextlib
import shlex
import socket
import subprocess
import sys

import trio

from tests.support.shell import DEADLINE


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def commands(block, port=8000):
    """The `trio-mcp-host` commands of a block, with `port` in place of the manual's 8000."""
    lines = block.replace("\\\n", "").replace("8000", str(port)).splitlines()
    assert all(line.startswith("trio-mcp-host ") for line in lines)
    return [[sys.executable, "-m", "trio_mcp_host", *shlex.split(line)[1:]] for line in lines]


def program(code, port):
    return [sys.executable, "-c", code.replace("8000", str(port))]


@contextlib.asynccontextmanager
async def running(shell, command, port):
    """Start `command`, and yield the gateway's URL once it accepts connections."""
    process = await trio.lowlevel.open_process(command, env=shell.env, stdin=subprocess.DEVNULL)
    try:
        with trio.fail_after(DEADLINE):
            while True:
                assert process.poll() is None
                with contextlib.suppress(OSError):
                    await (await trio.open_tcp_stream("127.0.0.1", port)).aclose()
                    break
                await trio.sleep(0.05)
            yield f"http://127.0.0.1:{port}/mcp"
    finally:
        process.terminate()
        with trio.move_on_after(DEADLINE, shield=True):
            await process.wait()
