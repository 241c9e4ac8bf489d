"""Our cost at one size: `scale.py (servers|tools|bytes) N COMMAND...`.

Prints the seconds, the growth of peak memory in MiB, and the event loop's longest step.
"""

import contextlib
import json
import re
import sys
import time
from pathlib import Path

import trio

from trio_mcp_host import HostOptions, open_host

what, size, command, *arguments = sys.argv[1:]


def hosting(servers=1, tools=1):
    entry = {"command": command, "args": [*arguments, "stdio", str(tools)]}
    return open_host(HostOptions(mcp_servers={f"s{n}": entry for n in range(servers)}))


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Steps(trio.abc.Instrument):
    longest = 0

    def before_task_step(self, task):
        self.began = time.thread_time()

    def after_task_step(self, task):
        self.longest = max(self.longest, time.thread_time() - getattr(self, "began", 1e9))


@contextlib.contextmanager
def measured():
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    trio.lowlevel.add_instrument(steps := Steps())
    before, began = memory("VmRSS"), time.perf_counter()
    yield
    seconds, growth = time.perf_counter() - began, memory("VmHWM") - before
    print(json.dumps({"seconds": seconds, "memory": growth, "step": steps.longest}))


async def main():
    async with hosting() as host:
        await host.call_tool("mcp__s0__echo", {"text": "x"})
        if what == "bytes":
            with measured():
                result = await host.call_tool("mcp__s0__echo", {"text": "x", "times": int(size)})
            assert len(result.content[0].text) == int(size)
            return
    async with contextlib.AsyncExitStack() as stack:
        with measured():
            host = await stack.enter_async_context(hosting(**{what: int(size)}))
        assert len(host.tools) == int(size)


trio.run(main)
