"""This module has the parts that every question to the user is made of."""

import json

from rich.text import Text

from .terminal import Terminal
from .text import exact


def announce(terminal: Terminal, *parts: str | tuple[str, str]) -> None:
    """Print the heading of a question. The caller has already escaped any outside text."""
    terminal.tell(Text.assemble(("\n? ", "bold yellow"), *parts))


def show_exactly(terminal: Terminal, value: object) -> None:
    """Print `value` as indented JSON, with every invisible character escaped."""
    shown = exact(json.dumps(value, indent=2, ensure_ascii=False))
    terminal.tell(*(Text(f"  {line}") for line in shown.split("\n")))


async def choose(terminal: Terminal, question: str, choices: list[str], default: str) -> str | None:
    """Ask until the user types one of `choices` or its first letter. None means Ctrl-D."""
    keys = [f"[{c[0].upper() if c == default else c[0]}]{c[1:]}" for c in choices]
    prompt = Text.assemble((question, "bold"), f" {', '.join(keys)}: ")
    while (typed := await terminal.ask(prompt)) is not None:
        for choice in choices:
            if (typed.strip().lower() or default) in (choice, choice[0]):
                return choice
    return None
