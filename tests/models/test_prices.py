"""Published prices and windows."""

import math

import genai_prices
import pytest

from trio_mcp_host import AgentClient, AgentOptions, ConfigError, query
from trio_mcp_host.models import AnthropicModel, ModelReply, OpenAIModel, Price

USAGE = {
    "input_tokens": 1000,
    "output_tokens": 100,
    "cache_read_input_tokens": 20_000,
    "cache_creation_input_tokens": 3000,
    "cache_creation": {"ephemeral_1h_input_tokens": 1000},
}


async def cost(name, base_url="http://gateway.test", **usage):
    """What a query is said to cost, when its one reply reports that usage."""

    class Answers(OpenAIModel):
        async def reply(self, request, on_event=None):
            return ModelReply(content=[{"type": "text", "text": "Done."}], usage=USAGE | usage)

    options = AgentOptions(model=Answers(name, base_url=base_url, env={}))
    *_, result = [message async for message in query(prompt="Go.", options=options)]
    return result.total_cost_usd


@pytest.mark.parametrize(
    "name", ["claude-sonnet-5-6", "us.anthropic.claude-sonnet-5-6", "anthropic/claude-sonnet-5.6"]
)
async def test_each_kind_of_token_has_its_price(name):
    dollars = 1000 * 2 + 100 * 10 + 20_000 * 0.1 + 2000 * 2.5 + 1000 * 4
    assert await cost(name) == pytest.approx(dollars / 1e6)


@pytest.mark.parametrize("fresh", [1000, 77_000, 77_001])
async def test_the_carried_figures_agree_with_the_list_where_it_has_them(fresh):
    usage = genai_prices.Usage(
        input_tokens=fresh + 23_000,
        output_tokens=100,
        cache_read_tokens=20_000,
        cache_write_tokens=3000,
        cache_write_1h_tokens=1000,
    )
    listed = float(genai_prices.calc_price(usage, "claude-haiku-5-5").total_price)
    assert await cost("claude-haiku-5-5", input_tokens=fresh) == pytest.approx(listed)


async def test_a_service_s_own_price_comes_before_the_maker_s():
    name, groq = "openai/gpt-oss-120b", "https://api.groq.com/openai/v1"
    assert await cost(name, groq) != await cost(name) == await cost("gpt-oss-120b")


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({}, 1_000_000),
        ({"name": "claude-haiku-4-5"}, 200_000),
        ({"name": "unheard-of"}, None),
        ({"name": "sonnet", "context_window": 4096}, 4096),
    ],
)
async def test_context_windows(options, window):
    model = AnthropicModel(api_key="k", env={}, **options)
    async with AgentClient(AgentOptions(model=model)) as client:
        assert (await client.get_context_usage())["maxTokens"] == window


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, "3", None, True])
def test_a_price_is_a_number(bad):
    with pytest.raises(ConfigError, match="output is"):
        Price(input=1, output=bad)
