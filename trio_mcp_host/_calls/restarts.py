"""Keeps a model from relying on state that a server has lost.

Suppose that a model calls `use scratch`, the server restarts, and the model then calls `wipe`. That
call would reach the default database. To prevent this, we record for each server the id of the
handshake under which the model's calls were sent. A restart, an idle stop and a renewed session
each lead to a new handshake. Once the id differs, only read-only calls are sent, until the model
has been told that the state is gone.
"""

from collections.abc import Callable, Iterable, Mapping

import attrs

from .._host.supervisor import Supervisor
from .._protocol.envelope import MODERN
from .._protocol.handshake import Agreement
from .._tools.info import ToolInfo

_ADVICE = (
    "Whatever it held in memory, such as a chosen database or an open transaction, is gone. "
    "Set that up again before you rely on it."
)


@attrs.define(eq=False, repr=False)
class Restarts:
    """Tracks, for one conversation or gateway client, which servers have lost their state."""

    # For each server, the id of the handshake under which it was called. A conversation stores
    # this.
    used: dict[str, str] = attrs.field(factory=dict)
    # For each server, the id of its current handshake when `mention` last reported it.
    _mentioned: dict[str, str | None] = attrs.field(factory=dict)
    # In the gateway, a copy of the records as they were when the request arrived.
    _used_on_arrival: Mapping[str, str] = attrs.field(factory=dict)
    # In the gateway, the same as `used`, but for one connection of the client.
    _used_on_connection: dict[str, str] = attrs.field(factory=dict)
    called: Supervisor | None = attrs.field(default=None, init=False)  # The server called last.

    def for_request(self, used_on_connection: dict[str, str]) -> "Restarts":
        """Return a tracker for one request to the gateway, which shares this tracker's records.

        The request is checked against the records as they are now. Its model wrote it before
        reading any notice that a concurrent request returns, so such a notice must not let it
        through.

        Clients that have no session and the same name share `used`. Each connection therefore has
        its own record too, so that a notice sent on one connection does not unblock a call on
        another.
        """
        on_arrival = self.used | used_on_connection
        return Restarts(self.used, self._mentioned, on_arrival, used_on_connection)

    def guard(
        self, server: Supervisor, tool: ToolInfo, refusal: Callable[[str], Exception]
    ) -> Callable[[Agreement], None]:
        """Return a check to run just before each attempt to send one call.

        The check raises `refusal(message)` if the server has lost its state, unless the tool is
        read-only.
        """
        name, is_first = server.config.name, False

        def check(agreement: Agreement) -> None:
            nonlocal is_first
            self.called = server
            if server.config.type == "http" and agreement.version == MODERN:
                self.used.pop(name, None)  # It has no session, so a reconnection loses nothing.
                return
            used = self._used_on_arrival.get(name) or self.used.get(name)
            is_first |= used is None  # A first call relies on no state, even if it is resent.
            if is_first or used == agreement.id:
                self._used_on_connection[name] = agreement.id
                if is_first or name not in self.used:
                    self.used[name] = agreement.id
            elif not tool.read_only:
                raise refusal(
                    f"{tool.name} did not run: server {name!r} has lost its state since your "
                    "earlier call. Set up again whatever this call relies on, then repeat it."
                )

        return check

    def take_news(self, servers: Mapping[str, Supervisor] | None = None) -> str:
        """Return a notice for the model about servers that have lost state, and unblock them.

        This covers `servers`, or by default the server called last. The notice is empty if no state
        was lost.
        """
        if servers is None:
            servers = {self.called.config.name: self.called} if self.called else {}
        lost = {}
        for record in (self.used, self._used_on_connection):
            for name in [n for n in record if n in servers and _has_lost(servers[n], record)]:
                lost[name] = record.pop(name)
                self._mentioned.pop(name, None)
        return _news(lost)

    def mention(self) -> str:
        """Return a notice to add to a result, if the server called last has lost its state.

        Each restart is mentioned once. Unlike `take_news`, this does not unblock calls, because a
        client may show its model only the result's `structuredContent`, and so drop the notice.
        """
        if not (self.called and _has_lost(self.called, self.used)):
            return ""
        name, handshake = self.called.config.name, _handshake_of(self.called)
        if name in self._mentioned and self._mentioned[name] == handshake:
            return ""
        self._mentioned[name] = handshake
        return _news([name])


def _has_lost(server: Supervisor, record: Mapping[str, str]) -> bool:
    """Return whether the server's handshake differs from the recorded one.

    A server that cannot be called is not reported until it is back.
    """
    used = record.get(server.config.name)
    can_be_called = server.status.status in ("connected", "pending")
    return used is not None and can_be_called and used != _handshake_of(server)


def _handshake_of(server: Supervisor) -> str | None:
    return session.agreement.id if (session := server.session) else None


def _news(names: Iterable[str]) -> str:
    return "\n".join(
        f"Server {name!r} has restarted or was stopped since you first called it. {_ADVICE}"
        for name in names
    )
