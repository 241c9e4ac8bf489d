"""Run the conformance suite's server scenarios on a server, and on the gateway in front of it.

    python tests/conformance/gateway.py URL [SCENARIO ...]

URL is where the suite's reference server is running. The scenarios ask for tools, prompts and
resources by fixed names, so `renamed` puts on and takes off the gateway's prefixes, and changes
nothing else. That server has some features in one era only, so the gateway is run in each.
"""

import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.conformance.run import PATIENCE, REVISIONS, SUITE, check_programs
from trio_mcp_host import HostError, HostOptions, open_gateway, open_host
from trio_mcp_host._gateway.wire import listener
from trio_mcp_host._protocol.handshake import Greeting
from trio_mcp_host._protocol.link import Link

NAME, URI = "reference__", "mcp://reference/"


def prefixed(body):
    """The request as a client of the gateway would send it, and the prefix of its `Mcp-Name`."""
    try:
        message = json.loads(body)
        params, method = message["params"], message["method"]
        named = params.get("ref", params)
    except (ValueError, LookupError, TypeError, AttributeError):
        return body, ""
    key, prefix = ("uri", URI) if "uri" in named else ("name", NAME)
    if isinstance(named.get(key), str) and method != "initialize":
        named[key] = prefix + named[key]
    if uris := params.get("notifications", {}).get("resourceSubscriptions"):
        uris[:] = [URI + uri for uri in uris]
    return json.dumps(message).encode(), prefix


def renamed(gateway):
    """The gateway's app, behind a layer that adds the server's name and takes it out again."""

    def stripped(data):
        return data.replace(NAME.encode(), b"").replace(URI.encode(), b"")

    class Renaming:
        memo = None

        def __init__(self, exchange, body):
            self._exchange = exchange
            self._body, prefix = prefixed(body)
            self.headers = dict(exchange.headers)
            if "mcp-name" in self.headers:
                self.headers["mcp-name"] = prefix + self.headers["mcp-name"]

        def __getattr__(self, name):
            return getattr(self._exchange, name)

        async def read(self):
            return self._body, False

        async def respond(self, status, headers, body):
            await self._exchange.respond(status, headers, stripped(body))

        async def write(self, data, *, more):
            await self._exchange.write(stripped(data), more=more)

    async def app(exchange):
        body, has_more = b"", True
        while has_more:
            piece, has_more = await exchange.read()
            body += piece
        await gateway._app.handle(Renaming(exchange, body))

    return app


async def run_suite(url, revision, *selection):
    """The checks of each scenario that was run."""
    with tempfile.TemporaryDirectory() as folder:
        command = [SUITE, "server", "--url", url, *selection, "-o", folder]
        command += ["--spec-version", revision] if revision else []
        with trio.move_on_after(3 * PATIENCE):
            await trio.run_process(command, check=False, capture_stdout=True, capture_stderr=True)
        return {
            re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", path.parent.name): json.loads(
                path.read_bytes()
            )
            for path in Path(folder).rglob("checks.json")
        }


def problems_in(checks):
    failed = [check for check in checks if check["status"] == "FAILURE"]
    if failed or any(check["status"] == "SUCCESS" for check in checks):
        return [f"{c['id']}: {c.get('errorMessage') or c['description']}" for c in failed]
    return ["none of its checks was met"]


async def problems(url, scenarios, *, is_all):
    """For each scenario. `scenarios` has the tags of each."""
    together = {r: await run_suite(url, r, "--suite", "all") if is_all else {} for r in REVISIONS}
    found = {name: [] for name in scenarios}
    for name, tags in scenarios.items():
        for revision in [each for each in REVISIONS if each in tags] or [None]:
            if name not in (ran := together.get(revision, {})):
                ran = await run_suite(url, revision, "--scenario", name)
            found[name] += problems_in(ran.get(name, []))
    return found


async def refuse(server, question):
    raise HostError("the question is no one client's")


@contextlib.asynccontextmanager
async def gateway_to(url, greeting):
    """Give the URL of a gateway that speaks to the server in one era."""
    options = HostOptions(
        mcp_servers={"reference": {"url": url}},
        strict_mcp_config=True,
        discovery_cache=False,
        on_elicitation=refuse,
        on_sampling=refuse,
    )
    greet = Link.greet
    async with contextlib.AsyncExitStack() as stack:
        # For as long as the gateway runs, since it connects anew for each client.
        stack.enter_context(mock.patch.object(Link, "greet", lambda self, _: greet(self, greeting)))
        host = await stack.enter_async_context(open_host(options))
        # The suite's client sends no credentials.
        gateway = await stack.enter_async_context(open_gateway(host, token=False))
        nursery = await stack.enter_async_context(trio.open_nursery())
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        nursery.start_soon(listener.serve, renamed(gateway), listeners)
        yield f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/mcp"
        nursery.cancel_scope.cancel()


async def main(url, *chosen):
    listing = (await trio.run_process([SUITE, "list", "--server"], capture_stdout=True)).stdout
    every = dict(re.findall(r"^ +- (\S+) \[(.*)\]$", listing.decode(), re.MULTILINE))
    scenarios = {name: every[name] for name in chosen or every}
    routes = {
        "direct": contextlib.nullcontext(url),
        "gateway, modern to the server": gateway_to(url, Greeting.MODERN),
        "gateway, legacy": gateway_to(url, Greeting.LEGACY),
    }
    for route, opening in routes.items():
        async with opening as target:
            found = await problems(target, scenarios, is_all=not chosen)
        for name in filter(found.get, found):
            print(f"{name} ({route})", *(p[:200] for p in found[name][:4]), sep="\n    ")
        print(f"{route}: {sum(not each for each in found.values())} of {len(found)}")


if __name__ == "__main__":
    check_programs()
    trio.run(main, *sys.argv[1:])
