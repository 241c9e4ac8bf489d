"""The program in docs/migrating.md, run as it stands against a mock of the model's API."""

import sys

import trio

from tests.support.manual import example
from tests.support.model_api import call, mock_api
from tests.support.shell import Shell, last_result


async def test_the_program_runs_on_asyncio(tmp_path):
    await trio.Path("program.py").write_text(example("migrating.md"))
    async with mock_api([call("mcp__math__add", a=2, b=3), "Five."]) as api:
        done = await Shell(tmp_path).execute([sys.executable, "program.py"], api.env)
    assert (done.stdout, done.stderr, api.refusals) == ("Five.\n", "", [])
    assert last_result(api.requests[1]) == "5"
