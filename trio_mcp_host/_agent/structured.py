"""`output_format`: the model gives its answer as the arguments of a call to a built-in tool.

The APIs' own forms each take a different part of JSON Schema, and some servers cannot combine
theirs with tools. A tool works with every model, an application's own included, and a wrong answer
gets a result that says what to mend. Importing this module loads `jsonschema`, so `preload` it.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs
import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

from .._errors import ConfigError
from .._tools.content import text_block
from .._tools.info import ToolInfo
from .._tools.schemas import define
from .._tools.validation import Checker
from .builtins import STRUCTURED_OUTPUT
from .tool_use import Outcome, ToolUse
from .transcript.entries import Offer

MAX_ATTEMPTS = 5

_MAX_FAULTS = 10
_MAX_FAULT_LENGTH = 300
_DESCRIPTION = (
    "Give your final answer. The user reads only this, so you must call it to finish. "
    "Call it once, by itself, after any other tools that you need."
)
_WRAPPED = "value"
_POINTER = re.compile(r'"\$ref": "#(?=[/"])')  # In JSON text, a reference from the schema's root.


class OutputFormat:
    """A conversation's schema, and the tool that stands for it."""

    def __init__(self, given: object) -> None:
        schema = _read_schema(given)
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
            _check_references(schema)
        except jsonschema.SchemaError as error:
            raise ConfigError(f"output_format: {error.json_path}: {error.message}") from None
        except referencing.exceptions.Unresolvable as error:
            raise ConfigError(f"output_format: $ref {error.ref!r} is not in the schema") from None
        self._checker = Checker(schema)
        # A tool's arguments are an object, so any other answer is one of them.
        self._wrapped = schema.get("type") != "object"
        if self._wrapped:
            moved = _POINTER.sub(rf"\g<0>/properties/{_WRAPPED}", json.dumps(schema))
            schema = {"properties": {_WRAPPED: json.loads(moved)}, "required": [_WRAPPED]}
        tool = ToolInfo(
            name=STRUCTURED_OUTPUT,
            server="",
            tool="",
            description=_DESCRIPTION,
            input_schema=schema,
        )
        self._definition = define(tool)
        self.offer: Offer = {"definition": self._definition.wire}

    def attempts(self) -> "Attempts":
        return Attempts(self)

    async def from_arguments(self, arguments: Mapping[str, Any] | None) -> Any:
        """The answer in a call. Raises `ValueError`, with what the model should mend."""
        if arguments is None:
            raise ValueError("the arguments were cut off or malformed")
        restored = self._definition.restore(arguments)
        if self._wrapped and _WRAPPED not in restored:
            raise ValueError(f"{_WRAPPED!r} is required")
        return await self.checked(restored[_WRAPPED] if self._wrapped else restored)

    async def checked(self, answer: Any) -> Any:
        try:
            errors = await self._checker.errors(answer, _MAX_FAULTS)
        except TimeoutError as error:
            raise ValueError(error) from None
        if errors:
            nearest = (jsonschema.exceptions.best_match([error]) for error in errors)
            raise ValueError("; ".join(f"{e.json_path}: {_shorten(e.message)}" for e in nearest))
        return answer


@attrs.define
class Attempts:
    """One prompt's tries at an answer."""

    _format: OutputFormat
    answer: Any = None
    accepted: bool = False
    _faults: list[str] = attrs.field(factory=list, init=False)

    @property
    def failure(self) -> str | None:
        """Why to give up, once that time has come."""
        if self.accepted or len(self._faults) < MAX_ATTEMPTS:
            return None
        return f"No answer fitted output_format in {MAX_ATTEMPTS} attempts: {self._faults[-1]}"

    @property
    def text(self) -> str:
        return json.dumps(self.answer, ensure_ascii=False)

    async def take_call(self, call: ToolUse) -> Outcome:
        try:
            self.answer = await self._format.from_arguments(call.input)
        except ValueError as error:
            self._faults.append(str(error))
            text = f"The answer does not fit the schema: {error}. Call {STRUCTURED_OUTPUT} again."
            return Outcome([text_block(text)], is_error=True)
        self.accepted = True
        return Outcome([text_block("The answer was accepted.")])

    async def take_text(self, text: str) -> str | None:
        """Small models write the JSON as text. For any other text, return a reminder."""
        fenced = re.fullmatch(r"```(?:json)?\n(.*)```", text.strip(), re.DOTALL)
        try:
            answer = json.loads(fenced[1] if fenced else text)
            json.dumps(answer, allow_nan=False)
            self.answer = await self._format.checked(answer)
        except (ValueError, RecursionError):
            self.accepted = False
            self._faults.append(f"the model did not call {STRUCTURED_OUTPUT}")
            return f"Now call the {STRUCTURED_OUTPUT} tool with your final answer."
        self.accepted = True
        return None


def _read_schema(given: object) -> dict[str, Any]:
    is_format = isinstance(given, Mapping) and given.get("type") == "json_schema"
    schema = given.get("schema") if isinstance(given, Mapping) and is_format else None
    if not isinstance(schema, Mapping):
        raise ConfigError("output_format must be like {'type': 'json_schema', 'schema': {...}}")
    try:
        copy: dict[str, Any] = json.loads(json.dumps({**schema}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"output_format's schema is not JSON: {error}") from None
    return copy


def _check_references(schema: dict[str, Any]) -> None:
    """A reference that leads nowhere would otherwise fail only once the model had answered."""
    root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    pending = [(root, referencing.Registry[Any]().resolver_with_root(root))]
    for resource, resolver in pending:  # It grows.
        if isinstance(resource.contents, dict) and "$ref" in resource.contents:
            resolver.lookup(resource.contents["$ref"])
        pending += [(inner, resolver.in_subresource(inner)) for inner in resource.subresources()]


def _shorten(message: str) -> str:
    """A message starts with the value, and ends with what is wrong with it."""
    half = _MAX_FAULT_LENGTH // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"
