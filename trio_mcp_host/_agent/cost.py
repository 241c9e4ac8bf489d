"""This module adds up what a conversation has cost, and enforces `max_budget_usd`.

The budget is checked after each reply, so the reply that reaches it is paid in full. Subagents send
requests at the same time, and could each overrun the budget by one reply. `Ledger.request` limits
that by making a request wait while those in flight might use up the rest.

A reply without token counts makes the reported cost unknown, but the budget is still charged an
estimate from the size of the request and the reply. That also applies to a call that Groq reports
as an error. A stream that breaks or is cancelled is charged for the tokens that it had reported. If
a web search or fetch had begun in it, the search's fee and an estimate of the result are added.
"""

import collections
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import Any, TypedDict, cast

import trio

from .._errors import ConfigError
from ..models import Model, ModelReply, ModelRequest, Price
from ..models._client import ModelClient
from ..models._prices import (
    built_in_price_sheet,
    cost_at,
    cost_of_searches,
    find_price_sheet,
    is_amount,
)
from ..models._tokens import Tokens, estimated_usage, searches_in

_USAGE_KEYS = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "cacheReadInputTokens": "cache_read_input_tokens",
    "cacheCreationInputTokens": "cache_creation_input_tokens",
}


class ModelUsage(TypedDict):
    """What one model has used in a conversation: a value in `ResultMessage.model_usage`.

    The keys are those of `claude_agent_sdk`.

    Attributes:
        inputTokens: Prompt tokens that were neither read from the cache nor written to it.
        outputTokens: Reply tokens, including thinking.
        cacheReadInputTokens: Prompt tokens that were read from the cache.
        cacheCreationInputTokens: Prompt tokens that were written to the cache.
        webSearchRequests: How many web searches were charged for.
        costUSD: The estimated cost in US dollars. It is `None` if the model has no known price, or
            if any of its replies had no token counts.
        contextWindow: The most tokens that the model can read, or `None` if that is not known.
    """

    inputTokens: int
    outputTokens: int
    cacheReadInputTokens: int
    cacheCreationInputTokens: int
    webSearchRequests: int
    costUSD: float | None
    contextWindow: int | None


class OverBudget(Exception):
    """The budget allows no further request. The message becomes the result's error."""


class Ledger:
    """The cost of one conversation or subagent, by model, and its budget.

    A subagent's ledger has a `parent`. Every charge also goes to the ledgers above, and their
    budgets apply too.
    """

    def __init__(
        self, prices: Mapping[str, Price], budget: float | None, parent: "Ledger | None" = None
    ) -> None:
        self._option = "maxBudgetUsd" if parent else "max_budget_usd"
        if not isinstance(prices, Mapping) or not all(
            isinstance(p, Price) for p in prices.values()
        ):
            raise ConfigError("prices must be like {'NAME': Price(input=2, output=10)}")
        if budget is not None and not (is_amount(budget) and budget):
            raise ConfigError(f"{self._option} is {budget!r}; it must be a number above 0")
        self._prices = prices
        self._budget = budget
        # The cost here is only that of the replies that had token counts.
        self._by_model: dict[str, ModelUsage] = {}
        self._uncounted: dict[str, float] = {}  # The estimated US dollars for the other replies.
        self._cannot_count = False
        self._ancestors: tuple[Ledger, ...] = (parent, *parent._ancestors) if parent else ()
        self.is_limited: bool = bool(budget or (parent and parent.is_limited))
        # The price function of each model that `admit` has accepted. Subagents share this dict.
        self._rates: dict[str, Callable[[Tokens], float | None]] = parent._rates if parent else {}
        # Requests in flight by model name, including those of subagents.
        self._in_flight = collections.Counter[str]()
        self._highest_cost = 0.0  # The cost of the most expensive reply so far.
        self._largest: Tokens | None = None  # The token counts of the largest reply so far.
        self._waiting = trio.lowlevel.ParkingLot()

    @property
    def model_usage(self) -> dict[str, ModelUsage]:
        shares = {name: share.copy() for name, share in self._by_model.items()}
        for name in self._uncounted:
            shares[name]["costUSD"] = None
        return shares

    @property
    def spent(self) -> dict[str, Any]:
        """The totals as JSON, which the transcript stores and `restore` reads."""
        spent = {name: dict(share) for name, share in self._by_model.items()}
        for name, dollars in self._uncounted.items():
            spent[name]["uncountedUSD"] = dollars
        return spent

    @property
    def total(self) -> float | None:
        """The cost in US dollars, or `None` if the cost of any model is unknown."""
        costs = [share["costUSD"] for share in self.model_usage.values()]
        return None if None in costs else sum(filter(None, costs), 0.0)

    @property
    def tokens(self) -> int:
        shares: Any = self._by_model.values()
        return sum(share[key] for share in shares for key in _USAGE_KEYS)

    def restore(self, spent: Mapping[str, Any]) -> None:
        """Continue from stored totals. A cost that was unknown is filled in from `prices`."""
        for name, stored in spent.items():
            stored = {"webSearchRequests": 0, **stored}
            share = self._by_model[name] = cast(ModelUsage, {k: stored[k] for k in _empty_share()})
            if (uncounted := stored.get("uncountedUSD")) is not None:
                self._uncounted[name] = uncounted
            if not all(is_amount(n) for n in (*share.values(), uncounted) if n is not None):
                raise ValueError(f"the cost of {name!r} is not a number")
            if share["costUSD"] is not None:
                continue
            tokens = Tokens.of({usage: stored[key] for key, usage in _USAGE_KEYS.items()})
            if not (tokens.prompt or tokens.output):
                share["costUSD"] = 0.0 if self._budget else None
            elif name in self._prices:
                price, searches = self._prices[name], share["webSearchRequests"]
                share["costUSD"] = cost_at(price, tokens) + cost_of_searches(price, searches)
            elif self._budget:
                raise _needs_price(name)

    async def admit(self, model: Model, name: str) -> None:
        """Look up a model's price if there is a budget. Raise `ConfigError` if it is unknown."""
        if not self.is_limited:
            return
        if price := self._prices.get(name):
            self._rates[name] = partial(cost_at, price)
        elif not _is_free(model):
            if not (sheet := await find_price_sheet(model, name)):
                raise _needs_price(name)
            self._rates[name] = sheet.cost

    def needs_price_list(self, model: Model, name: str) -> bool:
        """Whether `charge` is sure to load `genai-prices`, so that it is worth loading early.

        An application's own model may report no tokens, and then needs no price.
        """
        return isinstance(model, ModelClient) and not (
            name in self._prices or built_in_price_sheet(name)
        )

    def check(self) -> None:
        """Raise `OverBudget` if this budget or one above it is used up or cannot be enforced."""
        for ledger in (*self._ancestors, self):
            if ledger._budget is None:
                continue
            if ledger._cannot_count:
                raise OverBudget(
                    f"The model's API does not count tokens, so {ledger._option} cannot be kept."
                )
            if ledger._charged() >= ledger._budget:
                raise OverBudget(f"Reached the budget of ${ledger._budget:g} ({ledger._option}).")

    def _charged(self) -> float:
        counted = sum(share["costUSD"] or 0 for share in self._by_model.values())
        return counted + sum(self._uncounted.values())

    @contextlib.asynccontextmanager
    async def request(self, name: str) -> AsyncIterator[None]:
        """Count a request to the model `name` as in flight. Charge its reply inside the block.

        Entering waits while the requests already in flight might use up a budget.

        Raises:
            OverBudget: A budget is used up, before or after the wait.
        """
        budgeted = [ledger for ledger in (self, *self._ancestors) if ledger._budget]
        self.check()
        while full := next(filter(Ledger._may_be_used_up, budgeted), None):
            await full._waiting.park()
            self.check()
        for ledger in budgeted:
            ledger._in_flight[name] += 1
        try:
            yield
        finally:
            for ledger in budgeted:
                ledger._in_flight[name] -= 1
                ledger._waiting.unpark_all()

    def _may_be_used_up(self) -> bool:
        assert self._budget
        expected = sum(n * self._expected_cost(name) for name, n in self._in_flight.items() if n)
        return self._charged() + expected >= self._budget

    def _expected_cost(self, name: str) -> float:
        """Estimate the cost of a reply from the model `name` that has not arrived yet.

        That model may be far more expensive than any that has answered. So the estimate is the
        higher of the costliest reply so far, and the largest reply at this model's price.
        """
        if not (rate := self._rates.get(name)):
            return self._highest_cost
        if self._largest is None:  # After a resume, subagents may be the first to ask.
            return math.inf
        return max(self._highest_cost, rate(self._largest) or 0)

    async def charge(
        self, model: Model, name: str, request: ModelRequest, reply: ModelReply
    ) -> None:
        """Add the cost of a reply to this ledger and to those above it.

        `name` is the model that was asked for. The reply may name a dated version of it, or another
        model that the API used instead. The cost is recorded under the reply's name.
        """
        answered, tokens = reply.model or name, Tokens.of(reply.usage)
        cost, window = None, getattr(model, "context_window", None)
        is_counted = bool(tokens.prompt or tokens.output)
        is_free = self.is_limited and _is_free(model)
        price = self._prices.get(answered) or self._prices.get(name)
        # Look for a price only if it is needed, since the price list is slow to load.
        if is_counted or (
            not is_free and (price or self.is_limited or isinstance(model, ModelClient))
        ):
            charged = tokens if is_counted else Tokens.of(estimated_usage(request, reply))
            if price:
                cost = cost_at(price, charged)
            elif sheet := await find_price_sheet(model, answered) or await find_price_sheet(
                model, name
            ):
                cost, window = sheet.cost(charged), window or sheet.context_window
        searches = searches_in(reply)
        if cost is not None:
            cost += cost_of_searches(price, searches)
        elif is_free:
            cost = 0.0
        for ledger in (self, *self._ancestors):
            ledger._record(answered, tokens, searches, cost, window, is_free=is_free)

    def _record(
        self,
        name: str,
        tokens: Tokens,
        searches: int,
        cost: float | None,
        window: int | None,
        *,
        is_free: bool,
    ) -> None:
        """Add one reply's tokens and cost to the totals of the model `name`."""
        self._highest_cost = max(self._highest_cost, cost or 0)
        self._largest = max(tokens, self._largest or tokens, key=lambda t: t.prompt + t.output)
        share = self._by_model.setdefault(name, _empty_share())
        share["inputTokens"] += tokens.input
        share["outputTokens"] += tokens.output
        share["cacheReadInputTokens"] += tokens.cache_read
        share["cacheCreationInputTokens"] += tokens.cache_write + tokens.cache_write_1h
        share["webSearchRequests"] += searches
        share["contextWindow"] = window or share["contextWindow"]
        if not (tokens.prompt or tokens.output or is_free):
            self._uncounted[name] = self._uncounted.get(name, 0.0) + (cost or 0)
        elif cost is not None:
            share["costUSD"] = (share["costUSD"] or 0) + cost
        # A budget can rely on an estimate for the odd reply without counts, but not for a model
        # that has never reported any.
        has_counts = any(share.get(key) for key in _USAGE_KEYS)
        self._cannot_count |= cost is None or not (has_counts or is_free)


def _needs_price(name: str) -> ConfigError:
    return ConfigError(
        f"max_budget_usd needs the price of {name!r}, which is not known; "
        f"give it as prices={{{name!r}: Price(input=..., output=...)}}"
    )


def _is_free(model: Model) -> bool:
    """Under a budget, a `ScriptedModel` costs nothing unless a test gives it usage and a price."""
    return getattr(model, "_is_free", False) is True


def _empty_share() -> ModelUsage:
    return ModelUsage(
        inputTokens=0,
        outputTokens=0,
        cacheReadInputTokens=0,
        cacheCreationInputTokens=0,
        webSearchRequests=0,
        costUSD=None,
        contextWindow=None,
    )
