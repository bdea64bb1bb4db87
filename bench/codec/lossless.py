"""How the time and the memory of `compress --level lossless` and `decompress` grow with the tokens.

The states repeat a short real one. Each chunk is coded alone, so the repeats gain nothing.
"""

from __future__ import annotations

import filecmp
import os
import struct
from pathlib import Path

import numpy as np
from harness.bench import Bench
from harness.commands import COMMAND, run_measured
from harness.host import Host
from report.results import BenchError, Row, Tables

# The parts of llama.cpp's sequence file, which docs/format.md describes.
FILE_HEADER = struct.Struct("<III")  # magic number, version, tokens
CELLS_HEADER = struct.Struct("<II")  # streams, cells
CELL = struct.Struct("<iIi")  # position, sequences, sequence id
LAYERS_HEADER = struct.Struct("<II8x")  # whether V is transposed, layers
TENSOR_HEADER = struct.Struct("<iII")  # type, bytes of a row or of a transposed element, channels if transposed
TOKEN_BYTES = 4


def _lengthen(sample: Path, path: Path, n_tokens: int) -> None:
    """Write a sequence file that repeats the tokens and the KV of `sample` up to `n_tokens`."""
    with sample.open("rb") as source, path.open("wb") as target:
        magic, version, n_sample = FILE_HEADER.unpack(source.read(FILE_HEADER.size))
        sample_positions = np.arange(n_tokens) % n_sample

        def copy_repeated(item_bytes: int, n_arrays: int = 1) -> None:
            """Copy arrays that have an item for each token."""
            items = np.frombuffer(source.read(n_arrays * n_sample * item_bytes), f"V{item_bytes}")
            target.write(items.reshape(n_arrays, n_sample)[:, sample_positions].tobytes())

        def copy_header(header: struct.Struct) -> tuple[int, ...]:
            content = source.read(header.size)
            target.write(content)
            return header.unpack(content)

        target.write(FILE_HEADER.pack(magic, version, n_tokens))
        copy_repeated(TOKEN_BYTES)

        if CELLS_HEADER.unpack(source.read(CELLS_HEADER.size)) != (1, n_sample):
            raise BenchError("this section needs a model with a plain attention cache")
        source.seek(CELL.size * n_sample, os.SEEK_CUR)
        target.write(CELLS_HEADER.pack(1, n_tokens))
        target.writelines(CELL.pack(position, 1, 0) for position in range(n_tokens))

        is_v_transposed, n_layers = copy_header(LAYERS_HEADER)
        for _ in range(n_layers):
            _, k_row_bytes, _ = copy_header(TENSOR_HEADER)
            copy_repeated(k_row_bytes)
        for _ in range(n_layers):
            _, v_item_bytes, n_channels = copy_header(TENSOR_HEADER)
            copy_repeated(v_item_bytes, n_arrays=n_channels if is_v_transposed else 1)


def _measure_round_trip(bench: Bench, state: Path) -> Row:
    packed = state.with_suffix(".kvsq")
    restored = state.with_suffix(".restored")
    raw_bytes = state.stat().st_size
    shared_flags = ["-m", bench.model, "--dir", bench.uncalibrated_cache()]
    commands = {"compress": [state, "-o", packed, "--level", "lossless"], "decompress": [packed, "-o", restored]}
    costs = {}
    for name, words in commands.items():
        runs = [run_measured(COMMAND, name, *words, *shared_flags) for _ in range(bench.size(2, quick=1))]
        costs[f"{name} s"] = min(run.seconds for run in runs)
        costs[f"{name} CPU s"] = min(run.cpu_seconds for run in runs)
        costs[f"memory to {name}"] = max(run.peak_bytes for run in runs) / raw_bytes
    if not filecmp.cmp(state, restored, shallow=False):
        raise BenchError("a lossless round trip changed the state")
    return {"raw MB": raw_bytes / 1e6, "bits per value": 16 * packed.stat().st_size / raw_bytes} | costs


def measure(bench: Bench) -> Tables:
    n_sample = bench.size(512, quick=64)
    sample = bench.scratch / "sample.bin"
    state = bench.scratch / "state.bin"
    rows = []
    for flash_attention in (True, False):
        host = Host(bench.model, n_sample, flash_attention=flash_attention)
        host.prefill(bench.tokens(n_sample)[:n_sample])
        host.save(sample)
        host.close()
        for n_tokens in bench.size([3300, 33_000], quick=[200]):
            _lengthen(sample, state, n_tokens)
            rows.append({"flash attention": flash_attention, "tokens": n_tokens} | _measure_round_trip(bench, state))
    return {"lossless": bench.table(rows)}
