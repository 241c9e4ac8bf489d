"""This module holds the options of `claude_agent_sdk` that this package does not implement.

They are about Claude Code's process, tools or files. An option that is harmless to ignore is
accepted. An option that would restrict the agent, or change what it is told, is refused when it is
set, because ignoring it would give the agent more than the application meant.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .._config.options import StrPath

_WHOLE = "a conversation resumes at its end; use resume, with fork_session to keep the original"

# The options that are refused, each with the advice that its error gives.
INSTEAD = {
    "resume_drops_turn": _WHOLE,
    "resume_session_at": _WHOLE,
    "sandbox": "there is no shell to confine; sandbox_servers=True confines stdio servers",
    "settings": "pass allowed_tools, disallowed_tools, hooks and env as options",
    "task_budget": "use max_budget_usd or max_turns",
    "user": "servers run as this process's user; start a server's command with sudo -u",
}
# Claude Code's flags that only change its own output, or turn off what is not here.
_IDLE_FLAGS = frozenset(
    "debug debug-file debug-to-stderr mcp-debug verbose replay-user-messages no-chrome "
    "allow-dangerously-skip-permissions".split()
)


@attrs.define(
    kw_only=True, slots=False, init=False, eq=False, repr=False, on_setattr=attrs.setters.NO_OP
)
class SdkOptions:
    """The fields that `AgentOptions` has only so that `claude_agent_sdk` programs run.

    Attributes:
        add_dirs, ask_when_auto_mode_cannot_check, cli_path, client_app: No effect.
        debug_stderr, enable_file_checkpointing, include_hook_events: No effect.
        max_buffer_size, session_store_flush, wait_for_background_agents: No effect.
        extra_args: No effect. Any flag but those for Claude Code's own output is a `ConfigError`.
        resume_drops_turn, resume_session_at, sandbox, settings, task_budget, user: Setting one is a
            `ConfigError`, which says what to use instead.
    """

    add_dirs: Sequence[StrPath] = attrs.field(factory=list, repr=False)
    ask_when_auto_mode_cannot_check: bool = attrs.field(default=False, repr=False)
    cli_path: StrPath | None = attrs.field(default=None, repr=False)
    client_app: str | None = attrs.field(default=None, repr=False)
    debug_stderr: Any = attrs.field(default=None, repr=False)
    enable_file_checkpointing: bool = attrs.field(default=False, repr=False)
    extra_args: Mapping[str, str | None] = attrs.field(factory=dict, repr=False)
    include_hook_events: bool = attrs.field(default=False, repr=False)
    max_buffer_size: int | None = attrs.field(default=None, repr=False)
    session_store_flush: str = attrs.field(default="eager", repr=False)
    wait_for_background_agents: bool = attrs.field(default=False, repr=False)

    resume_drops_turn: str | None = attrs.field(default=None, repr=False)
    resume_session_at: str | None = attrs.field(default=None, repr=False)
    sandbox: Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    settings: str | None = attrs.field(default=None, repr=False)
    task_budget: Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    user: str | None = attrs.field(default=None, repr=False)

    def _refusal(self) -> str | None:
        for name, instead in INSTEAD.items():
            if getattr(self, name) not in (None, "", {}, {"enabled": False}):
                return f"The option {name} cannot be followed: {instead}."
        if not isinstance(self.extra_args, Mapping):
            return "The option extra_args must be a mapping from flags to values."
        for flag in self.extra_args:
            if str(flag).removeprefix("--") not in _IDLE_FLAGS:
                return (
                    f"The flag {flag!r} in extra_args cannot be followed: no Claude Code process "
                    "is started. Use the option of that name, if there is one."
                )
        return None
