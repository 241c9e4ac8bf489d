"""Neither door falls behind the Trio API: in names, methods, arguments or callbacks."""

import inspect
import subprocess
import sys
import typing
from collections import abc

import attrs
import httpx2
import mcp_types
import pytest

import trio_mcp_host
from tests.support.outside import ROOT
from trio_mcp_host import aio, models, sync, testing, types
from trio_mcp_host._bridge.arguments import field_marks, parameter_marks
from trio_mcp_host._marks import Holds, is_on_trio
from trio_mcp_host.aio import models as aio_models
from trio_mcp_host.testing import ScriptedModel

TRIO_ONLY = {"Gateway", "open_gateway"}
NAMES = sorted(set(trio_mcp_host.__all__) - TRIO_ONLY)
ON_TRIO = {name: getattr(trio_mcp_host, name) for name in NAMES}
ON_TRIO["Query"] = type(trio_mcp_host.query(prompt="Go."))

BLOCKING = {
    "__aenter__": "__enter__",
    "__aexit__": "__exit__",
    "__aiter__": "__iter__",
    "__anext__": "__next__",
    "aclose": "close",
}

each_door = pytest.mark.parametrize("door", [aio, sync], ids=["aio", "sync"])


def members(kind):
    """The methods and properties that are for the application."""
    return {
        name: member
        for name, member in inspect.getmembers_static(kind)
        if (inspect.isfunction(member) or isinstance(member, property))
        and (name[0] != "_" or name in BLOCKING)
    }


def is_async(function):
    unwrapped = inspect.unwrap(function)
    return inspect.iscoroutinefunction(unwrapped) or inspect.isasyncgenfunction(unwrapped)


def arguments(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@each_door
def test_every_name_is_there(door):
    assert [name for name in {*NAMES, *types.__all__} if name not in door.__all__] == []
    assert [name for name in door.__all__ if not hasattr(door, name)] == []


def test_every_name_of_models_is_there():
    assert sorted(aio_models.__all__) == sorted(models.__all__)


@each_door
def test_every_function_crosses_with_the_same_arguments(door):
    for name, ours in ON_TRIO.items():
        if inspect.isfunction(ours):
            theirs = getattr(door, name)
            assert arguments(theirs) == arguments(ours), name
            assert theirs is not ours or not is_async(ours), name


@each_door
def test_open_gateway_passes_on_every_option(door):
    assert arguments(door.open_gateway) == arguments(trio_mcp_host.open_gateway)
    given = {name: object() for name, _, _ in arguments(door.open_gateway)[1:]}
    assert door.open_gateway(None, **given)._keep_alive[1] == given


@each_door
@pytest.mark.parametrize("kind", ["Host", "AgentClient", "Query"])
def test_so_does_every_method(door, kind):
    for name, ours in members(ON_TRIO[kind]).items():
        theirs = getattr(getattr(door, kind), BLOCKING.get(name, name) if door is sync else name)
        assert isinstance(theirs, property) == isinstance(ours, property), name
        if inspect.isfunction(ours) and name[0] != "_":
            assert arguments(theirs) == arguments(ours), name
            waits = door is aio and inspect.iscoroutinefunction(ours)
            assert inspect.iscoroutinefunction(theirs) == waits, name
    assert arguments(door.AgentClient.__init__) == arguments(trio_mcp_host.AgentClient.__init__)


def test_no_class_of_aio_can_only_be_awaited_on_trio():
    for trio_module, module in ((trio_mcp_host, aio), (models, aio_models)):
        for name in set(trio_module.__all__) - TRIO_ONLY:
            kind = getattr(trio_module, name)
            if inspect.isclass(kind) and not getattr(kind, "_is_protocol", False):
                waits = any(map(inspect.iscoroutinefunction, members(kind).values()))
                assert not waits or getattr(module, name) is not kind, name


# The marks by which the doors find the application's code

LATE_IMPORTS = {"httpx2": httpx2, "mcp_types": mcp_types}  # Which only type checkers make.
CODE = (abc.Callable, abc.AsyncIterable, abc.AsyncIterator, httpx2.Auth)


def hints(definition):
    return typing.get_type_hints(definition, localns=LATE_IMPORTS)


def holds_code(hint):
    """Judged from the type alone: a function, a stream, a protocol, or whatever contains one."""
    kind = typing.get_origin(hint) or hint
    if kind in CODE or getattr(kind, "_is_protocol", False):
        return True
    if inspect.isclass(kind) and inspect.isabstract(kind) and kind.__module__ != "collections.abc":
        return any(map(inspect.iscoroutinefunction, members(kind).values()))
    return any(map(holds_code, hints(kind).values() if attrs.has(kind) else typing.get_args(hint)))


def unmarked(definition):
    """The fields or parameters, at any depth, whose code the doors would run on their thread."""
    marks = field_marks(definition) if attrs.has(definition) else parameter_marks(definition)
    for name, hint in hints(definition).items():
        classes = [kind for kind in leaves(hint) if attrs.has(kind)]
        is_options = any(map(attrs.has, [hint, *typing.get_args(hint)])) and not attrs.has(
            definition
        )
        if name != "return" and holds_code(hint):
            if not (marks.get(name) or is_options):
                yield f"{definition.__name__}.{name}"
            for kind in classes:
                yield from unmarked(kind)


def leaves(hint):
    parts = typing.get_args(hint) if typing.get_origin(hint) is not abc.Callable else ()
    return [leaf for part in parts for leaf in leaves(part)] or [hint]


def our_objects():
    """The classes that an application may pass in place of a model, ranker or store of its own."""
    for module in (trio_mcp_host, models, testing, aio, aio_models):
        for kind in filter(inspect.isclass, (getattr(module, name) for name in module.__all__)):
            is_object = members(kind).keys() & {"reply", "rank", "append"}
            if is_object and not getattr(kind, "_is_protocol", False):
                yield kind


def test_every_option_and_parameter_that_holds_code_is_marked():
    functions = [value for value in ON_TRIO.values() if inspect.isfunction(value)]
    functions.remove(trio_mcp_host.create_sdk_mcp_server)  # Handlers go by the context.
    functions.append(trio_mcp_host.AgentClient.__init__)
    for kind in (trio_mcp_host.Host, trio_mcp_host.AgentClient, *our_objects()):
        functions += filter(inspect.isfunction, members(kind).values())
    functions = [function for function in functions if function.__name__ not in BLOCKING]
    assert {name for function in functions for name in unmarked(function)} == set()


def test_a_missing_mark_is_found():
    @attrs.frozen
    class Part:
        on_start: abc.Callable[[], None]

    @attrs.frozen(kw_only=True)
    class Options(trio_mcp_host.AgentOptions):
        judge: models.Model | None = None
        parts: typing.Annotated[list[Part], Holds.CALLBACK] = ()

    def run(options: Options | None, on_end: abc.Callable[[], None]): ...

    assert set(unmarked(run)) == {"run.on_end", "Options.judge", "Part.on_start"}


def test_every_model_ranker_and_store_of_ours_is_marked():
    kinds = list(our_objects())
    assert {models.OpenAIModel, aio.EmbeddingRanker, sync.SqliteSessionStore} <= set(kinds)
    assert [kind for kind in kinds if not is_on_trio(kind)] == []


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="did you mean 'allowed_tools'"):
        aio.ClaudeAgentOptions(allowedTools=[])


def test_the_peers_except_clauses_work():
    options = aio.AgentOptions(model=ScriptedModel([]))
    with pytest.raises(aio.ProcessError) as caught:
        list(sync.query(prompt="Go.", options=options))
    assert (caught.value.exit_code, caught.value.stderr) == (1, None)
    for name in ("CLIConnectionError", "CLINotFoundError", "CLIJSONDecodeError", "ProcessError"):
        assert issubclass(getattr(aio, name), aio.ClaudeSDKError)


@pytest.mark.slow
def test_a_trio_program_loads_neither_door_and_an_import_starts_no_thread():
    program = """
import sys, threading
from trio_mcp_host import AgentClient, open_host, query
assert not {"asyncio", "trio_mcp_host._bridge"} & sys.modules.keys()
from trio_mcp_host import aio, sync
assert threading.active_count() == 1 and not {"mcp", "pydantic"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], cwd="/", env={"PYTHONPATH": ROOT}, check=True)
