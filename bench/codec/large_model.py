"""The codec and calibration at an 8B model's shape, on a machine that could not run such a model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from harness import profiles
from harness.bench import Bench
from harness.commands import native_bench
from report.results import Table, Tables


@dataclass(frozen=True)
class Shape:
    n_layers: int
    n_heads: int
    head_size: int
    n_vocabulary: int
    n_experts: int
    n_embedding: int = 256
    n_feed_forward: int = 1280


# This has the cache, the vocabulary and the number of weights of an 8B model. But its embedding is narrow and nearly
# all of its weights are idle experts, so it runs quickly, and its bits, KL and time mean nothing.
SHAPE_OF_8B = Shape(n_layers=32, n_heads=8, head_size=128, n_vocabulary=128_256, n_experts=256)
QUICK_SHAPE = Shape(n_layers=2, n_heads=2, head_size=32, n_vocabulary=512, n_experts=2, n_feed_forward=256)


def _add_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.n_layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.n_embedding)
    writer.add_feed_forward_length(shape.n_feed_forward)
    writer.add_expert_count(shape.n_experts)
    writer.add_expert_used_count(1)
    writer.add_head_count(shape.n_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)


def _add_vocabulary(writer: gguf.GGUFWriter, shape: Shape) -> None:
    types = dict.fromkeys(("<unk>", "<s>", "</s>"), gguf.TokenType.CONTROL)
    for byte in range(256):
        types[f"<0x{byte:02X}>"] = gguf.TokenType.BYTE
    for number in range(shape.n_vocabulary - len(types)):
        types[f"w{number}"] = gguf.TokenType.NORMAL
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(types))
    writer.add_token_types(list(types.values()))


def _add_weights(writer: gguf.GGUFWriter, shape: Shape) -> None:
    generator = np.random.default_rng(0)

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(shape.n_embedding, np.float32))

    def add_random(name: str, n_rows: int, n_columns: int) -> None:
        q8_0 = gguf.GGMLQuantizationType.Q8_0
        values = generator.normal(0, n_columns**-0.5, (n_rows, n_columns)).astype(np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quants.quantize(values, q8_0), raw_dtype=q8_0)

    def add_idle_experts(name: str, n_rows: int, n_columns: int) -> None:
        two_bits = gguf.GGMLQuantizationType.TQ2_0  # This keeps the file small.
        byte_shape = gguf.quants.quant_shape_to_byte_shape((shape.n_experts, n_rows, n_columns), two_bits)
        writer.add_tensor(f"{name}.weight", np.zeros(byte_shape, np.uint8), raw_dtype=two_bits)

    n_attention = shape.n_heads * shape.head_size
    add_random("token_embd", shape.n_vocabulary, shape.n_embedding)
    add_norm("output_norm")
    for layer in range(shape.n_layers):
        block = f"blk.{layer}"
        add_norm(f"{block}.attn_norm")
        add_norm(f"{block}.ffn_norm")
        for name in ("attn_q", "attn_k", "attn_v"):
            add_random(f"{block}.{name}", n_attention, shape.n_embedding)
        add_random(f"{block}.attn_output", shape.n_embedding, n_attention)
        add_random(f"{block}.ffn_gate_inp", shape.n_experts, shape.n_embedding)
        add_idle_experts(f"{block}.ffn_gate_exps", shape.n_feed_forward, shape.n_embedding)
        add_idle_experts(f"{block}.ffn_up_exps", shape.n_feed_forward, shape.n_embedding)
        add_idle_experts(f"{block}.ffn_down_exps", shape.n_embedding, shape.n_feed_forward)


def _write_model(path: Path, shape: Shape) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    _add_metadata(writer, shape)
    _add_vocabulary(writer, shape)
    _add_weights(writer, shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_calibration(bench: Bench) -> Tables:
    model = bench.scratch / "model.gguf"
    _write_model(model, bench.size(SHAPE_OF_8B, quick=QUICK_SHAPE))
    text = bench.text.write(bench.scratch / "text.txt")
    run = profiles.calibrate(model, bench.uncalibrated_cache(), "--text", text, *bench.calibration_flags())
    row = {
        "peak memory beyond the model GB": (run.peak_bytes - model.stat().st_size) / 1e9,
        "profile MB": run.report["profile_bytes"] / 1e6,
    }
    return {"calibration_8b": Table([row], model="random weights")}


def measure_growth(bench: Bench) -> Tables:
    rows = []
    for n_tokens in bench.size([3200, 32_000], quick=[64]):
        rows += native_bench("growth", n_tokens, "high")
    return {"growth_8b": Table(rows)}
