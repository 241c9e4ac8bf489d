"""The index behind tool search: what it holds, and how it changes."""

import itertools
import re
from pathlib import Path

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tools_to_search import CATALOGUE, filled, names, tool
from trio_mcp_host._tools.search import Index, _lexicon
from trio_mcp_host._tools.search._postings import Postings


@pytest.mark.parametrize("name", ["get", "the", "+x", "a b", "读取", "!"])
async def test_an_exact_name_comes_first(name):
    wanted = tool("s", name)
    index = await filled([tool("get", f"{name}_{name}", f"{name} " * 9), wanted])
    assert index.search(name, 1) == index.search(wanted.name, 1) == [wanted]


@pytest.mark.parametrize("query", ["file", "+file", "read_file", "select:read_file,delete_file"])
async def test_hidden_tools_are_never_found_and_take_no_place(query):
    index = await filled([*CATALOGUE, *(tool(f"file{n}", "file") for n in range(200))])
    assert names(index.search(query, 1, lambda t: t.tool == "delete_file")) == ["delete_file"]


async def test_results_do_not_depend_on_history():
    tools = [*CATALOGUE, *(tool(f"s{n}", "read_file") for n in range(70))]
    fresh, worn = await filled(tools), await filled(tools[::-1])
    await worn.put("files", [tool("files", "old_file")])
    await worn.put("files", [t for t in tools if t.server == "files"])
    await worn.put("gone", [tool("gone", f"read_topstories_{n}") for n in range(50)])
    worn.remove("gone")
    worn.remove("never there")
    for query in ["read file", "old", "topstories", "read forecast", "select:old_file"]:
        assert worn.search(query, 100) == fresh.search(query, 100)
        assert worn.search(query, 3) == fresh.search(query, 3)


async def test_replaced_tools_leave_nothing_behind():
    index = Index()
    for round_ in range(5):
        await index.put("s", [tool("s", f"name{round_}", "shared")])
    index.remove("s")
    await index.put("other", [])
    assert not any([index._postings._hidden, index._postings._rows, index._postings._sorted])


@given(st.lists(st.sets(st.sampled_from("abc")), max_size=12), st.data())
def test_lookups_see_exactly_the_shown_slots(tools, data):
    postings = Postings()
    slots = {postings.add(dict.fromkeys(terms, 7)): terms for terms in tools}
    shown = {slot for slot in slots if data.draw(st.booleans())}
    postings.toggle(shown)
    for slot, terms in slots.items():
        if slot not in shown and data.draw(st.booleans()):
            postings.drop(slot, terms)
    for term in "abc":
        assert dict(postings.get(term)) == {slot: 7 for slot in shown if term in slots[slot]}


async def test_put_is_atomic_wherever_it_is_cancelled():
    new = [tool("files", f"new_file_{n}") for n in range(40)]

    async def put(index, finished):
        await index.put("files", new)
        finished.append(True)

    for ticks in itertools.count():
        index, finished = await filled(), []
        before = index.search("new file", 100)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(put, index, finished)
            for _ in range(ticks):
                assert finished or index.search("new file", 100) == before
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        if finished:
            break
        assert index.search("new file", 100) == before
        await index.put("other", [])  # This takes out what the cancelled one had added.
        assert index.search("new file", 100) == before
        assert index._postings._hidden == []
    assert ticks > 3
    assert set(index.search("+files", 100)) == set(new)


async def test_put_is_atomic_if_its_server_is_removed_meanwhile():
    old = [tool("files", "old_file")]
    new = old + [tool("files", f"new_file_{n}") for n in range(40)]
    index = await filled(old)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(index.put, "files", new)
        for _ in range(3):
            await trio.lowlevel.checkpoint()
        assert index.search("file", 100) == old
        index.remove("files")
        while nursery.child_tasks:
            assert len(index.search("file", 100)) in (0, len(new))
            await trio.lowlevel.checkpoint()
    assert set(index.search("file", 100)) == set(new)
    assert index._postings._hidden == []


async def test_many_servers_at_once_take_turns():
    read = []

    class Schema(dict):
        def get(self, key):
            read.append(key)

    index = Index()
    async with trio.open_nursery() as nursery:
        for n in range(50):
            nursery.start_soon(index.put, f"s{n}", [tool(f"s{n}", "ping", "", Schema())])
        while nursery.child_tasks:
            read.clear()
            await trio.lowlevel.checkpoint()
            assert read.count("properties") <= 2
    assert len(index.search("+ping", 100)) == 50


async def test_only_the_start_of_a_huge_tool_is_read():
    schema = {"properties": {f"p{n}": {} for n in range(10_000)}}
    schema["items"] = schema
    index = await filled([tool("s", "big", "early " + "x " * 500_000 + "plugh", schema)])
    assert names(index.search("early", 5)) == names(index.search("p0", 5)) == ["big"]
    assert index.search("plugh p9999", 5) == []


KEYS = st.sampled_from(["properties", "description", "enum", "items", "$defs"]) | st.integers()
ANYTHING = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)
TEXT = st.text(st.characters(exclude_categories=()))


@given(TEXT, TEXT, st.dictionaries(KEYS, ANYTHING, max_size=3), TEXT)
def test_any_tool_and_any_query(name, description, schema, query):
    odd = tool("s", f"{name}x", description, schema)
    index = trio.run(filled, [odd])
    assert index.search(odd.name, 5) == [odd]
    for text in (query, f"+{query}", description):
        assert index.search(text, 5) in ([], [odd])


def test_every_entry_of_the_word_lists_can_be_looked_up():
    for entries in _lexicon._thesaurus().values():
        for entry, sense in entries:
            assert sense in _lexicon.related(*entry.split("-")), entry
            assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+){0,2}", entry)
    text = Path(_lexicon.__file__).with_name("glossary.txt").read_text("utf-8")
    foreign = " ".join(re.findall(r"^[^#\n]*:(.*)", text, re.MULTILINE)).split()
    assert [word for word in foreign if word != _lexicon.fold(word)] == []
    assert len(foreign) == len(set(foreign)), [w for w in foreign if foreign.count(w) > 1]
