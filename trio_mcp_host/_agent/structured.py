"""This module implements `output_format`, as a built-in tool whose arguments are the answer.

The model APIs have their own forms of structured output. But each takes a different part of JSON
Schema, and some servers cannot combine theirs with tools. A tool works with every model, an
application's own included, and a wrong answer gets a result that says what to correct.

Importing this module loads `jsonschema`, which is slow, so call `preload` first.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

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
from .transcript.entries import ToolRecord

_MAX_FAULTS = 10
_MAX_FAULT_LENGTH = 300
_DESCRIPTION = (
    "Give your final answer. The user reads only this, so you must call it to finish. "
    "Call it once, by itself, after any other tools that you need."
)
# The parameter that holds an answer which is not an object.
_WRAPPED = "value"
# Models sometimes put the whole of their arguments under one of these keys.
_ENVELOPES = ("output", "input", "arguments", "parameters", "result", "answer", "response", "data")
_POINTER = re.compile(r'"\$ref": "#(?=[/"])')  # In JSON text, a reference from the schema's root.


class OutputFormat:
    """An answer's schema, and the `StructuredOutput` tool that is made from it.

    Raises `ConfigError` if `given` does not hold a valid schema.
    """

    # The fields of the `notice` for a model that has finished without an answer.
    reminder: ClassVar = {
        "text": f"Now call the {STRUCTURED_OUTPUT} tool with your final answer.",
        "fault": f"the model did not call {STRUCTURED_OUTPUT}",
    }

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
        # A key that the schema itself mentions may be part of the answer, so it is not unwrapped.
        self._envelopes = {key for key in _ENVELOPES if f'"{key}"' not in json.dumps(schema)}
        # A tool's arguments must be an object, so any other answer becomes a single parameter.
        self._wrapped = schema.get("type") != "object"
        if self._wrapped:
            moved = _POINTER.sub(rf"\g<0>/properties/{_WRAPPED}", json.dumps(schema))
            schema = {"properties": {_WRAPPED: json.loads(moved)}, "required": [_WRAPPED]}
        tool = ToolInfo(
            name=STRUCTURED_OUTPUT,
            server="",
            annotations={"readOnlyHint": True},
            tool="",
            description=_DESCRIPTION,
            input_schema=schema,
        )
        self._definition = define(tool)
        self.tool_record: ToolRecord = {"definition": self._definition.wire}

    async def result_of(self, arguments: Mapping[str, Any] | None) -> dict[str, Any]:
        """The fields of the `result` entry for a call of the tool."""
        try:
            answer = await self._from_arguments(arguments)
        except ValueError as error:
            text = f"The answer does not fit the schema: {error}. Call {STRUCTURED_OUTPUT} again."
            return {"content": [text_block(text)], "is_error": True, "fault": str(error)}
        return {"content": [text_block("The answer was accepted.")], "answer": answer}

    async def answer_in(self, text: str) -> str | None:
        """The answer in a reply's text, if that is JSON which fits. Small models answer so."""
        fenced = re.fullmatch(r"```(?:json)?\n(.*)```", text.strip(), re.DOTALL)
        try:
            return await self._checked(json.loads(fenced[1] if fenced else text))
        except (ValueError, RecursionError):
            return None

    async def _from_arguments(self, arguments: Mapping[str, Any] | None) -> str:
        """The answer in a call, as JSON text. Raises `ValueError` with what is wrong."""
        if arguments is None:
            raise ValueError("the arguments were cut off or malformed")
        try:
            return await self._from_exact_arguments(arguments)
        except ValueError:
            match list(arguments.items()):
                case [(key, dict(inner))] if key in self._envelopes:
                    with contextlib.suppress(ValueError):
                        return await self._from_exact_arguments(inner)
            raise

    async def _from_exact_arguments(self, arguments: Mapping[str, Any]) -> str:
        restored = self._definition.restore(arguments)
        if self._wrapped and _WRAPPED not in restored:
            raise ValueError(f"{_WRAPPED!r} is required")
        return await self._checked(restored[_WRAPPED] if self._wrapped else restored)

    async def _checked(self, answer: Any) -> str:
        """The answer as JSON text. Raises `ValueError` if it does not fit the schema."""
        try:
            errors = await self._checker.errors(answer, _MAX_FAULTS)
        except TimeoutError as error:
            raise ValueError(error) from None
        if errors:
            nearest = (jsonschema.exceptions.best_match([error]) for error in errors)
            raise ValueError("; ".join(f"{e.json_path}: {_shorten(e.message)}" for e in nearest))
        return json.dumps(answer, ensure_ascii=False, allow_nan=False)


def _read_schema(given: object) -> dict[str, Any]:
    match given:
        case {"type": "json_schema", "schema": {**schema}}:
            try:
                return dict(json.loads(json.dumps(schema, allow_nan=False)))
            except (TypeError, ValueError) as error:
                raise ConfigError(f"output_format's schema is not JSON: {error}") from None
    raise ConfigError("output_format must be like {'type': 'json_schema', 'schema': {...}}")


def _check_references(schema: dict[str, Any]) -> None:
    """Resolve every `$ref` now. Otherwise a bad one would fail only after the model answered."""
    root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    pending = [(root, referencing.Registry[Any]().resolver_with_root(root))]
    # The loop appends to this list, and so visits every subschema.
    for resource, resolver in pending:
        if isinstance(resource.contents, dict) and "$ref" in resource.contents:
            resolver.lookup(resource.contents["$ref"])
        pending += [(inner, resolver.in_subresource(inner)) for inner in resource.subresources()]


def _shorten(message: str) -> str:
    """Cut the middle out of a long error, which starts with the value and ends with its fault."""
    half = _MAX_FAULT_LENGTH // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"
