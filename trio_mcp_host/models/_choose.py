"""From the name in `options.model` to a client."""

from collections.abc import Mapping

from ._anthropic import AnthropicModel
from ._openai import OpenAIModel


def choose_model(name: str | None, env: Mapping[str, str]) -> AnthropicModel | OpenAIModel:
    if name and name.startswith("openai:"):
        return OpenAIModel(name.removeprefix("openai:"), env=env)
    return AnthropicModel(name, env=env)
