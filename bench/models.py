"""Fetch a small Llama-architecture model from Hugging Face and convert it to a Q8_0 GGUF.

    python bench/models.py [REPO]

prints the file's path. The demo, the tests and the benchmarks get their models this way. It covers
SmolLM2 alone, which spares them PyTorch; convert other models with llama.cpp's own script.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch(repo: str = DEFAULT) -> Path:
    """Return the path of `repo` as a Q8_0 GGUF, downloading and converting it the first time."""
    if "/SmolLM2-" not in repo:
        raise ValueError(f"{repo} is not a SmolLM2 model; use llama.cpp's convert_hf_to_gguf.py")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    target = cache / "kvseq-build" / "models" / f"{repo.rpartition('/')[2]}-Q8_0.gguf"
    if not target.exists():
        from huggingface_hub import hf_hub_download

        print(f"fetching {repo}", file=sys.stderr)
        names = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
        files = {name: Path(hf_hub_download(repo, name)) for name in names}
        print(f"converting to {target}", file=sys.stderr)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}.tmp")
        try:
            _convert(files, repo.rpartition("/")[2], partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    return target


def _convert(files: dict[str, Path], name: str, target: Path) -> None:
    config, tokenizer, extras = (
        json.loads(files[f"{part}.json"].read_bytes()) for part in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads["q_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_vocabulary(writer, config, tokenizer, extras["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source, weights in _tensors(files["model.safetensors"]):
        if n_heads := heads.get(source.split(".")[-2]):
            # Hugging Face rotates channel i with i + half; llama.cpp rotates neighbours.
            halves = weights.reshape(n_heads, 2, -1, weights.shape[1])
            weights = halves.transpose(0, 2, 1, 3).reshape(weights.shape)
        renamed = names.get_name(source, try_suffixes=(".weight",))
        if renamed is None:
            raise ValueError(f"{name} has a tensor that the converter does not know: {source}")
        if weights.ndim == 1:
            writer.add_tensor(renamed, weights)
        else:
            q8 = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(renamed, gguf.quants.quantize(weights, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any], template: str) -> None:
    ids = tokenizer["model"]["vocab"]
    control = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if i in control else gguf.TokenType.NORMAL for i in range(len(ids))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def _tensors(path: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Yield the bf16 tensors of a safetensors file as float32; numpy has no bf16 of its own."""
    from safetensors import deserialize

    for name, tensor in sorted(deserialize(path.read_bytes())):
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} is {tensor['dtype']}, and the converter reads BF16 only")
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(tensor["shape"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repo", nargs="?", default=DEFAULT)
    try:
        print(fetch(parser.parse_args().repo))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
