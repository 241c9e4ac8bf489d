"""This module declares the commands, their options and their `--help` text.

Each command imports its work only when it runs, so that `--help` and mistakes in the command line
are answered without loading the library.
"""

import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

import click

from trio_mcp_host import __version__

F = TypeVar("F", bound=Callable[..., Any])

MAX_STDIN = 16 * 1024 * 1024

_EXAMPLES = """\b
Examples:
  trio-mcp-host status
  trio-mcp-host tools read a file
  trio-mcp-host call mcp__files__read_file '{"path": "README.md"}'
  trio-mcp-host run --allow 'mcp__files__*' 'Summarise README.md'
"""


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    """Save a common option in the context, where `_launch` collects them into a `Sources`."""
    if value:
        context.ensure_object(dict)[option.name] = value


def _common_options(command: F) -> F:
    """Add the options that are accepted both before and after a command's name."""
    remembered: dict[str, Any] = {"expose_value": False, "callback": _remember}
    verbose = click.option(
        "-v",
        "--verbose",
        is_flag=True,
        help="Show what servers write to stderr, with secrets masked.",
        **remembered,
    )
    scope = click.option(
        "-s",
        "--scope",
        "scopes",
        type=click.Choice(["project", "local", "user", "all"]),
        multiple=True,
        metavar="SCOPE",
        help="Where to look for servers: project (.mcp.json, the default), local or user "
        "(both in ~/.claude.json), or all. May be repeated.",
        **remembered,
    )
    config = click.option(
        "-c",
        "--config",
        type=click.Path(readable=False),
        metavar="FILE",
        help="Read this JSON or TOML file instead of .mcp.json. Its servers need no approval, "
        "and still run in the current folder.",
        **remembered,
    )
    sandbox = click.option(
        "--sandbox", is_flag=True, help="Run every stdio server in a sandbox.", **remembered
    )
    return config(scope(sandbox(verbose(command))))


_code_option = click.option(
    "--code",
    is_flag=True,
    help="Offer RunCode, with which a model's Python program calls tools. Needs the code extra.",
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _launch(work: Callable[..., Awaitable[int]], *arguments: object) -> NoReturn:
    """Run `work(terminal, sources, *arguments)`, and exit with the code that it returns."""
    from .launch import launch
    from .sources import Sources

    context = click.get_current_context()
    context.exit(launch(work, Sources(**context.ensure_object(dict)), *arguments))


def _read_stdin() -> bytes:
    data = sys.stdin.buffer.read(MAX_STDIN + 1)
    if len(data) > MAX_STDIN:
        raise click.BadParameter(f"stdin is over the limit of {MAX_STDIN >> 20} MiB.")
    return data


def _read_arguments(context: click.Context, _: click.Parameter, text: str) -> dict[str, Any]:
    """Parse a JSON argument, which is an object, or `-` for an object on stdin."""
    example = """Write an object in single quotes, such as '{"path": "README.md"}'."""
    try:
        arguments = json.loads(_read_stdin() if text == "-" else text)
        # Python reads NaN and Infinity, which are not JSON. This refuses them.
        json.dumps(arguments, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{error}.\n{example}", param_hint="JSON") from None
    if not isinstance(arguments, dict):
        raise click.BadParameter(f"it is not an object.\n{example}", param_hint="JSON")
    return arguments


def _read_prompt(context: click.Context, _: click.Parameter, words: tuple[str, ...]) -> str | None:
    if not words:
        return None
    try:
        prompt = _read_stdin().decode("utf-8-sig") if words == ("-",) else " ".join(words)
    except UnicodeDecodeError:
        raise click.BadParameter("stdin is not UTF-8 text.", param_hint="PROMPT") from None
    if not prompt.strip():
        raise click.BadParameter("it is empty.", param_hint="PROMPT")
    return prompt


def _read_rules(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Parse the `--allow` rules of `run`, which use tools' `mcp__SERVER__TOOL` names."""
    rules = [rule.strip() for value in values for rule in value.split(",") if rule.strip()]
    for rule in rules:
        is_web = context.command.name == "run" and rule.startswith(("WebSearch", "WebFetch"))
        if not (rule.startswith("mcp__") or is_web):
            raise click.BadParameter(
                f"{rule!r} is not a rule.\nWrite mcp__SERVER__TOOL, or 'mcp__SERVER__*' for all "
                "of a server's tools."
            )
    return rules


@click.group(epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@_common_options
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """Check, search and call the MCP servers in .mcp.json, or run an agent on them.

    You are asked before a server of .mcp.json first runs, and again if its entry changes.
    """


@cli.command()
@click.argument("servers", nargs=-1, metavar="[SERVER]...")
@click.option(
    "--gateway", metavar="URL", help="Show this running gateway's servers, clients and calls."
)
@click.option("--once", is_flag=True, help="With --gateway, print once on a terminal too.")
@_json_option
@_common_options
def status(servers: tuple[str, ...], gateway: str | None, once: bool, as_json: bool) -> None:
    """Show which servers are slow or broken, and why.

    Connects to the servers named, or to every one, even if their tools are cached. Exits with 1 if
    any is failed or needs-auth. After Ctrl-C, a terminal still gets the report so far.

    A bar runs from the common start until that server connected or failed. The last 12 lines of a
    failed server's stderr are shown, without stack frames. --verbose shows it all.

    --json prints {"mcpServers": [...]}. Each item is ServerStatus.to_dict(): name, status, scope,
    config and tools, with serverInfo, error and challenge where known. It also has startupMs if the
    server was started, and kind and fix if the server is failed or needs-auth.
    """
    if servers if gateway is not None else once:
        raise click.UsageError("--gateway takes no SERVER, and --once goes with --gateway.")
    if gateway is not None:
        from .operate import show_gateway

        _launch(show_gateway, gateway, as_json, once)
    from .status import show_status

    _launch(show_status, servers, as_json)


@cli.command()
@click.argument("query", nargs=-1, metavar="[QUERY]")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=1),
    default=10,
    metavar="N",
    help="Show at most N matches for QUERY (default: 10).",
)
@_json_option
@_common_options
def tools(query: tuple[str, ...], limit: int, as_json: bool) -> None:
    """List or search the tools, with their size in tokens.

    QUERY is keywords, in which +word is required. A tool's full name shows its arguments. A server
    that does not connect is left out, with a warning.

    The size is an estimate: the UTF-8 bytes of the tool's name, description and input schema as
    JSON, divided by 4.

    --json prints {"tools": [...]}, each with name, description, inputSchema, server, tool, tokens
    and annotations, and outputSchema if it has one.
    """
    from .tools import show_tools

    _launch(show_tools, " ".join(query).strip(), limit, as_json)


@cli.command()
@click.argument("name")
@click.argument("arguments", default="{}", metavar="[JSON]", callback=_read_arguments)
@_json_option
@_common_options
def call(name: str, arguments: dict[str, Any], as_json: bool) -> None:
    """Call one tool and print its result.

    NAME is mcp__SERVER__TOOL, and only that server is started. TOOL alone starts every server, and
    is called if they all connect and just one has it. JSON is an object with the arguments, or - to
    read up to 16 MiB of one from stdin.

    Stdout gets each text block, embedded text and link, each ending in a line break. A result with
    no text gives its structuredContent. Progress goes to stderr, where images and other binary data
    are only mentioned. A result that the tool marks as an error is printed too, and the exit code
    is 1.

    --json prints the whole MCP result.
    """
    from .call import call_tool

    _launch(call_tool, name, arguments, as_json)


@cli.command()
@click.argument("server", required=False)
@click.argument("uri", required=False)
@_json_option
@_common_options
def resources(server: str | None, uri: str | None, as_json: bool) -> None:
    """List the resources, or read one.

    Templates are listed too. With SERVER, only that server is started. Otherwise a server that
    fails is left out, with a warning.

    With URI, the resource's contents are printed. If stdout is redirected, a resource with one part
    is written exactly as it is, binary or text. Otherwise binary data is only mentioned.

    --json prints {"resources": [...], "resourceTemplates": [...]}, each item with its server, or
    the whole result of reading.
    """
    from .browse import show_resources

    _launch(show_resources, server, uri, as_json)


@cli.command()
@click.argument("server", required=False)
@click.argument("name", required=False)
@click.argument("arguments", default="{}", metavar="[JSON]", callback=_read_arguments)
@_json_option
@_common_options
def prompts(server: str | None, name: str | None, arguments: dict[str, Any], as_json: bool) -> None:
    """List the prompts, or fill one in.

    With SERVER, only that server is started. The list shows optional arguments in brackets.

    With NAME, the prompt's messages are printed, each after its role if any is the assistant's.
    JSON is an object with the prompt's arguments, or - to read one from stdin. An argument that is
    not a string is sent as its JSON.

    --json prints {"prompts": [...]}, each with its server, or the whole result.
    """
    from .browse import show_prompts

    # MCP takes only strings as a prompt's arguments.
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    _launch(show_prompts, server, name, texts, as_json)


@cli.command()
@click.argument("prompt", nargs=-1, metavar="[PROMPT]", callback=_read_prompt)
@click.option(
    "-a",
    "--allow",
    multiple=True,
    metavar="RULE",
    callback=_read_rules,
    help="Allow mcp__SERVER__TOOL, or 'mcp__SERVER__*', without asking. Repeat it, or put "
    "commas between rules.",
)
@click.option(
    "-m",
    "--model",
    metavar="NAME",
    help="An Anthropic model, or openai:NAME for OpenAI or a server like it.",
)
@click.option(
    "--max-turns",
    type=click.IntRange(min=1),
    metavar="N",
    help="Fail if the model has not finished after N replies.",
)
@click.option(
    "--skill",
    "skills",
    multiple=True,
    metavar="NAME",
    help="Offer the model this skill, or with `all` every skill. May be repeated.",
)
@click.option(
    "--agents",
    type=click.Path(exists=True, dir_okay=False),
    metavar="FILE",
    help='Subagents, as JSON: {"NAME": {"description": ..., "prompt": ...}}.',
)
@click.option(
    "--continue",
    "go_on",
    is_flag=True,
    help="Go on with this folder's last conversation, or start one if there is none.",
)
@click.option(
    "-r",
    "--resume",
    metavar="ID",
    help="Go on with this conversation. The start of its id is enough.",
)
@click.option(
    "--tool",
    "tools",
    multiple=True,
    type=click.Choice(["WebSearch", "WebFetch"]),
    help="Offer the model provider's own search or fetch, and ask about each call. An "
    "--allow rule for one offers it too. May be repeated.",
)
@_code_option
@click.option(
    "--no-store",
    is_flag=True,
    help="Do not store this conversation, even if TRIO_MCP_HOST_STORE is set.",
)
@_common_options
def run(
    prompt: str | None,
    allow: list[str],
    model: str | None,
    max_turns: int | None,
    skills: tuple[str, ...],
    agents: str | None,
    go_on: bool,
    resume: str | None,
    tools: tuple[str, ...],
    code: bool,
    no_store: bool,
) -> None:
    """Give an agent a prompt and the servers' tools, or chat with it.

    The model's key is in ANTHROPIC_API_KEY or OPENAI_API_KEY. With - as PROMPT, it is read from
    stdin as UTF-8. If stdout is piped, it gets only the final answer. The cost that is shown is
    that of this command alone, at list prices.

    You are asked about a call that no rule allows. With no terminal, the call is denied. Keys
    pressed before a question appears are discarded, except on Windows.

    With no PROMPT, this is a chat. Its servers stay up between prompts, and a prompt that fails
    does not end it. Ctrl-C stops a reply, and /compact [INSTRUCTIONS] summarises the conversation.
    Ctrl-D, /exit, or Ctrl-C at the prompt ends it. Where Python has GNU readline, the arrow keys
    edit and recall, and several pasted lines are one prompt.

    The conversation is stored. If the store cannot be written, a new conversation goes on without
    it, with a warning.

    If a call is waiting for an answer in a resumed conversation, you are asked about it first, even
    if a rule allows it. "later" or Ctrl-D leaves it waiting: the exit code is then 1, and PROMPT is
    not sent. If its tool is gone, you may decline it. With no terminal, --resume ID runs the call
    if --allow covers it, and a PROMPT declines it.
    """
    if go_on + (resume is not None) + no_store > 1:
        raise click.UsageError("Give only one of --continue, --resume and --no-store.")
    from .run import NO_PROMPT, Storage, can_chat, run_agent

    if prompt is None and not (go_on or resume or can_chat()):
        raise click.UsageError(NO_PROMPT)
    storage = Storage(not no_store, go_on, resume)
    _launch(run_agent, prompt, allow, tools, model, max_turns, skills, agents, code, storage)


@cli.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--delete", is_flag=True, help="Delete the conversations named.")
@_json_option
@_common_options
def conversations(ids: tuple[str, ...], delete: bool, as_json: bool) -> None:
    """List, show or delete this folder's stored conversations.

    The newest is listed first. With ID, which may be only the start of one, that conversation is
    printed. --delete deletes nothing unless every ID names exactly one conversation.

    --json prints {"conversations": [...]}, each with id, summary, createdAt and lastModified (in
    milliseconds). With ID, it prints the id and the messages, with the tools' results.
    """
    if (delete and not ids) or (len(ids) > 1 and not delete):
        raise click.UsageError("Give one ID to show, or any number with --delete.")
    from .conversations import manage_conversations

    _launch(manage_conversations, ids, delete, as_json)


@cli.command()
@click.argument("server")
@click.option("--no-browser", is_flag=True, help="Only print the address to visit.")
@_common_options
def login(server: str, no_browser: bool) -> None:
    """Sign in to a remote server through your browser.

    The variable BROWSER can name the program to use. Your own programs use the stored token too.
    """
    from .login import sign_in

    _launch(sign_in, server, not no_browser)


@cli.command()
@click.argument("server")
@_common_options
def logout(server: str) -> None:
    """Revoke and delete a remote server's stored token."""
    from .login import sign_out

    _launch(sign_out, server)


@cli.command()
@click.argument("servers", nargs=-1, metavar="[SERVER]...")
@click.option("--list", "listing", is_flag=True, help="List your answers, for every project.")
@click.option("--revoke", is_flag=True, help="Forget your answers, so that you are asked again.")
@click.option(
    "--project",
    metavar="FOLDER",
    help="With --revoke, the project's folder, which need not exist. By default, this one.",
)
@_json_option
@_common_options
def trust(
    servers: tuple[str, ...], listing: bool, revoke: bool, project: str | None, as_json: bool
) -> None:
    """Approve the servers in .mcp.json without a question.

    Approves the servers named, or every one, as their entries are now. Nothing is started.

    A server that is already running is stopped by --revoke only under serve --watch.

    --list --json prints {"answers": [...]}, each with project, server, digest and approved.
    """
    if listing and (revoke or servers):
        raise click.UsageError("--list takes no SERVER, and does not go with --revoke.")
    if (as_json and not listing) or (project is not None and not revoke):
        raise click.UsageError("--json goes with --list, and --project with --revoke.")
    from . import trust

    if listing:
        _launch(trust.list_answers, as_json)
    if revoke:
        _launch(trust.revoke, servers, project)
    _launch(trust.approve, servers)


@cli.command()
@click.argument("servers", nargs=-1, metavar="[SERVER]...")
@click.option("--check", is_flag=True, help="Only show the differences. Exits with 1 if any.")
@_common_options
def lock(servers: tuple[str, ...], check: bool) -> None:
    """Record the servers' tools, so that a changed one is withheld.

    Writes .mcp.lock.json beside the config. Once that exists, this shows what differs, and only
    naming a SERVER accepts its changes.
    """
    from .lock import lock

    _launch(lock, servers, check)


def _read_address(
    context: click.Context, _: click.Parameter, text: str | None
) -> tuple[str, int] | None:
    """Parse `[HOST:]PORT`."""
    if text is None:
        return None
    host, port = text.rpartition(":")[::2]
    if not (port.isdecimal() and int(port) < 65536):
        raise click.BadParameter(f"{text!r} has no port. Write 8000, or 127.0.0.1:8000.")
    return host.strip("[]") or "127.0.0.1", int(port)


def _read_served(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Parse rules for a gateway, which use tools' `SERVER__TOOL` names."""
    rules = [rule.strip() for value in values for rule in value.split(",")]
    # An unset shell variable gives an empty rule. Dropping it could leave no rules, which would
    # serve every tool.
    if not all(rules):
        raise click.BadParameter("a rule is empty. Write SERVER__TOOL, or 'SERVER__*'.")
    return rules


def _read_groups(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, _, rules in (value.partition("=") for value in values):
        if not rules:
            raise click.BadParameter(f"{name!r} has no rules. Write docs='wiki__*,files__read'.")
        groups.setdefault(name, []).extend(_read_served(context, option, (rules,)))
    return groups


@cli.command()
@click.option(
    "--http",
    metavar="[HOST:]PORT",
    callback=_read_address,
    help="Serve at /mcp on this port, and not on stdio. HOST is 127.0.0.1 by default, "
    "and port 0 picks a free port. "
    "Clients send a bearer token: TRIO_MCP_HOST_TOKEN, or else one that is made and kept.",
)
@click.option("--no-token", is_flag=True, help="With --http, let in every account on this machine.")
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="Accept this name in the Host and Origin headers. May be repeated.",
)
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="ORIGIN",
    help="Let pages of this origin, such as https://app.example.com, be clients. May be repeated.",
)
@click.option(
    "-a",
    "--allow",
    multiple=True,
    metavar="RULE",
    callback=_read_served,
    help="Serve only SERVER__TOOL, 'SERVER__*' or SERVER. By default, every tool is served. "
    "May be repeated.",
)
@click.option(
    "--deny",
    multiple=True,
    metavar="RULE",
    callback=_read_served,
    help="Never serve these tools, even if --allow has them.",
)
@click.option(
    "--users",
    metavar="FILE",
    help="With --http, also let in the users of this file, and follow its edits. "
    "See `users`. Needs the serve extra.",
)
@click.option(
    "--group",
    multiple=True,
    metavar="NAME=RULES",
    callback=_read_groups,
    help="Serve only these tools at /mcp/NAME. May be repeated.",
)
@click.option(
    "--public-url",
    metavar="URL",
    help="The address of /mcp as clients see it, for links and for signing in. "
    "Its host is accepted as by --allow-host.",
)
@click.option("--search", is_flag=True, help="Serve two tools: one to find, and one to call.")
@click.option(
    "--embeddings",
    is_flag=True,
    help="As --search, ranked by meaning too. Needs the embeddings extra.",
)
@_code_option
@click.option(
    "--lazy",
    is_flag=True,
    help="Start a server only at its first call, if its tools are known from an earlier run.",
)
@click.option(
    "--idle-stop",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="Stop a server that has had no call for this long, and keep its tools. The server "
    "loses its state, so a client's next call that may change something is refused once.",
)
@click.option(
    "--root",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    metavar="FOLDER",
    help="Give servers only those of a client's roots that lie in this folder. May be repeated.",
)
@click.option(
    "--share",
    is_flag=True,
    help="Run each server once for all clients, in place of an instance for each.",
)
@click.option(
    "--max-instances",
    type=click.IntRange(min=1),
    default=256,
    show_default=True,
    metavar="COUNT",
    help="How many processes and sessions may be run for single clients.",
)
@click.option(
    "--watch",
    is_flag=True,
    help="Apply edits of the config file and of Claude Code's settings as they are saved. "
    "A file that cannot be read changes nothing. Needs the serve extra.",
)
@click.option("--log", metavar="FILE", help="Append a line of JSON to this file for each call.")
@click.option("--log-arguments", is_flag=True, help="With --log, add each call's arguments.")
@click.option(
    "--grace",
    type=click.FloatRange(min=0, max=86400),
    default=5.0,
    metavar="SECONDS",
    help="After TERM, give calls this long to finish (default: 5).",
)
@_common_options
def serve(**flags: Any) -> None:
    """Offer all the servers as one MCP server.

    Tools and prompts are named SERVER__NAME. Servers that fail are reported on stderr. With --http,
    the URL and an entry for your editor are printed there too.

    HUP reloads the config and the users. TERM lets running calls finish, and then stops.
    """
    from .serve import Flags, serve_all

    _launch(serve_all, Flags(**flags))


@cli.command()
@click.argument("server")
@click.option("--gateway", required=True, metavar="URL", help="The address that serve printed.")
@_common_options
def restart(server: str, gateway: str) -> None:
    """Restart one server of a running gateway.

    Its calls in flight fail. Exits with 1 if it does not come back.
    """
    from . import operate

    _launch(operate.restart, gateway, server)


@cli.command()
@_common_options
def token() -> None:
    """Print the bearer token of serve --http.

    The token is made and stored if there is none yet.
    """
    from .serve import print_token

    _launch(print_token)


@cli.group()
def users() -> None:
    """Add, remove or list the users of serve --users FILE.

    A gateway that is running follows the file.
    """


_users_option = click.option(
    "--users", "file", metavar="FILE", default="users.json", help="By default, users.json."
)


@users.command("add")
@click.argument("name")
@_users_option
@click.option(
    "-a", "--allow", multiple=True, metavar="RULE", callback=_read_served, help="Serve only these."
)
@click.option("--deny", multiple=True, metavar="RULE", callback=_read_served, help="Never these.")
def add_user(name: str, file: str, allow: list[str], deny: list[str]) -> None:
    """Add a user, and print their new token.

    The token is shown only this once. The file is made if it is not there, readable only by you.
    """
    from .users import add_user

    _launch(add_user, file, name, allow, deny)


@users.command("remove")
@click.argument("name")
@_users_option
def remove_user(name: str, file: str) -> None:
    """Remove a user, which ends their calls."""
    from .users import remove_user

    _launch(remove_user, file, name)


@users.command("list")
@_users_option
def list_users(file: str) -> None:
    """Print the users' names."""
    from .users import list_users

    _launch(list_users, file)
