"""This module answers the operator's HTTP pages: `/metrics`, `/status` and `/restart`."""

import collections
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

import attrs

from .._host.status import Status
from .._host.supervisor import Supervisor
from .._json import JsonObject
from .._jsonrpc.codes import INVALID_PARAMS
from .._version import VERSION
from .activity import BUCKETS, MAX_CLIENTS, ClientTally
from .logfile import timestamp
from .messages import ProtocolError
from .service import Service

METRICS_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_PREFIX = "trio_mcp_host_gateway_"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

# A metric's name suffix, its labels and its value.
_Sample = tuple[str, Mapping[str, object], float]


def control_page(path: str) -> str | None:
    """Return the name of the control page at `path`, or None.

    Only the last segment counts, because an application may mount the gateway at any path.
    """
    page = path.rstrip("/").rpartition("/")[2]
    return page if page in ("healthz", "metrics", "status", "restart") else None


@attrs.frozen
class Control:
    """The operator's view of all accounts. The HTTP layer has checked who is asking."""

    service: Service

    def _servers(self) -> Iterator[tuple[Supervisor, JsonObject]]:
        """Yield every copy of every server, with the user and client that it is for."""
        fleets = self.service.activity.fleets
        for fleet, owner in fleets.items():
            for server in (fleet.own if fleet.parent in fleets else fleet.servers).values():
                yield server, owner

    def _sessions(self) -> collections.Counter[tuple[str, str]]:
        """Count the open HTTP sessions by user and client name."""
        return collections.Counter(
            (dispatcher.account.name, client.name)
            for dispatcher in self.service.dispatchers
            for client in dispatcher.sessions.values()
        )

    def status(self) -> JsonObject:
        """Return the document of `GET /status`, which `status --gateway --json` prints.

        It has `version`, `uptime` in seconds, `draining`, `log`, `servers`, `clients` (at most
        1,024, by user and name) and `latest` (the last 50 lines of the log, never with arguments).
        """
        activity, sessions = self.service.activity, self._sessions()
        calls, faults = collections.Counter[str](), collections.Counter[str]()
        for series, count in activity.counts.items():
            calls[series.server] += count
            faults[series.server] += count if series.outcome != "ok" else 0

        def server_entry(server: Supervisor, owner: JsonObject) -> JsonObject:
            status, failure = server.status, server.status.failure
            entry = {
                "name": status.name,
                **owner,
                "status": status.status,
                "tools": len(status.tools),
                "withheld": len(status.withheld),
                "error": failure and failure.cause,
            }
            totals = {"calls": calls[status.name], "not_ok": faults[status.name]}
            return entry if owner else entry | totals

        def client_entry(user: str, client: str) -> JsonObject:
            tally = activity.clients.get((user, client)) or ClientTally()
            return {
                "user": user,
                "client": client,
                "sessions": sessions[user, client],
                "calls": tally.calls,
                "running": tally.running,
                "last_call": tally.last_call and timestamp(tally.last_call),
            }

        clients = dict.fromkeys([*reversed(activity.clients), *sessions])
        return {
            "version": VERSION,
            "uptime": round(time.time() - activity.began),
            "draining": activity.is_draining,
            "log": activity.log and {"dropped": activity.log.dropped},
            "servers": [server_entry(*each) for each in self._servers()],
            "clients": [client_entry(*key) for key in itertools.islice(clients, MAX_CLIENTS)],
            "latest": [entry | {"time": timestamp(entry["time"])} for entry in activity.latest],
        }

    async def restart(self, name: str) -> JsonObject:
        """Restart every copy of a server, wait for them, and report the worst outcome."""
        servers = [server for server, _ in self._servers() if server.config.name == name]
        if not servers:
            raise ProtocolError(INVALID_PARAMS, "There is no server of that name", status=404)
        servers = [server for server in servers if server.status.status != "disabled"]
        if not servers:
            raise ProtocolError(INVALID_PARAMS, "That server is disabled", status=409)
        for server in servers:
            server.restart()
        statuses = [await server.wait_settled() for server in servers]
        worst = max(statuses, key=lambda status: status.status in ("failed", "needs-auth"))
        error = worst.failure and worst.failure.cause
        return {"name": name, "status": worst.status, "instances": len(servers), "error": error}

    def metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format. Each describes itself in its `HELP` line.

        These are plain counters because OpenTelemetry's exporter would need its SDK to record each
        call, which costs several times as much. No label holds a user's name or a client's text, so
        clients cannot create new series. The label `tool` is empty for a call that reached no
        listed tool, and is `(other)` once there are 2,000 series.
        """
        activity = self.service.activity
        statuses = collections.Counter((s.config.name, s.status.status) for s, _ in self._servers())
        withheld = {s.config.name: len(s.status.withheld) for s, own in self._servers() if not own}
        running = sum(tally.running for tally in activity.clients.values())
        families = [
            _family(
                "calls_total",
                "Calls, reads of resources and prompts, by how they ended.",
                (("", series._asdict(), count) for series, count in activity.counts.items()),
            ),
            _family("call_duration_seconds", "How long they took.", self._durations(), "histogram"),
            _family("calls_running", "Calls under way.", [("", {}, running)]),
            _family("sessions", "Open HTTP sessions.", [("", {}, self._sessions().total())]),
            _family(
                "servers",
                "Instances of each server, by status.",
                (
                    ("", {"server": name, "status": status}, statuses[name, status])
                    for name in dict.fromkeys(name for name, _ in statuses)
                    for status in get_args(Status)
                ),
            ),
            _family(
                "server_failures_total",
                "Times that a server failed to start, or dropped.",
                (("", {"server": name}, n) for name, n in activity.server_failures.items()),
            ),
            _family(
                "withheld",
                "Tools and instructions that a lock file keeps back.",
                (("", {"server": name}, count) for name, count in withheld.items()),
            ),
            _family(
                "refusals_total",
                "HTTP requests that were refused, by status.",
                (("", {"status": status}, n) for status, n in activity.refusals.items()),
            ),
            _family(
                "log_dropped_total",
                "Lines that the call log has lost.",
                [("", {}, activity.log.dropped if activity.log else 0)],
            ),
        ]
        return "".join(families).encode(errors="replace")

    def _durations(self) -> Iterator[_Sample]:
        for server, durations in self.service.activity.durations.items():
            counts = itertools.accumulate(durations.counts)
            for bound, count in zip((*BUCKETS, "+Inf"), counts, strict=True):
                yield "_bucket", {"server": server, "le": bound}, count
            yield "_sum", {"server": server}, durations.total
            yield "_count", {"server": server}, sum(durations.counts)


def _family(name: str, meaning: str, samples: Iterable[_Sample], kind: str = "") -> str:
    """Format one metric: its `HELP` and `TYPE` lines, and a line for each sample."""
    kind = kind or ("counter" if name.endswith("_total") else "gauge")
    lines = [f"# HELP {_PREFIX}{name} {meaning}\n", f"# TYPE {_PREFIX}{name} {kind}\n"]
    for ending, labels, value in samples:
        pairs = ",".join(f'{key}="{str(text).translate(_ESCAPES)}"' for key, text in labels.items())
        lines.append(f"{_PREFIX}{name}{ending}{f'{{{pairs}}}' if pairs else ''} {value}\n")
    return "".join(lines)
