"""What a real server in a real sandbox can reach."""

import json
import os
import socket
import ssl
import sys
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest
import trio
import trio.testing
import trustme

from tests.confined.mocks import Web, echo
from tests.support.outside import npm_program, program
from tests.support.postgres import postgres
from tests.support.sandbox import attempt, boxed, probing
from trio_mcp_host import HostOptions, StdioServer, open_host
from trio_mcp_host._transports.sandbox import network

HELPERS = """
import builtins, socket, urllib.request
def get(url):
    try:
        return urllib.request.urlopen(url, timeout=20).read().decode()
    except OSError as error:
        return str(error)
def ping(host, port):
    with socket.create_connection((host, port), timeout=20) as connection:
        connection.sendall(b"ping")
        return connection.recv(4).decode()
builtins.get, builtins.ping = get, ping
"""


def allowing(*allowed, denied=(), **options):
    rules = {"allowedDomains": list(allowed), "deniedDomains": list(denied)}
    return boxed(HELPERS, network=rules, **options)


def hosting(server):
    return open_host(HostOptions(mcp_servers={"s": server}))


async def test_common_clients_reach_an_allowed_host_and_no_other(serve, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("api.localhost").configure_cert(context)
    (tmp_path / "ca.pem").write_bytes(
        authority.private_key_pem.bytes() + authority.cert_pem.bytes()
    )
    for name in ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"):
        monkeypatch.setenv(name, str(tmp_path / "ca.pem"))
    plain, secure = await serve(Web()), await serve(Web(), context)
    urls = [f"http://api.localhost:{plain}/", f"https://api.localhost:{secure}/"]
    urls.append(f"https://other.localhost:{secure}/")
    node = os.path.realpath(program("node"))
    fetch = "fetch(process.argv[1]).then(r => r.text()).then(t => process.stdout.write(t))"
    # No rule has a port, so these can only have come through the proxy.
    packages = str(Path(httpx2.__file__).resolve().parents[1])
    server = allowing("api.localhost", "127.0.0.1", allowRead=[Path(node).parents[1], packages])
    async with probing(server) as probe:
        for client in ([program("curl"), "-sf"], [node, "-e", fetch]):
            run = f"subprocess.run([*{client}, url], capture_output=True, text=True).stdout"
            assert await probe(f"[{run} for url in {urls}]") == ["hello", "hello", ""]
        *good, bad = await probe(f"list(map(get, {urls}))")
        assert good == ["hello", "hello"] and "403" in bad
        await probe(f"__import__('sys').path.append({packages!r})")
        httpx = f"[__import__('httpx2').get(url).text for url in {urls[:2]}]"
        assert await probe(httpx) == ["hello", "hello"]
        assert "PRIVATE" not in await probe("P(os.environ['SSL_CERT_FILE']).read_text()")


async def test_a_named_port_is_reached_as_plain_tcp_and_no_other_is(serve, monkeypatch):
    port, other = await serve(echo), await serve(web := Web())
    real = socket.getaddrinfo
    monkeypatch.setattr("socket.getaddrinfo", lambda _, *a, **k: real("127.0.0.1", *a, **k))
    allowed = (f"localhost:{port}", f"db.test:{port}", f"db.test:{other}", "localhost:80")
    async with hosting(allowing(*allowed)) as host:
        for name in ("localhost", "127.0.0.1", "::1", "db.test"):
            assert await attempt(host, f"ping({name!r}, {port})") == "ping"
        assert await attempt(host, f"ping('127.0.0.1', {other})") == "ECONNREFUSED"
        assert await attempt(host, f"ping('db.test', {other})") in ("", "ECONNRESET")
        assert f'add "127.0.0.1:{other}"' in host.servers["s"].refused_hosts[f"db.test:{other}"]
    assert web.connections == 0


async def test_refusals_are_shown_once_masked_and_capped(caplog):
    server = allowing(env={"API_TOKEN": "Sk7Qz9XwPl", "HTTPS_PROXY": "http://127.0.0.1:1"})
    async with hosting(server) as host:
        urls = ["https://a.test/", "https://A.test/x", "http://Sk7Qz9XwPl.b.test/"]
        assert all("403" in text for text in await attempt(host, f"list(map(get, {urls}))"))
        line = 'it is not allowed; add "{}" to sandbox.network.allowedDomains'
        expected = {name: line.format(name) for name in ("a.test:443", "***.b.test:80")}
        assert host.servers["s"].to_dict()["refusedHosts"] == expected
        assert caplog.messages == [
            f"server 's': its sandbox refused {name}: {why}" for name, why in expected.items()
        ]
        await attempt(host, "[get(f'http://n{n}.test/') for n in range(50)]")
        assert len(host.servers["s"].refused_hosts) == 32
        assert len(caplog.messages) == 32 + 1


async def test_the_status_command_shows_a_refused_host(tmp_path):
    server = boxed(HELPERS + "get('https://a.test/')")
    (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": {"s": server}}))
    command = [sys.executable, "-m", "trio_mcp_host", "--config", tmp_path / "servers.json"]
    done = await trio.run_process([*command, "status"], capture_stdout=True, capture_stderr=True)
    assert 'refused a.test:443: it is not allowed; add "a.test:443"' in done.stdout.decode()


async def test_the_server_inherits_no_descriptor_and_a_cancelled_host_keeps_none(serve):
    ended = trio.Event()

    async def hold(stream):
        try:
            await echo(stream)
        finally:
            ended.set()

    port = await serve(hold)
    before = os.listdir("/proc/self/fd")
    with trio.CancelScope() as scope:
        async with probing(allowing(f"localhost:{port}")) as probe:
            still_open = "[fd for fd in range(1024) if os.path.exists(f'/proc/self/fd/{fd}')]"
            assert await probe(still_open) == [0, 1, 2]
            await probe(f"setattr(socket, 'kept', socket.create_connection(('::1', {port})))")
            assert await probe("[socket.kept.send(b'x'), len(socket.kept.recv(1))]") == [1, 1]
            scope.cancel()
    await ended.wait()
    await trio.testing.wait_all_tasks_blocked()
    assert os.listdir("/proc/self/fd") == before


async def test_dbhub_reaches_its_database(monkeypatch):
    if Path("/proc/self/uid_map").read_text().split()[-1] == "1":
        pytest.skip("PostgreSQL refuses to run as root, who is this namespace's only user")
    monkeypatch.setattr("tempfile.tempdir", "/tmp")  # The database's user cannot enter ours.
    dbhub = npm_program("dbhub")
    with postgres() as database:
        url = database.url.replace("127.0.0.1", "localhost")
        sandbox = {"network": {"allowedDomains": [f"localhost:{urlsplit(url).port}"]}}
        async with hosting(StdioServer(dbhub, env={"DSN": url}, sandbox=sandbox)) as host:
            result = await host.call_tool("mcp__s__execute_sql", {"sql": "SELECT 6 * 7 AS n"})
    [statement] = json.loads(result.content[0].text)["data"]["statements"]
    assert statement["rows"] == [{"n": 42}]


async def test_a_server_does_not_start_if_its_network_cannot(monkeypatch, tmp_path):
    monkeypatch.setattr(network, "_LAUNCHER", "")
    monkeypatch.setattr("trio_mcp_host._transports.sandbox.transport.TIME_TO_FAIL", 0.1)
    async with hosting(boxed(f"open('{tmp_path}/ran', 'w')", allowWrite=[tmp_path])) as host:
        await host.wait_ready("s")
        assert "network could not be set up" in host.servers["s"].error
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["allowedDomains", "deniedDomains"])
async def test_a_malformed_domain_fails_its_entry(key):
    for text, shown in (("a b.test", "'a b.test'"), ("https://me:hunter2@a.test", "item 1")):
        async with hosting(boxed(network={key: [text]})) as host:
            status = host.servers["s"]
            assert status.status == "failed"
            assert f"{shown} of sandbox.network.{key}" in status.error
            assert "hunter2" not in status.error
