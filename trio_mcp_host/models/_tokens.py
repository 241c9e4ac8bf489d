"""The token counts in a reply's `usage`."""

from collections.abc import Mapping
from typing import Any, Self

import attrs


@attrs.frozen(kw_only=True)
class Tokens:
    """One reply's counts. No token is in two of them."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int

    @classmethod
    def of(cls, usage: Mapping[str, Any]) -> Self:
        written = _count(usage, "cache_creation_input_tokens")
        for_an_hour = min(_count(usage.get("cache_creation"), "ephemeral_1h_input_tokens"), written)
        return cls(
            input=_count(usage, "input_tokens"),
            output=_count(usage, "output_tokens"),
            cache_read=_count(usage, "cache_read_input_tokens"),
            cache_write=written - for_an_hour,
            cache_write_1h=for_an_hour,
        )

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h


def _count(counts: object, key: str) -> int:
    value = counts.get(key) if isinstance(counts, Mapping) else None
    return max(value, 0) if type(value) is int else 0
