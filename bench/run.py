"""`make bench`: speed and memory, as ratios within one run. It uses the profile in KVSEQ_DIR, if there is one."""

from __future__ import annotations

import ctypes
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llama_cpp
from common import COMMAND, ROOT, Rows, empty_cache, kvseq, native, print_tables, write_prose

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
    def __init__(self, model: Path, scratch: Path) -> None:
        self.model, self.scratch = model, scratch
        self.profiles = Path(kvseq("cache", "stats")["directory"]) / "profiles"

    def kinds(self) -> list[tuple[str, bool]]:
        return [("no profile", False), *([("profile", True)] if list(self.profiles.glob("*.gguf")) else [])]

    def run(self, prompt: Path, *flags: object) -> tuple[float, int]:
        """Return the seconds to the first token, and the process's peak memory in bytes."""
        words = [COMMAND, "run", "-m", self.model, "-f", prompt, "-n", 1, "--json", *flags]
        process = subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert process.stdout
        seconds = json.load(process.stdout)["first_token_seconds"]
        return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def first_token(self) -> Rows:
        """Time to the first token of 2,048, the best of three"""
        prompt, rows = write_prose(self.scratch / "prompt.txt", self.model, 2048), []
        for name, calibrated in self.kinds():
            trials = []
            for _ in range(3):
                flags = "--dir", empty_cache(self.scratch, calibrated)
                trials.append([self.run(prompt, *more)[0] for more in (["--no-cache"], flags, flags)])
            plain, miss, hit = map(min, zip(*trials, strict=True))
            rows.append(
                {
                    "cache": name,
                    "uncached s": plain,
                    "miss s": miss,
                    "hit s": hit,
                    "miss ratio": miss / plain,
                    "speed-up": plain / hit,
                }
            )
        return rows

    def memory(self) -> Rows:
        """Peak memory beyond an uncached run and the profile, in raw states"""
        name, calibrated = self.kinds()[-1]
        rows = []
        for n_tokens in (2048, 7900):
            prompt, folder = (
                write_prose(self.scratch / "prompt.txt", self.model, n_tokens),
                empty_cache(self.scratch, calibrated),
            )
            plain, saving, restoring = (
                self.run(prompt, *flags)[1] for flags in (["--no-cache"], ["--dir", folder], ["--dir", folder])
            )
            raw = kvseq("cache", "stats", "--dir", folder)["raw_bytes"]
            base = plain + max(
                (
                    path.stat().st_size
                    for path in folder.glob("profiles/*.gguf")
                    if path.stat().st_size < self.model.stat().st_size / 10
                ),
                default=0,
            )
            rows.append(
                {"cache": name, "tokens": n_tokens, "save": (saving - base) / raw, "restore": (restoring - base) / raw}
            )
        return rows

    def entropy(self) -> Rows:
        """rANS decoding of real residuals, on one thread"""
        llm = llama_cpp.Llama(str(self.model), n_ctx=2304, verbose=False, flash_attn=True)
        llm.eval(llm.tokenize(write_prose(self.scratch / "prompt.txt", self.model, 2048).read_bytes()))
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
        fit, test = self.scratch / "fit.txt", write_prose(self.scratch / "test.txt", self.model, 4500)
        fit.write_text(
            inspect.getsource(json.encoder) + (ROOT / "docs" / "format.md").read_text() + inspect.getsource(tempfile)
        )
        return native("ablation", self.model, fit, test)


if __name__ == "__main__":
    print_tables(__doc__, Bench, ["first_token", "memory", "entropy", "kernels", "lookup", "eviction", "ablation"])
