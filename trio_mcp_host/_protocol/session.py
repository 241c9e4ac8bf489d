"""The Model Context Protocol over one connection. A request raises `Fault` when it fails.

A request passes through `request` (its rounds of questions, or its task), `send` (recovery, if the
server has forgotten us) and `send_once` (the revision's envelope).
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import trio

from .._concurrency import call_safely, preload
from .._config.options import HostOptions
from .._json import JsonObject
from .._jsonrpc.codes import METHOD_NOT_FOUND, URL_REQUIRED
from .._jsonrpc.failures import ErrorReply, Fault
from .._jsonrpc.peer import Peer
from .._jsonrpc.transport import Endpoint, Transport
from . import envelope, repair, tasks
from .envelope import finished
from .handshake import Agreement
from .input_required import Rounds
from .paging import read_pages
from .questions import Caller, Questions
from .recovery import Recovery
from .subscriptions import Subscription, Subscriptions

if TYPE_CHECKING:
    import mcp_types

T = TypeVar("T")

# `mcp.types` loads in a thread while the server boots. That thread holds the interpreter's lock for
# 5 ms at a time, so a server that is quick gets this long to connect without it.
HEAD_START = 0.125


@attrs.frozen(kw_only=True)
class Listing:
    """What a server says of itself and its tools. This is what the cache holds."""

    tools: list[JsonObject]
    server_info: dict[str, str] | None
    instructions: str | None
    has_resources: bool
    ttl: float
    capabilities: JsonObject = attrs.field(factory=dict)


class Session:
    def __init__(
        self,
        endpoint: Endpoint,
        make_transport: Callable[[Endpoint, Peer], Transport],
        options: HostOptions,
    ) -> None:
        self.peer = Peer(endpoint, make_transport, self)
        self.agreement = Agreement("", {}, None, None)
        self.tools_changed = trio.Event()
        self.questions = Questions(endpoint.config.name, options, endpoint.settings.cwd, self.peer)
        self.subscriptions = Subscriptions(self)
        self.send = Recovery(self, endpoint.settings.mcp_timeout).send
        self.tasks: set[tasks.Task] = set()
        self._endpoint = endpoint
        self._options = options
        self.nursery: trio.Nursery | None = None
        self._has_types = False
        self.mirrors: dict[str, envelope.Mirrors] = {}
        self._task_only: set[str] = set()
        self._tools_expire = math.inf

    @property
    def is_modern(self) -> bool:
        return self.agreement.version == envelope.MODERN

    async def run(self) -> None:
        """Serve the connection until it closes."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.peer.idle.run)
            nursery.start_soon(self._load_types, HEAD_START)
            self.nursery = nursery
            try:
                await self.peer.closed.wait()
            finally:
                self.nursery = None
                self.subscriptions.reopen()  # They find the connection closed, and end.
            nursery.cancel_scope.cancel()

    async def _load_types(self, delay: float = 0) -> None:
        """Start-up needs none of `mcp.types`. Results do, and arguments need pydantic."""
        await trio.sleep(delay)
        await preload("mcp_types")
        self._has_types = True

    def capabilities(self, *, modern: bool, caller: Caller | None = None) -> JsonObject:
        offered = self.questions.capabilities(caller)
        extensions: JsonObject = {tasks.EXTENSION: {}} if modern else {}
        extensions |= {
            name: dict(value) for name, value in self._endpoint.settings.extensions.items()
        }
        return offered | {"extensions": extensions} if extensions else offered

    # What the server sends unasked

    def on_request(
        self, request: object, method: str, params: JsonObject | None, callers: Mapping[int, object]
    ) -> None:
        if self.is_modern:
            return  # It has no business asking, and a client must not write responses.
        if method == "ping":
            self.peer.answer(request, {})
        else:
            askers = {number: who for number, who in callers.items() if isinstance(who, Caller)}
            waiting = {number: who for number, who in askers.items() if self.peer.awaits(number)}
            absent = [who for number, who in askers.items() if number not in waiting]
            # Between two polls, a task has no request open.
            related = repair.dig(params, "_meta", f"{envelope.PREFIX}related-task", "taskId")
            absent += [task.caller for task in self.tasks if task.id == related]
            self.questions.start(self.nursery, request, method, params or {}, waiting, absent)

    def on_notification(self, method: str, params: JsonObject) -> None:
        if method == "notifications/message":
            if self._options.on_log:
                level, data = str(params.get("level")), self._masked(params.get("data"))
                call_safely("on_log", self._options.on_log, self._endpoint.config.name, level, data)
        elif method == "notifications/cancelled":
            self.questions.withdraw(params.get("requestId"))
        elif method in ("notifications/progress", "notifications/tasks/status"):
            for task in self.tasks:
                task.on_notification(method, params)
        else:
            if method == "notifications/tools/list_changed":
                self.tools_changed.set()
            self.subscriptions.route(method, params)

    def on_late_result(self, result: JsonObject) -> None:
        """The call was cancelled before we learnt that it had become a task."""
        task = result if result.get("resultType") == "task" else result.get("task")
        if isinstance(task_id := repair.dig(task, "taskId"), str):
            self.send_and_forget("tasks/cancel", {"taskId": task_id})

    def on_gap(self) -> None:
        self.tools_changed.set()
        self.subscriptions.report_everything()

    def _masked(self, data: object, depth: int = 0) -> Any:
        if isinstance(data, dict) and depth < 16:
            redact = self._endpoint.redact
            return {redact(key): self._masked(value, depth + 1) for key, value in data.items()}
        if isinstance(data, list) and depth < 16:
            return [self._masked(value, depth + 1) for value in data]
        return self._endpoint.redact(str(data)) if isinstance(data, str | list | dict) else data

    async def ask_for_logs(self) -> None:
        """From revision 2026-07-28 the level travels in each request's `_meta` instead."""
        if self._options.on_log and self.agreement.offers("logging") and not self.is_modern:
            with contextlib.suppress(Fault), trio.move_on_after(1):
                await self.send_once(
                    "logging/setLevel", {"level": self._endpoint.settings.log_level}
                )

    async def keep_listening(self) -> None:
        """Hear of changes to the tools, if the server will tell."""
        if self.agreement.offers("tools", "listChanged"):
            changes = Subscription(["tools"], [], lambda *_: self.tools_changed.set())
            with contextlib.suppress(Fault):
                await self.subscriptions.hold(changes, patient=True)

    # Any request

    async def request(
        self, method: str, params: Mapping[str, Any] | None, caller: Caller
    ) -> JsonObject:
        """The result of any request that an application makes, however many rounds it takes.

        An application that declares extensions may know more types of result than we do.
        """
        if not self._has_types:
            await self._load_types()
        sent = first = _as_json(params, caller.meta)
        rounds = None
        answered = False
        try:
            while True:
                try:
                    result = await self.send(method, sent, caller)
                except Fault as fault:
                    if not (isinstance(fault, ErrorReply) and fault.code == URL_REQUIRED):
                        # Whatever became of this round, an earlier one ran.
                        raise fault.for_request(may_have_run=True) if rounds else fault from None
                    rounds = rounds or Rounds(self.questions, caller)
                    await rounds.visit(fault)
                    continue
                kind = result.get("resultType") or "complete"
                if kind == "input_required":
                    rounds = rounds or Rounds(self.questions, caller)
                    sent = first | await rounds.answer(result)
                elif kind == "task" and method == "tools/call":
                    return await tasks.Task(self, caller).follow(result)
                else:
                    answered = True
                    return result if self._endpoint.settings.extensions else finished(result)
        finally:
            self.questions.caller_left(caller, answered=answered)

    def send_once(
        self, method: str, params: JsonObject | None, owner: object = None
    ) -> Awaitable[JsonObject]:
        if not isinstance(owner, Caller):
            return self.peer.request(method, *self._wrap(method, params), caller=owner)
        params, headers = self._wrap(method, params, owner)
        return self.peer.request(
            method,
            params,
            headers,
            idle=owner.idle,
            on_progress=owner.on_progress,
            caller=owner,
            user=owner.user,
        )

    def send_and_forget(self, method: str, params: JsonObject) -> None:
        self.peer.send_request(method, *self._wrap(method, params))

    def _wrap(
        self, method: str, params: JsonObject | None, caller: Caller | None = None
    ) -> tuple[JsonObject | None, Mapping[str, str]]:
        if not self.is_modern:
            return params or None, {"mcp-protocol-version": self.agreement.version}
        params = params or {}
        level = {f"{envelope.PREFIX}logLevel": self._endpoint.settings.log_level}
        meta = envelope.modern_meta(self.capabilities(modern=True, caller=caller))
        meta = (level if self._options.on_log else {}) | params.get("_meta", {}) | meta
        is_http = self._endpoint.config.type == "http"
        headers = envelope.modern_headers(method, params, self.mirrors) if is_http else {}
        return params | {"_meta": meta}, headers

    # Lists

    async def list_tools(self) -> Listing:
        self.tools_changed = trio.Event()
        entries, ttl = await self.read_tools(self.send)
        # A legacy server says nothing of how long its list holds.
        self._tools_expire = trio.current_time() + ttl if ttl or self.is_modern else math.inf
        return Listing(
            tools=entries,
            server_info=self.agreement.server_info,
            instructions=self.agreement.instructions,
            has_resources=self.agreement.offers("resources"),
            ttl=ttl,
            capabilities=self._masked(self.agreement.capabilities),
        )

    def expire_tools(self) -> None:
        """Have the tools listed again, if the list's `ttlMs` has passed."""
        if trio.current_time() >= self._tools_expire:
            self._tools_expire = math.inf
            self.tools_changed.set()

    async def read_tools(self, send: Callable[..., Any]) -> tuple[list[JsonObject], float]:
        offers = self.agreement.offers
        found: dict[str, JsonObject] = {}
        mirrors: dict[str, envelope.Mirrors] = {}

        def read(entry: object) -> None:
            tool = repair.tool(entry)
            if tool["name"] not in found:
                if self.is_modern and self._endpoint.config.type == "http":
                    mirrors[tool["name"]] = envelope.find_mirrors(tool["inputSchema"])
                found[tool["name"]] = tool

        ttl = 0.0
        # A server that declares nothing at all may have tools all the same.
        if offers("tools") or not (offers("resources") or offers("prompts")):
            try:
                fetch = partial(send, "tools/list")
                _, ttl = await read_pages(self._endpoint, fetch, "tools", read)
            except ErrorReply as reply:
                if offers("tools") and reply.code != METHOD_NOT_FOUND:
                    raise
        self.mirrors = mirrors
        self._task_only = {
            name
            for name, tool in found.items()
            if repair.dig(tool, "execution", "taskSupport") == "required"
        }
        return list(found.values()), ttl

    async def list_all(
        self, method: str, key: str, read: Callable[[object], T], caller: Caller
    ) -> list[T]:
        try:
            fetch = partial(self.request, method, caller=caller)
            return (await read_pages(self._endpoint, fetch, key, read))[0]
        except ErrorReply as reply:
            if reply.code != METHOD_NOT_FOUND:
                raise
            return []

    async def _list(self, method: str, key: str, model: str, caller: Caller) -> list[Any]:
        await preload("mcp_types")
        import mcp_types

        if not self.agreement.offers(method.partition("/")[0]):
            return []
        return await self.list_all(
            method, key, partial(repair.typed, getattr(mcp_types, model)), caller
        )

    async def list_resources(self, caller: Caller) -> "list[mcp_types.Resource]":
        return await self._list("resources/list", "resources", "Resource", caller)

    async def list_resource_templates(self, caller: Caller) -> "list[mcp_types.ResourceTemplate]":
        method = "resources/templates/list"
        return await self._list(method, "resourceTemplates", "ResourceTemplate", caller)

    async def list_prompts(self, caller: Caller) -> "list[mcp_types.Prompt]":
        return await self._list("prompts/list", "prompts", "Prompt", caller)

    # Requests whose results we mend

    async def call_tool(
        self, tool: str, arguments: Mapping[str, Any], caller: Caller
    ) -> "mcp_types.CallToolResult":
        params = {"name": tool, "arguments": dict(arguments)}
        if tool in self._task_only and self.agreement.offers("tasks", "requests", "tools", "call"):
            result = await tasks.Task(self, caller).begin(params)
        else:
            result = await self.request("tools/call", params, caller)
        return await repair.call_result(finished(result))

    async def read_resource(self, uri: str, caller: Caller) -> "mcp_types.ReadResourceResult":
        result = await self.request("resources/read", {"uri": _text("uri", uri)}, caller)
        return await repair.resource_result(finished(result), uri)

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str], caller: Caller
    ) -> "mcp_types.GetPromptResult":
        texts = {key: _text(f"argument {key!r}", value) for key, value in arguments.items()}
        params = {"name": _text("name", name), "arguments": texts}
        result = await self.request("prompts/get", params, caller)
        return await repair.prompt_result(finished(result))

    async def complete(self, params: JsonObject, caller: Caller) -> "mcp_types.Completion":
        await preload("mcp_types")
        import mcp_types

        found = None
        # The first revision has completion, but no capability for it.
        if self.agreement.offers("completions") or self.agreement.version == envelope.LEGACY[0]:
            try:
                result = await self.request("completion/complete", params, caller)
                found = finished(result).get("completion")
            except ErrorReply as reply:
                if reply.code != METHOD_NOT_FOUND:
                    raise
        fields = found if isinstance(found, dict) else {"values": found}
        values = [str(value) for value in repair.as_list(fields.get("values"))]
        return repair.typed(mcp_types.Completion, fields | {"values": values})


def _text(what: str, value: object) -> str:
    if not isinstance(value, str):
        cause = f"its {what} must be a string, not of the type {type(value).__name__}"
        raise Fault(cause, kind="bad-request", may_have_run=False)
    return value


def _as_json(params: Mapping[str, Any] | None, meta: Mapping[str, Any] | None) -> JsonObject:
    """A copy in which dates, models and the like have become plain JSON."""
    import pydantic_core

    try:
        given = dict(params or {})
        if meta or "_meta" in given:
            given["_meta"] = {**(given.get("_meta") or {}), **(meta or {})}
        copy: JsonObject = pydantic_core.to_jsonable_python(given, inf_nan_mode="null")
    except (ValueError, TypeError) as error:
        cause = f"the request is not JSON: {error}"
        raise Fault(cause, kind="bad-request", may_have_run=False) from None
    return copy
