"""This module adapts the application's `on_elicitation` and `on_sampling` to `Answerer`.

The protocol layer works in plain JSON, and the callbacks take and return the classes of
`mcp.types`.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

from .._concurrency import preload
from .._config.options import OnElicitation, OnSampling
from .._json import JsonObject
from .origin import Answerer


def answerers_for(
    on_elicitation: OnElicitation | None, on_sampling: OnSampling | None
) -> Mapping[str, Answerer]:
    """Return an answerer for each callback that is given, by the kind of question."""
    answerers = {}
    if on_elicitation:
        answerers["elicitation"] = _CallbackAnswerer("elicitation", on_elicitation)
    if on_sampling:
        answerers["sampling"] = _CallbackAnswerer("sampling", on_sampling)
    return answerers


@attrs.frozen
class _CallbackAnswerer:
    """Answers one kind of question with the application's callback, which uses `mcp.types`."""

    _kind: str
    _function: Callable[[str, Any], Awaitable[object]]

    @property
    def capability(self) -> JsonObject:
        return {"form": {}, "url": {}} if self._kind == "elicitation" else {}

    async def __call__(self, server: str, params: JsonObject) -> JsonObject:
        await preload("mcp_types")
        import mcp_types as types  # Imported late: it is slow to load.

        question: Any = types.CreateMessageRequestParams
        answer: Any = types.CreateMessageResult
        if self._kind == "elicitation":
            is_url = params["mode"] == "url"
            question = types.ElicitRequestURLParams if is_url else types.ElicitRequestFormParams
            answer = types.ElicitResult
        given = await self._function(server, question.model_validate(params, by_name=False))
        return dict(
            answer.model_validate(given).model_dump(by_alias=True, mode="json", exclude_none=True)
        )
