"""GGUF files that the tests write: adapters for the real model, and tiny random models of other families."""

import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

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


def gpt2(path):
    """Convert the real GPT-2, which has no RoPE, with its matrices at Q8_0."""
    tokenizer = json.loads(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes())["model"]
    writer = gguf.GGUFWriter(path, "gpt2")
    for key, number in {
        "block_count": 12,
        "context_length": 1024,
        "embedding_length": 768,
        "feed_forward_length": 3072,
    }.items():
        writer.add_uint32(f"gpt2.{key}", number)
    writer.add_head_count(12)
    writer.add_layer_norm_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["merges"]])
    writer.add_bos_token_id(50256)
    writer.add_eos_token_id(50256)
    names, q8, others = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 12), gguf.GGMLQuantizationType.Q8_0, {}
    for source, values in load_file(hf_hub_download("openai-community/gpt2", "model.safetensors")).items():
        name = names.get_name(f"transformer.{source}", try_suffixes=(".weight", ".bias"))
        if values.ndim == 2 and source != "wpe.weight":
            writer.add_tensor(
                name, gguf.quants.quantize(values.T.copy() if ".c_" in source else values, q8), raw_dtype=q8
            )
        elif values.ndim <= 2:  # the rest are attention masks
            others[name] = values
    _write(writer, others)
    return path


def tiny(path, family, vocabulary_from, **options):
    """Write a small random model, with the real one's vocabulary and chat template.

    The families: "llama"; "gemma3", whose sixth layer alone has no sliding window; the hybrid "lfm2"; the recurrent
    "mamba"; "mtp", which has a drafting head; and "eagle3", which drafts for the "llama".
    """
    random = np.random.default_rng(2)
    source = gguf.GGUFReader(vocabulary_from)
    architecture = "hy_v3" if family == "mtp" else family
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, field in source.fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(
                key, field.contents(), field.types[0], field.types[-1] if len(field.types) > 1 else None
            )
    width, inner, n_layers = 64, 128, {"gemma3": 6, "eagle3": 1, "llama": 2, "mamba": 2}.get(family, 3)
    writer.add_block_count(n_layers)
    writer.add_context_length(16384)
    writer.add_embedding_length(width)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if family == "mamba" else inner)
    writer.add_head_count(0 if family == "mamba" else 2)
    if family != "mamba":
        writer.add_head_count_kv([0, 2, 0] if family == "lfm2" else 2)

    def weights(shapes):
        return {f"{name}.weight": random.normal(0, 0.2, shape) for name, shape in shapes.items()}

    def norms(*names, size=width):
        return {f"{name}.weight": np.ones(size) for name in names}

    def block(layer):
        if family == "mamba":
            shapes = {"ssm_in": (2 * inner, width), "ssm_conv1d": (inner, 4), "ssm_x": (36, inner)}
            return (weights(shapes | {"ssm_dt": (inner, 4), "ssm_out": (width, inner)}) | norms("attn_norm")) | {
                "ssm_conv1d.bias": np.zeros(inner),
                "ssm_dt.bias": np.full(inner, -3),
                "ssm_a": np.full((inner, 16), -0.1),
                "ssm_d": np.ones(inner),
            }
        own = weights({"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)})
        own |= norms("attn_norm", "ffn_norm")
        if family == "lfm2" and layer != 1:
            shapes = {"conv": (width, 3), "in_proj": (3 * width, width), "out_proj": (width, width)}
            return own | weights({f"shortconv.{name}": shape for name, shape in shapes.items()})
        own |= weights(dict.fromkeys(("attn_q", "attn_k", "attn_v"), (width, width * (2 if family == "eagle3" else 1))))
        own |= weights({"attn_output": (width, width)})
        if family in ("gemma3", "lfm2", "mtp"):
            own |= norms("attn_q_norm", "attn_k_norm", size=width // 2)
        if family == "mtp" and layer == n_layers - 1:
            own |= weights({"nextn.eh_proj": (width, 2 * width)}) | norms("nextn.enorm", "nextn.hnorm")
        return own | norms(
            *{"gemma3": ("post_attention_norm", "post_ffw_norm"), "eagle3": ("attn_norm_2",)}.get(family, ())
        )

    numbers = {
        "mamba": {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": 16, "ssm.time_step_rank": 4},
        "gemma3": {"attention.sliding_window": 16},
        "lfm2": {"shortconv.l_cache": 3},
        "mtp": {"expert_feed_forward_length": inner, "nextn_predict_layers": 1},
        "eagle3": {"target_hidden_size": width},
    }
    for key, number in numbers.get(family, {}).items():
        writer.add_uint32(f"{architecture}.{key}", number)
    n_tokens = len(source.fields["tokenizer.ggml.tokens"].data)
    tensors = {"token_embd.weight": random.normal(0, 0.1, (n_tokens, width))}
    tensors |= norms("token_embd_norm" if family == "lfm2" else "output_norm")
    if family == "eagle3":
        writer.add_array("eagle3.target_layers", [0, 1, 1])
        tensors |= weights({"fc": (width, 3 * width)})
    for layer in range(n_layers):
        tensors |= {f"blk.{layer}.{name}": values for name, values in block(layer).items()}
    _write(writer, tensors)
    return path
