"""This module has `Subagent`, a conversation within another that runs for one prompt.

A subagent goes through the same `Run` and `Loop` as any conversation, and has a transcript of its
own. Its rights are its parent's at each moment, less what its definition takes away. It shares the
hooks, the budget, the store and the reader of the root, the application's own conversation.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

import attrs

from .._calls.caller import Call
from .._calls.hook_outputs import HookAnswer
from .._calls.hooks import Hooks
from .._code.tool import RUN_CODE
from .._config.options import HostOptions
from .._errors import HostError
from .._facade.host import Host, open_host
from .._hooks import HookEvent
from .._policy.permissions import OnlyTools, PermissionMode
from .._policy.policy import Clause, OnlyServers, Policy
from .._tools.content import of_result, text_block, text_of
from ..models import Model
from . import builtins, programs, web
from .approval import CanUseTool, ToolPermissionContext
from .conversation import Conversation, name_of_model
from .cost import Ledger
from .definitions import AgentDefinition, own_model, own_servers, server_names
from .messages import Emit
from .prompts import UserPrompt
from .run import Run
from .skills.library import SKILL
from .stores.journal import SubagentJournal
from .transcript.steps import Finish

DEFAULT_MAX_TURNS = 100

# These only reach the tools that a subagent has anyway, so `tools` need not list them.
_HELPERS = (
    builtins.SEARCH,
    builtins.WAIT,
    builtins.READ_OUTPUT,
    *builtins.RESOURCE_TOOLS,
    RUN_CODE,
)
# The hook events that have another name within a subagent.
_EVENTS: dict[HookEvent, HookEvent] = {"UserPromptSubmit": "SubagentStart", "Stop": "SubagentStop"}
_BY_STRICTNESS = ("bypassPermissions", "acceptEdits", "default", "dontAsk", "plan")


@contextlib.asynccontextmanager
async def open_subagent(
    parent: Conversation, call: Call, id: str, type: str, agent: AgentDefinition
) -> AsyncIterator["Subagent"]:
    """Make a subagent for an `Agent` call, with any servers of its own in a child host.

    Raises `HostError` if it cannot start.
    """
    ledger = Ledger(parent.options.prices, agent.maxBudgetUsd, parent.ledger)
    model = await parent.models.get(given) if (given := own_model(agent)) else parent.model
    for each in filter(None, (model, parent.fallback_model, parent.compact_model)):
        await ledger.admit(each, name_of_model(each))
    async with contextlib.AsyncExitStack() as stack:
        host = parent.host
        if servers := own_servers(agent):
            theirs = parent.options
            options = HostOptions(
                mcp_servers=servers,
                env=theirs.env,
                on_elicitation=theirs.on_elicitation,
                on_sampling=theirs.on_sampling,
            )
            host = await stack.enter_async_context(open_host(options, parent=host))
        for name in sorted(server_names(agent) - host._fleet.names):
            raise HostError(f"there is no server named {name!r}, which its mcpServers lists")
        subagent = Subagent(parent, call, id, type, agent, host, model, ledger)
        programs.equip(subagent)
        stack.push_async_callback(subagent.outputs.aclose)
        stack.callback(subagent.leave)
        yield subagent


class Subagent(Conversation):
    """The conversation of one `Agent` call. `type` is its name in the option `agents`."""

    def __init__(
        self,
        parent: Conversation,
        call: Call,
        id: str,
        type: str,
        agent: AgentDefinition,
        host: Host,
        model: Model,
        ledger: Ledger,
    ) -> None:
        self.parent, self.agent, self.id, self.type = parent, agent, id, type
        # The ids of the `Agent` calls that lead here, starting with the root's call.
        self.calls: list[str] = [*(parent.calls if isinstance(parent, Subagent) else ()), call.id]
        theirs = parent.options
        options = attrs.evolve(
            theirs,
            system_prompt=agent.prompt,
            tools=web.supported(theirs.tools or (), model),
            disallowed_tools=[*theirs.disallowed_tools, *(agent.disallowedTools or ())],
            max_turns=agent.maxTurns or DEFAULT_MAX_TURNS,
            effort=agent.effort or theirs.effort,  # type: ignore[arg-type]
            include_partial_messages=theirs.include_partial_messages
            and theirs.forward_subagent_text,
            can_use_tool=None,
            permission_prompt_tool_name=None,
        )
        searches = parent.settings.tool_search and not _names_each_tool(agent.tools)
        super().__init__(
            host,
            options,
            attrs.evolve(parent.settings, tool_search=searches),
            parent.models,
            model,
            parent.fallback_model,
            parent.compact_model,
            SubagentJournal(self.root.journal, id),
            None,
        )
        self.ledger, self.reserved, self.can_wait = ledger, parent.reserved, False
        self.agent_fields = {"agent_id": id, "agent_type": type}
        self.toolset.warned = parent.toolset.warned
        self.skills.inherit(parent.skills, agent.skills)
        if parent.ledger.is_limited:  # Under one budget, searches take turns.
            self.web.turn = parent.web.turn
        # The root's hooks see these calls too. So no call here may reuse the id of a call that was
        # deferred there, or it could inherit that call's approval.
        self.transcript.reserve_ids(self.root.transcript.waited)
        self._take_on_handshakes(parent, self)
        self.root.transcript.add(
            "subagent",
            **self.agent_fields,
            tool_use_id=call.id,
            parent_agent_id=parent.agent_fields.get("agent_id"),
        )
        parent.subagents.add(self)

    @property
    def root(self) -> Conversation:
        return self.parent.root

    def leave(self) -> None:
        """Hand the parent this subagent's denials, and its record of the servers that it used."""
        self.parent.subagents.discard(self)
        self.parent.permission_denials += self.permission_denials
        self._take_on_handshakes(self, self.parent)

    @staticmethod
    def _take_on_handshakes(source: Conversation, target: Conversation) -> None:
        """Copy the record of which server sessions `source` has used to `target`.

        A parent and its subagent may each rely on state that the other has set up in a server. So
        both must be told if that server restarts.
        """
        if (theirs := source.toolset.caller.restarts) and (ours := target.toolset.caller.restarts):
            seen, servers = target.toolset.servers(), source.toolset.fleet.servers
            for name, handshake in theirs.used.items():
                if name in seen and seen[name] is servers.get(name):
                    ours.used.setdefault(name, handshake)

    def _make_hooks(self) -> Hooks:
        outer = self.root.hooks
        return _SubagentHooks(outer.layers, self.settings.cwd, self._fields_for_hooks, outer=outer)

    def _fields_for_hooks(self) -> dict[str, str]:
        return {**self.root._fields_for_hooks(), "permission_mode": self.mode, **self.agent_fields}

    def set_permission_mode(self, mode: PermissionMode) -> None:
        """Rebuild the policy from the parent's, which has already taken on `mode`.

        The subagent's mode is the stricter of its parent's and its definition's.
        """
        parent, own = self.parent, self.agent.permissionMode or "bypassPermissions"
        self.mode = max(parent.mode, own, key=_BY_STRICTNESS.index)
        self._turn_to_ask = parent._turn_to_ask
        if can_use_tool := self.root._can_use_tool:
            self._can_use_tool = partial(_ask_for, self.id, can_use_tool)
        ours, theirs = self._caller_under(own), parent.toolset.caller
        self.toolset.caller = attrs.evolve(
            ours,
            policy=theirs.policy & ours.policy & Policy(tuple(self._narrowing())),
            approver=theirs.approver and ours.approver,
        )
        for subagent in self.subagents:
            subagent.set_permission_mode(mode)

    def _narrowing(self) -> list[Clause]:
        """The clauses that confine the subagent to its definition's `mcpServers` and `tools`."""
        agent, clauses = self.agent, list[Clause]()
        if agent.mcpServers is not None:
            clauses.append(OnlyServers(server_names(agent)))
        if agent.tools is not None and "*" not in agent.tools:
            # `Agent` passes here, because `Delegation` gives that tool only if it is listed.
            unlisted = (*_HELPERS, builtins.AGENT, *([SKILL] if agent.skills else ()))
            clauses.append(OnlyTools(frozenset((*agent.tools, *unlisted))))
        return clauses

    async def _record_start(self, call: Call) -> None:
        """Add the `begun` entry to every transcript above this one too.

        After a kill, each of those conversations can then tell its model which of its subagent's
        calls may have run.
        """
        if self._must_be_stored(call):
            below: Conversation = self
            while isinstance(below, Subagent):
                below.parent._add_begun(call._replace(within=below.calls[-1], excerpt=""))
                below = below.parent
        await super()._record_start(call)


class SubagentRun(Run):
    """A subagent's one prompt. It stores its entries through the root's writer."""

    def __init__(self, subagent: Subagent, prompt: str) -> None:
        super().__init__(subagent, UserPrompt([text_block(prompt)], is_verbatim=True))
        self._subagent, self._root = subagent, subagent.root
        self._writer = self._root.writer

    def interrupt(self) -> None:
        """Interrupt the root's prompt, since a denial with `interrupt` is meant for all of it."""
        self._root.interrupt()

    async def _take_steps(self, emit: Emit) -> Finish:
        for name in self._subagent.agent.skills or ():
            if problem := await self._load_skill(name):
                return Finish("skill_unavailable", f"It needs the skill {name!r}. {problem}")
        return await super()._take_steps(emit)

    async def _load_skill(self, name: str) -> str | None:
        """Give the model a skill as if it had called `Skill`. Returns the problem, if any."""
        toolset = self._subagent.toolset
        try:
            result = await toolset.call(SKILL, {"skill": name})
        except HostError as error:
            return str(error)
        blocks = of_result(result)
        if result["isError"]:
            return text_of(blocks)
        notice = await self._subagent.outputs.limit(
            toolset.local[SKILL].info, blocks, is_error=False
        )
        self._transcript.add("notice", text=text_of(notice or blocks), skill=name)
        return None

    async def _store_last(self, *, in_haste: bool) -> None:
        """Do nothing. The parent's next write takes these entries too.

        That way a cancellation waits for the store once, and not once for each subagent.
        """


class _SubagentHooks(Hooks):
    """Fires `SubagentStart` for `UserPromptSubmit`, and `SubagentStop` for `Stop`.

    The matchers of those two events are compared with the subagent's type.
    """

    def event_for(self, event: HookEvent) -> HookEvent:
        return _EVENTS.get(event, event)

    async def fire(self, event: HookEvent, names: Sequence[str] = (), **fields: Any) -> HookAnswer:
        if event in _EVENTS:
            names = [self.session_fields()["agent_type"]]
        if event == "Stop":
            fields["agent_transcript_path"] = ""
        return await super().fire(self.event_for(event), names, **fields)


async def _ask_for(
    agent_id: str,
    can_use_tool: CanUseTool,
    name: str,
    input: dict[str, Any],
    context: ToolPermissionContext,
) -> Any:
    """Ask the root's `can_use_tool`, with the subagent's id in the context."""
    return await can_use_tool(name, input, attrs.evolve(context, agent_id=agent_id))


def _names_each_tool(rules: Sequence[str] | None) -> bool:
    """Whether `rules` name single tools only, which are then offered without a search."""
    return rules is not None and not any("*" in rule or rule.count("__") == 1 for rule in rules)
