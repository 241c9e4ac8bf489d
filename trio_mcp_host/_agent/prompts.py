"""This module checks a prompt that an application gives, and turns it into content blocks."""

from collections.abc import AsyncIterable, Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

from .._errors import ConfigError
from .._json import as_json
from .._marks import Holds
from .._tools.content import Block, text_block

# Text, or a stream of `{"type": "user", "message": {"role": "user", "content": ...}}`.
Prompt: TypeAlias = Annotated[str | AsyncIterable[Mapping[str, Any]], Holds.STREAM]


class UserPrompt(NamedTuple):
    """One message from the user, checked and copied."""

    blocks: list[Block]
    is_verbatim: bool  # If true, text such as `/compact` is not taken for a command.


def read_prompt(prompt: object) -> UserPrompt:
    """Read text, a list of blocks, or one message of a stream. Raises `ConfigError`."""
    is_verbatim = isinstance(prompt, Mapping) and bool(prompt.get("client_composed"))
    return UserPrompt(_blocks_of(prompt), is_verbatim)


def _blocks_of(prompt: object) -> list[Block]:
    """Return a prompt's content blocks, without blank text. Raises `ConfigError` if malformed."""
    content = prompt
    if isinstance(prompt, Mapping) and isinstance(prompt.get("message"), Mapping):
        for role in (prompt.get("type", "user"), prompt["message"].get("role", "user")):
            if role != "user":
                raise ConfigError(f"a prompt's type and role must be 'user', not {role!r}")
        content = prompt["message"].get("content")
    if isinstance(content, str):
        content = [text_block(content)]
    if not isinstance(content, list) or not all(isinstance(b, Mapping) for b in content):
        raise ConfigError('a prompt is text, or {"message": {"role": "user", "content": ...}}')
    for number, block in enumerate(content, 1):
        if not _is_well_formed(block):
            raise ConfigError(
                f"block {number} of the prompt needs a type, and then its text or its source"
            )
    try:
        blocks = [as_json(b) for b in content if b["type"] != "text" or b["text"].strip()]
    except ValueError as error:
        raise ConfigError(f"the prompt is not JSON: {error}") from None
    if not blocks:
        raise ConfigError("the prompt is empty")
    return blocks


def _is_well_formed(block: Mapping[str, Any]) -> bool:
    """Whether a block has the fields that this package reads.

    A malformed block is refused here because, once stored, it would fail every later request.
    """
    match block:
        case {"type": "text"}:
            return isinstance(block.get("text"), str)
        case {"type": "image"}:
            source = block.get("source")
            return isinstance(source, Mapping) and isinstance(source.get("data", ""), str)
        case {"type": "document"}:
            return _is_document_source(block.get("source"))
    return isinstance(block.get("type"), str)


def _is_document_source(source: object) -> bool:
    match source:
        case {"type": "content", "content": list(blocks)}:
            return all(
                isinstance(b, Mapping) and b.get("type") in ("text", "image") and _is_well_formed(b)
                for b in blocks
            )
        case (
            {"type": "base64", "media_type": str(), "data": str()}
            | {"type": "text", "data": str()}
            | {"type": "content", "content": str()}
            | {"type": "url", "url": str()}
            | {"type": "file", "file_id": str()}
        ):
            return True
    return False
