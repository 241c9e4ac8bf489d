"""The HTTP gateway always has a token, which it makes and keeps if it is given none."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

import httpx2
import platformdirs
import pytest
import trio

from tests.cli.test_cli import invoke
from tests.cli.test_cli_process import on_terminal
from tests.gateway.clients import connect, serving
from tests.gateway.test_command import gateway as command
from tests.gateway.test_command import stderr_until
from tests.gateway.test_http import HELLO, JSON, request
from tests.support.processes import linux_only
from tests.support.stdio_server import entry
from trio_mcp_host import ConfigError

STORED = Path(__file__).parents[1] / "stored" / "gateway-token-v1" / "gateway-token"


@pytest.fixture
def file():
    return platformdirs.user_data_path("trio-mcp-host") / "gateway-token"


async def greet(token=None, url="http://localhost/mcp", app=None):
    headers = JSON | ({"authorization": f"Bearer {token}"} if token else {})
    async with httpx2.AsyncClient(transport=app and httpx2.ASGITransport(app)) as http:
        return await http.post(url, json=request("initialize", **HELLO), headers=headers)


async def test_with_no_token_given_nobody_gets_in_without_the_one_that_is_made(file, caplog):
    caplog.set_level("DEBUG", "trio_mcp_host")
    async with serving({}) as gateway, trio.open_nursery() as nursery:
        url = await nursery.start(gateway.serve_http, 0)
        token = await gateway.get_token()
        refused = await greet(url=url)
        assert refused.status_code == 401 and "trio-mcp-host token" in refused.text
        assert (await greet(token, url)).status_code == 200
        assert token not in url + refused.text + caplog.text + repr(gateway)
        nursery.cancel_scope.cancel()
    assert sys.platform == "win32" or file.stat().st_mode & 0o777 == 0o600
    async with serving({}) as restarted:
        assert (await greet(app=restarted)).status_code == 401
        assert (await greet(token, app=restarted)).status_code == 200


async def test_a_token_of_format_1_is_read(file):
    file.parent.mkdir(parents=True)
    shutil.copy(STORED, file)
    file.chmod(0o600)
    async with serving({}) as gateway:
        assert await gateway.get_token() == STORED.read_text().strip()


async def test_gateways_that_start_at_once_agree(file, monkeypatch):
    link, all_have_a_draft, tokens = os.link, threading.Barrier(4, timeout=30), []
    monkeypatch.setattr(os, "link", lambda *paths: (all_have_a_draft.wait(), link(*paths)))

    async def start():
        async with serving({}) as gateway:
            tokens.append(await gateway.get_token())

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(start)
    assert tokens == [file.read_text().strip()] * 4
    assert list(file.parent.iterdir()) == [file]


@linux_only
@pytest.mark.parametrize(
    ("text", "mode", "problem"),
    [
        (STORED.read_text(), 0o640, "open to other accounts"),
        ("", 0o600, "damaged"),
        (STORED.read_text()[:9], 0o600, "damaged"),
    ],
)
async def test_a_file_that_cannot_be_relied_on_lets_nobody_in(file, text, mode, problem, caplog):
    file.parent.mkdir(parents=True)
    file.write_text(text)
    file.chmod(mode)
    async with serving({}) as gateway:
        with pytest.raises(ConfigError, match=f"{problem}.*Delete it"):
            await gateway.serve_http(0)
        refused = await greet(text.strip(), app=gateway)
        assert refused.status_code == 500 and str(file) not in refused.text
        assert str(file) in caplog.text and file.read_text() == text
        file.unlink()
        assert (await greet(await gateway.get_token(), app=gateway)).status_code == 200


async def test_a_home_that_cannot_be_written(file):
    file.parent.parent.mkdir(parents=True)
    file.parent.touch()
    async with serving({}) as gateway:
        with pytest.raises(ConfigError, match=r"cannot keep its token.*TRIO_MCP_HOST_TOKEN"):
            await gateway.serve_http(0)


async def test_no_file_is_made_on_stdio_or_with_a_token_or_without_one(file):
    async with serving({}) as gateway, connect(gateway) as client:
        assert await client.tool_names() == []
    async with serving({}, token="s3cret") as gateway:
        assert await gateway.get_token() == "s3cret"
    async with serving({}, token=False) as gateway:
        assert await gateway.get_token() is None
        assert (await greet(app=gateway)).status_code == 200
    assert not file.exists()


@pytest.mark.parametrize("token", ["", "a b", 0, True, b"bytes"])
async def test_no_slip_means_going_without(token):
    with pytest.raises(ConfigError, match="token must be"):
        async with serving({}, token=token):
            pass


@linux_only
@pytest.mark.slow
def test_the_entry_that_a_terminal_shows_works_as_it_is_pasted():
    Path("servers.json").write_text(json.dumps({"s": entry()}))
    with on_terminal("serve", "--http", "0", "--config", "servers.json") as screen:
        Path("editor.json").write_text(screen.expect(r'(\{"mcpServers".*)\n')[1])
        result = invoke("call", "-c", "editor.json", "mcp__all__s__echo", '{"text": "hi"}')
    assert result.stdout == "hi\n"


@linux_only
@pytest.mark.slow
def test_a_teams_gateway_shows_an_entry_that_can_be_forwarded():
    Path("servers.json").write_text(json.dumps({"s": entry()}))
    invoke("users", "add", "dev", "--users", "users.json")
    flags = ["--users", "users.json", "--public-url", "https://mcp.example.com"]
    with on_terminal("serve", "--http", "0", "--config", "servers.json", *flags) as screen:
        shown = json.loads(screen.expect(r'(\{"mcpServers".*)\n')[1])["mcpServers"]["all"]
    assert shown["url"] == "https://mcp.example.com/mcp"
    assert shown["headers"] == {"Authorization": "Bearer TOKEN"}


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--no-token"]])
async def test_a_log_gets_the_way_to_the_token_and_not_the_token(flags):
    Path("servers.json").write_text("{}")
    async with command("--http", "0", "--config", "servers.json", *flags) as client:
        log = await stderr_until(client, '"url": "http://127.0.0.1')
        url = json.loads(log.splitlines()[-1])["mcpServers"]["all"]["url"]
        assert (await greet(url=url)).status_code == (200 if flags else 401)
        printed = await trio.run_process(
            [sys.executable, "-m", "trio_mcp_host", "token"], capture_stdout=True
        )
        token = printed.stdout.decode().strip()
        assert token not in log and ("trio-mcp-host token" in log) == (not flags)
        assert (await greet(token, url)).status_code == 200
