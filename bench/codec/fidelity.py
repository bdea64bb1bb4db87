"""Size, fidelity and speed, measured from outside.

llama.cpp saves a prompt's state, `kvseq compress` and `kvseq decompress` run on that file, and llama.cpp gives the
KL of the result. So no figure here rests on what kvseq says of itself.
"""

from __future__ import annotations

import filecmp
from pathlib import Path

import gguf
from harness import texts
from harness.bench import Bench
from harness.commands import kvseq, seconds_to
from harness.host import N_CONTINUATION, Host, Reference
from harness.texts import Text
from quantized_cache import round_cache
from report.headline import BASELINE_OF_LEVEL, NO_PROFILE_SUFFIX
from report.results import BenchError, Row, Rows, Table, Tables, mean_row

CACHE_TYPES = ("q8_0", "q5_0", "q4_0")
LOSSY_LEVELS = tuple(BASELINE_OF_LEVEL)
# A command's first run in a cache folder also hashes the model, so the better of two runs counts.
N_TIMED_RUNS = 2

Figures = dict[str, float]


class Prompt:
    """The start of a text, prefilled once. Each method changes a copy of its state, and measures the result."""

    def __init__(self, bench: Bench, model: Path, text: Text, n_tokens: int) -> None:
        self._model = model
        self._scratch = bench.scratch
        self._state = bench.scratch / "state"
        self._host = Host(model, n_tokens + N_CONTINUATION)
        tokens = text.tokens(model)
        self._prefill_seconds = seconds_to(self._host.prefill, tokens[:n_tokens])
        self._host.save(self._state)
        self._host.load(self._state)
        self._reference = Reference(self._host, tokens, n_tokens)

    def round_to(self, cache_type: str) -> Figures:
        self._host.load(self._state)
        round_cache(self._host.llm, cache_type)
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[cache_type.upper()]]
        return {"bits per value": 8 * block_bytes / block_values} | self._reference.compare(self._host)

    def round_trip(self, level: str, cache: Path) -> Figures:
        packed = self._scratch / "state.kvsq"
        restored = self._scratch / "restored"
        compress_seconds = self._time_command(cache, "compress", self._state, "--level", level, "-o", packed)
        decompress_seconds = self._time_command(cache, "decompress", packed, "-o", restored)
        if level == "lossless" and not filecmp.cmp(self._state, restored, shallow=False):
            raise BenchError("a lossless round trip changed the state")
        self._host.load(restored)
        return {
            "bits per value": 16 * packed.stat().st_size / self._state.stat().st_size,
            **self._reference.compare(self._host),
            "prefill s": self._prefill_seconds,
            "compress s": compress_seconds,
            "decompress s": decompress_seconds,
        }

    def _time_command(self, cache: Path, *words: object) -> float:
        return min(seconds_to(kvseq, *words, "-m", self._model, "--dir", cache) for _ in range(N_TIMED_RUNS))


def summarize(samples: list[Figures]) -> Row:
    """Return the mean of one method's figures over several prompts, with its times as speed-ups over prefill."""
    means = mean_row(samples)
    if "prefill s" in means:
        prefill_seconds = means.pop("prefill s")
        means["compress speed-up"] = prefill_seconds / means.pop("compress s")
        means["decompress speed-up"] = prefill_seconds / means["decompress s"]
    return means


def _measure_methods(
    bench: Bench, model: Path, documents: list[Text], n_tokens: int, *, all_methods: bool
) -> dict[str, Row]:
    """Return each method's means: those of the lossy levels and their baselines, or with `all_methods` of every one."""
    calibrated = bench.empty_cache(model)
    uncalibrated = bench.uncalibrated_cache()
    cache_types = CACHE_TYPES if all_methods else tuple(BASELINE_OF_LEVEL.values())
    levels = ("lossless", *LOSSY_LEVELS) if all_methods else LOSSY_LEVELS
    samples = []
    for text in documents:
        prompt = Prompt(bench, model, text, n_tokens)
        sample = {cache_type: prompt.round_to(cache_type) for cache_type in cache_types}
        for level in levels:
            sample[level] = prompt.round_trip(level, calibrated)
        if all_methods:
            for level in LOSSY_LEVELS:
                sample[level + NO_PROFILE_SUFFIX] = prompt.round_trip(level, uncalibrated)
        samples.append(sample)
    return {method: summarize([sample[method] for sample in samples]) for method in samples[0]}


def _table_of_levels(bench: Bench, model: Path) -> Table:
    n_tokens = bench.size(2048, quick=160)
    documents = bench.documents()
    means = _measure_methods(bench, model, documents, n_tokens, all_methods=True)
    rows = [{"method": method} | figures for method, figures in means.items()]
    return Table(rows, model.stem, texts.names_of(documents), note=f"Prompts of {n_tokens:,} tokens.")


def measure_levels(bench: Bench) -> Tables:
    return {"fidelity": _table_of_levels(bench, bench.model)}


def measure_larger_model(bench: Bench) -> Tables:
    return {"fidelity_360m": _table_of_levels(bench, bench.larger_model)}


def measure_wide_model(bench: Bench) -> Tables:
    return {"fidelity_1700m": _table_of_levels(bench, bench.wide_model)}


def _rows_beside_baselines(bench: Bench, label: str, documents: list[Text], n_tokens: int) -> Rows:
    means = _measure_methods(bench, bench.model, documents, n_tokens, all_methods=False)
    return [
        {
            "text": label,
            "tokens": n_tokens,
            "level": level,
            "bits per value": means[level]["bits per value"],
            "KL": means[level]["KL"],
            "baseline's KL": means[baseline]["KL"],
            "compress speed-up": means[level]["compress speed-up"],
            "decompress speed-up": means[level]["decompress speed-up"],
        }
        for level, baseline in BASELINE_OF_LEVEL.items()
    ]


def measure_other_texts(bench: Bench) -> Tables:
    documents = bench.documents()
    label = "the same documents" if len(documents) > 1 else documents[0].name
    rows = _rows_beside_baselines(bench, label, documents, bench.size(256, quick=144))

    # With its continuation, the long prompt nearly fills the 8,192 tokens that SmolLM2 was trained on.
    long_documents = documents[:2]
    rows += _rows_beside_baselines(bench, texts.names_of(long_documents), long_documents, bench.size(7900, quick=200))

    for text in texts.odd_texts():
        rows += _rows_beside_baselines(bench, text.name, [text], bench.size(1024, quick=144))
    return {"texts": Table(rows, bench.model.stem, note=f"The documents are {texts.names_of(documents)}.")}
