"""The example of docs/api.md, and the methods that the page names."""

import re

from tests.support.manual import example, read
from tests.support.outside import ROOT
from trio_mcp_host import Host


def test_help_shows_the_arguments_and_errors(capsys):
    exec(example("api.md"), {})
    shown = capsys.readouterr().out
    assert "Args:" in shown and "Raises:" in shown


def test_every_member_of_host_is_on_the_map():
    named = set(re.findall(r"`(?:Host\.)?(\w+)`", read(ROOT / "docs" / "api.md")))
    assert [name for name in vars(Host) if name[0] != "_" and name not in named] == []
