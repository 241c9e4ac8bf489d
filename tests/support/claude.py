"""A scripted model that thinks on every turn, under the Messages mock's rules but without HTTP."""

import json

import attrs
import trio

from tests.support.messages_api import TOOL_CHANGE_BETAS, check_rules, sign
from tests.support.model_api import anthropic_body
from trio_mcp_host import ModelError, ResultMessage
from trio_mcp_host.models import ModelReply
from trio_mcp_host.testing import ScriptedModel


class Claude(ScriptedModel):
    """A request that the API would refuse raises `AssertionError`, so nothing recovers from it."""

    def __init__(self, turns, *, delay=0, fixed_tools=False):
        super().__init__(turns, delay=delay, append_only=True)
        self.fixed_tools = fixed_tools
        self.bodies = []
        self.replies = []  # `None` for a request that got none.
        self.errors = {}  # The kind of each `ModelError`, by the index of its request.

    async def reply(self, request, on_event=None):
        body = json.loads(anthropic_body(request, native_tool_search=True))
        self.bodies.append(check_rules(body, {*TOOL_CHANGE_BETAS, *request.betas}))
        self.replies.append(None)
        try:
            reply = self.replies[-1] = await super().reply(request, on_event)
        except ModelError as error:
            self.errors[len(self.replies) - 1] = error.kind
            raise
        thought = {"type": "thinking", "thinking": "", "signature": sign(body, len(self.bodies))}
        return attrs.evolve(reply, content=[thought, *reply.content])


def blocks_in(messages, kind):
    return [block for message in messages for block in message["content"] if block["type"] == kind]


async def ask(client, prompt="Go."):
    """A prompt's result."""
    await client.query(prompt)
    messages = [message async for message in client.receive_response()]
    assert isinstance(messages[-1], ResultMessage)
    return messages[-1]


class SmallModel:
    """Has a `window` of so many tokens, makes the calls that `work(n)` gives, and summarizes.

    It keeps no request but the last, and counts a token for every four bytes, as an API would.
    """

    def __init__(self, window, work, *, known=True):
        self.context_window = window if known else None
        self.turns = self.summaries = self.too_long = 0
        self.last = self.last_summarized = None
        self._window, self._work = window, work

    async def reply(self, request, on_event=None):
        await trio.lowlevel.checkpoint()
        body = json.loads(anthropic_body(request, native_tool_search=True))
        tokens = len(json.dumps(check_rules(body, TOOL_CHANGE_BETAS))) // 4
        if tokens > self._window:
            self.too_long += 1
            raise ModelError("prompt is too long", status=400, kind="too_long")
        if not request.tools:
            self.summaries += 1
            self.last_summarized = request
            return ModelReply(content=[{"type": "text", "text": f"Summary {self.summaries}."}])
        self.last = request
        self.turns += 1
        block = self._work(self.turns)
        block = {"type": "text", "text": block} if isinstance(block, str) else block
        thought = {"type": "thinking", "thinking": "", "signature": sign(body, self.turns)}
        return ModelReply(content=[thought, block], usage={"input_tokens": tokens})


class PlainStore:
    """The least that `claude_agent_sdk` asks of a store. It keeps repeats, and reorders keys."""

    def __init__(self):
        self.lists = {}

    async def append(self, key, entries):
        await trio.lowlevel.checkpoint()
        stored = self.lists.setdefault(tuple(sorted(key.items())), [])
        stored += [json.dumps(entry, sort_keys=True, allow_nan=False) for entry in entries]
        await trio.lowlevel.checkpoint()

    async def load(self, key):
        await trio.lowlevel.checkpoint()
        return list(map(json.loads, self.lists.get(tuple(sorted(key.items())), []))) or None
