"""One long prompt after a restart: each peer's bytes, fidelity and time to the first token."""

from __future__ import annotations

import shutil
import statistics
from dataclasses import dataclass

from harness.bench import Bench
from harness.commands import native_bench, seconds_to
from harness.host import N_CONTINUATION, N_NEXT, Host, Reference
from report.results import BenchError, Row, Tables

from peers import hosts

NO_CAP = 1 << 40
TURBOQUANT_BITS = (4, 3, 2)
# A hit evaluates the prompt's last token, which llama.cpp may count both as prompt and as generation.
MAX_EVALUATED_BY_A_HIT = 2
# These peers store an f16 state as it is, so they can be given the one that was prefilled for the reference.
PEERS_OF_ANY_F16_STATE = (hosts.RAW_FILE, hosts.ZSTD_FILE, hosts.DISK_CACHE)


@dataclass(frozen=True)
class Result:
    n_bytes: float
    kl: float
    first_token_seconds: float | None


class Trial:
    """One prompt, which is prefilled once for the reference and then stored by each peer."""

    def __init__(self, bench: Bench, tokens: list[int], n_prompt: int) -> None:
        self._bench = bench
        self._prompt = tokens[:n_prompt]
        self._n_ctx = n_prompt + N_CONTINUATION
        self._state = bench.scratch / "state"
        self._plain = Host(bench.model, self._n_ctx)
        self._prefill_seconds = seconds_to(self._plain.ask, self._prompt)
        self._plain.save(self._state)
        self._reference = Reference(self._plain, tokens, n_prompt)

    def measure_all(self) -> dict[str, Result]:
        results = {hosts.NO_CACHE: Result(n_bytes=0, kl=0, first_token_seconds=self._prefill_seconds)}
        for peer in hosts.PEERS:
            if peer != hosts.NO_CACHE:
                results[peer] = self._measure_peer(peer)
        for bits in TURBOQUANT_BITS:
            results[f"TurboQuant {bits}"] = self._measure_turboquant(bits)
        return results

    def _measure_peer(self, peer: str) -> Result:
        folder = self._bench.empty_cache()
        host = hosts.start(peer, self._bench.model, self._n_ctx, folder, NO_CAP)
        if peer in PEERS_OF_ANY_F16_STATE:
            host.load(self._state)
        host.ask(self._prompt)
        host.persist("only")

        seconds = []
        for _ in range(self._bench.size(3, quick=1)):
            host.close()
            host = hosts.start(peer, self._bench.model, self._n_ctx, folder, NO_CAP)
            seconds.append(seconds_to(host.ask, self._prompt))
            if host.n_evaluated() > MAX_EVALUATED_BY_A_HIT:
                raise BenchError(f"{peer} evaluated {host.n_evaluated()} tokens of a prompt that it had stored")
            host.persist("only")  # LlamaDiskCache removes an entry when it reads it.

        n_bytes = sum(file.size for file in hosts.files_in(folder).values())
        kl = self._reference.compare(host)["KL"]
        host.close()
        shutil.rmtree(folder)
        return Result(n_bytes, kl, min(seconds))

    def _measure_turboquant(self, bits: int) -> Result:
        """TurboQuant only rounds a state here, and stores nothing, so it has no time."""
        rounded = self._bench.scratch / "rounded"
        (report,) = native_bench("turboquant", self._bench.model, self._state, rounded, bits)
        self._plain.load(rounded)
        return Result(report["bytes"], self._reference.compare(self._plain)["KL"], first_token_seconds=None)


def _mean(results: list[Result]) -> Result:
    seconds = [result.first_token_seconds for result in results if result.first_token_seconds is not None]
    return Result(
        n_bytes=statistics.fmean(result.n_bytes for result in results),
        kl=statistics.fmean(result.kl for result in results),
        first_token_seconds=statistics.fmean(seconds) if seconds else None,
    )


def _break_even_speed(result: Result, raw: Result) -> float | None:
    """Return the disk speed, in MB/s, at which reading the bytes saved takes as long as the time added."""
    if result.first_token_seconds is None or raw.first_token_seconds is None:
        return None
    added_seconds = result.first_token_seconds - raw.first_token_seconds
    saved_bytes = raw.n_bytes - result.n_bytes
    if added_seconds <= 0 or saved_bytes <= 0:
        return None
    return saved_bytes / 1e6 / added_seconds


def _row(peer: str, result: Result, raw: Result) -> Row:
    return {
        "peer": peer,
        "MB": result.n_bytes / 1e6,
        "bits per value": 16 * result.n_bytes / raw.n_bytes,
        "KL": result.kl,
        "first token s": result.first_token_seconds,
        "beats a raw file below MB/s": _break_even_speed(result, raw) if peer in hosts.LEVEL_OF_PEER else None,
    }


def measure(bench: Bench) -> Tables:
    n_prompt = bench.size(2048, quick=256)
    n_per_trial = n_prompt + N_NEXT
    tokens = bench.tokens(n_per_trial)
    n_trials = min(bench.size(3, quick=1), len(tokens) // n_per_trial)
    trials = [Trial(bench, tokens[number * n_per_trial :], n_prompt).measure_all() for number in range(n_trials)]
    means = {peer: _mean([trial[peer] for trial in trials]) for peer in trials[0]}
    rows = [_row(peer, mean, means[hosts.RAW_FILE]) for peer, mean in means.items()]
    return {"peers": bench.table(rows, note=f"The mean of {n_trials} prompts of {n_prompt:,} tokens.")}
