"""Prepares and runs the contestants of compare.py, which are the packages being compared."""

import collections
import compileall
import contextlib
import operator
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import trio

from tests.support.confine import peer_env
from tests.support.processes import children

ROOT = Path(__file__).resolve().parent.parent
WORKERS = ROOT / "benchmarks" / "workers"
SERVER = [sys.executable, "-I", "-S", str(WORKERS / "server.py")]
OURS = "trio-mcp-host"
AIO = f"{OURS}.aio"
AGAINST = " (against)"  # The suffix in the name of a contestant that runs the code of `--against`.
LONGEST_RUN = 1800
PROCESSORS = sorted(os.sched_getaffinity(0))

_copies = {}  # For each suffix of a contestant's name, the folder with its copy of the package.


def copy_package(ending, source):
    """Copy and compile the package from a checkout, or from a revision of this one."""
    folder = _copies[ending] = Path(tempfile.mkdtemp())
    if Path(source, "trio_mcp_host").is_dir():
        shutil.copytree(Path(source, "trio_mcp_host"), folder / "trio_mcp_host")
    else:
        archive = folder / "package.tar"
        command = ["git", "-C", ROOT, "archive", "-o", archive, "--end-of-options", source]
        if subprocess.run([*command, "trio_mcp_host"]).returncode:
            sys.exit(f"{source} is neither a checkout nor a git revision")
        subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    compileall.compile_dir(folder, quiet=1)


def with_against(*contestants):
    """Return the contestants, adding a counterpart from `--against` for each of ours."""
    ours = [name for name in contestants if name.startswith(OURS) and AGAINST in _copies]
    return [*contestants, *(name + AGAINST for name in ours)]


def env_of(contestant, url="http://127.0.0.1:9"):
    package = _copies[AGAINST if contestant.endswith(AGAINST) else ""]
    return peer_env(url) | {"PYTHONPATH": str(package), "PYTHONHASHSEED": "0"}


@contextlib.asynccontextmanager
async def running(command, env, **pipes):
    process = await trio.lowlevel.open_process(command, env=env, cwd=env["HOME"], **pipes)
    try:
        with trio.fail_after(LONGEST_RUN):
            yield process
    finally:
        process.terminate()
        with trio.move_on_after(10, shield=True):
            await process.wait()
        process.kill()


def keep_apart(client, *servers):
    """Pin a client to one processor, and its child processes and `servers` to another.

    A server that shares its client's processor has often replied before the client starts to wait.
    That changes the client's cost by a quarter, and the kernel places processes differently from
    one minute to the next.
    """
    for pid in (client, *servers, *children(client)):
        for thread in Path(f"/proc/{pid}/task").glob("*"):
            with contextlib.suppress(ProcessLookupError):  # The thread has ended.
                os.sched_setaffinity(int(thread.name), {PROCESSORS[0 if pid == client else -1]})


def resident(pid):
    """Return the resident MiB of one process."""
    own = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(own[1]) / 1024 if own else 0


async def in_turn(contestants, rounds, measure):
    """Run `measure` on each contestant in turn, and return {figure: {contestant: value}}.

    The first contestant's value is its median. The machine's speed drifts, so each other
    contestant's value is that median times the median ratio between the two within a round. Every
    other round runs in reverse order.
    """
    samples = collections.defaultdict(lambda: collections.defaultdict(list))
    for number in range(rounds):
        for contestant in contestants[:: -1 if number % 2 else 1]:
            for figure, value in (await measure(contestant)).items():
                samples[figure][contestant].append(value)
    return {figure: _paired(its, its[contestants[0]]) for figure, its in samples.items()}


def _paired(samples, first):
    return {
        contestant: statistics.median(first) * statistics.median(map(operator.truediv, its, first))
        for contestant, its in samples.items()
    }
