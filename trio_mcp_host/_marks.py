"""Marks that tell `aio` and `sync` which code is the application's, and which is ours.

The package runs on a Trio thread there, but the application's code must not. So an option or a
parameter that can hold such code says so in its annotation, directly or through a type alias:
`ranker: Annotated[Ranker | None, Holds.OBJECT]`. Under Trio the marks do nothing.
"""

import enum
import weakref
from typing import TypeVar

T = TypeVar("T")


class Holds(enum.Enum):
    """The kind of application code that an option or a parameter can hold."""

    CALLBACK = "a function whose result is awaited, or a collection of them"
    OBSERVER = "a plain function whose result nobody waits for"
    OBJECT = "an object whose methods are awaited, such as a model or a store"
    STREAM = "an async iterable"
    AUTH = "an httpx2.Auth, or server entries and subagents that may have one"


_on_trio = weakref.WeakValueDictionary[int, object]()  # By id, as a callable may be unhashable.


def runs_on_trio(definition: T) -> T:
    """Mark a class or function of ours, so that it stays on Trio when it is passed as an option.

    An application may pass `SqliteSessionStore` where it could pass a store of its own. The mark
    covers a class and its bases, but not its subclasses, which may be the application's.
    """
    for marked in getattr(definition, "__mro__", [definition]):
        _on_trio[id(marked)] = marked
    return definition


def is_on_trio(definition: object) -> bool:
    """Whether `definition` was marked by `runs_on_trio`."""
    return id(definition) in _on_trio
