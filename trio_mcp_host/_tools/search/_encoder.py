"""Runs a sentence-embedding model in ONNX form.

Importing this module and calling it both block, so both belong in a thread.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import numpy
import onnxruntime  # type: ignore[import-untyped]
import tokenizers
from huggingface_hub.errors import EntryNotFoundError

from ..._errors import ConfigError
from ..._json import to_utf8

_MAX_TOKENS = 128
_FLOAT = "<f4"
_INT8_WEIGHTS = "onnx/model_quantized.onnx"
_FULL_WEIGHTS = "onnx/model.onnx"


class Encoder:
    """A loaded model. `model` is a folder, or a Hugging Face repository that is downloaded."""

    def __init__(self, model: str) -> None:
        try:
            tokenizer, weights = _locate(model, "tokenizer.json"), _locate_weights(model)
            self._tokenizer = tokenizers.Tokenizer.from_file(tokenizer).compile()
            self._session = onnxruntime.InferenceSession(
                weights, providers=["CPUExecutionProvider"]
            )
            # The key for cached vectors. It changes if either of the model's files changes.
            self.identity = repr([_MAX_TOKENS, *map(_stamp, (tokenizer, weights))])
        except Exception as error:  # These libraries' errors have no narrower base in common.
            raise ConfigError(
                f"Cannot load the embedding model {model!r}: {error}. Name a Hugging Face "
                f"repository or a folder that has tokenizer.json, and {_INT8_WEIGHTS} or "
                f"{_FULL_WEIGHTS}."
            ) from error

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """Return a unit vector for each text, in the direction of the mean over its tokens."""
        # No batching: an int8 model scales its numbers to the whole batch, so a text's vector would
        # depend on the other texts. One text at a time is no slower, because nothing is padded.
        return [self._encode_one(text) for text in texts]

    def _encode_one(self, text: str) -> bytes:
        # JSON can carry a lone surrogate, which the tokenizer refuses.
        [row] = self._tokenizer.encode_batch(
            [to_utf8(text).decode()],
            padding=tokenizers.Padding(),
            truncation=tokenizers.Truncation(_MAX_TOKENS),
        )
        inputs = {
            "input_ids": numpy.array([row.ids], numpy.int64),
            "attention_mask": numpy.array([row.attention_mask], numpy.int64),
            "token_type_ids": numpy.array([row.type_ids], numpy.int64),
        }
        wanted = {arg.name: inputs[arg.name] for arg in self._session.get_inputs()}
        total = self._session.run(None, wanted)[0][0].sum(axis=0)
        return bytes((total / numpy.linalg.norm(total)).astype(_FLOAT).tobytes())

    def likeness(self, query: str, vectors: Sequence[bytes]) -> list[float]:
        """Return the cosine between the query's vector and each of `vectors`."""
        wanted = numpy.frombuffer(self.encode([query])[0], _FLOAT)
        return [float(numpy.frombuffer(vector, _FLOAT) @ wanted) for vector in vectors]


def _stamp(file: str) -> tuple[str, int, int]:
    path = Path(file).resolve()
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns


def _locate_weights(model: str) -> str:
    """Return the path of the int8 build, or of the full build if there is no int8 build to get."""
    with contextlib.suppress(EntryNotFoundError):
        if Path(int8 := _locate(model, _INT8_WEIGHTS)).is_file():
            return int8
    return _locate(model, _FULL_WEIGHTS)


def _locate(model: str, file: str) -> str:
    folder = Path(model).expanduser()
    return str(folder / file if folder.is_dir() else huggingface_hub.hf_hub_download(model, file))
