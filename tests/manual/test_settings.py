"""The examples of docs/settings.md."""

import json

import trio

from tests.manual.shop import output_of, shop_shell
from tests.support.manual import example


async def test_the_call_times_out(tmp_path):
    assert "timed out after 0.5 s" in await output_of(shop_shell(tmp_path), example("settings.md"))


async def test_only_the_known_entry_is_approved(tmp_path):
    shell, file = shop_shell(tmp_path), trio.Path(".mcp.json")
    config = json.loads(await file.read_text())
    config["mcpServers"]["other"] = {"command": "python", "args": ["other.py"]}
    await file.write_text(json.dumps(config))
    code = example("settings.md", "Which servers run")
    assert await output_of(shell, code) == "shop pending\nother disabled\n"
