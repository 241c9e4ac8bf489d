"""Converts a program's arguments for a call, and the call's result for the program.

Programs move data between tools, so no value may change on the way. A number in a text that a float
cannot hold becomes a `Decimal`. Arguments that are not JSON, such as NaN, a set or a `Decimal`,
raise an error in the program, and the call does not run.
"""

import contextlib
import json
from decimal import Decimal

from .._json import JsonObject
from .._tools.arguments import read_exactly
from .._tools.content import text_of
from .steps import ProgramCall

MAX_DEPTH = 64  # The same limit as for a model's direct calls.
_DIGITS_OF_ANY_FLOAT = 15


def arguments_in(request: ProgramCall, max_size: int) -> JsonObject:
    """Parse a call's arguments. Raises `ValueError` if they are not an object that can be sent."""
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
    """Return what `call_tool` gives a program for an MCP result.

    That is the `structuredContent`, if there is any. A result with only text gives that text,
    parsed if it is JSON. Any other result gives its list of blocks.
    """
    if (structured := result.get("structuredContent")) is not None:
        return structured
    if any(block["type"] != "text" for block in result["content"]):
        return [{k: v for k, v in block.items() if k != "_meta"} for block in result["content"]]
    text = text_of(result["content"])
    with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
        value = json.loads(text.removeprefix("\ufeff"), parse_constant=_refuse, parse_float=_number)
        # A bare number is parsed only if it would be written back the same. A version such as 3.10
        # or a hash such as 123e45 stays text.
        if type(value) not in (int, float, Decimal) or repr(value) == text.strip("\ufeff \t\r\n"):
            return value
    return text


def _refuse(text: str) -> float:
    raise ValueError(f"{text} is not JSON")


def _number(text: str) -> float | Decimal:
    """Parse a JSON number as a float, or as a `Decimal` if a float would lose a digit."""
    number = float(text)
    if len(text) <= _DIGITS_OF_ANY_FLOAT and "e" not in text.lower():
        return number
    exact = Decimal(text)
    forms = repr(number), f"{number:.{len(exact.as_tuple().digits) - 1}e}"
    return number if any(Decimal(form) == exact for form in forms) else exact
