"""A sentence-embedding model in ONNX form. Importing this, and every call, blocks."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import numpy
import onnxruntime  # type: ignore[import-untyped]
import tokenizers

from ..._errors import ConfigError
from ..._json import to_utf8

_MAX_TOKENS = 128
_FLOAT = "<f4"


class Encoder:
    def __init__(self, model: str) -> None:
        try:
            tokenizer, weights = (_locate(model, f) for f in ("tokenizer.json", "onnx/model.onnx"))
            self._tokenizer = tokenizers.Tokenizer.from_file(tokenizer).compile()
            self._session = onnxruntime.InferenceSession(
                weights, providers=["CPUExecutionProvider"]
            )
            # It changes with either file, so that no other model's vectors are taken for these.
            self.identity = repr([_MAX_TOKENS, *map(_stamp, (tokenizer, weights))])
        except Exception as error:  # These libraries' errors have no narrower base in common.
            raise ConfigError(
                f"Cannot load the embedding model {model!r}: {error}. Name a Hugging Face "
                "repository or a folder that has tokenizer.json and onnx/model.onnx."
            ) from error

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """One vector of length 1 for each text: the mean over its tokens."""
        # JSON can carry a lone surrogate, which the tokenizer refuses.
        batch = self._tokenizer.encode_batch(
            [to_utf8(t).decode() for t in texts],
            padding=tokenizers.Padding(),
            truncation=tokenizers.Truncation(_MAX_TOKENS),
        )
        inputs = {
            "input_ids": numpy.array([row.ids for row in batch], numpy.int64),
            "attention_mask": numpy.array([row.attention_mask for row in batch], numpy.int64),
            "token_type_ids": numpy.array([row.type_ids for row in batch], numpy.int64),
        }
        wanted = {arg.name: inputs[arg.name] for arg in self._session.get_inputs()}
        tokens = self._session.run(None, wanted)[0]
        sums = (tokens * inputs["attention_mask"][:, :, None].astype(tokens.dtype)).sum(axis=1)
        return [(row / numpy.linalg.norm(row)).astype(_FLOAT).tobytes() for row in sums]

    def likeness(self, query: str, vectors: Sequence[bytes]) -> list[float]:
        """The cosine between the query and each vector."""
        wanted = numpy.frombuffer(self.encode([query])[0], _FLOAT)
        return [float(numpy.frombuffer(vector, _FLOAT) @ wanted) for vector in vectors]


def _stamp(file: str) -> tuple[str, int, int]:
    path = Path(file).resolve()
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns


def _locate(model: str, file: str) -> str:
    folder = Path(model).expanduser()
    return str(folder / file if folder.is_dir() else huggingface_hub.hf_hub_download(model, file))
