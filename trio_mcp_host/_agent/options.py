"""This module defines `AgentOptions`, checks it, and merges it with a shared host's options."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

import attrs

from .._code.limits import CodeLimits
from .._config.options import HostOptions
from .._config.settings import VARIABLES, Settings
from .._errors import ConfigError
from .._host.fleet import Fleet
from .._marks import Holds
from .._policy.permissions import PermissionMode, check_mode
from .._policy.web import WEB_TOOLS
from .._records import also_dataclass
from .._tools.search import Ranker
from ..models import Model, Price
from .approval import CanUseTool
from .definitions import AgentDefinition, EffortLevel, check_agents
from .sdk_options import SdkOptions
from .skills.library import check as check_skills
from .stores.project import DEFAULT_TIMEOUT_MS
from .stores.protocol import SessionStore

# Programs for claude_agent_sdk list these in `tools`, so they are accepted there. That has no
# effect: other options decide whether the model gets them.
_OFFERED_UNLISTED = "Agent Task Skill ToolSearch ListMcpResourcesTool ReadMcpResourceTool".split()
_THINKING_TYPES = ("adaptive", "enabled", "disabled", "between_tools")
# The host's options that each query on a shared host may set for itself.
_PER_QUERY = {"env", "tool_search", "max_output_tokens", "hooks", "on_elicitation", "on_sampling"}


@also_dataclass
@attrs.define(kw_only=True, slots=False, on_setattr=attrs.setters.NO_OP)
class AgentOptions(SdkOptions, HostOptions):
    """The model, what it may do, and the servers that it uses.

    It takes every argument of `HostOptions` as well as those below, all by keyword. The values are
    checked when a query starts or a client connects, and a bad one raises `ConfigError` there.

    Attributes:
        model: A name of Anthropic's, `openai:NAME`, `openai-responses:NAME`, or a `Model` object.
            The default is an Anthropic model.
        fallback_model: Takes over for the rest of a prompt if `model` is unavailable.
        thinking: `{"type": "adaptive"}`, `{"type": "enabled", "budget_tokens": N}` or `{"type":
            "disabled"}`, optionally with `display`. The default is the model's own.
        max_thinking_tokens: A budget for thinking, used if `thinking` is unset. 0 turns it off.
        effort: How much work the model puts into a reply. The default is the model's own.
        betas: Values for the `anthropic-beta` header.
        system_prompt: Text that the model gets before the host's note of the servers. Of
            `claude_agent_sdk`'s preset `claude_code`, only the `append` text is used. A resumed
            conversation keeps its system prompt unless this is set.
        max_turns: The most replies of the model for each prompt. The default is no limit.
        max_budget_usd: The most that the whole conversation may cost, with its subagents. It is
            checked after each reply, and needs a known price for each model.
        prices: Prices by the model's name, which come before the built-in lists.
        output_format: `{"type": "json_schema", "schema": ...}`, to have each prompt end in data
            that fits the schema. The answer need not be an object. The keyword `format` is not
            checked, and an answer whose patterns take over a second to match does not fit. A `$ref`
            must stay within the schema. A resumed conversation may have another format.
        include_partial_messages: Whether to yield `StreamEvent`s before each reply.
        verbatim_prompts: Whether to send every prompt as written, so that `/compact` is not a
            command. Set it if prompts hold text that the user did not type.
        ranker: Orders the results of tool search. Without one, or if it fails, keywords decide.
        agents: The subagents that the model may start, by name.
        max_subagents: The most subagents for one prompt, at all depths together; 100 by default.
        forward_subagent_text: Whether to yield subagents' text and thinking beside their calls.
        code_mode: Whether the model gets `RunCode`, to call tools from a Python program.
        code_limits: What one such program may use.
        session_store: Where conversations are stored. Without one, nothing is stored, unless the
            variable `TRIO_MCP_HOST_STORE` has the path of a SQLite file.
        session_id: A UUID of your own for a new conversation or a fork.
        resume: The id of a stored conversation to go on with.
        continue_conversation: Whether to go on with the conversation that was last written in this
            `cwd`. If there is none, a new one starts.
        fork_session: With `resume` or `continue_conversation`, go on in a copy under a new id.
        load_timeout_ms: How long each call to the store may take, in milliseconds.
        auto_compact: Whether to summarize a conversation that fills the model's window.
        compact_threshold: The number of tokens at which to summarize, if that comes before the
            window is nearly full.
        compact_model: The model that writes the summaries; by default, `model`.
        tools: Which of `WebSearch` and `WebFetch` to offer. They need permission as well. `Agent`,
            `Skill`, `ToolSearch` and the tools for resources may be listed, to no effect.
        allowed_tools: Rules for the calls that run without asking, such as `mcp__db__*`.
        disallowed_tools: Rules for the tools that are hidden and never run.
        skills: `"all"`, or the names of the skills to offer. A skill also goes by the `name` in its
            front matter. The default offers the project's and the plugins' skills.
        permission_mode: `bypassPermissions` allows calls without a rule, `plan` denies every tool
            that is not read-only, and `dontAsk` denies a call in place of asking about it.
            `acceptEdits` is the same as `default`.
        can_use_tool: An async callback that decides on each call that no rule settles.
        permission_prompt_tool_name: An MCP tool that decides in place of `can_use_tool`.

    Example:
        options = AgentOptions(
            mcp_servers={"db": {"command": "python", "args": ["db_server.py"]}},
            allowed_tools=["mcp__db__query"],
            system_prompt="Answer from the database, and show your SQL.",
            max_budget_usd=0.50,
        )
    """

    model: Annotated[str | Model | None, Holds.OBJECT] = None
    fallback_model: Annotated[str | Model | None, Holds.OBJECT] = None
    thinking: Mapping[str, Any] | None = None
    max_thinking_tokens: int | None = None
    effort: EffortLevel | None = None
    betas: Sequence[str] = attrs.field(factory=list)
    system_prompt: str | Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    max_turns: int | None = None
    max_budget_usd: float | None = None
    prices: Mapping[str, Price] = attrs.field(factory=dict)
    output_format: Mapping[str, Any] | None = None
    include_partial_messages: bool = False
    verbatim_prompts: bool = False
    ranker: Annotated[Ranker | None, Holds.OBJECT] = None

    agents: Annotated[Mapping[str, AgentDefinition] | None, Holds.AUTH] = None
    max_subagents: int | None = None
    forward_subagent_text: bool = False

    code_mode: bool = False
    code_limits: CodeLimits | None = None

    session_store: Annotated[SessionStore | None, Holds.OBJECT] = None
    session_id: str | None = None
    resume: str | None = None
    continue_conversation: bool = False
    fork_session: bool = False
    load_timeout_ms: float = DEFAULT_TIMEOUT_MS
    auto_compact: bool = True
    compact_threshold: int | None = None
    compact_model: Annotated[str | Model | None, Holds.OBJECT] = None

    tools: Sequence[str] = attrs.field(factory=list)
    allowed_tools: Sequence[str] = attrs.field(factory=list)
    disallowed_tools: Sequence[str] = attrs.field(factory=list)
    skills: Sequence[str] | Literal["all"] | None = None
    permission_mode: PermissionMode | None = None
    can_use_tool: Annotated[CanUseTool | None, Holds.CALLBACK] = None
    permission_prompt_tool_name: str | None = None

    def _prompt_tool(self) -> str | None:
        return self.permission_prompt_tool_name

    def _asks_for_skills(self) -> bool:
        return self.skills is not None

    def _denied_tools(self) -> Sequence[str]:
        return self.disallowed_tools


def check(options: AgentOptions) -> None:
    """Raise `ConfigError` for an agent's option that has a wrong type or value."""
    if not isinstance(options, AgentOptions):
        raise ConfigError(f"options is a {type(options).__name__}; an agent needs AgentOptions")
    for name in ("allowed_tools", "disallowed_tools"):
        rules = getattr(options, name)
        if not isinstance(rules, list | tuple | set) or not all(isinstance(r, str) for r in rules):
            raise ConfigError(f"{name} must be a list of rules, such as ['mcp__db__*']")
    tools = options.tools or ()
    listable = (*WEB_TOOLS, *_OFFERED_UNLISTED)
    if not isinstance(tools, list | tuple | set) or any(name not in listable for name in tools):
        known = ", ".join(listable)
        raise ConfigError(f"tools may list only {known}; give your own to create_sdk_mcp_server")
    check_skills(options.skills)
    check_mode(options.permission_mode or "default")
    if options.can_use_tool and options.permission_prompt_tool_name:
        raise ConfigError("set can_use_tool or permission_prompt_tool_name, but not both")
    system_text(options)
    for name in ("max_turns", "max_subagents", "compact_threshold"):
        count = getattr(options, name)
        if count is not None and (type(count) is not int or count < 1):
            raise ConfigError(f"{name} is {count!r}; it must be a whole number, 1 or more")
    check_agents(options.agents)
    _check_model_options(options)


def system_text(options: AgentOptions) -> str | None:
    """The system prompt as text. Raises `ConfigError` if it has no form that we take.

    Claude Code's preset prompt is about its coding tools, so only the preset's `append` is used.
    """
    match options.system_prompt:
        case (str() | None) as text:
            return text
        case {"type": "custom", "prompt": str(text)}:
            return text
        case {"type": "preset", "preset": "claude_code"} as preset:
            if isinstance(appended := preset.get("append"), str | None):
                return appended or None
    raise ConfigError(
        "system_prompt must be a string, or {'type': 'preset', 'preset': 'claude_code'} with a "
        "string as its 'append'; read a file yourself"
    )


def translated(options: AgentOptions) -> AgentOptions:
    """Checked options, with `system_prompt` as text and `max_thinking_tokens` as `thinking`."""
    if isinstance(options.system_prompt, Mapping):
        options = attrs.evolve(options, system_prompt=system_text(options))
    if options.thinking is None and (budget := options.max_thinking_tokens) is not None:
        thinking = {"type": "enabled", "budget_tokens": budget} if budget else {"type": "disabled"}
        options = attrs.evolve(options, thinking=thinking, max_thinking_tokens=None)
    return options


def _check_model_options(options: AgentOptions) -> None:
    """Raise `ConfigError` for a bad value of an option for thinking, effort or betas."""
    if (budget := options.max_thinking_tokens) is not None:
        if type(budget) is not int or budget < 0:
            raise ConfigError(
                f"max_thinking_tokens is {budget!r}; it must be a whole number, 0 or more"
            )
    if (thinking := options.thinking) is not None:
        if not isinstance(thinking, Mapping) or thinking.get("type") not in _THINKING_TYPES:
            raise ConfigError(
                f"thinking is {thinking!r}; it must be like {{'type': 'adaptive'}}, "
                f"with one of {', '.join(_THINKING_TYPES)}"
            )
        if thinking["type"] == "enabled" and type(thinking.get("budget_tokens")) is not int:
            raise ConfigError("thinking of type 'enabled' needs a whole number as budget_tokens")
    if options.effort not in (None, *get_args(EffortLevel)):
        levels = ", ".join(get_args(EffortLevel))
        raise ConfigError(f"effort is {options.effort!r}; it must be one of {levels}")
    betas = options.betas
    if not isinstance(betas, list | tuple) or not all(
        isinstance(beta, str) and re.fullmatch(r"[\w.-]+", beta, re.ASCII) for beta in betas
    ):
        raise ConfigError("betas must be a list of names, such as ['context-1m-2025-08-07']")


def brings_servers(options: AgentOptions, fleet: Fleet) -> bool:
    """Whether a query on an open host has servers that no host above it was opened with."""
    servers, above = options.mcp_servers, fleet.shared.all_options
    return bool(servers) and all(servers != theirs.mcp_servers for theirs in above)


def on_shared_host(options: AgentOptions, fleet: Fleet) -> tuple[AgentOptions, Settings]:
    """The options and settings of a query that runs on an open host.

    What the query leaves unset is taken from the host. Raises `ConfigError` for an option that
    could take effect only by opening the host again.
    """
    fleet.check_open()
    for theirs in fleet.shared.all_options:
        if isinstance(theirs, AgentOptions):
            options = _with_limits_of(theirs, options)
    if brings_servers(options, fleet):
        return fleet.shared.for_child(options)
    filled_in, settings = fleet.shared.for_child(attrs.evolve(options, mcp_servers={}))
    _refuse_changes(options, settings, fleet)
    return filled_in, settings


def _with_limits_of(hosts: AgentOptions, options: AgentOptions) -> AgentOptions:
    """Inherit the model and the limits of a host that was opened with `AgentOptions`.

    Otherwise a query that left them out would silently use another model, or have no limit.
    """
    names = ["model", "prices", "max_budget_usd", "max_turns", "max_subagents", "skills"]
    names.append("code_limits")
    if hosts.permission_mode in ("plan", "dontAsk"):
        names.append("permission_mode")
    unset = (name for name in names if getattr(options, name) in (None, {}))
    return attrs.evolve(options, **{name: getattr(hosts, name) for name in unset})


def _refuse_changes(options: AgentOptions, settings: Settings, fleet: Fleet) -> None:
    """Raise `ConfigError` if a query with no servers of its own would change the host's."""
    unset, hosts = HostOptions(), fleet.shared.settings
    for name in sorted(attrs.fields_dict(HostOptions).keys() - _PER_QUERY):
        known = [getattr(theirs, name) for theirs in (unset, *fleet.shared.all_options)]
        if getattr(options, name) not in (*known, getattr(hosts, name, None)):
            raise ConfigError(f"{name} has no effect on a host that is open; pass it to open_host")
    for name, (variable, _) in VARIABLES.items():
        if name not in _PER_QUERY and variable in options.env:
            if getattr(settings, name) != getattr(hosts, name):
                raise ConfigError(f"env cannot change the {name} of a host that is open")
