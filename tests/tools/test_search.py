"""What `Host.search_tools` finds, and in what order."""

import pytest
import trio

from tests.support.agents import Raw
from tests.support.tools_to_search import CATALOGUE, names, tool
from trio_mcp_host import HostOptions, open_host


@pytest.fixture
def host_of(nursery, autojump_clock):
    """Opens a host that has these tools, until the test ends."""

    async def hold(tools=CATALOGUE, *, task_status):
        listed = {}
        for each in tools:
            entry = {"name": each.tool, "description": each.description}
            listed.setdefault(each.server, []).append(entry | {"inputSchema": each.input_schema})
        servers = {name: Raw(entries) for name, entries in listed.items()}
        async with open_host(HostOptions(mcp_servers=servers)) as host:
            task_status.started(host)
            await trio.sleep_forever()

    return lambda *tools: nursery.start(hold, *tools)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("deleting files", "delete_file"),
        ("make a folder", "create_directory"),
        ("get rid of a file", "delete_file"),
        ("open a PR", "createPullRequest"),
        ("PRs", "createPullRequest"),
        ("throw away a file", "delete_file"),
        ("do I need an umbrella", "forecast"),
        ("hurricane", "forecast"),
        ("github", "createPullRequest"),
        ("hacker news", "top_stories"),
        ("topstories", "top_stories"),
        ("precip", "forecast"),
        ("celsius", "forecast"),
        ("delete /srv/weather/forecast/city", "delete_file"),
        (r"delete C:\weather\forecast\city", "delete_file"),
        ("Verzeichnis erstellen", "create_directory"),
        ("Wettervorhersage", "forecast"),
        ("MÉTÉO", "forecast"),
        ("precipitación", "forecast"),
        ("удалить файлы", "delete_file"),
        ("フォルダを作成", "create_directory"),
        ("파일을 삭제", "delete_file"),
        ("删除文件", "delete_file"),
        ("余票", "cx"),
        ("train tickets", "cx"),
        ("\uff46\uff4f\uff4c\uff44\uff45\uff52", "create_directory"),
    ],
)
async def test_the_right_tool_comes_first(host_of, query, expected):
    assert names((await host_of()).search_tools(query, 1)) == [expected]


@pytest.mark.parametrize("query", ["", " ", "zzqx", "the of", "+", "+zzqx file", "select:", "="])
async def test_no_match(host_of, query):
    assert (await host_of()).search_tools(query, 5) == []


@pytest.mark.parametrize(("limit", "count"), [(-1, 0), (0, 0), (2, 2), (10**30, 3)])
async def test_limit(host_of, limit, count):
    assert len((await host_of()).search_tools("+files", limit)) == count


async def test_a_word_in_the_name_beats_the_description_beats_a_parameter(host_of):
    host = await host_of(
        [
            tool("s", "alpha", "Other.", {"properties": {"quux": {}}}),
            tool("s", "beta", "Quux."),
            tool("s", "quux_it", "Other."),
        ]
    )
    assert names(host.search_tools("quux", 5)) == ["quux_it", "beta", "alpha"]


async def test_a_server_about_the_subject_lifts_its_tools(host_of):
    host = await host_of(
        [tool(server, "list_items") for server in "ab"]
        + [tool("a", "other", "Plugh."), tool("b", "other", "Quux.")]
    )
    found = host.search_tools("list items quux", 2)
    assert [t.name for t in found] == ["mcp__b__list_items", "mcp__a__list_items"]


async def test_a_word_beats_a_synonym_beats_a_shared_subject(host_of):
    host = await host_of([tool("s", name) for name in ["shell", "terminal", "process"]])
    assert names(host.search_tools("terminal", 5)) == ["terminal", "shell", "process"]


async def test_a_subject_links_both_ways_and_a_suggestion_one_way(host_of):
    host = await host_of([tool("s", name) for name in ["github", "git", "png", "image"]])
    assert names(host.search_tools("git", 5)) == ["git", "github"]
    assert names(host.search_tools("github", 5)) == ["github", "git"]
    assert names(host.search_tools("png", 5)) == ["png", "image"]
    assert names(host.search_tools("image", 5)) == ["image"]


async def test_words_that_suggest_one_term_count_for_less_than_as_many_matches(host_of):
    host = await host_of([tool("s", "weather"), tool("s", "quux_plugh")])
    assert names(host.search_tools("rain snow wind storm quux plugh", 5)) == [
        "quux_plugh",
        "weather",
    ]


async def test_the_query_s_own_word_beats_several_synonyms(host_of):
    host = await host_of([tool("s", "remove_erase_destroy"), tool("s", "delete")])
    assert names(host.search_tools("deleting", 5)) == ["delete", "remove_erase_destroy"]


async def test_a_number_counts_for_less_than_a_word(host_of):
    host = await host_of([tool("s", "15"), tool("s", "quux")])
    assert names(host.search_tools("15 quux", 5)) == ["quux", "15"]


@pytest.mark.parametrize("word", ["pdf", "cve", "gpu", "url"])
async def test_the_plural_of_an_abbreviation(host_of, word):
    assert names((await host_of([tool("s", word)])).search_tools(f"+{word.upper()}s", 5)) == [word]


@pytest.mark.parametrize(
    "padding",
    ["the " * 48, " ".join(f"z{n}" for n in range(24)), "获取搜索删除" * 20],
    ids=["words", "terms", "guesses"],
)
async def test_only_the_start_of_a_long_query_is_read(host_of, padding):
    host = await host_of([tool("s", "quux")])
    assert names(host.search_tools(f"quux {padding}", 5)) == ["quux"]
    assert host.search_tools(f"{padding} quux", 5) == []


async def test_required_words(host_of):
    host = await host_of()
    assert names(host.search_tools("+GitHub create directory", 5)) == ["createPullRequest"]
    assert names(host.search_tools("+files +deleting", 5)) == ["delete_file"]
    assert names(host.search_tools("+readFile", 5)) == ["read_file"]
    assert names(host.search_tools("+火车", 5)) == ["cx"]
    assert host.search_tools("+folder", 5) == []  # A synonym does not meet a requirement.
    assert names(host.search_tools("c++ a+zzqx forecast", 1)) == ["forecast"]


async def test_select_keeps_order_and_ignores_the_limit(host_of):
    host = await host_of([*CATALOGUE, tool("other", "read_file")])
    found = host.search_tools(
        " Select: forecast , nope,mcp__files__read_file,read_file,forecast", 1
    )
    assert [t.name for t in found] == [
        "mcp__weather__forecast",
        "mcp__files__read_file",
        "mcp__other__read_file",
    ]
