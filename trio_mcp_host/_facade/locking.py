"""This module implements `Host.check_lock` and `Host.update_lock`.

Both connect the servers and compare their unrestricted lists with the lock files on disk.
`_policy/locked.py` makes the comparison, and `_config/locks.py` reads and writes the files.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import attrs
import trio

from .._concurrency import hidden_nursery, off_loop
from .._config.locks import Lock, read_locks, update_lock
from .._errors import ConfigError, HostError
from .._host.fleet import Fleet
from .._host.supervisor import Supervisor
from .._policy.locked import LockChange, LockedServer, Pin


class _Difference(NamedTuple):
    """How one server differs from its entry in one lock file, which `pin` names."""

    pin: Pin
    changes: Sequence[LockChange]

    def new_entry(self) -> LockedServer | None:
        """Return the entry that accepts the changes, or `None` if it is to be deleted."""
        is_gone = any((c.part, c.kind) == ("server", "removed") for c in self.changes)
        return None if is_gone else self.pin.accepting(self.changes)


async def check(fleet: Fleet, names: Sequence[str]) -> list[LockChange]:
    return [change for each in await _differences(fleet, names) for change in each.changes]


async def update(fleet: Fleet, names: Sequence[str]) -> list[LockChange]:
    """Write the differences to the lock files, apply those files, and return the differences."""
    async with fleet.reloading:
        differences = await _differences(fleet, names)
        changes = [change for each in differences for change in each.changes]
        if missing := next((c.server for c in changes if c.kind == "unchecked"), None):
            status = fleet.server(missing).status
            raise HostError(
                f"nothing was locked, as server {missing!r} is {status.status}"
                + (f": {status.error}" if status.error else "")
            )
        async with fleet.shared.writing_locks:
            written = await off_loop(functools.partial(_write, differences))
            changed = fleet.follow_locks(written)
        for server in changed:
            await server.apply_restrictions()
        return changes


def _write(differences: Sequence[_Difference]) -> dict[Path, Lock]:
    """Write the changes, and return each lock as it now is on disk.

    Files that need no change are read again too, since another process may have updated them.
    """
    entries: dict[Path, dict[str, LockedServer | None]] = {}
    for each in differences:
        if each.changes:
            entries.setdefault(each.pin.file, {})[each.pin.key] = each.new_entry()
    unchanged = read_locks(each.pin.file for each in differences if each.pin.file not in entries)
    written = {path: update_lock(path, its) for path, its in entries.items()}
    return {path: lock for path, lock in unchanged.items() if lock.exists} | written


async def _differences(fleet: Fleet, names: Sequence[str]) -> list[_Difference]:
    """Connect the servers, and compare them with the files, which are read afresh."""
    fleet.check_open()
    paths = [*fleet.locks.files, *([fleet.named_lock.path] if fleet.named_lock else [])]
    files = await off_loop(lambda: read_locks(paths), abandon_on_cancel=True)
    left_over = _left_over(fleet, files, names)
    if names:
        gone = {each.pin.key for each in left_over} - fleet.own.keys()
        servers = [fleet.own_server(name) for name in dict.fromkeys(names) if name not in gone]
    else:
        servers = [server for server in fleet.own.values() if server.status.status != "disabled"]
    pins = [_pins(server, files) for server in servers]
    async with hidden_nursery() as nursery:
        for server in servers:
            nursery.start_soon(_settle, server, fleet.shared.settings.mcp_timeout)
    return [
        _Difference(pin, await server.compare_with(pin))
        for server, its in zip(servers, pins, strict=True)
        for pin in its
    ] + left_over


async def _settle(server: Supervisor, limit: float) -> None:
    """Wait for a server's attempt, and then for any refresh of its list that is due."""
    await server.wait_settled()
    with trio.move_on_after(limit):
        await server.wait_refreshed(needed=True)


def _pins(server: Supervisor, files: dict[Path, Lock]) -> list[Pin]:
    """Return the locks that apply to a server or, if none does yet, the one beside its config."""
    config = server.config
    pins = {pin.file: pin for pin in config.lock_places if files[pin.file].exists}
    pins |= {pin.file: pin for pin in config.pins}
    if not (found := list(pins.values()) or config.lock_places[:1]):
        if server.status.status == "disabled":
            raise HostError(f"server {config.name!r} is disabled or not approved")
        raise ConfigError(
            f"server {config.name!r} has no config file to keep a lock beside: "
            "set the option lock_file"
        )
    return [attrs.evolve(pin, accepted=files[pin.file].servers.get(pin.key)) for pin in found]


def _left_over(fleet: Fleet, files: dict[Path, Lock], names: Sequence[str]) -> list[_Difference]:
    """Return the lock entries whose servers are no longer configured.

    The file of the `lock_file` option may be shared with hosts that have other servers. So its
    entries count as left over only if they are in `names`.
    """
    found = []
    for path, lock in files.items():
        if fleet.named_lock and path == fleet.named_lock.path:
            gone = (lock.servers.keys() & names) - fleet.servers.keys()
        else:
            gone = lock.servers.keys() - fleet.locks.entries[path]
        for key in sorted(gone.intersection(names) if names else gone):
            pin = Pin(path, key, f"await host.update_lock({key!r})")
            change = LockChange(server=key, part="server", kind="removed", file=path, fix=pin.fix)
            found.append(_Difference(pin, [change]))
    return found
