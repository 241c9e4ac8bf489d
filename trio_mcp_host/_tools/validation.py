r"""Checks a tool's arguments or a model's answer against a schema, without blocking the loop.

A pattern such as `^(\w+\s?)*$` takes exponential time on a text that nearly matches. `jsonschema`
matches with `re`, which holds the GIL and cannot be interrupted. So the keywords that have patterns
are replaced here with versions that use `regex`, which releases the GIL and takes a timeout.

A check first runs on the event loop with a very short timeout, which is nearly always enough. If it
times out, it runs again in a thread with a longer timeout.

Only programs with in-process tools or an `output_format` import this module.
"""

import contextlib
import contextvars
import functools
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jsonschema
import referencing
import regex
import trio
from jsonschema.protocols import Validator

from .._concurrency import off_loop

ON_LOOP = 0.001  # CPU seconds for all the patterns of one check, on the event loop.
# The same for the second attempt, in a thread.
IN_THREAD = 1.0
MAX_THREADS = 2  # For each schema, so that many slow checks cannot use up Trio's threads.

_time_left = contextvars.ContextVar[float]("time_left")


class Checker:
    """Validates values against one schema. A `$ref` to another document is never fetched."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        draft = _with_timeouts(jsonschema.validators.validator_for(schema))
        # If the root kept `$schema`, `jsonschema` would follow a `$ref` to the root with its
        # standard validator, which has no timeouts.
        root = {key: value for key, value in schema.items() if key != "$schema"}
        self._validator = draft(root, registry=referencing.Registry())
        self._threads = trio.CapacityLimiter(MAX_THREADS)

    async def problem(self, arguments: Any) -> str | None:
        """Return a message about the first error in the arguments, or `None` if they are valid."""
        try:
            errors = await self.errors(arguments, 1)
        except TimeoutError as error:
            return f"Input validation error: {error}"
        return next((f"Input validation error at {e.json_path}: {e.message}" for e in errors), None)

    async def errors(self, value: Any, most: int) -> list[jsonschema.ValidationError]:
        """Return at most `most` errors. Raises `TimeoutError` if the patterns take too long."""
        with contextlib.suppress(TimeoutError):
            return self._check(value, most, ON_LOOP)
        async with self._threads:
            check = functools.partial(self._check, value, most, IN_THREAD)
            return await off_loop(check, abandon_on_cancel=True)

    def _check(self, value: Any, most: int, seconds: float) -> list[jsonschema.ValidationError]:
        token = _time_left.set(seconds)
        try:
            return list(itertools.islice(self._validator.iter_errors(value), most))
        finally:
            _time_left.reset(token)


def _matches(pattern: str, text: str) -> bool:
    """Search for `pattern`, and charge the time to the current check. May raise `TimeoutError`."""
    left, began = _time_left.get(), time.thread_time()
    with contextlib.suppress(TimeoutError):
        if left > 0:
            match = regex.search(pattern, text, timeout=left, concurrent=True)
            _time_left.set(left - (time.thread_time() - began))
            return match is not None
    raise TimeoutError(f"{text[:100]!r} took too long to match against {pattern!r}")


@functools.cache
def _with_timeouts(draft: Any) -> type[Validator]:
    """Extend a validator class, so that its keywords match patterns with `_matches`."""

    def pattern(validator: Any, given: str, value: object, _: object) -> Iterator[Exception]:
        if isinstance(value, str) and not _matches(given, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {given!r}")

    def by_pattern(validator: Any, given: Any, value: object, _: object) -> Iterator[Exception]:
        for name, inner in value.items() if isinstance(value, dict) else ():
            for its_pattern, schema in given.items():
                if _matches(its_pattern, name):
                    yield from validator.descend(inner, schema, path=name)

    def others(validator: Any, given: Any, value: object, schema: Any) -> Iterator[Exception]:
        if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
            value = {k: v for k, v in value.items() if not any(_matches(p, k) for p in patterns)}
            schema = {"properties": schema.get("properties", {})}
        yield from draft.VALIDATORS["additionalProperties"](validator, given, value, schema)

    keywords = {"pattern": pattern, "patternProperties": by_pattern, "additionalProperties": others}
    extended: type[Validator] = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
    return extended
