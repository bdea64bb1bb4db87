"""GGUF files that the tests write: adapters for the real model, and tiny random models of other families."""

import gguf
import numpy as np

WIDTH, LAYERS = 576, 30  # of SmolLM2-135M


def _write(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def lora(path, seed=0):
    random = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    name = "blk.3.attn_v.weight"
    # So slight that no probe could tell it from rounding: only the identity keeps it apart.
    _write(
        writer,
        {f"{name}.lora_a": random.normal(0, 1e-3, (4, WIDTH)), f"{name}.lora_b": random.normal(0, 1e-3, (192, 4))},
    )
    return path


def control_vector(path):
    random = np.random.default_rng(1)
    writer = gguf.GGUFWriter(path, "controlvector")
    _write(writer, {f"direction.{layer}": random.normal(0, 1e-3, WIDTH) for layer in range(1, LAYERS)})
    return path


def tiny(path, family, vocabulary_from):
    """Write a two-layer "llama", a sliding-window "gemma3" or a recurrent "mamba"."""
    random = np.random.default_rng(2)
    source = gguf.GGUFReader(vocabulary_from)
    writer = gguf.GGUFWriter(path, family)
    for key, field in source.fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(
                key, field.contents(), field.types[0], field.types[-1] if len(field.types) > 1 else None
            )
    width, inner = 64, 128
    writer.add_block_count(2)
    writer.add_context_length(1024)
    writer.add_embedding_length(width)
    writer.add_layer_norm_rms_eps(1e-5)
    if family == "mamba":
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(inner)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)
        shapes = {
            "ssm_in": (2 * inner, width),
            "ssm_conv1d": (inner, 4),
            "ssm_x": (36, inner),
            "ssm_dt": (inner, 4),
            "ssm_out": (width, inner),
        }
        fixed = {
            "attn_norm.weight": np.ones(width),
            "ssm_conv1d.bias": np.zeros(inner),
            "ssm_dt.bias": np.full(inner, -3),
            "ssm_a": np.full((inner, 16), -0.1),
            "ssm_d": np.ones(inner),
        }
    else:
        writer.add_feed_forward_length(inner)
        writer.add_head_count(2)
        writer.add_head_count_kv(2)
        shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width))
        shapes |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
        fixed = {"attn_norm.weight": np.ones(width), "ffn_norm.weight": np.ones(width)}
    if family == "gemma3":
        writer.add_sliding_window(16)
        fixed |= {f"{name}.weight": np.ones(width) for name in ("post_attention_norm", "post_ffw_norm")}
        fixed |= {f"{name}.weight": np.ones(width // 2) for name in ("attn_q_norm", "attn_k_norm")}
    n_tokens = len(source.fields["tokenizer.ggml.tokens"].data)
    tensors = {"token_embd.weight": random.normal(0, 0.1, (n_tokens, width)), "output_norm.weight": np.ones(width)}
    for layer in range(2):
        tensors |= {f"blk.{layer}.{name}.weight": random.normal(0, 0.2, shape) for name, shape in shapes.items()}
        tensors |= {f"blk.{layer}.{name}": values for name, values in fixed.items()}
    _write(writer, tensors)
    return path
