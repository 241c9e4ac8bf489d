"""The examples and the timings of docs/servers.md."""

import math
from pathlib import Path

import pytest
import trio

from tests.support import notes_server
from tests.support.manual import example
from trio_mcp_host import HostOptions, open_host
from trio_mcp_host.testing import FakeServer


def output_of(heading, capsys):
    exec(example("servers.md", heading), {"__name__": "__main__"})
    return capsys.readouterr().out


def test_one_server_fails_and_the_other_works(capsys):
    notes, mail, result = output_of(None, capsys).splitlines()
    assert notes.split() == ["notes", "connected"]
    assert mail.startswith("mail failed") and "no-such-program" in mail
    assert "text='hello'" in result


def test_a_watcher_sees_each_status(capsys):
    assert output_of("Status and control", capsys).split() == ["pending", "connected", "disabled"]


def test_the_server_saves_its_work_before_the_block_ends(capsys):
    saved = notes_server.install(Path.cwd())
    assert output_of("Stopping", capsys) == "The server has exited.\n"
    assert saved.read_text() == "saved"


@pytest.mark.parametrize(
    ("count", "server", "opens_after", "status"),
    [
        (9, {"ready_after": 2}, 2, "connected"),
        (1, {"ready_after": math.inf}, 30, "failed"),
        (1, {"ready_after": 4, "scope": "project"}, 0, "pending"),
        (1, {"ready_after": math.inf, "scope": "project", "always_load": True}, 7, "pending"),
    ],
)
async def test_the_table_of_start_up_times(autojump_clock, count, server, opens_after, status):
    servers = {f"s{number}": FakeServer(**server) for number in range(count)}
    async with open_host(HostOptions(mcp_servers=servers)) as host:
        assert trio.current_time() == opens_after
        assert [each.status for each in host.servers.values()] == [status] * count
