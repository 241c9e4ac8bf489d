"""What a client learns from one conversation's 400, and what the others are sent afterwards."""

import json

import pytest

from tests.support.model_fakes import (
    FakeNetwork,
    assistant,
    chunk,
    message_events,
    request,
    respond,
    result,
    text,
    tool,
    use,
    user,
)
from trio_mcp_host import ModelError
from trio_mcp_host.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel

REPLIES = {
    AnthropicModel: message_events(),
    OpenAIModel: [chunk("stop", content="hi")],
    OpenAIResponsesModel: [{"type": "response.completed", "response": {"output": []}}],
}
FEATURES = [
    (AnthropicModel, "system.0.cache_control: Extra inputs are not permitted"),
    (OpenAIModel, "Unknown parameter: 'stream_options'."),
    (OpenAIModel, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
    (OpenAIModel, "Unexpected role 'user' after role 'tool'"),
    (OpenAIResponsesModel, "Unknown parameter: 'include'."),
    (OpenAIResponsesModel, "Unknown parameter: 'prompt_cache_key'."),
]


def request_of(who, said="Go on."):
    """It has every optional feature, and a tool that came later."""
    history = assistant(use()), user(result("a"), text(said))
    later = {"deferred": frozenset({"late"}), "additions": {2: ["late"]}}
    return request(*history, tools=[tool(), tool("late")], prefix_id=who, **later)


class SharedClient:
    """Each of `refusals` is the text of a 400, or `None` for a request that works."""

    def __init__(self, monkeypatch, kind, *refusals):
        answers = [
            respond(json.dumps({"error": {"message": refusal}}), status=400)
            if refusal
            else respond(*REPLIES[kind])
            for refusal in refusals
        ]
        options = {"base_url": "http://gateway.test", "max_tokens": 9}
        options |= {} if kind is OpenAIModel else {"native_tool_search": True}
        self._network = FakeNetwork(monkeypatch)
        self.model = self._network.model(kind, *answers, **options)

    async def sent_for(self, *about):
        """The headers and body of the request that worked."""
        await self.model.reply(request_of(*about))
        return self._network.requests[-1].headers, self._network.requests[-1].content


async def usual_request(monkeypatch, kind, *about):
    return await SharedClient(monkeypatch, kind, None).sent_for(*about)


@pytest.mark.parametrize(("kind", "refusal"), FEATURES)
async def test_the_endpoints_own_refusal_is_met_only_once(monkeypatch, kind, refusal):
    usual = await usual_request(monkeypatch, kind, "bob")
    shared = SharedClient(monkeypatch, kind, refusal, None, None)
    await shared.sent_for("alice")
    assert await shared.sent_for("bob") != usual


@pytest.mark.parametrize(("kind", "refusal"), FEATURES)
async def test_a_retry_that_fails_teaches_nothing(monkeypatch, kind, refusal):
    usual = await usual_request(monkeypatch, kind, "alice")
    shared = SharedClient(monkeypatch, kind, refusal, refusal, None)
    with pytest.raises(ModelError):
        await shared.sent_for("alice")
    assert await shared.sent_for("alice") == usual


@pytest.mark.parametrize(("kind", "refusal"), FEATURES)
async def test_a_refusal_that_may_be_a_quotation_stays_with_its_conversation(
    monkeypatch, kind, refusal
):
    usual = await usual_request(monkeypatch, kind, "bob")
    shared = SharedClient(monkeypatch, kind, refusal, None, None, None)
    worked = await shared.sent_for("alice", refusal)
    assert await shared.sent_for("bob") == usual
    assert await shared.sent_for("alice", refusal) == worked


@pytest.mark.parametrize(("kind", "refusal"), FEATURES)
async def test_a_feature_that_has_worked_is_kept_for_the_others(monkeypatch, kind, refusal):
    shared = SharedClient(monkeypatch, kind, None, refusal, None, None)
    before = await shared.sent_for("bob")
    await shared.sent_for("alice")
    assert await shared.sent_for("bob") == before


@pytest.mark.parametrize(
    ("kind", "refusal"),
    [
        (AnthropicModel, "Bad request"),
        (AnthropicModel, "defer_loading: Extra inputs are not permitted"),
        (OpenAIResponsesModel, "Cannot determine type of 'item'"),
        (OpenAIResponsesModel, "Unknown item: additional_tools"),
    ],
)
async def test_a_refused_form_for_later_tools_changes_no_other_conversation(
    monkeypatch, kind, refusal
):
    usual = await usual_request(monkeypatch, kind, "bob")
    shared = SharedClient(monkeypatch, kind, refusal, None)
    with pytest.raises(ModelError) as caught:
        await shared.sent_for("alice")
    assert (caught.value.kind, shared.model.fixed_tools) == ("unsupported_form", False)
    assert await shared.sent_for("bob") == usual
