"""This module runs the commands `resources` and `prompts`, which list items or read one."""

import base64
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from rich.console import Console
from rich.text import Text

from trio_mcp_host import CallError, Host, HostError

from .call import Progress, block_text, explaining
from .problems import BROKEN, cause_of
from .sources import Sources
from .terminal import Terminal, clip
from .text import one_line

Item = dict[str, Any]


async def show_resources(
    terminal: Terminal, sources: Sources, server: str | None, uri: str | None, as_json: bool
) -> int:
    """List resources, or print the one at `uri`. Returns 1 if a failure left the list empty."""
    async with sources.open(terminal) as host:
        if server is None or uri is None:

            async def fetch(name: str) -> list[Any]:
                return [*await host.list_resources(name), *await host.list_resource_templates(name)]

            items, complete = await _gather(terminal, sources, host, server, fetch)
            if as_json:
                listed = [item for item in items if "uri" in item]
                templates = [item for item in items if "uri" not in item]
                await terminal.write_json({"resources": listed, "resourceTemplates": templates})
            else:
                names = [item.get("uri") or item["uriTemplate"] for item in items]
                await _list(terminal, "Resource", items, names)
            return int(not items and not complete)

        progress = Progress(terminal, uri)
        async with explaining(terminal, sources, host, progress):
            result = await host.read_resource(server, uri, on_progress=progress.update)
        fields = _as_json(result)
        if as_json:
            await terminal.write_json(fields)
            return 0
        contents = fields["contents"]
        if not contents:
            terminal.note("The resource is empty.")
        # Nothing is added, so that redirecting to a file makes an exact copy.
        elif len(contents) == 1 and not terminal.out.is_terminal:
            if "blob" in contents[0]:
                await terminal.write_bytes(_decoded(contents[0]["blob"]))
            else:
                await terminal.write(contents[0]["text"])
        else:
            for content in contents:
                if text := block_text(terminal, {"type": "resource", "resource": content}):
                    await terminal.write_line(text)
    return 0


async def show_prompts(
    terminal: Terminal,
    sources: Sources,
    server: str | None,
    name: str | None,
    arguments: dict[str, str],
    as_json: bool,
) -> int:
    """List prompts, or print the one named. Returns 1 if a failure left the list empty."""
    async with sources.open(terminal) as host:
        if server is None or name is None:
            items, complete = await _gather(terminal, sources, host, server, host.list_prompts)
            if as_json:
                await terminal.write_json({"prompts": items})
            else:
                await _list(terminal, "Prompt", items, list(map(_signature, items)))
            return int(not items and not complete)

        progress = Progress(terminal, name)
        async with explaining(terminal, sources, host, progress):
            result = await host.get_prompt(server, name, arguments, on_progress=progress.update)
        fields = _as_json(result)
        if as_json:
            await terminal.write_json(fields)
            return 0
        # Roles are left out if every message is the user's, so the output can be piped to `run -`.
        labelled = any(message["role"] != "user" for message in fields["messages"])
        for message in fields["messages"]:
            if text := block_text(terminal, message["content"]):
                await terminal.write_line(f"{message['role']}: {text}" if labelled else text)
    return 0


def _decoded(blob: str) -> bytes:
    try:
        # Accept the URL-safe alphabet and missing padding too.
        return base64.b64decode(f"{blob}==".replace("-", "+").replace("_", "/"))
    except ValueError:
        raise HostError("the resource's data is not base64. --json shows it as it came") from None


def _as_json(model: Any) -> Item:
    return dict(model.model_dump(mode="json", by_alias=True, exclude_none=True))


def _signature(prompt: Item) -> str:
    """A prompt's name and its arguments, with the optional ones in brackets."""
    arguments = prompt.get("arguments") or ()
    names = [each["name"] if each.get("required") else f"[{each['name']}]" for each in arguments]
    return " ".join([prompt["name"], *names])


async def _gather(
    terminal: Terminal,
    sources: Sources,
    host: Host,
    only: str | None,
    fetch: Callable[[str], Awaitable[list[Any]]],
) -> tuple[list[Item], bool]:
    """Fetch the items of the server `only`, or else of every server at once.

    Returns:
        The items, each with its `server`, and whether every server answered.
    """
    names = [name for name, server in host.servers.items() if server.status != "disabled"]
    found: dict[str, list[Any]] = {}

    async def ask(name: str) -> None:
        try:
            found[name] = await fetch(name)
        except CallError as error:
            broken = (server := host.servers[name]).status in BROKEN
            terminal.warn(one_line(f"{name} is left out: {cause_of(server) if broken else error}"))

    async with explaining(terminal, sources, host, Progress(terminal, only or "listing")):
        if only is not None:
            names, found[only] = [only], await fetch(only)
        else:
            async with trio.open_nursery() as nursery:
                for name in names:
                    nursery.start_soon(ask, name)
    items = [{"server": name, **_as_json(item)} for name in names for item in found.get(name, ())]
    return items, len(found) == len(names)


async def _list(terminal: Terminal, heading: str, items: list[Item], names: list[str]) -> None:
    if not items:
        terminal.note(f"No {heading.lower()}s are listed.")
        return
    rows = [
        (item["server"], name, item.get("description") or item.get("title") or "")
        for item, name in zip(items, names, strict=True)
    ]
    await terminal.write_report(_table([("Server", heading, "Description"), *rows], terminal.out))


def _table(rows: list[tuple[str, str, str]], console: Console) -> list[Text]:
    """Lay out rows of server, name and description. Names stay whole, as people copy them."""
    cells = [(one_line(a), one_line(b, 4000), one_line(c)) for a, b, c in rows]
    servers = max(len(row[0]) for row in cells)
    # The column fits nine names in ten, so that a few long ones do not widen every row.
    names = sorted(len(row[1]) for row in cells)[len(cells) * 9 // 10]
    lines = []
    for server, name, about in cells:
        line = Text.assemble(f"{server:<{servers}}  ", (f"{name:<{names}}", "cyan"))
        if not console.is_terminal:
            line.append(f"  {about}")
        elif (room := console.width - line.cell_len - 2) > 3:
            line = line + "  " + clip(Text(about), room, console)
        line.rstrip()
        lines.append(line)
    lines[0] = Text(lines[0].plain, "bold")
    return lines
