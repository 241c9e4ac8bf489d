"""Tool search: recall, search time and event-loop stalls, beside plain BM25.

    python benchmarks/tool_search.py DATA [--embeddings]

DATA is a folder with tools.jsonl and queries.jsonl, as docs/evidence/performance.md describes
under "Tool search".
"""

import argparse
import copy
import gc
import itertools
import json
import math
import re
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path

import trio

from trio_mcp_host import EmbeddingRanker
from trio_mcp_host._calls.visibility import FURTHER_MATCHES
from trio_mcp_host._tools.info import ToolInfo
from trio_mcp_host._tools.search import Index

OWN_QUERIES = Path(__file__).with_name("tool_search_queries")
SCALE = 5000
HITS = 5


def milliseconds():
    """Return this thread's CPU time, which other programs on the machine do not add to."""
    return 1000 * time.thread_time()


def read_lines(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def as_tool(row, server):
    return ToolInfo(
        name=f"mcp__{server}__{row['name']}",
        server=server,
        tool=row["name"],
        description=row["description"] or "",
        input_schema=row["inputSchema"],
    )


class PlainBM25:
    """The textbook ranking over names and descriptions."""

    def __init__(self, tools):
        self.tools = tools
        texts = [self.split(f"{tool.server} {tool.tool} {tool.description}") for tool in tools]
        average = statistics.mean(map(len, texts))
        self.postings = defaultdict(dict)
        for number, text in enumerate(texts):
            damping = 1.2 * (0.25 + 0.75 * len(text) / average)
            for word, count in Counter(text).items():
                self.postings[word][number] = count / (count + damping)

    @staticmethod
    def split(text):
        return re.findall(r"[^\W_]+", text.lower())

    def search(self, query, limit):
        scores = Counter()
        for word in self.split(query):
            row = self.postings[word]
            rarity = math.log(1 + (len(self.tools) - len(row) + 0.5) / (len(row) + 0.5))
            for number, strength in row.items():
                scores[number] += rarity * strength
        return [self.tools[number] for number, _ in scores.most_common(limit)]


async def fill(index, tools):
    servers = defaultdict(list)
    for tool in tools:
        servers[tool.server].append(tool)
    async with trio.open_nursery() as nursery:
        for server, own in servers.items():
            nursery.start_soon(index.put, server, own)


def recall(cases, results):
    hits = [
        any([tool.server, tool.tool] in case["gold"] for tool in found)
        for case, found in zip(cases, results, strict=True)
    ]
    return statistics.mean(hits)


async def report_recall(tools, sets, ranker, limit):
    index, plain = Index(), PlainBM25(tools)
    await fill(index, tools)
    print(
        f"{f'recall@{limit}':28} queries  plain BM25  keywords" + ("  embeddings" if ranker else "")
    )
    for name, cases in sets.items():
        queries = [case["query"] for case in cases]
        row = f"{name:28} {len(cases):7}"
        row += f"{recall(cases, [plain.search(query, limit) for query in queries]):12.1%}"
        row += f"{recall(cases, [index.search(query, limit) for query in queries]):10.1%}"
        if ranker:
            blended = [await index.search_with(ranker, query, limit) for query in queries]
            row += f"{recall(cases, blended):12.1%}"
        print(row)


async def report_embedding_speed(tools, cases, ranker):
    async def seconds(query, tools):
        before = time.process_time()  # The model has threads of its own.
        await ranker.rank(query, tools, {})
        return time.process_time() - before

    load, embed = await seconds("", []), await seconds("", tools)
    search = statistics.median([await seconds(case["query"], tools) for case in cases])
    print(f"CPU time: load {load:.1f} s, embed {embed:.1f} s, search {1000 * search:.0f} ms")


async def longest_stalls(work, *args):
    """Return the longest that `work` blocked another task, with and without garbage collection."""
    collecting = with_gc = without_gc = 0

    def on_collection(phase, info):
        nonlocal collecting
        collecting += milliseconds() if phase == "stop" else -milliseconds()

    async def watch():
        nonlocal collecting, with_gc, without_gc
        while True:
            collecting, before = 0, milliseconds()
            try:
                await trio.lowlevel.checkpoint()
            finally:
                step = milliseconds() - before
                with_gc, without_gc = max(with_gc, step), max(without_gc, step - collecting)

    gc.callbacks.append(on_collection)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        await work(*args)
        nursery.cancel_scope.cancel()
    gc.callbacks.remove(on_collection)
    return with_gc, without_gc


def search_times(searcher, cases):
    times = []
    for case in cases:
        before = milliseconds()
        searcher.search(case["query"], HITS + FURTHER_MATCHES)
        times.append(milliseconds() - before)
    slow = statistics.quantiles(times, n=20)[-1]
    return f"median {statistics.median(times):.1f}, 95% {slow:.1f}, worst {max(times):.1f} ms"


async def report_speed(rows, sets):
    repeated = list(zip(range(SCALE), itertools.cycle(rows)))
    layouts = {
        "one server": [as_tool(row | {"name": f"{row['name']}_{n}"}, "all") for n, row in repeated],
        "many servers": [as_tool(row, f"{row['server']}-{n // len(rows)}") for n, row in repeated],
    }
    short = [case for name, cases in sets.items() if name != "tasks" for case in cases]
    for layout, tools in layouts.items():
        print(f"\n{SCALE} tools, {layout} ({len({tool.server for tool in tools})})")
        index, plain = Index(), PlainBM25(tools)
        for step in ("index", "replace"):
            # Copies, as the index skips tools that it already has.
            fresh = list(map(copy.copy, tools))
            before = milliseconds()
            with_gc, without_gc = await longest_stalls(fill, index, fresh)
            print(
                f"  {step}: {milliseconds() - before:.0f} ms, longest step {with_gc:.1f} ms, "
                f"{without_gc:.1f} ms without the garbage collector"
            )
        for name, cases in {"short queries": short, "tasks": sets["tasks"]}.items():
            print(f"  {name}: {search_times(index, cases)}")
            print(f"    plain BM25: {search_times(plain, cases)}")


async def main(data, embeddings):
    rows = read_lines(data / "tools.jsonl")
    sets = {"tasks": read_lines(data / "queries.jsonl")}
    sets |= {path.stem: read_lines(path) for path in sorted(OWN_QUERIES.glob("*.jsonl"))}
    tools = [as_tool(row, row["server"]) for row in rows]
    ranker = EmbeddingRanker() if embeddings else None
    if ranker:
        await report_embedding_speed(tools, sets["tasks"], ranker)
    for limit in (HITS, HITS + FURTHER_MATCHES):
        await report_recall(tools, sets, ranker, limit)
    await report_speed(rows, sets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with tools.jsonl and queries.jsonl")
    parser.add_argument("--embeddings", action="store_true", help="measure EmbeddingRanker too")
    arguments = parser.parse_args()
    trio.run(main, arguments.data, arguments.embeddings)
