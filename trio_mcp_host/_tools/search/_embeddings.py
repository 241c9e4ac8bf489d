"""Ranks tools by blending their keyword scores with a small local embedding model.

Embedding hundreds of tools takes seconds, which is too long for a search to wait. So a conversation
or a gateway runs `_embed_in_background` from its start, and a search uses the vectors that are
ready. Vectors are cached in memory, and on disk by `_vector_file.py`.
"""

import atexit
import functools
import importlib.util
import logging
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import trio

from ..._concurrency import map_with_checkpoints, off_loop
from ..._errors import ConfigError
from ..._forks import importing
from ..._marks import runs_on_trio
from ..info import ToolInfo
from ._query import MAX_QUERY
from ._words import parts, words

if TYPE_CHECKING:
    from ._encoder import Encoder

logger = logging.getLogger("trio_mcp_host")

T = TypeVar("T")

_EXTRA = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")
_MAX_VECTORS = 20_000  # 30 MB with MiniLM.
_MAX_TEXT = 400
# Texts for one thread's work. After a cancellation, the thread still finishes its batch.
_BATCH = 16
# Seconds for which a search waits for vectors that the background task has yet to make.
_SEARCH_WAIT = 2.0
_EXIT_WAIT = 5.0
_KEYWORD_SHARE = 0.35
# A tool whose cosine is below this is left out, unless a keyword matched it.
_UNRELATED = 0.2


@runs_on_trio
class EmbeddingRanker:
    """A `Ranker` that goes by meaning as well as by keywords. It needs the `embeddings` extra.

    A conversation or a gateway that has this ranker downloads the model if necessary, and embeds
    the tools in the background as they arrive. The vectors are kept in the host's `cache_dir`,
    unless `discovery_cache` is off, so a later process only has to load the model. That file holds
    the newest 50,000 vectors. The ranker itself holds up to 20,000 in memory, so share one ranker
    between queries.

    The work runs in threads. A cancelled search returns at once, and a process that is ending waits
    up to 5 s for the batch that is being embedded.

    Args:
        model: A Hugging Face repository or a folder, with a mean-pooled sentence model. It must
            have `tokenizer.json` and the int8 build `onnx/model_quantized.onnx`. If that build is
            missing or cannot be downloaded, `onnx/model.onnx` is used. The default is a download of
            24 MB, and knows only English.

    Raises:
        ConfigError: If the extra is not installed.

    Example:
        options = AgentOptions(ranker=EmbeddingRanker())
    """

    def __init__(self, model: str | os.PathLike[str] = "Xenova/all-MiniLM-L6-v2") -> None:
        if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
            raise ConfigError(
                f"EmbeddingRanker needs {', '.join(missing)}. "
                "Install trio-mcp-host with its [embeddings] extra."
            )
        self._model = os.fspath(model)
        self._encoder: Encoder | None = None
        self._vectors: OrderedDict[str, bytes] = OrderedDict()
        self._folder: Path | None = None
        self._embedded: object = None  # The tools that the background task last embedded.
        self._background_tasks = 0
        # Tasks take turns, so that the model is loaded once and no tool is embedded twice.
        self._turn = trio.Lock()

    async def rank(
        self, query: str, tools: Sequence[ToolInfo], scores: Mapping[str, float]
    ) -> Sequence[ToolInfo]:
        """Order tools by a blend of their likeness to the query and their keyword scores.

        This waits for the model to load, and then up to 2 s for vectors that the background task
        has yet to make. Until all tools have vectors, keywords decide the order, and tools that
        match only by meaning come last.

        Args:
            query: What the model or the client searched for.
            tools: Every tool that the search may return.
            scores: The keyword scores of the best keyword matches, by issued name.

        Returns:
            The tools that match by keyword or by meaning, best first.

        Raises:
            ConfigError: If the model cannot be loaded. A conversation or a gateway then logs a
                warning and uses the keyword ranking.
        """
        texts = await map_with_checkpoints(_describe, tools)
        encoder = await self._loaded()
        vectors = self._in_memory(texts)
        with trio.move_on_after(_SEARCH_WAIT if self._background_tasks else math.inf):
            await self._embed(encoder, texts, vectors)
        vectors |= self._in_memory([text for text in texts if text not in vectors])
        compare = functools.partial(encoder.likeness, query[:MAX_QUERY], list(vectors.values()))
        likeness = dict(zip(vectors, await _in_thread(compare), strict=True))
        # While some tools have no vector, a blend would favour the others, so keywords decide.
        share = _KEYWORD_SHARE if likeness.keys() >= set(texts) else 1 - 1e-6
        best = max(scores.values(), default=0) or 1
        blended = [
            ((1 - share) * cosine + share * scores.get(tool.name, 0) / best, tool)
            for tool, text in zip(tools, texts, strict=True)
            if (cosine := likeness.get(text, 0.0)) >= _UNRELATED or tool.name in scores
        ]
        return [tool for _, tool in sorted(blended, key=lambda pair: -pair[0])]

    async def _embed_in_background(
        self,
        catalogue: Callable[[], Mapping[str, ToolInfo]],
        changes: AsyncIterable[object],
        folder: Path | None,
    ) -> None:
        """Embed a host's tools, now and after each of `changes`, for as long as this runs."""

        async def catch_up() -> None:
            if (tools := catalogue()) is not self._embedded and tools:
                texts = await map_with_checkpoints(_describe, list(tools.values()))
                await self._embed(await self._loaded(), texts, self._in_memory(texts))
                self._embedded = tools

        self._folder = folder
        self._background_tasks += 1
        try:
            await catch_up()
            async for _ in changes:
                await catch_up()
        except Exception as error:  # A search will get the same error, and report it.
            logger.debug("the tools were not embedded in the background: %r", error)
        finally:
            self._background_tasks -= 1

    async def _loaded(self) -> "Encoder":
        if self._encoder is None:
            async with self._turn:
                self._encoder = self._encoder or await _in_thread(self._load)
        return self._encoder

    def _load(self) -> "Encoder":
        with importing:
            from . import _vector_file  # noqa: F401  # Now, as `_embed` does not hold `importing`.
            from ._encoder import Encoder

        return Encoder(self._model)

    def _in_memory(self, texts: Sequence[str]) -> dict[str, bytes]:
        found = {text: self._vectors[text] for text in texts if text in self._vectors}
        for text in found:
            self._vectors.move_to_end(text)
        return found

    async def _embed(
        self, encoder: "Encoder", texts: Sequence[str], found: dict[str, bytes]
    ) -> None:
        """Add the missing vectors of `texts` to `found`, from memory, the file or the model.

        Each batch is stored as soon as it is made, so a cancellation loses little work.
        """

        def read(texts: list[str]) -> dict[str, bytes]:
            from ._vector_file import VectorFile

            return VectorFile(folder, encoder.identity).load(texts) if folder else {}

        def make(texts: list[str]) -> dict[str, bytes]:
            from ._vector_file import VectorFile

            made = dict(zip(texts, encoder.encode(texts), strict=True))
            if folder:
                VectorFile(folder, encoder.identity).save(made)
            return made

        async def step(work: Callable[[list[str]], dict[str, bytes]], texts: list[str]) -> None:
            async with self._turn:
                found.update(self._in_memory(texts))
                if missing := [text for text in texts if text not in found]:
                    vectors = await _in_thread(functools.partial(work, missing))
                    found.update(vectors)
                    self._vectors.update(vectors)
                    while len(self._vectors) > _MAX_VECTORS:
                        self._vectors.popitem(last=False)

        folder = self._folder
        missing = [text for text in dict.fromkeys(texts) if text not in found]
        if missing and folder:
            await step(read, missing)
            missing = [text for text in missing if text not in found]
        for start in range(0, len(missing), _BATCH):
            await step(make, missing[start : start + _BATCH])


# An event for each thread that is using the model. It is set when the thread's work is done.
_at_work: set[threading.Event] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_at_work.clear)  # A fork copies no thread.


async def _in_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread that a cancellation abandons, and that the process's exit awaits."""

    def run() -> T:
        _at_work.add(done := threading.Event())
        try:
            return work()
        finally:
            _at_work.remove(done)
            done.set()

    return await off_loop(run, abandon_on_cancel=True)


@atexit.register
def _let_threads_finish() -> None:
    """Wait for abandoned threads. A process aborts if it exits while one is inside onnxruntime."""
    deadline = time.monotonic() + _EXIT_WAIT
    for done in list(_at_work):
        done.wait(max(deadline - time.monotonic(), 0))


def _describe(tool: ToolInfo) -> str:
    """Return the text that is embedded for a tool: the words of its name, and its description."""
    names = words(f"{tool.server} {tool.tool}"[:_MAX_TEXT])
    name = " ".join(part for word in names for part in parts(word))
    return f"{name}: {tool.description[:_MAX_TEXT]}"
