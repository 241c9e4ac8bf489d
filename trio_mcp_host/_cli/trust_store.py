"""This module stores the user's answers about projects' servers.

The answers are in the user's data folder, so a project cannot ship its own approval. Each answer is
a JSON file, named by a hash of its project and server, and is replaced atomically. Processes
therefore need no lock, and cannot overwrite each other's answers about other servers. A file that
cannot be understood is ignored, and the user is asked again.
"""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs
import platformdirs
import trio

from trio_mcp_host import ConfigError

FORMAT = 1
MAX_FILE_SIZE = 1024 * 1024

_TEXT = attrs.validators.instance_of(str)


@attrs.frozen(order=True)
class TrustAnswer:
    """The user's decision on one entry of one project. Its fields are the stored format."""

    project: str = attrs.field(validator=_TEXT)  # The folder, with its links resolved.
    server: str = attrs.field(validator=_TEXT)
    digest: str = attrs.field(validator=_TEXT)  # The entry's digest when the user answered.
    approved: bool = attrs.field(validator=attrs.validators.instance_of(bool))


class TrustStore:
    """The folder of answers. Every method blocks, and may raise `ConfigError`."""

    def __init__(self) -> None:
        self.folder = platformdirs.user_data_path("trio-mcp-host") / "trust"

    def create(self) -> None:
        with self._checked():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def find(self, project: str, servers: list[str]) -> dict[str, TrustAnswer]:
        """The stored answers about these servers of `project`, by server name."""
        with self._checked():
            answers = [_read(self._path(project, server)) for server in servers]
        return {each.server: each for each in answers if each and each.project == project}

    def everything(self) -> list[TrustAnswer]:
        with self._checked():
            return sorted(filter(None, map(_read, self.folder.glob("*.json"))))

    def save(self, answers: list[TrustAnswer]) -> None:
        self.create()
        with self._checked():
            for answer in answers:
                descriptor, draft = tempfile.mkstemp(".tmp", dir=self.folder)
                try:
                    with open(descriptor, "w", encoding="ascii") as file:
                        json.dump({"format": FORMAT, **attrs.asdict(answer)}, file)
                    os.replace(draft, self._path(answer.project, answer.server))
                finally:
                    Path(draft).unlink(missing_ok=True)

    def forget(self, answers: list[TrustAnswer]) -> None:
        with self._checked():
            for answer in answers:
                self._path(answer.project, answer.server).unlink(missing_ok=True)

    def _path(self, project: str, server: str) -> Path:
        key = hashlib.sha256(json.dumps([project, server]).encode()).hexdigest()
        return self.folder / f"{key}.json"

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        """Refuse a folder that others can write to, and turn `OSError` into `ConfigError`."""
        try:
            if sys.platform != "win32" and self.folder.exists():
                status = self.folder.stat()
                if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                    raise ConfigError(
                        "another account could have written your stored approvals\n"
                        f"Delete this folder, and you are asked again: {self.folder}"
                    )
            yield
        except OSError as error:
            raise ConfigError(
                f"approvals cannot be kept in {self.folder}: {error.strerror}\n"
                "To run these servers without a stored approval, add: --config .mcp.json"
            ) from None


async def project_at(folder: str = ".") -> str:
    """The real path of `folder`, which is the key for the answers about it."""
    return await trio.to_thread.run_sync(os.path.realpath, folder)


def _read(path: Path) -> TrustAnswer | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        with path.open("rb") as file:
            record = json.loads(file.read(MAX_FILE_SIZE))
        if isinstance(record, dict) and record.pop("format", None) == FORMAT:
            return TrustAnswer(**record)
    return None
