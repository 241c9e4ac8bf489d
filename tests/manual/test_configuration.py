"""The examples of docs/configuration.md."""

import json
from pathlib import Path

import pytest
import trio

from tests.manual.shop import output_of, shop_shell
from tests.support.manual import example
from trio_mcp_host import HostOptions, open_host

PAGE = "configuration.md"


async def test_the_first_file_is_read():
    await trio.Path(".mcp.json").write_text(example(PAGE, language="json"))
    async with open_host(HostOptions(lazy=True, env={"DOCS_TOKEN": "dummy"})) as host:
        assert [(s.name, s.status, s.config["type"]) for s in host.servers.values()] == [
            ("shop", "pending", "stdio"),
            ("docs", "pending", "http"),
        ]


async def test_the_entry_in_code_connects(tmp_path):
    assert await output_of(shop_shell(tmp_path), example(PAGE)) == "connected\n"


async def test_variables_expand():
    entries = example(PAGE, "Variables", "json")
    async with open_host(HostOptions(mcp_servers=entries, env={"PYTHON": ""}, lazy=True)) as host:
        config = host.servers["shop"].config
    assert (config["command"], config["args"]) == ("python", [f"{Path.cwd()}/shop.py"])


@pytest.mark.parametrize(
    ("heading", "language", "tools"),
    [
        ("Restrictions", "json", ["count_stock"]),
        ("Files written for other hosts", "toml", ["count_stock", "phone_supplier"]),
    ],
)
async def test_a_file_takes_tools_away(tmp_path, heading, language, tools):
    env, file = shop_shell(tmp_path).env, f"config.{language}"
    await trio.Path(file).write_text(example(PAGE, heading, language))
    async with open_host(HostOptions(mcp_servers=file, env=env)) as host:
        assert sorted(tool.tool for tool in host.tools.values()) == tools


async def test_the_error_is_as_shown():
    await trio.Path(".mcp.json").write_text(json.dumps({"shop": {"command": "x", "arg": ["y"]}}))
    shown = example(PAGE, "Errors", "text").strip().replace("/srv/app", str(Path.cwd()))
    async with open_host(HostOptions()) as host:
        assert shown in host.servers["shop"].error
