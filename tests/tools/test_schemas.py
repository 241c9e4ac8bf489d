"""What a model is shown of a schema, and what becomes of the arguments that it writes."""

import copy
import json

import hypothesis.strategies as st
import jsonschema
import pytest
from hypothesis import given, settings

from tests.support.agents import Raw, converse
from trio_mcp_host import PermissionResultAllow, ToolInfo
from trio_mcp_host._tools.schemas import define
from trio_mcp_host.testing import tool_call

TEXT, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
ZOD_EMAIL = r"^(?!\.)[a-z.]+@[a-z.]+$"


def definition(properties, **top):
    schema = {"type": "object", "properties": properties, **top}
    return define(ToolInfo(name="mcp__s__t", server="s", tool="t", input_schema=schema))


def shown(schema, **top):
    return definition({"p": schema}, **top).wire["input_schema"]["properties"]["p"]


def array(items):
    return {"type": "array", "items": items}


def record(required=(), **properties):
    needs = {"required": list(required)} if required else {}
    return {"type": "object", "properties": properties, **needs}


def check_portable(schema):
    """The rules of OpenAI, Gemini, xAI, Moonshot and llama.cpp, taken together."""
    if "anyOf" in schema:
        assert schema.keys() <= {"anyOf", "description"}
        assert not any("description" in schema.keys() & form for form in schema["anyOf"])
    elif schema:
        assert isinstance(schema["type"], str)
        own = {"object": "properties required additionalProperties", "array": "items"}
        allowed = (own | {"string": "enum"}).get(schema["type"], "").split()
        assert schema.keys() <= {"type", "description", *allowed}
        assert ("items" in schema) == (schema["type"] == "array")
    assert all(choice and "/" not in choice for choice in schema.get("enum", ()))
    assert set(schema.get("required", ())) <= schema.get("properties", {}).keys()
    inner = [*schema.get("anyOf", ()), *schema.get("properties", {}).values()]
    for part in (*inner, schema.get("items"), schema.get("additionalProperties")):
        if isinstance(part, dict):
            check_portable(part)


@pytest.mark.parametrize(
    ("kind", "constraint"),
    [
        ("string", {"pattern": ZOD_EMAIL}),
        ("string", {"pattern": r"\S"}),
        ("string", {"format": "uri"}),
        ("string", {"maxLength": 65536}),
        ("string", {"enum": ["", "a"]}),
        ("string", {"enum": ["text/plain"]}),
        ("integer", {"enum": [1, 2]}),
        ("integer", {"minimum": 0, "default": 0}),
        ("number", {"exclusiveMinimum": 0}),
        ("boolean", {"default": False}),
        ("object", {"propertyNames": {"pattern": ZOD_EMAIL}}),
        ("object", {"required": ["undeclared"]}),
    ],
)
def test_a_constraint_that_some_api_refuses_is_said_in_words(kind, constraint):
    schema = shown({"type": kind, "description": "About.", **constraint})
    assert schema == {"type": kind, "description": f"About. {json.dumps(constraint)}"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": ["string", "null"]}, {"anyOf": [TEXT, NULL]}),
        ({"type": "string", "nullable": True}, {"anyOf": [TEXT, NULL]}),
        ({"oneOf": [TEXT, {"anyOf": [INTEGER, TEXT]}]}, {"anyOf": [TEXT, INTEGER]}),
        ({"anyOf": [{"not": {}}, TEXT]}, TEXT),
        ({"const": "a"}, TEXT | {"enum": ["a"]}),
        ({"enum": ["a", None]}, {"anyOf": [TEXT | {"enum": ["a"]}, NULL]}),
        ({"type": "integer", "maximum": 2**53 - 1, "title": "P"}, INTEGER),
        ({"allOf": [record("a", a=TEXT), record(b=TEXT)]}, record("a", a=TEXT, b=TEXT)),
        ({"$ref": "#/definitions/a b", "description": "Mine."}, TEXT | {"description": "Mine."}),
        ({"$ref": "#/definitions/a%20b"}, TEXT | {"description": "Its own."}),
        ({"$ref": "https://example.com/schema"}, {}),
        (
            {"type": "string", "anyOf": [{"const": "a"}, {"format": "uri"}]},
            {"anyOf": [TEXT | {"enum": ["a"]}, TEXT | {"description": '{"format": "uri"}'}]},
        ),
        (
            record(a=TEXT, b=TEXT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            record(a=TEXT, b=TEXT) | {"description": '{"requiredOneOf": [["a"], ["b"]]}'},
        ),
        (
            {"type": "array", "items": [TEXT, INTEGER]},
            array({"anyOf": [TEXT, INTEGER]})
            | {"description": json.dumps({"prefixItems": [TEXT, INTEGER]})},
        ),
        (record(pattern=TEXT, format=TEXT), record(pattern=TEXT, format=TEXT)),
    ],
)
def test_a_shape_is_kept_in_the_keywords_that_all_take(given, expected):
    assert shown(given, definitions={"a b": TEXT | {"description": "Its own."}}) == expected


def test_a_recursive_schema_says_where_it_repeats():
    tree = {"$ref": "#/$defs/tree"}
    schema = shown(tree, **{"$defs": {"tree": record(children=array(tree))}})
    again = {"type": "object", "description": "Has the same form as `p`."}
    assert schema == record(children=array(again))


def test_references_that_multiply_are_each_written_out_once():
    levels = {
        str(n): record(a={"$ref": f"#/$defs/{n + 1}"}, b={"$ref": f"#/$defs/{n + 1}"})
        for n in range(25)
    }
    text = json.dumps(shown({"$ref": "#/$defs/0"}, **{"$defs": levels}))
    assert len(text) < 10_000
    assert "Has the same form as `p.a.a`." in text


KEYWORDS = """
    type properties required items prefixItems anyOf oneOf allOf $ref enum const nullable pattern
    additionalProperties patternProperties description default a b
""".split()
WORDS = 'object string array integer null a b # #/properties/a 1 1.0 true [] {"a":null}'.split()
values = st.recursive(
    st.sampled_from([None, True, 1, 1.0, 1.5, "", *WORDS]),
    lambda inner: st.lists(inner, max_size=3)
    | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
    max_leaves=12,
)  # fmt: skip


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYWORDS), values, max_size=5), values)
def test_any_schema_becomes_portable_and_valid_arguments_stay_as_they_are(schema, value):
    made = definition({"a": schema})
    check_portable(made.wire["input_schema"])
    arguments = {"a": copy.deepcopy(value)}
    restored = made.restore(arguments)
    assert arguments == {"a": value}
    if jsonschema.Draft202012Validator(made.wire["input_schema"]).is_valid(arguments):
        assert restored == arguments


EITHER = {
    "oneOf": [
        record(kind={"const": "count"}, value=INTEGER),
        record(kind={"const": "label"}, value=TEXT),
    ]
}


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (record(to=TEXT), '{"to": "a"}', {"to": "a"}),
        (record(n=INTEGER, note=TEXT), '{"n": "5", "note": null}', {"n": 5, "note": None}),
        ({"type": "number"}, "1.10", 1.1),
        (array(INTEGER), '["1", 2]', [1, 2]),
        (array(TEXT), "main", ["main"]),
        (array(record(a=TEXT)), {"a": 1}, [{"a": "1"}]),
        (INTEGER, "5", 5),
        (INTEGER, 5.0, 5),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "boolean"}, "False", False),
        (TEXT, 90210, "90210"),
        ({"type": ["integer", "null"]}, "null", None),
        ({"type": "object", "additionalProperties": INTEGER}, {"a": "1"}, {"a": 1}),
        (EITHER, {"kind": "count", "value": "5"}, {"kind": "count", "value": 5}),
    ],
)
def test_an_argument_with_one_clear_meaning_is_mended(schema, written, meant):
    assert json.dumps(definition({"p": schema}).restore({"p": written})) == json.dumps({"p": meant})


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        (TEXT, '{"to": "a"}'),
        (TEXT, "null"),
        (TEXT, None),  # It is required.
        (TEXT, 1.10),
        (TEXT, ["a", "b"]),
        ({}, "5"),
        ({"description": "Anything."}, "5"),
        ({"type": ["string", "integer"]}, "5"),
        (record(a=TEXT | {"nullable": True}), {"a": None}),
        (record(), {"unknown": None}),
        (INTEGER, "1.5"),
        (INTEGER, "007"),
        (INTEGER, True),
        ({"type": "number"}, "NaN"),
        ({"type": "number"}, "1e999"),
        ({"type": "number"}, "1e-999"),
        ({"type": "number"}, "1e" + "9" * 30),
        ({"type": "number"}, "1.000000000000000001"),
        (INTEGER, "1.000000000000000001"),
        (array({"type": "number"}), "[0.10000000000000000001]"),
        ({"type": "boolean"}, "yes"),
        (array(TEXT), "a, b"),
        (array(TEXT), "ls -l"),
        (array(TEXT), '["cut'),
        (array(TEXT), "[" * 100_000),
        (EITHER, {"value": "5"}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_any_other_argument_goes_as_it_came(schema, written):
    restored = definition({"p": schema}, required=["p"]).restore({"p": written})
    assert json.dumps(restored) == json.dumps({"p": written})


async def test_whoever_approves_a_call_sees_the_arguments_that_will_run(autojump_clock):
    asked = []

    async def approve(name, arguments, context):
        asked.append(arguments)
        return PermissionResultAllow()

    server = Raw([{"name": "t", "inputSchema": record(mail=record(to=TEXT), note=TEXT)}])
    call = tool_call("mcp__s__t", mail='{"to": "a"}', note=None)
    await converse([call], mcp_servers={"s": server}, can_use_tool=approve)
    assert asked == [{"mail": {"to": "a"}, "note": None}]
    assert server.calls == [("t", asked[0])]
