"""This module reads Claude Code's lists of servers, its permission rules and its hooks.

The lists are `disabledMcpServers`, `disabledMcpjsonServers`, `allowedMcpServers` and
`deniedMcpServers`. The rules are `deny` and `ask` under `permissions`, and `disallowedTools`.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

from ... import _hooks
from ..._policy.meaning import LOCAL_TOOLS, agents_meant, without_arguments
from ..._policy.patterns import RuleList, folded, matches
from ..._policy.policy import Clause, Verdict, whole_server
from ..._policy.skills import is_skill_rule
from ..._policy.web import WEB_TOOLS, WebRestriction
from ..._tools.info import ToolInfo
from ..read.expand import expand
from ..read.fields import BadEntry, Fields
from ..read.restrictions import is_among, names, prefixes, section
from ..servers import ServerConfig

_DISABLING_KEYS = ("disabledMcpServers", "disabledMcpjsonServers")
_SERVER_KEYS = (*_DISABLING_KEYS, "allowedMcpServers", "deniedMcpServers")
FILE_KEYS = (*_SERVER_KEYS, "permissions", "disallowedTools")


def rules(server: str, document: Mapping[str, Any], fields: Fields) -> RuleList:
    """The `ask` and `deny` rules for the tools of `server`. Rules to allow are not read."""
    permissions = section(document, "permissions", fields)
    asked, denied = (names(permissions, key, fields, "permissions.") for key in ("ask", "deny"))
    denied += names(document, "disallowedTools", fields)
    # A rule such as `mcp__db` stands for all of that server's tools.
    bare = set(map(folded, prefixes(server, "mcp__{}")))
    found = tuple(
        (f"{rule}__*" if folded(rule) in bare else rule, verdict)
        for listed, verdict in ((asked, Verdict.CONFIRM), (denied, Verdict.HIDE))
        for rule in map(without_arguments, listed)
    )
    return RuleList(found, prefixes(server, "mcp__{}__"), covers_server=True)


def denied_local_tools(document: Mapping[str, Any], fields: Fields) -> frozenset[str]:
    """The rules that deny one of the host's own tools, a skill or a subagent."""
    permissions = section(document, "permissions", fields)
    denied, asked = names(permissions, "deny", fields), permissions.get("ask")
    # This host cannot ask before a skill or a subagent is used, so a rule to ask denies it.
    rules = [*denied, *map(str, asked if isinstance(asked, list) else [asked])]
    overrides = section(document, "skillOverrides", fields)
    rules += [f"Skill({name})" for name, to in overrides.items() if to not in ("on", "name-only")]
    return LOCAL_TOOLS.intersection(denied).union(
        r for r in rules if is_skill_rule(r) or agents_meant(r)
    )


@attrs.frozen
class HookNotRun(Clause):
    """A `PreToolUse` hook in a settings file, which this host cannot run.

    The hook might have blocked a call, so ignoring it would be unsafe. What happens depends on its
    matcher:

    - A matcher that has `mcp` in it was written to guard servers' tools, so the tools that it
      matches are denied.
    - A matcher for every server's tools, such as `mcp__.*`, denies them only to our own agent. It
      also matches the names that a gateway gives those tools, so Claude Code runs the hook itself
      when it is the gateway's client. That is not true of `mcp__db__.*`.
    - Any other matcher, such as `*`, denies nothing and gets a warning.
    """

    matcher: str
    origin: str

    @property
    def denies(self) -> bool:
        return "mcp" in self.matcher.lower()

    @property
    def picks_every_server(self) -> bool:
        """Whether the matcher accepts a made-up name, and so probably any server's tool."""
        return _hooks.matches(self.matcher, ["mcp__0__0"])

    @property
    def reason(self) -> str:
        return (
            f"{self.origin} has a PreToolUse hook for {self.matcher or '*'!r}, which this host "
            "does not run. Give the check in the option hooks, and leave that file's scope out of "
            "setting_sources. On the command line, --scope project leaves out your own settings, "
            "and --config FILE --scope user leaves out the project's"
        )

    def judge(self, tool: ToolInfo) -> Verdict:
        is_denied = self.denies and tool.server and tool.tool and self._picks(tool)
        return Verdict.HIDE if is_denied else Verdict.ALLOW

    def warnings(self, tools: Sequence[ToolInfo]) -> Iterator[str]:
        if picked := [tool.name for tool in tools if self._picks(tool)]:
            more = f" and {len(picked) - 1} more" if picked[1:] else ""
            outcome = "denied" if self.denies else "not checked"
            yield f"Calls of {picked[0][:200]}{more} are {outcome}. {self.reason}"

    def _picks(self, tool: ToolInfo) -> bool:
        return _hooks.matches(self.matcher, [tool.name, whole_server(tool.server).name])


def web_restrictions(document: Mapping[str, Any], fields: Fields) -> Iterator[WebRestriction]:
    """The file's rules as they apply to the web tools, and its hooks that were written for them."""
    permissions = section(document, "permissions", fields)
    for key, verdict in (("ask", Verdict.CONFIRM), ("deny", Verdict.HIDE)):
        if listed := frozenset(names(permissions, key, fields, "permissions.")):
            yield WebRestriction(listed, verdict, f"{fields.where} has a rule against it")
    for hook in hooks_not_run(document, fields):
        if "web" in hook.matcher.lower():
            picked = frozenset(name for name in WEB_TOOLS if _hooks.matches(hook.matcher, [name]))
            yield WebRestriction(picked, Verdict.HIDE, hook.reason)


def hooks_not_run(document: Mapping[str, Any], fields: Fields) -> Iterator[HookNotRun]:
    """The file's `PreToolUse` hooks that could block a call."""
    if document.get("disableAllHooks") is True:
        return
    for item in fields.items(
        "hooks.PreToolUse", section(document, "hooks", fields).get("PreToolUse")
    ):
        group = fields.table("each item of hooks.PreToolUse", item)
        hooks = [fields.table("each hook", h) for h in fields.items("hooks", group.get("hooks"))]
        # A hook that runs in the background cannot block a call.
        if any(hook.get("async") is not True for hook in hooks):
            matcher = fields.literal("a hook's matcher", group.get("matcher", "")).strip()
            try:
                _hooks.matches(matcher, [""])
            except re.error as error:
                if "mcp" not in matcher.lower():
                    continue
                raise BadEntry(
                    f"the matcher {matcher!r} is not a regular expression ({error}). Correct it."
                ) from None
            yield HookNotRun(matcher, fields.where)


def turns_off(
    server: ServerConfig, servers: Collection[str], document: Mapping[str, Any], fields: Fields
) -> bool:
    """Whether the file's lists of disabled, denied or allowed servers forbid `server` to start."""
    disabled = [name for key in _DISABLING_KEYS for name in names(document, key, fields)]
    return is_among(server.name, disabled, servers, fields) or not _passes_lists(
        server, document, fields
    )


def _passes_lists(server: ServerConfig, document: Mapping[str, Any], fields: Fields) -> bool:
    """Whether `deniedMcpServers` and `allowedMcpServers` both let the server start."""

    def items(key: str) -> list[tuple[str, Any]]:
        tables = [fields.table(f"each item of {key}", i) for i in fields.items(key, document[key])]
        pairs = [pair for table in tables for pair in table.items()]
        if any(kind not in ("serverName", "serverCommand", "serverUrl") for kind, _ in pairs):
            raise BadEntry(f"each item of {key} must give serverName, serverCommand or serverUrl.")
        return pairs

    def text(kind: str, value: object) -> str:
        return expand(fields.literal(kind, value), fields.variables or {}).text

    def describes(kind: str, value: object) -> bool:
        if kind == "serverName":
            return folded(fields.literal(kind, value).strip()) == folded(server.name)
        if kind == "serverUrl":
            return server.is_remote and _url_matches(text(kind, value), server.url)
        words = [text(kind, word) for word in fields.items(kind, value)]
        return words == [server.command, *server.args]

    if "deniedMcpServers" in document and any(describes(*i) for i in items("deniedMcpServers")):
        return False
    if "allowedMcpServers" not in document or server.type == "sdk":
        return True
    # A name proves nothing about what a server runs. So names on the list count only if it has no
    # URL (for a remote server) or no command (for a stdio server).
    allowed = items("allowedMcpServers")
    exact = "serverUrl" if server.is_remote else "serverCommand"
    allowed = [item for item in allowed if item[0] == exact] or allowed
    return any(describes(*item) for item in allowed)


def _url_matches(pattern: str, url: str) -> bool:
    """Whether `url` matches a `serverUrl` pattern.

    The origin and the path are matched separately. Otherwise `https://*.example.com` would match
    `https://other.test/.example.com`.
    """

    def parts(text: str) -> tuple[str, str]:
        """Split a URL into its origin, in a normal form, and the rest."""
        scheme, _, rest = (text if "://" in text else f"*://{text}").partition("://")
        authority, path = re.findall(r"([^/?#]*)(.*)", rest, re.DOTALL)[0]
        host = re.sub(r"\.(?=:|$)", "", authority.rpartition("@")[2])
        origin = f"{scheme}://{host}".lower()
        return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin), path

    (origin_pattern, path_pattern), (origin, path) = parts(pattern), parts(url)
    if origin_pattern.endswith(":*") and not re.search(r":[0-9]+$", origin):
        origin += ":"  # `:*` also matches a URL with no port.
    return matches(origin_pattern, origin) and matches(path_pattern or "*", path or "/")
