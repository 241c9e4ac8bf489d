"""A call's arguments as they come from a program, and its result as the program gets it."""

import contextlib
import json
from decimal import Decimal

from .._json import JsonObject
from .._tools.arguments import read_exactly
from .._tools.content import text_of
from .steps import ProgramCall

MAX_DEPTH = 64  # As for a model's own calls.
_DIGITS_OF_ANY_FLOAT = 15


def arguments_in(request: ProgramCall, max_size: int) -> JsonObject:
    """Raises `ValueError`."""
    problem = f"{request.name[:200]} did not run: its arguments"
    if len(request.arguments) > max_size:
        raise ValueError(f"{problem} are over {max_size} bytes. Send them in parts.")
    try:
        arguments = read_exactly(request.arguments)
    except ValueError as error:
        raise ValueError(f"{problem} cannot be sent: {error}") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"{problem} must be a dict")
    if _is_too_deep(arguments):
        raise ValueError(f"{problem} are nested more than {MAX_DEPTH} deep")
    return arguments


def _is_too_deep(arguments: JsonObject) -> bool:
    level: list[JsonObject | list[object]] = [arguments]
    for _ in range(MAX_DEPTH):
        parts = (
            x for outer in level for x in (outer.values() if isinstance(outer, dict) else outer)
        )
        if not (level := [part for part in parts if isinstance(part, dict | list)]):
            return False
    return True


def value_of(result: JsonObject) -> object:
    """The structured result; or else the text, parsed if it is JSON; or else the blocks."""
    if (structured := result.get("structuredContent")) is not None:
        return structured
    if any(block["type"] != "text" for block in result["content"]):
        return [{k: v for k, v in block.items() if k != "_meta"} for block in result["content"]]
    text = text_of(result["content"])
    with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
        value = json.loads(text.removeprefix("\ufeff"), parse_constant=_refuse, parse_float=_number)
        # A version such as 3.10, or a hash such as 123e45, only looks like a number.
        if type(value) not in (int, float, Decimal) or repr(value) == text.strip("\ufeff \t\r\n"):
            return value
    return text


def _refuse(text: str) -> float:
    raise ValueError(f"{text} is not JSON")


def _number(text: str) -> float | Decimal:
    """A float, unless that would lose a digit."""
    number = float(text)
    if len(text) <= _DIGITS_OF_ANY_FLOAT and "e" not in text.lower():
        return number
    exact = Decimal(text)
    forms = repr(number), f"{number:.{len(exact.as_tuple().digits) - 1}e}"
    return number if any(Decimal(form) == exact for form in forms) else exact
