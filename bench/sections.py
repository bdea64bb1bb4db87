"""The list of sections. To add one, write its function, add it here, and put its tables' markers in a page."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Section:
    """Measurements that are taken together and kept in one file, NAME.json.

    `function` is "module:name". The function takes a `Bench`, and returns its tables by the names that the pages'
    markers use. `minutes` is a rough cost on two cores, once the model has a profile. Unless a section
    `has_raw_tier`, its saves are compressed at once, so that its figures are those of cold entries.
    """

    name: str
    function: str
    minutes: int
    summary: str
    has_raw_tier: bool = False


# A whole run takes them in this order, so that the slowest come last.
SECTIONS = (
    Section("peers", "peers.restart:measure", 5, "a long prompt after a restart, beside the peers"),
    Section("conversations", "peers.conversations:measure", 5, "six conversations under one disk cap"),
    Section("raw_tier", "cache.raw_tier:measure", 2, "a recent prompt, beside a slot file", has_raw_tier=True),
    Section("recall", "peers.recall:measure", 4, "planted facts that are recalled exactly"),
    Section("growth", "cache.growth:measure", 3, "time and memory of `kvseq run` as the prompt grows"),
    Section("ablation", "codec.ablation:measure_steps", 4, "what each step of the codec buys"),
    Section("server", "server.latency:measure", 6, "the patched llama-server beside the unpatched one"),
    Section("traffic", "server.traffic:measure", 7, "five clients on three servers, with restarts", has_raw_tier=True),
    Section("serve_overhead", "server.proxy:measure_overhead", 12, "`kvseq serve` beside the bare llama-server"),
    Section("serve_restore", "server.proxy:measure_restore", 14, "a long prompt restored by `kvseq serve`"),
    Section("rate_rules", "codec.ablation:measure_rate_rules", 5, "what each rule of rate control buys"),
    Section("fidelity", "codec.fidelity:measure_levels", 2, "size, fidelity and speed of each level"),
    Section("texts", "codec.fidelity:measure_other_texts", 5, "the same at other lengths and on odd texts"),
    Section("turns", "cache.turns:measure", 4, "a prompt stored in turns, or restored in part", has_raw_tier=True),
    Section("automatic", "codec.automatic:measure", 6, "calibration on stored prompts", has_raw_tier=True),
    Section("stages", "codec.stages:measure", 1, "speed of the decoder's steps, beside their limits"),
    Section("lossless", "codec.lossless:measure", 2, "time and memory of `lossless` as the state grows"),
    Section("waits", "cache.waits:measure", 2, "how long the cache holds up its host"),
    Section("store", "cache.store:measure", 3, "lookup in a large store, and eviction beside LRU"),
    Section("edits", "cache.edits:measure", 3, "deltas and reuse after an edit"),
    Section("reuse", "cache.reuse:measure", 5, "KL and recall of approximate reuse as a chat goes on"),
    Section("replay", "paper.replay:measure", 4, "the size of `replay` beside xz"),
    Section("growth_8b", "codec.large_model:measure_growth", 3, "the codec at an 8B model's shape; needs 5 GiB"),
    Section("fidelity_360m", "codec.fidelity:measure_larger_model", 4, "the levels on SmolLM2-360M"),
    Section("fidelity_1700m", "codec.fidelity:measure_wide_model", 10, "the levels on SmolLM2-1.7B at Q4_K_M"),
    Section("paper", "paper.predictors:measure", 15, "the paper's predictors and claims, on SmolLM2-360M"),
    Section("agent_day", "peers.agent_day:measure", 13, "an agent's day under each cap", has_raw_tier=True),
    Section("calibration", "codec.calibration:measure", 55, "time and memory of default calibrations"),
    Section("calibration_8b", "codec.large_model:measure_calibration", 60, "a calibration's memory at an 8B shape"),
)
