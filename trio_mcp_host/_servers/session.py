"""The Model Context Protocol over one connection. Every method raises `Fault` and nothing else."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import attrs
import mcp_types as types
import pydantic
import pydantic_core
import trio
from mcp.client.session import ClientRequestContext, ClientSession
from mcp.shared.inbound import find_invalid_x_mcp_header, x_mcp_header_map
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from .._config.options import HostOptions
from .._support.callbacks import call_safely
from .._support.concurrency import map_politely
from .._transports.base import Endpoint, Transport
from .._transports.faults import ConnectionLost, ErrorReply, Fault
from .._transports.pacing import Pacer
from .._transports.peer import OnProgress, Peer
from .._transports.wire import Message
from .._version import VERSION
from . import repair
from .adapter import Adapter
from .offers import session_callbacks

logger = logging.getLogger("trio_mcp_host")

T = TypeVar("T")

MAX_PAGES = 1000
MAX_LIST_SIZE = 4  # In largest messages, for all the pages of a list together.
MAX_INPUT_ROUNDS = 32
POLITE_PAUSE = 0.25  # Before going back to a server that asked only for time.


@attrs.frozen(kw_only=True)
class Listing:
    """What a server says of itself and its tools. This is what the cache holds."""

    tools: list[Message]
    server_info: dict[str, str] | None
    instructions: str | None
    has_resources: bool
    ttl: float


class Session:
    def __init__(
        self,
        endpoint: Endpoint,
        make_transport: Callable[[Endpoint, Peer], Transport],
        options: HostOptions,
    ) -> None:
        self.tools_changed = trio.Event()
        self._endpoint = endpoint
        self._name = endpoint.config.name
        self._options = options
        self._subscriptions = 0
        self._adapter = Adapter(endpoint, make_transport, self._on_notification)
        self.peer = self._adapter.peer
        self.client = ClientSession(
            dispatcher=self._adapter,
            client_info=types.Implementation(name="trio-mcp-host", version=VERSION),
            # The tool has run by then, and a model can read what a validator would throw away.
            validate_tool_results=False,
            **session_callbacks(self._name, options, endpoint.settings.cwd),
        )

    @property
    def _is_modern(self) -> bool:
        return self.client.protocol_version in MODERN_PROTOCOL_VERSIONS

    @property
    def _offers(self) -> types.ServerCapabilities:
        return self.client.server_capabilities or types.ServerCapabilities()

    # What the server sends unasked

    def _on_notification(self, method: str, params: Message) -> None:
        if method == "notifications/tools/list_changed":
            self.tools_changed.set()
        elif method == "notifications/subscriptions/acknowledged":
            self._subscriptions += 1
            if self._subscriptions > 1:
                self.tools_changed.set()  # They may have, while we were not listening.
        elif method == "notifications/message" and self._options.on_log:
            level, data = str(params.get("level")), self._masked(params.get("data"))
            call_safely("on_log", self._options.on_log, self._name, level, data)

    def _masked(self, data: object, depth: int = 0) -> object:
        if isinstance(data, dict) and depth < 16:
            redact = self._endpoint.redact
            return {redact(key): self._masked(value, depth + 1) for key, value in data.items()}
        if isinstance(data, list) and depth < 16:
            return [self._masked(value, depth + 1) for value in data]
        return self._endpoint.redact(str(data)) if isinstance(data, str | list | dict) else data

    async def ask_for_logs(self) -> None:
        """In 2026 each request asks for itself."""
        if self._options.on_log and self._offers.logging and not self._is_modern:
            params = types.SetLevelRequestParams(level=self._options.log_level)
            with contextlib.suppress(Fault, pydantic.ValidationError), trio.move_on_after(1):
                await self.client.send_request(
                    types.SetLevelRequest(params=params), types.EmptyResult
                )

    async def keep_listening(self) -> None:
        """Hold the standing stream of 2026. Before that, it is the transport's business."""
        if not (self._is_modern and self._offers.tools and self._offers.tools.list_changed):
            return
        wanted = types.SubscriptionFilter(tools_list_changed=True)
        params = types.SubscriptionsListenRequestParams(notifications=wanted)
        pacer = Pacer()
        while not self.peer.lost:
            await pacer.wait()
            before = self._subscriptions
            try:
                request = types.SubscriptionsListenRequest(params=params)
                await self.client.send_request(request, types.Result)
            except (Fault, pydantic.ValidationError) as fault:
                if self._subscriptions == before:  # It never opened.
                    if before:
                        self.peer.close(ConnectionLost(str(fault), passing=True))
                    return

    # Lists

    async def list_tools(self) -> Listing:
        self.tools_changed = trio.Event()
        offers = self._offers
        entries: list[Message] = []
        ttl = 0.0
        # A server that declares nothing at all may have tools all the same.
        if offers.tools or not (offers.resources or offers.prompts):
            try:
                entries, ttl = await self._list(self.client.list_tools, self._read_tool)
            except ErrorReply as reply:
                if offers.tools and reply.code != types.METHOD_NOT_FOUND:
                    raise
        first_of_each: dict[str, Message] = {}
        for entry in entries:
            first_of_each.setdefault(entry["name"], entry)
        info = self.client.server_info
        return Listing(
            tools=list(first_of_each.values()),
            server_info={"name": info.name, "version": info.version} if info else None,
            instructions=self.client.instructions,
            has_resources=offers.resources is not None,
            ttl=ttl,
        )

    def _read_tool(self, entry: object) -> Message:
        tool = repair.tool(entry)
        if self._is_modern and self._endpoint.config.type == "http":
            if problem := find_invalid_x_mcp_header(tool["inputSchema"]):
                raise ValueError(f"its x-mcp-header is invalid: {problem}")
            self._adapter.header_maps[tool["name"]] = x_mcp_header_map(tool["inputSchema"])
        return tool

    async def list_resources(self) -> list[types.Resource]:
        fetch = self.client.list_resources
        return await self._list_if(self._offers.resources, fetch, types.Resource)

    async def list_resource_templates(self) -> list[types.ResourceTemplate]:
        fetch = self.client.list_resource_templates
        return await self._list_if(self._offers.resources, fetch, types.ResourceTemplate)

    async def list_prompts(self) -> list[types.Prompt]:
        return await self._list_if(self._offers.prompts, self.client.list_prompts, types.Prompt)

    async def _list_if(
        self, offered: object, fetch: Callable[..., Awaitable[Any]], model: type[repair.Model]
    ) -> list[repair.Model]:
        if not offered:
            await trio.lowlevel.checkpoint()
            return []
        try:
            return (await self._list(fetch, repair.typed(model)))[0]
        except ErrorReply as reply:
            if reply.code != types.METHOD_NOT_FOUND:
                raise
            return []

    async def _list(
        self, fetch: Callable[..., Awaitable[Any]], read: Callable[[object], T]
    ) -> tuple[list[T], float]:
        """The readable entries of every page, and for how long they all hold."""
        entries: list[T] = []
        dropped: list[str] = []
        room = MAX_LIST_SIZE * self._endpoint.max_message_size

        def take(entry: object) -> None:
            nonlocal room
            try:
                room -= len(pydantic_core.to_json(entry))
                entries.append(read(entry))
            except ValueError as error:
                name = entry.get("name") if isinstance(entry, dict) else None
                if len(dropped) < 20:
                    dropped.append(self._endpoint.redact(f"{name!r}, as {error}")[:300])

        cursors: set[int] = set()
        ttls = []
        params = None
        for _ in range(MAX_PAGES):
            with _validation():
                page = await fetch(params=params)
            ttls.append(page.ttl_ms or 0)
            await map_politely(take, page.meta["entries"])
            if room < 0:
                raise Fault(f"its list is over the limit of {MAX_LIST_SIZE} x max_message_size")
            if not page.next_cursor or hash(page.next_cursor) in cursors:
                if dropped:
                    logger.warning("%r: left out of its list: %s", self._name, "; ".join(dropped))
                return entries, min(ttls) / 1000
            cursors.add(hash(page.next_cursor))
            params = types.PaginatedRequestParams(cursor=page.next_cursor)
        raise Fault(f"its list is over the limit of {MAX_PAGES} pages")

    # Requests that a 2026 server may answer with questions of its own

    async def call_tool(
        self, tool: str, arguments: Mapping[str, Any], idle: float, on_progress: OnProgress | None
    ) -> types.CallToolResult:
        send = partial(self.client.call_tool, tool, dict(arguments), idle, on_progress)
        result: types.CallToolResult = await self._converse(send)
        return result

    async def read_resource(self, uri: str) -> types.ReadResourceResult:
        result: types.ReadResourceResult = await self._converse(
            partial(self.client.read_resource, uri)
        )
        return result

    async def get_prompt(self, name: str, arguments: Mapping[str, str]) -> types.GetPromptResult:
        result: types.GetPromptResult = await self._converse(
            partial(self.client.get_prompt, name, dict(arguments))
        )
        return result

    async def _converse(self, send: Callable[..., Awaitable[Any]]) -> Any:
        with _validation():
            result = await send(allow_input_required=True)
            rounds = 0
            while isinstance(result, types.InputRequiredResult):
                if (rounds := rounds + 1) > MAX_INPUT_ROUNDS:
                    raise Fault(f"it asked for input over the limit of {MAX_INPUT_ROUNDS} times")
                answers = await self._answer(result.input_requests or {})
                try:
                    result = await send(
                        allow_input_required=True,
                        input_responses=answers or None,
                        request_state=result.request_state,
                    )
                except Fault as fault:  # Whatever became of this round, an earlier one ran.
                    raise fault.for_request(may_have_run=True) from None
        return result

    async def _answer(self, questions: types.InputRequests) -> types.InputResponses:
        answers: types.InputResponses = {}
        for key, question in questions.items():
            context = ClientRequestContext(session=self.client, request_id=key)
            answer = await self.client.dispatch_input_request(context, question)
            if isinstance(answer, types.ErrorData):
                raise Fault(f"it needs {question.method}, which we refused: {answer.message}")
            answers[key] = answer
        if not answers:
            await trio.sleep(POLITE_PAUSE)
        return answers


class _validation(contextlib.AbstractContextManager[None]):
    """Translate pydantic's complaints, without the values that they quote."""

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, pydantic.ValidationError):
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            reason = f"{error.title} is not valid at {where}: {problem['msg']}"
            raise Fault(reason, may_have_run=not error.title.endswith("RequestParams")) from None
        too_deep = isinstance(error, ValueError) and "depth exceeded" in str(error)
        if too_deep or isinstance(error, pydantic_core.PydanticSerializationError | UnicodeError):
            raise Fault(f"the request is not JSON: {error}", may_have_run=False) from None
