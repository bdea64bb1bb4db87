"""Wrote first-identities/ with the first release, whose identities later ones spell differently.

To write it again, run `python -m golden.identities` in tests/, with that release installed.
"""

import os
import tempfile
from pathlib import Path

import tiny_models
from golden.write import forget_folder
from llama_server import serving
from support import kvseq, load, prefilled

import pykvseq

FOLDER = Path(__file__).with_name("first-identities")
PROMPT = "Stored-by-the-first-release."
OVERRIDES = {
    "tokenizer.ggml.add_bos_token": True,
    "llama.context_length": 8192,
    "general.name": "Small",
    "llama.attention.layer_norm_rms_epsilon": 2e-05,
}
SERVER_OVERRIDES = [
    "llama.attention.layer_norm_rms_epsilon=float:0.00002",
    "tokenizer.ggml.add_bos_token=bool:true",
    "general.name=str:Small",
    "llama.context_length=int:8192",
]


def long_rope(folder):
    return tiny_models.tiny(folder / "long.gguf", "llama", long_rope_after=512)


def write(scratch):
    os.environ["KVSEQ_DIR"] = str(FOLDER)
    model = tiny_models.tiny(scratch / "model.gguf", "llama")
    llm = load(model, kv_overrides=OVERRIDES)
    with pykvseq.attach(llm):
        prefilled(llm, PROMPT)
    kvseq("warm", "-m", model, "-p", PROMPT, "--rope-freq-base", 10000)
    overridden = model, "--override-kv", SERVER_OVERRIDES[0], "--override-kv", SERVER_OVERRIDES[1]
    for words in (overridden, (long_rope(scratch), "-c", 1024, "-np", 2)):
        with serving(*words) as server:
            server.http.post("/completion", json={"prompt": PROMPT, "n_predict": 1})
    for record in FOLDER.glob("store/*.rec"):
        forget_folder(record, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
