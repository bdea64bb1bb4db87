"""Writes one of each stored format, for tiny models that the tests can make again.

For each new version of a format, run `python -m golden.write golden/N` in tests/. The old folders stay, and must open.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import tiny_models
import xxhash
from support import kvseq, save_state

import pykvseq

BODY = "".join(f"Line{number}:{'ab' * (number % 5)};" for number in range(28))
# Each is stored in the cache, with those flags. In folder 1, the second is a delta of the first.
PROMPTS = {
    f"Monday.{BODY}": [],
    f"Friday.{BODY}": [],
    "Kept-bit-for-bit,-and-pinned.": ["--level", "lossless", "--pin"],
}


def forget_folder(record, scratch):
    """A root remembers where its model was. Put a made-up place of the same length there, and mend the checksums."""
    content = bytearray(record.read_bytes().replace(bytes(scratch), b"/models".ljust(len(bytes(scratch)), b"/")))
    end = 20 + int.from_bytes(content[8:12], "little")
    content[end - 8 : end] = xxhash.xxh3_64_intdigest(content[end:]).to_bytes(8, "little")
    content[12:20] = xxhash.xxh3_64_intdigest(content[20:end]).to_bytes(8, "little")
    record.write_bytes(content)


def write(folder, scratch):
    os.environ["KVSEQ_DIR"] = str(folder / "cache")
    model, state, expected = tiny_models.tiny(scratch / "model.gguf", "gemma3"), scratch / "state", {}

    def compress(name, text, *flags, **options):
        save_state(model, state, text, **options)
        kvseq("compress", state, "-m", model, "-o", folder / name, *flags)
        expected[name] = xxhash.xxh3_128_hexdigest(pykvseq.decompress((folder / name).read_bytes(), model))

    folder.mkdir()
    compress("lossless.kvsq", BODY[:30], "--level", "lossless")
    compress("q8_0.kvsq", BODY[:30], "--level", "lossless", flash_attn=True, type_k=8, type_v=8)
    compress("uncalibrated.kvsq", BODY)
    kvseq("calibrate", "-m", model, "-c", 512, "--tokens", 2048)
    compress("calibrated.kvsq", BODY, flash_attn=True)
    compress("replay.kvsq", BODY, "--level", "replay")
    for prompt, flags in PROMPTS.items():
        kvseq("warm", "-m", model, "-p", prompt, *flags)
    pykvseq.Store().push(folder / "shared", model=model, prompt=next(iter(PROMPTS)))
    model = tiny_models.tiny(scratch / "rewinds.gguf", "llama")
    kvseq("calibrate", "-m", model, "-c", 512, "--tokens", 2048)
    compress("topk.kvsq", BODY[:60], "--predictor", "topk")
    expected["stats"] = {name: pykvseq.Store().stats()[name] for name in ("chunks", "tokens", "hits", "misses")}
    for record in folder.glob("cache/store/*.rec"):
        forget_folder(record, scratch)
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]).absolute(), Path(scratch))
