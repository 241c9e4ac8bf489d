"""This module opens the journal that the options ask for: a new one, a stored one, or a fork."""

from collections.abc import Mapping
from pathlib import Path

import attrs

from .._concurrency import preload
from .._errors import ConfigError, SessionStoreError
from .._values import expand_home
from .cost import Ledger
from .options import AgentOptions
from .stores.journal import Journal, fork
from .stores.project import Project, check_id, follow_parents
from .stores.protocol import STORE_VARIABLE
from .transcript.entries import Entry, new_id
from .transcript.render import render


async def with_store(options: AgentOptions, env: Mapping[str, str]) -> AgentOptions:
    """If the options have no store, give them the SQLite file that `TRIO_MCP_HOST_STORE` names."""
    if options.session_store is None and (path := env.get(STORE_VARIABLE)):
        await preload(f"{__package__}.stores.sqlite")
        from .stores.sqlite import SqliteSessionStore

        return attrs.evolve(options, session_store=SqliteSessionStore(expand_home(path, env)))
    return options


async def open_journal(options: AgentOptions, cwd: Path, ledger: Ledger) -> Journal:
    """Open the conversation's journal, and tie `ledger` to it.

    The ledger starts from what a resumed conversation has cost, and new entries record its total.
    """
    journal = await _open(options, cwd, ledger)
    journal.transcript.read_spent = lambda: ledger.spent
    return journal


async def _open(options: AgentOptions, cwd: Path, ledger: Ledger) -> Journal:
    """Return the journal of a new conversation, of a stored one, or of a fork of a stored one."""
    _check(options)
    session_id = options.session_id or new_id()
    check_id(session_id)
    if options.session_store is None:
        return Journal(None, session_id)
    project = Project(options.session_store, cwd, options.load_timeout_ms)
    deletions = await project.check_unused(session_id) if options.session_id else 0
    if options.resume:
        source, history = options.resume, await project.history(options.resume, abridged=True)
    elif options.continue_conversation and (latest := await _latest(project)):
        source, history = latest
    else:
        return Journal(project, session_id, deletions=deletions)
    journal = _resumed(project, source, history, ledger)
    if options.fork_session:
        copy = await fork(project, source, history, session_id, deletions)
        return Journal(project, session_id, copy)
    return journal


def _check(options: AgentOptions) -> None:
    """Raise `ConfigError` if the options for resuming are invalid or contradict each other."""
    wanted = [name for name in ("resume", "continue_conversation") if getattr(options, name)]
    if options.resume == "":
        raise ConfigError("resume is empty; it must be a conversation's id")
    if wanted and options.session_store is None:
        raise ConfigError(
            f"{wanted[0]} needs a session_store, such as SqliteSessionStore(), or a file's path in "
            f"{STORE_VARIABLE}: without one, no conversation is stored"
        )
    if wanted and options.session_id and not options.fork_session:
        raise ConfigError(
            f"session_id names a new conversation; with {wanted[0]}, set fork_session"
        )
    timeout = options.load_timeout_ms
    if type(timeout) not in (int, float) or not timeout > 0:
        raise ConfigError(f"load_timeout_ms is {timeout!r}; it must be a positive number")


async def _latest(project: Project) -> tuple[str, list[Entry]] | None:
    """The id and the history of the conversation that was last written in this folder."""
    for session in await project.newest_first():
        id = session["session_id"]
        stored = await project.load(id, abridged=True)
        if stored and not project.belongs_elsewhere(stored):
            history = follow_parents(id, stored, abridged=project.abridges)
            if history and history[0]["cwd"] == project.directory:
                return id, history
    return None


def _resumed(project: Project, session_id: str, history: list[Entry], ledger: Ledger) -> Journal:
    """A journal that continues `history`. Raises `SessionStoreError` if that is damaged."""
    try:
        journal = Journal(project, session_id, history)
        # Render once now, so that a damaged entry is found before any server starts.
        render(journal.transcript.entries)
        ledger.restore(journal.transcript.spent)
    except ConfigError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise SessionStoreError(f"conversation {session_id} is damaged ({problem})") from None
    return journal
