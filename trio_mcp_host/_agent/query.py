"""`query()`: one prompt, as an iterator that works bare and as `async with`."""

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

STOP_LIMIT = 1.0  # A host stops in 0.25 s. Only the application's own shields could take longer.


def query(
    *, prompt: Prompt, options: AgentOptions | None = None, host: Host | None = None
) -> "Query":
    """Run the agent on `prompt`: `init`, the model's and the tools' messages, then the result.

    With `resume`, an empty stream of prompts decides again on the call that was deferred.

    Without `host`, the query starts its own servers and stops them again. After an error result it
    raises `ResultError`. Under `async with`, everything is gone when the block ends; after a
    `break` from a bare `async for`, that follows within 0.25 s. A bare loop cannot tell an
    exception in its body from `break`, so use `async with` if a server needs time to save its work.
    """
    return Query(_Producer(prompt, snapshot(options or AgentOptions()), host))


class _Producer:
    """The query's task. It holds no reference to the `Query`, so that one can be dropped."""

    def __init__(self, prompt: Prompt, options: AgentOptions, host: Host | None) -> None:
        self.handoff = Handoff()
        self.done = trio.Event()
        self.error: BaseException | None = None
        self._prompt = prompt if isinstance(prompt, AsyncIterable) else read_prompt(prompt)
        self._options = options
        self._host = host
        self._whole_scope = trio.CancelScope()
        self._prompts_scope = trio.CancelScope()
        self._result: ResultMessage | None = None  # Set while no prompt is under way.
        self._has_begun = False  # Before that, no server has been given any work.

    def stop(self, *, hurry: bool = False) -> None:
        """Once there is a result, the servers may take their time."""
        (self._prompts_scope if self._result and not hurry else self._whole_scope).cancel()

    async def close(self) -> None:
        """End any prompt that is under way, and give the servers a normal close."""
        (self._prompts_scope if self._has_begun else self._whole_scope).cancel()
        await self.done.wait()

    @trio.lowlevel.disable_ki_protection
    async def run(self, *, scoped: bool) -> None:
        try:
            with self._whole_scope:
                async with open_conversation(self._options, self._host) as (conversation, _):
                    self._has_begun = True
                    with self._prompts_scope:
                        await self._converse(conversation, scoped)
                if self._result and not scoped and isinstance(self._prompt, UserPrompt):
                    # Nothing can make a program wait after a bare `break`, so the servers have
                    # left before it sees the result.
                    self.handoff.post(self._result)
                if self._result and self._result.is_error:
                    data = attrs.asdict(self._result, recurse=False)
                    self.error = ResultError("; ".join(data["errors"]), data)
        except trio.Cancelled:
            raise
        except BaseException as error:  # For the consumer: a system task must not raise.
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
            await self._answer(Run(conversation, None))  # An empty stream on a resume.

    async def _answer(self, run: Run) -> None:
        self._result = None
        self._result = await run.to_result(self.handoff.emit)
        await self.handoff.emit(self._result)


class Query:
    """What `query` returns."""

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
        # A bare `async for` has no scope to lend us. So this object owns a system task instead:
        # it stops the task when it is cancelled, and when it is dropped.
        self._started = True
        producer = self._producer
        trio.lowlevel.spawn_system_task(
            lambda: producer.run(scoped=False), name="query", context=contextvars.copy_context()
        )
        token = trio.lowlevel.current_trio_token()
        weakref.finalize(self, _stop_soon, token, producer).atexit = False

    async def _hurry(self) -> None:
        self._producer.stop(hurry=True)
        with trio.move_on_after(STOP_LIMIT, shield=True):
            await self._producer.done.wait()


def _stop_soon(token: trio.lowlevel.TrioToken, producer: _Producer) -> None:
    with contextlib.suppress(trio.RunFinishedError):  # Collection can happen in any thread.
        token.run_sync_soon(producer.stop)


@contextlib.asynccontextmanager
async def _scoped(producer: _Producer) -> AsyncIterator[None]:
    async with hidden_nursery() as nursery:
        nursery.start_soon(lambda: producer.run(scoped=True), name="query")
        async with closing_after_errors(producer.close):
            yield
        producer.stop()
    # The consumer left without asking again. It has seen the result, but not an error behind it.
    if producer.error and not isinstance(producer.error, ResultError):
        raise producer.error
