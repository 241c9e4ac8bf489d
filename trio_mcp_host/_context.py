"""Compares and restores the application's context variables, and finds its event loop."""

import contextvars
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

AsyncFunction = TypeVar("AsyncFunction", bound=Callable[..., Awaitable[Any]])

# Set in tasks that work for a caller of `aio` or `sync`. Its value wraps an async function so that
# the function runs on that caller's event loop.
callers_loop = contextvars.ContextVar[Callable[[Any], Any]]("trio_mcp_host.callers_loop")


def context_key(
    context: contextvars.Context,
) -> frozenset[tuple[contextvars.ContextVar[Any], Hashable]]:
    """Return a key that is equal for contexts whose application variables have equal values.

    Strings and ints are compared by value. Other objects are compared by identity, so that none of
    the application's code runs. The key is therefore valid only while `context` is kept alive.
    """
    return frozenset(
        (variable, value if type(value) in (str, int) else (id(value),))
        for variable, value in _applications_values(context)
    )


@contextmanager
def values_of(context: contextvars.Context) -> Iterator[None]:
    """Set the application's context variables to their values in `context`, within the block."""
    tokens = [variable.set(value) for variable, value in _applications_values(context)]
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)


def _applications_values(
    context: contextvars.Context,
) -> Iterator[tuple[contextvars.ContextVar[Any], Any]]:
    """Yield the variables in `context` that belong to the application, with their values."""
    for variable, value in context.items():
        # `decimal` gives each task a value of its own, the first time that the task uses it.
        if not variable.name.startswith(("trio_mcp_host.", "decimal_context")):
            yield variable, value


def on_callers_loop(function: AsyncFunction) -> AsyncFunction:
    """Wrap `function` to run on the event loop of the application that this task works for.

    For a Trio application this returns `function` itself. `aio` and `sync` already wrap the
    callbacks that are passed to them, so this is needed only for application code that they cannot
    see, because it is inside one of our objects.
    """
    wrap = callers_loop.get(None)
    return wrap(function) if wrap else function
