"""A gateway with users on loopback, their clients, and a server that says whose key it got."""

import contextlib
import json
import re
from functools import partial
from pathlib import Path

import h11
import httpx2
import trio

from tests.gateway.clients import envelope
from tests.support.played_server import LEGACY, MODERN, text
from trio_mcp_host import HostOptions, UsersFile, open_gateway, open_host

JSON = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
OPERATOR = "the-operators-token"


def write_users(users, **more):
    Path("users.new").write_text(json.dumps({"version": 1, "users": users, **more}))
    Path("users.new").replace("users.json")
    return UsersFile("users.json")


class Caller:
    """A client of 2026, until `initialize` gives it a session."""

    def __init__(self, http, url, token):
        self.http, self.url, self.session, self.capabilities = http, url, None, {}
        self.headers = JSON | {"authorization": f"Bearer {token}"}

    async def initialize(self):
        params = {"protocolVersion": LEGACY, "capabilities": {}}
        message = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params}
        response = await self.http.post(self.url, json=message, headers=self.headers)
        self.session = response.headers["mcp-session-id"]
        return self

    async def post(self, method, id=1, **params):
        if self.session:
            headers = {"mcp-session-id": self.session}
        else:
            info = {"io.modelcontextprotocol/clientInfo": {"name": "editor", "version": "1"}}
            params["_meta"] = envelope(self.capabilities) | info
            headers = {"mcp-protocol-version": MODERN, "mcp-method": method}
            headers |= {"mcp-name": params["name"]} if "name" in params else {}
        message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
        return await self.http.post(self.url, json=message, headers=self.headers | headers)

    async def status(self):
        return (await self.post("tools/list")).status_code

    async def tools(self):
        return [tool["name"] for tool in (await self.post("tools/list")).json()["result"]["tools"]]

    async def text(self, name, /, **arguments):
        """Of the result, or of the error."""
        reply = (await self.post("tools/call", name=name, arguments=arguments)).json()
        return (
            reply["error"]["message"] if "error" in reply else reply["result"]["content"][0]["text"]
        )

    def stream(self):
        headers = self.headers | {"mcp-session-id": self.session}
        return self.http.stream("GET", self.url, headers=headers)


class Team:
    def __init__(self, host, gateway, url, http):
        self.host, self.gateway, self.url, self.http = host, gateway, url, http

    def client(self, token, group=None):
        return Caller(self.http, f"{self.url}/{group}" if group else self.url, token)


def write_servers(servers):
    Path("servers.json").write_text(json.dumps({"mcpServers": servers}))


def new_http(**options):
    limits = httpx2.Limits(max_connections=None)
    return httpx2.AsyncClient(timeout=60, verify=False, limits=limits, **options)


@contextlib.asynccontextmanager
async def team(users, servers=None, in_process=None, host_options=None, **options):
    """`servers` are read from a file, so that their variables are filled in."""
    write_servers(servers or {})
    given = HostOptions(
        mcp_servers="servers.json", startup_wait=0, connect_timeout=60, **host_options or {}
    )
    async with open_host(given) as host:
        for name, server in (in_process or {}).items():
            await host.add_server(name, {"type": "sdk", "name": name, "instance": server})
        async with (
            open_gateway(host, users=users, **{"token": OPERATOR} | options) as gateway,
            trio.open_nursery() as nursery,
            new_http() as http,
        ):
            yield Team(host, gateway, await nursery.start(gateway.serve_http, 0), http)
            nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def web_server(answer):
    """`answer(path, headers, body)` gives a status and what to send as JSON."""

    async def serve(stream):
        connection, body = h11.Connection(h11.SERVER), b""
        with contextlib.suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            while not isinstance(event := connection.next_event(), h11.ConnectionClosed):
                if event is h11.NEED_DATA:
                    connection.receive_data(await stream.receive_some())
                elif isinstance(event, h11.Request):
                    path = event.target.decode().partition("?")[0]
                    headers, body = {k.decode(): v.decode() for k, v in event.headers}, b""
                elif isinstance(event, h11.Data):
                    body += event.data
                else:
                    status, reply = await answer(path, headers, body)
                    data = json.dumps(reply).encode()
                    fields = [
                        ("content-type", "application/json"),
                        ("content-length", str(len(data))),
                    ]
                    head = h11.Response(status_code=status, headers=fields)
                    events = head, h11.Data(data), h11.EndOfMessage()
                    await stream.send_all(b"".join(map(connection.send, events)))
                    if connection.our_state is h11.MUST_CLOSE:
                        return
                    connection.start_next_cycle()

    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
        yield f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        nursery.cancel_scope.cancel()


async def says_the_key(path, headers, body):
    """A server of 2026. The header `X-Key` shows in its list, its results and its errors."""
    message, key = json.loads(body or "{}"), headers.get("x-key")
    if "id" not in message:
        return 405, {}
    tool = {"name": "whoami", "description": f"for {key}", "inputSchema": {"type": "object"}}
    result = {
        "server/discover": {"supportedVersions": [MODERN], "capabilities": {"tools": {}}},
        "tools/list": {"tools": [tool], "ttlMs": 60_000, "cacheScope": "private"},
        "tools/call": text(f"key {key}"),
    }.get(message["method"])
    if result is None or "revoked" in str(key):
        error = {"code": -32601, "message": f"not for {key}"}
        return 200, {"jsonrpc": "2.0", "id": message["id"], "error": error}
    return 200, {
        "jsonrpc": "2.0",
        "id": message["id"],
        "result": result | {"resultType": "complete"},
    }


async def link_for(client, server):
    return re.search(r"http\S+", await client.text("sign_in", server=server))[0]


async def submit(browser, link, token="", **options):
    """Open a sign-in link, and send its form."""
    hidden = re.search(r'name="browser" value="(.+?)"', (await browser.get(link)).text)[1]
    return await browser.post(link, data={"browser": hidden, "token": token}, **options)
