"""Defines the local tool `RunCode`, and checks the options that switch it on.

`RunCode` itself needs no permission, because each call that a program makes is judged separately.
"""

import importlib.util
from collections.abc import Mapping
from functools import partial
from typing import Any

from .._calls.caller import Call, guess_user
from .._calls.local import define, local_tool, text_result
from .._calls.toolset import LocalTool, Toolset
from .._concurrency import preload
from .._errors import ConfigError
from .._json import JsonObject
from . import gaps
from .adapter import ProgramAdapter
from .limits import CodeLimits

RUN_CODE = "RunCode"
MAX_CODE = 100_000  # Characters. Parsing holds the GIL, so a longer program would stall the loop.

_DESCRIPTION = """\
Run a Python program that calls tools. Use it to move, filter or join data that you need not \
read, or to make many calls. A direct call is better for one or two calls, for a result that you \
must read before you choose the next step, and for a call that needs an approval.
These are defined, and each must be awaited; await works at the top level:
- call_tool(name, arguments), with a tool's full name, such as "{example}". It gives the \
structured result, or else the text, parsed if it is JSON. If the result has more than text, it \
gives the list of content blocks. An error raises RuntimeError, and a denial PermissionError.
- search_tools(query, max_results=5) gives dicts with name, description, inputSchema and perhaps \
outputSchema.
- read_result(path) gives the whole of a result that was saved to a file.
In asyncio.gather, read-only calls run together, and others one at a time, in order.
You see only what the program prints and its last expression, so keep those short. No variable is \
kept for the next program. There are no files, network or environment. {missing}"""


async def check_code_mode(is_on: object, limits: object) -> None:
    """Check `code_mode` and `code_limits`, and load the interpreter. Raises `ConfigError`."""
    if type(is_on) is not bool:
        raise ConfigError(f"code_mode is {is_on!r}; it must be True or False")
    if not isinstance(limits, CodeLimits | None):
        raise ConfigError("code_limits must be a CodeLimits, such as CodeLimits(calls=100)")
    if not is_on:
        return None
    try:
        if importlib.util.find_spec("pydantic_monty"):
            return await preload(f"{__package__}.program")
    except (ImportError, ValueError):
        pass
    raise ConfigError("code mode needs an extra: pip install 'trio-mcp-host[code]'")


def definition_for(example_name: str) -> Mapping[str, Any]:
    """Make the definition of `RunCode`.

    It names no real tool and no limit, so it never changes and keeps the prompt cache valid.
    """
    description = _DESCRIPTION.format(example=example_name, missing=gaps.MISSING)
    return define(RUN_CODE, description, ["code"], code=("string", "The program"))


def code_tool(adapter: ProgramAdapter, limits: CodeLimits | None) -> LocalTool:
    run = partial(_run, adapter, limits or CodeLimits())
    return local_tool(definition_for(adapter.example_name), run, makes_calls=True)


async def _run(
    adapter: ProgramAdapter, limits: CodeLimits, toolset: Toolset, call: Call, code: str
) -> JsonObject:
    # Imported late: they need the extra, and `check_code_mode` has loaded them.
    from .program import ProgramRunner
    from .report import result_of
    from .slots import slot_for
    from .worker import open_worker

    if len(code) > MAX_CODE:
        problem = f"The program is over {MAX_CODE} characters. Split the work."
        return text_result(problem, is_error=True)
    toolset.fleet.check_open()
    user = toolset.caller.user or guess_user(toolset.fleet, {})
    program = ProgramRunner(toolset, call, adapter, limits)
    async with slot_for(user.share), open_worker(limits, toolset.fleet.shared.guard) as worker:
        end = await program.run(worker, code)
    return result_of(code, end, program.record, "".join(worker.printed))
