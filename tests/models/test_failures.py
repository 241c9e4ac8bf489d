"""Retries, deadlines and limits, exact under `MockClock`."""

import json
import math
import ssl

import httpx2
import pytest
import trio

from tests.support.model_fakes import (
    FakeNetwork,
    block_events,
    chunk,
    message_events,
    request,
    respond,
    text,
)
from trio_mcp_host import ModelError
from trio_mcp_host.models import AnthropicModel, OpenAIModel

STREAMS = {
    AnthropicModel: message_events(*block_events(0, text("hi"))),
    OpenAIModel: [chunk(content="hi"), chunk("stop"), "data: [DONE]\n\n"],
}


@pytest.fixture
def network(monkeypatch):
    return FakeNetwork(monkeypatch)


@pytest.fixture(params=STREAMS)
def kind(request):
    return request.param


async def recovers(network, kind, *answers):
    reply = await network.model(kind, *answers, respond(*STREAMS[kind])).reply(request())
    assert reply.content == [text("hi")]
    return network.times


async def fails(network, kind, *answers, **options):
    with pytest.raises(ModelError) as caught:
        await network.model(kind, *answers, **options).reply(request())
    return caught.value


async def test_backoff_doubles(autojump_clock, network, kind):
    answers = [respond(status=status) for status in (408, 429, 500, 529)]
    assert await recovers(network, kind, *answers) == [0, 0.5, 1.5, 3.5, 7.5]


async def test_backoff_has_jitter(autojump_clock, network, kind, monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0.5)
    assert await recovers(network, kind, respond(status=500)) == [0, 0.4375]


async def test_backoff_has_a_ceiling_and_retries_an_end(autojump_clock, network, kind):
    answers = [respond("busy", status=503) for _ in range(8)]
    error = await fails(network, kind, *answers, max_retries=7)
    assert network.times == [0, 0.5, 1.5, 3.5, 7.5, 15.5, 31.5, 47.5]
    assert trio.current_time() == 47.5
    assert str(error).endswith("(HTTP 503): busy (after 8 attempts)")
    assert error.status == 503


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry_after": "7"}, 7),
        ({"retry_after": "7", "retry_after_ms": "250"}, 0.25),
        ({"retry_after": "Thu, 01 Jan 1970 00:01:00 GMT"}, 20),
        ({"retry_after": "Thu, 01 Jan 1970 00:00:00 GMT"}, 0),
        ({"retry_after": "nan"}, 0.5),
        ({"retry_after": "-3"}, 0.5),
    ],
)
async def test_retry_after(autojump_clock, network, kind, headers, wait, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 40.0)
    assert await recovers(network, kind, respond(status=429, **headers)) == [0, wait]


async def test_a_long_retry_after_is_reported_and_not_sat_out(autojump_clock, network, kind):
    error = await fails(network, kind, respond(status=429, retry_after="3600"))
    assert "a wait of 3600 s" in str(error)
    assert trio.current_time() == 0


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422])
async def test_a_refusal_is_final(autojump_clock, network, kind, status):
    error = await fails(network, kind, respond('{"error": "no"}', status=status))
    assert (error.status, network.times) == (status, [0])
    assert str(error).endswith(f"(HTTP {status}): no")


async def test_the_server_can_forbid_a_retry(autojump_clock, network, kind):
    assert (await fails(network, kind, respond(status=500, x_should_retry="false"))).status == 500


@pytest.mark.parametrize(
    "last",
    [
        httpx2.ReadError("reset"),
        "",
        {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
        {"error": {"type": "server_error", "message": "oops"}},
        {"error": {"code": 502, "message": "upstream"}},
    ],
)
async def test_a_failure_in_mid_stream_is_retried(autojump_clock, network, kind, last):
    broken = respond(STREAMS[kind][0], 2, last)
    body = broken.stream
    assert await recovers(network, kind, broken) == [0, 2.5]
    assert body.closed


async def test_other_errors_in_mid_stream_are_final(autojump_clock, network, kind):
    event = {"type": "error", "error": {"type": "invalid_request_error", "message": "blocked"}}
    assert str(await fails(network, kind, respond(event))).endswith("an error: blocked")


async def test_failing_to_connect_is_retried(autojump_clock, network, kind):
    answers = httpx2.ConnectError("refused"), httpx2.ConnectTimeout("")
    assert await recovers(network, kind, *answers) == [0, 0.5, 1.5]
    assert network.requests[0].extensions["timeout"] == {"connect": 15}


async def test_a_bad_certificate_is_final(autojump_clock, network, kind):
    error = httpx2.ConnectError("")
    error.__cause__ = ssl.SSLCertVerificationError()
    error.__cause__.verify_message = "self-signed"
    assert "SSL_CERT_FILE" in str(await fails(network, kind, error))


async def test_silence_has_a_deadline_that_each_byte_renews(autojump_clock, network, kind):
    stalls = respond(599, ": still here\n\n", 599, STREAMS[kind][0], math.inf)
    assert await recovers(network, kind, math.inf, stalls) == [0, 600.5, 600.5 + 1198 + 600 + 1]


async def test_a_slow_consumer_is_no_stall(autojump_clock, network, kind):
    model = network.model(kind, respond(*STREAMS[kind]))

    async def on_event(event):
        await trio.sleep(1000)

    reply = await model.reply(request(), on_event)
    assert reply.content == [text("hi")]


async def test_a_stream_held_open_does_not_hold_the_reply(autojump_clock, network, kind):
    await network.model(kind, respond(*STREAMS[kind], math.inf)).reply(request())
    assert trio.current_time() == 0.25


async def test_an_error_body_has_a_deadline(autojump_clock, network, kind):
    error = await fails(network, kind, respond("no", math.inf, status=400))
    assert (error.status, trio.current_time()) == (400, 5)


async def test_an_error_body_has_a_cap(autojump_clock, network, kind):
    error = await fails(network, kind, respond("x" * 100_000, math.inf, status=400))
    assert len(str(error)) < 1100
    assert trio.current_time() == 0


async def test_cancelling_ends_a_backoff_at_once(autojump_clock, network, kind):
    with trio.move_on_after(1) as scope:
        await network.model(kind, respond(status=429, retry_after="60")).reply(request())
    assert (scope.cancelled_caught, trio.current_time()) == (True, 1)


async def test_a_web_page_is_no_reply(autojump_clock, network, kind):
    error = await fails(network, kind, respond("<html>", content_type="text/html"))
    assert "check the base URL" in str(error)


@pytest.mark.parametrize(
    "event",
    [
        "data: {broken\n\n",
        "data: 5\n\n",
        {"type": "content_block_delta", "index": 3, "delta": {}, "choices": [5]},
        {"type": "message_start", "message": 5, **chunk(content=5)},
    ],
)
async def test_a_malformed_event_is_a_model_error(autojump_clock, network, kind, event):
    assert "malformed reply" in str(await fails(network, kind, respond(event)))


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"message": "prompt is too long: 210000 tokens > 200000 maximum"}),
        (400, {"message": "input length and `max_tokens` exceed context limit: 9 + 9 > 9"}),
        (400, {"message": "Reduce the length.", "code": "context_length_exceeded"}),
        (400, {"message": "This model's maximum context length is 4096 tokens."}),
        (500, {"message": "Try a larger one.", "type": "exceed_context_size_error"}),
        (413, {"message": "Payload Too Large"}),
        (500, {"message": "Context size has been exceeded."}),  # llama.cpp
        (400, {"message": "prompt too long; exceeded max context length by 9 tokens"}),  # Ollama
        # LM Studio
        (400, {"message": "Trying to keep the first 9000 tokens when context the overflows."}),
        (400, {"message": "The number of tokens to keep is greater than the context length"}),
        # vLLM
        (400, {"message": "The decoder prompt is longer than the maximum model length of 4096."}),
        (400, {"message": "However, the model's context length is only 4096 tokens"}),
        # SGLang
        (400, {"message": "The input (9 tokens) is longer than the model's context length"}),
        (422, {"message": "`inputs` tokens + `max_new_tokens` must be <= 4096."}),  # TGI
    ],
)
async def test_a_request_that_is_too_long_says_so(autojump_clock, network, kind, status, error):
    answer = respond(json.dumps({"error": error}), status=status)
    failure = await fails(network, kind, answer, max_tokens=9)
    assert "the request is too long for the model" in str(failure)
    assert error["message"] in str(failure)
    assert failure.kind == "too_long"


@pytest.mark.parametrize(
    ("status", "error", "expected", "attempts"),
    [
        (429, {"message": "Check your plan.", "code": "insufficient_quota"}, "quota", 1),
        (400, {"message": "Your credit balance is too low to access the API."}, "quota", 1),
        (402, {"message": "Insufficient Balance"}, "quota", 1),
        (429, {"message": "Slow down, or upgrade under billing."}, "rate_limit", 2),
        (
            400,
            {"message": "The block is bound to a different conversation."},
            "thinking_mismatch",
            1,
        ),
        (
            400,
            {"message": "Not verified.", "code": "invalid_encrypted_content"},
            "thinking_mismatch",
            1,
        ),
        (400, {"message": "Filtered.", "code": "content_filter"}, "refusal", 1),
        (400, {"message": "Unknown key."}, "invalid_request", 1),
        (401, {"message": "Who?"}, "authentication", 1),
        (404, {"message": "What?"}, "not_found", 1),
        (529, {"message": "Overloaded"}, "server_error", 2),
    ],
)
async def test_an_error_has_a_kind(
    autojump_clock, network, kind, status, error, expected, attempts
):
    answers = [respond(json.dumps({"error": error}), status=status) for _ in range(2)]
    failure = await fails(network, kind, *answers, max_retries=1)
    assert (failure.kind, len(network.times)) == (expected, attempts)
    assert error["message"] in str(failure)


async def test_a_router_s_error_shows_the_provider_s(autojump_clock, network, kind):
    raw = json.dumps({"error": {"message": "No such parameter."}})
    error = {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}
    failure = await fails(network, kind, respond({"error": error}))
    assert str(failure).endswith("Provider returned error: No such parameter.")
