"""A user's terminal, in which tests run the examples and the manual's commands."""

import os
import shutil
import sys

import trio

from tests.support.model_api import mock_api
from tests.support.outside import ROOT, npm_program, program

DEADLINE = 120


class Shell:
    """A user's terminal, with a copy of the examples and nothing on its PATH."""

    def __init__(self, folder):
        ignore = shutil.ignore_patterns("__pycache__")
        self.examples = shutil.copytree(ROOT / "examples", folder / "my examples", ignore=ignore)
        self.bin, self.temporary = folder / "bin", folder / "tmp"
        self.bin.mkdir()
        self.temporary.mkdir()
        self.env = {
            "HOME": os.environ["HOME"],
            "PATH": str(self.bin),
            "TMPDIR": str(self.temporary),
            "PYTHONPATH": str(ROOT),
        }

    def offer(self, package, name):
        """Give it an `npx` that runs this installed package, and that can fetch nothing."""
        (self.bin / name).symlink_to(npm_program(name))
        npx = self.bin / "npx"
        if not npx.exists():
            (self.bin / "node").symlink_to(program("node"))
            npx.write_text("#!/bin/sh\n")
        with npx.open("a") as script:
            script.write(f'[ "$1 $2" = "-y {package}" ] && shift 2 && exec {name} "$@"\n')
        npx.chmod(0o755)

    def command(self, script, *args):
        return [sys.executable, self.examples / script, *args]

    async def run(self, script, *args, **env):
        return await self.execute(self.command(script, *args), env)

    async def execute(self, command, env):
        with trio.fail_after(DEADLINE):
            done = await trio.run_process(
                command, env=self.env | env, capture_stdout=True, capture_stderr=True, check=False
            )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        return done

    async def ask(self, calls, script, *args, **env):
        """Run an example whose model makes `calls`, one a turn. Keeps their `results`."""
        async with mock_api([*calls, "The answer."]) as api:
            done = await self.run(script, *args, **api.env, **env)
        assert (done.returncode, api.refusals) == (0, []), done.stderr
        assert "The answer.\n" in done.stdout
        done.requests = api.requests
        done.results = [last_result(request) for request in api.requests[1:]]
        return done


def last_result(request):
    *_, last = (message for message in request["messages"] if message["role"] == "user")
    [result] = (block for block in last["content"] if block["type"] == "tool_result")
    text = "".join(block["text"] for block in result["content"])
    return f"ERROR {text}" if result.get("is_error") else text
