import importlib.util
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import trio

from tests.support.tools_to_search import CATALOGUE, filled, names, tool
from trio_mcp_host import (
    AgentClient,
    AgentOptions,
    ConfigError,
    EmbeddingRanker,
    create_sdk_mcp_server,
)
from trio_mcp_host import tool as sdk_tool
from trio_mcp_host._tools.search import _embeddings, _vector_file
from trio_mcp_host.testing import ScriptedModel

needs_extra = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, _embeddings._EXTRA)),
    reason="the embeddings extra is not installed",
)
needs_model = pytest.mark.skipif(
    not os.environ.get("TRIO_MCP_HOST_TEST_MODELS"),
    reason="set TRIO_MCP_HOST_TEST_MODELS=1 to download a model",
)


class Unruly:
    """Returns every tool of the catalogue, twice, whatever it was offered."""

    async def rank(self, query, tools, scores):
        self.tools, self.scores = tools, scores
        return CATALOGUE[::-1] * 2


async def test_a_ranker_sees_every_visible_tool_and_the_keyword_scores():
    index, ranker = await filled(), Unruly()
    found = await index.search_with(ranker, "delete", 3, lambda t: t.server != "weather")
    assert names(found) == ["cx", "top_stories", "createPullRequest"]
    assert ranker.tools == CATALOGUE[:-1]
    assert list(ranker.scores) == ["mcp__files__delete_file"]


async def test_a_ranker_cannot_overrule_the_query_syntax():
    index = await filled()
    assert names(await index.search_with(Unruly(), "+files", 9)) == names(CATALOGUE[2::-1])
    assert names(await index.search_with(Unruly(), "select:cx,forecast", 1)) == ["cx", "forecast"]
    assert names(await index.search_with(Unruly(), "read_file", 2)) == ["read_file", "forecast"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ConfigError, match=r"onnxruntime.*\[embeddings\]"):
        EmbeddingRanker()


def test_importing_search_imports_nothing_heavy():
    code = "import sys, trio_mcp_host._tools.search; print(*sys.modules)"
    root = Path(__file__).parents[2]
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).split()
    assert {*_embeddings._EXTRA}.isdisjoint(loaded)


class FakeEncoder:
    """Finds any query like the weather, and like nothing else."""

    identity = "fake"

    def __init__(self):
        self.encoded = []

    def encode(self, texts):
        self.encoded += texts
        return [text.encode() for text in texts]

    def likeness(self, query, vectors):
        return [0.9 if b"weather" in text else 0.0 for text in vectors]


@pytest.fixture
def encoder(monkeypatch):
    fake = FakeEncoder()
    monkeypatch.setattr(_embeddings, "_EXTRA", ())
    monkeypatch.setattr(EmbeddingRanker, "_load", lambda self: fake)
    return fake


async def test_meaning_and_keywords_both_count(encoder):
    found = await (await filled()).search_with(EmbeddingRanker(), "delete", 5)
    assert names(found) == ["forecast", "delete_file"]


async def test_concurrent_searches_embed_each_tool_once(encoder):
    index, ranker = await filled(), EmbeddingRanker()
    async with trio.open_nursery() as nursery:
        for query in "abc":
            nursery.start_soon(index.search_with, ranker, query, 5)
    assert len(encoder.encoded) == len(CATALOGUE)


async def test_the_cache_is_bounded(encoder, monkeypatch):
    monkeypatch.setattr(_embeddings, "_MAX_VECTORS", 2)
    index, ranker = await filled(), EmbeddingRanker()
    for _ in range(2):
        assert names(await index.search_with(ranker, "umbrella", 5)) == ["forecast"]
    assert len(encoder.encoded) == 2 * len(CATALOGUE) - 2


@pytest.mark.parametrize("step", ["_load", "encode", "likeness"])
async def test_a_cancelled_search_does_not_wait_for_the_model(encoder, monkeypatch, step):
    index, ranker = await filled(), EmbeddingRanker()
    release, returned = threading.Event(), threading.Event()
    token = trio.lowlevel.current_trio_token()

    def stuck(*args):
        token.run_sync_soon(scope.cancel)
        release.wait(30)
        returned.set()

    with monkeypatch.context() as patch, trio.CancelScope() as scope:
        patch.setattr(ranker if step == "_load" else encoder, step, stuck)
        await index.search_with(ranker, "umbrella", 5)
    assert scope.cancelled_caught
    assert not returned.is_set()
    release.set()
    assert names(await index.search_with(ranker, "umbrella", 5)) == ["forecast"]


# In a conversation

VECTORS = Path("cache/vectors-v1.sqlite3")


def server_with(*names):
    async def handler(arguments):
        return {"content": []}

    return create_sdk_mcp_server("s", tools=[sdk_tool(name, name, {})(handler) for name in names])


def client_with(ranker, **options):
    options = {"mcp_servers": {"s": server_with("weather", "delete")}, **options}
    return AgentClient(
        AgentOptions(model=ScriptedModel([]), ranker=ranker, cache_dir="cache", **options)
    )


async def embedded_by_a_new_ranker(encoder, **options):
    """What a conversation embeds by itself. A search must then need no more."""
    encoder.encoded.clear()
    ranker = EmbeddingRanker()
    async with client_with(ranker, **options) as client:
        await trio.sleep(1)
        ahead = list(encoder.encoded)
        found = await ranker.rank("umbrella", list(client.host.tools.values()), {})
    assert (names(found), encoder.encoded) == (["weather"], ahead)
    return len(ahead)


async def test_vectors_are_made_ahead_and_kept_for_the_next_process(encoder, autojump_clock):
    assert await embedded_by_a_new_ranker(encoder) == 2
    assert await embedded_by_a_new_ranker(encoder) == 0
    changed = {"s": server_with("weather", "delete", "new")}
    assert await embedded_by_a_new_ranker(encoder, mcp_servers=changed) == 1
    assert await embedded_by_a_new_ranker(encoder, discovery_cache=False) == 2
    encoder.identity = "another model"
    assert await embedded_by_a_new_ranker(encoder) == 2
    assert os.name != "posix" or VECTORS.stat().st_mode & 0o077 == 0


async def test_a_server_that_arrives_later_is_embedded_too(encoder, autojump_clock):
    async with client_with(EmbeddingRanker()) as client:
        await client.host.add_server("later", server_with("send"))
        await trio.sleep(1)
        assert "later send: send" in encoder.encoded


@pytest.mark.parametrize("damage", ["the file", "a vector"])
async def test_damaged_vectors_are_made_again(encoder, autojump_clock, damage):
    await embedded_by_a_new_ranker(encoder)
    data = VECTORS.read_bytes()
    VECTORS.write_bytes(
        b"x" * 999 if damage == "the file" else data.replace(b"weather", b"leather")
    )
    assert await embedded_by_a_new_ranker(encoder) == (2 if damage == "the file" else 1)
    assert await embedded_by_a_new_ranker(encoder) == 0


async def test_a_cache_folder_that_cannot_be_made_costs_only_time(encoder, autojump_clock):
    Path("cache").touch()
    assert await embedded_by_a_new_ranker(encoder) == 2


async def test_the_file_is_bounded(encoder, autojump_clock, monkeypatch):
    monkeypatch.setattr(_vector_file, "MAX_ROWS", 1)
    await embedded_by_a_new_ranker(encoder)
    assert await embedded_by_a_new_ranker(encoder) == 1


async def test_a_search_does_not_wait_for_a_long_backlog(encoder, autojump_clock, monkeypatch):
    async def slowly(work):
        await trio.sleep(1.5 if getattr(work, "func", work).__name__ == "make" else 0)
        return work()

    monkeypatch.setattr(_embeddings, "_in_thread", slowly)
    many = server_with("weather", *(f"tool_number_{n}" for n in range(100)))
    ranker = EmbeddingRanker()
    async with client_with(ranker, mcp_servers={"s": many}) as client:
        tools, scores = list(client.host.tools.values()), {"mcp__s__tool_number_99": 1.0}
        began = trio.current_time()
        assert names(await ranker.rank("x", tools, scores)) == ["tool_number_99", "weather"]
        assert trio.current_time() - began == 2
        await trio.sleep(60)
        assert names(await ranker.rank("x", tools, scores)) == ["weather", "tool_number_99"]


@needs_extra
async def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot load the embedding model.*tokenizer\.json"):
        await EmbeddingRanker(tmp_path).rank("x", CATALOGUE, {})


@needs_extra
@needs_model
async def test_the_real_model_by_name_and_from_a_folder():
    from trio_mcp_host._tools.search._encoder import _locate

    index = await filled([*CATALOGUE, tool("odd", "broken", "\ud800")])
    query = "will it be muggy"
    assert index.search(query, 1) == []
    assert names(await index.search_with(EmbeddingRanker(), query, 1)) == ["forecast"]
    folder = Path(_locate("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).parent
    assert names(await index.search_with(EmbeddingRanker(folder), query, 1)) == ["forecast"]


@needs_extra
@pytest.mark.parametrize("builds", [["model"], ["model_quantized"], ["model_quantized", "model"]])
@pytest.mark.parametrize("source", ["folder", "hub"])
def test_the_int8_build_is_preferred(tmp_path, monkeypatch, builds, source):
    from trio_mcp_host._tools.search import _encoder

    def download(model, file):
        if not (tmp_path / file).exists():
            raise _encoder.EntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr(_encoder.huggingface_hub, "hf_hub_download", download)
    (tmp_path / "onnx").mkdir()
    for build in builds:
        (tmp_path / f"onnx/{build}.onnx").touch()
    model = str(tmp_path) if source == "folder" else "some/model"
    assert Path(_encoder._locate_weights(model)).stem == builds[0]


@needs_extra
@needs_model
def test_the_two_builds_share_a_file_and_no_vector(tmp_path, monkeypatch):
    from trio_mcp_host._tools.search import _encoder

    int8 = _encoder.Encoder("Xenova/all-MiniLM-L6-v2")
    monkeypatch.setattr(_encoder, "_INT8_WEIGHTS", _encoder._FULL_WEIGHTS)
    full = _encoder.Encoder("Xenova/all-MiniLM-L6-v2")
    old, new = (_vector_file.VectorFile(tmp_path, each.identity) for each in (full, int8))
    old.save(before := {"rain": full.encode(["rain"])[0]})
    assert new.load(["rain"]) == {}
    new.save(after := {"rain": int8.encode(["rain", "a longer neighbour"])[0]})
    assert old.load(["rain"]) == before != after == new.load(["rain"])
    assert int8.encode(["rain"]) == [after["rain"]]
