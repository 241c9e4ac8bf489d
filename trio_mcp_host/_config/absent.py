"""This module refuses an option that does not exist, and suggests the likely name."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import attrs


class ExplainsAbsentOptions:
    """A base class for options that rejects unknown names, with a suggestion.

    An unknown keyword of the constructor raises `TypeError`. Assigning to an unknown attribute
    raises `AttributeError`.
    """

    __slots__ = ()

    if not TYPE_CHECKING:  # Type checkers go by the `__init__` that attrs writes.

        def __new__(cls, *arguments, **keywords):
            # Only an attrs class is checked. A plain subclass may take other keywords.
            if "__attrs_attrs__" in vars(cls):
                known = [field.alias for field in attrs.fields(cls)]
                for name in sorted(keywords.keys() - known):
                    raise TypeError(f"{cls.__name__} has no option {name!r}{_advice(name, known)}")
            return super().__new__(cls)

        def __setattr__(self, name, value):
            # Without this check, assigning to a misspelt `disallowed_tools` would silently deny
            # nothing. The application's own subclasses may add attributes.
            kind = type(self)
            if kind.__module__.startswith("trio_mcp_host.") and not name.startswith("_"):
                if name not in (known := kind.__dataclass_fields__):
                    advice = _advice(name, known)
                    raise AttributeError(f"{kind.__name__} has no option {name!r}{advice}")
            object.__setattr__(self, name, value)


def _advice(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known, 1, cutoff=0.75)
    return f"; did you mean {close[0]!r}?" if close else ""
