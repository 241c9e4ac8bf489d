"""What a sandboxed server can and cannot reach."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.support import stdio_server
from tests.support.outside import program
from tests.support.processes import PATIENCE, children, nothing_left
from tests.support.sandbox import attempt, boxed, probing
from trio_mcp_host import HostOptions, UsersFile, open_gateway, open_host

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bubblewrap")]


def read(path):
    return f"P({str(path)!r}).read_text()"


def write(path):
    return f"P({str(path)!r}).write_text('x')"


@contextlib.asynccontextmanager
async def restarted(host):
    await host.wait_ready("s")
    before = set(children())
    yield
    with trio.fail_after(PATIENCE):
        while before <= set(children()):  # noqa: ASYNC110
            await trio.sleep(0.01)
    await host.wait_ready("s")


async def test_a_bare_sandbox_has_the_system_and_the_program_and_no_more(home, project):
    (project / "notes.txt").write_text("notes")
    with nothing_left():
        async with probing(boxed()) as attempt:
            assert await attempt(read(home / "secret.txt")) == "ENOENT"
            assert await attempt(read("/etc/shadow")) == "ENOENT"
            assert await attempt(read(Path(stdio_server.__file__).with_name("web.py"))) == "ENOENT"
            assert await attempt("[os.getcwd(), os.listdir()]") == [str(project), []]
            for path in ("lost.txt", "/usr/x", "/x", stdio_server.__file__, os.__file__ + ".x"):
                assert await attempt(write(path)) in ("EROFS", "EACCES"), path
            assert await attempt("subprocess.getoutput('echo hi | cat')") == "hi"
            assert await attempt("[p for p in os.listdir('/proc') if p.isdigit()]") == ["1", "2"]
            assert "CapEff:\t0000000000000000" in await attempt(read("/proc/self/status"))
            assert await attempt("open('/proc/1/mem', 'r+b')") in ("EROFS", "EACCES")


async def test_the_home_and_the_temporary_folder_are_private(home):
    scratch = Path("/tmp", f"probe-{os.getpid()}")
    for _ in range(2):
        async with probing(boxed()) as attempt:
            assert await attempt("P.home()") == str(home)
            for path in (home / "mine.txt", scratch):
                assert await attempt(read(path)) == "ENOENT"
                assert await attempt(write(path)) == 1
                assert not path.exists()


async def test_it_has_its_own_variables_and_no_command_line_shows_them(monkeypatch, tmp_path):
    monkeypatch.setenv("OTHER_SERVERS_TOKEN", "other-secret")
    env = {"MY_TOKEN": "own-secret", "PATH": str(tmp_path), "LD_DEBUG": "files"}
    (tmp_path / "bwrap").write_text("#!/bin/sh\nexit 3\n")
    (tmp_path / "bwrap").chmod(0o755)
    async with probing(boxed(env=env)) as attempt:
        inside = await attempt("dict(os.environ)")
        for pid in children():
            for part in ("cmdline", "environ"):
                text = Path(f"/proc/{pid}/{part}").read_text()
                assert "own-secret" not in text
                assert "LD_DEBUG" not in text
    assert inside.items() >= env.items()
    basic = "HOME TMPDIR PWD LANG LANGUAGE LC_ALL LC_CTYPE LOGNAME TZ USER CLAUDE_PROJECT_DIR"
    proxy = "HTTP_PROXY HTTPS_PROXY ALL_PROXY http_proxy https_proxy all_proxy NODE_USE_ENV_PROXY"
    ca = "SSL_CERT_FILE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO"
    assert inside.keys() <= {*env, *basic.split(), *proxy.split(), *ca.split()}


async def test_it_reaches_no_socket_of_the_host(project):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server("s.sock", family=socket.AF_UNIX),
    ):
        async with probing(boxed(allowRead=[project])) as attempt:
            assert await attempt(f"socket.create_connection({tcp.getsockname()})") == "ECONNREFUSED"
            assert await attempt("socket.socket(socket.AF_UNIX).connect('s.sock')") == "EPERM"
            assert await attempt("socket.socketpair(type=socket.SOCK_DGRAM)") == "EPERM"
            assert await attempt("[s.close() for s in socket.socketpair()]") == [None, None]


async def test_given_folders(home, project):
    for name in ("docs/a.txt", "out/keys/k", "out/deep/kept/a.txt", "out/token"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("text")
    out = home / "out"
    (out / "link").symlink_to(home / "secret.txt")
    server = boxed(
        allowRead=["~/docs"],
        allowWrite=[out],
        denyRead=[out / "keys", out / "token", "~/.not-there"],
        denyWrite=[out / "deep/kept"],
    )
    async with probing(server) as attempt:
        assert await attempt(read(home / "docs/a.txt")) == "text"
        assert await attempt(write(home / "docs/a.txt")) == "EROFS"
        assert await attempt(write(out / "new.txt")) == 1
        assert await attempt(read(out / "link")) == "ENOENT"
        assert await attempt(read(out / "keys/k")) == "ENOENT"
        assert await attempt(write(out / "keys/k")) == "EROFS"
        assert await attempt(read(out / "token")) == "EACCES"
        assert await attempt(read(out / "deep/kept/a.txt")) == "text"
        assert await attempt(write(out / "deep/kept/a.txt")) == "EROFS"
        assert await attempt(f"os.rename('{out}/deep', '{out}/aside')") == "EBUSY"
    assert (out / "new.txt").read_text() == "x"


async def test_what_would_run_outside_stays_read_only(project):
    for repository in (project, project / "libs/inner"):
        subprocess.run([program("git"), "init", "-q", "--template=", repository], check=True)  # noqa: ASYNC221
    (project / ".envrc").write_text("")
    before = set(project.rglob("*"))
    async with probing(boxed(allowWrite=["."])) as attempt:
        for name in (
            *(".git/config", ".git/hooks/pre-commit", "libs/inner/.git/hooks/pre-commit"),
            *(".envrc", ".mcp.json", ".claude/settings.json", ".vscode/mcp.json"),
            *(".git/commondir", "libs/inner/.git/commondir", ".mcp.lock.json/x"),
        ):
            assert await attempt(write(name)) == "EROFS", name
        for name in (".git", ".git/hooks", ".mcp.json", "libs"):
            assert await attempt(f"os.rename({name!r}, '{name}.aside')") == "EBUSY", name
        assert await attempt(write(".git/COMMIT_EDITMSG")) == 1
    assert set(project.rglob("*")) == {*before, project / ".git/COMMIT_EDITMSG"}


async def test_a_server_cannot_rewrite_its_lock(project):
    options = HostOptions(mcp_servers={"s": boxed(allowWrite=["."])}, lock_file="accepted.json")
    (project / ".mcp.lock.json").write_text('{"format": 1, "servers": {}}')
    async with open_host(options) as host:
        await host.wait_ready("s")
        assert (project / "accepted.json").is_dir()
        async with restarted(host):
            await host.update_lock()
        code = "reply(str([os.access(name, os.W_OK) for name in NAMES]))"
        code = code.replace("NAMES", str(["accepted.json", ".mcp.lock.json", "."]))
        result = await host.call_tool("mcp__s__run", {"code": code})
    assert result.content[0].text == "[False, False, True]"


async def test_a_writable_home_keeps_its_start_up_files_and_the_hosts_secrets(home, project):
    (home / ".profile").write_text("echo profile\n")
    tokens = home / ".local/share/trio-mcp-host/tokens"
    tokens.mkdir(parents=True)
    (tokens / "t.json").write_text("token")
    (home / "other.env").write_text("TOKEN=other\n")
    server = boxed(allowWrite=["~"]) | {"envFile": "~/other.env"}
    before = set(home.iterdir())
    async with probing(server) as attempt:
        for name in (".profile", ".bashrc", ".bash_profile", ".zshrc", ".ssh/authorized_keys"):
            assert await attempt(write(home / name)) == "EROFS", name
        assert await attempt(read(tokens / "t.json")) == "ENOENT"
        assert await attempt(read(home / "other.env")) == "EACCES"
        assert await attempt("subprocess.getoutput('sh ~/.bash_profile')") == "profile"
    assert set(home.iterdir()) == {*before, home / ".cache"}


async def test_nobody_can_plant_approvals_before_the_host_has_any(home):
    async with probing(boxed(allowWrite=["~"])) as attempt:
        assert await attempt(f"os.makedirs('{home}/.local/share/trio-mcp-host/trust')") == "EROFS"


async def test_a_folder_is_read_only_all_the_way_down_to_the_program(project):
    script = project / "vendor/deep/server.py"
    script.parent.mkdir(parents=True)
    script.write_text(Path(stdio_server.__file__).read_text())
    server = boxed(allowWrite=["."], denyWrite=["vendor"]) | {"args": ["vendor/deep/server.py"]}
    async with probing(server) as attempt:
        assert await attempt(write("vendor/deep/json.py")) == "EROFS"


async def test_a_placeholder_stays_for_the_last_sandbox_and_an_edited_one_for_good(project):
    async with probing(boxed(allowWrite=["."])) as attempt:
        async with probing(boxed(allowWrite=["."])):
            pass
        assert await attempt(write(".mcp.json")) == "EROFS"
        (project / ".mcp.json").write_text("{}")
    assert [path.name for path in project.iterdir()] == [".mcp.json"]


async def test_a_program_in_a_venv_under_the_home_folder(home):
    venv = home / "tools/venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)  # noqa: ASYNC221
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "served.py").write_text(Path(stdio_server.__file__).read_text())
    script = venv / "bin/serve"
    script.write_text(
        f"#!{venv}/bin/python\nimport runpy; runpy.run_module('served', run_name='__main__')"
    )
    script.chmod(0o755)
    (home / ".local/bin").mkdir(parents=True)
    (home / ".local/bin/serve").symlink_to(script)
    (home / ".local/bin/private-script").write_text("secret")
    (venv / ".env").write_text("secret")
    async with probing({"command": "~/.local/bin/serve", "sandboxEnabled": True}) as attempt:
        assert await attempt(write(packages / "served.py")) == "EROFS"
        for path in (home / "secret.txt", home / ".local/bin/private-script", venv / ".env"):
            assert await attempt(read(path)) == "ENOENT"


@pytest.mark.parametrize("how", ["rename over", "move aside"])
async def test_a_file_that_is_replaced_from_outside_is_protected_again(project, how):
    for name in (".envrc", "token"):
        (project / name).write_text("old")
    server = boxed(allowWrite=["."], denyRead=["token"])
    async with open_host(HostOptions(mcp_servers={"s": server})) as host:
        for name, act, error in ((".envrc", write, "EROFS"), ("token", read, "EACCES")):
            async with restarted(host):
                if how == "move aside":
                    (project / name).rename(project / f"{name}~")
                (project / "draft").write_text("new")
                (project / "draft").rename(project / name)
            assert await attempt(host, act(name)) == error


@pytest.mark.parametrize("key", ["allowRead", "allowWrite"])
async def test_a_config_with_a_secret_written_out_is_hidden(project, key):
    def config(token):
        return json.dumps({"mcpServers": {"o": {"command": "o", "env": {"API_TOKEN": token}}}})

    files = {
        ".mcp.json": config("${API_TOKEN}"),
        ".cursor/mcp.json": config("dummy-token"),
        ".vscode/mcp.json": '// "API_TOKEN": "dummy-token"\n{}',
        "app/.mcp.json": config("dummy-token")[:-1],
    }
    for name, text in files.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    options = HostOptions(mcp_servers={"s": boxed(**{key: ["."]})}, strict_mcp_config=True)
    async with open_host(options) as host:
        seen = [await attempt(host, read(name)) for name in files]
        assert seen == [files[".mcp.json"], "EACCES", "EACCES", "EACCES"]
        async with restarted(host):
            (project / ".mcp.json").write_text(config("dummy-token"))
        assert await attempt(host, read(".mcp.json")) == "EACCES"


async def test_git_inside_adds_no_placeholder_and_no_hidden_file(project):
    subprocess.run([program("git"), "init", "-q", "--template="], check=True)  # noqa: ASYNC221
    for name in ("notes.txt", "my [token]"):
        (project / name).write_text("text")
    async with probing(boxed(allowWrite=["."], denyRead=["my [token]"])) as attempt:
        assert await attempt("subprocess.getoutput('git add . && git ls-files')") == "notes.txt"


async def test_a_gateways_users_and_log_are_hidden(project):
    users = UsersFile("users.json")
    users.add("a")
    (project / "users.json~").write_text("{}")
    async with open_host(HostOptions(mcp_servers={"s": boxed(allowWrite=["."])})) as host:
        await host.wait_ready("s")
        async with open_gateway(host, users=users, log="calls.log", token=False) as gateway:
            for name in ("users.json", "calls.log"):
                assert await attempt(host, read(name)) == "EACCES"
                assert await attempt(host, write(name)) in ("EACCES", "EROFS")
            async with restarted(host):
                os.rename("calls.log", "calls.log.1")
            async with restarted(host):
                gateway.reopen_log()
            for name in ("calls.log", "calls.log.1", "users.json~"):
                assert await attempt(host, read(name)) == "EACCES"
