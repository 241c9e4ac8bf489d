"""This module reads the token counts in a reply's `usage`, and estimates them where it has none."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from .._tools.content import is_pdf
from .._tools.pdf import TOKENS_PER_PAGE, count_pages
from ._protocol import ModelReply, ModelRequest

BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1600


class Tokens(NamedTuple):
    """The token counts of one reply. They do not overlap, so each has its own price."""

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


def searches_in(reply: ModelReply) -> int:
    """How many web searches are charged for. A gateway may leave the count out of `usage`."""
    if (counts := reply.usage.get("server_tool_use")) is not None:
        return _count(counts, "web_search_requests")
    results = (block for block in reply.content if block.get("type") == "web_search_tool_result")
    return sum(isinstance(result.get("content"), list) for result in results)


def _count(counts: object, key: str) -> int:
    value = counts.get(key) if isinstance(counts, Mapping) else None
    return max(value, 0) if type(value) is int else 0


def estimate(value: object) -> int:
    """About how many tokens a part of a request takes."""
    return _size(value) // BYTES_PER_TOKEN


def estimated_usage(request: ModelRequest, reply: ModelReply) -> dict[str, int]:
    """Estimate the `usage` of a reply that came without token counts."""
    tools = [tool for tool in request.tools if tool["name"] not in request.deferred]
    return {
        "input_tokens": estimate([request.system, tools, request.messages]),
        "output_tokens": estimate(reply.content),
    }


def _size(value: object) -> int:
    """Return the size in bytes, counting an image or a PDF by the tokens that it takes."""
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, Mapping):
        if value.get("type") == "image":
            return TOKENS_PER_IMAGE * BYTES_PER_TOKEN
        if is_pdf(value) and isinstance(data := value["source"].get("data"), str):
            return count_pages(data) * TOKENS_PER_PAGE * BYTES_PER_TOKEN
        return sum(len(str(key)) + 4 + _size(inner) for key, inner in value.items())
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 4
