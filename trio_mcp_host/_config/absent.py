"""The options of `claude_agent_sdk` that this package lacks, and what to use in their place."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import attrs

_NO_PROCESS = "no Claude Code process is started, so leave it out"
_NO_FILES = "give a file server, such as @modelcontextprotocol/server-filesystem, in mcp_servers"
_NO_SUBAGENTS = "there are no subagents; write a @tool that runs a query() of its own"
_WHOLE = "a conversation resumes at its end; use resume, with fork_session to keep the original"

INSTEAD = {
    "add_dirs": f"there are no built-in file tools; {_NO_FILES}, and the folders in roots",
    "agents": _NO_SUBAGENTS,
    "ask_when_auto_mode_cannot_check": "there is no auto mode; decide in can_use_tool",
    "cli_path": _NO_PROCESS,
    "client_app": "name your application in the headers= of a model client",
    "debug_stderr": "pass stderr, a function that is given each line",
    "enable_file_checkpointing": "no built-in tool edits files; save them in a PreToolUse hook",
    "extra_args": f"{_NO_PROCESS}; a model client takes extra_body= and headers=",
    "forward_subagent_text": _NO_SUBAGENTS,
    "include_hook_events": "hooks yield no messages; record what you need in the hook itself",
    "max_buffer_size": "use max_message_size",
    "max_thinking_tokens": "use thinking={'type': 'enabled', 'budget_tokens': ...}, or effort",
    "resume_drops_turn": _WHOLE,
    "resume_session_at": _WHOLE,
    "sandbox": "there is no shell to confine; start a server's command in a container",
    "session_store_flush": "each entry is stored at once, so leave it out",
    "settings": "pass allowed_tools, disallowed_tools, hooks and env as options",
    "skills": "put a skill's text in system_prompt; a Host can read the skills of its servers",
    "task_budget": "use max_budget_usd or max_turns",
    "user": "servers run as this process's user; start a server's command with sudo -u",
    "wait_for_background_agents": _NO_SUBAGENTS,
}


class ExplainsAbsentOptions:
    """A base for the options, whose `TypeError` for an unknown keyword says what to do."""

    __slots__ = ()

    if not TYPE_CHECKING:  # Type checkers go by the `__init__` that attrs writes.

        def __new__(cls, *arguments, **keywords):
            if "__attrs_attrs__" in vars(cls):  # Any other subclass has keywords of its own.
                known = [field.alias for field in attrs.fields(cls)]
                for name in sorted(keywords.keys() - known):
                    raise TypeError(f"{cls.__name__} has no option {name!r}{_advice(name, known)}")
            return super().__new__(cls)


def _advice(name: str, known: Iterable[str]) -> str:
    if name in INSTEAD:
        return f": {INSTEAD[name]}"
    close = difflib.get_close_matches(name, known, 1, cutoff=0.75)
    return f"; did you mean {close[0]!r}?" if close else ""
