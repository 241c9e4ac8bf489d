"""Fetch the model and write it as an 8-bit GGUF file, which conda-forge's llama.cpp cannot do."""

import json
from pathlib import Path

import gguf
import huggingface_hub
import ml_dtypes  # noqa: F401 (teaches numpy the bfloat16 that the weights are in)
import numpy
import safetensors

REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
Q8 = gguf.GGMLQuantizationType.Q8_0


def convert(weights: Path, target: Path) -> None:
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    huggingface_hub.snapshot_download(REPOSITORY, local_dir=weights, allow_patterns=files)
    config = json.loads((weights / "config.json").read_bytes())
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    _describe(writer, config)
    _add_tokenizer(writer, json.loads((weights / "tokenizer.json").read_bytes()), config)
    _add_tensors(writer, weights / "model.safetensors", config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(target)


def _describe(writer, config):
    writer.add_name(REPOSITORY)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, tokenizer, config):
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_tensors(writer, path, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    # Rotary embeddings turn a head's rows in pairs. These weights pair each row with the one half
    # a head further on, and llama.cpp pairs neighbours.
    neighbours = numpy.arange(head_size).reshape(2, -1).T.ravel()
    with safetensors.safe_open(path, "numpy") as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            tensor = file.get_tensor(key).astype(numpy.float32)
            if key.endswith(("q_proj.weight", "k_proj.weight")):
                heads = tensor.reshape(-1, head_size, tensor.shape[1])
                tensor = heads[:, neighbours].reshape(tensor.shape)
            name = names.get_name(key, try_suffixes=[".weight"])
            if tensor.ndim == 1:
                writer.add_tensor(name, tensor)
            else:
                writer.add_tensor(name, gguf.quantize(tensor, Q8), raw_dtype=Q8)
