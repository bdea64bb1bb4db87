"""On SmolVLM, a prompt with an image keeps each level's promise. `pytest -s` prints the figures."""

import llama_cpp
import media
import numpy as np
import pytest
import smolvlm
from support.fidelity import kl, log_probabilities
from support.llama import load
from support.multimodal import chat_handler
from support.store import coded_bytes, stats
from support.texts import PROSE

import pykvseq

PROMISES = {"high": llama_cpp.GGML_TYPE_Q5_0, "compact": llama_cpp.GGML_TYPE_Q4_0}
ANSWER = (
    b" The image shows a red square and a blue bar on a white background. The text is about names in Python. A name"
    b" is bound in a block, and a block is a module, a function body or a class definition. If a name is not found,"
    b" an exception is raised. The picture has nothing to do with that text."
)


@pytest.mark.full
def test_what_follows_an_image_keeps_the_promise(tmp_path, monkeypatch):
    model, projector = smolvlm.fetch()
    mtmd = chat_handler(projector)._mtmd_cpp
    params = mtmd.mtmd_context_params_default()
    params.image_max_tokens = 64  # Otherwise the projector makes 17 tiles of any image.
    monkeypatch.setattr(mtmd, "mtmd_context_params_default", lambda: params)
    pixels = np.full((64, 64, 3), 255, np.uint8)
    pixels[8:32, 8:32] = 255, 0, 0
    pixels[44:52] = 0, 0, 255
    messages = [media.user(media.pixmap(pixels), PROSE[:3500], "Describe the image, and then the text.")]

    def predict(level=None, cache_type=llama_cpp.GGML_TYPE_F16):
        """Return the log probabilities along the answer, and how many tokens were restored."""
        types = {"type_k": cache_type, "type_v": cache_type, "flash_attn": True}
        llm = load(model, n_ctx=1536, logits_all=True, chat_handler=chat_handler(projector), **types)
        cache = pykvseq.attach(llm, level=level, hot_size=0) if level else None
        llm.create_chat_completion(messages, max_tokens=1)
        if cache:
            cache.close()
        return log_probabilities(llm, llm.tokenize(ANSWER, add_bos=False)), cache and cache.restored_tokens

    exact, _ = predict()
    for level, cache_type in PROMISES.items():
        monkeypatch.setenv("KVSEQ_DIR", str(tmp_path / level))
        predict(level)
        restored, n_restored = predict(level)
        promised = kl(exact, predict(cache_type=cache_type)[0])
        ratio = stats()["raw_bytes"] / coded_bytes()
        print(
            f"{level}: {n_restored} tokens, {ratio:.2f} times smaller, KL {kl(exact, restored):.4f} for {promised:.4f}"
        )
        assert n_restored > 900
        assert 0 < kl(exact, restored) <= promised
