"""The tutorial, followed from top to bottom: each file is saved, and each command is run."""

import re
import shlex
import sys

import trio

from tests.support.manual import FENCE, read
from tests.support.model_api import call, mock_api
from tests.support.outside import ROOT
from tests.support.shell import Shell

PAGE = read(ROOT / "docs" / "tutorial.md")
WITH_A_KEY = PAGE.index("## A real model")
PROGRAMS = {"python": [sys.executable], "trio-mcp-host": [sys.executable, "-m", "trio_mcp_host"]}


def steady(output):
    """Without what differs from run to run: times, and the bars that show them."""
    return re.sub(r"\d+\.\d+ s.*", "", output).split()


def two_answers():
    for item, answer in [("beans", "There are 12 beans."), ("cups", "There are no cups.")]:
        yield call("ToolSearch", query="stock")
        yield call("mcp__shop__count_stock", item=item)
        yield answer


async def test_each_command_prints_what_the_page_shows(tmp_path):
    shell = Shell(tmp_path)
    (shell.bin / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (shell.bin / "python").chmod(0o755)
    commands = 0
    async with mock_api([*two_answers(), *two_answers()]) as api:
        for block in FENCE.finditer(PAGE):
            if block["language"] in ("python", "json"):
                *_, name = re.findall(r"`([\w.]+\.(?:py|json))`", PAGE[: block.start()])
                await trio.Path(name).write_text(block["code"])
            elif block["language"] == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block["code"], re.M):
                    program, *arguments = shlex.split(command)
                    env = api.env if block.start() > WITH_A_KEY else {}
                    done = await shell.execute(PROGRAMS[program] + arguments, env)
                    assert done.returncode == 0, done.stderr
                    assert steady(done.stdout) == steady(shown), command
                    commands += 1
    assert (commands, api.refusals) == (PAGE.count("\n$ "), [])
    # Both conversations remembered their first answer, and had the server's own words.
    for request in api.requests[5], api.requests[11]:
        assert "We have 12 beans." in str(request) and "We have 0 cups." in str(request)
