"""Which modules a start loads."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.cli.test_cli_process import piped
from tests.gateway.clients import PlayedClient
from tests.gateway.test_command import SERVE, configure, patient  # noqa: F401
from tests.support.played_server import LEGACY
from tests.support.processes import PATIENCE, linux_only
from tests.support.stdio_server import entry

pytestmark = [linux_only, pytest.mark.slow]


@pytest.mark.parametrize("line", ["--help", "run --help"])
def test_help_does_not_import_mcp(line):
    with piped(*line.split(), PYTHONPROFILEIMPORTTIME="1") as process:
        text, imports = process.communicate(timeout=PATIENCE)
    modules = {line.rpartition("|")[2].strip() for line in imports.decode().splitlines()}
    assert text.startswith(b"Usage: trio-mcp-host") and "click" in modules
    assert not modules & {"mcp", "mcp_types", "trio", "rich", "trio_mcp_host._api"}


async def test_serve_loads_neither_pydantic_nor_the_agent(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    configure(s=entry() | {"env": {"PYTHONPROFILEIMPORTTIME": ""}})
    report = bytearray()

    async def collect(stream):
        async for chunk in stream:
            report.extend(chunk)

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    async with trio.open_nursery() as nursery:
        process = await nursery.start(functools.partial(trio.run_process, SERVE, **pipes))
        client = PlayedClient(trio.StapledStream(process.stdin, process.stdout), LEGACY, {})
        nursery.start_soon(collect, process.stderr)
        nursery.start_soon(client.read)
        await client.result("initialize", protocolVersion=LEGACY)
        assert "s__echo" in await client.tool_names()
        assert await client.text("s__echo", text="hello") == "hello"
        await process.stdin.aclose()
    await process.stdout.aclose()
    await process.stderr.aclose()
    modules = {line.rpartition("|")[2].strip() for line in report.decode().splitlines()}
    assert "trio_mcp_host._gateway.calls" in modules
    assert not {"mcp_types", "pydantic", "pydantic_core", "trio_mcp_host._agent.loop"} & modules


def test_the_config_layer_imports_nothing_heavy():
    code = (
        "import sys, types\n"
        "package = sys.modules['trio_mcp_host'] = types.ModuleType('trio_mcp_host')\n"
        "package.__path__ = [sys.argv[1]]\n"
        "import trio_mcp_host._config.sources\n"
        "print([name for name in ('trio', 'mcp', 'httpx2', 'jsonyx') if name in sys.modules])"
    )
    package = Path(__file__).parents[2] / "trio_mcp_host"
    assert subprocess.check_output([sys.executable, "-c", code, package], text=True).strip() == "[]"
