"""Wrote first-identities/ with the first release, whose identities later ones spell differently.

To write it again, install that release, and run `PYTHONPATH=../fixtures python -m golden.identities` in tests/.
"""

import os
import tempfile
from pathlib import Path

import tiny_models
from golden.write import hide_model_folder
from llama_server import serving
from support.command import kvseq
from support.llama import load, prefilled

import pykvseq

FOLDER = Path(__file__).with_name("first-identities")
PROMPT = "Stored-by-the-first-release."

# The same four overrides, as Python and as the flags spell them. Their orders differ on purpose.
OVERRIDES = {
    "tokenizer.ggml.add_bos_token": True,
    "llama.context_length": 8192,
    "general.name": "Small",
    "llama.attention.layer_norm_rms_epsilon": 2e-05,
}
_FLAG_VALUES = [
    "llama.attention.layer_norm_rms_epsilon=float:0.00002",
    "tokenizer.ggml.add_bos_token=bool:true",
    "general.name=str:Small",
    "llama.context_length=int:8192",
]


def override_flags(count):
    """Return the flags for the first `count` overrides."""
    return [word for value in _FLAG_VALUES[:count] for word in ("--override-kv", value)]


def long_rope(folder):
    return tiny_models.tiny(folder / "long.gguf", "llama", long_rope_after=512)


def store_through_server(model, *flags):
    with serving(model, *flags) as server:
        server.http.post("/completion", json={"prompt": PROMPT, "n_predict": 1})


def write(scratch):
    os.environ["KVSEQ_DIR"] = str(FOLDER)
    model = tiny_models.tiny(scratch / "model.gguf", "llama")
    llm = load(model, kv_overrides=OVERRIDES)
    with pykvseq.attach(llm):
        prefilled(llm, PROMPT)
    kvseq("warm", "-m", model, "-p", PROMPT, "--rope-freq-base", 10000)
    store_through_server(model, *override_flags(2))
    store_through_server(long_rope(scratch), "-c", 1024, "-np", 2)
    hide_model_folder(FOLDER, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
