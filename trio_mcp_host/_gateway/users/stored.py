"""This module says where each user's sign-ins are stored, and finds those of users who have left.

A user's tokens are in `users/<hash of Identity.key>` below the host's token store. A running
gateway deletes that folder when the user leaves the users file. If the file is edited while no
gateway runs, the next start has to find the folders that were left behind. It cannot just delete
those that match no user, because other gateways keep their users in the same store. So a sign-in
leaves `owner.json` in the folder: `{"version": 1, "file": ..., "name": ..., "subject": ...}`.

All these functions block.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._drafts import draft_of
from ..user import Identity

FORMAT_VERSION = 1

_OWNER = "owner.json"


def token_folder(store: Path, key: str) -> Path:
    return store / "users" / hashlib.sha256(key.encode()).hexdigest()


def record_owner(store: Path, users_file: Path, identity: Identity) -> None:
    """Create a user's folder, and note in it which users file lists that user."""
    folder = token_folder(store, identity.key)
    for each in (store, folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    owner = {
        "version": FORMAT_VERSION,
        "file": _name_of(users_file),
        "name": identity.user.name,
        "subject": identity.subject,
    }
    with draft_of(folder / _OWNER, json.dumps(owner).encode()) as draft:
        draft.replace(folder / _OWNER)


def find_orphans(
    store: Path, users_file: Path, find: Callable[[str, str | None], Identity | None]
) -> Iterator[Path]:
    """Yield the folders of this file's former users. `find` takes a name and a subject."""
    ours = FORMAT_VERSION, _name_of(users_file)
    for path in list(store.glob(f"users/*/{_OWNER}")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            owner = json.loads(path.read_bytes())
            if (owner["version"], owner["file"]) == ours:
                identity = find(owner["name"], owner["subject"])
                if not (identity and token_folder(store, identity.key) == path.parent):
                    yield path.parent


def _name_of(users_file: Path) -> str:
    """The file itself is not resolved, as a deployment may point a link at each new version."""
    return str(users_file.parent.resolve() / users_file.name)
