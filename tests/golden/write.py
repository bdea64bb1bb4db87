"""Writes one of each stored format, for small models that the tests can make again.

For each new version of a format, run `PYTHONPATH=../fixtures python -m golden.write golden/N` in tests/.
The old folders stay, and must still open.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import llama_cpp
import models
import tiny_models
import xxhash
from support.command import LOSSLESS, kvseq
from support.llama import save_state
from support.records import Record, stored

import pykvseq

BODY = "".join(f"Line{number}:{'ab' * (number % 5)};" for number in range(28))

SHARED_PROMPT = f"Monday.{BODY}"
PINNED_PROMPT = "Kept-bit-for-bit,-and-pinned."
# The prompts in the cache, with their levels. In folder 1, the second is a delta of the first.
PROMPTS = {SHARED_PROMPT: "high", f"Friday.{BODY}": "high", PINNED_PROMPT: "lossless"}


def hide_model_folder(store, folder):
    """A root record remembers where its model was. Put a made-up place of the same length there."""
    made_up = b"/models".ljust(len(bytes(folder)), b"/")
    for root in stored(store, Record.ROOT):
        root.payload = root.payload.replace(bytes(folder), made_up)
        root.write()


def write(folder, scratch):
    store = folder / "cache"
    os.environ["KVSEQ_DIR"] = str(store)
    folder.mkdir()
    expected = {}

    def compress(name, model, text, *flags, **options):
        save_state(model, scratch / "state", text, **options)
        kvseq("compress", scratch / "state", "-m", model, "-o", folder / name, *flags)
        expected[name] = xxhash.xxh3_128_hexdigest(pykvseq.decompress((folder / name).read_bytes(), model))

    model = tiny_models.tiny(scratch / "model.gguf", "gemma3")
    q8_0 = llama_cpp.GGML_TYPE_Q8_0
    compress("lossless.kvsq", model, BODY[:30], *LOSSLESS)
    compress("q8_0.kvsq", model, BODY[:30], *LOSSLESS, flash_attn=True, type_k=q8_0, type_v=q8_0)
    compress("uncalibrated.kvsq", model, BODY)
    kvseq("calibrate", "-m", model, "-c", 512, "--tokens", 2048)
    compress("calibrated.kvsq", model, BODY, flash_attn=True)
    compress("replay.kvsq", model, BODY, "--level", "replay")

    for prompt, level in PROMPTS.items():
        pin = ["--pin"] if prompt == PINNED_PROMPT else []
        kvseq("warm", "-m", model, "-p", prompt, "--level", level, *pin)
    pykvseq.Store().push(folder / "shared", model=model, prompt=SHARED_PROMPT)

    # The topk predictor needs a model that can rewind.
    plain_model = tiny_models.tiny(scratch / "rewinds.gguf", "llama")
    kvseq("calibrate", "-m", plain_model, "-c", 512, "--tokens", 2048)
    compress("topk.kvsq", plain_model, BODY[:60], "--predictor", "topk")

    # Only a model with this many weights has a profile with both a memory and direct values.
    larger_model = tiny_models.tiny(scratch / "larger.gguf", "gemma3", vocabulary_from=models.fetch())
    kvseq("calibrate", "-m", larger_model, "-c", 512, "--tokens", 2048)
    compress("memory.kvsq", larger_model, BODY[:120], flash_attn=True)

    stats = pykvseq.Store().stats()
    expected["stats"] = {name: stats[name] for name in ("chunks", "tokens", "hits", "misses")}
    hide_model_folder(store, scratch)
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]).absolute(), Path(scratch))
