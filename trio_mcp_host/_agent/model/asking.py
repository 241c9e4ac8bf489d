"""Getting a model's next reply, and what is done when its API will not give one.

Each remedy that changes what is sent is an entry, so it lasts as long as the conversation does.
"""

import collections
import logging
from collections.abc import Mapping
from typing import Any

import attrs
import trio

from ..._concurrency import hidden_nursery
from ..._errors import ModelError
from ..._tools.content import Block, text_block
from ...models import Model, ModelReply, ModelRequest
from ...models._client import on_broken_reply
from ...models._prices import find_listing
from ...models._protocol import OnEvent
from ..conversation import Conversation, has_fixed_tools, name_of_model
from ..tracing import traced_reply
from ..transcript.calls import CALL_TOOL
from ..transcript.render import render, revised, without_oldest_images

logger = logging.getLogger("trio_mcp_host")

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_UNAVAILABLE = ("server_error", "rate_limit", "not_found", "connection")
REFUSED = ("invalid_request", "too_long", "refusal")


class ModelAsker:
    """The requests of one prompt."""

    def __init__(self, conversation: Conversation) -> None:
        self.api_time = 0.0
        self.usage = collections.Counter({"input_tokens": 0, "output_tokens": 0})
        self._conversation = conversation
        self._transcript = conversation.transcript
        self._fallback: Model | None = None

    @property
    def model(self) -> Model:
        return self._fallback or self._conversation.model

    @property
    def has_budget(self) -> bool:
        return self._conversation.ledger.is_limited

    async def next_reply(self, on_event: OnEvent | None) -> ModelReply:
        tried: set[str] = set()
        while True:
            await trio.lowlevel.checkpoint()
            try:
                return await self.send(await self._request(), on_event)
            except ModelError as error:
                remedy = self._recover(error, tried) or await self.note_failure(
                    error.kind, str(error)
                )
                if not remedy:
                    raise
                tried.add(remedy)

    async def send(
        self, request: ModelRequest, on_event: OnEvent | None = None, *, model: Model | None = None
    ) -> ModelReply:
        """Raises `OverBudget` if nothing more may be spent."""
        model, ledger = model or self.model, self._conversation.ledger
        async with ledger.request(name_of_model(model)):
            if not ledger.needs_price_list(model, name_of_model(model)):
                reply = await self._timed_reply(model, request, on_event)
            else:
                async with hidden_nursery() as nursery:
                    # Prices take a while to load, and so does a reply.
                    nursery.start_soon(find_listing, model, name_of_model(model))
                    reply = await self._timed_reply(model, request, on_event)
            await self._charge(model, request, reply)
        return reply

    async def _charge(self, model: Model, request: ModelRequest, reply: ModelReply) -> None:
        await self._conversation.ledger.charge(model, name_of_model(model), request, reply)
        self.usage.update({key: n for key, n in reply.usage.items() if type(n) is int})

    async def _timed_reply(
        self, model: Model, request: ModelRequest, on_event: OnEvent | None
    ) -> ModelReply:
        async def charge_broken(reply: ModelReply) -> None:
            await self._charge(model, request, reply)
            self._conversation.ledger.check()

        began, token = trio.current_time(), on_broken_reply.set(charge_broken)
        try:
            return await traced_reply(self._conversation, model, request, on_event)
        finally:
            on_broken_reply.reset(token)
            self.api_time += trio.current_time() - began

    async def _request(self) -> ModelRequest:
        transcript, options = self._transcript, self._conversation.options
        if has_fixed_tools(self.model):
            self._fix_tools()
        if replace := without_oldest_images(transcript.entries):
            await self._save_unseen(replace)
            transcript.add("revision", reason="images", replace=replace)
        thinking, betas = options.thinking, tuple(options.betas)
        if self._drops_blocks():
            binding = {"prefix_mismatch_behavior": "drop_block"}
            thinking = {**(thinking or {}), "type": "adaptive", "block_binding": binding}
            betas += (_BINDING_BETA,)
        request = render(transcript.entries)
        return attrs.evolve(request, thinking=thinking, effort=options.effort, betas=betas)

    async def _save_unseen(self, replace: dict[str, list[Block]]) -> None:
        """Save each block that `replace` leaves out of a new result, and name the file there."""
        unseen = {entry["uuid"] for entry in self._transcript.since_answer()} & replace.keys()
        for entry in revised(self._transcript.entries):
            for index, block in enumerate(entry["content"] if entry["uuid"] in unseen else ()):
                if (note := replace[entry["uuid"]][index]) is not block:
                    fate = await self._conversation.outputs.set_aside([block])
                    replace[entry["uuid"]][index] = text_block(f"{note['text']} {fate}")

    def _fix_tools(self) -> None:
        if not self._transcript.fixed_tools:
            self._transcript.add("revision", reason="form", call_tool=CALL_TOOL)

    def _drops_blocks(self) -> bool:
        adaptive = _is_adaptive(self._conversation.options.thinking)
        return adaptive and self._transcript.drop_block == name_of_model(self.model)

    def _recover(self, error: ModelError, tried: set[str]) -> str | None:
        """Apply a remedy that has not been `tried` for this reply, and return its name."""
        kind, transcript = error.kind, self._transcript
        if kind == "unsupported_form" and "form" not in tried:
            logger.warning("going on in a form that needs nothing special, since %s", error)
            self._fix_tools()
            return "form"
        # Anthropic's advice is to have the API drop the blocks, and else to remove them by hand.
        if kind == "thinking_mismatch" and not tried & {"drop_block", "thinking"}:
            logger.warning("going on without some of the model's thinking, since %s", error)
            if _is_adaptive(self._conversation.options.thinking) and not self._drops_blocks():
                transcript.add("drop_block", model=name_of_model(self.model))
                return "drop_block"
        if "thinking" not in tried and (
            kind == "thinking_mismatch" or (kind == "invalid_request" and "drop_block" in tried)
        ):
            if transcript.drop_block:
                transcript.add("drop_block")  # It did not help, or did not arrive.
            transcript.add("revision", reason="thinking")
            return "thinking"
        return "fallback_model" if self.fall_back(error) else None

    def fall_back(self, error: ModelError) -> bool:
        """Whether `fallback_model` takes over now."""
        fallback = self._conversation.fallback_model
        if error.kind not in _UNAVAILABLE or not fallback or self._fallback:
            return False
        logger.warning("going on with %s, since %s", name_of_model(fallback), error)
        self._fallback = fallback
        return True

    async def note_failure(self, kind: str, message: str) -> str | None:
        """Record a failure. Results that have now been refused twice go to files.

        They would fail every later prompt, and the model can still read them there.
        """
        transcript = self._transcript
        unanswered = transcript.since_reply()
        again = any(entry.get("kind") in REFUSED for entry in unanswered)
        transcript.add("error", kind=kind, message=message)
        if not (again and kind in REFUSED):
            return None
        if any(entry.get("reason") == "results" for entry in unanswered):
            return None
        results = {entry["uuid"] for entry in unanswered if entry["type"] == "result"}
        replace = {}
        for entry in revised(transcript.entries):
            if entry["uuid"] in results and "found" not in entry:
                fate = await self._conversation.outputs.set_aside(entry["content"])
                text = f"The model's API refused the request that had this result. {fate}"
                replace[entry["uuid"]] = [text_block(text)]
        if not replace:
            return None
        transcript.add("revision", reason="results", replace=replace)
        return "results"


def _is_adaptive(thinking: Mapping[str, Any] | None) -> bool:
    return thinking is None or thinking["type"] == "adaptive"
