"""What a PyInstaller build, Windows and green threads change, played on this platform."""

import sys
import threading

import pytest
import trio

from tests.support.processes import run, scripted_host
from trio_mcp_host import sync
from trio_mcp_host._bridge import thread
from trio_mcp_host._transports.platform import shell_command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"), [("/bundle", "None"), ("/bundle:/a:/b", "/a:/b"), ("/a", "/a")]
)
async def test_a_server_does_not_get_a_bundles_libraries(monkeypatch, ours, theirs):
    monkeypatch.setattr(sys, "_MEIPASS", "/bundle", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", ours)
    async with scripted_host() as host:
        assert await run(host, "reply(str(os.getenv('LD_LIBRARY_PATH')))") == theirs


def test_cmd_exe_gets_a_script_as_it_is_written(monkeypatch):
    script = r'''"C:\My Tools\token.exe" --scope "a b"'''
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setenv("COMSPEC", r"C:\Windows\cmd.exe")
        command = shell_command(script)
    assert command == rf'''"C:\Windows\cmd.exe" /d /s /c "{script}"'''


def no_epoll(*arguments):
    raise AttributeError("module 'select' has no attribute 'epoll'")


@pytest.mark.parametrize(
    ("module", "name", "patched", "cause"),
    [(trio, "run", no_epoll, "epoll"), (threading, "get_native_id", lambda: 1, "green threads")],
)
def test_trio_cannot_start_in_its_thread(monkeypatch, module, name, patched, cause):
    monkeypatch.setattr(thread, "_executor", None)
    monkeypatch.setattr(module, name, patched)
    with pytest.raises(RuntimeError, match=f"Trio cannot start.*{cause}.*gevent"):
        with sync.open_host(sync.HostOptions()):
            pass
