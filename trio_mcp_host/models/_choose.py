"""This module makes the client for a model's name, such as "sonnet" or "openai:gpt-5"."""

from collections.abc import Mapping

from ._anthropic import AnthropicModel
from ._client import ModelClient


def choose_model(name: str | None, env: Mapping[str, str]) -> ModelClient:
    api, colon, rest = (name or "").partition(":")
    if not (colon and api in ("openai", "openai-responses")):
        return AnthropicModel(name, env=env)
    from ._openai import OpenAIModel, OpenAIResponsesModel, is_openai  # Loaded only if used.

    if api == "openai" and not is_openai(env):
        return OpenAIModel(rest, env=env)
    return OpenAIResponsesModel(rest, env=env)
