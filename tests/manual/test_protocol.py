"""The examples of docs/protocol.md, run against a stdio server in `.mcp.json`."""

from pathlib import Path

import pytest

from tests.support import notes_server
from tests.support.manual import example


@pytest.mark.parametrize(
    ("heading", "printed"),
    [
        (None, ["Feed the owls.", "Review the notes on owls."]),
        ("Questions from a server", ["notes asks: Delete every note?", "Deleted."]),
        ("Subscriptions", ["Feed the owls."]),
        ("Skills", ["tidy ---", "Sort them by date."]),
    ],
)
def test_each_example_prints_what_the_server_sent(heading, printed, capsys):
    notes_server.install(Path.cwd())
    exec(example("protocol.md", heading), {"__name__": "__main__"})
    output = capsys.readouterr().out
    assert [text for text in printed if text not in output] == []
