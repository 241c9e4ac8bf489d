"""The commands of docs/cli.md."""

import re
import shlex

import pytest

from tests.cli.test_cli import configure, invoke, run
from tests.manual.shop import shop_shell
from tests.support.manual import example
from tests.support.model_api import call
from tests.support.stdio_server import entry

# The tutorial's server takes a second to start, so most commands get a fast one with its tools.
QUICK_SHOP = entry(
    "TOOLS[0].update(name='count_stock', description='Count.')",
    "TOOLS[1].update(name='order', description='Buy more.')",
    "handlers['tools/call'] = lambda message: reply(json.dumps(message['params']['arguments']))",
)


def commands(heading):
    lines = example("cli.md", heading, "sh").splitlines()
    return [shlex.split(line.removeprefix("trio-mcp-host "), comments=True) for line in lines]


async def test_the_first_example(tmp_path):
    block = example("cli.md", language="console")
    script = "\n".join(re.findall(r"(?m)^\$ (.*)", block))
    done = await shop_shell(tmp_path).execute(["/bin/sh", "-ec", script], {})
    assert (done.returncode, done.stdout) == (0, re.sub(r"(?m)^\$ .*\n", "", block)), done.stderr


@pytest.mark.parametrize(
    ("heading", "patterns"),
    [
        ("trust", ["", r"Answer .*\napproved +shop .*\n", ""]),
        (
            "tools",
            [r".*\n.*count_stock.*\n.*order.*\n", r".*\n.*order.*\n", r"mcp__shop__order(.*\n)+"],
        ),
        ("call", [r'\{"item": "cups", "number": 6\}\n']),
        ("token and users", [r"\S{20,}\n", "ci\n"]),
        ("lock", [r"shop: 2 tools locked in .*\n", "shop: as locked\n", "shop: as locked\n"]),
    ],
)
def test_a_section(heading, patterns):
    configure(shop=QUICK_SHOP)
    for words, pattern in zip(commands(heading), patterns, strict=True):
        result = invoke(*words)
        assert result.exit_code == 0, result.stderr
        assert re.fullmatch(pattern, result.stdout), result.stdout


def test_run():
    configure(shop=QUICK_SHOP)
    [[_, *words]] = commands("run")
    script = [call("ToolSearch", query="count"), call("mcp__shop__count_stock", item="beans")]
    result, _ = run([*script, "Twelve."], *words)
    assert (result.exit_code, result.stdout) == (0, "Twelve.\n")
    assert '< {"item": "beans"}' in result.stderr
