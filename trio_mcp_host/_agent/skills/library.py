"""This module keeps the skills that one conversation may load, and implements the `Skill` tool.

Skills come from folders on disk, and from servers that have the skills extension. A server's skill
is named `mcp__SERVER:NAME`. Loading it is a read from that server, so the server's rules and hooks
apply. If the server does not list the skill, or lists its name twice, it goes by `mcp__SERVER:URI`.

The lists are read again for each prompt. A list that cannot be read in time is replaced by the last
one, with a warning.
"""

import base64
import collections
import logging
import math
import posixpath
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

import trio

from ..._calls.caller import Call
from ..._calls.local import define, local_tool, text_result
from ..._calls.toolset import Toolset
from ..._concurrency import hidden_nursery, off_loop, preload
from ..._errors import ConfigError, HostError
from ..._host.supervisor import Supervisor
from ..._json import JsonObject
from ..._policy.permissions import Denials
from ..._policy.skills import denies_skill
from ..._protocol import repair, skills
from ..._protocol.skills import MAIN, Skill
from ..._tools import content
from . import document, folders
from .folders import OfferedSkill

logger = logging.getLogger("trio_mcp_host")

Wanted: TypeAlias = Sequence[str] | Literal["all"] | None

SKILL = "Skill"
LIST_WAIT = 5.0  # Seconds for the folders, or a server, to give a list of skills.
# A server that has missed that deadline gets only `SHORT_WAIT` seconds, from every conversation,
# until it answers or the period has passed. Otherwise it would delay every prompt.
SHORT_WAIT, SHORT_WAIT_PERIOD = 0.25, 600.0
MAX_PER_SERVER = 500
MAX_FILES_SHOWN = 100

DEFINITION = define(
    SKILL,
    "Load a skill: instructions for one kind of task. If a task fits the description of a skill "
    "that you were told of, load it before you start. This tool also reads the files that a skill "
    "refers to. It runs no script.",
    ["skill"],
    skill=("string", "The skill's name"),
    args=("string", "Arguments, if the skill takes any"),
    file=("string", "To read one of the skill's files instead: its path within the skill"),
)


def check(wanted: object) -> None:
    """Raise `ConfigError` if the option `skills` has a wrong form."""
    if wanted is None or wanted == "all":
        return
    if not isinstance(wanted, list | tuple):
        raise ConfigError("skills must be 'all' or a list of names, such as ['pdf']")
    for name in wanted:
        is_name = isinstance(name, str) and folders.is_name(name) and name == name.strip()
        if not is_name or "*" in name or name.startswith("/"):
            raise ConfigError(f"skills has {name!r}; give each skill's exact name, or 'all' alone")


class Library:
    """The skills of one conversation. Making it adds the `Skill` tool to `toolset`.

    `wanted` is the option `skills`.
    """

    def __init__(self, toolset: Toolset, wanted: Wanted) -> None:
        self._toolset = toolset
        # Servers' skills, and some folders, are offered only if the option is set.
        self._is_asked_for = wanted is not None
        self._only = None if wanted is None or wanted == "all" else frozenset(wanted)
        # The `skills` of this subagent and of those above it. A skill must be in all of them.
        self._limits: list[frozenset[str]] = []
        self._on_disk: list[OfferedSkill] = []
        self._served: dict[Supervisor, list[OfferedSkill]] = {}
        self._is_inherited = False
        # A server's files are checked against the entry that the skill was loaded from.
        self._loaded_from: dict[tuple[Supervisor, str], Skill] = {}
        self._warned: set[str] = set()
        toolset.local[SKILL] = local_tool(
            DEFINITION, self._run, server_of=self._server_of, has_long_results=True
        )

    # Listing skills

    @property
    def listed(self) -> list[OfferedSkill]:
        """The skills that the option and the rules permit, from the latest lists."""
        if not (self._on_disk or self._served):
            return []
        served = (skill for s in self._servers() for skill in self._served.get(s, ()))
        return list(filter(self._permits, (*self._on_disk, *served)))

    def inherit(self, parent: "Library", only: Sequence[str] | None) -> None:
        """Start a subagent with its parent's lists. `only` is its definition's `skills`.

        The subagent then has to read only the lists of its own servers.
        """
        self._on_disk, self._served, self._warned = parent._on_disk, parent._served, parent._warned
        self._limits = [*parent._limits, *([] if only is None else [frozenset(only)])]
        self._is_inherited = True

    async def refresh(self) -> None:
        """Read every list again. If this is cancelled, the last lists stand."""
        toolset = self._toolset
        if self._only == frozenset() or not toolset.has_local(SKILL):
            return
        named = {self._server_in(name) for name in self._only or ()}
        try:
            if not self._is_inherited:
                await self._scan()
            if new := [n for n, s in toolset.servers().items() if n in named and not s.has_settled]:
                await toolset.fleet.wait_settled(new, LIST_WAIT)
            await self.update(again=not self._is_inherited)
        # Count every server as listed, so that `update` does not wait after an interrupt.
        except trio.Cancelled:
            self._served = {server: self._served.get(server, []) for server in self._servers()}
            raise
        if self._only and not self._is_inherited:
            known = {name for skill in self.listed for name in (skill.name, skill.alias)}
            for name in sorted(self._only - known):
                self._warn(f"skills names {name!r}, but no such skill is on offer")

    async def update(self, *, again: bool = False) -> None:
        """Read the lists of newly connected servers, or with `again` of all connected servers."""
        servers = self._servers()
        self._served = {s: self._served[s] for s in servers if s in self._served}
        # A server that was stopped as idle is not started again for its list.
        if due := [s for s in servers if s not in self._served or (again and s.session)]:
            async with hidden_nursery() as nursery:
                for server in due:
                    nursery.start_soon(self._list, server)

    async def _scan(self) -> None:
        """Read the folders of skills, in a thread."""
        places = [
            f for f in self._toolset.fleet.skills_folders if f.by_default or self._is_asked_for
        ]
        if not places:
            self._on_disk = []
            return
        await preload("yaml")
        with trio.move_on_after(LIST_WAIT) as scope:
            scan = partial(folders.scan, places)
            self._on_disk, warnings = await off_loop(scan, abandon_on_cancel=True)
            self._warn(*warnings)
        if scope.cancelled_caught:
            self._warn(f"the folders of skills could not be read in {LIST_WAIT:g} s")

    def _servers(self) -> list[Supervisor]:
        """The servers that have skills, and from which a read could be permitted."""
        if not (self._is_asked_for and self._toolset.has_local(SKILL)):
            return []
        named = None if self._only is None else set(map(self._server_in, self._only))
        return [
            server
            for name, server in self._toolset.fleet.servers.items()
            if server.status.status in ("connected", "pending")
            and repair.dig(server.status.capabilities.get("extensions"), skills.EXTENSION)
            is not None
            and (named is None or name in named)
            and server.whole
            and self._toolset.could_run(server.whole)
        ]

    async def _list(self, server: Supervisor) -> None:
        """Read one server's list of skills. If that fails, its last list stands."""
        name, what = server.config.name, "Listing skills"
        # Load it now, so that reading a skill does not spend a call's deadline on the import.
        await preload("yaml")
        wait = SHORT_WAIT if trio.current_time() < server.slow_to_list_until else LIST_WAIT
        try:
            with trio.fail_after(wait):
                found = await self._toolset.request(
                    server, what, skills.list_skills, name, is_call=False
                )
        except (HostError, trio.TooSlowError) as error:
            if isinstance(error, trio.TooSlowError) and wait == LIST_WAIT:
                server.slow_to_list_until = trio.current_time() + SHORT_WAIT_PERIOD
            cause = str(error) or "it took too long"
            self._warn(f"server {name!r} did not list its skills: {cause!r}")
            self._served.setdefault(server, [])
            return
        server.slow_to_list_until = -math.inf
        if len(found) > MAX_PER_SERVER:
            self._warn(f"only the first {MAX_PER_SERVER} skills of server {name!r} are offered")
        counts = collections.Counter(skill.name for skill in found[:MAX_PER_SERVER])
        listed = (self._of_entry(s, by_uri=counts[s.name] > 1) for s in found[:MAX_PER_SERVER])
        self._served[server] = list(filter(None, listed))

    def _of_entry(self, skill: Skill, *, by_uri: bool) -> OfferedSkill | None:
        """A server's entry as a skill to offer, or `None` if it cannot be offered."""
        prefix, key = f"mcp__{skill.server}:", skill.uri if by_uri else skill.name
        try:
            if not (folders.is_name(key) and self._server_in(prefix + key) == skill.server):
                raise ValueError("its name cannot be used")
            if not document.is_for_models(skill.frontmatter):
                return None
        except ValueError as error:
            self._warn(f"skill {key[:200]!r} of server {skill.server!r} is left out: {error}")
            return None
        description = document.description(skill.frontmatter)
        return OfferedSkill(
            prefix + key, prefix + skill.name, description, None, skill.server, skill.uri
        )

    def _permits(self, skill: OfferedSkill) -> bool:
        names = skill.name, skill.alias
        if self._only is not None and self._only.isdisjoint(names):
            return False
        if any(limit.isdisjoint(names) for limit in self._limits):
            return False
        denials = (c.rules for c in self._toolset.policy.clauses if isinstance(c, Denials))
        return self._toolset.has_local(SKILL) and not any(denies_skill(d, names) for d in denials)

    def _server_in(self, name: str) -> str | None:
        """The server that a skill of this name would be from."""
        if not name.startswith("mcp__"):
            return None
        servers = (s for s in self._toolset.fleet.names if name.startswith(f"mcp__{s}:"))
        return max(servers, key=len, default=None)

    def _server_of(self, arguments: JsonObject) -> str | None:
        """The server whose rules and hooks apply to a call of `Skill` with these arguments."""
        name = arguments.get("skill")
        return (
            self._server_in(_bare_name(name))
            if self._is_asked_for and isinstance(name, str)
            else None
        )

    def _warn(self, *warnings: str) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                logger.warning("%s", warning)

    # The tool

    async def _run(
        self, toolset: Toolset, call: Call, skill: str, args: str = "", file: str = ""
    ) -> JsonObject:
        """Run the tool `Skill`: read a skill or one of its files, from disk or from a server."""
        await self.update()
        name, path = _bare_name(skill), path_meant(file)
        if (self._server_of({"skill": name}) or "") != call.tool.server:
            # A hook or an approval has changed `skill` to one from another source, whose rules and
            # hooks have not seen this call.
            raise call.denied(f"{SKILL} did not run: its server cannot be changed.")
        listed = self.listed
        found = next((s for s in listed if s.name == name), None)
        if not found and len(same := [s for s in listed if s.alias == name]) == 1:
            found = same[0]
        try:
            if found and found.root:
                with trio.fail_after(toolset.fleet.shared.settings.mcp_timeout):
                    read = partial(_from_disk, found.name, found.root, path, args)
                    return await off_loop(read, abandon_on_cancel=True)
            if call.server and (entry := await self._entry(call.server, name, found, path)):
                what = f"Reading skill {entry.name!r}"
                data = await toolset.request(call.server, what, skills.read_file, entry, path)
                return await off_loop(partial(_from_server, name, entry, path, data, args))
        except (OSError, ValueError, trio.TooSlowError) as error:
            cause = folders.cause_of(error) or "the disk took too long"
            return text_result(f"Skill {name[:200]!r}: {cause[:1000]}.", is_error=True)
        names = ", ".join(each.name for each in listed)[:2000] or "none"
        return text_result(
            f"There is no skill named {name[:200]!r}. Skills: {names}", is_error=True
        )

    async def _entry(
        self, server: Supervisor, name: str, found: OfferedSkill | None, path: str
    ) -> Skill | None:
        """The server's entry for a skill, or `None` if the model may not load that skill.

        A server need not list every skill, so `name` may also hold the URI of an unlisted one.
        """
        uri = found.uri if found else name.removeprefix(f"mcp__{server.config.name}:")
        if not found and not (uri.endswith(f"/{MAIN}") and self._only is None):
            return None
        if path == MAIN or not (entry := self._loaded_from.get((server, uri))):
            entry = await self._toolset.request(
                server, "Getting a skill", skills.get_skill, server.config.name, uri
            )
        now = self._of_entry(entry, by_uri=not found or found.name != found.alias)
        if not (now and self._permits(now)):
            return None
        self._loaded_from[server, uri] = entry
        return entry


def _bare_name(name: str) -> str:
    """A skill's name without the slash that a model may write, as for a command."""
    return name.strip().removeprefix("/")


def path_meant(file: object) -> str:
    """The path that the tool's `file` argument stands for."""
    return posixpath.normpath(str(file or MAIN))


def _from_disk(name: str, root: Path, path: str, arguments: str) -> JsonObject:
    data = folders.read_file(root, path)
    if path != MAIN:
        return _file(f"[File {path} of the skill {name}]", path, data)
    front_matter, instructions = document.split(folders.as_text(data))
    if not document.is_for_models(document.read_fields(front_matter)):  # Since it was listed.
        raise ValueError("it has disable-model-invocation")
    return _loaded(f"[The skill {name}]", instructions, arguments, folders.files_of(root))


def _from_server(name: str, entry: Skill, path: str, data: bytes, arguments: str) -> JsonObject:
    origin = f"{name}, from MCP server {entry.server}. The user did not write it."
    if path != MAIN:
        return _file(f"[File {path} of the skill {origin}]", path, data)
    instructions = document.split(folders.as_text(data))[1]
    return _loaded(f"[The skill {origin}]", instructions, arguments, list(entry.files or ()))


def _loaded(heading: str, instructions: str, arguments: str, files: Sequence[str]) -> JsonObject:
    """The result that loads a skill: its instructions, and then the names of its files."""
    parts = [heading, document.filled_in(instructions, arguments)]
    if files := [path for path in files if path != MAIN and path.isprintable()]:
        more = [f"and {len(files) - MAX_FILES_SHOWN} more"] if files[MAX_FILES_SHOWN:] else []
        intro = f"[To read one of its files, call {SKILL} with `file`. Its scripts cannot be run.]"
        parts.append("\n".join([intro, *files[:MAX_FILES_SHOWN], *more]))
    return text_result("\n\n".join(parts))


def _file(heading: str, path: str, data: bytes) -> JsonObject:
    """The result that reads a file: text, an image or a PDF. Anything else raises `ValueError`."""
    if not content.is_media(data):
        return text_result(f"{heading}\n{folders.as_text(data)}")
    resource = {"uri": path, "blob": base64.b64encode(data).decode()}
    blocks = [content.text_block(heading), {"type": "resource", "resource": resource}]
    return {"content": blocks, "isError": False}
