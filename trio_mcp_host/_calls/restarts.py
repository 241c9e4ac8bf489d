"""Keeping a model from relying on state that a server has lost.

A model calls `use scratch`, the server restarts, and the model's `wipe` would reach the default
database. So for each server we note the handshake under which the model's calls were sent. A
restart, a stop when idle and a renewed session each end in another handshake. Until the model has
been told of that, only its read-only calls are sent.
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


@attrs.define
class Restarts:
    """What one model, a conversation's or a gateway client's, takes its servers to remember."""

    _used: dict[str, Agreement] = attrs.field(factory=dict)  # By server.
    # The handshake that was the latest when `mention` last spoke of each server.
    _mentioned: dict[str, Agreement | None] = attrs.field(factory=dict)
    _used_on_arrival: Mapping[str, Agreement] = attrs.field(factory=dict)
    called: Supervisor | None = attrs.field(default=None, init=False)  # The last.

    def for_request(self) -> "Restarts":
        """For a gateway's request. It was written before any news that another request brings."""
        return Restarts(self._used, self._mentioned, dict(self._used))

    def guard(
        self, server: Supervisor, tool: ToolInfo, refusal: Callable[[str], Exception]
    ) -> Callable[[Agreement], None]:
        """A check to make each time that one call is about to be sent."""
        name, is_first = server.config.name, False

        def check(agreement: Agreement) -> None:
            nonlocal is_first
            self.called = server
            if server.config.type == "http" and agreement.version == MODERN:
                self._used.pop(name, None)  # It has no session, so a reconnection loses nothing.
                return
            used = self._used_on_arrival.get(name) or self._used.get(name)
            if used is None or is_first:  # A first call that is sent again has left no state.
                self._used[name], is_first = agreement, True
            elif used is not agreement and not tool.read_only:
                raise refusal(
                    f"{tool.name} did not run: server {name!r} has lost its state since your "
                    "earlier call. Set up again whatever this call relies on, then repeat it."
                )

        return check

    def take_news(self, servers: Mapping[str, Supervisor] | None = None) -> str:
        """What to tell the model of `servers`, or of the one called. Its later calls then run."""
        if servers is None:
            servers = {self.called.config.name: self.called} if self.called else {}
        lost = [name for name in self._used if name in servers and self._has_lost(servers[name])]
        for name in lost:
            del self._used[name]
            self._mentioned.pop(name, None)
        return _news(lost)

    def mention(self) -> str:
        """The news of the server called, once, to go with a result. The check stays.

        A client may show its model only a result's `structuredContent`, so this may go unheard.
        """
        if not (self.called and self._has_lost(self.called)):
            return ""
        name, agreement = self.called.config.name, _agreement_of(self.called)
        if name in self._mentioned and self._mentioned[name] is agreement:
            return ""
        self._mentioned[name] = agreement
        return _news([name])

    def _has_lost(self, server: Supervisor) -> bool:
        """A server that cannot be called is no news until it is back."""
        used = self._used.get(server.config.name)
        can_be_called = server.status.status in ("connected", "pending")
        return used is not None and can_be_called and used is not _agreement_of(server)


def _agreement_of(server: Supervisor) -> Agreement | None:
    return session.agreement if (session := server.session) else None


def _news(names: Iterable[str]) -> str:
    return "\n".join(
        f"Server {name!r} has restarted or was stopped since you first called it. {_ADVICE}"
        for name in names
    )
