"""This module runs the command `run`: an agent that answers one prompt, or chats."""

import json
import os
import sys
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import attrs
import trio
from rich.text import Text

from trio_mcp_host import (
    AgentClient,
    AgentDefinition,
    AgentOptions,
    AssistantMessage,
    ConfigError,
    DeferredToolUse,
    HookMatcher,
    ResultMessage,
    SessionStoreError,
    SqliteSessionStore,
    StreamEvent,
    SystemMessage,
    TaskNotificationMessage,
    TaskStartedMessage,
    UserMessage,
    get_session_info_from_store,
)

from . import conversations, signals
from .call_approval import CallApproval
from .run_display import Display
from .sources import Sources
from .terminal import Terminal
from .text import one_line

_STORE_VARIABLE = "TRIO_MCP_HOST_STORE"
_WEB_TOOLS = ("WebSearch", "WebFetch")  # An `--allow` rule for one of these also offers it.

NO_PROMPT = "PROMPT is missing, and a chat needs a terminal. - reads stdin."
_CHAT_HELP = (
    "Ctrl-C stops a reply, /compact shortens the conversation, and Ctrl-D or /exit ends it."
)


@attrs.frozen
class Storage:
    """The flags that say which conversation to go on with, and whether to store it.

    Attributes:
        is_wanted: False with `--no-store`.
        go_on: True with `--continue`.
        resume: The id given to `--resume`, or the start of it.
    """

    is_wanted: bool
    go_on: bool
    resume: str | None

    async def options(self, terminal: Terminal) -> dict[str, Any]:
        """The keyword arguments for `AgentOptions` that carry out these flags."""
        # To store nothing, clear this variable too, since the library would take a store from it.
        unstored = {"env": {_STORE_VARIABLE: ""}} if _STORE_VARIABLE in os.environ else {}
        if not self.is_wanted:
            return unstored
        store = SqliteSessionStore()
        if self.resume is not None:
            return {"session_store": store, "resume": await conversations.find(store, self.resume)}
        if self.go_on:
            if last := await conversations.latest(store):
                terminal.note(one_line(f"Going on from: {last.summary}", 76), style="dim")
                return {"session_store": store, "resume": last.session_id}
            terminal.note("No conversation is stored for this folder, so this is a new one.")
        # Test the store with an empty write. Many containers have a read-only home, and a new
        # conversation can go on without being stored.
        try:
            await store.append({"project_key": "", "session_id": ""}, [])
        except SessionStoreError as error:
            terminal.warn(f"this conversation will not be stored: {error}")
            return unstored
        return {"session_store": store}


def can_chat() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))


async def run_agent(
    terminal: Terminal,
    sources: Sources,
    prompt: str | None,
    allow: list[str],
    tools: tuple[str, ...],
    model: str | None,
    max_turns: int | None,
    skills: tuple[str, ...],
    agents: str | None,
    code_mode: bool,
    storage: Storage,
) -> int:
    """Answer `prompt`, or chat if there is none. Returns the exit status."""
    allowed = {rule.partition("(")[0] for rule in allow}
    approval = CallApproval(terminal)
    options = AgentOptions(
        **sources.options(terminal),
        **await storage.options(terminal),
        model=model,
        max_turns=max_turns,
        skills="all" if "all" in skills else skills,
        tools=sorted({*tools, *(name for name in _WEB_TOOLS if name in allowed)}),
        agents=await _read_agents(agents) if agents else None,
        code_mode=code_mode,
        allowed_tools=allow,
        can_use_tool=approval.decide,
        include_partial_messages=terminal.out.is_terminal,
    )
    # A resumed conversation may have a deferred call, which must be settled before any prompt.
    if waiting := await _waiting_call(options):
        options.hooks = {"PreToolUse": [HookMatcher(hooks=[approval.before_call])]}
    elif prompt is None and not can_chat():
        raise ConfigError(f"no call is waiting in this conversation. {NO_PROMPT}")
    display = Display(terminal, sources, is_resumed=options.resume is not None)
    try:
        async with terminal.animating():
            display.busy("starting servers")
            async with AgentClient(options) as client:
                if not (client.host.servers or options.tools):
                    terminal.warn(sources.explain_no_servers())
                if waiting and prompt is not None and not terminal.can_ask:
                    terminal.warn(one_line(f"the prompt declines the waiting call {waiting.name}"))
                elif waiting:
                    approval.expect_waiting_call()
                    failed = await _converse(client, _no_prompt(), display)
                    if prompt is None and not can_chat():
                        return failed
                    if failed and not (display.is_unavailable and await approval.ask_to_decline()):
                        return failed
                if prompt is None:
                    return await _chat(client, terminal, display)
                return await _converse(client, prompt, display)
    except* ConfigError as group:
        message = str(group.exceptions[0])
        raise ConfigError(message.replace("allowed_tools:", "--allow", 1)) from None
    finally:
        if options.session_store and display.stored_as:
            flags = ["--model", model] if model else []
            flags += [word for name in skills for word in ("--skill", name)]
            flags += [word for name in options.tools for word in ("--tool", name)]
            flags += ["--agents", agents] if agents else []
            flags += ["--code"] if code_mode else []
            command = sources.command("run", "--resume", display.stored_as, *flags)
            terminal.tell(Text(f"To go on: {command}", "dim"))


async def _read_agents(path: str) -> dict[str, AgentDefinition]:
    try:
        given = json.loads(await trio.Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"--agents: {path} cannot be read as JSON: {error}") from None
    if not (isinstance(given, dict) and all(isinstance(each, dict) for each in given.values())):
        raise ConfigError(f"--agents: {path} must map each subagent's name to its fields")
    known = attrs.fields_dict(AgentDefinition)
    for name, fields in given.items():
        for key in sorted(fields.keys() - known):
            raise ConfigError(f"--agents: {name!r} has {key!r}; the fields are {', '.join(known)}")
    # The agent reports a missing field, with a better message than a TypeError's.
    unset: dict[str, Any] = {"description": None, "prompt": None}
    return {name: AgentDefinition(**unset | fields) for name, fields in given.items()}


async def _waiting_call(options: AgentOptions) -> DeferredToolUse | None:
    """The deferred call of the conversation that is being resumed, if it has one."""
    if not (options.session_store and options.resume):
        return None
    stored = await get_session_info_from_store(options.session_store, options.resume)
    return stored.deferred_tool_use if stored else None


async def _no_prompt() -> AsyncIterator[Any]:  # noqa: ASYNC900 - It never yields.
    """An empty stream of prompts, which makes the agent go on with its waiting call."""
    nothing: tuple[Any, ...] = ()
    for prompt in nothing:
        yield prompt


async def _chat(client: AgentClient, terminal: Terminal, display: Display) -> int:
    """Read and answer prompts until the user leaves. Ctrl-C during a reply interrupts it."""

    async def interrupt_on(event: trio.Event) -> None:
        await event.wait()
        await client.interrupt()

    token = trio.lowlevel.current_trio_token()
    terminal.hide()
    terminal.note(_CHAT_HELP)
    while (prompt := await terminal.edit_line("\n> ")) is not None:
        if prompt.strip() in ("/exit", "/quit"):
            break
        if prompt.strip():
            pressed = trio.Event()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(interrupt_on, pressed)
                with signals.intercept_first_ctrl_c(partial(token.run_sync_soon, pressed.set)):
                    await _converse(client, prompt, display)
                nursery.cancel_scope.cancel()
    return 0


async def _converse(client: AgentClient, prompt: str | AsyncIterator[Any], display: Display) -> int:
    """Send one prompt and show the reply. Returns 1 if it failed or a call waits, or else 0."""
    await client.query(prompt)
    display.busy("thinking")
    failed = False
    async for message in client.receive_response():
        if isinstance(message, StreamEvent):
            await display.stream(message.event)
            continue
        await display.end_line()
        # Start-up does not wait for the servers of .mcp.json, so one may fail at any time.
        display.servers(client.host.servers.values())
        if isinstance(message, TaskStartedMessage | TaskNotificationMessage):
            display.task(message)
        elif isinstance(message, AssistantMessage | UserMessage) and message.parent_tool_use_id:
            display.within_call(message)
        elif isinstance(message, AssistantMessage):
            display.reply(message)
        elif isinstance(message, UserMessage):
            display.results(message)
        elif isinstance(message, ResultMessage):
            await display.finish(message)
            failed = message.is_error or message.deferred_tool_use is not None
        elif isinstance(message, SystemMessage) and message.subtype == "compact_boundary":
            display.compacted(message.data["compact_metadata"]["pre_tokens"])
    return int(failed)
