"""The memory and profile of a default calibration at an 8B model's shape, on a machine that could not run one.

The model is random. It has the cache, the vocabulary and the number of weights of an 8B one, but its stream is narrow
and nearly all its weights are idle experts. So its bits, KL and time mean nothing.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import gguf
import numpy as np
from common import COMMAND, PROSE, print_table, run_measured

LAYERS, HEADS, HEAD, VOCABULARY = 32, 8, 128, 128_256
WIDTH, EXPERTS, INNER = 256, 256, 1280


def write_model(path: Path) -> None:
    writer, dice = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    sizes = {"block_count": LAYERS, "context_length": 8192, "embedding_length": WIDTH, "feed_forward_length": INNER}
    sizes |= {"expert_count": EXPERTS, "expert_used_count": 1, "rope.dimension_count": HEAD}
    sizes |= {"attention.head_count": HEADS, "attention.key_length": HEAD, "attention.value_length": HEAD}
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    special, fillers = ["<unk>", "<s>", "</s>"], [f"w{i}" for i in range(VOCABULARY - 259)]
    writer.add_token_list([*special, *(f"<0x{byte:02X}>" for byte in range(256)), *fillers])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL] * 3 + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(fillers))

    def add_random(name: str, rows: int, columns: int) -> None:
        q8 = gguf.GGMLQuantizationType.Q8_0
        values = dice.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quants.quantize(values, q8), raw_dtype=q8)

    def add_zeros(name: str, rows: int, columns: int) -> None:
        smallest = gguf.GGMLQuantizationType.TQ2_0
        shape = gguf.quants.quant_shape_to_byte_shape((EXPERTS, rows, columns), smallest)
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.uint8), raw_dtype=smallest)

    add_random("token_embd", VOCABULARY, WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"{block}.{name}.weight", np.ones(WIDTH, np.float32))
        for name in ("attn_q", "attn_k", "attn_v"):
            add_random(f"{block}.{name}", HEADS * HEAD, WIDTH)
        add_random(f"{block}.attn_output", WIDTH, HEADS * HEAD)
        add_random(f"{block}.ffn_gate_inp", EXPERTS, WIDTH)
        add_zeros(f"{block}.ffn_gate_exps", INNER, WIDTH)
        add_zeros(f"{block}.ffn_up_exps", INNER, WIDTH)
        add_zeros(f"{block}.ffn_down_exps", WIDTH, INNER)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, text = Path(scratch, "model.gguf"), Path(scratch, "text")
        write_model(model)
        text.write_text(PROSE, encoding="utf-8")
        run = run_measured(COMMAND, "calibrate", "-m", model, "--text", text, "--dir", scratch, "--json")
        beyond = run["peak_bytes"] - model.stat().st_size
        print_table([{"GB beyond the model": beyond / 1e9, "profile MB": run["profile_bytes"] / 1e6}])


if __name__ == "__main__":
    main()
