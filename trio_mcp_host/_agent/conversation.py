"""A conversation's parts: its host, its models and its transcript."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from .._concurrency import hidden_nursery, preload
from .._config.settings import Settings, read_settings
from .._errors import ConfigError
from .._facade.host import Host, read_servers, start_host
from .._facade.view import HostView
from .._tools.content import text_block
from .._tools.permissions import Rules
from ..models import Model
from ..models._choose import choose_model
from . import builtins
from . import options as agent_options
from .messages import SystemMessage
from .model.cost import Ledger
from .options import AgentOptions
from .stores.journal import Journal, open_journal
from .toolbox import Toolbox
from .transcript.render import definition_text

if TYPE_CHECKING:
    from .structured import OutputFormat


@contextlib.asynccontextmanager
async def open_conversation(
    options: AgentOptions, host: Host | None
) -> AsyncIterator["Conversation"]:
    """Everything that can be wrong with the options is found before any server starts."""
    agent_options.check(options)
    opens_host = host is None
    if host:
        view = HostView(host)
        opens_host = agent_options.needs_child(options, view)
        options, settings = agent_options.on_shared_host(options, view)
    else:
        settings = read_settings(options)
    async with contextlib.AsyncExitStack() as stack:
        output_format = await _read_output_format(options)
        models = _Models(settings, stack, Ledger(options.prices, options.max_budget_usd))
        model = await models.get(options.model)
        fallback = await models.get(options.fallback_model) if options.fallback_model else None
        configs = await read_servers(options, settings) if opens_host else []
        servers = {*(host.servers if host else ()), *(config.name for config in configs)}
        if problems := Rules(options.allowed_tools, (), servers).problems:
            raise ConfigError(f"allowed_tools: {problems[0]}")
        journal = await open_journal(options, settings.cwd)
        if host is None or opens_host:
            host = await stack.enter_async_context(start_host(options, settings, configs, host))
        conversation = Conversation(
            host, options, settings, models, model, fallback, journal, output_format
        )
        stack.push_async_callback(conversation.toolbox.outputs.aclose)
        if options.ranker and conversation.toolbox.searching:
            nursery = await stack.enter_async_context(hidden_nursery())
            stack.callback(nursery.cancel_scope.cancel)
            nursery.start_soon(conversation.toolbox.view.embed_in_background, options.ranker)
        yield conversation


async def _read_output_format(options: AgentOptions) -> "OutputFormat | None":
    if options.output_format is None:
        return None
    await preload(f"{__package__}.structured")
    from .structured import OutputFormat

    return OutputFormat(options.output_format)


@attrs.define
class _Models:
    """Opens the clients that a conversation asks for by name. An object is its owner's to open."""

    _settings: Settings
    _stack: contextlib.AsyncExitStack
    ledger: Ledger
    _by_name: dict[str | None, Model] = attrs.field(factory=dict, init=False)

    async def get(self, given: str | Model | None) -> Model:
        model = await self._open(given)
        await self.ledger.admit(model, name_of_model(model))
        return model

    async def _open(self, model: str | Model | None) -> Model:
        if not isinstance(model, str | None):
            if not callable(getattr(model, "reply", None)):
                raise ConfigError("model must be a name, or an object with a reply method")
            return model
        if model not in self._by_name:
            client = choose_model(model, self._settings.env)
            await self._stack.enter_async_context(client)
            self._by_name[model] = client
        return self._by_name[model]


class Conversation:
    def __init__(
        self,
        host: Host,
        options: AgentOptions,
        settings: Settings,
        models: _Models,
        model: Model,
        fallback_model: Model | None,
        journal: Journal,
        output_format: "OutputFormat | None",
    ) -> None:
        self.host = host
        self.options = options
        self.model = model
        self.fallback_model = fallback_model
        self.ledger = models.ledger
        self.output_format = output_format
        self.journal = journal
        self.transcript = journal.transcript
        self.toolbox = Toolbox(host, options, settings, self.transcript)
        self.toolbox.outputs.archive = journal
        self.session_id = journal.session_id
        self.prompt_id = ""
        self.hooks = self.toolbox.hooks
        self.hooks.session_fields = lambda: {
            "session_id": self.session_id,
            "prompt_id": self.prompt_id,
            "permission_mode": self.toolbox.approver.mode,
        }
        self._cwd = settings.cwd
        self._models = models

    async def set_model(self, model: str | Model | None) -> None:
        self.model = await self._models.get(model)

    async def catch_up(self) -> None:
        """Bring the transcript up to date with the host, so that a prompt can follow."""
        transcript, system_prompt = self.transcript, self.options.system_prompt
        if not transcript.entries:
            transcript.add("opening", **await self.opening())
            return
        for id in transcript.open_calls():
            text = "The conversation was cut off before this call had a result; it may have run."
            transcript.add("result", tool_use_id=id, content=[text_block(text)], is_error=True)
        if system_prompt is not None and system_prompt != (transcript.system_prompt or ""):
            transcript.add("revision", reason="system_prompt", system_prompt=system_prompt)
        await self.toolbox.add_news()
        self._announce_output_format()

    def _announce_output_format(self) -> None:
        """A resumed conversation may have had another format, or none."""
        transcript, name = self.transcript, builtins.STRUCTURED_OUTPUT
        known = None if name in transcript.gone else transcript.tools.get(name)
        offer = self.output_format.offer if self.output_format else None
        if offer == known:
            return
        if offer is None:
            transcript.add(
                "notice", text=f"{name} is gone. Answer in text from now on.", gone=[name]
            )
        elif name in transcript.tools:
            text = f"From now on, answer through this tool: {definition_text(offer['definition'])}"
            transcript.add("notice", text=text, changed=[offer])
        else:
            transcript.add("notice", text=f"From now on, answer through {name}.", tools=[offer])

    async def opening(self, found: Sequence[str] = ()) -> dict[str, Any]:
        """The fields of an entry that starts afresh, with the tools `found` among the open ones."""
        transcript = self.transcript
        fixed = transcript.fixed_tools or has_fixed_tools(self.model)
        fields = await self.toolbox.opening(found)
        if self.output_format:
            fields["tools"] = [*fields["tools"], self.output_format.offer]
        return {
            "cwd": self.journal.directory,
            "system_prompt": (transcript if transcript.entries else self.options).system_prompt,
            "call_tool": builtins.CALL_DEFINITION if fixed else None,
            **fields,
        }

    async def init_message(self) -> SystemMessage:
        servers = self.host.servers.values()
        answering = [builtins.STRUCTURED_OUTPUT] if self.output_format else []
        data = {
            "type": "system",
            "subtype": "init",
            "mcp_servers": [{"name": server.name, "status": server.status} for server in servers],
            "tools": [*answering, *await self.toolbox.names()],
            "model": name_of_model(self.model),
            "cwd": str(self._cwd),
            "permissionMode": self.toolbox.approver.mode,
            "session_id": self.session_id,
        }
        return SystemMessage("init", data)


def name_of_model(model: Model) -> str:
    return str(getattr(model, "name", type(model).__name__))


def has_fixed_tools(model: Model) -> bool:
    return getattr(model, "fixed_tools", False) is True
