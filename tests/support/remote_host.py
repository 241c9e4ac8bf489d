"""The host's side of the tests that use `remote_server`. Their one server is always named "s"."""

import contextlib
import gc
import os
import ssl

import pytest
import trio
import trustme

from trio_mcp_host import CallError, HostOptions, open_host

PATIENCE = 30  # A hang becomes a failure.


@contextlib.asynccontextmanager
async def hosting(entry, expect="connected", **options):
    with trio.fail_after(PATIENCE):
        options = HostOptions(mcp_servers={"s": entry}, discovery_cache=False, **options)
        async with open_host(options) as host:
            assert host.servers["s"].status == expect, host.servers["s"].error
            yield host


async def failure_of(entry, **options):
    async with hosting(entry, "failed", **options) as host:
        return host.servers["s"].error


async def call(host, tool="echo", text="hi", **arguments):
    result = await host.call_tool(f"mcp__s__{tool}", {"text": text, **arguments})
    return result.content[0].text


async def failed_call(host, *args, **arguments):
    with pytest.raises(CallError) as caught:
        await call(host, *args, **arguments)
    return caught.value


async def statuses_until(changes, last="connected"):
    statuses = [(await changes.receive()).status]
    while statuses[-1] != last:
        statuses.append((await changes.receive()).status)
    return statuses


def on(what, action, times=None):
    """A script that awaits `action(request)` for one HTTP or JSON-RPC method."""
    seen = []

    async def script(request):
        if what in (request.method, request.rpc) and len(seen) != times:
            seen.append(request)
            await action(request)

    return script


async def hang_up(request):
    request.drop()


async def stay_silent(request):
    await trio.sleep_forever()


def open_descriptors():
    return len(os.listdir("/dev/fd"))


def all_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return [task, *(inner for child in children for inner in all_tasks(child))]


async def collect_garbage():
    """Whatever was left open now warns, and a warning fails the test."""
    gc.collect()
    await trio.testing.wait_all_tasks_blocked()


async def live_objects():
    """Count the objects that Python's garbage collector tracks and that are still in use.

    Trio keeps finished cancel scopes among its deadlines until there are over a thousand, and then
    drops them all. So that they are not counted, this first adds enough to make it drop them.
    """
    for _ in range(10_000):
        with trio.move_on_after(1e9):  # noqa: ASYNC100
            pass
    await trio.testing.wait_all_tasks_blocked()
    gc.collect()
    return len(gc.get_objects())


class PrivateCA:
    def __init__(self, folder):
        authority = trustme.CA()
        self.file = str(folder / "ca.pem")
        authority.cert_pem.write_to_path(self.file)
        self.client = ssl.create_default_context(cafile=self.file)
        self.server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(self.server)
