"""This module defines `AgentDefinition`, with which an application describes a subagent."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, TypeAlias, get_args

import attrs

from .._errors import ConfigError
from .._marks import Holds
from .._policy.meaning import agents_meant
from .._policy.permissions import PermissionMode
from .._records import also_dataclass
from .._values import is_list
from ..models import Model
from ..models._prices import is_amount

EffortLevel: TypeAlias = Literal["low", "medium", "high", "xhigh", "max"]
"""How much work a model puts into a reply."""


# A name has no comma or bracket, because a rule lists names as in `Agent(one, other)`.
_NAME = re.compile(r"[^\s,()]+( [^\s,()]+)*")


@also_dataclass
@attrs.define(slots=False, on_setattr=attrs.setters.NO_OP)
class AgentDefinition:
    """A type of subagent, for the option `agents`.

    A subagent never has more rights than its parent, the agent that starts it. `tools`,
    `disallowedTools`, `mcpServers` and `permissionMode` can only narrow them.

    Attributes:
        description: Tells the parent's model when to use this subagent.
        prompt: The subagent's system prompt.
        tools: The only tools that it has, written as in `allowed_tools`; by default, all of its
            parent's. Listing a tool does not permit it. `mcp__db` also gives that server's
            resources. `Agent` or `Agent(one, other)` lets it start subagents itself. If every tool
            is named exactly, the tools are offered without a search. A name that its parent lacks
            gives nothing, and neither does a web tool that its model lacks.
        disallowedTools: Tools that it does not have, written as in `disallowed_tools`.
        model: As in `AgentOptions`; by default, or with `"inherit"`, its parent's. A name such as
            `haiku` is Anthropic's, whichever API the parent uses.
        skills: The only skills that it has, which are loaded before it starts. If its parent lacks
            one, the `Agent` call fails. If `tools` is set, a server's skill needs `mcp__SERVER`
            there. By default it can load its parent's skills, if it has `Skill`.
        memory: Not supported. Setting it is a `ConfigError`.
        mcpServers: The only servers that it sees. Each item is the name of a server of its
            parent's, or `{"NAME": ENTRY}` for a server that starts and stops with the subagent.
        initialPrompt: No effect, since a definition never runs as the main agent.
        maxTurns: The most replies of its model; 100 by default. The option `max_turns` does not
            count a subagent's replies.
        background: No effect, since the parent always waits.
        effort: As in `AgentOptions`; by default, its parent's. A number is a `ConfigError`.
        permissionMode: A mode that holds as well as its parent's mode.
        maxBudgetUsd: A budget for each subagent of this type, together with those below it.
            `claude_agent_sdk` lacks this field.

    Example:
        analyst = AgentDefinition(
            description="Answers one question from the database.",
            prompt="Report the figures, and the SQL that gave them.",
            tools=["mcp__db__query"],
        )
        options = AgentOptions(agents={"analyst": analyst}, allowed_tools=["mcp__db__*"])
    """

    description: str
    prompt: str = attrs.field(repr=False)
    tools: Sequence[str] | None = None
    disallowedTools: Sequence[str] | None = None
    model: Annotated[str | Model | None, Holds.OBJECT] = None
    skills: Sequence[str] | None = None
    memory: Literal["user", "project", "local"] | None = None
    mcpServers: Annotated[Sequence[str | Mapping[str, Any]] | None, Holds.AUTH] = attrs.field(
        default=None, repr=False
    )
    initialPrompt: str | None = attrs.field(default=None, repr=False)
    maxTurns: int | None = None
    background: bool | None = None
    effort: EffortLevel | int | None = None
    permissionMode: PermissionMode | None = None
    maxBudgetUsd: float | None = attrs.field(default=None, kw_only=True)


def own_model(agent: AgentDefinition) -> str | Model | None:
    """The subagent's model, or `None` if it uses its parent's."""
    return None if agent.model == "inherit" else agent.model


def own_servers(agent: AgentDefinition) -> dict[str, Any]:
    """The entries of the servers that are started for this subagent alone, by name."""
    inline = (each for each in agent.mcpServers or () if isinstance(each, Mapping))
    return {name: entry for each in inline for name, entry in each.items()}


def server_names(agent: AgentDefinition) -> frozenset[str]:
    """The names of all the servers that the subagent's `mcpServers` lists."""
    named = (each for each in agent.mcpServers or () if isinstance(each, str))
    return frozenset((*named, *own_servers(agent)))


def named_by(rules: Iterable[str], agents: Collection[str]) -> set[str]:
    """The types among `agents` that any of `rules` names. The rule `Agent` names them all."""
    patterns = [pattern for rule in rules for pattern in agents_meant(rule)]
    return {name for name in agents if any(fnmatchcase(name.casefold(), p) for p in patterns)}


def check_agents(agents: object) -> None:
    if not isinstance(agents, Mapping | None):
        raise ConfigError("agents must be like {'NAME': AgentDefinition(...)}")
    for name, agent in (agents or {}).items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ConfigError(f"agents has the name {name!r}; use a word such as 'code-reviewer'")
        if problem := _problem_with(agent):
            raise ConfigError(f"agents[{name!r}]: {problem}")


def _problem_with(agent: object) -> str | None:
    """Say what is wrong with a subagent's definition, or return `None` if nothing is."""
    if not isinstance(agent, AgentDefinition):
        return f"it is a {type(agent).__name__}, and must be an AgentDefinition"
    for field in ("description", "prompt"):
        if not isinstance(getattr(agent, field), str):
            return f"{field} must be a string"
    for field in ("tools", "disallowedTools", "skills"):
        if not _is_list_of(getattr(agent, field), str):
            return f"{field} must be a list of names"
    if any(rule.startswith("Skill(") for rule in agent.tools or ()):
        return "tools cannot choose among skills; list their names in skills"
    if not _is_list_of(agent.mcpServers, (str, Mapping)):
        return "mcpServers must be a list of servers' names and of {'NAME': ENTRY}"
    if agent.memory is not None:
        return "memory cannot be followed: no built-in tool keeps files; give it a memory server"
    if agent.maxTurns is not None and (type(agent.maxTurns) is not int or agent.maxTurns < 1):
        return f"maxTurns is {agent.maxTurns!r}; it must be a whole number, 1 or more"
    if (budget := agent.maxBudgetUsd) is not None and not (is_amount(budget) and budget):
        return f"maxBudgetUsd is {budget!r}; it must be a number above 0"
    for field, kind in (("effort", EffortLevel), ("permissionMode", PermissionMode)):
        if (value := getattr(agent, field)) not in (None, *get_args(kind)):
            return f"{field} is {value!r}; it must be one of {', '.join(get_args(kind))}"
    return None


def _is_list_of(value: Any, kind: type | tuple[type, ...]) -> bool:
    return value is None or (is_list(value) and all(isinstance(item, kind) for item in value))
