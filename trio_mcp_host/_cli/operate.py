"""This module runs `status --gateway` and `restart`, which talk to a running gateway over HTTP."""

import json
import os
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

import httpx2
import trio
from rich.console import Console
from rich.text import Text

from trio_mcp_host import ConfigError, HostError

from .problems import BROKEN, STYLES
from .serve import TOKEN_VARIABLE, own_token
from .sources import Sources
from .terminal import Terminal, clip
from .text import count, exact, one_line

TIMEOUT = 10.0
RESTART_TIMEOUT = 300.0
REFRESH = 1.0
MAX_REPLY = 16 * 1024 * 1024
WIDEST_CELL = 40

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_OUTCOMES = {"ok": "green", "denied": "yellow", "cancelled": "dim", "new": "yellow"}

_Json = dict[str, Any]


class _ControlClient:
    """A client for the `/status` and `/restart` endpoints of a gateway."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable or "@" in parts.netloc or parts.query:
            raise ConfigError("--gateway takes a URL such as http://127.0.0.1:8000/mcp")
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/mcp')}"
        self._is_local = parts.hostname in _LOOPBACK
        self._token = os.environ.get(TOKEN_VARIABLE)
        # The stored token goes only to this machine, so that a mistyped host name cannot receive
        # it.
        if not (self._is_local or self._token):
            raise ConfigError(
                f"set {TOKEN_VARIABLE} to the token of the gateway at {parts.hostname}"
            )

    def client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(timeout=None, trust_env=not self._is_local)

    async def ask(self, http: httpx2.AsyncClient, path: str, body: _Json | None = None) -> _Json:
        """GET `path`, or POST `body` to it, and return the JSON reply.

        Raises:
            HostError: The request failed, or the reply is not a gateway's.
            ConfigError: The token cannot be sent in a header.
        """
        self._token = self._token or await own_token()
        headers = {"authorization": f"Bearer {self._token}"}
        method, limit = ("POST", RESTART_TIMEOUT) if body else ("GET", TIMEOUT)
        received = bytearray()
        try:
            with trio.fail_after(limit):
                async with http.stream(method, self.url + path, headers=headers, json=body) as got:
                    async for piece in got.aiter_raw():
                        received += piece
                        if len(received) > MAX_REPLY:
                            raise HostError(f"{self.url} sent more than {MAX_REPLY >> 20} MiB")
        except trio.TooSlowError:
            raise HostError(f"{self.url} did not answer within {limit:g} s") from None
        # The text of these errors would show the token.
        except (httpx2.LocalProtocolError, UnicodeEncodeError):
            raise ConfigError(f"{TOKEN_VARIABLE} must be ASCII with no spaces") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise HostError(f"cannot reach a gateway at {self.url}: {error}") from None
        if got.status_code == 401:
            raise HostError(f"{self.url} refused the token; set {TOKEN_VARIABLE} to the operator's")
        try:
            reply: _Json = json.loads(received)
            if got.status_code != 200:
                raise HostError(f"{self.url} refused: {one_line(str(reply['error']['message']))}")
            if not {"instances" if body else "latest"} <= reply.keys():
                raise ValueError(path)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = f"{self.url}{path} is not a gateway's: it answered HTTP {got.status_code}"
            raise HostError(problem) from None
        return reply


async def restart(terminal: Terminal, sources: Sources, url: str, server: str) -> int:
    gateway = _ControlClient(url)
    async with gateway.client() as http, terminal.animating():
        terminal.show_busy(lambda: Text(f"Restarting {one_line(server)}"))
        reply = await gateway.ask(http, "/restart", {"server": server})
    several = f" ({reply['instances']} instances)" if reply["instances"] != 1 else ""
    cause = f": {reply['error']}" if reply["error"] else ""
    await terminal.write_line(one_line(f"{server}: {reply['status']}{several}{cause}", 1000))
    return int(reply["status"] in BROKEN)


async def show_gateway(
    terminal: Terminal, sources: Sources, url: str, as_json: bool, once: bool
) -> int:
    gateway = _ControlClient(url)
    async with gateway.client() as http:
        status = await gateway.ask(http, "/status")
        if as_json:
            await terminal.write_json(status)
        elif once or not (terminal.out.is_terminal and terminal.err.is_interactive):
            await terminal.write_report(_report(gateway.url, status, terminal.out, rows=None))
        else:
            await _follow(terminal, gateway, http, status)
    return int(any(server["status"] in BROKEN for server in status["servers"]))


async def _follow(
    terminal: Terminal, gateway: _ControlClient, http: httpx2.AsyncClient, status: _Json
) -> None:
    """Keep the live view up to date until Ctrl-C, even while the gateway restarts."""
    problem = ""

    def view() -> Text:
        console = terminal.err
        lines = _report(gateway.url, status, console, rows=max((console.height - 10) // 3, 1))
        lines.append(Text(problem, "red") if problem else Text("Ctrl-C to leave", "dim"))
        return Text("\n").join(clip(line, console.width, console) for line in lines)

    async with terminal.animating():
        terminal.show(view)
        while True:
            await trio.sleep(REFRESH)
            try:
                status, problem = await gateway.ask(http, "/status"), ""
            except HostError as error:
                problem = one_line(f"Out of date: {error}")


def _report(url: str, status: _Json, console: Console, *, rows: int | None) -> list[Text]:
    """The tables of servers, clients and latest calls. `rows` limits the length of each."""
    hours, seconds = divmod(status["uptime"], 3600)
    title = Text.assemble((one_line(url), "bold"), f"  up {hours} h {seconds // 60} min")
    if status["draining"]:
        title.append("  stopping", "yellow")
    if status["log"] and status["log"]["dropped"]:
        title.append(f"  the log has lost {count(status['log']['dropped'], 'line')}", "red")
    servers = [
        [
            _cell(server["name"]),
            _cell(_who(server)),
            _cell(server["status"], STYLES.get(server["status"], "dim")),
            *(_cell(server.get(key)) for key in ("tools", "withheld", "calls", "not_ok")),
            _cell(server["error"] or "", limit=200),
        ]
        for server in sorted(status["servers"], key=lambda each: each["status"] not in BROKEN)
    ]
    clients = [
        [
            *(_cell(client[key]) for key in ("user", "client", "sessions", "calls", "running")),
            _cell(_clock(client["last_call"])),
        ]
        for client in status["clients"]
    ]
    latest = [
        [
            _cell(_clock(entry["time"])),
            _cell(_who(entry)),
            _cell(entry["server"]),
            _cell(entry.get("tool") or entry.get("prompt") or entry.get("uri")),
            _cell(f"{entry['duration_ms']:,.0f} ms" if "duration_ms" in entry else None),
            _cell(_ending(entry), _OUTCOMES.get(entry["outcome"], "red")),
        ]
        for entry in reversed(status["latest"])
    ]
    tables = [
        (["Server", "For", "Status", "Tools", "Withheld", "Calls", "Not ok", ""], servers),
        (["User", "Client", "Sessions", "Calls", "Running", "Last call"], clients),
        (["Time", "From", "Server", "Tool", "Took", "Outcome"], latest[: rows or 20]),
    ]
    return [title, *(line for head, body in tables for line in _table(head, body, rows))]


def _table(names: list[str], body: list[list[Text]], rows: int | None) -> list[Text]:
    shown = [[Text(name, "bold") for name in names], *body[:rows]]
    for column in zip(*shown, strict=True):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("left", width)
    lines = [Text("  ").join(row) for row in shown]
    for line in lines:
        line.rstrip()
    if rows and len(body) > rows:
        lines[-1] = Text(f"and {len(body) - rows + 1} more; --once shows all", "dim")
    return [Text(), *lines] if body else []


def _cell(value: object, style: str = "", limit: int = WIDEST_CELL) -> Text:
    """A table cell, escaped and cut short, since much of the text is chosen by clients."""
    return Text("-" if value is None else exact(one_line(str(value), limit)), style)


def _who(entry: _Json) -> str | None:
    return "/".join(filter(None, [entry.get("user"), entry.get("client")])) or None


def _ending(entry: _Json) -> str:
    """The text for the Outcome column."""
    if entry["event"] == "withheld":
        return f"withheld: {entry['outcome']}"
    return ": ".join(filter(None, [entry["outcome"], entry.get("reason")]))


def _clock(moment: str | None) -> str | None:
    """An ISO timestamp as the local time of day."""
    return moment and f"{datetime.fromisoformat(moment).astimezone():%H:%M:%S}"
