"""This module is the commands' only way to stdin, stdout and stderr.

Results go to stdout, and everything else goes to stderr. A stream gets colours and live views only
if it is a terminal. Text from servers and models is escaped before it reaches a terminal (see
`text.py`).
"""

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

# Seconds between two drawings of a live view.
FRAME_INTERVAL = 0.1
PLAIN_WIDTH = 80
MAX_TYPED = 4096
MAX_UNREAD_LINES = 1024
TIME_FOR_LAST_LINES = 0.05
_BRACKETED_PASTE_OFF = b"\x1b[?2004l"


class OutputError(Exception):
    """A result could not be written to stdout, for example because the disk is full."""


class ReportedError(Exception):
    """The command has failed, and has already printed the reason."""


class _Console(Console):
    """A rich console that takes all text literally, with no markup or highlighting."""

    def __init__(self, stream: TextIO) -> None:
        terminal = stream.isatty()
        if isinstance(stream, io.TextIOWrapper):
            # A terminal keeps its own encoding. A pipe or file gets UTF-8.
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
        """Never hide the cursor, since Ctrl-Z or a kill would leave it hidden."""
        return False

    def on_broken_pipe(self) -> None:
        """Go on silently where rich would exit. Only stderr is written through rich."""
        self.quiet = True
        _discard_output(self.file.fileno())


class _NonblockingStream(io.TextIOBase):
    """A stream whose `write` never blocks.

    A thread passes the text on to the real stream. If that stream's reader falls `MAX_UNREAD_LINES`
    behind, further lines are dropped.
    """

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
        # Bypass the stream's buffer. This thread may block while it writes, and Python needs the
        # buffer's lock at exit.
        raw = getattr(self._stream.buffer, "raw", self._stream.buffer)
        with contextlib.suppress(OSError):
            for text in iter(self._unwritten.get, None):
                raw.write(text.encode(self._stream.encoding, "backslashreplace"))

    def finish(self) -> None:
        """Give the thread a moment to write what is queued."""
        with contextlib.suppress(queue.Full):
            self._unwritten.put_nowait(None)
        self._writer.join(TIME_FOR_LAST_LINES)


def _discard_output(descriptor: int) -> None:
    """Point a broken stream at the null device, so Python's flush at exit does not fail."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), descriptor)


def can_draw(console: Console) -> bool:
    """Whether the console is a terminal that can show characters beyond ASCII."""
    return console.is_terminal and not console.options.ascii_only


def clip(text: Text, width: int, console: Console) -> Text:
    """Cut `text` to `width` cells, in place, with an ellipsis that the console can encode."""
    if text.cell_len > width:
        mark = "…" if can_draw(console) else "..."
        text.truncate(max(width - len(mark), 0))
        text.append(mark)
    return text


def bar(fraction: float, width: int, console: Console) -> str:
    """A horizontal bar that fills `fraction` of `width` cells."""
    halves = max(round(fraction * width * 2), 1)
    if can_draw(console):
        return "━" * (halves // 2) + "╸" * (halves % 2)
    return "#" * ((halves + 1) // 2)


def hanging(label: Text, body: Text, console: Console) -> Text:
    """`label` and then `body`, whose further lines are indented to match.

    Because of the indent, a line break in a server's text cannot start what looks like our own
    line.
    """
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
    # Do not read in a thread. If the question is cancelled, the thread would live on and take the
    # answer to the next question.
    await trio.lowlevel.wait_readable(descriptor)
    return os.read(descriptor, MAX_TYPED)


class Terminal:
    """A command's standard streams, with questions to the user and a live view on stderr."""

    def __init__(self) -> None:
        self.out = _Console(sys.stdout)
        self.err = _Console(sys.stderr)
        self._live: Live | None = None
        self._view: Callable[[], RenderableType] | None = None
        self._interview = trio.StrictFIFOLock()
        self._spinner = Spinner("dots" if can_draw(self.err) else "line", style="cyan")

    # Stdout

    async def write(self, text: str) -> None:
        """Write a server's or a model's text: escaped on a terminal, and unchanged elsewhere."""
        await self._send(inert(text) if self.out.is_terminal else text)

    async def write_line(self, text: str) -> None:
        await self.write(text if text.endswith("\n") else f"{text}\n")

    async def write_json(self, value: object) -> None:
        await self._send(json.dumps(value, indent=2) + "\n")  # It is printable ASCII already.

    async def write_report(self, lines: list[Text]) -> None:
        """Write styled lines. The caller has already escaped any outside text in them."""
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
        """Write to stdout. Raises `BrokenPipeError` or `OutputError` if that fails."""

        def send() -> None:
            stream = self.out.file
            assert isinstance(stream, io.TextIOWrapper)
            rest = memoryview(data)
            while rest:  # Under PYTHONUNBUFFERED, one write may take only a part of the data.
                rest = rest[stream.buffer.write(rest) :]
            stream.buffer.flush()

        try:
            # Write in a thread: a pager may not read for hours, and the event loop must keep
            # answering the servers.
            await trio.to_thread.run_sync(send, abandon_on_cancel=True)
        except OSError as error:
            _discard_output(self.out.file.fileno())
            if isinstance(error, BrokenPipeError):
                raise
            raise OutputError(f"the output could not be written: {error.strerror}") from None

    # Stderr

    @contextlib.contextmanager
    def nonblocking_stderr(self) -> Iterator[None]:
        """In the block, writing to stderr never blocks. Lines are dropped if nobody reads them."""
        stream = cast(TextIO, self.err.file)
        self.err.file = cast(TextIO, spool := _NonblockingStream(stream))
        try:
            yield
        finally:
            self.err.file = stream
            spool.finish()

    def tell(self, *lines: Text, end: str = "\n") -> None:
        """Print lines on stderr. The caller has already escaped any outside text in them."""
        for line in lines:
            self.err.print(line, soft_wrap=True, end=end)

    def note(self, message: str, label: str = "", style: str = "") -> None:
        """Print `message` on stderr, escaped, after a `label` in the given `style`."""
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
        """Whether we may read the terminal. A background job that tried would be stopped."""
        with contextlib.suppress(OSError):
            return sys.platform == "win32" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
        return False

    @contextlib.asynccontextmanager
    async def interview(self) -> AsyncIterator[None]:
        """Reserve the screen and keyboard for a series of questions, and pause the live view."""
        async with self._interview:
            self._stop_live()
            try:
                yield
            finally:
                self._start_live()

    async def ask(self, prompt: Text, *, typeahead: bool = False) -> str | None:
        """Show `prompt` and read one line. Returns None after Ctrl-D.

        Unless `typeahead` is set, keys that were pressed before the prompt appeared are discarded,
        so that they cannot approve something unseen.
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

        The reading thread cannot be stopped, so cancel this only when the command is ending.
        """

        def read() -> str | None:
            with contextlib.suppress(ImportError):
                import readline

                # Make several pasted lines one prompt. This setting is GNU readline's.
                if "libedit" not in (readline.__doc__ or ""):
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
        """Restore the terminal on an error, since an abandoned `readline` leaves echo off."""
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

    # The live view. It appears only on a terminal, and is erased when it ends.

    @contextlib.asynccontextmanager
    async def animating(self) -> AsyncIterator[None]:
        """Redraw the live view during the block. Call `show` and `show_busy` only inside it."""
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
            await trio.sleep(FRAME_INTERVAL)
            if self._live:
                self._live.refresh()

    def show(self, view: Callable[[], RenderableType]) -> None:
        """Make `view` the live view. It is called for each frame."""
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
        """Show a spinner, the text from `describe`, and after two seconds the time so far."""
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
