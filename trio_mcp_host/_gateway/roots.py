"""This module asks a client for its roots, and decides which of them a server may be given.

Many servers treat roots as permissions: server-filesystem serves them in place of the folders in
its entry. A client must therefore not be able to name a folder that its user may not reach.
"""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

import attrs
import trio

from .._concurrency import off_loop, preload
from .._errors import HostError
from .._json import JsonObject
from .._protocol.questions import is_answer
from .._protocol.roots import folders_of
from .clients import Client

LIST_ROOTS = "roots/list"
ROOTS_TIMEOUT = 10.0
MAX_ROOTS = 256


@attrs.frozen
class Roots:
    """Answers a server's `roots/list` by asking a client."""

    _client: Client
    _ask: Callable[[str], Awaitable[object]]  # Asks the client on behalf of the named server.
    _named: dict[str, JsonObject] | None = None  # If given, this caches the answer for each server.

    @property
    def capability(self) -> JsonObject:
        return {}

    async def __call__(self, server: str, params: JsonObject) -> JsonObject:
        if self._named is None:
            return await self._ask_for(server)
        if server not in self._named:
            self._named[server] = await self._ask_for(server)
        return self._named[server]

    async def _ask_for(self, server: str) -> JsonObject:
        with trio.move_on_after(ROOTS_TIMEOUT):
            answer = await self._ask(server)
            if not (isinstance(answer, dict) and is_answer(LIST_ROOTS, answer)):
                raise HostError(f"The client's answer is not a valid result of {LIST_ROOTS}")
            if len(answer["roots"]) > MAX_ROOTS:
                raise HostError(f"The client has more roots than the limit of {MAX_ROOTS}")
            return {"roots": await self._permitted(server, answer["roots"])}
        raise HostError(f"The client did not name its roots within {ROOTS_TIMEOUT:g} s")

    async def _permitted(self, name: str, roots: list[JsonObject]) -> list[JsonObject]:
        """Filter a client's roots for the server `name`.

        If the host has `roots`, only those within them pass. Otherwise all pass if the client is
        the operator's and on this machine, or if the server is remote or sandboxed. Else none pass.
        """
        fleet = self._client.account.fleet
        if (bounds := fleet.shared.options.roots) is not None:
            await preload("urllib.request")
            folders = folders_of(fleet.shared.settings.cwd, bounds)
            return await off_loop(
                lambda: [root for root in roots if _is_within(root["uri"], folders)],
                abandon_on_cancel=True,
            )
        config = fleet.server(name).config
        owns_machine = self._client.account.is_operator and not self._client.is_elsewhere
        return roots if owns_machine or config.is_remote or config.sandbox else []


def _is_within(uri: str, folders: list[Path]) -> bool:
    """Whether `uri` is a `file:` URL inside one of `folders`, with links resolved. This blocks."""
    from urllib.request import url2pathname  # Imported late: it is slow to load.

    try:
        parts = urlsplit(uri)
        # Servers disagree on the meaning of a host, query, fragment or backslash, so refuse those.
        if not uri.startswith("file:///") or any(mark in uri for mark in "?#\\"):
            return False
        path = url2pathname(parts.path)
        if ".." in Path(path).parts:
            return False
        real = Path(os.path.realpath(path))
    except (ValueError, OSError):
        return False
    return any(real.is_relative_to(os.path.realpath(folder)) for folder in folders)
