"""This module provides the operator's bearer token, which is either given or kept in a file.

The file is `gateway-token` in the user's data folder, and all that user's gateways share it.
"""

import contextlib
import os
import re
import secrets
import sys
from pathlib import Path
from typing import Literal

import platformdirs
import trio

from .._concurrency import off_loop
from .._drafts import draft_of
from .._errors import ConfigError

FILE_TIMEOUT = 10.0

_PREFIX = "tmh1_"  # The digit is the version of the file's format.
_STORED = re.compile(rf"{_PREFIX}[\w-]{{43}}".encode())
_WAY_OUT = "Give the gateway a token of your own (TRIO_MCP_HOST_TOKEN, or token= in code)."


class Token:
    """The token that was given, or else the stored token, which is created at its first use."""

    def __init__(self, given: str | Literal[False] | None) -> None:
        is_word = isinstance(given, str) and re.fullmatch("[!-~]+", given)
        if not (is_word or given is None or given is False):
            raise ConfigError("the gateway's token must be ASCII with no spaces, and not empty")
        self.is_required = given is not False
        self.value = given or None  # A stored token is here only after the first `get`.

    def known(self) -> list[str]:
        """Return the token if it has been loaded, so that the call log can mask it."""
        return [self.value] if self.value else []

    async def get(self) -> str | None:
        """Return the token, or None with `token=False`.

        A failure raises `ConfigError` and never returns None, since None lets everybody in.
        """
        if self.is_required and self.value is None:
            path = platformdirs.user_data_path("trio-mcp-host") / "gateway-token"
            with trio.move_on_after(FILE_TIMEOUT):
                self.value = await off_loop(lambda: _read_or_make(path), abandon_on_cancel=True)
            if self.value is None:
                raise ConfigError(f"{path} was not read within {FILE_TIMEOUT:g} s. {_WAY_OUT}")
        return self.value


def _read_or_make(path: Path) -> str:
    """Return the token in the file, which is made if it is missing. Raises `ConfigError`."""
    try:
        if not path.exists():
            _make(path)
        with path.open("rb") as file:
            status, token = os.fstat(file.fileno()), file.read(1024).strip()
    except OSError as error:
        raise ConfigError(
            f"the gateway cannot keep its token in {path}: {error.strerror}. {_WAY_OUT}"
        ) from None
    # A bad file is not replaced silently, as running gateways would still accept its old token.
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
        problem = "is open to other accounts, which may know the token"
    elif not _STORED.fullmatch(token):
        problem = "is damaged"
    else:
        return token.decode()
    raise ConfigError(
        f"the gateway's token file {problem}. Delete it, and a new token is made: {path}"
    )


def _make(path: Path) -> None:
    """Create the file by a hard link, which never overwrites, so racing gateways get one token."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    token = f"{_PREFIX}{secrets.token_urlsafe(32)}\n"
    with draft_of(path, token.encode()) as draft, contextlib.suppress(FileExistsError):
        os.link(draft, path)
