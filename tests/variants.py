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


def projector(path, text_width=64):
    """Write a random vision projector for the tiny models, which turns an image into a few tokens."""
    random, width = np.random.default_rng(3), 32
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    numbers = {"image_size": 32, "patch_size": 8, "projector.scale_factor": 2}
    numbers |= {"embedding_length": width, "feed_forward_length": 2 * width, "projection_dim": text_width}
    for key, number in (numbers | {"block_count": 1, "attention.head_count": 1}).items():
        writer.add_uint32(f"clip.vision.{key}", number)
    writer.add_vision_attention_layernorm_eps(1e-5)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    shapes = {f"v.blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (2 * width, width), "v.blk.0.ffn_down": (width, 2 * width)}
    shapes |= {
        "v.patch_embd": (width, 3, 8, 8),
        "v.position_embd": (16, width),
        "mm.input_projection": (width, text_width),
    }
    shapes |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", "mm.soft_emb_norm"), (width,))
    _write(writer, {f"{name}.weight": random.normal(0, 0.3, shape) for name, shape in shapes.items()})
    return path


def _add_vocabulary(writer, source, words):
    """Return its size."""
    if source is None:
        kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words])
        writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * len(words))
        return 259 + len(words)
    fields = gguf.GGUFReader(source).fields
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    return len(fields["tokenizer.ggml.tokens"].data)


def tiny(path, family, vocabulary_from=None, long_rope_after=None, template=None, reply=None, **options):
    """Write a small random model, with the real one's vocabulary and chat template, or else with bytes for tokens.

    The families: "llama"; "gemma3", whose sixth layer alone has no sliding window; the hybrid "lfm2"; the recurrent
    "mamba"; "mtp", which has a drafting head; and "eagle3", which drafts for the "llama".
    With `long_rope_after`, it has LongRoPE factors that differ only in slow dimensions, which no probe can see.
    One with bytes for tokens may have a chat `template`, and a `reply`: one more token, which it always predicts.
    """
    random = np.random.RandomState(2)  # its stream never changes, and tests/golden depends on that
    architecture = "hy_v3" if family == "mtp" else family
    writer = gguf.GGUFWriter(path, architecture, **options)
    n_tokens = _add_vocabulary(writer, vocabulary_from, [reply] if reply else [])
    if template:
        writer.add_chat_template(template)
        writer.add_add_space_prefix(False)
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
    tensors = {"token_embd.weight": random.normal(0, 0.1, (n_tokens, width))}
    if reply:  # one dimension outweighs the rest, and the output shares these weights
        tensors["token_embd.weight"][:, 0] = [100] * (n_tokens - 1) + [200]
    tensors |= norms("token_embd_norm" if family == "lfm2" else "output_norm")
    if long_rope_after:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(long_rope_after)
        tensors |= {"rope_factors_short.weight": np.ones(16), "rope_factors_long.weight": [1] * 9 + [16] * 7}
    if family == "eagle3":
        writer.add_array("eagle3.target_layers", [0, 1, 1])
        tensors |= weights({"fc": (width, 3 * width)})
    for layer in range(n_layers):
        tensors |= {f"blk.{layer}.{name}": values for name, values in block(layer).items()}
    _write(writer, tensors)
    return path
