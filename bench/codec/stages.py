"""The speed of the codec's stages on one thread, beside what limits them. native/stages.cpp measures kvseq's own."""

from __future__ import annotations

import ctypes
from pathlib import Path

import llama_cpp
from harness.bench import Bench
from harness.commands import kvseq, native_bench, seconds_to
from harness.host import Host
from report.headline import NO_PROFILE_SUFFIX
from report.results import Rows, Table, Tables

# These are the sizes of the products that native/stages.cpp times.
N_ROWS = 64
N_CHANNELS = 512
GGML_ARENA_BYTES = 64 << 20


class _GgmlInitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


def _ggml(name: str, *arguments: object) -> ctypes.c_void_p:
    """Call a function of ggml's that llama-cpp-python does not bind."""
    function = getattr(llama_cpp.llama_cpp._lib, f"ggml_{name}")
    function.restype = ctypes.c_void_p
    return ctypes.c_void_p(function(*arguments))


def _ggml_product_rate(weight_type: int, n_runs: int) -> float:
    """Return the GMAC/s of ggml's own matrix product."""
    context = _ggml("init", _GgmlInitParams(mem_size=GGML_ARENA_BYTES, mem_buffer=None, no_alloc=False))

    def zeros(ggml_type: int, n_rows: int) -> ctypes.c_void_p:
        tensor = _ggml("new_tensor_2d", context, ggml_type, ctypes.c_int64(N_CHANNELS), ctypes.c_int64(n_rows))
        return _ggml("set_zero", tensor)

    product = _ggml("mul_mat", context, zeros(weight_type, N_CHANNELS), zeros(llama_cpp.GGML_TYPE_F32, N_ROWS))
    graph = _ggml("new_graph", context)
    _ggml("build_forward_expand", graph, product)
    n_threads = 1
    seconds = min(seconds_to(_ggml, "graph_compute_with_ctx", context, graph, n_threads) for _ in range(n_runs))
    _ggml("free", context)
    return N_ROWS * N_CHANNELS**2 / 1e9 / seconds


def _measure_kernels(bench: Bench) -> Rows:
    rows = native_bench("kernels")
    for name, weight_type in (("F32", llama_cpp.GGML_TYPE_F32), ("Q8_0", llama_cpp.GGML_TYPE_Q8_0)):
        rate = _ggml_product_rate(weight_type, n_runs=bench.size(200, quick=2))
        rows.append({"kernel": f"ggml's {name} product", "rate": rate, "unit": "GMAC/s"})
    return rows


def _save_state(bench: Bench) -> Path:
    n_tokens = bench.size(2048, quick=128)
    state = bench.scratch / "state"
    host = Host(bench.model, n_tokens)
    host.prefill(bench.tokens(n_tokens)[:n_tokens])
    host.save(state)
    host.close()
    return state


def _measure_decoder(bench: Bench, state: Path, kernels: Rows) -> Rows:
    """Time each step, beside the best product's time for its multiply-adds, or memcpy's for its output."""
    macs_per_second = 1e9 * max(row["rate"] for row in kernels if row["unit"] == "GMAC/s")
    bytes_per_second = 1e9 * max(row["rate"] for row in kernels if row["unit"] == "GB/s")
    packed = bench.scratch / "state.kvsq"
    cache = bench.empty_cache()
    kvseq("compress", state, "-m", bench.model, "--dir", cache, "-o", packed)
    return [
        {
            "step": step["step"],
            "time ms": 1e3 * step["seconds"],
            "limit ms": 1e3 * (step["MACs"] / macs_per_second + step["bytes"] / bytes_per_second),
            "limited by": "the best product" if step["MACs"] else "memcpy",
        }
        for step in native_bench("decoder", packed, cache=cache)
    ]


def _measure_entropy_coder(bench: Bench, state: Path) -> Rows:
    packed = bench.scratch / "state.kvsq"
    rows = []
    for suffix, cache in ((NO_PROFILE_SUFFIX, bench.uncalibrated_cache()), ("", bench.empty_cache())):
        for level in ("high", "compact"):
            kvseq("compress", state, "-m", bench.model, "--dir", cache, "--level", level, "-o", packed)
            (figures,) = native_bench("entropy", packed)
            rows.append({"residuals": level + suffix} | figures)
    return rows


def measure(bench: Bench) -> Tables:
    state = _save_state(bench)
    kernels = _measure_kernels(bench)
    return {
        "decoder": bench.table(_measure_decoder(bench, state, kernels)),
        "entropy": bench.table(_measure_entropy_coder(bench, state)),
        "kernels": Table(kernels),
    }
