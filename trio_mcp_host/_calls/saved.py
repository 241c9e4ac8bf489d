"""Results that are too large for a conversation go to a file, which the model reads in parts."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Protocol

import attrs

from .._concurrency import off_loop
from .._json import to_utf8
from .._tools.content import Block, full_text_of, text_block
from .._tools.info import ToolInfo
from .._tools.output_folder import Files, OutputFolder

BYTES_PER_TOKEN = 4
MAX_TOOL_LIMIT_CHARS = 500_000
PREVIEW_LINES = 10
LINE_WIDTH = 2000  # Characters. A longer line is read as several.
IF_STILL_NEEDED = "call the tool again only if it changes nothing"


class Archive(Protocol):
    """Keeps saved results with a stored conversation, which may be resumed on another machine."""

    async def keep(self, path: str, text: str) -> None: ...

    async def fetch(self, path: str) -> str | None: ...


@attrs.define
class Outputs:
    """One conversation's limit, and the files that it may read."""

    _folder: OutputFolder
    _max_tokens: int
    archive: Archive | None = None
    # Where each result is now, by the path that the model was given.
    _saved: dict[str, str] = attrs.field(factory=dict, init=False)
    _files: Files = attrs.field(factory=dict, init=False)

    @property
    def paths(self) -> list[str]:
        """The paths that the model was given, in order."""
        return list(self._saved)

    async def aclose(self) -> None:
        await self._folder.release(self._files)

    @property
    def _max_bytes(self) -> int:
        return self._max_tokens * BYTES_PER_TOKEN

    async def limit(
        self, tool: ToolInfo, blocks: list[Block], *, is_error: bool
    ) -> list[Block] | None:
        """What the model gets in place of `blocks`, or `None` if they fit."""
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        own_limit = tool.meta.get("anthropic/maxResultSizeChars")
        if type(own_limit) in (int, float) and own_limit and own_limit > 0:
            size, unit = sum(map(len, texts)), "characters"
            limit = int(min(own_limit, MAX_TOOL_LIMIT_CHARS))
        else:
            size, unit = sum(len(to_utf8(text)) for text in texts), "bytes"
            limit = self._max_bytes
        if size <= limit:
            return None
        text = "\n".join(texts)
        fate = await self.save(tool.name, text)
        start = _clip(text, min(LINE_WIDTH, self._max_bytes // 2))
        preview = "\n".join(start.split("\n")[:PREVIEW_LINES])
        # The notice is marked as an error, and a model that takes it for one would call again.
        outcome = "succeeded" if tool.read_only else "succeeded and must not be repeated"
        notice = (
            f"The call {'reported an error' if is_error else outcome}. "
            f"The result is too large: {size} {unit}, and the limit is {limit}. {fate}\n"
            f"It begins:\n{preview}"
        )
        return [text_block(notice), *(block for block in blocks if block["type"] != "text")]

    async def set_aside(self, blocks: Sequence[Block]) -> str:
        """Save a result's text whatever its size, and return what to tell the model of that."""
        text = full_text_of(blocks)
        return await self.save("result", text) if text else "It had no text."

    async def save(self, name: str, text: str) -> str:
        """Put `text` in a file, and return what to tell the model of that."""
        try:
            path = await self._folder.save(name, text, self._files)
        except OSError as error:
            cause = error.strerror or error
            return f"It could not be saved ({cause}); if the tool only reads, ask for less."
        self._saved[path] = path
        if self.archive is not None:
            await self.archive.keep(path, text)
        return f"It is saved whole in {path}\nRead or search it with ReadToolOutput."

    async def read(self, path: str, offset: int, limit: int, pattern: str) -> str:
        """Raises `OSError` for any file that was not saved for this conversation."""

        def read() -> str:
            return self._read(self._saved[path], offset, limit, pattern)

        if path in self._saved:
            with contextlib.suppress(FileNotFoundError):
                return await off_loop(read)
        if self.archive is not None and (text := await self.archive.fetch(path)) is not None:
            self._saved[path] = await self._folder.save("result", text, self._files)
            return await off_loop(read)
        if self._saved.pop(path, None):
            raise OSError(f"{path!r} has been deleted; {IF_STILL_NEEDED}")
        known = ", ".join(self._saved) or "none"
        raise OSError(f"no result was saved as {path!r}. Saved results: {known}")

    def _read(self, path: str, offset: int, limit: int, pattern: str) -> str:
        # A regular expression from a model could run for ever, and cannot be interrupted.
        wanted = [part.casefold() for part in pattern.split("|") if part]
        shown: list[str] = []
        room = self._max_bytes - 100
        number = 0
        with open(path, encoding="utf-8", newline="\n") as file:
            for number, (line, reach) in enumerate(self._lines(file), 1):
                if number < offset or (wanted and not _starts_in(line, reach, wanted)):
                    continue
                entry = f"{number}\t{line}".removesuffix("\n")
                room -= len(entry.encode()) + 1
                if shown and (room < 0 or len(shown) >= limit):
                    return "\n".join([*shown, f"[There is more. Go on with offset={number}.]"])
                shown.append(entry)
        return "\n".join([*shown, f"[{'End' if shown else 'Nothing found'}: {number} lines.]"])

    def _lines(self, file: io.TextIOBase) -> Iterator[tuple[str, str]]:
        """Each line, with the next part of it if it was split."""
        width = max(min(LINE_WIDTH, self._max_tokens // 2), 1)
        line = file.readline(width)
        while line:
            following = file.readline(width)
            yield line, "" if line.endswith("\n") else following
            line = following


def _starts_in(line: str, reach: str, wanted: list[str]) -> bool:
    line, reach = line.casefold(), reach.casefold()
    return any(part in line + reach[: len(part) - 1] for part in wanted)


def _clip(text: str, size: int) -> str:
    return to_utf8(text[:size])[:size].decode(errors="ignore")
