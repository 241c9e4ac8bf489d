"""This module puts a server's question to the user: a form to fill in, or a page to visit."""

import json
import math
import webbrowser
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import urlsplit

import trio
from rich.text import Text

from trio_mcp_host import HostError

from .questions import announce, choose, show_exactly
from .terminal import Terminal
from .text import exact, one_line

if TYPE_CHECKING:
    import mcp_types


async def answer_server(
    terminal: Terminal, server: str, question: "mcp_types.ElicitRequestParams"
) -> "mcp_types.ElicitResult":
    """The host's `on_elicitation` callback. "no" declines the question, and Ctrl-D cancels it."""
    # Imported late: mcp_types is slow to load. By now the host has loaded it in a thread.
    from mcp_types import ElicitResult

    async with terminal.interview():
        announce(terminal, "The server ", (one_line(server), "bold"), " asks:")
        terminal.note(question.message, "  ")
        content = None
        if question.mode == "url":
            answer = await _offer_page(terminal, question.url)
        else:
            answer, content = await _fill_in(terminal, question.requested_schema)
    if answer == "yes":
        return ElicitResult(action="accept", content=content)
    return ElicitResult(action="decline" if answer == "no" else "cancel")


async def _offer_page(terminal: Terminal, url: str) -> str | None:
    """Offer to open a server's URL. Returns "yes", "no", or None after Ctrl-D.

    As the specification asks, the whole URL is shown, its host is pointed out, and nothing opens
    without consent.
    """
    terminal.tell(Text(f"  {exact(url)}", "cyan"))
    try:  # The host is shown in ASCII, which exposes look-alike letters from other alphabets.
        host = ascii(urlsplit(url).hostname)
    except ValueError:
        return "no"
    answer = await choose(terminal, f"Open this page at {host}?", ["yes", "no"], "no")
    if answer != "yes":
        return answer
    if not await trio.to_thread.run_sync(webbrowser.open, url, abandon_on_cancel=True):
        terminal.note("No browser could be started. Open the address yourself.", "  ")
    done = await terminal.ask(Text("Press Enter when you have finished there. ", "bold"))
    return None if done is None else "yes"


async def _fill_in(
    terminal: Terminal, schema: Mapping[str, Any]
) -> tuple[str | None, dict[str, Any]]:
    """Ask for each field of a form. Returns "yes", "no" or None, and the values entered."""
    fields, required = schema.get("properties") or {}, schema.get("required")
    answer = await choose(terminal, "Answer?" if fields else "Agree?", ["yes", "no"], "no")
    content: dict[str, Any] = {}
    if answer == "yes" and fields:
        answer = "edit"
    while answer == "edit":
        for name, field in fields.items():
            needed = isinstance(required, list) and name in required
            try:
                value = await _ask_field(terminal, name, field, content.get(name), needed)
            except EOFError:
                return None, {}
            if value is not None:
                content[name] = value
        show_exactly(terminal, content)
        answer = await choose(terminal, "Send this?", ["yes", "no", "edit"], "yes")
    return answer, content


async def _ask_field(
    terminal: Terminal, name: str, field: Mapping[str, Any], earlier: object, needed: bool
) -> object:
    """Ask until the value suits the field. Returns None to leave an optional field out.

    `earlier` is the user's previous answer, which becomes the default. Ctrl-D raises `EOFError`.
    """
    default = field.get("default") if earlier is None else earlier
    if about := field.get("description"):
        terminal.tell(Text(f"  {one_line(str(about), 500)}", "dim"))
    choices = _choices(field)
    for number, (value, title) in enumerate(choices, 1):
        terminal.tell(Text(f"  {number:>3}. {one_line(str(title or value))}"))
    hints = {"boolean": "yes or no", "array": "any, with commas between", "string": ""}
    notes = [hints.get(str(field.get("type")), field.get("type")), field.get("format")]
    if default is not None:
        notes.append(f"default {json.dumps(default, ensure_ascii=False)}")
    elif not needed:
        notes.append("optional")
    remark = f" ({'; '.join(map(str, filter(None, notes)))})" if any(notes) else ""
    label = one_line(str(field.get("title") or name))
    prompt = Text.assemble((label, "bold"), f"{one_line(remark) and ' '}{one_line(remark)}: ")
    while (typed := await terminal.ask(prompt, typeahead=True)) is not None:
        if not typed.strip() and (default is not None or not needed):
            return default
        try:
            return _read_value(typed.strip(), field, [value for value, _ in choices])
        except ValueError as error:
            terminal.note(str(error), "  ")
    raise EOFError


def _choices(field: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """The values of an enum, each with its title if it has one."""
    listed = field["items"] if isinstance(field.get("items"), Mapping) else field
    if isinstance(values := listed.get("enum"), list):
        titles = listed.get("enumNames")
        if not isinstance(titles, list) or len(titles) != len(values):
            titles = values
        return list(zip(values, titles, strict=True))
    options = listed.get("oneOf") or listed.get("anyOf")
    options = options if isinstance(options, list) else []
    return [(o["const"], o.get("title")) for o in options if isinstance(o, dict) and "const" in o]


def _read_value(typed: str, field: Mapping[str, Any], choices: list[Any]) -> object:
    """Convert typed text to the field's type. Raises `ValueError` with what to type instead."""

    def chosen(word: str) -> object:
        by_number = {str(number): value for number, value in enumerate(choices, 1)}
        known = by_number | {str(value): value for value in choices}
        if choices and word not in known:
            raise ValueError(f"Choose a number from 1 to {len(choices)}.")
        return known.get(word, word)

    def within(size: float, low: str, high: str, what: str) -> None:
        if isinstance(least := field.get(low), int | float) and size < least:
            raise ValueError(f"{what} must be at least {least}.")
        if isinstance(most := field.get(high), int | float) and size > most:
            raise ValueError(f"{what} must be at most {most}.")

    kind = field.get("type")
    if not typed:
        raise ValueError("This one needs an answer. Ctrl-D gives up.")
    if kind == "array":
        items = [chosen(word.strip()) for word in typed.split(",") if word.strip()]
        within(len(items), "minItems", "maxItems", "The number of choices")
        return items
    if choices:
        return chosen(typed)
    if kind == "boolean":
        if typed.lower() not in ("y", "yes", "true", "n", "no", "false"):
            raise ValueError("Type yes or no.")
        return typed.lower() in ("y", "yes", "true")
    if kind in ("integer", "number"):
        try:
            number = int(typed) if typed.lstrip("+-").isdigit() else float(typed)
        except ValueError:
            number = math.nan
        if isinstance(number, float) and (kind == "integer" or not math.isfinite(number)):
            raise ValueError("Type a whole number." if kind == "integer" else "Type a number.")
        within(number, "minimum", "maximum", "It")
        return number
    within(len(typed), "minLength", "maxLength", "Its length")
    return typed


async def refuse_question(server: str, question: object) -> NoReturn:
    """An `on_elicitation` or `on_sampling` callback that always fails.

    A host declares those capabilities to servers only if it has a callback. In a gateway, a
    question that belongs to a call goes to that call's client instead, so only the others arrive
    here.
    """
    await trio.lowlevel.checkpoint()
    raise HostError("The gateway cannot tell which of its clients this question is for")
