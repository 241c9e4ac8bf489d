"""The example of docs/troubleshooting.md."""

from tests.manual.shop import output_of
from tests.support.manual import example
from tests.support.shell import Shell


async def test_the_status_has_the_cause(tmp_path):
    printed = await output_of(Shell(tmp_path), example("troubleshooting.md"))
    assert "no-such-program" in printed and "was not found" in printed
