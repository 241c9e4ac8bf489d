"""A child's catalogue over its parent's, and what a catalogue does not do twice."""

import gc
import sys
import tracemalloc

import hypothesis.strategies as st
import pytest
import trio
from hypothesis import given, settings

import trio_mcp_host
from trio_mcp_host import HostOptions, open_host
from trio_mcp_host._policy.permissions import Denials, KnownTools, rule_warnings
from trio_mcp_host._policy.policy import Policy
from trio_mcp_host._tools import names
from trio_mcp_host._tools.catalogue import Catalogue
from trio_mcp_host._tools.search import _document, _lexicon, _words
from trio_mcp_host.testing import FakeServer


def entries(*tools, about=""):
    return [{"name": tool, "description": about, "inputSchema": {}} for tool in tools]


async def add(catalogue, server, *tools, about=""):
    catalogue.server_names.add(server)
    return await catalogue.put(server, entries(*tools, about=about), always_load=False)


def found(catalogue, query):
    return [(tool.name, tool.description) for tool in catalogue.index.search(query, 10)]


class Unranked:
    async def rank(self, query, tools, scores):
        return sorted(tools, key=lambda tool: -scores.get(tool.name, 0))


WORDS = "read write file files filter issue issues mail calendar".split()
phrases = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3)
layouts = st.dictionaries(
    st.sampled_from(["files", "mail", "forge", "db"]),
    st.lists(phrases.map("_".join), max_size=4, unique=True),
)


@settings(max_examples=60)
@given(st.lists(layouts, min_size=2, max_size=3), phrases, st.sampled_from(["", "+file ", "fil "]))
def test_layers_give_what_one_catalogue_of_the_same_tools_would(layers, words, start):
    async def main():
        layered, flat = None, Catalogue()
        for depth, layout in enumerate(layers):
            layered = Catalogue(layered)
            for server, tools in layout.items():
                for catalogue in (layered, flat):
                    await add(catalogue, server, *tools, about=WORDS[depth])
        assert list(layered.tools.items()) == list(flat.tools.items())
        assert len(layered.tools) == len(flat.tools)
        for query in (start + " ".join(words), f"select:{'_'.join(words)}"):
            assert found(layered, query) == found(flat, query)
            ranked = [await c.index.search_with(Unranked(), query, 50) for c in (layered, flat)]
            assert ranked[0] == ranked[1]

    trio.run(main)


async def test_a_child_follows_its_parent_and_hides_a_server_before_it_has_tools():
    parent = Catalogue()
    child, sibling = Catalogue(parent), Catalogue(parent)
    await add(parent, "mail", "send")
    before = child.tools
    assert child.tools is before
    child.server_names.add("mail")
    assert (dict(child.tools), child.find("mcp__mail__send")) == ({}, None)
    assert not found(child, "send")
    await add(child, "mail", "draft")
    assert list(before) == list(sibling.tools) == list(parent.tools) == ["mcp__mail__send"]
    assert not found(sibling, "draft")
    child.forget("mail")
    assert child.tools["mcp__mail__send"] is parent.tools["mcp__mail__send"]


@pytest.mark.parametrize("parent_first", [True, False])
async def test_a_name_means_one_tool_in_a_child_whoever_has_it_first(parent_first):
    parent = Catalogue()
    child = Catalogue(parent)
    order = [(parent, "a.b"), (child, "a_b")]
    for catalogue, server in order if parent_first else reversed(order):
        await add(catalogue, server, "send")
    assert child.tools["mcp__a_b__send"].server == ("a.b" if parent_first else "a_b")
    assert len(child.tools) == len(set(child.tools)) == 1 + parent_first
    assert {*child.index.search("send", 5)} == {*child.tools.values()}


async def test_only_tools_that_changed_are_indexed_again(monkeypatch):
    catalogue, indexed = Catalogue(), []
    await add(catalogue, "s", "read", "write")
    strengths = _document.strengths
    monkeypatch.setattr(_document, "strengths", lambda t: indexed.append(t.tool) or strengths(t))
    before = catalogue.tools
    assert not await add(catalogue, "s", "read", "write")
    assert catalogue.tools is before
    assert await add(catalogue, "s", "erase", "read")
    assert indexed == ["erase"]
    assert [len(found(catalogue, f"select:{name}")) for name in ("read", "write", "erase")] == [
        1,
        0,
        1,
    ]


async def test_tools_that_are_withdrawn_while_a_list_is_indexed_come_back_with_it():
    catalogue = Catalogue()
    await add(catalogue, "s", "read")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(add, catalogue, "s", "read", *map(str, range(15)))
        while not catalogue.index._turn.locked():
            await trio.lowlevel.checkpoint()
        catalogue.remove("s")
    assert found(catalogue, "read") == [("mcp__s__read", "")]


async def test_a_second_query_with_the_same_rules_looks_at_no_tool(monkeypatch):
    catalogue = Catalogue()
    await add(catalogue, "s", "read", "drop_table")
    denials = Policy((Denials(frozenset({"mcp__s__drop_*", "mcp__*__erase", "mcp__s__typo_*"})),))
    first = await catalogue.view.without(denials.hides, denials)
    assert (list(first), "mcp__s__drop_table" in first) == (["mcp__s__read"], False)
    [doubt] = rule_warnings(denials, KnownTools(catalogue.view, frozenset("s"), {}))
    assert "mcp__s__typo_*" in doubt
    assert len(await catalogue.view.without(Policy().hides, Policy())) == 2
    monkeypatch.delattr(Denials, "judge")
    second = await Catalogue(catalogue).view.without(denials.hides, denials)
    assert second.by_server["s"] is first.by_server["s"]


async def test_the_names_of_withdrawn_tools_are_capped(monkeypatch):
    monkeypatch.setattr(names, "MAX_WITHDRAWN", 3)
    catalogue = Catalogue()
    for number in range(10):
        await add(catalogue, "s", "stays", f"job_{number}")
    assert catalogue._names._taken == {
        f"mcp__s__{tool}" for tool in "stays job_6 job_7 job_8 job_9".split()
    }


@pytest.mark.slow
async def test_a_child_takes_no_memory_for_its_parents_tools():
    parent = Catalogue()
    for server in range(20):
        await add(parent, f"s{server}", *(f"tool_{n}" for n in range(100)))
    await parent.view.without(Policy().hides, Policy())
    found(parent, "send")
    gc.collect()
    tracemalloc.start()
    try:
        child = Catalogue(parent)
        await add(child, "mail", "send")
        assert len(await child.view.without(Policy().hides, Policy())) == 2001
        assert found(child, "send") == [("mcp__mail__send", "")]
        assert tracemalloc.get_traced_memory()[0] < 25_000
    finally:
        tracemalloc.stop()


@pytest.mark.slow
async def test_servers_that_come_and_go_leave_nothing_behind(autojump_clock):
    async def churn(numbers):
        for number in numbers:
            await host.add_server(f"user-{number}", FakeServer())
            await host.call_tool(f"mcp__user-{number}__echo", {"text": ""})
            await host.remove_server(f"user-{number}")
        await trio.sleep(3600)
        for cached in (_lexicon.stem, _words._terms_of_word):
            cached.cache_clear()
        # CPython keeps up to 4,096 names of attributes that were looked up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        gc.collect()
        if not tracemalloc.is_tracing():
            return 0
        # Trio prunes its spent deadlines in batches, so only what we allocated counts.
        ours = tracemalloc.Filter(True, f"{trio_mcp_host.__path__[0]}/*")
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([ours]).traces)

    async with open_host(HostOptions()) as host:
        await churn(range(5))
        tracemalloc.start()
        try:
            before, after = await churn(range(5, 25)), await churn(range(25, 125))
        finally:
            tracemalloc.stop()
    assert after - before < 100 * 200  # Bytes for each. Its tools' names alone are more.
