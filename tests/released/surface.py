"""What a program can rely on: every public name, member, argument and flag, as plain data.

To record a release, run this on its code and keep the output beside this file:

    python tests/released/surface.py > tests/released/COMMIT.json
"""

import importlib
import importlib.util
import inspect
import json

import attrs

from trio_mcp_host._cli import commands
from trio_mcp_host._config.settings import Settings

PACKAGE = "trio_mcp_host"
MODULES = ("", ".models", ".testing", ".types", ".aio", ".sync")
SPECIAL = ("__aenter__", "__aiter__", "__call__", "__enter__", "__iter__")


def ours(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith(PACKAGE)]


def signature(function):
    """The ways to call it: each is a fact that a later release has to keep."""
    facts = ["is async"] if inspect.iscoroutinefunction(function) else []
    for position, (name, given) in enumerate(inspect.signature(function).parameters.items()):
        if name == "self":
            continue
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            facts.append(f"takes {given.kind.description}")
            continue
        if given.kind is not given.KEYWORD_ONLY:
            facts.append(f"takes {name} at {position}")
        if given.kind is not given.POSITIONAL_ONLY:
            facts.append(f"takes {name}=")
        if given.default is given.empty:
            facts.append(f"needs {name}")
        elif isinstance(given.default, bool | int | float | str):
            facts.append(f"has {name}={given.default!r} by default")
    return facts


def describe_class(path, kind):
    bases = [base.__name__ for base in kind.__mro__[1:-1]]
    public = {*importlib.import_module(PACKAGE).__all__, "LookupError", "Exception"}
    facts = [f"is a {base}" for base in bases if base in public]
    if any("__init__" in vars(base) for base in ours(kind)) and kind.__name__ != "Host":
        facts += signature(kind.__init__)  # A `Host` comes from `open_host` alone.
    if "takes variadic keyword" in facts:  # It passes them on to a base class.
        facts += [f for f in signature(ours(kind)[-1].__init__) if f.startswith(("takes", "has"))]
    if attrs.has(kind):
        facts += [f"has {field.name}" for field in attrs.fields(kind) if field.name[0] != "_"]
    if "HostOptions" in (kind.__name__, *bases):  # An option left at None has Settings' default.
        facts += [f"has {f.name}={f.default!r} by default" for f in attrs.fields(Settings)]
    yield path, facts
    for name in sorted({name for base in ours(kind) for name in vars(base)}):
        member = inspect.getattr_static(kind, name)
        if name[0] != "_" or name in SPECIAL:
            if inspect.isfunction(member):
                yield f"{path}.{name}", signature(member)
            elif isinstance(member, property):
                facts.append(f"has {name}")


def describe_command(path, command):
    facts = []
    for given in command.params:
        if given.param_type_name == "option":
            value = "" if given.is_flag else " VALUE"
            facts += [f"takes {flag}{value}" for flag in (*given.opts, *given.secondary_opts)]
        else:
            facts.append(f"takes {given.name}")
        if given.required:
            facts.append(f"needs {given.name}")
    yield path, facts
    for name, inner in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", inner)


def surface():
    found = dict(describe_command("trio-mcp-host", commands.cli))
    for suffix in MODULES:
        if importlib.util.find_spec(PACKAGE + suffix):
            module = importlib.import_module(PACKAGE + suffix)
            for name in module.__all__:
                path, value = f"{module.__name__}.{name}", getattr(module, name)
                if inspect.isclass(value):
                    found.update(describe_class(path, value))
                else:
                    found[path] = signature(value) if inspect.isfunction(value) else []
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in surface().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
