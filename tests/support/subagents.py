"""Shorthands for tests of subagents."""

import trio

from trio_mcp_host import AgentDefinition
from trio_mcp_host.models import ModelReply
from trio_mcp_host.testing import ScriptedModel, tool_call


def delegate(type="helper", prompt="Help."):
    return tool_call("Agent", description="A job", prompt=prompt, subagent_type=type)


class EachModel(ScriptedModel):
    """Gives `turns` to each conversation that asks, however their requests interleave."""

    def __init__(self, turns, *, delay=0, tokens=0):
        super().__init__((), append_only=True)
        self._script, self._wait, self._tokens = turns, delay, tokens

    async def reply(self, request, on_event=None):
        await trio.sleep(self._wait)
        number = sum(message["role"] == "assistant" for message in request.messages)
        one = ScriptedModel([self._script[min(number, len(self._script) - 1)]])
        self.requests.append(request)
        self._check_append_only(request, len(self.requests))
        reply = await one.reply(request, on_event)
        usage = {"input_tokens": self._tokens} if self._tokens else {}
        return ModelReply(content=reply.content, stop_reason=reply.stop_reason, usage=usage)


def helper(*turns, delay=0, tokens=0, **fields):
    """A subagent whose model gives `turns` and then its report."""
    fields.setdefault("model", EachModel([*turns, "Report."], delay=delay, tokens=tokens))
    return AgentDefinition("It helps.", "You help.", **fields)


def top(messages, kind):
    return [m for m in messages if isinstance(m, kind) and m.parent_tool_use_id is None]


def text_of(block):
    return block.content if isinstance(block.content, str) else block.content[0]["text"]
