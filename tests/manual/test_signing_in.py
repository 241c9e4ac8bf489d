"""The examples in docs/signing-in.md. Its providers are in tests/auth/test_providers.py."""

import json
import sys
from pathlib import Path

from tests.auth.test_providers import free_port
from tests.support.manual import example
from tests.support.oauth_server import CLIENT_ID, CLIENT_SECRET, oauth_server
from tests.support.processes import linux_only
from tests.support.shell import Shell
from trio_mcp_host import HostOptions, login, open_host

PAGE = "signing-in.md"
URL = "https://example.com/mcp"


async def headers_sent(server, servers):
    async with open_host(HostOptions(mcp_servers=servers)) as host:
        await host.wait_ready("docs")
    return server.requests[0].headers


async def test_the_first_program_opens_a_browser_only_once(tmp_path):
    shell = Shell(tmp_path)
    visit = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1]).close()"
    env = {"BROWSER": f"{sys.executable} -I -S -c '{visit}' %s"}
    async with oauth_server() as server:
        program = example(PAGE).replace(URL, server.url)
        for _ in range(2):
            done = await shell.execute([sys.executable, "-c", program], env)
            assert "mcp__docs__whoami" in done.stdout, done.stderr
        assert [request.path for request in server.requests].count("/authorize") == 1


async def test_a_client_registered_in_advance():
    async with oauth_server(registration=False) as server:
        config = example(PAGE, "A client registered in advance", "json")
        config = config.replace("8765", str(free_port())).replace("my-client", CLIENT_ID)
        config = config.replace(URL, server.url).replace("https://login.example.com", server.issuer)
        Path("mcp.json").write_text(config)
        options = HostOptions(mcp_servers="mcp.json", env={"DOCS_CLIENT_SECRET": CLIENT_SECRET})
        async with open_host(options) as host:
            assert (await login(host, "docs", open_url=server.browser)).status == "connected"


@linux_only
async def test_headers_from_a_command():
    Path("headers.sh").write_text(f"#!/bin/sh\necho '{json.dumps({'X-Key': 'dummy'})}'\n")
    Path("headers.sh").chmod(0o755)
    async with oauth_server() as server:
        config = example(PAGE, "Headers from a command", "json")
        Path("mcp.json").write_text(config.replace(URL, server.url))
        assert (await headers_sent(server, "mcp.json"))["x-key"] == "dummy"


async def test_your_own_auth():
    Path("token").write_text("dummy\n")
    async with oauth_server() as server:
        code, names = example(PAGE, "Your own `auth`"), {}
        exec(code.replace(URL, server.url).replace("/run/secrets/docs-token", "token"), names)
        sent = await headers_sent(server, {"docs": names["docs"]})
        assert sent["authorization"] == "Bearer dummy"
