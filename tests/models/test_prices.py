"""Published prices and windows."""

import math

import pytest

from trio_mcp_host import ConfigError
from trio_mcp_host.models import AnthropicModel, OpenAIModel, Price
from trio_mcp_host.models._anthropic import SHORT_NAMES
from trio_mcp_host.models._price_list import look_up
from trio_mcp_host.models._prices import BUILT_IN_PRICE_SHEETS, context_window, find_price_sheet
from trio_mcp_host.models._tokens import Tokens

USAGE = {
    "input_tokens": 1000,
    "output_tokens": 100,
    "cache_read_input_tokens": 20_000,
    "cache_creation_input_tokens": 3000,
    "cache_creation": {"ephemeral_1h_input_tokens": 1000},
}


async def cost(name, model=None, **usage):
    listing = await find_price_sheet(model, name)
    return listing and listing.cost(Tokens.of(USAGE | usage))


@pytest.mark.parametrize(
    "name", ["claude-sonnet-5-6", "us.anthropic.claude-sonnet-5-6", "anthropic/claude-sonnet-5.6"]
)
async def test_each_kind_of_token_has_its_price(name):
    dollars = 1000 * 2 + 100 * 10 + 20_000 * 0.1 + 2000 * 2.5 + 1000 * 4
    assert await cost(name) == pytest.approx(dollars / 1e6)


@pytest.mark.parametrize("fresh", [1000, 77_000, 77_001])
async def test_the_carried_figures_agree_with_the_list_where_it_has_them(fresh):
    listed = look_up("claude-haiku-5-5", None).cost(Tokens.of(USAGE | {"input_tokens": fresh}))
    assert await cost("claude-haiku-5-5", input_tokens=fresh) == pytest.approx(listed)


def test_every_short_name_is_carried():
    assert set(SHORT_NAMES.values()) == set(BUILT_IN_PRICE_SHEETS)


async def test_a_service_s_own_price_comes_before_the_maker_s():
    groq = OpenAIModel("m", base_url="https://api.groq.com/openai/v1", env={})
    gateway = OpenAIModel("m", base_url="http://gateway.test", env={})
    name = "openai/gpt-oss-120b"
    assert await cost(name, groq) != await cost(name, gateway) == await cost("gpt-oss-120b")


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
    assert await context_window(AnthropicModel(api_key="k", env={}, **options)) == window


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, "3", None, True])
def test_a_price_is_a_number(bad):
    with pytest.raises(ConfigError, match="output is"):
        Price(input=1, output=bad)
