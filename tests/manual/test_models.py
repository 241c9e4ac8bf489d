"""The examples in docs/models.md, run against the mock of the model APIs."""

import pytest

from tests.support.manual import example
from tests.support.model_api import mock_api
from tests.support.model_checks import INPUT_TOKENS, OUTPUT_TOKENS
from trio_mcp_host import query


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example's `main` in this process. Gives what it printed, and the mock."""

    async def run(heading, *replies):
        names = {}
        exec(example("models.md", heading).replace("trio.run(main)", ""), names)
        async with mock_api(replies) as api:
            for name, value in api.env.items():
                monkeypatch.setenv(name, value)
            await names["main"]()
        assert api.refusals == []
        return capsys.readouterr().out, api

    return run


async def result_with_options_of(heading, **changes):
    names = {}
    exec(example("models.md", heading), names)
    vars(names["options"]).update(changes)
    return [message async for message in query(prompt="Hi", options=names["options"])][-1]


async def test_naming_a_model(run):
    printed, api = await run("Models", "One.", "Two.")
    assert printed == "haiku One.\nopenai:gpt-5 Two.\n"
    assert [request["model"] for request in api.requests] == ["claude-haiku-5-5", "gpt-5"]


async def test_a_client(run):
    printed, api = await run("Clients", "Hi there.")
    [request] = api.requests
    assert (request["model"], request["max_tokens"]) == ("claude-opus-5-6", 64_000)
    assert "result='Hi there.'" in printed


async def test_cost(run):
    printed, _ = await run("Cost and budget", "Hi.")
    total, usage = printed.split(" ", 1)
    assert float(total) == pytest.approx((2 * INPUT_TOKENS + 10 * OUTPUT_TOKENS) / 1e6)
    assert usage.startswith("{'claude-sonnet-5-6': {'inputTokens'")


async def test_prices():
    async with mock_api(["Hi."]) as api:
        result = await result_with_options_of("Prices", env=api.env)
    assert result.total_cost_usd == pytest.approx((2.5 * INPUT_TOKENS + 10 * OUTPUT_TOKENS) / 1e6)


async def test_your_own_model():
    assert (await result_with_options_of("Your own model")).result == "Messages: 1"
