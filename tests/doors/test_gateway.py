"""A gateway behind each door, whose function for users runs on the application's side."""

import asyncio
import socket
import threading

import httpx2
import hypercorn.asyncio
import hypercorn.config
import pytest

from tests.gateway.team import JSON, Caller
from tests.support.played_server import LEGACY
from trio_mcp_host import aio, open_gateway, open_host, sync
from trio_mcp_host.testing import FakeServer


def test_on_asyncio_it_is_an_asgi_app():
    async def main():
        loop, names = asyncio.get_running_loop(), {"Bearer a": "ann"}

        async def identify(headers):
            assert asyncio.get_running_loop() is loop
            name = names.get(headers["authorization"])
            return name and aio.GatewayUser(name, allowed_tools=["s__echo"])

        server = FakeServer()
        async with (
            aio.open_host(aio.HostOptions(mcp_servers={"s": server})) as host,
            aio.open_gateway(host, users=identify, token=False) as gateway,
            httpx2.AsyncClient(transport=httpx2.ASGITransport(gateway), verify=False) as http,
        ):
            ann = await Caller(http, "http://localhost/mcp", "a").initialize()
            assert await ann.tools() == ["s__echo"]
            names.clear()
            await gateway.remove_user("ann")
            assert await ann.status() == 401

    asyncio.run(main())


def test_hypercorn_on_asyncio_stops_without_an_error():
    async def main():
        config = hypercorn.config.Config.from_mapping(bind=["127.0.0.1:0"], loglevel="error")
        async with aio.open_host() as host, aio.open_gateway(host, token="t") as gateway:
            await hypercorn.asyncio.serve(
                gateway, config, shutdown_trigger=lambda: asyncio.sleep(0)
            )
        return "stopped"

    assert asyncio.run(main()) == "stopped"


@pytest.mark.slow
def test_in_plain_python_it_serves_until_the_host_closes():
    def identify(headers):
        return sync.GatewayUser("ann") if headers["authorization"] == "Bearer a" else None

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    params = {"protocolVersion": LEGACY}
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}
    with sync.open_host() as host, sync.open_gateway(host, users=identify, token="t") as gateway:
        serving = threading.Thread(target=gateway.serve_http, args=[port])
        serving.start()
        with httpx2.Client(transport=httpx2.HTTPTransport(retries=8, verify=False)) as http:
            for token, status in ("a", 200), ("b", 401), (gateway.get_token(), 200):
                headers = JSON | {"authorization": f"Bearer {token}"}
                response = http.post(f"http://127.0.0.1:{port}/mcp", json=hello, headers=headers)
                assert response.status_code == status
    serving.join()


async def test_a_plain_function_for_users_works_on_trio_too():
    def identify(headers):
        return sync.GatewayUser("ann") if headers["authorization"] == "Bearer a" else None

    async with (
        open_host() as host,
        open_gateway(host, users=identify, token=False) as gateway,
        httpx2.AsyncClient(transport=httpx2.ASGITransport(gateway), verify=False) as http,
    ):
        ann = await Caller(http, "http://localhost/mcp", "a").initialize()
        assert await ann.tools() == []
