"""Drives the process that runs one program. This is the only module that uses `pydantic_monty`.

That library's asynchronous classes need asyncio, so its blocking classes are used in a thread. Each
step runs the program until all of its tasks wait for the host. No thread is held between steps.

A cancellation abandons the step's thread and kills the process, which makes the step return. Under
`MockClock`, steps run on the event loop and take no time.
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

# The interpreter limits how often a program pauses for the host. A call takes two pauses, and the
# rest are for sleeps, imports and undefined names.
PAUSES_PER_CALL = 20
MIN_PAUSES = 1000

_PRELUDE = f"{prelude.SOURCE}\n{gaps.SOURCE}"
_PROGRAM = "<python-input-1>"  # The program's file name in tracebacks. Input 0 is the prelude.
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
_library_pid: int | None = None  # The id of the process that started the library's threads.


@contextlib.asynccontextmanager
async def open_worker(limits: CodeLimits, guard: Guard) -> AsyncIterator["Worker"]:
    """Make a worker for one program. No process is reused, so no data passes between users."""
    worker = Worker(limits, guard)
    try:
        yield worker
    finally:
        await worker.aclose()


class Worker:
    """One interpreter process. Call `start`, and then `resume` until a step returns `Ended`.

    `printed` collects the program's output, followed by the value of its last expression.
    """

    def __init__(self, limits: CodeLimits, guard: Guard) -> None:
        self.printed: list[str] = []
        self._limits = limits
        self._guard = guard
        self._room = limits.output
        self._code = ""
        self._awaits_at: monty.SourceRange | None = None
        self._calls = 0
        self._unanswered: dict[int, int] = {}  # The size of each unanswered call, by id.
        self._held = 0  # The sum of those sizes.
        self._pid: int | None = None
        self._session: monty.MontySession
        self._paused: monty.FutureSnapshot | _Blocked
        self._opened = contextlib.ExitStack()
        self._watched = contextlib.AsyncExitStack()
        self._is_closed = False
        self._busy = threading.Lock()  # Held by the thread of a step, which may be abandoned.
        # One thread for a step and one for `aclose`. Trio's shared limiter is left to the
        # application.
        self._threads = trio.CapacityLimiter(2)

    async def start(self, code: str, search_name: str) -> Waiting | Ended:
        """Start the process, register it with the guard, and run the program's first step."""
        if failure := await self._in_thread(self._spawn):
            return failure
        assert self._pid
        await self._watched.enter_async_context(self._guard.watching(self._pid))
        return await self._in_thread(partial(self._feed, code, search_name))

    async def resume(self, answers: Mapping[int, AwaitResult]) -> Waiting | Ended:
        """Give the program these answers, and run its next step."""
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
        """Kill the process. Call this only during a step.

        A step reaps a dead process, after which the pid may belong to another process.
        """
        if pid := self._pid:
            kill(pid)

    async def _in_thread(self, step: Callable[[], T]) -> T | Ended:
        """Run a step in a thread, and turn the interpreter's errors into `Ended`."""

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

    # The methods below run in the step's thread.

    def _spawn(self) -> Ended | None:
        """Start the worker process. Returns why the program has ended if it cannot start."""
        global _library_pid
        _library_pid = _library_pid or os.getpid()
        # A fork does not copy the library's threads, so the library would hang.
        if _library_pid != os.getpid():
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
        """Run the prelude, and then the program up to its first wait."""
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
                case "import", True, _:  # Only an import may read from `_library_file`.
                    state = state.resume_auto()
                case _, True, _:
                    state = state.resume_not_handled()
                case name, _, _:
                    state = state.resume({"exception": NameError(f"name {name!r} is not defined")})
        return self._finish(state, len([a for a in asked if isinstance(a, ProgramCall)]))

    def _admit(self, request: ProgramCall) -> str | None:
        """Count a call, and return a failure message if it passes a limit.

        This runs before the step ends, so no call of the same `gather` has begun yet.
        """
        self._calls += 1
        self._unanswered[request.id] = len(request.name) + len(request.arguments)
        self._held += self._unanswered[request.id]
        if self._calls > (limit := self._limits.calls):
            return f"It asked for more than the limit of {limit} calls. Split the work."
        return self._too_large() if self._held > self._limits.memory else None

    def _too_large(self) -> str:
        return f"MemoryError: the limit is {self._limits.memory} bytes. Work on smaller parts."

    def _finish(self, state: monty.MontyComplete, unsent: int) -> Ended:
        """Add the last expression's value to the output, and count the calls that were not sent."""
        if self._room < 0:
            return self._too_much_output()
        # The program may have overwritten the counter.
        with contextlib.suppress(monty.MontyError, TypeError):
            unsent += self._session.feed_run(prelude.UNAWAITED)
        try:
            if (value := state.output) is not None:
                if self.printed and not self.printed[-1].endswith("\n"):
                    self.printed.append("\n")
                for piece in [value] if isinstance(value, str) else _pieces(value):
                    if self._is_closed or not self._keep(piece):
                        return self._too_much_output()
        except (RecursionError, ValueError, TypeError):
            return Ended("It ran to its end, but its last value is too deep or too large to show.")
        return Ended(unawaited=unsent)

    def _print(self, stream: str, text: str) -> None:
        if self._room >= 0 and not self._keep(text):
            self._kill()  # An exception from here would not stop the program.

    def _keep(self, text: str) -> bool:
        """Add `text` to the output, and return whether all of it was within the limit."""
        data = text[: self._room + 1].encode()
        self.printed.append(data[: self._room].decode(errors="ignore"))
        self._room -= len(data)
        return self._room >= 0

    def _too_much_output(self) -> Ended:
        limit = self._limits.output
        return Ended(f"Its output passed the limit of {limit} bytes. Print a summary instead.")

    def _line_of_await(self) -> int | None:
        """Return the line at which the program last waited.

        An error from a call in `gather` has no frame in the program, so this line is reported
        instead.
        """
        if (place := self._awaits_at) and place.filename == _PROGRAM:
            return self._code.encode().count(b"\n", 0, place.start) + 1
        return None

    def _failure(self, error: monty.MontyError) -> Ended:
        """Describe one of the interpreter's errors for the model."""
        if self._room < 0:
            return self._too_much_output()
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
    """A program in `time.sleep`, wrapped so that it is resumed like a program that awaits."""

    state: monty.FunctionSnapshot

    def resume(self, results: dict[int, monty.ExternalSettledResult]) -> monty.SyncSnapshot:
        return self.state.resume(results[self.state.call_id])


def _library_file(*, name: str, args: tuple[Any, ...], **_: object) -> object:
    """Answer the interpreter's read of a module from `library.FILES`. No real file is read."""
    source = library.FILES.get(str(args[0])) if name == "Path.read_text" else None
    return monty.NOT_HANDLED if source is None else source


def _settled(answer: AwaitResult) -> monty.ExternalSettledResult:
    """Convert an answer to the form in which the interpreter takes a result or an exception."""
    if isinstance(answer, Exception):
        return {"exception": type(answer)(_as_utf8(str(answer)))}
    try:
        _to_json(answer).encode()
    except UnicodeEncodeError:
        answer = _as_utf8(answer)
    return {"return_value": answer}


def _as_utf8(value: object) -> object:
    """Replace lone surrogates with U+FFFD, because the interpreter's strings cannot hold them."""
    if isinstance(value, dict):
        return {_as_utf8(key): _as_utf8(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_utf8(inner) for inner in value]
    return to_utf8(value).decode() if isinstance(value, str) else value


def _pieces(value: Any) -> Iterator[str]:
    """Yield a value as JSON, in pieces. A part that has no JSON form is shown as a string.

    A small value whose parts are shared can have an enormous text, so the caller must be able to
    stop early.
    """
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
