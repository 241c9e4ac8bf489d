"""This module has `AgentClient`, which holds a conversation of many prompts.

The client's servers stay up between prompts. Prompts wait in a queue, and one task runs them in
order and hands their messages to whoever is receiving.
"""

import collections
import contextlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import Annotated, Any, Self

import attrs
import trio

from .._concurrency import hidden_nursery, require_trio
from .._context import values_of
from .._errors import CallError, ClosedError, HostError
from .._facade.host import Host
from .._json import as_json
from .._marks import Holds
from .._policy.permissions import PermissionMode, check_mode
from .._records import snapshot
from ..models import Model
from .conversation import Conversation
from .delegation import Delegation
from .handoff import Handoff
from .messages import Message, ResultMessage
from .model.compaction import context_usage
from .opening import open_conversation
from .options import AgentOptions
from .prompts import Prompt, UserPrompt, read_prompt
from .run import Run

MAX_QUEUED_PROMPTS = 1000


class AgentClient:
    """A conversation of many prompts, whose servers stay up until the client disconnects.

    Use it as `async with`. Send a prompt with `query`, and read its messages from
    `receive_response`. An error result raises nothing, and the client stays usable after it. While
    the client is not connected, its other methods raise `ClosedError`.

    Args:
        options: The model, the servers and the rules. They are copied when the client connects.
        host: An open host whose servers to use. Without one, the client runs its own servers.

    Example:
        async with AgentClient(AgentOptions(allowed_tools=["mcp__db__query"])) as client:
            for prompt in ["Which tables are there?", "Which is the largest?"]:
                await client.query(prompt)
                async for message in client.receive_response():
                    if isinstance(message, ResultMessage):
                        print(message.result)
    """

    def __init__(self, options: AgentOptions | None = None, *, host: Host | None = None) -> None:
        self.options = options or AgentOptions()
        self._shared_host = host
        self._block: contextlib.AbstractAsyncContextManager[None] | None = None
        self._open: _ConnectedState | None = None

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        block, self._block = self._block, None
        return await block.__aexit__(*exc_info) if block else None

    async def connect(self, prompt: Prompt | None = None) -> None:
        """Open the conversation and start its servers, without `async with`.

        The same task must call `disconnect`, inside the same cancel scope.

        Args:
            prompt: A first prompt, or a stream of prompts. A stream is read in the background, so
                it may wait for a reply before it yields its next prompt. An exception from the
                stream is raised where messages are received.

        Raises:
            ConfigError: The prompt or an option cannot be used.
            SessionStoreError: The conversation to resume cannot be found or read.
            HostError: The client is already connected.
        """
        require_trio()
        if self._block:
            raise HostError("the client is already connected")
        block = self._connected(prompt)
        await block.__aenter__()
        self._block = block

    async def disconnect(self) -> None:
        """Stop the conversation and its servers. This does nothing if it is not connected."""
        await self.__aexit__(None, None, None)

    @contextlib.asynccontextmanager
    async def _connected(self, prompt: Prompt | None) -> AsyncIterator[None]:
        opening = open_conversation(snapshot(self.options), self._shared_host)
        async with opening as (conversation, delegation), hidden_nursery() as nursery:
            session = self._open = _ConnectedState(conversation, delegation)
            try:
                nursery.start_soon(session.work, name="AgentClient")
                if isinstance(prompt, AsyncIterable):
                    # Read the stream in the background. It may wait for a reply, and nobody can
                    # receive a reply until `connect` has returned.
                    await nursery.start(session.feed, prompt)
                elif prompt is not None:
                    await self.query(prompt)
                yield
            finally:
                self._open = None
                session.handoff.close()
            nursery.cancel_scope.cancel()

    @property
    def _session(self) -> "_ConnectedState":
        if self._open is None:
            raise ClosedError("the client is not connected; use `async with AgentClient(...)`")
        return self._open

    @property
    def host(self) -> Host:
        """The host that has this conversation's servers."""
        return self._session.conversation.host

    async def query(self, prompt: Prompt, session_id: str = "default") -> None:
        """Queue a prompt. The prompt proceeds only as its messages are received.

        If an earlier prompt is calling tools, this message joins that prompt's next turn and gets
        no `ResultMessage` of its own. That holds from the reply that has the calls until you have
        taken their results and asked for the next message. A `SystemMessage` of subtype `steering`
        says when it has joined. `/compact` never joins. If the earlier prompt has no next turn,
        because it was interrupted, reached a limit or deferred a call, the message runs as a prompt
        of its own.

        Args:
            prompt: Text, or an async iterable of `{"message": {"role": "user", "content": ...}}`,
                which is read to its end before this returns. An empty stream decides again on the
                call that was deferred.
            session_id: Ignored, since a client has one conversation. `claude_agent_sdk` takes it.

        Raises:
            ConfigError: The prompt is empty or malformed.
            HostError: 1,000 prompts are already waiting.
            ClosedError: The client is not connected.
        """
        await trio.lowlevel.checkpoint()
        if not isinstance(prompt, AsyncIterable):
            self._session.submit(read_prompt(prompt), may_join=True)
            return
        is_empty = True
        async for message in prompt:
            is_empty = False
            self._session.submit(read_prompt(message), may_join=True)
        if is_empty and (self._session.runs or self._session.conversation.transcript.entries):
            self._session.submit(None)

    def receive_response(self) -> AsyncIterator[Message]:
        """Iterate over the messages up to and including the next `ResultMessage`.

        If a resumed conversation has a deferred call and the client has had no prompt, receiving
        decides on that call again.
        """
        return _MessageIterator(self._session, one_response=True)

    def receive_messages(self) -> AsyncIterator[Message]:
        """Iterate over the messages of every prompt, until the client disconnects."""
        return _MessageIterator(self._session, one_response=False)

    async def interrupt(self) -> None:
        """End the prompt that is under way, if there is one.

        Its result is an error with the `terminal_reason` `aborted`. Each unfinished call gets a
        result that tells the model whether it may have run, so the conversation can go on.
        """
        if self._session.runs:
            self._session.runs[0].interrupt()
        await trio.lowlevel.checkpoint()

    async def stop_task(self, task_id: str) -> None:
        """Stop one subagent and those below it. Its `Agent` call fails, and the prompt goes on.

        Args:
            task_id: The `task_id` of a `TaskStartedMessage`. A task that has ended is passed over.

        Raises:
            UnknownNameError: No task has had this id.
        """
        self._session.delegation.stop(task_id)
        await trio.lowlevel.checkpoint()

    async def set_model(self, model: Annotated[str | Model | None, Holds.OBJECT] = None) -> None:
        """Use another model from the next turn on.

        Args:
            model: A name or an object, as for the option `model`. `None` is the default model.

        Raises:
            ConfigError: The model cannot be used, or there is a budget and its price is not known.
        """
        await trio.lowlevel.checkpoint()
        await self._session.conversation.set_model(model)

    async def set_permission_mode(self, mode: PermissionMode) -> None:
        """Judge the calls that have yet to run under another mode, those of subagents too.

        Args:
            mode: As for the option `permission_mode`.

        Raises:
            ConfigError: There is no such mode.
        """
        check_mode(mode)
        self._session.conversation.set_permission_mode(mode)
        await trio.lowlevel.checkpoint()

    async def get_mcp_status(self) -> dict[str, Any]:
        """Return each server's status, as `{"mcpServers": [{"name": ..., "status": ...}]}`."""
        await trio.lowlevel.checkpoint()
        return {"mcpServers": [server.to_dict() for server in self.host.servers.values()]}

    async def get_context_usage(self) -> dict[str, Any]:
        """Estimate how much of the model's context window the next request will take.

        Returns:
            A dict with `totalTokens`, `maxTokens`, `percentage`, `categories` (the tokens of the
            system prompt, the tools and the messages), `mcpTools` (those of each loaded tool),
            `model`, `isAutoCompactEnabled` and `autoCompactThreshold`.
        """
        await trio.lowlevel.checkpoint()
        return await context_usage(self._session.conversation)

    async def get_transcript(self) -> list[dict[str, Any]]:
        """Return a copy of the conversation's entries as JSON, from its last compaction on."""
        await trio.lowlevel.checkpoint()
        entries = self._session.conversation.transcript.entries
        # A compaction's entry holds copies of the entries that it kept, so those are not repeated.
        kept = len(entries[0].get("kept", ())) if entries else 0
        return list(map(as_json, entries[:1] + entries[1 + kept :]))

    async def get_server_info(self) -> dict[str, Any]:
        """Return no slash commands and one output style, for `claude_agent_sdk` programs."""
        await trio.lowlevel.checkpoint()
        self._session.conversation.toolset.fleet.check_open()
        return {"commands": [], "output_style": "default", "available_output_styles": ["default"]}

    async def reconnect_mcp_server(self, server_name: str) -> None:
        """Start a server afresh, and wait until it has connected.

        Args:
            server_name: The server's name in the configuration.

        Raises:
            CallError: The server did not connect.
            UnknownNameError: There is no such server.
        """
        status = await self.host.reconnect(server_name)
        if status.status != "connected":
            message = f"server {server_name!r} did not connect: {status.error}"
            raise CallError(message, server=server_name, may_have_run=False, failure=status.failure)

    async def toggle_mcp_server(self, server_name: str, enabled: bool) -> None:
        """Enable a server, or disable it and withdraw its tools.

        Args:
            server_name: The server's name in the configuration.
            enabled: Whether the server should run.

        Raises:
            UnknownNameError: There is no such server.
        """
        await self.host.set_enabled(server_name, enabled)


@attrs.define(eq=False, repr=False)
class _ConnectedState:
    """The state of a connected client: its conversation and its queue of prompts."""

    conversation: Conversation
    delegation: Delegation
    handoff: Handoff = attrs.field(factory=Handoff)
    # The first run is under way, and the others wait for it.
    runs: collections.deque[Run] = attrs.field(factory=collections.deque)
    _idle: trio.lowlevel.ParkingLot = attrs.field(factory=trio.lowlevel.ParkingLot)
    _has_had_prompt: bool = False
    # Whether the stream that `connect` was given may still bring a prompt.
    _expects_prompts: bool = False

    def submit(self, prompt: UserPrompt | None, *, may_join: bool = False) -> None:
        """Queue a prompt, or with `None` a new decision on the deferred call.

        With `may_join`, the prompt is also offered to the run that is under way. It stays in the
        queue in case that run has no next turn.
        """
        if len(self.runs) >= MAX_QUEUED_PROMPTS:
            raise HostError(f"{MAX_QUEUED_PROMPTS} prompts are waiting; receive their responses")
        run, self._has_had_prompt = Run(self.conversation, prompt), True
        if may_join and self.runs:
            self.runs[0].steer(run)
        self.runs.append(run)
        self._idle.unpark()

    def take_up_waiting(self) -> None:
        """Decide again on a resumed conversation's deferred call, if no prompt has come or may.

        The application has not asked for this, so nothing happens when no call is waiting. An empty
        stream given to `query` does ask, and gets the error `nothing_deferred` then.
        """
        is_unused = not (self._has_had_prompt or self._expects_prompts)
        if is_unused and self.conversation.transcript.waiting:
            self.submit(None)

    async def feed(
        self,
        prompts: AsyncIterable[object],
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Queue each prompt of the stream that `connect` was given."""
        self._expects_prompts = True
        task_status.started()
        try:
            async for prompt in prompts:
                self.submit(read_prompt(prompt))
        except Exception as error:
            self.handoff.post(error)
        else:
            self._expects_prompts = False
            self.take_up_waiting()

    async def work(self) -> None:
        """Run the queued prompts in order, each with the context variables of its sender."""
        while True:
            while not self.runs:
                await self._idle.park()
            with values_of(self.runs[0].context):
                result = await self.runs[0].to_result(self.handoff.emit)
            self.runs.popleft()
            self.runs = collections.deque(run for run in self.runs if not run.has_joined)
            await self.handoff.emit(result)


@attrs.define(eq=False, repr=False)
class _MessageIterator:
    """The iterator of `receive_response` and `receive_messages`."""

    _session: _ConnectedState
    _one_response: bool
    _over: bool = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        self._session.take_up_waiting()
        message = None if self._over else await self._session.handoff.take()
        if message is None:
            raise StopAsyncIteration
        self._over = self._one_response and isinstance(message, ResultMessage)
        return message

    async def aclose(self) -> None:
        """End this iterator. The prompt goes on, and another iterator gets its other messages."""
        self._over = True
        await trio.lowlevel.checkpoint_if_cancelled()


ClaudeSDKClient = AgentClient
"""Another name for `AgentClient`, for programs that were written for `claude_agent_sdk`."""
