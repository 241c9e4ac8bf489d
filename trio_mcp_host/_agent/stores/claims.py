"""This module detects a second writer of a conversation, in a store that does not check parents.

Before a tool call runs, the process must know that no other process has continued the same
conversation first. Loading the whole conversation would show that, but is too slow to do before
every call. So each writer first appends a claim to a short list that is stored beside the
conversation. The claim names the entry after which the writer will append.

After storing its entries, the writer loads that list. If it has no new claim, nobody else can have
written first. Otherwise the writer loads the conversation, in which the first append has won.
"""

from collections.abc import Mapping

from ..transcript.entries import new_id
from .project import Project, follow_parents, overtaken
from .protocol import SessionKey


class WriterClaims:
    """One writer's claim on a conversation, and what it has learnt of other writers' claims."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._ours = new_id()
        self._has_staked = False
        # The length of the list of claims when it was last known that no other writer could win.
        self._settled = 0

    def _key(self, project: Project) -> SessionKey:
        return {**project.key(self._session_id), "subpath": "claims"}

    async def stake(self, project: Project, *, after: str | None) -> None:
        """Append our claim unless it is stored already. Call this before each append."""
        if not self._has_staked:
            claim = {"type": "claim", "uuid": self._ours, "after": after}
            await project.call("append", self._key(project), [claim])
            self._has_staked = True

    async def is_erased(self, project: Project) -> bool:
        """Whether our claim is missing, which means that the conversation has been deleted."""
        claims = await project.call("load", self._key(project)) or []
        return not any(isinstance(c, Mapping) and c.get("uuid") == self._ours for c in claims)

    async def verify(self, project: Project, last_stored: str | None) -> None:
        """Raise `SessionStoreError` if another writer or a deletion came before `last_stored`."""
        claims = await project.call("load", self._key(project)) or []
        if 0 < self._settled == len(claims):
            return
        stored = await project.call("load", project.key(self._session_id)) or []
        if last_stored and not any(
            isinstance(e, Mapping) and e.get("type") == "opening" for e in stored
        ):
            # The conversation has been deleted. Take back what we have appended since.
            await project.discard(self._session_id)
            raise overtaken(self._session_id)
        if all(entry["uuid"] != last_stored for entry in follow_parents(self._session_id, stored)):
            raise overtaken(self._session_id)
        # A writer whose claim names our last entry may still append before we do, so the next check
        # must load the conversation again.
        is_open = (isinstance(c, Mapping) and c.get("after") == last_stored for c in claims)
        if self._has_staked and not any(is_open):
            self._settled = len(claims)
