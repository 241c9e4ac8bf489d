"""Every process in a sandbox ends with its server."""

import json
import signal
import sys
from pathlib import Path

import pytest
import trio

from tests.support.processes import (
    PATIENCE,
    Heard,
    children,
    is_running,
    nothing_left,
    python_process,
    run,
    wait_gone,
)
from tests.support.sandbox import boxed
from trio_mcp_host import CallError, HostOptions, open_host

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bubblewrap")]

DAEMON = """
def daemon():
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    fork(lambda: (os.closerange(0, 3), hang()))
os.waitpid(fork(daemon), 0)
"""


def descendants(pid="self"):
    return {each for child in children(pid) for each in (child, *descendants(child))}


def with_daemon(pid="self"):
    found = descendants(pid)
    servers = [p for p in found if "python" in Path(f"/proc/{p}/comm").read_text()]
    assert len(servers) == 2
    return found


def options(*setup, **more):
    return HostOptions(mcp_servers={"s": boxed(*setup)}, mcp_timeout=PATIENCE, **more)


@pytest.mark.parametrize("how", ["close", "cancel", "disable"])
async def test_a_daemon_ends_with_its_server(how):
    with nothing_left(), trio.CancelScope() as scope:
        async with open_host(options(DAEMON, term_grace=0.05)) as host:
            await host.wait_ready("s")
            processes = with_daemon()
            if how == "cancel":
                scope.cancel()
            elif how == "disable":
                await host.set_enabled("s", False)
                assert len(list(filter(is_running, processes))) == 1  # The guard.
    assert not list(filter(is_running, processes))


@pytest.mark.parametrize(
    ("code", "cause"),
    [("os._exit(7)", "exited with code 7"), ("os.kill(os.getpid(), 9)", "killed by signal 9")],
)
async def test_a_daemon_ends_when_its_server_dies(code, cause):
    async with open_host(options(DAEMON, term_grace=0.05)) as host:
        await host.wait_ready("s")
        inside = {pid for child in with_daemon() for pid in descendants(child)}
        with pytest.raises(CallError, match=cause):
            await run(host, code)
        await wait_gone(*inside)
        assert await run(host, "reply('back')") == "back"


async def test_a_daemon_ends_when_the_host_is_killed(project):
    repository = project / "it's * é1/.git"
    repository.mkdir(parents=True)
    (repository / "config").touch()
    source = """
        import json, sys
        sys.path += sys.argv[2:]
        import trio
        from trio_mcp_host import HostOptions, open_host
        async def main():
            async with open_host(HostOptions(mcp_servers={"s": json.loads(sys.argv[1])})) as host:
                print((await host.wait_ready("s")).status)
                await trio.sleep_forever()
        trio.run(main)
    """
    server = boxed(DAEMON, "handlers['EOF'] = lambda _: hang()", allowWrite=["."])
    async with python_process(source, json.dumps(server), *sys.path) as (process, heard):
        await heard.wait("connected")
        processes = with_daemon(process.pid)
        (project / ".mcp.json").write_text("{}")
        assert (repository / "commondir").exists()
        process.send_signal(signal.SIGKILL)
        await wait_gone(*processes)
    # Of the placeholders, only the one that was edited is left.
    assert {*project.rglob("*")} == {
        *(repository.parent, repository, repository / "config", project / ".mcp.json")
    }


@pytest.mark.parametrize("leaves_at", ["EOF", "TERM"])
async def test_a_normal_close_leaves_time_to_save(leaves_at):
    save = "lambda *_: (time.sleep(0.2), say('saved'), os._exit(0))"
    setup = {
        "EOF": [f"handlers['EOF'] = {save}"],
        "TERM": ["handlers['EOF'] = lambda _: hang()", f"signal.signal(signal.SIGTERM, {save})"],
    }[leaves_at]
    graces = {"close_grace": PATIENCE if leaves_at == "EOF" else 0, "term_grace": PATIENCE}
    heard = Heard()
    with trio.fail_after(PATIENCE / 2):
        async with open_host(options(*setup, stderr=heard, **graces)) as host:
            await host.wait_ready("s")
    assert heard.lines == ["saved"]
