"""A running gateway's health, metrics and status, its restart of a server, and its signals."""

import contextlib
import json
import os
import re
import signal
import subprocess

import httpx2
import pytest
import trio

from tests.gateway.clients import ERAS, connect, serving
from tests.gateway.team import OPERATOR, team
from tests.gateway.test_command import (
    PID,
    SERVE,
    configure,
    gateway,
    patient,  # noqa: F401
    pid_of,
    stderr_until,
)
from tests.gateway.test_http import HELLO, listening, modern, post, request
from tests.gateway.test_log import LOG, logged
from tests.support.processes import linux_only, wait_gone
from tests.support.stdio_server import entry
from trio_mcp_host import GatewayUser
from trio_mcp_host.testing import FakeServer

OWN = {"authorization": "Bearer own"}


def page(http, name):
    return http.url.removesuffix("mcp") + name


@pytest.mark.parametrize("web_server", ["ours", "hypercorn"])
async def test_only_health_is_open_and_it_tells_nothing(web_server):
    async with listening({"s": FakeServer()}, web_server, token="own") as http:
        health = await http.get(page(http, "healthz"), headers={"host": "pod.test"})
        assert (health.status_code, health.content) == (200, b"")
        for name in ("metrics", "status", "restart"):
            assert (await http.get(page(http, name))).status_code == 401
        assert (await http.get(page(http, "status"), headers=OWN)).json()["servers"]


async def test_one_server_is_restarted():
    servers = {"a": FakeServer(), "b": FakeServer(), "off": FakeServer(disabled=True)}
    async with listening(servers) as http:
        await http.host.wait_ready("a")
        await http.host.wait_ready("b")
        replies = [
            await http.post(page(http, "restart"), json={"server": name})
            for name in ("a", "off", "none", 1)
        ]
    assert [reply.status_code for reply in replies] == [200, 409, 404, 400]
    assert replies[0].json()["status"] == "connected"
    assert [len(server.starts) for server in servers.values()] == [2, 1, 0]


@pytest.mark.parametrize("era", ERAS)
async def test_draining_refuses_new_calls_and_waits_for_the_others(era, autojump_clock):
    async with serving({"s": FakeServer()}) as served, connect(served, era) as client:
        await client.begin("subscriptions/listen", notifications={})
        _, reply = await client.begin("tools/call", name="s__sleep", arguments={"seconds": 8})
        began = trio.current_time()
        await trio.sleep(1)
        with trio.move_on_after(1):
            await served.drain()
        refusal = await client.reply("tools/call", name="s__echo", arguments={"text": "a"})
        assert "did not run" in refusal["error"]["message"]
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(served)) as http:
            assert (await http.get("http://localhost/healthz")).status_code == 503
        await served.drain()
        assert trio.current_time() == began + 8
        assert not (await reply.receive())["result"]["isError"]


async def command(*words, **env):
    done = await trio.run_process(
        [*SERVE[:-1], *words],
        capture_stdout=True,
        stderr=subprocess.STDOUT,
        check=False,
        env=os.environ | env,
    )
    return done.returncode, done.stdout.decode()


@pytest.mark.slow
async def test_the_operators_commands(monkeypatch):
    monkeypatch.setenv("TRIO_MCP_HOST_TOKEN", "own")
    server = FakeServer()
    async with listening({"s": server}, token="own") as http:
        hello = request("initialize", **HELLO, clientInfo={"name": "[red]a\x1b[2J\nb"})
        session = {"mcp-session-id": (await post(http, hello, OWN)).headers["mcp-session-id"]}
        await post(http, request("tools/call", name="\x1b]0;x\u202e"), OWN | session)
        code, shown = await command("status", "--gateway", http.url)
        assert code == 0 and re.fullmatch(r"[ -~\n]+", shown)
        assert re.search(r"^s +- +connected +3 ", shown, re.MULTILINE)
        assert re.search(r"^operator +\[red]a\\x1b\[2J b +1 +1 +0 ", shown, re.MULTILINE)
        assert re.search(r"\\x1b]0;x\\u202e +\d+ ms +unknown", shown)
        assert await command("restart", "s", "--gateway", http.url) == (0, "s: connected\n")
        assert len(server.starts) == 2
        code, shown = await command("status", "--gateway", http.url, TRIO_MCP_HOST_TOKEN="other")
        assert code == 1 and "refused the token" in shown


@linux_only
@pytest.mark.slow
async def test_hup_reloads_and_reopens_the_log_and_term_lets_a_call_finish():
    configure(a=entry())
    async with gateway("--log", LOG, "--grace", "60") as client:
        first = await pid_of(client, "a")
        os.rename(LOG, "rotated")
        configure(a=entry(), b=entry())
        client.process.send_signal(signal.SIGHUP)
        await stderr_until(client, "Reloaded")
        assert await pid_of(client, "a") == first != await pid_of(client, "b")

        os.mkfifo("release")
        code = "reply(open('release').read())"
        _, reply = await client.begin("tools/call", name="a__run", arguments={"code": code})
        async with await trio.open_file("release", "w") as release:
            client.process.send_signal(signal.SIGTERM)
            while "error" not in await client.reply("ping"):
                pass
            await release.write("finished")
        assert "finished" in json.dumps(await reply.receive())
        assert await client.process.wait() == -signal.SIGTERM
    await wait_gone(first)
    assert logged("server")[-3:] == [("a",), ("b",), ("a",)]
    assert len(logged()) + len(logged(file="rotated")) == 4


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGTERM, signal.SIGTERM]])
async def test_ctrl_c_and_a_second_term_do_not_wait_for_calls(signals):
    configure(a=entry())
    async with gateway("--log", LOG, "--grace", "3600") as client:
        pid = await pid_of(client, "a")
        await client.begin("tools/call", name="a__run", arguments={"code": "hang()"})
        await client.result("ping")
        for number in signals[:-1]:
            client.process.send_signal(number)
            while "error" not in await client.reply("ping"):
                pass
        client.process.send_signal(signals[-1])
        assert await client.process.wait() == -signals[-1]
    await wait_gone(pid)


async def test_a_user_is_logged_by_name_and_has_none_of_the_operators_pages():
    async def identify(headers):
        return GatewayUser("ana") if headers.get("authorization") == "Bearer hush-ana" else None

    ana = {"authorization": "Bearer hush-ana"}
    options = {"users": identify, "groups": {"g": ["s"]}, "log": LOG, "log_arguments": True}
    async with listening({"s": FakeServer()}, token="own", **options) as http:
        for base in (http.url.removesuffix("/mcp"), http.url, f"{http.url}/g"):
            for name in ("metrics", "restart"):
                assert (await http.get(f"{base}/{name}", headers=ana)).status_code == 403
        assert (await http.get(page(http, "status"), headers=ana)).status_code == 403
        message, headers = modern("tools/call", name="s__echo", arguments={"text": "hush-ana"})
        await http.post(f"{http.url}/g", json=message, headers=headers | ana)
        status = (await http.get(page(http, "status"), headers=OWN)).json()
        assert "ana" not in (await http.get(page(http, "metrics"), headers=OWN)).text
    assert logged("user", "group", "arguments") == [("ana", "g", {"text": "***"})]
    assert [client["user"] for client in status["clients"]] == ["ana"]
    assert "arguments" not in status["latest"][0]


@linux_only
@pytest.mark.slow
async def test_a_clients_own_instance_is_shown_restarted_and_logged():
    async def pid():
        call = request("tools/call", name="s__run", arguments={"code": PID})
        while (result := (await post(http, call, session)).json()["result"])["isError"]:
            assert "lost its state" in result["content"][0]["text"]
        return int(result["content"][0]["text"])

    async with listening({"s": entry()}, log=LOG) as http:
        hello = await post(http, request("initialize", **HELLO, clientInfo={"name": "editor"}))
        session = {"mcp-session-id": hello.headers["mcp-session-id"]}
        first = await pid()
        servers = (await http.get(page(http, "status"))).json()["servers"]
        assert [server.get("client") for server in servers] == [None, "editor"]
        assert (await http.post(page(http, "restart"), json={"server": "s"})).json()[
            "instances"
        ] == 2
        await wait_gone(first)
        assert await pid() != first
        await post(
            http, request("tools/call", name="s__run", arguments={"code": "os._exit(3)"}), session
        )
        await http.get(page(http, "status"))
    assert ("server_failure", "editor", "exited") in logged("event", "client", "reason")


@linux_only
@pytest.mark.slow
async def test_status_is_live_on_a_terminal_and_closing_its_terminal_stops_a_gateway(monkeypatch):
    async def shown(terminal, pattern):
        text = b""
        while not (match := re.search(pattern, text)):
            text += await terminal.receive_some()
        return match

    async def on_terminal(*words):
        ours, theirs = os.openpty()
        terminal = await stack.enter_async_context(trio.lowlevel.FdStream(ours))
        process = await trio.lowlevel.open_process(
            ["setsid", "--ctty", *SERVE[:-1], *words], stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)
        stack.push_async_callback(process.wait)
        stack.callback(process.kill)
        return process, terminal

    monkeypatch.setenv("TERM", "xterm")
    await trio.Path("none.json").write_text('{"mcpServers": {}}')
    async with contextlib.AsyncExitStack() as stack:
        process, window = await on_terminal("serve", "-c", "none.json", "--http", "0", "--no-token")
        url = (await shown(window, rb"Serving at (\S+/mcp)"))[1].decode()
        _, view = await on_terminal("status", "--gateway", url)
        await shown(view, b"Ctrl-C")
        async with httpx2.AsyncClient(timeout=60) as http:
            http.url = url
            await post(http, *modern("tools/call", name="later"))
        await shown(view, b"later")
        await window.aclose()
        assert await process.wait() == -signal.SIGTERM
        await shown(view, b"Out of date")


async def test_only_a_2026_request_can_resume_a_call_while_it_stops():
    async with team(None, in_process={"s": FakeServer()}) as t:
        client = await t.client(OPERATOR).initialize()
        await t.gateway.drain()
        response = await client.post("tools/call", name="s__echo", requestState="x")
        assert response.status_code == 503
