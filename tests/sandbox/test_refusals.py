"""What cannot be followed fails the entry, with its cause, and never runs unconfined."""

import os
import sys

import pytest

from tests.support.processes import Heard
from tests.support.sandbox import boxed
from tests.support.stdio_server import entry
from trio_mcp_host import HostOptions, StdioServer, open_host

RAN = "say('ran')"


async def failure_of(server, **options):
    heard = Heard()
    async with open_host(HostOptions(mcp_servers={"s": server}, stderr=heard, **options)) as host:
        status = await host.wait_ready("s")
    assert status.status == "failed"
    assert "ran" not in heard.lines
    return status.failure


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sandboxEnabled": "maybe"}, "sandboxEnabled must be true or false"),
        ({"sandboxEnable": True}, "looks like a restriction"),
        ({"sandbox": "docker"}, "sandbox must be an object"),
        ({"sandbox": {"enabled": True}}, "It takes filesystem, network"),
        ({"sandbox": {"filesystem": {"denyread": ["a"]}}}, "Did you mean 'denyRead'"),
        ({"sandbox": {"network": {"allowUnixSockets": []}}}, "cannot follow"),
        ({"sandbox": {"filesystem": {"denyRead": "a"}}}, "denyRead must be a list"),
        ({"sandbox": {"filesystem": {"allowRead": [1]}}}, "must be a string"),
        ({"sandbox": {"filesystem": {"allowWrite": [""]}}}, "has an empty item"),
        ({"sandbox": {"filesystem": {"allowWrite": ["a\0"]}}}, "NUL"),
        ({"sandbox": {"filesystem": {"denyRead": ["**/.env"]}}}, "takes no patterns"),
    ],
)
async def test_a_bad_key(keys, message):
    failure = await failure_of(entry(RAN, **keys))
    assert failure.kind == "bad-config"
    assert message in failure.cause


@pytest.mark.parametrize("keys", [{"sandboxEnabled": True}, {"sandbox": {"network": {}}}])
async def test_only_a_program_can_be_confined(keys):
    failure = await failure_of({"url": "http://example.invalid/mcp", **keys})
    assert "only a stdio server can have a sandbox" in failure.cause


async def test_on_another_system(monkeypatch):
    async with open_host(HostOptions(stderr=(heard := Heard()))) as host:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "darwin")
            await host.add_server("s", boxed(RAN))
            status = await host.wait_ready("s")
    assert (status.status, status.failure.kind) == ("failed", "sandbox")
    assert "only Linux" in status.failure.cause and "ran" not in heard.lines


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a sandbox")
@pytest.mark.parametrize(
    ("complaint", "fix"),
    [
        (None, "apt install bubblewrap"),
        ("Unknown option --disable-userns", "0.8 or later"),
        ("setting up uid map: Permission denied", "AppArmor"),
        ("No permissions to create a new namespace", "user namespaces"),
    ],
)
async def test_without_a_bubblewrap_that_works(tmp_path, complaint, fix):
    if complaint:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {complaint}' >&2\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    server = StdioServer(sys.executable, entry(RAN)["args"], sandbox_enabled=True)
    failure = await failure_of(server, env={"PATH": str(tmp_path)})
    assert failure.kind == "sandbox"
    assert fix in failure.fix


@pytest.mark.usefixtures("bubblewrap")
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"allowRead": ["missing"]}, "does not exist"),
        ({"allowWrite": ["missing"]}, "does not exist"),
        ({"allowWrite": ["data"], "denyWrite": ["data/missing"]}, "cannot be protected"),
        ({"allowRead": ["data"], "denyRead": ["data/missing"]}, "cannot be protected"),
        ({"allowRead": ["out"]}, "a link leads out"),
        ({"allowRead": ["out/secret.txt"]}, "a link leads out"),
        ({"allowRead": ["data/../out/."]}, "a link leads out"),
        ({"allowRead": ["~/shared", "~/shared/up/secret.txt"]}, "a link leads out"),
        ({"allowRead": ["loop"]}, "does not exist"),
        ({"allowRead": ["/proc/1"]}, "'/proc/1'"),
        ({"allowWrite": ["data"], "denyRead": ["."]}, "but denyRead has"),
        ({"allowWrite": ["data"], "denyWrite": ["data"]}, "but denyWrite has"),
        ({"allowWrite": ["."], "denyWrite": ["out"]}, "is a link in a writable folder"),
        ({"allowWrite": ["~/shared"]}, ".mcp.json' is a link in a writable folder"),
    ],
)
async def test_a_bad_path(home, project, rules, message):
    (project / "data").mkdir()
    (project / "out").symlink_to(home)
    (project / "loop").symlink_to("loop")
    (home / "shared").mkdir()
    (home / "shared/up").symlink_to("..")
    (home / "shared/.mcp.json").symlink_to("other.json")
    failure = await failure_of(boxed(RAN, **rules))
    assert failure.kind == "sandbox"
    assert message in failure.cause
    assert sorted(os.listdir(project)) == ["data", "loop", "out"]


@pytest.mark.usefixtures("bubblewrap")
async def test_a_server_that_lacks_a_file_is_told_where_to_name_it(home):
    failure = await failure_of(boxed(f"open('{home}/secret.txt')"))
    assert failure.kind == "exited"
    assert "sandbox.filesystem.allowRead" in failure.fix
