"""Every public name has a docstring in the source, which is where an editor looks for it.

A `__doc__` that is copied at run time does not count. A method may inherit its docstring from a
base class of ours, and a name that is assigned, such as a type alias, has a string after it.
"""

import ast
import functools
import importlib
import importlib.util
import inspect
import re
import textwrap
import typing
from pathlib import Path

import attrs
import pytest

import trio_mcp_host

PACKAGE = "trio_mcp_host"
MODULES = [PACKAGE + end for end in ("", ".models", ".testing", ".types", ".aio", ".sync")]
MODULES += [f"{PACKAGE}.aio.models"]
ROOT = Path(trio_mcp_host.__file__).parent.parent

NEED_AN_EXAMPLE = {
    *("query", "AgentClient", "AgentOptions", "AgentDefinition", "HookMatcher"),
    *("open_host", "HostOptions", "Host.call_tool", "open_gateway", "login"),
    *("tool", "create_sdk_mcp_server", "SqliteSessionStore", "AnthropicModel", "OpenAIModel"),
    *("FakeServer", "ScriptedModel", "sweep_cancellation"),
}
NEED_RAISES = {
    *("query", "AgentClient.connect", "AgentClient.query", "open_host", "open_gateway", "login"),
    *("Host.call_tool", "Host.add_server", "Host.read_resource", "Host.get_prompt"),
}
NOT_MADE_BY_USERS = {"Host", "Gateway"}


@functools.cache
def source_of(module):
    path = Path(importlib.util.find_spec(module).origin)
    return path.relative_to(ROOT), ast.parse(path.read_text(encoding="utf-8"))


def definitions(body):
    """(name, node, docstring) for what a block defines, as a type checker reads it."""
    for node, following in zip(body, [*body[1:], None], strict=False):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, node, ast.get_docstring(node) or ""
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                text = getattr(getattr(following, "value", None), "value", None)
                is_docstring = isinstance(following, ast.Expr) and isinstance(text, str)
                yield name, node, inspect.cleandoc(text) if is_docstring else ""
            case ast.ImportFrom():
                yield from ((alias.asname or alias.name, node, alias.name) for alias in node.names)
            case ast.If():
                is_hidden = re.fullmatch(r"not (typing\.)?TYPE_CHECKING", ast.unparse(node.test))
                yield from definitions(node.orelse if is_hidden else node.body)


def find(module, name):
    """(module, node, docstring) of the definition that `module.name` leads to, through imports."""
    for defined, node, text in reversed(list(definitions(source_of(module)[1].body))):
        if defined not in (name, "*"):
            continue
        if not isinstance(node, ast.ImportFrom):
            return module, node, text
        relative = "." * node.level + (node.module or "")
        origin = importlib.util.resolve_name(relative, importlib.util.find_spec(module).parent)
        if origin.startswith(PACKAGE) and (found := find(origin, name if text == "*" else text)):
            return found
    return None


def our_classes(kind):
    """(module, node, docstring) of a class and of each of its bases that we define."""
    module, node, _ = found = find(kind.__module__, kind.__name__)
    yield found
    if typing.is_typeddict(kind):  # Its bases are only in the source.
        bases = [vars(importlib.import_module(module)).get(ast.unparse(b)) for b in node.bases]
    else:
        bases = kind.__bases__
    for base in bases:
        if inspect.isclass(base) and base.__module__.startswith(PACKAGE):
            yield from our_classes(base)


def described(text):
    """The names that have an entry, `name: ...` or `name, other: ...`, in a docstring."""
    entries = re.findall(r"^ +((?:\*{0,2}\w+, )*\*{0,2}\w+)(?: \(.*\))?:\s", text, re.MULTILINE)
    return {name.lstrip("*") for entry in entries for name in entry.split(", ")}


def parameters(function, node=None):
    """The parameters as `node` writes them, or if it is no `def`, as `function` takes them."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        names = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    else:
        names = inspect.signature(function).parameters
    return [name for name in names if name != "self" and name[0] != "_"]


def check(module, node, name, text, needed=(), elsewhere=""):
    where = f"{source_of(module)[0]}:{node.lineno}: {name}"
    if not text:
        yield f"{where} has no docstring"
        return
    if missing := [each for each in needed if each not in described(f"{text}\n{elsewhere}")]:
        yield f"{where} does not describe {', '.join(dict.fromkeys(missing))}"
    if name in NEED_AN_EXAMPLE and not examples(text):
        yield f"{where} has no Example:"
    if name in NEED_RAISES and not re.search("^Raises:", text, re.MULTILINE):
        yield f"{where} has no Raises:"
    for code in examples(text):
        try:
            compile(code, name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        except SyntaxError as error:
            yield f"{where} has an example that does not compile: {error}"


def examples(text):
    """The indented block after each `Example:`, without the fence that it may have."""
    blocks = re.findall(r"^Examples?::?\n((?:\n| .*\n)+)", text + "\n", re.MULTILINE)
    return [re.sub(r"(?m)^```.*$", "", textwrap.dedent(block)) for block in blocks]


def is_field(node):
    return isinstance(node, ast.AnnAssign)


def check_class(kind):
    classes = list(our_classes(kind))
    members = [(module, *entry) for module, node, _ in classes for entry in definitions(node.body)]
    fields = [name for _, name, node, _ in members if is_field(node) and name[0] != "_"]
    if any(name == "__init__" for _, name, _, _ in members):
        if kind.__name__ not in NOT_MADE_BY_USERS and kind.__init__.__module__.startswith(PACKAGE):
            fields += parameters(kind.__init__)
    elif attrs.has(kind):
        fields += [
            field.name for field in attrs.fields(kind) if field.init and field.name[0] != "_"
        ]
    elsewhere = [text for _, _, text in classes]
    elsewhere += [text for _, name, _, text in members if name == "__init__"]
    elsewhere += [f" {name}: ." for _, name, node, text in members if text and is_field(node)]
    module, node, text = classes[0]
    yield from check(module, node, kind.__name__, text, fields, "\n".join(elsewhere))

    for name in {name for _, name, node, _ in members if name[0] != "_" and not is_field(node)}:
        value = inspect.getattr_static(kind, name, None)
        is_property = isinstance(value, property | functools.cached_property)
        if is_property or (inspect.isroutine(value) and not inspect.isdatadescriptor(value)):
            versions = [member for member in members if member[1] == name]
            module, _, node, text = next((each for each in versions if each[3]), versions[0])
            owner = next(each.name for _, each, _ in classes if node in ast.walk(each))
            needed = () if is_property else parameters(getattr(kind, name))
            yield from check(module, node, f"{owner}.{name}", text, needed)


def faults(public):
    for name in importlib.import_module(public).__all__:
        value = getattr(importlib.import_module(public), name)
        module, node, text = find(public, name)
        if isinstance(node, ast.ClassDef):
            yield from check_class(value)
        else:
            needed = parameters(value, node) if inspect.isfunction(value) else ()
            yield from check(module, node, name, text, needed)


def test_every_public_name_has_a_whole_docstring():
    if found := sorted({fault for module in MODULES for fault in faults(module)}):
        pytest.fail("\n".join(found), pytrace=False)


if __name__ == "__main__":
    print("\n".join(sorted({fault for module in MODULES for fault in faults(module)})))
