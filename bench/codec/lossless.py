"""How the time and the memory of `compress --level lossless` and `decompress` grow with the tokens.

The states are SmolLM2's for 512 tokens of prose, repeated. Each chunk is coded alone, so repeats gain nothing.
Times are the least of several runs. Memory is the whole process's peak, in raw states.
"""

from __future__ import annotations

import argparse
import filecmp
import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp
import models
import numpy as np
from common import COMMAND, PROSE, Rows, print_table

SAMPLE_TOKENS = 512
# Through a small process of its own: a child's peak starts at its parent's size.
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print([time.perf_counter() - began, used.ru_utime + used.ru_stime, peak])
"""


def save_sample(model: Path, path: Path, transposed: bool) -> None:
    llm = llama_cpp.Llama(str(model), n_ctx=SAMPLE_TOKENS, flash_attn=not transposed, verbose=False)
    tokens = llm.tokenize(PROSE.encode())[:SAMPLE_TOKENS]
    llm.eval(tokens)
    array = (llama_cpp.llama_token * len(tokens))(*tokens)
    assert llama_cpp.llama_state_seq_save_file(llm.ctx, bytes(path), 0, array, len(tokens))


def lengthen(sample: Path, path: Path, n_tokens: int) -> None:
    """Repeat a sequence file's tokens and KV. docs/format.md has the layout."""
    repeated = np.arange(n_tokens) % SAMPLE_TOKENS
    with sample.open("rb") as source, path.open("wb") as out:

        def repeat(n_channels: int, size: int) -> None:
            items = np.frombuffer(source.read(n_channels * SAMPLE_TOKENS * size), f"V{size}")
            out.write(items.reshape(n_channels, SAMPLE_TOKENS)[:, repeated].tobytes())

        out.write(source.read(12)[:8] + struct.pack("<I", n_tokens))
        repeat(1, 4)
        assert struct.unpack("<II", source.read(8)) == (1, SAMPLE_TOKENS)
        source.seek(12 * SAMPLE_TOKENS, os.SEEK_CUR)
        out.write(struct.pack("<II", 1, n_tokens))
        out.writelines(struct.pack("<iIi", position, 1, 0) for position in range(n_tokens))
        out.write(header := source.read(16))
        transposed, n_layers = struct.unpack_from("<II", header)
        for tensor in range(2 * n_layers):
            out.write(header := source.read(12))
            _, size, width = struct.unpack("<iII", header)
            repeat(width if transposed and tensor >= n_layers else 1, size)


def measure(flags: argparse.Namespace, model: Path, state: Path) -> dict[str, float | bool]:
    packed, restored, size = state.with_suffix(".kvsq"), state.with_suffix(".restored"), state.stat().st_size
    commands = {"compress": [state, "-o", packed, "--level", "lossless"], "decompress": [packed, "-o", restored]}
    row: dict[str, float | bool] = {"raw MB": size / 1e6}
    for name, words in commands.items():
        command = [flags.command, name, *words, "-m", model, "-t", flags.threads]
        program = [sys.executable, "-S", "-c", MEASURE, *map(str, command)]
        wall, cpu, peak = zip(*(json.loads(subprocess.check_output(program)) for _ in range(flags.runs)), strict=True)
        row |= {f"{name} s": min(wall), f"{name} CPU s": min(cpu), f"{name} memory": max(peak) / size}
    return row | {"bits per value": 16 * packed.stat().st_size / size, "exact": filecmp.cmp(state, restored, False)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=3300, help="of the shorter state; default: %(default)s")
    parser.add_argument("--runs", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="default: one for each core")
    parser.add_argument("--command", type=Path, default=COMMAND, help="another build of kvseq to measure")
    flags, model = parser.parse_args(), models.fetch()
    with tempfile.TemporaryDirectory() as name:
        os.environ["KVSEQ_DIR"] = name
        sample, state = Path(name) / "sample.bin", Path(name) / "state.bin"
        for transposed in (False, True):
            save_sample(model, sample, transposed)
            rows: Rows = []
            for n_tokens in (flags.tokens, 10 * flags.tokens):
                lengthen(sample, state, n_tokens)
                rows.append({"tokens": n_tokens} | measure(flags, model, state))
            ratios = {key: rows[1][key] / rows[0][key] if key.endswith(" s") else None for key in rows[0]}
            print(f"\n{'Without flash attention, so V is transposed' if transposed else 'With flash attention'}:\n")
            print_table([*rows, ratios | {"tokens": "ratio"}])


if __name__ == "__main__":
    main()
