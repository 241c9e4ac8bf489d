"""This module has `Conversation`, the state that lasts from one prompt to the next.

`opening.py` makes a conversation, and `run.py` takes one prompt through it.

The `transcript` is the list of entries that make up the conversation. The `journal` stores those
entries, through one `writer` for each prompt. The `ledger` adds up the cost. The `toolset` runs
calls, and the `toolbox` tracks which tools the model has been told of.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .._calls.caller import Approver, Call, Caller
from .._calls.hooks import Hooks
from .._calls.restarts import Restarts
from .._calls.saved import Outputs
from .._calls.toolset import Toolset
from .._config.settings import Settings
from .._errors import ConfigError, HostError
from .._facade.host import Host
from .._host.shared import layer_hooks
from .._policy.permissions import Allowances, PermissionMode, Reserved
from .._policy.policy import Clause, Policy, ReadOnly, ServerMarks, Verdict
from ..models import Model
from ..models._choose import choose_model
from . import approval, builtins, web
from .cost import Ledger
from .handoff import Outbox
from .messages import SystemMessage
from .options import AgentOptions
from .skills import notices as skill_notices
from .skills.library import Library
from .stores.journal import Journal, Writer
from .toolbox import Toolbox
from .transcript.calls import CALL_TOOL
from .transcript.render import definition_text

if TYPE_CHECKING:
    from .structured import OutputFormat


@attrs.define(eq=False, repr=False)
class ModelClients:
    """Opens a client for each model name that a conversation uses, and closes them with it.

    A model that the application gives as an object is the application's to open and close.
    """

    _settings: Settings
    _stack: contextlib.AsyncExitStack
    ledger: Ledger
    _by_name: dict[str | None, Model] = attrs.field(factory=dict, init=False)

    async def get(self, given: str | Model | None) -> Model:
        """The model to use. Raises `ConfigError` if a budget needs its price and none is known."""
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
    """Holds together a conversation's host, models, tools, permissions and transcript.

    It builds the `Caller` under which the model's calls run, and keeps the transcript up to date
    with the host. `Subagent` overrides the parts that depend on a parent.
    """

    def __init__(
        self,
        host: Host,
        options: AgentOptions,
        settings: Settings,
        models: ModelClients,
        model: Model,
        fallback_model: Model | None,
        compact_model: Model | None,
        journal: Journal,
        output_format: "OutputFormat | None",
    ) -> None:
        self.host = host
        self.options = options
        self.model = model
        self.fallback_model = fallback_model
        self.compact_model = compact_model
        self.ledger = models.ledger
        self.output_format = output_format
        self.journal = journal
        self.transcript = journal.transcript
        # `Run` replaces these four at the start of each prompt. They are kept here so that tools
        # which make calls of their own, `Agent` and `RunCode`, can reach them.
        self.writer = Writer(journal)
        self.emit = Outbox(_no_reader)
        self.interrupt: Callable[[], None] = lambda: None
        self.permission_denials: list[dict[str, Any]] = []
        self.session_id = journal.session_id
        self.prompt_id = ""
        self.can_wait = True  # If false, a call that is deferred is refused instead.
        self.settings = settings
        self.models = models
        self.subagents: set[Conversation] = set()  # Its direct subagents that still run.
        self.agent_fields: dict[str, str] = {}  # A subagent's `agent_id` and `agent_type`.
        # Held while the application is asked about a call, so it gets one question at a time.
        self._turn_to_ask = trio.Lock()

        fleet = host._fleet
        self.outputs = Outputs(fleet.shared.outputs, settings.max_output_tokens, journal)
        self.hooks = self._make_hooks()
        # The transcript stores which run of each server the model has called. So even after a
        # resume, the model is told if a server has lost its state since.
        restarts = Restarts(dict(self.transcript.handshakes))
        self.transcript.read_handshakes = lambda: restarts.used
        caller = Caller(
            hooks=self.hooks,
            answerers=fleet.answerers_with(options),
            on_start=self._record_start,
            restarts=restarts,
        )
        self.web = web.WebTools(options, self.session_id)
        local = [*builtins.local_tools(self.outputs, options.ranker), *self.web.local_tools()]
        self.toolset = Toolset(fleet, caller, local)
        self.skills = Library(self.toolset, options.skills)
        self.toolbox = Toolbox(self.toolset, self.transcript, search=settings.tool_search)
        # `reserved` is a policy that hides the permission prompt tool from the model.
        self._can_use_tool, self.reserved = options.can_use_tool, Policy()
        if prompt_tool := options.permission_prompt_tool_name:
            self._can_use_tool = approval.by_prompt_tool(host._toolset, prompt_tool)
            self.reserved = Policy((Reserved(prompt_tool),))
        self.set_permission_mode(options.permission_mode or "default")
        self.web.warn_of_hidden(self.toolset)

    @property
    def root(self) -> "Conversation":
        """The application's own conversation: this one, unless it is a subagent."""
        return self

    def _make_hooks(self) -> Hooks:
        layers = layer_hooks(self.options.hooks, self.host._fleet.shared.hooks)
        return Hooks(layers, self.settings.cwd, self._fields_for_hooks)

    def set_permission_mode(self, mode: PermissionMode) -> None:
        """Rebuild the caller's policy for `mode`, here and in every running subagent."""
        self.mode, self.toolset.caller = mode, self._caller_under(mode)
        for subagent in self.subagents:
            subagent.set_permission_mode(mode)

    def _caller_under(self, mode: PermissionMode) -> Caller:
        """The caller whose policy combines the options' rules, the config files' and `mode`."""
        options, toolset = self.options, self.toolset
        # `follow_reload` compares this with the denials of the config files as they then are.
        self._denials = toolset.fleet.agent_policy(options.disallowed_tools)
        clauses: list[Clause] = [ServerMarks(), *self._denials.clauses]
        if mode != "bypassPermissions":
            clauses.append(Allowances(frozenset(options.allowed_tools), Verdict.ASK))
        if mode == "plan":
            clauses.append(ReadOnly())
        ask = partial(approval.ask, self._can_use_tool) if self._can_use_tool else None
        return attrs.evolve(
            toolset.caller,
            policy=Policy(tuple(clauses)) & self.reserved,
            approver=None if mode == "dontAsk" else Approver(ask, self._turn_to_ask),
        )

    def _fields_for_hooks(self) -> dict[str, str]:
        ids = {"session_id": self.session_id, "prompt_id": self.prompt_id}
        return {**ids, "permission_mode": self.mode}

    async def _record_start(self, call: Call) -> None:
        """Store a `begun` entry before a call that can have an effect. Raises if that fails.

        If two processes go on from the same entry, only one can store the next, so only one runs
        the call. And whoever resumes the conversation can tell the model which calls may have run.
        """
        if self._must_be_stored(call):
            was_waiting = self.transcript.waiting
            self._add_begun(call)
            await self.writer.try_flush(verify=True)
            # The call keeps waiting, so that it can be approved again.
            if self.writer.failure and was_waiting:
                raise call.deferred("the conversation could not be stored")
            if self.writer.failure:
                raise HostError("The call did not run: the conversation could not be stored.")

    def _must_be_stored(self, call: Call) -> bool:
        """Whether a call needs a `begun` entry. A deferred call always does, to end its wait."""
        local = self.toolset.local[call.name] if call.is_local else None
        has_effect = local is None or local.makes_calls or local.has_effect
        return has_effect or bool(self.transcript.waiting)

    def _add_begun(self, call: Call) -> None:
        """Add a `begun` entry. For a call made by another call, `within` is the outer call's id."""
        inner = {"within": call.within, "name": call.name} if call.within else {}
        if call.excerpt:
            inner["excerpt"] = call.excerpt
        self.transcript.add("begun", tool_use_id=call.id, **inner)

    async def set_model(self, model: str | Model | None) -> None:
        self.model = await self.models.get(model)

    def follow_reload(self) -> None:
        """Rebuild the policy if the host's config has been reloaded with other denials."""
        if self._denials != self.toolset.fleet.agent_policy(self.options.disallowed_tools):
            self.set_permission_mode(self.mode)

    async def refresh_skills(self) -> None:
        """List the skills again, under the rules that the config files have now."""
        self.follow_reload()
        await self.skills.refresh()

    async def catch_up(self) -> None:
        """Add entries that tell the model what has changed in the host and in the options.

        In a new conversation, this adds the opening entry.
        """
        transcript, system_prompt = self.transcript, self.options.system_prompt
        self.follow_reload()
        if not transcript.entries:
            transcript.add("opening", **await self.opening())
            return
        # Add nothing while a call waits. Another process may be about to store the call's answer.
        # Only the first of two competing entries counts, so ours would void that answer.
        if transcript.waiting:
            return
        transcript.close_open_calls("The conversation was cut off before this call had a result")
        if system_prompt is not None and system_prompt != (transcript.system_prompt or ""):
            transcript.add("revision", reason="system_prompt", system_prompt=system_prompt)
        await self.toolbox.add_news()
        await skill_notices.add_news(transcript, self.skills)
        self._announce_output_format()

    def _announce_output_format(self) -> None:
        """Tell the model if `output_format` is not the one in the transcript, as on a resume."""
        transcript, name = self.transcript, builtins.STRUCTURED_OUTPUT
        known = None if name in transcript.gone else transcript.tools.get(name)
        record = self.output_format.tool_record if self.output_format else None
        if record == known:
            return
        if record is None:
            transcript.add(
                "notice", text=f"{name} is gone. Answer in text from now on.", gone=[name]
            )
        elif name in transcript.tools:
            text = f"From now on, answer through this tool: {definition_text(record['definition'])}"
            transcript.add("notice", text=text, changed=[record])
        else:
            transcript.add("notice", text=f"From now on, answer through {name}.", tools=[record])

    async def opening(self, found: Sequence[str] = ()) -> dict[str, Any]:
        """The fields of the entry that starts the conversation, or restarts it after a summary.

        `found` names tools that the model has searched for, which stay loaded.
        """
        transcript = self.transcript
        fixed = transcript.fixed_tools or has_fixed_tools(self.model)
        fields = await skill_notices.with_skills(await self.toolbox.opening(found), self.skills)
        if self.output_format:
            fields["tools"] = [*fields["tools"], self.output_format.tool_record]
        return {
            "cwd": self.journal.directory,
            "system_prompt": (transcript if transcript.entries else self.options).system_prompt,
            "call_tool": CALL_TOOL if fixed else None,
            **fields,
        }

    async def init_message(self) -> SystemMessage:
        """The `SystemMessage` that starts each prompt."""
        servers = self.host.servers.values()
        answering = [builtins.STRUCTURED_OUTPUT] if self.output_format else []
        data = {
            "type": "system",
            "subtype": "init",
            "mcp_servers": [{"name": server.name, "status": server.status} for server in servers],
            "tools": [*answering, *await self.toolbox.names()],
            "skills": [skill.name for skill in self.skills.listed],
            "model": name_of_model(self.model),
            "cwd": str(self.settings.cwd),
            "permissionMode": self.mode,
            "session_id": self.session_id,
            "agents": list(self.options.agents or ()),
        }
        return SystemMessage("init", data)


async def _no_reader(message: object) -> None:
    raise AssertionError("no prompt is under way")


def name_of_model(model: Model) -> str:
    return str(getattr(model, "name", type(model).__name__))


def has_fixed_tools(model: Model) -> bool:
    """Whether the model's list of tools must stay the same for a whole conversation."""
    return getattr(model, "fixed_tools", False) is True
