"""A server that says "too long" in words that we do not know."""

import json

import pytest

from tests.agent.test_compaction import boundaries, client_of, saying
from tests.support.agents import constant
from tests.support.claude import Claude, ask
from tests.support.model_api import Error, mock_api
from trio_mcp_host import HookMatcher, ModelError
from trio_mcp_host.testing import FakeServer

LONG = "word " * 1000
REFUSED = ModelError("no", status=400, kind="invalid_request")


@pytest.mark.parametrize("model", ["m", "openai:m", "openai-responses:m"])
@pytest.mark.parametrize("status", [400, 422, 500, None])
async def test_it_gets_a_compaction(model, status):

    def script(body):
        if len(json.dumps(body)) > 16_000:
            return Error(status, "Die Anfrage passt nicht.", {"retry-after": "0"})
        return "A summary." if "<conversation>" in str(body) else LONG

    async with mock_api(script) as api, client_of(model, env=api.env) as client:
        runs = [await boundaries(client, f"Prompt {n}.") for n in range(7)]
    assert [result.result for _, result in runs] == [LONG] * 7
    assert (api.refusals, 1 <= sum(len(found) for found, _ in runs) <= 3) == ([], True)


async def test_an_error_that_a_shorter_request_draws_too_changes_nothing(autojump_clock):
    model = Claude([LONG, REFUSED, "A summary.", ModelError("other"), "Two."])
    async with client_of(model, hooks=saying("PreCompact", "Mind the gap.")) as client:
        await ask(client)
        found, result = await boundaries(client, "Bad.")
        assert (await ask(client)).result == "Two."
    assert (found, result.result) == ([], "no")
    last = str(model.requests[-1].messages)
    assert (LONG in last, "A summary." in last, "Mind the gap." in last) == (True, False, False)


async def test_a_server_that_arrives_during_a_failed_trial_is_announced(autojump_clock):
    async def add(given, tool_use_id, context):
        await client.host.add_server("late", FakeServer([constant("t")]))
        return {}

    model = Claude([LONG, REFUSED, "A summary.", REFUSED, "Two."], delay=1)
    async with client_of(model, hooks={"PreCompact": [HookMatcher(hooks=[add])]}) as client:
        for _ in range(3):
            await ask(client)
    assert "late" in str(model.requests[-1].messages)


@pytest.mark.parametrize(
    ("first", "more"), [("Short.", {}), (LONG, {"auto_compact": False})], ids=["short", "off"]
)
async def test_there_is_no_trial_where_it_could_not_help(autojump_clock, first, more):
    async with client_of(model := Claude([first, REFUSED]), **more) as client:
        assert [(await ask(client)).is_error for _ in range(2)] == [False, True]
    assert len(model.requests) == 2


def down(status):
    return ModelError("down", status=status, kind="server_error")


@pytest.mark.parametrize(
    ("first", "window", "then", "result"),
    [
        (LONG * 2, None, [down(500), down(500)], "down"),
        (LONG * 2, None, [down(500), "OK", "Two."], "Two."),
        (LONG * 2, None, [down(500), "OK", down(503)], "down"),
        *((LONG * 2, None, [down(status)], "down") for status in (408, 503, 504, 529)),
        (LONG * 2, 100_000, [down(500)], "down"),
        (LONG, None, [down(500)], "down"),
    ],
    ids=["lasts", "ends", "changes", "408", "503", "504", "529", "fits", "fits-any"],
)
async def test_an_outage_gets_no_compaction(autojump_clock, first, window, then, result):
    model = Claude([first, *then])
    model.context_window = window
    async with client_of(model) as client:
        await ask(client)
        found, outcome = await boundaries(client, "Next.")
    assert (found, outcome.result, len(model.requests)) == ([], result, 1 + len(then))


async def test_a_summary_that_draws_a_5xx_is_written_in_parts(autojump_clock):
    model = Claude([LONG * 2, down(500), "OK", "Part one.", "Part two.", "Part three."])
    async with client_of(model) as client:
        await ask(client)
        found, outcome = await boundaries(client, "/compact")
    assert (len(found), outcome.is_error) == (1, False)
