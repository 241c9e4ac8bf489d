"""This module implements `serve --watch`, which reloads the config when its files change."""

import contextlib
import os
from pathlib import Path

import trio

from trio_mcp_host import (
    ConfigError,
    Host,
)

from .terminal import Terminal
from .trust_store import TrustStore


async def answers_folder() -> Path | None:
    """The folder of approvals, or None if it cannot be made.

    It is watched too, so that `trust` starts a server and `trust --revoke` stops one.
    """
    store = TrustStore()
    with contextlib.suppress(ConfigError):  # Without the folder, no answer can change.
        await trio.to_thread.run_sync(store.create)
        return await trio.to_thread.run_sync(store.folder.resolve)
    return None


async def apply_edits(
    host: Host,
    files: list[Path],
    answers: Path | None,
    may_be_stale: bool,
    terminal: Terminal,
    task_status: trio.TaskStatus[None],
) -> None:
    """Reload the host's config whenever a file that bears on it changes, until cancelled.

    Args:
        host: The host to reload.
        files: The config and settings files, which need not exist.
        answers: The folder of approvals, from `answers_folder`.
        may_be_stale: Whether to reload at once too. The files may have changed, unwatched, while
            the user was answering a question.
        terminal: Where to warn of a reload that failed.
        task_status: Told once the files are being watched.
    """
    try:
        from watchfiles import awatch
    except ImportError:
        raise ConfigError("--watch needs the serve extra: pip install '.[serve]'") from None

    def paths() -> set[Path]:
        """The files to watch now, and the targets of those that are symbolic links."""
        # A folder such as `.claude` may be made later, and is watched from then on.
        present = [file for file in files if os.path.isdir(file.parent)]
        return {*present, *map(Path, map(os.path.realpath, present))}

    def with_content() -> set[Path]:
        return {file for file in files if os.path.isfile(file) and os.path.getsize(file)}

    async def apply() -> None:
        try:
            # Half way through a save, a file may be empty or missing. Reloading then would stop all
            # of its servers.
            in_use.update(now := with_content())
            if gone := in_use - now:
                raise ConfigError(f"{gone.pop()} is empty or missing")
            await host.reload_config()
        except (ConfigError, OSError) as error:
            terminal.warn(f"the servers stay as they were: {error}")

    async def follow_until_relinked(watched: set[Path]) -> None:
        """Apply edits until `paths()` changes, as when a link is pointed elsewhere."""

        def matters(_: object, name: str) -> bool:
            path = Path(name)
            is_answer = path.parent == answers and path.suffix == ".json"
            is_lock = path.name.endswith(".lock.json")
            return is_answer or is_lock or path in watched or paths() != watched

        folders = {path.parent for path in watched} | ({answers} if answers else set())
        # Many editors save by replacing the file, so we watch its folder and not the file itself.
        edits = awatch(
            *filter(os.path.isdir, folders),
            watch_filter=matters,
            stop_event=stopping,
            rust_timeout=0,
            recursive=False,
            ignore_permission_denied=True,
        )
        async with contextlib.aclosing(edits):
            async for _ in edits:
                await apply()
                if paths() != watched:
                    break

    async def follow() -> None:
        try:
            while not stopping.is_set():
                await follow_until_relinked(paths())
        except* OSError as errors:  # As when the system is out of watches.
            terminal.warn(f"edits are not applied from now on: {errors.exceptions[0]}")

    in_use, stopping = with_content(), trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(follow)
        task_status.started()
        try:
            if may_be_stale:
                await apply()
            await trio.sleep_forever()
        finally:
            stopping.set()  # A cancellation does not reach the watcher's thread.
