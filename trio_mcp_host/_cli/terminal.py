"""Results go to stdout and the rest to stderr. Each is plain unless it is a terminal."""

import contextlib
import io
import json
import os
import queue
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TextIO, cast

import trio
from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from .text import inert

FRAME = 0.1
PLAIN_WIDTH = 80
MAX_TYPED = 4096
MAX_UNREAD_LINES = 1024
TIME_FOR_LAST_LINES = 0.05
_BRACKETED_PASTE_OFF = b"\x1b[?2004l"


class OutputError(Exception):
    """Stdout refused a result, as on a full disk."""


class ReportedError(Exception):
    """The command has failed, and has said why."""


class _Console(Console):
    def __init__(self, stream: TextIO) -> None:
        terminal = stream.isatty()
        if isinstance(stream, io.TextIOWrapper):
            # A terminal has its own encoding. Anything else gets one that loses nothing.
            stream.reconfigure(encoding=None if terminal else "utf-8", errors="backslashreplace")
        super().__init__(
            file=stream,
            force_terminal=terminal,
            color_system=None if os.environ.get("NO_COLOR") else "auto",
            width=None if terminal else PLAIN_WIDTH,
            markup=False,
            emoji=False,
            highlight=False,
        )

    def show_cursor(self, show: bool = True) -> bool:
        """It is never hidden, since Ctrl-Z or a kill would leave it so."""
        return False

    def on_broken_pipe(self) -> None:
        """Only stderr is written through rich, and the work can go on without it."""
        self.quiet = True
        _discard_output(self.file.fileno())


class _Spool(io.TextIOBase):
    """Writes to a stream in a thread, and drops the lines that its reader is too far behind for."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._unwritten = queue.Queue[str | None](MAX_UNREAD_LINES)
        self._writer = threading.Thread(target=self._write_out, daemon=True)
        self._writer.start()

    def write(self, text: str) -> int:
        with contextlib.suppress(queue.Full):
            self._unwritten.put_nowait(text)
        return len(text)

    def _write_out(self) -> None:
        # Not through its buffer, whose lock Python must be able to take at exit.
        raw = getattr(self._stream.buffer, "raw", self._stream.buffer)
        with contextlib.suppress(OSError):
            for text in iter(self._unwritten.get, None):
                raw.write(text.encode(self._stream.encoding, "backslashreplace"))

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._unwritten.put_nowait(None)
        self._writer.join(TIME_FOR_LAST_LINES)


def _discard_output(descriptor: int) -> None:
    """Or Python tries once more to flush it at exit, and complains."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), descriptor)


def can_draw(console: Console) -> bool:
    """Whether characters beyond ASCII are welcome."""
    return console.is_terminal and not console.options.ascii_only


def clip(text: Text, width: int, console: Console) -> Text:
    """Cut to `width` cells. Rich's own ellipsis is not in every encoding."""
    if text.cell_len > width:
        mark = "…" if can_draw(console) else "..."
        text.truncate(max(width - len(mark), 0))
        text.append(mark)
    return text


def bar(fraction: float, width: int, console: Console) -> str:
    halves = max(round(fraction * width * 2), 1)
    if can_draw(console):
        return "━" * (halves // 2) + "╸" * (halves % 2)
    return "#" * ((halves + 1) // 2)


def hanging(label: Text, body: Text, console: Console) -> Text:
    """`body` after `label`, with its further lines indented, so that none can pose as ours."""
    if console.is_terminal:
        lines = body.wrap(console, max(console.width - label.cell_len, 20))
    else:
        lines = body.split()
    for line in lines:
        line.rstrip()
    return Text.assemble(label, Text("\n" + " " * label.cell_len).join(lines))


async def _read_line() -> bytes:
    descriptor = sys.stdin.fileno()
    if sys.platform == "win32":
        return await trio.to_thread.run_sync(os.read, descriptor, MAX_TYPED, abandon_on_cancel=True)
    # Not in a thread, which would outlive a withdrawn question and take the answer to the next.
    await trio.lowlevel.wait_readable(descriptor)
    return os.read(descriptor, MAX_TYPED)


class Terminal:
    def __init__(self) -> None:
        self.out = _Console(sys.stdout)
        self.err = _Console(sys.stderr)
        self._live: Live | None = None
        self._view: Callable[[], RenderableType] | None = None
        self._interview = trio.StrictFIFOLock()
        self._spinner = Spinner("dots" if can_draw(self.err) else "line", style="cyan")

    # Stdout

    async def write(self, text: str) -> None:
        """A server's or a model's text: inert on a terminal, and as it came anywhere else."""
        await self._send(inert(text) if self.out.is_terminal else text)

    async def write_line(self, text: str) -> None:
        await self.write(text if text.endswith("\n") else f"{text}\n")

    async def write_json(self, value: object) -> None:
        await self._send(json.dumps(value, indent=2) + "\n")  # Printable ASCII, so inert too.

    async def write_report(self, lines: list[Text]) -> None:
        styled = self.out.color_system is not None
        page = Console(
            file=io.StringIO(), force_terminal=styled, color_system="standard" if styled else None
        )
        with page.capture() as capture:
            page.print(Text("\n").join(lines), soft_wrap=True)
        await self._send(capture.get())

    async def _send(self, text: str) -> None:
        await self.write_bytes(text.encode(self.out.encoding, "backslashreplace"))

    async def write_bytes(self, data: bytes) -> None:
        def send() -> None:
            stream = self.out.file
            assert isinstance(stream, io.TextIOWrapper)
            rest = memoryview(data)
            while rest:  # Under PYTHONUNBUFFERED, `stream.write` drops what one write leaves over.
                rest = rest[stream.buffer.write(rest) :]
            stream.buffer.flush()

        try:
            # A pager may not read for hours, and the servers must be served meanwhile.
            await trio.to_thread.run_sync(send, abandon_on_cancel=True)
        except OSError as error:
            _discard_output(self.out.file.fileno())
            if isinstance(error, BrokenPipeError):
                raise
            raise OutputError(f"the output could not be written: {error.strerror}") from None

    # Stderr

    @contextlib.contextmanager
    def never_waiting(self) -> Iterator[None]:
        """In the block, a stderr that is not read loses lines and holds nothing up."""
        stream = cast(TextIO, self.err.file)
        self.err.file = cast(TextIO, spool := _Spool(stream))
        try:
            yield
        finally:
            self.err.file = stream
            spool.finish()

    def tell(self, *lines: Text, end: str = "\n") -> None:
        """For lines whose foreign parts are already inert."""
        for line in lines:
            self.err.print(line, soft_wrap=True, end=end)

    def note(self, message: str, label: str = "", style: str = "") -> None:
        self.tell(hanging(Text(label, style), Text(inert(message)), self.err))

    def warn(self, message: str) -> None:
        self.note(message, "warning: ", "bold yellow")

    def error(self, message: str) -> None:
        self.note(message, "error: ", "bold red")

    # Stdin

    @property
    def can_ask(self) -> bool:
        return self.err.is_terminal and sys.stdin is not None and sys.stdin.isatty()

    @property
    def is_in_foreground(self) -> bool:
        """A background job that reads its terminal is stopped."""
        with contextlib.suppress(OSError):
            return sys.platform == "win32" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
        return False

    @contextlib.asynccontextmanager
    async def interview(self) -> AsyncIterator[None]:
        """The screen and keyboard for one run of questions. The live view waits for its end."""
        async with self._interview:
            self._stop_live()
            try:
                yield
            finally:
                self._start_live()

    async def ask(self, prompt: Text, *, typeahead: bool = False) -> str | None:
        """One line. None stands for Ctrl-D.

        Unless `typeahead` is set, keys pressed before the prompt appeared are no answer to it.
        """
        if not typeahead and sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        self.tell(prompt, end="")
        typed = b""
        try:
            typed = await _read_line()
        finally:
            if not typed.endswith(b"\n"):  # Ctrl-C, Ctrl-D, or the question was withdrawn.
                self.tell(Text())
        return typed.decode(sys.stdin.encoding, "replace").rstrip("\r\n") if typed else None

    async def edit_line(self, prompt: str) -> str | None:
        """Like `ask`, with the editing keys and history of `readline`, where Python has it.

        Its thread cannot be stopped, so this may be cancelled only as the command ends.
        """

        def read() -> str | None:
            with contextlib.suppress(ImportError):
                import readline

                if "libedit" not in (readline.__doc__ or ""):  # Many pasted lines are one prompt.
                    readline.parse_and_bind("set enable-bracketed-paste on")
            try:
                return input(prompt)
            except EOFError:
                return None

        async with self.interview():
            with self._restoring_modes():
                typed = await trio.to_thread.run_sync(read, abandon_on_cancel=True)
        if typed is None:
            self.tell(Text())
        return typed

    @contextlib.contextmanager
    def _restoring_modes(self) -> Iterator[None]:
        """If `readline` is abandoned, it leaves the terminal with no echo."""
        if sys.platform == "win32":
            yield
            return
        import termios

        modes = termios.tcgetattr(sys.stdin)
        try:
            yield
        except BaseException:
            with contextlib.suppress(termios.error, OSError):  # The terminal may have gone.
                termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
                os.write(sys.stderr.fileno(), _BRACKETED_PASTE_OFF + b"\n")
            raise

    # A live view, on a terminal only. It leaves no trace.

    @contextlib.asynccontextmanager
    async def animating(self) -> AsyncIterator[None]:
        """The block in which `show` may be used."""
        async with trio.open_nursery() as nursery:
            if self.err.is_interactive:
                nursery.start_soon(self._animate)
            try:
                yield
            finally:
                self.hide()
                nursery.cancel_scope.cancel()

    async def _animate(self) -> None:
        while True:
            await trio.sleep(FRAME)
            if self._live:
                self._live.refresh()

    def show(self, view: Callable[[], RenderableType]) -> None:
        self.hide()
        self._view = view
        if not self._interview.locked():
            self._start_live()

    def _start_live(self) -> None:
        if self._view and self.err.is_interactive:
            self._live = Live(
                get_renderable=self._view,
                console=self.err,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start(refresh=True)

    def show_busy(self, describe: Callable[[], Text]) -> None:
        began = trio.current_time()

        def view() -> Text:
            elapsed = trio.current_time() - began
            clock = Text(f"  {elapsed:.0f} s" if elapsed >= 2 else "", "dim")
            what = clip(describe(), self.err.width - 2 - clock.cell_len, self.err)
            return Text.assemble(self.spinner(), " ", what, clock)

        self.show(view)

    def hide(self) -> None:
        self._view = None
        self._stop_live()

    def _stop_live(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def spinner(self) -> Text:
        frame = self._spinner.render(trio.current_time())
        assert isinstance(frame, Text)
        return frame
