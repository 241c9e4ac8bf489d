"""The process that runs one program. All use of `pydantic_monty` is here.

Its asynchronous classes need asyncio, so we drive the blocking ones. Each step runs the program
in a thread until all of its tasks wait for the host. Between steps it needs no thread.
"""

import contextlib
import json
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import pydantic_monty as monty
import trio

from .._concurrency import off_loop
from .._json import to_utf8
from .._transports.platform import REAP_TIMEOUT, Guard, kill
from . import gaps, library, prelude
from .limits import CodeLimits
from .rewrite import rewritten
from .steps import AwaitResult, Ended, ProgramCall, Sleep, Waiting

T = TypeVar("T")

PAUSES_PER_CALL = 20  # A call takes two. The rest are for sleeps, imports and undefined names.
MIN_PAUSES = 1000

_PRELUDE = f"{prelude.SOURCE}\n{gaps.SOURCE}"
_PROGRAM = "<python-input-1>"  # The file name of a session's second feed.
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
_first_user: int | None = None  # The id of the process that started the library's threads.


@contextlib.asynccontextmanager
async def open_worker(limits: CodeLimits, guard: Guard) -> AsyncIterator["Worker"]:
    """Each program gets a new process, so that nothing of one user's can reach another."""
    worker = Worker(limits, guard)
    try:
        yield worker
    finally:
        await worker.aclose()


class Worker:
    def __init__(self, limits: CodeLimits, guard: Guard) -> None:
        self.printed: list[str] = []
        self._limits = limits
        self._guard = guard
        self._room = limits.output
        self._code = ""
        self._awaits_at: monty.SourceRange | None = None
        self._calls = 0
        self._unanswered: dict[int, int] = {}  # The size of each request that the host holds.
        self._held = 0  # Their sum.
        self._pid: int | None = None
        self._session: monty.MontySession
        self._paused: monty.FutureSnapshot | _Blocked
        self._opened = contextlib.ExitStack()
        self._watched = contextlib.AsyncExitStack()
        self._is_closed = False
        self._busy = threading.Lock()  # Held by the thread of a step, which may be abandoned.
        self._threads = trio.CapacityLimiter(2)  # For a step and the close. Not Trio's shared one.

    async def start(self, code: str, search_name: str) -> Waiting | Ended:
        if failure := await self._in_thread(self._spawn):
            return failure
        assert self._pid
        await self._watched.enter_async_context(self._guard.watching(self._pid))
        return await self._in_thread(partial(self._feed, code, search_name))

    async def resume(self, answers: Mapping[int, AwaitResult]) -> Waiting | Ended:
        return await self._in_thread(partial(self._answer, answers))

    async def aclose(self) -> None:
        self._is_closed = True
        if self._busy.locked():
            self._kill()
        self._pid = None

        def close() -> None:
            with self._busy, contextlib.suppress(monty.MontyError):
                self._opened.close()

        with trio.move_on_after(REAP_TIMEOUT, shield=True):
            async with self._watched:
                await off_loop(close, abandon_on_cancel=True, limiter=self._threads)

    def _kill(self) -> None:
        """Only during a step: the step is what reaps a dead worker, and frees its number."""
        if pid := self._pid:
            kill(pid)

    async def _in_thread(self, step: Callable[[], T]) -> T | Ended:
        def run() -> T | Ended:
            with self._busy:
                try:
                    return Ended("It was cancelled.") if self._is_closed else step()
                except monty.MontyError as error:
                    self._pid = None
                    return self._failure(error)
                except (ValueError, TypeError, RuntimeError, OverflowError) as error:
                    return Ended(f"A value could not be passed to or from it: {error}")

        return await off_loop(run, abandon_on_cancel=True, limiter=self._threads)

    # All below runs in the step's thread.

    def _spawn(self) -> Ended | None:
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():  # Those threads are gone, so the library would hang.
            return Ended("No program can run in a fork of a process that has already run one.")
        limits = self._limits
        inner: monty.ResourceLimits = {
            "max_feed_duration_secs": limits.run_time,
            "max_memory": limits.memory,
            "max_suspensions": max(limits.calls * PAUSES_PER_CALL, MIN_PAUSES),
        }
        try:
            pool = self._opened.enter_context(monty.Monty(min_processes=0, max_processes=1))
            checkout = pool.checkout(limits=inner, os_policy={"sleep": "call_host"})
            self._session = self._opened.enter_context(checkout)
        except (OSError, RuntimeError) as error:
            return Ended(f"Its worker could not be started: {error}")
        self._pid = self._session.worker_pid
        return None

    def _feed(self, code: str, search_name: str) -> Waiting | Ended:
        self._session.feed_run(
            _PRELUDE, inputs={prelude.SEARCH_NAME: search_name}, os=_library_file
        )
        try:
            code = self._code = rewritten(to_utf8(code).decode())
        except SyntaxError as error:
            return Ended(f"SyntaxError: {error.msg}", error.lineno)
        return self._run(
            self._session.feed_start(code, print_callback=self._print, os=_library_file)
        )

    def _answer(self, answers: Mapping[int, AwaitResult]) -> Waiting | Ended:
        self._held -= sum(self._unanswered.pop(id, 0) for id in answers)
        return self._run(self._paused.resume({id: _settled(a) for id, a in answers.items()}))

    def _run(self, state: monty.SyncSnapshot) -> Waiting | Ended:
        """Go on until the program ends, or can do nothing more without an answer."""
        asked: list[ProgramCall | Sleep] = []
        while not isinstance(state, monty.MontyComplete):
            if isinstance(state, monty.FutureSnapshot):
                self._paused, self._awaits_at = state, state.position
                return Waiting(asked, set(state.pending_call_ids))
            if isinstance(state, monty.NameLookupSnapshot):
                state = state.resume()
                continue
            id = state.call_id
            match state.function_name, state.is_os_function, state.args:
                case prelude.REQUEST, False, (str(name), str(arguments)):
                    if excess := self._admit(request := ProgramCall(id, name, arguments)):
                        return Ended(excess)
                    asked.append(request)
                    state = state.resume({"future": ...})
                case prelude.REQUEST, False, _:
                    state = state.resume({"exception": TypeError("a tool's name must be a str")})
                case "asyncio.sleep", True, (float(seconds), *_):
                    asked.append(Sleep(id, seconds))
                    state = state.resume({"future": ...})
                case "time.sleep", True, (float(seconds), *_):
                    self._paused = _Blocked(state)
                    return Waiting([*asked, Sleep(id, seconds)], {id}, is_blocked=True)
                case "import", True, _:  # The only use that is made of `_library_file`.
                    state = state.resume_auto()
                case _, True, _:
                    state = state.resume_not_handled()
                case name, _, _:
                    state = state.resume({"exception": NameError(f"name {name!r} is not defined")})
        return self._finish(state, len([a for a in asked if isinstance(a, ProgramCall)]))

    def _admit(self, request: ProgramCall) -> str | None:
        """Count a call, and say if it passes a limit. Then none of its `gather` has begun."""
        self._calls += 1
        self._unanswered[request.id] = len(request.name) + len(request.arguments)
        self._held += self._unanswered[request.id]
        if self._calls > (limit := self._limits.calls):
            return f"It asked for more than the limit of {limit} calls. Split the work."
        return self._too_large() if self._held > self._limits.memory else None

    def _too_large(self) -> str:
        return f"MemoryError: the limit is {self._limits.memory} bytes. Work on smaller parts."

    def _finish(self, state: monty.MontyComplete, unsent: int) -> Ended:
        if self._room < 0:
            return self._flooded()
        with contextlib.suppress(monty.MontyError, TypeError):  # The program may have changed it.
            unsent += self._session.feed_run(prelude.UNAWAITED)
        try:
            if (value := state.output) is not None:
                if self.printed and not self.printed[-1].endswith("\n"):
                    self.printed.append("\n")
                for piece in [value] if isinstance(value, str) else _pieces(value):
                    if self._is_closed or not self._keep(piece):
                        return self._flooded()
        except (RecursionError, ValueError, TypeError):
            return Ended("It ran to its end, but its last value is too deep or too large to show.")
        return Ended(unawaited=unsent)

    def _print(self, stream: str, text: str) -> None:
        if self._room >= 0 and not self._keep(text):
            self._kill()  # An exception from here would not stop the program.

    def _keep(self, text: str) -> bool:
        """Add to the output, and say whether all of it fitted."""
        data = text[: self._room + 1].encode()
        self.printed.append(data[: self._room].decode(errors="ignore"))
        self._room -= len(data)
        return self._room >= 0

    def _flooded(self) -> Ended:
        limit = self._limits.output
        return Ended(f"Its output passed the limit of {limit} bytes. Print a summary instead.")

    def _line_of_await(self) -> int | None:
        """An error from a call in `gather` has no frame in the program."""
        if (place := self._awaits_at) and place.filename == _PROGRAM:
            return self._code.encode().count(b"\n", 0, place.start) + 1
        return None

    def _failure(self, error: monty.MontyError) -> Ended:
        if self._room < 0:
            return self._flooded()
        limits, text = self._limits, str(error)
        too_slow = f"It computed for more than the limit of {limits.run_time:g} s."
        if isinstance(error, monty.MontyCrashedError):
            return Ended(too_slow if error.timed_out else f"Its worker died ({text}).")
        line = None
        if isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
            lines = [frame.line for frame in error.traceback() if frame.filename == _PROGRAM]
            line = lines[-1] if lines else self._line_of_await() if error.traceback() else None
            text = error.display("type-msg")
        if text.startswith("TimeoutError: feed time limit"):
            text = too_slow
        elif text.startswith("MemoryError"):
            text = self._too_large()
        elif text.startswith("RuntimeError: suspension limit"):
            text = "It slept or waited too many times."
        return Ended(text, line)


class _Blocked(NamedTuple):
    """A program in `time.sleep`, which is resumed like one that awaits."""

    state: monty.FunctionSnapshot

    def resume(self, results: dict[int, monty.ExternalSettledResult]) -> monty.SyncSnapshot:
        return self.state.resume(results[self.state.call_id])


def _library_file(*, name: str, args: tuple[Any, ...], **_: object) -> object:
    """The source of a module that is being imported. No real file is ever read."""
    source = library.FILES.get(str(args[0])) if name == "Path.read_text" else None
    return monty.NOT_HANDLED if source is None else source


def _settled(answer: AwaitResult) -> monty.ExternalSettledResult:
    if isinstance(answer, Exception):
        return {"exception": type(answer)(_as_utf8(str(answer)))}
    try:
        _to_json(answer).encode()
    except UnicodeEncodeError:
        answer = _as_utf8(answer)
    return {"return_value": answer}


def _as_utf8(value: object) -> object:
    """The worker's strings cannot hold half of a surrogate pair, as no request of ours can."""
    if isinstance(value, dict):
        return {_as_utf8(key): _as_utf8(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_utf8(inner) for inner in value]
    return to_utf8(value).decode() if isinstance(value, str) else value


def _pieces(value: Any) -> Iterator[str]:
    """A value as JSON, as far as it has that form. A small value can share parts without end."""
    if isinstance(value, monty.MontyClassProxy):
        value = value.attributes
    if isinstance(value, dict):
        yield "{"
        for number, (key, inner) in enumerate(value.items()):
            yield ", " * bool(number)
            yield from _pieces(str(key) if type(key) is int else key)
            yield ": "
            yield from _pieces(inner)
        yield "}"
    elif isinstance(value, list | tuple | set | frozenset):
        yield "["
        for number, inner in enumerate(value):
            yield ", " * bool(number)
            yield from _pieces(inner)
        yield "]"
    else:
        yield _to_json(value)
