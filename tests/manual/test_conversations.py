"""The examples in docs/conversations.md."""

import sys

import attrs

from tests.support.manual import example
from tests.support.model_api import mock_api
from tests.support.shell import Shell
from trio_mcp_host import query
from trio_mcp_host.testing import ScriptedModel


async def run(shell, heading, *replies):
    """What the example printed, and the requests that it sent."""
    command = [sys.executable, "-c", example("conversations.md", heading)]
    async with mock_api(replies) as api:
        done = await shell.execute(command, api.env)
    assert (done.returncode, api.refusals) == (0, []), done.stderr
    return done.stdout, api.requests


async def test_resuming_listing_and_deleting(tmp_path):
    shell = Shell(tmp_path)
    printed, requests = await run(shell, "Storing and resuming conversations", "Hello.", "Ada.")
    assert printed == "Ada.\n" and "My name is Ada." in str(requests[1])
    assert await run(shell, "Listing, reading and deleting") == ("My name is Ada. 4\n", [])
    assert await run(shell, "Listing, reading and deleting") == ("", [])


async def test_a_store_of_your_own():
    names = {}
    exec(example("conversations.md", "A store of your own"), names)
    model, resume = ScriptedModel(["Hello.", "Ada."]), None
    for prompt in ["My name is Ada.", "What is my name?"]:
        options = attrs.evolve(names["options"], model=model, resume=resume)
        resume = [m async for m in query(prompt=prompt, options=options)][-1].session_id
    assert [m["role"] for m in model.requests[1].messages] == ["user", "assistant", "user"]


async def test_compaction(tmp_path):
    replies = "A long plan.", "The gist.", "Sintra."
    printed, (_, summary, last) = await run(Shell(tmp_path), "Compaction", *replies)
    assert printed == "{'trigger': 'manual', 'pre_tokens': 15}\n15 of 1000000\n"
    assert summary["model"] == "claude-haiku-5-5" and "Keep the dates." in str(summary)
    assert "The gist." in str(last) and "A long plan." not in str(last)
