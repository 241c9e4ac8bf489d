"""The application's `on_elicitation` and `on_sampling`, which use the classes of `mcp.types`."""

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
    answerers = {}
    if on_elicitation:
        answerers["elicitation"] = _Callback("elicitation", on_elicitation)
    if on_sampling:
        answerers["sampling"] = _Callback("sampling", on_sampling)
    return answerers


@attrs.frozen
class _Callback:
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
