"""This module defines `HostOptions`, which is what an application can ask of a host.

The options are checked, and their defaults filled in, by `settings.py`.
"""

import os
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import attrs

from .._hooks import HookTable
from .._marks import Holds
from .._records import also_dataclass
from .absent import ExplainsAbsentOptions
from .servers import ProjectServer, ServerEntry

if TYPE_CHECKING:
    import mcp_types

StrPath: TypeAlias = str | os.PathLike[str]
ApproveProject: TypeAlias = Annotated[
    Callable[[Sequence[ProjectServer]], Awaitable[Sequence[str]]], Holds.CALLBACK
]
OnElicitation: TypeAlias = Annotated[
    "Callable[[str, mcp_types.ElicitRequestParams], Awaitable[mcp_types.ElicitResult]]",
    Holds.CALLBACK,
]
OnSampling: TypeAlias = Annotated[
    "Callable[[str, mcp_types.CreateMessageRequestParams],"
    " Awaitable[mcp_types.CreateMessageResult]]",
    Holds.CALLBACK,
]


@also_dataclass
@attrs.define(kw_only=True, slots=False, on_setattr=attrs.setters.NO_OP)
class HostOptions(ExplainsAbsentOptions):
    """Which servers a host runs, and how.

    Every argument is a keyword, and times are in seconds. `None` leaves an option unset. An unset
    option is taken from the parent host, if there is one, or else from its environment variable, or
    else has the default given below. The variables count in milliseconds.

    Options can be changed after they are made. A host, a query or a client reads them once, when it
    starts, and raises `ConfigError` then if a value cannot be used.

    Args:
        mcp_servers: A mapping from names to entries, the path of a JSON or TOML file, or JSON text.
            An entry is a `StdioServer`, a `RemoteServer`, a dict with the keys of `.mcp.json`, or
            the result of `create_sdk_mcp_server`.
        setting_sources: Which of `"local"`, `"project"` and `"user"` to load. By default, servers
            come from the project's `.mcp.json`, and restrictions come from the project's and the
            user's Claude Code settings. `[]` loads none of these files.
        strict_mcp_config: Load no server from those three sources, whatever `setting_sources` says.
            Claude Code's settings still restrict the other servers.
        approve_project: An async function that takes a list of `ProjectServer`, one for each entry
            of the project's `.mcp.json`, and returns the names that may run. The other entries are
            `disabled`, and cannot be enabled. It is called before any server starts and at each
            `Host.reload_config`, with no deadline. If it raises, nothing starts or changes. By
            default every entry runs.
        plugins: Claude Code plugins to load, each as `{"type": "local", "path": ...}`.
        env: Variables to lay over the process environment. They count for settings, for `${VAR}` in
            files, and for stdio servers.
        cwd: Where `.mcp.json` is and where stdio servers run. By default, the current folder.
        lock_file: A lock file that covers all of the host's servers, including those from code.
            While the file does not exist, every tool is withheld.
        mcp_timeout: The limit for one attempt to connect, above 0. `MCP_TIMEOUT`, or 30.
        startup_wait: How long an agent waits for servers before its first turn, in place of the
            usual wait. 0 skips the wait. `CLAUDE_CODE_MCP_STARTUP_WAIT_MS`.
        nonblocking: If true, start-up blocks only on servers with `alwaysLoad`. If false, it blocks
            on every server. `MCP_CONNECTION_NONBLOCKING`, or true.
        connect_timeout: The longest that start-up blocks. `MCP_CONNECT_TIMEOUT_MS`, or 5.
        tool_timeout: The limit for one tool call, above 0. Progress does not extend it, and an
            entry's own `timeout` replaces it. `MCP_TOOL_TIMEOUT`, or 100,000.
        tool_idle_timeout: How long a call may go with no reply and no progress, not counting time
            spent asking the user. 0 turns the limit off. `CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT`, or 5
            minutes for a remote server and 30 for a stdio server. There is no default for an
            in-process server, or where `tool_timeout` or the entry's `timeout` is set.
        max_output_tokens: A larger result is saved to a file, which the model reads in parts.
            `MAX_MCP_OUTPUT_TOKENS`, or 25,000.
        tool_search: Keep tool definitions from the model until it searches for them. Disallowing
            `ToolSearch` turns this off. `ENABLE_TOOL_SEARCH`, where `auto` and `auto:N` mean true,
            or true.
        discovery_cache: Save remote servers' tool lists between runs. `MCP_DISCOVERY_CACHE`, or
            true.
        sandbox_servers: Run every stdio server in a sandbox. No file or child host can turn this
            off. Off by default.
        lazy: Leave each server `pending` until it is first used or `Host.wait_ready` is called. Off
            by default.
        idle_stop: Stop a server that has had no call for this long, until its next call. By
            default, never.
        close_grace: On a normal close, the time between closing a server's stdin and sending TERM
            to its process group. By default, 2.
        term_grace: The time between that TERM and KILL. By default, 1.
        max_message_size: The largest message from a server, in bytes. By default, 16 MiB.
        max_connections: The most calls that one HTTP server is sent at a time, each on its own
            connection. One user gets about eight ninths of them. Further calls wait in a queue. By
            default, 128.
        output_dir: Where large results are saved. By default, a temporary folder.
        cache_dir: Where tool lists and embeddings are saved. By default, the user's cache folder:
            on Linux, `~/.cache/trio-mcp-host`.
        token_dir: Where OAuth tokens are saved. By default, the user's data folder: on Linux,
            `~/.local/share/trio-mcp-host`.
        ssl_context: Replaces the default trust for connections to MCP servers.
        hooks: A mapping from event names to lists of `HookMatcher`.
        stderr: A plain function that takes each line of each stdio server's stderr, with secrets
            masked.
        roots: The folders to offer to servers. The capability is declared only if this is set.
        on_elicitation: An async function that takes the server's name and
            `mcp.types.ElicitRequestParams`, and returns an `ElicitResult`. The capability is
            declared only if this is set.
        on_sampling: An async function that takes the server's name and
            `mcp.types.CreateMessageRequestParams`, and returns a `CreateMessageResult`. The
            capability is declared only if this is set.
        on_log: A plain function that takes the server's name, the level and the data of each log
            message. Servers are asked for their logs only if this is set.
        log_level: The lowest level wanted for `on_log`: `debug`, `info`, `notice`, `warning`,
            `error`, `critical`, `alert` or `emergency`. By default, `info`.
        extensions: The protocol extensions to declare to servers, as a mapping from each identifier
            to its settings.

    Raises:
        TypeError: A keyword is not the name of an option.

    Example:
        options = HostOptions(
            mcp_servers={"shop": StdioServer("python", ["shop.py"])},
            setting_sources=[],
            mcp_timeout=10,
        )
        async with open_host(options) as host:
            await host.wait_ready("shop")
    """

    mcp_servers: Mapping[str, ServerEntry] | StrPath = attrs.field(factory=dict, repr=False)
    setting_sources: Sequence[Literal["local", "project", "user"]] | None = None
    strict_mcp_config: bool = False
    approve_project: ApproveProject | None = None
    plugins: Sequence[Mapping[str, Any]] = attrs.field(factory=list)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    cwd: StrPath | None = None
    lock_file: StrPath | None = None

    mcp_timeout: float | None = None
    startup_wait: float | None = None
    nonblocking: bool | None = None
    connect_timeout: float | None = None
    tool_timeout: float | None = None
    tool_idle_timeout: float | None = None
    max_output_tokens: int | None = None
    tool_search: bool | None = None
    discovery_cache: bool | None = None

    sandbox_servers: bool | None = None
    lazy: bool | None = None
    idle_stop: float | None = None
    close_grace: float | None = None
    term_grace: float | None = None
    max_message_size: int | None = None
    max_connections: int | None = None
    output_dir: StrPath | None = None
    cache_dir: StrPath | None = None
    token_dir: StrPath | None = None
    ssl_context: ssl.SSLContext | None = None

    hooks: Annotated[HookTable | None, Holds.CALLBACK] = None
    stderr: Annotated[Callable[[str], object] | None, Holds.OBSERVER] = None
    roots: Sequence[StrPath] | None = None
    on_elicitation: OnElicitation | None = None
    on_sampling: OnSampling | None = None
    on_log: Annotated[Callable[[str, str, Any], object] | None, Holds.OBSERVER] = None
    log_level: "mcp_types.LoggingLevel | None" = None
    extensions: Mapping[str, Mapping[str, Any]] | None = None

    # The host needs to know a few things about an agent's options when it starts. It cannot import
    # `AgentOptions`, so that class overrides these methods.

    def _prompt_tool(self) -> str | None:
        """The name of the tool that answers permission prompts, if there is one."""
        return None

    def _asks_for_skills(self) -> bool:
        """Whether the option `skills` is set."""
        return False

    def _denied_tools(self) -> Sequence[str]:
        """The rules in `disallowed_tools`."""
        return ()

    def _refusal(self) -> str | None:
        """The message of a `ConfigError` if these options cannot be followed, or else None."""
        return None
