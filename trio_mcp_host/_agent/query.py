"""This module has `query()`, which runs the agent and gives its messages as an async iterator.

The agent needs a task of its own, because it opens nurseries and a generator must not yield inside
a nursery. `_Producer` is that task, and `Query` is the iterator that takes its messages. Under
`async with`, the task runs in an ordinary nursery. A bare `async for` has no block in which to open
a nursery, so there the task is a Trio system task, which `Query` stops when the reader is
cancelled, closes the iterator or drops it.
"""

import contextlib
import contextvars
import weakref
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, Self

import attrs
import trio

from .._concurrency import closing_after_errors, hidden_nursery, require_trio
from .._errors import ResultError
from .._facade.host import Host
from .._records import snapshot
from .conversation import Conversation
from .handoff import Handoff
from .messages import Message, ResultMessage
from .opening import open_conversation
from .options import AgentOptions
from .prompts import Prompt, UserPrompt, read_prompt
from .run import Run

# Seconds that a cancelled reader waits for the query's task. A host stops in 0.25 s, so only a
# shield in the application's own code can take this long.
STOP_LIMIT = 1.0


def query(
    *, prompt: Prompt, options: AgentOptions | None = None, host: Host | None = None
) -> "Query":
    """Run the agent on a prompt, and iterate over the messages that result.

    The messages are an `init` `SystemMessage`, then an `AssistantMessage` for each reply of the
    model and a `UserMessage` with the results of its calls, and last a `ResultMessage`. The agent
    goes on only when you ask for the next message, so no tool is called after a `break`.

    Prefer `async with`: when the block ends, the query's servers and tasks are gone. A bare `async
    for` also works, with these differences:

    - The query stops when the reader is cancelled while it waits for a message, or when the
      iterator is dropped or closed with `aclose()`. After a `break` that takes up to 0.25 s. If you
      keep a reference to an unfinished query, its servers stay up.
    - A bare loop cannot tell an exception in its body from `break`, so the servers get no time to
      save their work.
    - The servers are stopped before the result is yielded, so a server that is slow to exit delays
      that message.

    Args:
        prompt: Text, or an async iterable of `{"message": {"role": "user", "content": ...}}`, where
            the content is text or a list of Messages API blocks. Each prompt of a stream gets its
            own `ResultMessage`. With the option `resume`, an empty stream decides again on the call
            that was deferred.
        options: The model, the servers and the rules. They are copied now, so later changes to them
            do not reach this query.
        host: An open host whose servers to use. Without one, the query starts its own servers and
            stops them again.

    Returns:
        An async iterator of `Message`, which is also an async context manager. It runs once.

    Raises:
        ConfigError: The prompt or an option cannot be used. The options are checked when the query
            starts, before any server does.
        SessionStoreError: The conversation to resume cannot be found or read.
        ResultError: The last result was an error. The iterator raises this after it has yielded
            that result.

    Example:
        options = AgentOptions(allowed_tools=["mcp__db__query"])
        async with query(prompt="How many orders came today?", options=options) as messages:
            async for message in messages:
                if isinstance(message, ResultMessage):
                    print(message.result)
    """
    return Query(_Producer(prompt, snapshot(options or AgentOptions()), host))


class _Producer:
    """The task that runs a query's prompts and hands each message to the reader.

    It holds no reference to the `Query`, so that dropping the `Query` can stop it.

    There are two ways to stop it. Cancelling `_prompts_scope` ends the prompt and leaves the
    servers a normal close. Cancelling `_whole_scope` also cuts that close short.
    """

    def __init__(self, prompt: Prompt, options: AgentOptions, host: Host | None) -> None:
        self.handoff = Handoff()
        self.done = trio.Event()
        self.error: BaseException | None = None
        self._prompt = prompt if isinstance(prompt, AsyncIterable) else read_prompt(prompt)
        self._options = options
        self._host = host
        self._whole_scope = trio.CancelScope()
        self._prompts_scope = trio.CancelScope()
        # The last result, or `None` while a prompt is under way.
        self._result: ResultMessage | None = None
        # Whether the conversation has opened. Until then no server has work to save.
        self._has_begun = False

    def stop(self, *, hurry: bool = False) -> None:
        """Stop the query. If it has its result and there is no `hurry`, servers close normally."""
        (self._prompts_scope if self._result and not hurry else self._whole_scope).cancel()

    async def close(self) -> None:
        """End any prompt that is under way, and give the servers a normal close."""
        (self._prompts_scope if self._has_begun else self._whole_scope).cancel()
        await self.done.wait()

    @trio.lowlevel.disable_ki_protection
    async def run(self, *, scoped: bool) -> None:
        """Run the whole query. `scoped` says whether the reader is inside `async with`."""
        try:
            with self._whole_scope:
                async with open_conversation(self._options, self._host) as (conversation, _):
                    self._has_begun = True
                    with self._prompts_scope:
                        await self._converse(conversation, scoped)
                if self._result and not scoped and isinstance(self._prompt, UserPrompt):
                    # After a bare `break`, a program may exit without waiting for this task. So the
                    # result is handed over only now that the servers have stopped.
                    self.handoff.post(self._result)
                if self._result and self._result.is_error:
                    data = attrs.asdict(self._result, recurse=False)
                    self.error = ResultError("; ".join(data["errors"]), data)
        except trio.Cancelled:
            raise
        except BaseException as error:  # A system task must not raise, so the reader raises it.
            self.error = error
        finally:
            self.handoff.close()
            self.done.set()

    async def _converse(self, conversation: Conversation, scoped: bool) -> None:
        if isinstance(self._prompt, UserPrompt):
            self._result = await Run(conversation, self._prompt).to_result(self.handoff.emit)
            if scoped:
                self.handoff.post(self._result)
            return
        async for prompt in self._prompt:
            await self._answer(Run(conversation, read_prompt(prompt)))
        if self._result is None and conversation.transcript.entries:
            # The stream was empty: decide on the deferred call.
            await self._answer(Run(conversation, None))

    async def _answer(self, run: Run) -> None:
        self._result = None
        self._result = await run.to_result(self.handoff.emit)
        await self.handoff.emit(self._result)


class Query:
    """The async iterator and async context manager that `query` returns."""

    def __init__(self, producer: _Producer) -> None:
        self._producer = producer
        self._started = False
        self._block: contextlib.AbstractAsyncContextManager[None] | None = None

    async def __aenter__(self) -> Self:
        require_trio()
        if self._started:
            raise RuntimeError("a query runs once; call query() again")
        self._started = True
        self._block = _scoped(self._producer)
        await self._block.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        assert self._block
        return await self._block.__aexit__(*exc_info)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if not self._started:
            require_trio()
            self._start_bare()
        try:
            message = await self._producer.handoff.take()
        except BaseException:
            if self._block is None:
                await self._hurry()
            raise
        if message is not None:
            return message
        error, self._producer.error = self._producer.error, None
        raise error or StopAsyncIteration

    async def aclose(self) -> None:
        """Stop the query, and wait until it is gone."""
        if not self._started:
            self._started = True
            self._producer.handoff.close()
            self._producer.done.set()
        self._producer.stop()
        try:
            await self._producer.done.wait()
        except BaseException:
            await self._hurry()
            raise

    @trio.lowlevel.enable_ki_protection
    def _start_bare(self) -> None:
        # A bare `async for` gives us no block in which to open a nursery. So this object owns a
        # system task, and stops that task when the reader is cancelled or drops this object.
        self._started = True
        producer = self._producer
        trio.lowlevel.spawn_system_task(
            lambda: producer.run(scoped=False), name="query", context=contextvars.copy_context()
        )
        token = trio.lowlevel.current_trio_token()
        weakref.finalize(self, _stop_soon, token, producer).atexit = False

    async def _hurry(self) -> None:
        """Stop the query at once and wait for its task, even if the caller has been cancelled."""
        self._producer.stop(hurry=True)
        with trio.move_on_after(STOP_LIMIT, shield=True):
            await self._producer.done.wait()


def _stop_soon(token: trio.lowlevel.TrioToken, producer: _Producer) -> None:
    # The garbage collector may call this in any thread.
    with contextlib.suppress(trio.RunFinishedError):
        token.run_sync_soon(producer.stop)


@contextlib.asynccontextmanager
async def _scoped(producer: _Producer) -> AsyncIterator[None]:
    """Run the query in a nursery, for the length of an `async with` block."""
    async with hidden_nursery() as nursery:
        nursery.start_soon(lambda: producer.run(scoped=True), name="query")
        async with closing_after_errors(producer.close):
            yield
        producer.stop()
    # The reader left the block without asking for another message. It has seen an error result for
    # itself, but any other error has yet to be raised.
    if producer.error and not isinstance(producer.error, ResultError):
        raise producer.error
