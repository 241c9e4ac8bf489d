"""`AgentClient`: a conversation of many prompts, over servers that stay up."""

import collections
import contextlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import Annotated, Any, Self

import attrs
import trio

from .._concurrency import hidden_nursery, require_trio, values_of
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
    """Use it as `async with`. It runs its own servers, unless it is given a `host`."""

    def __init__(self, options: AgentOptions | None = None, *, host: Host | None = None) -> None:
        self.options = options or AgentOptions()
        self._shared_host = host
        self._block: contextlib.AbstractAsyncContextManager[None] | None = None
        self._open: _Session | None = None

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        block, self._block = self._block, None
        return await block.__aexit__(*exc_info) if block else None

    async def connect(self, prompt: Prompt | None = None) -> None:
        """Enter without `async with`. The same task must `disconnect`, in the same cancel scope."""
        require_trio()
        if self._block:
            raise HostError("the client is already connected")
        block = self._connected(prompt)
        await block.__aenter__()
        self._block = block

    async def disconnect(self) -> None:
        """Stop the conversation and its servers."""
        await self.__aexit__(None, None, None)

    @contextlib.asynccontextmanager
    async def _connected(self, prompt: Prompt | None) -> AsyncIterator[None]:
        opening = open_conversation(snapshot(self.options), self._shared_host)
        async with opening as (conversation, delegation), hidden_nursery() as nursery:
            session = self._open = _Session(conversation, delegation)
            try:
                nursery.start_soon(session.work, name="AgentClient")
                if isinstance(prompt, AsyncIterable):
                    # The stream may wait for a reply, which nobody can receive until we return.
                    await nursery.start(session.feed, prompt)
                elif prompt is not None:
                    await self.query(prompt)
                yield
            finally:
                self._open = None
                session.handoff.close()
            nursery.cancel_scope.cancel()

    @property
    def _session(self) -> "_Session":
        if self._open is None:
            raise ClosedError("the client is not connected; use `async with AgentClient(...)`")
        return self._open

    @property
    def host(self) -> Host:
        """The host that has this conversation's servers."""
        return self._session.conversation.host

    async def query(self, prompt: Prompt, session_id: str = "default") -> None:
        """Queue a prompt. It proceeds as its messages are received.

        If a prompt is calling tools, the message joins that prompt's next turn instead. An empty
        stream decides again on the call that was deferred.

        As in claude_agent_sdk, `session_id` does not choose a conversation: a client has one.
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
        """The messages up to and including the next `ResultMessage`."""
        return _Messages(self._session, one_response=True)

    def receive_messages(self) -> AsyncIterator[Message]:
        """Every message, until the client disconnects."""
        return _Messages(self._session, one_response=False)

    async def interrupt(self) -> None:
        """End the prompt that is under way with an error result. The conversation can go on."""
        if self._session.runs:
            self._session.runs[0].interrupt()
        await trio.lowlevel.checkpoint()

    async def stop_task(self, task_id: str) -> None:
        """Stop the subagent of a `TaskStartedMessage`. Its call fails, and the prompt goes on."""
        self._session.delegation.stop(task_id)
        await trio.lowlevel.checkpoint()

    async def set_model(self, model: Annotated[str | Model | None, Holds.OBJECT] = None) -> None:
        """Use another model from the next turn on."""
        await trio.lowlevel.checkpoint()
        await self._session.conversation.set_model(model)

    async def set_permission_mode(self, mode: PermissionMode) -> None:
        """Judge later calls under `mode`."""
        check_mode(mode)
        self._session.conversation.set_permission_mode(mode)
        await trio.lowlevel.checkpoint()

    async def get_mcp_status(self) -> dict[str, Any]:
        """`{"mcpServers": [{"name", "status", ...}]}`, as of now."""
        await trio.lowlevel.checkpoint()
        return {"mcpServers": [server.to_dict() for server in self.host.servers.values()]}

    async def get_context_usage(self) -> dict[str, Any]:
        """`{"totalTokens", "maxTokens", "percentage", "categories", ...}` of the next request."""
        await trio.lowlevel.checkpoint()
        return await context_usage(self._session.conversation)

    async def get_transcript(self) -> list[dict[str, Any]]:
        """A copy of the conversation's entries, as JSON, from its last compaction on."""
        await trio.lowlevel.checkpoint()
        entries = self._session.conversation.transcript.entries
        kept = len(entries[0].get("kept", ())) if entries else 0  # They are inside the first.
        return list(map(as_json, entries[:1] + entries[1 + kept :]))

    async def get_server_info(self) -> dict[str, Any]:
        """For claude_agent_sdk programs, which ask for slash commands and styles. We have none."""
        await trio.lowlevel.checkpoint()
        self._session.conversation.toolset.fleet.check_open()
        return {"commands": [], "output_style": "default", "available_output_styles": ["default"]}

    async def reconnect_mcp_server(self, server_name: str) -> None:
        """Start a server afresh. Raises `CallError` if it does not connect."""
        status = await self.host.reconnect(server_name)
        if status.status != "connected":
            message = f"server {server_name!r} did not connect: {status.error}"
            raise CallError(message, server=server_name, may_have_run=False, failure=status.failure)

    async def toggle_mcp_server(self, server_name: str, enabled: bool) -> None:
        """Enable or disable a server."""
        await self.host.set_enabled(server_name, enabled)


@attrs.define
class _Session:
    conversation: Conversation
    delegation: Delegation
    handoff: Handoff = attrs.field(factory=Handoff)
    runs: collections.deque[Run] = attrs.field(factory=collections.deque)
    _idle: trio.lowlevel.ParkingLot = attrs.field(factory=trio.lowlevel.ParkingLot)
    _has_had_prompt: bool = False
    _expects_prompts: bool = False  # The stream that `connect` was given has not ended cleanly.

    def submit(self, prompt: UserPrompt | None, *, may_join: bool = False) -> None:
        if len(self.runs) >= MAX_QUEUED_PROMPTS:
            raise HostError(f"{MAX_QUEUED_PROMPTS} prompts are waiting; receive their responses")
        run, self._has_had_prompt = Run(self.conversation, prompt), True
        if may_join and self.runs:
            self.runs[0].steer(run)
        self.runs.append(run)
        self._idle.unpark()

    def take_up_waiting(self) -> None:
        """A resumed client that is read before it has a prompt decides on its waiting call."""
        is_unused = not (self._has_had_prompt or self._expects_prompts)
        if is_unused and self.conversation.transcript.waiting:
            self.submit(None)

    async def feed(
        self,
        prompts: AsyncIterable[object],
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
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
        while True:
            while not self.runs:
                await self._idle.park()
            with values_of(self.runs[0].context):
                result = await self.runs[0].to_result(self.handoff.emit)
            self.runs.popleft()
            self.runs = collections.deque(run for run in self.runs if not run.has_joined)
            await self.handoff.emit(result)


@attrs.define
class _Messages:
    _session: _Session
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
