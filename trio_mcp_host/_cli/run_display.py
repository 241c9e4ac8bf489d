"""This module prints the conversation of the command `run`.

A terminal gets the model's words as they arrive. A pipe gets only the final answer. We cannot tell
that a reply is the answer until it is complete, so in that case nothing is streamed, and what the
model says between calls goes to stderr.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from rich.text import Text

from trio_mcp_host import (
    AssistantMessage,
    ResultMessage,
    ServerStatus,
    TaskNotificationMessage,
    TaskStartedMessage,
    TextBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserMessage,
)

from .problems import BROKEN, cause_of
from .sources import Sources
from .terminal import Terminal, can_draw, clip
from .text import count, one_line

_API_FIXES = {
    401: "Check the key in ANTHROPIC_API_KEY, or OPENAI_API_KEY for an openai: model.",
    404: "Check --model, and ANTHROPIC_BASE_URL or OPENAI_BASE_URL if you set one.",
}


class Display:
    """Prints a conversation's messages as they arrive.

    Attributes:
        stored_as: The conversation's id, once a prompt has ended without a store error.
        is_unavailable: Whether the last prompt ended because a waiting call's tool is missing.
    """

    def __init__(self, terminal: Terminal, sources: Sources, *, is_resumed: bool) -> None:
        self.stored_as: str | None = None
        self.is_unavailable = False
        self._terminal = terminal
        self._sources = sources
        self._mid_line = False
        self._mid_reply = False
        # The tool names of the latest reply's calls, by call id.
        self._calls: dict[str, str] = {}
        # The descriptions of the running subagents, by the id of the call that started each.
        self._tasks: dict[str | None, str] = {}
        # The broken servers that have had their warning.
        self._reported: set[str] = set()
        self._has_news_of_servers = False
        self._has_cost = is_resumed

    def busy(self, doing: str) -> None:
        self._terminal.show_busy(lambda: Text(doing, "dim"))

    def servers(self, servers: Iterable[ServerStatus]) -> None:
        """Warn once about each server that is broken."""
        for server in servers:
            if server.status in BROKEN and server.name not in self._reported:
                self._reported.add(server.name)
                self._has_news_of_servers = True
                self._terminal.warn(one_line(f"{server.name} is left out: {cause_of(server)}"))

    async def stream(self, event: Mapping[str, Any]) -> None:
        """Print the text in one event of the model's stream."""
        kind, text = event.get("type"), (event.get("delta") or {}).get("text")
        if kind == "content_block_start":
            text = event["content_block"].get("text")
        if kind == "message_start" and self._mid_reply:
            await self.end_line()
            self._terminal.warn("the reply broke off, and starts again")
            self._mid_reply = False
        elif kind == "content_block_stop":
            await self.end_line()
            self.busy("thinking")
        elif text and isinstance(text, str):
            self._terminal.hide()
            await self._terminal.write(text)
            self._mid_line, self._mid_reply = not text.endswith("\n"), True

    async def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            await self._terminal.write("\n")

    def reply(self, message: AssistantMessage) -> None:
        """Print the calls in a reply. If stdout is a pipe, text beside them goes to stderr."""
        self._mid_reply = False
        self._calls = {b.id: b.name for b in message.content if isinstance(b, ToolUseBlock)}
        for block in message.content:
            if isinstance(block, ToolUseBlock):
                self._call(block)
            elif isinstance(block, TextBlock) and self._calls:
                if not self._terminal.out.is_terminal:
                    self._terminal.note(block.text, "model: ", "dim")
        if self._calls:
            self.busy(one_line(", ".join(self._calls.values())))

    def results(self, message: UserMessage) -> None:
        for block in message.content:
            if isinstance(block, ToolResultBlock):
                # The tool's name is shown only if there were several calls to tell apart.
                name = self._calls[block.tool_use_id] if len(self._calls) > 1 else ""
                self._result(block, name)
        self.busy("thinking")

    def task(self, message: TaskStartedMessage | TaskNotificationMessage) -> None:
        """Note that a subagent has started, or print how it ended."""
        if isinstance(message, TaskStartedMessage):
            self._tasks[message.tool_use_id] = one_line(message.description, 40)
        else:
            label = self._tasks.pop(message.tool_use_id, "subagent")
            self._terminal.tell(Text(f"  [{label}] {message.status}", "dim"))

    def within_call(self, message: AssistantMessage | UserMessage) -> None:
        """Print a subagent's or a program's calls, labelled, since several may run at once."""
        label = self._tasks.get(message.parent_tool_use_id, "program")
        for block in message.content:
            if isinstance(block, ToolUseBlock):
                self._call(block, f"  [{label}] ")
            elif isinstance(block, ToolResultBlock):
                self._result(block, "", f"  [{label}] ")

    def _call(self, block: ToolUseBlock, margin: str = "") -> None:
        arguments = json.dumps(block.input, ensure_ascii=False) if block.input else ""
        self._step("→>", "cyan", block.name, arguments, margin)

    def _result(self, block: ToolResultBlock, name: str, margin: str = "") -> None:
        content = block.content or ""
        if not isinstance(content, str):
            content = " ".join(part.get("text", f"[{part['type']}]") for part in content)
        marks, style = ("✗!", "red") if block.is_error else ("←<", "green")
        self._step(marks, style, name, content, margin)

    def compacted(self, tokens: int) -> None:
        self._terminal.tell(
            Text(f"Summarised the conversation, which had {tokens:,} tokens.", "dim")
        )

    def _step(self, marks: str, style: str, name: str, detail: str, margin: str) -> None:
        """Print one call or result. `marks` is its symbol, followed by an ASCII stand-in."""
        console = self._terminal.err
        mark = marks[0] if can_draw(console) else marks[1]
        head = f"{mark} {one_line(name)}".rstrip()
        line = Text.assemble((margin, "dim"), (head, style), " ", (one_line(detail, 300), "dim"))
        line.rstrip()
        self._terminal.tell(clip(line, console.width, console) if console.is_terminal else line)

    async def finish(self, result: ResultMessage) -> None:
        """Print how a prompt ended: its answer or error, and then its tokens and cost."""
        terminal = self._terminal
        terminal.hide()
        self._mid_reply = False
        self.is_unavailable = result.terminal_reason == "tool_deferred_unavailable"
        if result.terminal_reason != "store_error":
            self.stored_as = result.session_id
        if (result.terminal_reason or "").startswith("aborted"):
            terminal.tell(Text("Stopped.", "dim"))
        elif result.is_error:
            fix = _API_FIXES.get(result.api_error_status or 0, "")
            lines = [*(result.errors or ()), fix]
            terminal.error("\n".join(lines).replace("(max_turns)", "(--max-turns)"))
        elif result.result and not terminal.out.is_terminal:
            await terminal.write_line(result.result)
        if call := result.deferred_tool_use:
            terminal.note(one_line(f"{call.name} is still waiting for an answer."))
        if result.stop_reason == "max_tokens":
            terminal.warn("the reply was cut off at the model's limit on output")
        if self._has_news_of_servers:
            self._has_news_of_servers = False
            terminal.note(f"More on the servers left out: {self._sources.command('status')}")
        if result.num_turns:
            usage = result.usage or {}
            read = sum(number for key, number in usage.items() if key.endswith("input_tokens"))
            summary = (
                f"{count(result.num_turns, 'turn')}, {result.duration_ms / 1000:.1f} s, "
                f"{read:,} tokens in, {usage.get('output_tokens', 0):,} out"
            )
            if (cost := result.total_cost_usd) is None:
                summary += ", cost unknown"
            else:  # The cost is a running total over all of this command's prompts.
                summary += f", ${cost:,.{2 if cost >= 1 else 4}f}{' so far' * self._has_cost}"
                self._has_cost = True
            terminal.tell(Text(summary, "dim"))
