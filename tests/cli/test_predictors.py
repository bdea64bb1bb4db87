"""The `replay` level and the `draft` and `topk` predictors, which run a model to decode, give the state back."""

import ctypes
import lzma
import shutil
from pathlib import Path

import llama_cpp
import pytest
from llama_server import serving
from support.command import USAGE_ERROR, kvseq, refusal, report, restored
from support.fidelity import kl, log_probabilities
from support.llama import load, save_sequence_file, save_state, token_array
from support.store import record_bytes
from support.texts import PROSE

import pykvseq

VALUES_PER_TOKEN = 11520  # of SmolLM2-135M


class SavedState:
    """A sequence file of the real model, at `path`."""

    N_TOKENS = 200

    def __init__(self, model, text, path):
        self.path = path
        self._llm = load(model, n_ctx=512, logits_all=True)
        tokens = self._llm.tokenize(text(self.N_TOKENS + 80).encode())
        self._tail = tokens[self.N_TOKENS :]
        self._llm.eval(tokens[: self.N_TOKENS])
        save_sequence_file(self._llm, path, tokens[: self.N_TOKENS])
        self._reference = log_probabilities(self._llm, self._tail)

    def kl_of(self, other_file):
        """Return the KL of the predictions after another sequence file of these tokens."""
        room = token_array([0] * self.N_TOKENS)
        n_read = ctypes.byref(ctypes.c_size_t())
        assert llama_cpp.llama_state_seq_load_file(self._llm.ctx, bytes(other_file), 0, room, len(room), n_read)
        self._llm.n_tokens = self.N_TOKENS
        return kl(self._reference, log_probabilities(self._llm, self._tail))


class RoundTrip:
    """Compresses a state's file to `packed`, of `size` bytes, and decompresses that to `restored`."""

    def __init__(self, state, model, *compress_flags, decompress_flags=()):
        self.packed = state.with_suffix(".kvsq")
        self.restored = state.with_suffix(".back")
        kvseq("compress", state, "-m", model, "-o", self.packed, *compress_flags)
        self.size = self.packed.stat().st_size
        self.decompress_words = "decompress", self.packed, "-m", model, "-o", self.restored
        self.warnings = kvseq(*self.decompress_words, *decompress_flags).stderr


@pytest.fixture
def saved(model, text, tmp_path):
    return SavedState(model, text, tmp_path / "state")


def test_replay_keeps_the_tokens_alone(saved, model):
    trip = RoundTrip(saved.path, model, "--level", "replay")
    assert trip.size < 500
    assert saved.kl_of(trip.restored) < 0.005
    assert "RoPE flags" in refusal(*trip.decompress_words, "--rope-freq-base", 7)


def test_replay_beats_xz(tiny, tmp_path):
    prose = PROSE[:30000]
    state = tmp_path / "state"
    llm = save_state(tiny(), state, prose, n_ctx=8192)
    trip = RoundTrip(state, tiny(), "--level", "replay")
    assert trip.size < len(lzma.compress(prose.encode(), preset=9))
    header_and_tokens = state.read_bytes()[: 12 + 4 * llm.n_tokens]
    assert trip.restored.read_bytes().startswith(header_and_tokens)
    with pytest.raises(pykvseq.FormatError, match="lacks its tokens"):
        pykvseq.compress(llm.save_state().llama_state, tiny(), "replay")


def test_a_replay_cache_prefills_but_takes_better_entries(any_model, text):
    for _ in range(2):
        assert restored(any_model, text(100), "--level", "replay") == 0
    assert [(entry["level"], entry["tokens"]) for entry in report("cache", "list")["entries"]] == [("replay", 100)]
    assert restored(any_model, text(60)) == 0
    assert restored(any_model, text(100), "--level", "replay") == 60


@pytest.mark.full
def test_topk(profile, saved, model, requantized):
    linear_size = RoundTrip(saved.path, model).size
    trip = RoundTrip(saved.path, model, "--predictor", "topk", "-k", 2)
    assert trip.warnings == ""
    assert report("inspect", trip.packed)["predictor"] == "topk"
    assert trip.size < 0.9 * linear_size
    assert saved.kl_of(trip.restored) < 0.008

    with_draft_model = "-md", requantized
    trip = RoundTrip(
        saved.path, model, "--predictor", "topk", "-k", 1, *with_draft_model, decompress_flags=with_draft_model
    )
    assert trip.warnings == ""
    assert trip.size < linear_size
    assert "slower than prefill" in kvseq("compress", "--help").stdout


@pytest.fixture(scope="module")
def draft_calibration(tiny, once):
    """The report of a calibration of `tiny()` with a draft model, whose path is added as "draft_model".

    The draft model has the same weights under another digest, so it predicts the target perfectly.
    """

    def calibrate(folder):
        draft_model = folder / "draft.gguf"
        draft_model.write_bytes(tiny().read_bytes() + bytes(32))
        flags = "-c", 512, "--tokens", 2048, "--dir", folder
        return report("calibrate", "-m", tiny(), "-md", draft_model, *flags) | {"draft_model": draft_model}

    return once("draft-calibration", calibrate)


@pytest.fixture
def draft_model(draft_calibration, store):
    """The path of that draft model, with both profiles installed in this test's cache."""
    shutil.copytree(Path(draft_calibration["profile"]).parent, store / "profiles")
    return Path(draft_calibration["draft_model"])


def test_calibrating_with_a_draft_makes_both_profiles(tiny, draft_model, draft_calibration, text, tmp_path):
    assert "no profile" not in kvseq("run", "-m", tiny(), "-p", text(100), "-n", 1).stderr
    state = tmp_path / "state"
    save_state(tiny(), state, text(100), flash_attn=True)

    def profile_used(*flags):
        kvseq("compress", state, "-m", tiny(), "-o", tmp_path / "packed", *flags)
        return report("inspect", tmp_path / "packed")["profile"]

    assert profile_used() in draft_calibration["linear"]["profile"]
    assert profile_used("-md", draft_model, "--predictor", "draft") in draft_calibration["profile"]


@pytest.mark.full
def test_a_model_is_its_own_best_draft(tiny, draft_model, text, tmp_path):
    state = tmp_path / "state"
    save_state(tiny(), state, text(300), flash_attn=True)
    trip = RoundTrip(state, tiny(), "-md", draft_model, "--predictor", "draft", decompress_flags=["-md", draft_model])
    assert trip.warnings == ""
    assert trip.size < 0.8 * RoundTrip(state, tiny()).size


@pytest.mark.full
@pytest.mark.parametrize("front_end", ["command", "server"])
def test_a_cache_codes_the_target_against_the_stored_draft(tiny, draft_model, text, store, front_end):
    model = tiny()

    def ask(prompt, predictor):
        if front_end == "command":
            return restored(model, prompt, "-md", draft_model, "--predictor", predictor)
        flags = "-md", draft_model, "--spec-type", "draft-simple", "--kvseq-predictor", predictor
        with serving(model, *flags) as server:
            return server.complete(prompt)["cache_n"]

    def bytes_for_three_turns(predictor):
        kvseq("cache", "purge")
        assert [ask(text(count), predictor) for count in (200, 430, 700)] == [0, 200, 430]
        return record_bytes(store)

    assert bytes_for_three_turns("linear") > bytes_for_three_turns("draft")

    # A host without the draft model restores from those entries. The second prompt ends inside a chunk of each model.
    llm = load(model, logits_all=True)
    tokens = llm.tokenize(text(700).encode())
    for count in (650, 300):
        llm.reset()
        llm.eval(tokens[:count])
        reference = log_probabilities(llm, tokens[:40])
        with pykvseq.attach(llm) as cache:
            next(llm.generate(tokens[:count]))
            assert count - 32 <= cache.restored_tokens < count  # Coarse KV is kept from a prompt's last tokens.
        assert 0 < kl(reference, log_probabilities(llm, tokens[:40])) < 0.005

    # Such entries supply spans too.
    _first_word, others = text(700).split(" ", maxsplit=1)
    assert restored(model, f"Another {others}", "--reuse-edits") > 600

    kvseq("cache", "remove", "-m", draft_model, "-p", text(700))
    assert report("cache", "verify")["repairs"] == []
    assert restored(model, text(700)) == 0


def test_a_cache_names_what_its_predictor_lacks(small):
    words = "run", "-m", small(), "-p", "Hi", "-n", 1, "--predictor"
    for predictor in ("draft", "topk"):
        assert "draft with -md" in refusal(*words, predictor, status=USAGE_ERROR)
    assert "calibrate -m MODEL -md DRAFT" in kvseq(*words, "draft", "-md", small()).stderr


@pytest.mark.full
def test_a_draft_predicts_and_drift_is_noticed(saved, model, requantized, tiny, tmp_path):
    with_draft_model = "-md", requantized
    flags = "--predictor", "draft", *with_draft_model
    assert "calibrate -m MODEL -md DRAFT" in refusal("compress", saved.path, "-m", model, "-o", tmp_path / "x", *flags)

    report("calibrate", "-m", model, *with_draft_model, "-c", 512, "--tokens", 2048)
    trip = RoundTrip(saved.path, model, *flags, decompress_flags=with_draft_model)
    assert trip.warnings == ""
    assert 8 * trip.size / (saved.N_TOKENS * VALUES_PER_TOKEN) < 1.5
    assert saved.kl_of(trip.restored) < 0.008

    # Flash attention rounds differently throughout, as another back end would.
    trip = RoundTrip(saved.path, model, *flags, "-fa", "on", decompress_flags=[*with_draft_model, "-fa", "off"])
    assert "rebuilt from its tokens" in trip.warnings
    assert saved.kl_of(trip.restored) < 0.005

    assert "give it with -md" in refusal(*trip.decompress_words)
    assert "another draft model" in refusal(*trip.decompress_words, "-md", tiny())
