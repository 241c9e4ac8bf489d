"""This module looks up a model in the price list that comes with `genai-prices`.

Importing it loads that list, which is slow. So `preload` it first, which does that in a thread.
"""

import contextlib
import functools

import attrs
import genai_prices
from genai_prices.types import ModelInfo, Provider

from ._tokens import Tokens

genai_prices.calc_price(genai_prices.Usage(), "gpt-4o")  # The first use reads the data.


@attrs.frozen
class _GenaiPriceSheet:
    """A `PriceSheet` that comes from `genai-prices`."""

    _model: ModelInfo
    _provider: Provider

    @property
    def context_window(self) -> int | None:
        return self._model.context_window

    def cost(self, tokens: Tokens) -> float:
        # In `genai-prices` the counts overlap: `input_tokens` includes cached tokens, and
        # `cache_write_tokens` includes those written for an hour.
        usage = genai_prices.Usage(
            input_tokens=tokens.prompt,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write + tokens.cache_write_1h,
            cache_write_1h_tokens=tokens.cache_write_1h,
        )
        return float(self._model.calc_price(usage, self._provider).total_price)


@functools.lru_cache(maxsize=256)  # This is called after every reply.
def look_up(name: str, url: str | None) -> _GenaiPriceSheet | None:
    """Find the model at the service that `url` names, or else at its maker."""
    places = [(name, url)] if url else []
    for model_ref, api_url in (*places, (name, None), (name.rpartition("/")[2], None)):
        with contextlib.suppress(LookupError):
            found = genai_prices.calc_price(
                genai_prices.Usage(), model_ref, provider_api_url=api_url
            )
            return _GenaiPriceSheet(found.model, found.provider)
    return None
