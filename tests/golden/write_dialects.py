"""Writes .kvsq files of version 2, from the states of llama.cpp's older builds.

After `make stock-servers build/llama-cpp-python-0.3.36`, run this in tests/:
PYTHONPATH=../fixtures python -m golden.write_dialects golden/dialects
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import tiny_models
import xxhash
from llama_server import serving, stock_program
from support.command import kvseq
from support.paths import BUILD, TESTS
from support.processes import python
from support.server import post

import pykvseq

PROMPT = "A-state-from-an-older-build-of-llama.cpp."


def save_from_server(build, model, path):
    flags = "-np", 2, "--slot-save-path", f"{path.parent}/"
    with serving(model, *flags, program=stock_program(build), kvseq=False) as server:
        server.complete(PROMPT, id_slot=1)
        post(server, "/slots/1?action=save", {"filename": path.name})


def save_from_python(version, model, path):
    program = "import sys, support.llama; support.llama.save_state(*sys.argv[1:])"
    folders = os.pathsep.join(map(str, [BUILD / f"llama-cpp-python-{version}", TESTS]))
    python(program, model, path, PROMPT, env={"PYTHONPATH": folders})


SOURCES = {1: (save_from_python, "0.3.36"), 2: (save_from_server, "9222"), 3: (save_from_server, "5649")}


def write(folder, scratch):
    os.environ["KVSEQ_DIR"] = str(scratch / "cache")
    folder.mkdir()
    model = tiny_models.tiny(scratch / "model.gguf", "gemma3")
    expected = {}
    for dialect, (save, build) in SOURCES.items():
        save(build, model, scratch / "state")
        packed = folder / f"{dialect}.kvsq"
        kvseq("compress", scratch / "state", "-m", model, "-o", packed)
        expected[packed.name] = xxhash.xxh3_128_hexdigest(pykvseq.decompress(packed.read_bytes(), model))
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]).absolute(), Path(scratch))
