"""Real gevent and a real PyInstaller build. Skipped unless `nox -s surroundings` installs them."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import trio

from tests.support.model_api import Turn, mock_api
from tests.support.processes import PATIENCE, linux_only, wait_gone
from tests.support.remote_server import RemoteServer
from tests.support.stdio_server import entry

pytestmark = linux_only


def needs(module):
    missing = importlib.util.find_spec(module) is None
    return pytest.mark.skipif(missing, reason=f"{module} is missing; run `nox -s surroundings`")


@needs("gevent")
@pytest.mark.parametrize("patches", ["", "thread=False", "aggressive=False"])
def test_under_gevent_opening_a_host_says_why_it_cannot(patches):
    source = f"""
from gevent import monkey
monkey.patch_all({patches})
from trio_mcp_host import sync
with sync.open_host(sync.HostOptions()):
    pass
"""
    command = [sys.executable, "-c", source]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert "RuntimeError: Trio cannot start" in ended.stderr
    assert "gevent" in ended.stderr.rpartition("RuntimeError")[2]


APPLICATION = """
import json, os, signal, sys
from trio_mcp_host import sync

def say(host, name, **arguments):
    return host.call_tool(name, arguments).content[0].text

add = sync.tool("add", "Add one.", {"n": int})(lambda arguments: str(arguments["n"] + 1))
servers = json.loads(sys.argv[1]) | {"own": sync.create_sdk_mcp_server("own", tools=[add])}
with sync.open_host(sync.HostOptions(mcp_servers=servers)) as host:
    options = sync.AgentOptions(session_store=sync.SqliteSessionStore("sessions.db"))
    *_, last = sync.query(prompt="Hello.", options=options, host=host)
    seen = {
        "found": [tool.tool for tool in host.search_tools("sum")],
        "calls": [say(host, f"mcp__{name}__echo", text=name) for name in ("http", "ws", "sse")],
        "own": say(host, "mcp__own__add", n=1),
        "answer": last.result,
        "priced": last.total_cost_usd > 0,
    }
    linger = "handlers['EOF'] = lambda _: hang(); reply(str(os.getpid()))"
    pid = say(host, "mcp__stdio__run", code=linger)
    env = say(host, "mcp__stdio__run", code="reply(json.dumps(dict(os.environ)))")
    print(json.dumps([seen, int(pid), json.loads(env)]), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    (folder / "app.py").write_text(APPLICATION)
    # The packages that only the tests need would double the time.
    unused = [f"--exclude-module={name}" for name in ("anthropic", "openai", "mypy", "hypothesis")]
    command = [sys.executable, "-m", "PyInstaller", "--log-level=WARN", *unused, "app.py"]
    subprocess.run(command, cwd=folder, env=os.environ | {"HOME": str(folder)}, check=True)
    return folder / "dist" / "app" / "app"


@needs("PyInstaller")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("libraries", [None, "/opt/a:/opt/b"])
async def test_a_pyinstaller_build(built, nursery, libraries):
    remote = await RemoteServer().start(nursery)
    servers = {kind: remote.entry(kind) for kind in ("http", "ws", "sse")} | {"stdio": entry()}
    async with mock_api([Turn("Hi.")]) as api:
        env = {"HOME": os.environ["HOME"], "PATH": os.defpath, **api.env}
        env |= {"LD_LIBRARY_PATH": libraries} if libraries else {}
        with trio.fail_after(PATIENCE):
            ended = await trio.run_process(
                [built, json.dumps(servers)], env=env, capture_stdout=True, check=False
            )
    seen, server_pid, server_env = json.loads(ended.stdout)
    assert seen == {
        "found": ["add"] * 4,  # Each server but one has it. The thesaurus is a data file.
        "calls": ["http", "ws", "sse"],
        "own": "2",
        "answer": "Hi.",
        "priced": True,
    }
    assert server_env.get("LD_LIBRARY_PATH") == libraries
    assert str(built.parent) not in json.dumps(server_env)
    await wait_gone(server_pid)  # It outlives the end of its stdin, so the guard has killed it.
