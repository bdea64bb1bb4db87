"""`make bench`: the codec's stages and the store, as ratios within one run, with any profile in KVSEQ_DIR."""

from __future__ import annotations

import ctypes
import inspect
import json
import tempfile
import time
from pathlib import Path

import llama_cpp
from common import ROOT, Rows, empty_cache, kvseq, native, print_tables, write_prose

import pykvseq


def ggml_rate(kind: int) -> float:
    """Return GMAC/s of ggml's own product on one thread, at the size that `kvseq-bench kernels` uses."""

    class Params(ctypes.Structure):
        _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))

    def call(name: str, *arguments: object) -> ctypes.c_void_p:
        function = getattr(llama_cpp.llama_cpp._lib, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    size, rows = ctypes.c_int64(512), ctypes.c_int64(64)
    context = call("init", Params(1 << 26, None, False))
    operands = [call("set_zero", call("new_tensor_2d", context, t, size, n)) for t, n in ((kind, size), (0, rows))]
    graph = call("new_graph", context)
    call("build_forward_expand", graph, call("mul_mat", context, *operands))
    seconds = []
    for _ in range(200):
        began = time.perf_counter()
        call("graph_compute_with_ctx", context, graph, 1)
        seconds.append(time.perf_counter() - began)
    call("free", context)
    return size.value**2 * rows.value / 1e9 / min(seconds)


class Bench:
    def __init__(self, model: Path, text: str, scratch: Path, _out: Path) -> None:
        self.model, self.text, self.scratch = model, text, scratch
        self.profiles = Path(kvseq("cache", "stats")["directory"]) / "profiles"

    def kinds(self) -> list[tuple[str, bool]]:
        return [("no profile", False), *([("profile", True)] if list(self.profiles.glob("*.gguf")) else [])]

    def entropy(self) -> Rows:
        """rANS decoding of real residuals, on one thread"""
        llm = llama_cpp.Llama(str(self.model), n_ctx=2304, verbose=False, flash_attn=True)
        llm.eval(llm.tokenize(write_prose(self.scratch / "prompt.txt", self.model, 2048, self.text).read_bytes()))
        state, packed, rows = bytes(llm.save_state().llama_state), self.scratch / "state.kvsq", []
        for name, calibrated in self.kinds():
            for level in ("high", "compact"):
                packed.write_bytes(
                    pykvseq.compress(state, self.model, level, directory=empty_cache(self.scratch, calibrated))
                )
                rows.append({"residuals": f"{level}, {name}"} | native("entropy", packed)[0])
        return rows

    def kernels(self) -> Rows:
        """The codec's kernels beside their limits, on one thread"""
        kinds = {"F32": llama_cpp.GGML_TYPE_F32, "Q8_0": llama_cpp.GGML_TYPE_Q8_0}
        limits = [
            {"kernel": f"ggml's {name} product", "rate": ggml_rate(kind), "unit": "GMAC/s"}
            for name, kind in kinds.items()
        ]
        return native("kernels") + limits

    def lookup(self) -> Rows:
        """Lookup of an 8-chunk prompt as the store grows"""
        return native("lookup")

    def eviction(self) -> Rows:
        """Prompt tokens reused over a synthetic trace"""
        return native("eviction")

    def ablation(self) -> Rows:
        """What each step of the codec buys, at the `high` step: fitted on code and prose, measured on other prose"""
        if len(self.kinds()) == 1:
            print("This needs a profile.")
            return []
        fit, test = self.scratch / "fit.txt", write_prose(self.scratch / "test.txt", self.model, 4500, self.text)
        fit.write_text(
            inspect.getsource(json.encoder) + (ROOT / "docs" / "format.md").read_text() + inspect.getsource(tempfile)
        )
        return native("ablation", self.model, fit, test)


if __name__ == "__main__":
    print_tables(__doc__, Bench, ["entropy", "kernels", "lookup", "eviction", "ablation"])
