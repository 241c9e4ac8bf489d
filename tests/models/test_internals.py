"""Caps that would take too long to reach, and tables that must agree."""

import gzip

import httpx2
import pytest

from tests.models.test_failures import fails
from tests.models.test_shared_client import FEATURES, SharedClient, usual_request
from tests.support.model_checks import sse
from tests.support.model_fakes import FakeNetwork, chunk, request, respond, text
from trio_mcp_host import ModelError
from trio_mcp_host.models import AnthropicModel, OpenAIModel, _features, _http
from trio_mcp_host.models._anthropic import SHORT_NAMES
from trio_mcp_host.models._prices import BUILT_IN_PRICE_SHEETS


@pytest.mark.parametrize("kind", [AnthropicModel, OpenAIModel])
async def test_a_reply_has_a_cap(autojump_clock, kind, monkeypatch):
    monkeypatch.setattr(_http, "MAX_REPLY_BYTES", 1000)
    error = await fails(FakeNetwork(monkeypatch), kind, respond("data: ", *["x" * 100] * 20))
    assert "over the limit of 1,000 bytes" in str(error)


async def test_a_stream_that_is_compressed_unasked_is_read_within_the_cap(monkeypatch):
    def compressed(words):
        headers = {"content-type": "text/event-stream", "content-encoding": "gzip"}
        data = gzip.compress(sse(chunk("stop", content=words)).encode())
        return httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(data))

    monkeypatch.setattr(_http, "MAX_REPLY_BYTES", 1000)
    model = FakeNetwork(monkeypatch).model(OpenAIModel, compressed("hi"), compressed("x" * 5000))
    assert (await model.reply(request())).content == [text("hi")]
    with pytest.raises(ModelError, match="over the limit of 1,000 bytes"):
        await model.reply(request())


async def test_only_the_latest_conversations_are_remembered(monkeypatch):
    monkeypatch.setattr(_features, "MAX_CONVERSATIONS", 1)
    kind, refusal = FEATURES[0]
    usual = await usual_request(monkeypatch, kind, "alice", refusal)
    shared = SharedClient(monkeypatch, kind, refusal, None, refusal, None, None)
    assert await shared.sent_for("alice", refusal) != usual
    await shared.sent_for("bob", refusal)
    assert await shared.sent_for("alice", refusal) == usual


def test_every_short_name_is_carried():
    assert set(SHORT_NAMES.values()) == set(BUILT_IN_PRICE_SHEETS)
