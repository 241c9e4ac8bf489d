"""Names, keys and URLs."""

import json

import pytest

from tests.support.claude import ask
from tests.support.model_fakes import FakeNetwork, request, respond, text
from trio_mcp_host import AgentClient, AgentOptions, ConfigError, ModelError
from trio_mcp_host.models import AnthropicModel, ModelReply, OpenAIModel, OpenAIResponsesModel

KEYS = {"ANTHROPIC_API_KEY": "a-key", "OPENAI_API_KEY": "o-key"}


@pytest.fixture
def sent(monkeypatch):
    async def sent(kind, asking=None, **options):
        network = FakeNetwork(monkeypatch)
        with pytest.raises(ModelError) as caught:
            await network.model(kind, respond(status=400), **options).reply(request(**asking or {}))
        assert "secret" not in str(caught.value)
        return network.requests[0]

    return sent


@pytest.fixture
def model_for(monkeypatch):
    """Finds the client that a query asks. Nothing is sent."""
    asked = []

    async def reply(self, request, on_event=None):
        asked.append(self)
        return ModelReply(content=[text("Done.")])

    async def model_for(name, env):
        async with AgentClient(AgentOptions(model=name, env=env)) as client:
            await ask(client)
        return asked.pop()

    for kind in (AnthropicModel, OpenAIModel, OpenAIResponsesModel):
        monkeypatch.setattr(kind, "reply", reply)
    return model_for


@pytest.mark.parametrize(
    ("name", "env", "kind", "chosen"),
    [
        (None, {}, AnthropicModel, "claude-sonnet-5-6"),
        (None, {"ANTHROPIC_MODEL": "other"}, AnthropicModel, "other"),
        ("given", {"ANTHROPIC_MODEL": "other"}, AnthropicModel, "given"),
        (None, {"ANTHROPIC_MODEL": "haiku"}, AnthropicModel, "claude-haiku-5-5"),
        ("opus", {}, AnthropicModel, "claude-opus-5-6"),
        ("sonnet", {"ANTHROPIC_DEFAULT_SONNET_MODEL": "mine"}, AnthropicModel, "mine"),
        ("openai:gpt-6", {}, OpenAIResponsesModel, "gpt-6"),
        (
            "openai:m",
            {"OPENAI_BASE_URL": "https://eu.api.openai.com/v1"},
            OpenAIResponsesModel,
            "m",
        ),
        ("openai:llama3:8b", {"OPENAI_BASE_URL": "http://h.test"}, OpenAIModel, "llama3:8b"),
        ("openai-responses:m", {"OPENAI_BASE_URL": "http://h.test"}, OpenAIResponsesModel, "m"),
    ],
)
async def test_choosing(model_for, name, env, kind, chosen):
    model = await model_for(name, KEYS | env)
    assert (type(model), model.name) == (kind, chosen)


@pytest.mark.parametrize(
    ("name", "env", "cause"),
    [
        (None, {}, "set ANTHROPIC_API_KEY"),
        (None, {"ANTHROPIC_API_KEY": " \n"}, "set ANTHROPIC_API_KEY"),
        (None, {"ANTHROPIC_API_KEY": "secret\r\nx: y"}, "ANTHROPIC_API_KEY holds"),
        (None, {"ANTHROPIC_AUTH_TOKEN": "secret…"}, "ANTHROPIC_AUTH_TOKEN holds"),
        (None, {**KEYS, "ANTHROPIC_BASE_URL": "secret.test:80"}, "ANTHROPIC_BASE_URL must"),
        (None, {**KEYS, "ANTHROPIC_CUSTOM_HEADERS": "secret"}, "CUSTOM_HEADERS must give each"),
        (None, {**KEYS, "ANTHROPIC_CUSTOM_HEADERS": "a: secret…"}, "a in ANTHROPIC_CUSTOM_HEADERS"),
        ("openai:m", {}, "set OPENAI_API_KEY"),
        ("openai:", KEYS, "name is empty"),
        ("openai:m", {"OPENAI_BASE_URL": "http://u:secret@host.test:x"}, "OPENAI_BASE_URL must"),
        ("openai:m", {"OPENAI_BASE_URL": "http://host.test:99999"}, "OPENAI_BASE_URL must"),
    ],
)
async def test_a_bad_setting_is_named_and_not_quoted(model_for, name, env, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        await model_for(name, env)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("kind", [AnthropicModel, OpenAIModel, OpenAIResponsesModel])
@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0},
        {"context_window": 0},
        {"headers": {"a": "b\r\nc: d"}},
        {"headers": {"a": 1}},
        {"headers": {"Content-Length": "1"}},
        {"headers": "a: b"},
        {"max_retries": -1},
        {"max_retries": "2"},
        {"extra_body": {"a": {1}}},
        {"extra_body": {"stream": False}},
    ],
)
def test_a_bad_option_is_named(kind, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        kind("m", env=KEYS, **options)


@pytest.mark.parametrize(
    ("kind", "base", "url"),
    [
        (AnthropicModel, None, "https://api.anthropic.com/v1/messages"),
        (AnthropicModel, "http://h.test/a%2Fb/\n", "http://h.test/a%2Fb/v1/messages"),
        (AnthropicModel, "http://h.test/v1", "http://h.test/v1/messages"),
        (OpenAIModel, None, "https://api.openai.com/v1/chat/completions"),
        (OpenAIModel, "http://h.test/chat/completions", "http://h.test/chat/completions"),
        (OpenAIModel, "http://u:secret@h.test?k=secret", "http://h.test/chat/completions?k=secret"),
    ],
)
async def test_urls(sent, kind, base, url):
    assert str((await sent(kind, base_url=base)).url) == url


@pytest.mark.parametrize(
    ("kind", "env", "credentials"),
    [
        (AnthropicModel, {"ANTHROPIC_API_KEY": " k\n"}, ("k", None)),
        (AnthropicModel, {**KEYS, "ANTHROPIC_AUTH_TOKEN": "t"}, (None, "Bearer t")),
        (OpenAIModel, KEYS, (None, "Bearer o-key")),
        (OpenAIModel, {"OPENAI_BASE_URL": "http://h.test"}, (None, None)),
        (OpenAIModel, {"OPENAI_BASE_URL": "http://u:p@h.test"}, (None, "Basic dTpw")),
    ],
)
async def test_credentials(sent, kind, env, credentials):
    headers = (await sent(kind, api_key=None, env=env)).headers
    assert (headers.get("x-api-key"), headers.get("authorization")) == credentials


async def test_extra_body_adds_and_removes(sent):
    posted = await sent(OpenAIModel, extra_body={"seed": 1, "stream_options": None})
    assert json.loads(posted.content).keys() == {"model", "stream", "messages", "seed"}


@pytest.mark.parametrize(
    ("base", "field"), [(None, "max_completion_tokens"), ("http://h.test", "max_tokens")]
)
async def test_the_token_limit_goes_by_the_name_that_the_server_knows(sent, base, field):
    assert json.loads((await sent(OpenAIModel, base_url=base, max_tokens=9)).content)[field] == 9


async def test_headers_come_from_the_variable_the_keyword_and_the_betas(sent):
    lines = "Anthropic-Workspace-Id: w\r\n\nX-Team: old\nanthropic-beta: one, two\n"
    options = {"env": {"ANTHROPIC_CUSTOM_HEADERS": lines}, "headers": {"x-team": "a: b"}}
    headers = (await sent(AnthropicModel, {"betas": ["two", "three"]}, **options)).headers
    names = "anthropic-workspace-id", "x-team", "anthropic-beta"
    assert [headers[name] for name in names] == ["w", "a: b", "one,two,three"]


async def test_a_header_can_be_the_key_and_is_masked_like_one(monkeypatch):
    options = {"api_key": None, "headers": {"Authorization": "Bearer long-secret"}}
    model = FakeNetwork(monkeypatch).model(
        AnthropicModel, respond("long-secret?", status=401), **options
    )
    with pytest.raises(ModelError, match=r"\*\*\*\?"):
        await model.reply(request())


SUMMARIZED = {"thinking": {"type": "adaptive", "display": "summarized"}, "effort": "high"}
BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 40_000}}
OFF = {"thinking": {"type": "disabled"}}


@pytest.mark.parametrize(
    ("kind", "asking", "fields"),
    [
        (
            AnthropicModel,
            SUMMARIZED,
            {"thinking": SUMMARIZED["thinking"], "output_config": {"effort": "high"}},
        ),
        (AnthropicModel, BUDGET, {**BUDGET, "max_tokens": 72_000}),
        (OpenAIModel, SUMMARIZED, {"reasoning_effort": "high"}),
        (OpenAIModel, OFF, {"reasoning_effort": "none"}),
        (OpenAIResponsesModel, SUMMARIZED, {"reasoning": {"effort": "high", "summary": "auto"}}),
        (OpenAIResponsesModel, OFF, {"reasoning": {"effort": "none"}}),
    ],
)
async def test_thinking_and_effort_take_each_api_s_form(sent, kind, asking, fields):
    body = json.loads((await sent(kind, asking)).content)
    assert {key: body[key] for key in fields} == fields


async def test_extra_body_keeps_the_effort_beside_its_own_fields(sent):
    posted = await sent(
        OpenAIResponsesModel, {"effort": "low"}, extra_body={"reasoning": {"mode": "pro"}}
    )
    assert json.loads(posted.content)["reasoning"] == {"effort": "low", "mode": "pro"}
