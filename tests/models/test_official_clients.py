"""`client=`: the official clients send our body, to their platform and with their credentials."""

import gc
import json
import traceback

import anthropic
import attrs
import httpx2
import openai
import pytest
import trio

from tests.support.model_api import KEY, Error, Turn, call, mock_api
from tests.support.model_fakes import chunk, message_events, request, respond, tool
from trio_mcp_host import ConfigError, ModelError
from trio_mcp_host.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel


@pytest.fixture(params=[AnthropicModel, OpenAIModel, OpenAIResponsesModel])
def kind(request):
    return request.param


def client_for(kind, api):
    if kind is AnthropicModel:
        return anthropic.AsyncAnthropic(api_key=KEY, base_url=api.url)
    return openai.AsyncOpenAI(api_key=KEY, base_url=f"{api.url}/v1")


async def test_both_ways_send_and_read_the_same(kind):
    asked = request(system="Be brief.", tools=[tool()], effort="low")
    seen = []
    for official in (False, True):
        async with (
            mock_api([["Looking.", call("t", a="é")]]) as api,
            client_for(kind, api) as client,
        ):
            model = kind(
                "m", client=client if official else None, env=api.env, headers={"X-A": "b"}
            )
            seen.append((await model.reply(asked), api.requests, api.headers[0]["x-a"]))
    assert seen[0] == seen[1]


async def test_retries_are_ours_alone_and_the_key_is_masked(kind, hasty_clock):
    script = [Error(529), Turn("half", end="drop"), Error(500, f"{KEY} broke it"), "never"]
    async with mock_api(script) as api, client_for(kind, api) as client:
        with pytest.raises(ModelError, match=r"\*\*\* broke it \(after 3 attempts") as caught:
            await kind("m", client=client, max_retries=2).reply(request())
    assert (caught.value.kind, len(api.requests)) == ("server_error", 3)
    assert KEY not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("how", ["cancel", "raise"])
async def test_stopping_in_mid_stream_leaves_nothing_behind(kind, how):
    async def on_event(event):
        if how == "raise":
            raise KeyError
        scope.cancel()
        await trio.lowlevel.checkpoint()

    async with mock_api([Turn("a", end="hang"), "b"]) as api, client_for(kind, api) as client:
        model = kind("m", client=client)
        with trio.CancelScope() as scope, pytest.raises(KeyError):
            await model.reply(request(), on_event)
        gc.collect()  # Trio warns of any async generator that was left open.
        assert (await model.reply(request())).content[0]["text"] == "b"


@attrs.define
class Cloud:
    answers: list
    requests: list = attrs.Factory(list)

    def client(self, make, **options):
        def handle(sent):
            self.requests.append(sent)
            return self.answers.pop(0)

        return make(
            http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(handle)), **options
        )


AZURE = {"azure_endpoint": "https://r.test", "api_version": "v", "api_key": KEY}
PLATFORMS = {
    "Vertex": (
        AnthropicModel,
        anthropic.AsyncAnthropicVertex,
        {"region": "global", "project_id": "p", "access_token": KEY},
        "/publishers/anthropic/models/m:streamRawPredict",
    ),
    "Foundry": (
        AnthropicModel,
        anthropic.AsyncAnthropicFoundry,
        {"resource": "r", "api_key": KEY},
        "/anthropic/v1/messages",
    ),
    "Bedrock": (
        AnthropicModel,
        anthropic.AsyncAnthropicBedrockMantle,
        {"aws_region": "us-east-1", "api_key": KEY},
        "/anthropic/v1/messages",
    ),
    "Azure chat": (OpenAIModel, openai.AsyncAzureOpenAI, AZURE, "/deployments/m/chat/completions"),
    "Azure": (OpenAIResponsesModel, openai.AsyncAzureOpenAI, AZURE, "/openai/responses"),
}
EMPTY_REPLY = {
    AnthropicModel: message_events(),
    OpenAIModel: [chunk("stop")],
    OpenAIResponsesModel: [{"type": "response.completed", "response": {}}],
}


@pytest.mark.parametrize("platform", PLATFORMS)
async def test_a_cloud_s_client_brings_its_url_and_credentials(platform):
    kind, make, options, path = PLATFORMS[platform]
    cloud = Cloud([respond(*EMPTY_REPLY[kind])])
    async with cloud.client(make, **options) as client:
        assert (await kind("m", client=client, env={}).reply(request())).stop_reason == "end_turn"
    [sent] = cloud.requests
    assert sent.url.path.endswith(path)
    assert any(KEY in value for value in sent.headers.values())


async def test_betas_join_the_client_s_and_an_error_event_has_its_kind():
    error = {"type": "error", "error": {"type": "billing_error", "message": "Pay."}}
    cloud = Cloud([respond(status=401), respond(error)])
    options = {"api_key": KEY, "default_headers": {"anthropic-beta": "one"}}
    async with cloud.client(anthropic.AsyncAnthropic, **options) as client:
        with pytest.raises(ModelError, match="Pay") as caught:
            await AnthropicModel("m", client=client).reply(request(betas=["two"]))
    assert (caught.value.kind, cloud.requests[1].headers["anthropic-beta"]) == ("quota", "one,two")
    assert json.loads(cloud.requests[1].content)["messages"][0]["content"][0]["text"] == "go"


async def test_a_client_that_cannot_get_credentials_is_a_model_error():
    def no_token():
        raise RuntimeError("not signed in")

    options = {**AZURE, "api_key": None, "azure_ad_token_provider": no_token}
    async with Cloud([]).client(openai.AsyncAzureOpenAI, **options) as client:
        with pytest.raises(ModelError, match="not signed in"):
            await OpenAIModel("m", client=client).reply(request())


def test_the_wrong_client_is_named():
    with pytest.raises(ConfigError, match="async client of the openai package, not OpenAI"):
        OpenAIModel("m", client=openai.OpenAI(api_key=KEY))
    with pytest.raises(ConfigError, match="anthropic package, not AsyncOpenAI"):
        AnthropicModel(client=openai.AsyncOpenAI(api_key=KEY))
    with pytest.raises(ConfigError, match="give api_key to the client"):
        OpenAIModel("m", client=openai.AsyncOpenAI(api_key=KEY), api_key=KEY)
