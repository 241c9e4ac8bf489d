"""Finding out whether another process has overtaken us, with a store that does not check parents.

Only the whole conversation can show that, and it is too long to load before each call. So a writer
first appends a claim to a short list that is kept beside the conversation, naming the entry after
which it will write. If that list has no new claim once our entries are stored, then nobody can have
written before them. If it has, the conversation is loaded, and the first to append has won.
"""

from collections.abc import Mapping

from ..transcript.entries import new_id
from .sessions import Project, SessionKey, follow_parents, overtaken


class WriterClaims:
    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._ours = new_id()
        self._has_staked = False
        self._settled = 0  # This many claims are ours, or belong to writers who can no longer win.

    def _key(self, project: Project) -> SessionKey:
        return {**project.key(self._session_id), "subpath": "claims"}

    async def stake(self, project: Project, *, after: str | None) -> None:
        """Call this before each append. Only the first time costs anything."""
        if not self._has_staked:
            claim = {"type": "claim", "uuid": self._ours, "after": after}
            await project.call("append", self._key(project), [claim])
            self._has_staked = True

    async def is_erased(self, project: Project) -> bool:
        """Whether a deletion has taken the claim that we staked."""
        claims = await project.call("load", self._key(project)) or []
        return not any(isinstance(c, Mapping) and c.get("uuid") == self._ours for c in claims)

    async def verify(self, project: Project, last_stored: str | None) -> None:
        """Raise `SessionStoreError` unless `last_stored` is in the conversation's one history."""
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
        # A writer that means to go on from our last entry may still get there before we do.
        is_open = (isinstance(c, Mapping) and c.get("after") == last_stored for c in claims)
        if self._has_staked and not any(is_open):
            self._settled = len(claims)
