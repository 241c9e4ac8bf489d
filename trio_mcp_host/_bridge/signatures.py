"""Lets a function of `aio` or `sync` share the keyword options of its counterpart on Trio.

The options are then written once, in the Trio function's signature. `functools.wraps` would need
that function while `aio` is imported, and so would load the gateway into every program.
"""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
HostT = TypeVar("HostT", contravariant=True)
ResultT = TypeVar("ResultT", covariant=True)


class TakesHost(Protocol[HostT, P, ResultT]):
    """A function of a host and options. Unlike with `Concatenate`, `host` may be a keyword."""

    def __call__(self, host: HostT, *arguments: P.args, **options: P.kwargs) -> ResultT: ...


class _LateSignature:
    """Gives `inspect.signature` and `help` the original's signature, when they ask for it."""

    def __init__(self, original: Callable[[], Callable[..., object]]) -> None:
        self._original = original

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original())


def with_options_of(
    original: Callable[[], Callable[Concatenate[Any, P], object]],
) -> Callable[[Callable[Concatenate[HostT, ...], ResultT]], TakesHost[HostT, P, ResultT]]:
    """Decorate `def f(host, **options)`, so that it is seen to take the options of `original()`."""

    def decorate(function: Any) -> Any:
        function.__wrapped__ = _LateSignature(original)
        return function

    return decorate
