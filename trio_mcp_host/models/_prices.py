"""This module finds a model's prices and the size of its context window.

Most figures come from `genai-prices`, which imports pydantic and takes most of a second to load. So
it is loaded only when needed, in a thread. The figures for the current Claude models are built in,
so the default model never needs it.
"""

import math
import re
from typing import NamedTuple, Protocol

import attrs

from .._concurrency import preload
from .._errors import ConfigError
from ._tokens import Tokens

_MILLION = 1_000_000
WEB_SEARCH_PRICE = 10.0  # Anthropic's and OpenAI's, in December 2026. A fetch costs only tokens.


def is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


@attrs.frozen(kw_only=True)
class Price:
    """A model's prices in US dollars, for `AgentOptions.prices`.

    Attributes:
        input: The price of a million prompt tokens.
        output: The price of a million reply tokens.
        cache_read: The price of a million tokens read from the cache, by default `input`.
        cache_write: The price of a million tokens written to the cache, by default `input`.
        cache_write_1h: The same for a cache that lasts an hour, by default `cache_write`.
        web_search: The price of a thousand web searches. The default is 10, as at Anthropic and
            OpenAI. A web fetch costs only its tokens.

    Raises:
        ConfigError: A price is negative, or is not a finite number.
    """

    input: float
    output: float
    cache_read: float = attrs.Factory(lambda self: self.input, takes_self=True)
    cache_write: float = attrs.Factory(lambda self: self.input, takes_self=True)
    cache_write_1h: float = attrs.Factory(lambda self: self.cache_write, takes_self=True)
    web_search: float = WEB_SEARCH_PRICE

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if not is_amount(value):
                raise ConfigError(f"a price's {name} is {value!r}; it must be a number, 0 or more")


def cost_at(price: Price, tokens: Tokens) -> float:
    counts = tokens._asdict().items()
    return math.fsum(getattr(price, kind) * count for kind, count in counts) / _MILLION


def cost_of_searches(price: Price | None, count: int) -> float:
    return (price.web_search if price else WEB_SEARCH_PRICE) * count / 1000


class PriceSheet(Protocol):
    """A model's published figures."""

    @property
    def context_window(self) -> int | None: ...

    def cost(self, tokens: Tokens) -> float: ...


class _BuiltInPriceSheet(NamedTuple):
    """A `PriceSheet` whose figures are written in this module."""

    price: Price
    long_prompt: float = math.inf  # Past this many tokens, the whole request costs more.
    long_prompt_factor: float = 1
    context_window: int = _MILLION

    def cost(self, tokens: Tokens) -> float:
        factor = self.long_prompt_factor if tokens.prompt > self.long_prompt else 1
        return cost_at(self.price, tokens) * factor


# Anthropic's list prices in December 2026.
BUILT_IN_PRICE_SHEETS = {
    "claude-sonnet-5-6": _BuiltInPriceSheet(
        Price(input=2, output=10, cache_read=0.1, cache_write=2.5, cache_write_1h=4)
    ),
    "claude-opus-5-6": _BuiltInPriceSheet(
        Price(input=4, output=20, cache_read=0.2, cache_write=5, cache_write_1h=8)
    ),
    "claude-fable-5-2": _BuiltInPriceSheet(
        Price(input=8, output=40, cache_read=0.2, cache_write=10, cache_write_1h=16)
    ),
    "claude-haiku-5-5": _BuiltInPriceSheet(
        Price(input=0.1, output=0.5, cache_read=0.01, cache_write=0.125, cache_write_1h=0.2),
        long_prompt=100_000,
        long_prompt_factor=5,
    ),
}


def built_in_price_sheet(name: str) -> PriceSheet | None:
    """Return the built-in figures for a model's name, which may end in a date."""
    return BUILT_IN_PRICE_SHEETS.get(re.sub(r"-\d{8}$", "", name))


async def find_price_sheet(model: object, name: str) -> PriceSheet | None:
    """The figures for `name` at the service that `model` calls, or else at its maker's."""
    if sheet := built_in_price_sheet(name):
        return sheet
    await preload(f"{__package__}._price_list")
    from ._price_list import look_up

    # A cloud or a gateway writes, say, "us.anthropic.claude-opus-5-6" or "x/claude-opus-5.6".
    within = re.search(r"claude-[a-z]+-\d+[-.]\d\b", name)
    built_in = BUILT_IN_PRICE_SHEETS.get(within[0].replace(".", "-")) if within else None
    return look_up(name, getattr(model, "_url", None)) or built_in


async def context_window(model: object) -> int | None:
    """The most tokens that `model` can read, if that is known."""
    if type(given := getattr(model, "context_window", None)) is int:
        return given
    name = getattr(model, "name", None)
    sheet = await find_price_sheet(model, name) if isinstance(name, str) else None
    return sheet.context_window if sheet else None
