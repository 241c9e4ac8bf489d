"""This module gets the model's next reply, and recovers when the API refuses the request.

The model client has already retried whatever a wait could fix. The remedies here change the request
or the model instead, and each is tried once for a reply:

- If the API refuses its own form for tools that come later, the conversation changes to `CallTool`.
- If the API refuses the model's earlier thinking, as it does when a gateway edits requests, it is
  asked to drop the blocks that fail its check (`drop_block`). If thinking is not adaptive, or that
  setting does not help, all thinking so far is left out.
- If the model is unavailable, `fallback_model` takes over for the rest of the prompt.
- If two requests with the same new tool results are refused, those results are moved to files.

A change to the request is recorded as a transcript entry, so it also holds after a resume. A
request that is too long is handled in `compaction.py`.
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
from ...models._prices import find_price_sheet
from ...models._protocol import OnEvent
from ..conversation import Conversation, has_fixed_tools, name_of_model
from ..tracing import traced_reply
from ..transcript.calls import CALL_TOOL
from ..transcript.render import render, revised, without_oldest_images

logger = logging.getLogger("trio_mcp_host")

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
# The kinds of error after which `fallback_model` takes over.
_UNAVAILABLE = ("server_error", "rate_limit", "not_found", "connection")
# The kinds of error that the request's content may have caused.
REFUSED = ("invalid_request", "too_long", "refusal")


class ModelAsker:
    """Sends the model requests of one prompt, and charges the ledger for them.

    Attributes:
        api_time: The seconds spent waiting for the model.
        usage: The token counts of all the replies, added up.
    """

    def __init__(self, conversation: Conversation) -> None:
        self.api_time = 0.0
        self.usage = collections.Counter({"input_tokens": 0, "output_tokens": 0})
        self._conversation = conversation
        self._transcript = conversation.transcript
        self._fallback: Model | None = None

    @property
    def model(self) -> Model:
        """The conversation's model, or the fallback once that has taken over."""
        return self._fallback or self._conversation.model

    @property
    def has_budget(self) -> bool:
        return self._conversation.ledger.is_limited

    async def next_reply(self, on_event: OnEvent | None) -> ModelReply:
        """Send the conversation, and return the reply. Raise `ModelError` if no remedy helps."""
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
        """Send one request and charge for it. Raise `OverBudget` if the budget is used up."""
        model, ledger = model or self.model, self._conversation.ledger
        async with ledger.request(name_of_model(model)):
            if not ledger.needs_price_list(model, name_of_model(model)):
                reply = await self._timed_reply(model, request, on_event)
            else:
                async with hidden_nursery() as nursery:
                    # Load the price list while waiting for the reply.
                    nursery.start_soon(find_price_sheet, model, name_of_model(model))
                    reply = await self._timed_reply(model, request, on_event)
            await self._charge(model, request, reply)
        return reply

    async def _charge(self, model: Model, request: ModelRequest, reply: ModelReply) -> None:
        await self._conversation.ledger.charge(model, name_of_model(model), request, reply)
        self.usage.update({key: n for key, n in reply.usage.items() if type(n) is int})

    async def _timed_reply(
        self, model: Model, request: ModelRequest, on_event: OnEvent | None
    ) -> ModelReply:
        """Get a reply, charging for each attempt that breaks off after using tokens."""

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
        """Build the next request, after adding any revisions that the model's limits require."""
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
        """Save the unseen blocks that `replace` drops, and name each file in the block's note."""
        unseen = {entry["uuid"] for entry in self._transcript.since_answer()} & replace.keys()
        for entry in revised(self._transcript.entries):
            for index, block in enumerate(entry["content"] if entry["uuid"] in unseen else ()):
                if (note := replace[entry["uuid"]][index]) is not block:
                    fate = await self._conversation.outputs.set_aside([block])
                    replace[entry["uuid"]][index] = text_block(f"{note['text']} {fate}")

    def _fix_tools(self) -> None:
        """Change the conversation to `CallTool`, so that its list of tools stops growing."""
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
                # Turn it off: it did not help, or a gateway removed it.
                transcript.add("drop_block")
            transcript.add("revision", reason="thinking")
            return "thinking"
        return "fallback_model" if self.fall_back(error) else None

    def fall_back(self, error: ModelError) -> bool:
        """Switch to `fallback_model` if this error calls for it, and return whether it did."""
        fallback = self._conversation.fallback_model
        if error.kind not in _UNAVAILABLE or not fallback or self._fallback:
            return False
        logger.warning("going on with %s, since %s", name_of_model(fallback), error)
        self._fallback = fallback
        return True

    async def note_failure(self, kind: str, message: str) -> str | None:
        """Record a failed request, and move tool results to files if they may be the cause.

        A result that the API refuses would fail every later prompt too. So after a second refusal,
        the results that no model has accepted are replaced by notes that name their files.

        Returns:
            The remedy's name if results were moved, in which case the request can be sent again.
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
