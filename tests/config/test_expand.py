import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_mcp_host._config.read.expand import Expansion, expand

names = st.from_regex(r"[A-Z_][A-Z0-9_]{0,5}", fullmatch=True)
plain = st.text(st.characters(exclude_characters="${}"))
tricky = st.lists(st.sampled_from(["${", "}", "{", "$", "A", "B", ":-", "env:", "\\1"])).map(
    "".join
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${A}/${env:A}", "a/a"),
        ("${EMPTY}", ""),
        ("${EMPTY:-d}", "d"),
        ("${NO:-}", ""),
        ("${NO:-http://h:1/?a:-b}", "http://h:1/?a:-b"),
        ("${NO:-${NONE:-${A}}}", "a"),
        ("${A:-${NO}}", "a"),
        ('${NO:-{"a": {}}}', '{"a": {}}'),
        ("${input:-d}", "d"),
        ("$A ${1} ${A%.txt} ${} ${A", "$A ${1} ${A%.txt} ${} ${A"),
    ],
)
def test_examples(text, expected):
    result = expand(text, {"A": "a", "EMPTY": ""})
    assert (result.text, result.unset, result.editor) == (expected, (), ())


def test_what_cannot_be_filled_is_reported():
    assert expand("${input:key} ${NO:-${NONE}}", {}) == Expansion(
        "${input:key} ${NONE}", ("NO", "NONE"), ("NONE",), ("input:key",)
    )


@given(plain, names, tricky | st.text(), plain)
def test_a_value_goes_in_once_and_verbatim(before, name, value, after):
    result = expand(f"{before}${{{name}}}{after}", {"A": "again", "B": "again", name: value})
    assert result == Expansion(before + value + after, (name,))


@given(names, plain, plain)
def test_a_default_serves_only_without_a_value(name, value, default):
    text = f"${{{name}:-{default}}}"
    assert expand(text, {}).text == default
    assert expand(text, {name: value}).text == (value or default)


@given(tricky.filter(lambda text: ":-" not in text and "$${" not in text))
def test_with_no_variables_defaults_or_escapes_nothing_changes(text):
    result = expand(text, {})
    assert (result.text, result.unset) == (text, result.names)
