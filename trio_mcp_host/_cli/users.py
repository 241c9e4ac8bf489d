"""This module runs the command `users`, which edits the file of `serve --users FILE`."""

from functools import partial

import trio

from trio_mcp_host import UsersFile

from .sources import Sources
from .terminal import Terminal


async def add_user(
    terminal: Terminal, sources: Sources, file: str, name: str, allow: list[str], deny: list[str]
) -> int:
    add = partial(UsersFile(file).add, name, allowed_tools=allow or None, disallowed_tools=deny)
    await terminal.write_line(await trio.to_thread.run_sync(add))
    terminal.note(f"Added {name}. The file has only the hash, so the token is not shown again.")
    return 0


async def remove_user(terminal: Terminal, sources: Sources, file: str, name: str) -> int:
    await trio.to_thread.run_sync(UsersFile(file).remove, name)
    terminal.note(f"Removed {name}.")
    return 0


async def list_users(terminal: Terminal, sources: Sources, file: str) -> int:
    for name in await trio.to_thread.run_sync(UsersFile(file).names):
        await terminal.write_line(name)
    return 0
