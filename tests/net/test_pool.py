"""The pool of connections by itself, and its choice of a proxy."""

import itertools

import httpx2
import pytest
import trio

from tests.net import test_network
from tests.support.remote_host import collect_garbage
from trio_mcp_host._net import connections
from trio_mcp_host._net.pool import Pool, proxy_for

pytestmark = pytest.mark.slow

ca, either, server = test_network.ca, test_network.either, test_network.server


def test_which_hosts_are_loopback():
    local = "localhost LOCALHOST. app.localhost 127.8.0.1 [::1] [::ffff:127.0.0.1] 0.0.0.0".split()
    hosts = [*local, "notlocalhost", "localhost.a.test", "127.0.0.1.a.test", "192.0.2.1"]
    env = {"HTTP_PROXY": "proxy.test"}
    assert [host for host in hosts if not proxy_for(httpx2.URL(f"http://{host}"), env)] == local


@pytest.mark.parametrize(
    ("no_proxy", "url", "exempt"),
    [
        ("*", "https://a.test", True),
        ("b.test, *", "https://a.test", True),
        ("A.test", "https://a.test:8443", True),
        ("a.test", "https://mcp.a.test", True),
        (".a.test", "https://a.test", True),
        ("*.a.test", "https://mcp.a.test", True),
        ("a.test", "https://nota.test", False),
        ("a.test:443", "https://a.test", True),
        ("a.test:8443", "https://a.test", False),
        ("10.0.0.0/8", "https://10.1.2.3", True),
        ("10.0.0.0/8", "https://11.1.2.3", False),
        ("::1", "https://[::1]:8", True),
        ("[::1]:8", "https://[::1]:8", True),
        (",", "https://a.test", False),
    ],
)
def test_the_forms_of_no_proxy(no_proxy, url, exempt):
    proxy = proxy_for(httpx2.URL(url), {"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy})
    assert proxy == (None if exempt else "http://proxy.test:3128")


async def fetch(pool, server):
    response = await pool.handle_async_request(httpx2.Request("GET", server.url("elsewhere")))
    await response.aread()
    return response


async def test_a_connection_that_the_server_closed_while_idle_is_replaced(nursery, server):
    async with Pool({}) as pool:
        await fetch(pool, server)
        await server.kill()
        await server.start(nursery)
        assert (await fetch(pool, server)).status_code == 404


@pytest.mark.parametrize(("expiry", "dialled"), [(60, 1), (-1, 3)])
async def test_an_idle_connection_expires(server, monkeypatch, expiry, dialled):
    monkeypatch.setattr(connections, "IDLE_EXPIRY", expiry)
    async with Pool({}) as pool:
        for _ in range(3):
            await fetch(pool, server)
    assert server.connections == dialled


async def test_a_request_cancelled_at_any_step_leaves_no_connection_but_an_idle_one(either, ca):
    class CancelAfter(trio.abc.Instrument):
        def after_task_step(self, stepped):
            if stepped is task and next(steps) == limit:
                scope.cancel()

    task = trio.lowlevel.current_task()
    async with Pool({}, ca.client) as pool:
        await fetch(pool, either)
        for limit in itertools.count():  # noqa: B007
            await pool.aclose()
            steps = itertools.count()
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := CancelAfter())
                await fetch(pool, either)
            trio.lowlevel.remove_instrument(instrument)
            await fetch(pool, either)
            with trio.fail_after(10):
                await either.until(lambda: either.open_connections == 1)
            if not scope.cancel_called:
                break
    assert limit > 5
    await collect_garbage()
