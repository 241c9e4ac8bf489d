"""This module makes our public `attrs` classes usable as dataclasses, and takes copies of them.

The matching classes of `claude_agent_sdk` are dataclasses, so programs call `vars`,
`dataclasses.asdict` and `dataclasses.replace` on them. A class that is decorated with
`also_dataclass` supports those, and is called a "record" here.
"""

import copy
import dataclasses
import functools
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from ._marks import Holds

T = TypeVar("T")

_records: set[type] = set()


@dataclasses.dataclass
class _TemplateDataclass:
    """A real dataclass, whose field and parameter objects `also_dataclass` copies."""

    example: None


def also_dataclass(kind: type[T]) -> type[T]:
    """Make the `dataclasses` functions and `snapshot` accept an `attrs` class.

    For `vars` to work too, define the class with `slots=False`.
    """
    # `make_dataclass` would compile methods that are never used, which slows the import.
    fields, [example] = {}, dataclasses.fields(_TemplateDataclass)
    for field in attrs.fields(kind):  # type: ignore[arg-type]
        entry = fields[field.name] = copy.copy(example)
        entry.name, entry.type = field.name, Any
        entry.repr, entry.kw_only = bool(field.repr), field.kw_only
        if isinstance(field.default, attrs.Factory):  # type: ignore[arg-type]
            entry.default_factory = field.default.factory
        elif field.default is not attrs.NOTHING:
            entry.default = field.default
    kind.__dataclass_fields__ = fields  # type: ignore[attr-defined]
    kind.__dataclass_params__ = _TemplateDataclass.__dataclass_params__  # type: ignore[attr-defined]
    _records.add(kind)
    return kind


def snapshot(value: T) -> T:
    """A copy that later changes to `value`, or to the lists and mappings in it, do not reach.

    Other objects, such as callbacks, servers and stores, are shared with the original.
    """
    copies: dict[int, Any] = {}  # By the original's id, as a value may contain itself.
    # The originals whose copies must be filled in. A queue, unlike recursion, allows any depth.
    found: list[Any] = []

    def copy_of(original: Any) -> Any:
        """Return the copy of `original`. A new copy is only a shell, which the loop below fills."""
        kind = type(original)
        if kind is set:
            return set(original)
        if id(original) not in copies:
            if kind in (list, tuple):
                copies[id(original)] = []
            elif issubclass(kind, Mapping):
                copies[id(original)] = {}
            elif not _records.isdisjoint(kind.__mro__):
                copies[id(original)] = copy.copy(original)
            else:
                return original
            found.append(original)
        return copies[id(original)]

    result: T = copy_of(value)
    for original in found:  # `copy_of` appends to this list during the loop.
        twin = copies[id(original)]
        if isinstance(twin, list):
            twin.extend(map(copy_of, original))
        elif isinstance(twin, dict):
            twin.update((key, copy_of(item)) for key, item in list(original.items()))
        else:
            for name, empty in _data_fields(twin.__class__):
                if (given := getattr(twin, name)) is not None:
                    object.__setattr__(twin, name, copy_of(given))
                elif empty in (list, dict):  # Programs write `allowed_tools=None` for "none".
                    object.__setattr__(twin, name, empty())
    return result


@functools.lru_cache(maxsize=256)
def _data_fields(kind: type) -> list[tuple[str, Any]]:
    """Return the name and default factory of each field that `snapshot` copies.

    A field that is marked as holding an object of the application's is left out.
    """
    return [
        (field.name, getattr(field.default, "factory", None))
        for field in attrs.fields(kind)
        if Holds.OBJECT not in typing.get_args(field.type)
    ]
