"""Saves results that are too large for a conversation to files, and reads them back in parts.

The model gets a notice with the file's path, and reads the file with `ReadToolOutput`. That tool
opens only paths that were saved for the same conversation. Text is read by lines. An image or a PDF
gets a file of its own, and is read whole.

A stored conversation may be resumed on another machine, so each saved result also goes to the
conversation's `Archive`, as text or as base64.
"""

import base64
import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import attrs

from .._concurrency import off_loop
from .._json import JsonObject, to_utf8
from .._tools.content import PDF, Block, as_plain_blocks, is_pdf, text_block, text_of
from .._tools.info import ToolInfo
from .._tools.output_folder import Files, OutputFolder
from .._tools.pdf import TOKENS_PER_PAGE, count_pages

BYTES_PER_TOKEN = 4
MAX_TOOL_LIMIT_CHARS = 500_000
PREVIEW_LINES = 10
LINE_WIDTH = 2000  # Characters. A longer line is read as several.
WHOLE = 0  # As the `limit` of a read, this asks for all the text exactly as it was saved.
IF_STILL_NEEDED = "call the tool again only if it changes nothing"
# Limits that every model platform accepts in one request. They hold whatever the output limit is.
MAX_PDF_PAGES = 100
MAX_PDF_BYTES = 12_000_000

_TEXT = ".txt"
_MEDIA_TYPES = {
    ".pdf": PDF,
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
}
_SUFFIXES = {media_type: suffix for suffix, media_type in _MEDIA_TYPES.items()}
_SEE_IT = "ReadToolOutput shows it."
_INSTEAD_OF_PDF = (
    "Give that path to a tool that reads PDFs, or ask for fewer pages if the tool only reads."
)


class Archive(Protocol):
    """Keeps saved results with a stored conversation, which may be resumed on another machine."""

    async def keep(self, path: str, text: str) -> None: ...

    async def fetch(self, path: str) -> str | None: ...


@attrs.define(eq=False, repr=False)
class Outputs:
    """Applies one conversation's output limit, and keeps the results that were saved for it."""

    _folder: OutputFolder
    _max_tokens: int
    archive: Archive | None = None
    # Maps the path that the model was given to the file's current path. The two differ once a
    # result has been restored from the archive.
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
        """Save what is over the limit, and return the blocks that the model gets instead.

        Returns `None` if everything fits. Text is measured first, and PDFs share the room that it
        leaves. Images are always kept.
        """
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        own_limit = tool.meta.get("anthropic/maxResultSizeChars")
        if type(own_limit) in (int, float) and own_limit and own_limit > 0:
            size, unit = sum(map(len, texts)), "characters"
            limit = int(min(own_limit, MAX_TOOL_LIMIT_CHARS))
        else:
            size, unit = sum(len(to_utf8(text)) for text in texts), "bytes"
            limit = self._max_bytes
        reasons, rest = [], blocks
        if size > limit:
            text = "\n".join(texts)
            where = await self.save(tool.name, text)
            start = _clip(text, min(LINE_WIDTH, self._max_bytes // 2))
            preview = "\n".join(start.split("\n")[:PREVIEW_LINES])
            reasons.append(
                f"The result is too large: {size} {unit}, and the limit is {limit}. {where}\n"
                f"It begins:\n{preview}"
            )
            size, rest = 0, [block for block in blocks if block["type"] != "text"]
        kept, room = [], (limit - size) // BYTES_PER_TOKEN
        for block in rest:
            if not is_pdf(block):
                kept.append(block)
            elif excess := _excess_of_pdf(data := block["source"]["data"], room):
                where = await self._save(tool.name, data, ".pdf", self._how_to_read_pdf(data))
                reasons.append(
                    f"The PDF {block.get('title', '')!r} is too large: {excess}. {where}"
                )
            else:
                kept.append(block)
                room -= count_pages(data) * TOKENS_PER_PAGE
        if not reasons:
            return None
        # The notice is sent as an error result. It must say whether the call succeeded, or the
        # model would repeat the call.
        outcome = "succeeded" if tool.read_only else "succeeded and must not be repeated"
        notice = f"The call {'reported an error' if is_error else outcome}. " + "\n".join(reasons)
        return [text_block(notice), *kept]

    async def set_aside(self, blocks: Sequence[Block]) -> str:
        """Save blocks of any kind and size, and return text that tells the model where they are."""
        parts = [part for block in blocks for part in as_plain_blocks(block)]
        notices = [await self.save("result", text)] if (text := text_of(parts)) else []
        for part in parts:
            source = part.get("source")
            source = source if isinstance(source, dict) else {}
            suffix = _SUFFIXES.get(str(source.get("media_type")))
            if suffix and isinstance(data := source.get("data"), str):
                advice = self._how_to_read_pdf(data) if is_pdf(part) else _SEE_IT
                where = await self._save("result", data, suffix, advice)
            elif part["type"] != "text":  # Such as an image that is given by its URL.
                where = await self.save("result", json.dumps(part, ensure_ascii=False))
            else:
                continue
            notices.append(f"One {part['type']}: {where}")
        return "\n".join(notices) or "It was empty."

    async def save(self, name: str, text: str) -> str:
        """Save `text` in a file, and return text that tells the model where it is."""
        return await self._save(name, text, _TEXT, "Read or search it with ReadToolOutput.")

    async def _save(self, name: str, text: str, suffix: str, advice: str) -> str:
        try:
            path = await self._write(name, text, suffix)
        except OSError as error:
            cause = error.strerror or error
            return f"It could not be saved ({cause}); if the tool only reads, ask for less."
        self._saved[path] = path
        if self.archive is not None:
            await self.archive.keep(path, text)
        return f"It is saved whole in {path}\n{advice}"

    async def _write(self, name: str, text: str, suffix: str) -> str:
        try:
            data = text if suffix == _TEXT else await off_loop(lambda: base64.b64decode(text))
        except ValueError:
            raise OSError("its data is not valid base64") from None
        return await self._folder.save(name, data, self._files, suffix)

    def _how_to_read_pdf(self, data: str) -> str:
        return _INSTEAD_OF_PDF if _excess_of_pdf(data, self._max_tokens) else _SEE_IT

    async def read(self, path: str, offset: int, limit: int, pattern: str) -> str | JsonObject:
        """Return numbered lines of a saved text, or an MCP block with a whole image or PDF.

        `offset` is the first line, from 1, and `limit` is the most lines to return. With a
        `pattern`, only lines that contain one of its `|`-separated texts are returned.

        Raises:
            OSError: If `path` was not saved for this conversation, or has been deleted.
        """
        suffix = Path(path).suffix if Path(path).suffix in _MEDIA_TYPES else _TEXT

        def read() -> str | JsonObject:
            if suffix == _TEXT:
                return self._read(self._saved[path], offset, limit, pattern)
            return self._read_media(self._saved[path], _MEDIA_TYPES[suffix])

        if path in self._saved:
            with contextlib.suppress(FileNotFoundError):
                return await off_loop(read)
        if self.archive is not None and (text := await self.archive.fetch(path)) is not None:
            self._saved[path] = await self._write("result", text, suffix)
            return await off_loop(read)
        if self._saved.pop(path, None):
            raise OSError(f"{path!r} has been deleted; {IF_STILL_NEEDED}")
        known = ", ".join(self._saved) or "none"
        raise OSError(f"no result was saved as {path!r}. Saved results: {known}")

    def _read_media(self, path: str, media_type: str) -> JsonObject:
        data = base64.b64encode(Path(path).read_bytes()).decode()
        if media_type != PDF:
            return {"type": "image", "data": data, "mimeType": media_type}
        if excess := _excess_of_pdf(data, self._max_tokens):
            raise OSError(f"the PDF is too large: {excess}. It is in {path}\n{_INSTEAD_OF_PDF}")
        contents = {"uri": Path(path).absolute().as_uri(), "mimeType": PDF, "blob": data}
        return {"type": "resource", "resource": contents}

    def _read(self, path: str, offset: int, limit: int, pattern: str) -> str:
        """Return numbered lines of a saved result, from line `offset`, as many as fit."""
        if limit == WHOLE:
            return Path(path).read_bytes().decode()
        # The pattern is plain text. A model's regular expression could run for ever, and `re`
        # cannot be interrupted.
        wanted = [part.casefold() for part in pattern.split("|") if part]
        shown: list[str] = []
        room = self._max_bytes - 100
        number = 0
        with open(path, encoding="utf-8", newline="\n") as file:
            for number, (line, continuation) in enumerate(self._lines(file), 1):
                if number < offset or (wanted and not _starts_in(line, continuation, wanted)):
                    continue
                entry = f"{number}\t{line}".removesuffix("\n")
                room -= len(entry.encode()) + 1
                if shown and (room < 0 or len(shown) >= limit):
                    return "\n".join([*shown, f"[There is more. Go on with offset={number}.]"])
                shown.append(entry)
        return "\n".join([*shown, f"[{'End' if shown else 'Nothing found'}: {number} lines.]"])

    def _lines(self, file: io.TextIOBase) -> Iterator[tuple[str, str]]:
        """Yield each line, cut to a maximum width, with the next piece if the line was cut."""
        width = max(min(LINE_WIDTH, self._max_tokens // 2), 1)
        line = file.readline(width)
        while line:
            following = file.readline(width)
            yield line, "" if line.endswith("\n") else following
            line = following


def _excess_of_pdf(data: str, room: int) -> str | None:
    """Say why a base64 PDF does not fit in `room` tokens, or return `None` if it fits."""
    if (size := len(data) * 3 // 4) > MAX_PDF_BYTES:
        return f"about {size} bytes, and the limit is {MAX_PDF_BYTES}"
    pages, most = count_pages(data), min(room // TOKENS_PER_PAGE, MAX_PDF_PAGES)
    return f"about {pages} pages, and there is room for {most}" if pages > most else None


def _starts_in(line: str, continuation: str, wanted: list[str]) -> bool:
    """Whether one of the `wanted` texts starts in `line`. It may end in the `continuation`."""
    line, continuation = line.casefold(), continuation.casefold()
    return any(part in line + continuation[: len(part) - 1] for part in wanted)


def _clip(text: str, size: int) -> str:
    """Cut `text` to at most `size` bytes of UTF-8."""
    return to_utf8(text[:size])[:size].decode(errors="ignore")
