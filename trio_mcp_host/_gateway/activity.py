"""Records what the gateway does, for its call log, its metrics and its status.

There is one `Activity` for the gateway. Each request has a `Recorder`, which is told how each of
its calls ended, and turns that into a log entry and a count. `Activity.follow` adds the failures
of servers. Text that a client chose is masked and cut short before it is recorded.

The counters are plain ones, because OpenTelemetry's SDK takes 20 times as long to count a call.
"""

import bisect
import collections
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs
import trio

from .._calls import reads
from .._calls.caller import Call, Denied
from .._calls.toolset import Toolset
from .._errors import CallError, CallTimeoutError, UnknownNameError
from .._host.fleet import Fleet
from .._host.status import ServerStatus
from .._json import JsonObject
from .._secrets import Mask
from .._tools.info import ToolInfo
from .._tools.served import with_servers_name
from .logfile import LogFile

MAX_LATEST = 50  # Entries that the status shows.
MAX_CLIENTS = 1024
MAX_SERIES = 2000  # Past it, further tools are counted together, under `OTHER`.
MAX_NAME = 256
MAX_ARGUMENTS = 16 * 1024  # Characters, in one line of the log.
LINE_SIZE = 512  # An estimate for one line of the log, without its arguments.
OTHER = "(other)"
BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)  # Seconds.

_EVENTS = {"tools/call": "call", "resources/read": "read", "prompts/get": "prompt"}


class Series(NamedTuple):
    """The labels of a counter. A client cannot choose their text, so it cannot add counters."""

    event: str
    server: str
    tool: str
    outcome: str


@attrs.define
class Durations:
    """A histogram: a count for each of `BUCKETS`, and one for all longer times."""

    counts: list[int] = attrs.field(factory=lambda: [0] * (len(BUCKETS) + 1))
    total: float = 0.0


@attrs.define
class ClientTally:
    """How many calls one client has made, how many are running, and when the last one ended."""

    calls: int = 0
    running: int = 0
    last_call: float | None = None


class Activity:
    """The counters, the latest entries and the log of one gateway."""

    def __init__(self, log: LogFile | None, *, logs_arguments: bool) -> None:
        self.log = log
        self.logs_arguments = logs_arguments
        self.began = time.time()
        self.now = trio.lowlevel.current_clock().current_time
        self.latest = collections.deque[JsonObject](maxlen=MAX_LATEST)
        self.counts = collections.Counter[Series]()
        self.durations = collections.defaultdict[str, Durations](Durations)  # By server.
        self.server_failures = collections.Counter[str]()
        self.refusals = collections.Counter[int]()  # By HTTP status.
        self.clients: dict[tuple[str, str], ClientTally] = {}  # The least recently active first.
        self.fleets: dict[Fleet, JsonObject] = {}  # With the user and client that each is for.
        self.own_secrets: Callable[[], Iterable[str]] = tuple
        self.is_draining = False
        self._unfinished = 0
        self._finishing = trio.lowlevel.ParkingLot()

    # Stopping

    def begin_work(self) -> None:
        """Count one more thing that `drain` waits for, until `end_work`."""
        self._unfinished += 1

    def end_work(self) -> None:
        self._unfinished -= 1
        if self.is_draining:
            self._finishing.unpark_all()

    async def drain(self) -> None:
        """Have new requests refused, and wait until the open ones have been answered."""
        self.is_draining = True
        await trio.lowlevel.checkpoint()
        while self._unfinished:
            await self._finishing.park()

    # Entries

    def tally_of(self, user: str, client: str) -> ClientTally:
        key = user, client
        tally = self.clients[key] = self.clients.pop(key) if key in self.clients else ClientTally()
        if len(self.clients) > MAX_CLIENTS:
            # Keep a client that has a call under way, or the status would lose count of it.
            idle = (name for name, its in self.clients.items() if not its.running and name != key)
            if oldest := next(idle, None):
                del self.clients[oldest]
        return tally

    def note(self, entry: JsonObject, arguments: JsonObject | None = None, size: int = 0) -> None:
        """Record an entry. Only the log gets the `arguments`, which take about `size` bytes."""
        self.latest.append(entry)
        if self.log:
            line = entry if arguments is None else entry | {"arguments": arguments}
            self.log.put(line, LINE_SIZE + size)

    def count(self, series: Series, seconds: float) -> None:
        if series not in self.counts and len(self.counts) >= MAX_SERIES:
            series = series._replace(tool=OTHER)
        self.counts[series] += 1
        durations = self.durations[series.server]
        durations.counts[bisect.bisect_left(BUCKETS, seconds)] += 1
        durations.total += seconds

    # Servers

    async def follow(
        self,
        fleet: Fleet,
        owner: JsonObject,
        *,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Record the failures and withheld tools of the servers of `fleet`, until it closes.

        Servers that it inherits from a fleet which is followed already are left to that fleet.
        `owner` has the user and the client that these servers run for.
        """
        last: dict[str, ServerStatus] = {}

        def note(status: ServerStatus) -> None:
            if status.name in fleet.own or fleet.parent not in self.fleets:
                self._note_status(status, last.get(status.name), owner)
                last[status.name] = status

        if fleet in self.fleets:
            task_status.started()
            return
        self.fleets[fleet] = owner
        try:
            with fleet.shared.status_changes.watch() as statuses:
                # Loop over statuses, not servers: the variable would keep the last server alive.
                for status in [server.status for server in fleet.servers.values()]:
                    note(status)
                task_status.started()
                async for status in statuses:
                    note(status)
        finally:
            del self.fleets[fleet]

    def _note_status(
        self, status: ServerStatus, before: ServerStatus | None, owner: JsonObject
    ) -> None:
        def note(event: str, **fields: object) -> None:
            self.note({"time": time.time(), "event": event, **owner, "server": name, **fields})

        name, failure = status.name, status.failure
        is_new = not before or (before.status, before.failure) != (status.status, failure)
        if failure and is_new and status.status in ("pending", "failed", "needs-auth"):
            self.server_failures[name] += 1
            outcome = "retrying" if status.status == "pending" else status.status
            # Not its stderr, which may quote any user's arguments.
            note("server_failure", outcome=outcome, reason=failure.kind, cause=failure.cause[:1000])
        known = {(change.part, change.tool) for change in before.withheld} if before else ()
        for change in status.withheld:
            if (change.part, change.tool) not in known:
                tool = change.tool and change.tool[:MAX_NAME]
                note("withheld", tool=tool, part=change.part, outcome=change.kind)


class Masking:
    """Masks secrets in what is recorded of one user's requests: the servers' and the tokens."""

    def __init__(self, activity: Activity, fleet: Fleet) -> None:
        self.tokens = collections.deque[str](maxlen=4)  # The latest that this user has sent.
        self._activity = activity
        self._fleet = fleet
        self._names: dict[str, str] = {}

    def mask(self) -> Mask:
        redactors = (server.redact for server in self._fleet.servers.values())
        return Mask(redactors, [*self._activity.own_secrets(), *self.tokens])

    def client_name(self, client_info: object) -> str:
        given = client_info.get("name") if isinstance(client_info, dict) else None
        if not isinstance(given, str) or len(given) > MAX_NAME:
            return "" if given is None else OTHER
        if (name := self._names.get(given)) is None:
            if len(self._names) >= MAX_LATEST:
                self._names.clear()
            name = self._names[given] = self.mask().text(given)
        return name


class Recorder:
    """Records each call that one request makes. It is the `Caller.on_end` of that request.

    A request that runs a program makes many calls. A request that made none by the end of its
    `with` block, as for an unknown prompt, gets one entry then.
    """

    def __init__(
        self,
        activity: Activity,
        masking: Masking,
        sender: JsonObject,
        method: str,
        params: JsonObject,
    ) -> None:
        self._activity = activity
        self._masking = masking
        self._sender = sender  # The user, the client and any group.
        self._event = _EVENTS.get(method)
        self._params = params
        self._has_noted = False

    def __enter__(self) -> "Recorder":
        self._began = self._activity.now()
        self._tally = self._activity.tally_of(self._sender["user"], self._sender["client"])
        self._tally.running += 1
        self._activity.begin_work()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._tally.running -= 1
        self._activity.end_work()
        if self._event and not self._has_noted:  # The request named nothing that could run.
            name, ending = self._masked(self._params.get("name")), error or {"isError": True}
            self._note("", name, "", ending, self._activity.now() - self._began, None, False)

    def __call__(self, call: Call, ending: JsonObject | BaseException, seconds: float) -> None:
        if call.is_local and call.name in (reads.READ_RESOURCE.name, reads.GET_PROMPT.name):
            name, arguments = (
                self._masked(call.arguments.get("name")),
                self._params.get("arguments"),
            )
            self._note(call.tool.server, name, "", ending, seconds, arguments, False)
        else:
            is_known = bool(call.server) or call.is_local
            name = call.tool.tool[:MAX_NAME] if is_known else self._masked(call.tool.tool)
            is_inner = self._params.get("name") in ("RunCode", "call_tool") and (
                name != self._params["name"] or not call.is_local
            )
            label = name if is_known else ""
            self._note(call.tool.server, name, label, ending, seconds, call.arguments, is_inner)

    def _masked(self, given: object) -> str:
        return self._masking.mask().value(given, MAX_NAME)[0] if isinstance(given, str) else ""

    def _note(
        self,
        server: str,
        name: str,
        label: str,
        ending: JsonObject | BaseException,
        seconds: float,
        arguments: JsonObject | None,
        is_inner: bool,
    ) -> None:
        """Count one finished call, read or prompt, and add its entry to the log."""
        event, outcome = self._event or "call", _outcome_of(ending)
        entry: JsonObject = {"time": time.time(), "event": event, **self._sender}
        entry["server"] = server or None
        if event != "read":
            entry["tool" if event == "call" else "prompt"] = name
        elif isinstance(uri := self._params.get("uri"), str):
            entry["uri"] = self._masking.mask().uri(uri)
        if is_inner:
            entry["via"] = self._params["name"]
        entry["duration_ms"], entry["outcome"] = round(seconds * 1000, 1), outcome
        if outcome == "failed" and isinstance(ending, CallError):
            entry["reason"] = ending.failure.kind  # An error's text may quote the arguments.
        self._has_noted = True
        self._tally.calls += 1
        self._tally.last_call = entry["time"]
        self._activity.count(Series(event, server, label, outcome), seconds)
        if self._activity.logs_arguments and isinstance(arguments, dict):
            self._activity.note(entry, *self._masking.mask().value(arguments, MAX_ARGUMENTS))
        else:
            self._activity.note(entry, None, len(entry.get("uri", "")))


def note_miss(
    toolset: Toolset, name: str, arguments: JsonObject, error: BaseException, seconds: float
) -> None:
    """Record a call whose tool was not found or not served.

    The client is only told that the tool is unknown. The log says `denied` if it was kept back.
    """
    if on_end := toolset.caller.on_end:
        servers, prefixes = toolset.fleet.servers, toolset.fleet.prefixes
        name = with_servers_name(name, prefixes)
        server = max(
            (each for each in servers if name.startswith(f"{each}__")), key=len, default=""
        )
        tool = ToolInfo(name=name, server=server, tool=name.removeprefix(f"{server}__"))
        call = Call(name, tool, None, arguments, "")
        if server and tool.tool in servers[server].restricted.taken_away:
            error = call.denied("Its server's entry or lock file keeps it back.")
        on_end(call, error, seconds)


def _outcome_of(ending: JsonObject | BaseException) -> str:
    if not isinstance(ending, BaseException):
        return "error" if ending["isError"] else "ok"
    if isinstance(ending, Denied):
        return "denied"
    if isinstance(ending, UnknownNameError):
        return "unknown"
    if isinstance(ending, CallTimeoutError):
        return "timeout"
    return "failed" if isinstance(ending, Exception) else "cancelled"
