"""The paper's own mechanisms: replay, the draft and top-k predictors, the floor, and drafting from the trie."""

import ctypes
import lzma
import shutil

import llama_cpp
import pytest
from llama_server import serving, wait_until
from support import PROSE, kl, kvseq, letters, load, log_probabilities, records, refusal, report, run, save_state

import pykvseq
from pykvseq._native import ffi, lib


@pytest.fixture
def saved(model, text, tmp_path):
    """A sequence file of 200 tokens, and a function that gives another file's KL from it."""
    llm, path = load(model, n_ctx=512, logits_all=True), tmp_path / "state"
    tokens = llm.tokenize(text(280).encode())
    llm.eval(tokens[:200])
    array = (llama_cpp.llama_token * 200)(*tokens[:200])
    llama_cpp.llama_state_seq_save_file(llm.ctx, bytes(path), 0, array, 200)
    reference = log_probabilities(llm, tokens[200:])

    def error(other):
        assert llama_cpp.llama_state_seq_load_file(
            llm.ctx, bytes(other), 0, array, 200, ctypes.byref(ctypes.c_size_t())
        )
        llm.n_tokens = 200
        return kl(reference, log_probabilities(llm, tokens[200:]))

    return path, error


def round_trip(state, model, *flags, again=(), env=None):
    """Return the .kvsq file's size, the state that it gives back, and what decompress said."""
    packed, restored = state.with_suffix(".kvsq"), state.with_suffix(".back")
    kvseq("compress", state, "-m", model, "-o", packed, *flags)
    said = kvseq("decompress", packed, "-m", model, "-o", restored, *again, env=env).stderr
    return packed.stat().st_size, restored, said


def test_replay_keeps_the_tokens_alone(saved, model):
    state, error = saved
    size, restored, _ = round_trip(state, model, "--level", "replay")
    assert size < 500
    assert error(restored) < 0.005
    assert "RoPE flags" in refusal(
        "decompress", state.with_suffix(".kvsq"), "-m", model, "-o", restored, "--rope-freq-base", 7
    )


def test_replay_beats_xz(tiny, tmp_path):
    text = PROSE[:30000]
    llm = save_state(tiny("llama"), tmp_path / "state", text, n_ctx=8192)
    size, restored, _ = round_trip(tmp_path / "state", tiny("llama"), "--level", "replay")
    assert size < len(lzma.compress(text.encode(), preset=9))
    assert restored.read_bytes().startswith((tmp_path / "state").read_bytes()[: 12 + 4 * llm.n_tokens])
    with pytest.raises(pykvseq.FormatError, match="lacks its tokens"):
        pykvseq.compress(llm.save_state().llama_state, tiny("llama"), "replay")


def test_a_replay_cache_prefills_but_takes_better_entries(model, text):
    assert [run(model, text(100), "--level", "replay")["cached_tokens"] for _ in range(2)] == [0, 0]
    assert [(entry["level"], entry["tokens"]) for entry in report("cache", "list")["entries"]] == [("replay", 100)]
    assert run(model, text(60))["cached_tokens"] == 0
    assert run(model, text(100), "--level", "replay")["cached_tokens"] == 60


@pytest.mark.full
def test_topk(profile, saved, model, requantized):
    state, error = saved
    linear = round_trip(state, model)[0]
    size, restored, said = round_trip(state, model, "--predictor", "topk", "-k", 2)
    assert (said, report("inspect", state.with_suffix(".kvsq"))["predictor"]) == ("", "topk")
    assert size < 0.9 * linear
    assert error(restored) < 0.008

    size, restored, said = round_trip(
        state, model, "--predictor", "topk", "-k", 1, "-md", requantized, again=["-md", requantized]
    )
    assert (size < linear, said) == (True, "")
    assert "slower than prefill" in kvseq("compress", "--help").stdout


@pytest.fixture(scope="module")
def twin_folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    (folder / "draft.gguf").write_bytes(tiny("llama").read_bytes() + bytes(32))
    return folder


@pytest.fixture(scope="module")
def twin_calibration(tiny, twin_folder):
    flags = "-c", 512, "--tokens", 2048, "--dir", twin_folder
    return report("calibrate", "-m", tiny("llama"), "-md", twin_folder / "draft.gguf", *flags)


@pytest.fixture
def twins(tiny, twin_folder, twin_calibration, store):
    """A calibrated model, and a draft that has its weights under another digest."""
    shutil.copytree(twin_folder / "profiles", store / "profiles")
    return tiny("llama"), twin_folder / "draft.gguf"


@pytest.mark.full
def test_a_model_is_its_own_best_draft(twins, text, tmp_path):
    (model, draft), state = twins, tmp_path / "state"
    save_state(model, state, text(300), flash_attn=True)
    size, _, said = round_trip(state, model, "-md", draft, "--predictor", "draft", again=["-md", draft])
    assert (size < 0.8 * round_trip(state, model)[0], said) == (True, "")


@pytest.mark.full
@pytest.mark.parametrize("front_end", ["command", "server"])
def test_a_cache_codes_the_target_against_the_stored_draft(twins, text, store, front_end):
    model, draft = twins

    def store_turns(predictor):
        kvseq("cache", "purge")
        for count in (200, 430, 700):
            if front_end == "command":
                outcome = run(model, text(count), "-md", draft, "--predictor", predictor)
            else:
                with serving(model, "-md", draft, "--spec-type", "draft-simple", "--kvseq-predictor", predictor) as at:
                    outcome = {"cached_tokens": at.complete(text(count))["cache_n"]}
        assert outcome["cached_tokens"] == 430
        return sum(path.stat().st_size for path in records(store))

    assert store_turns("linear") > store_turns("draft")
    llm = load(model, logits_all=True)
    tokens = llm.tokenize(text(700).encode())
    for count in (650, 300):  # the second ends within a chunk of each, and neither runs the draft
        llm.reset()
        llm.eval(tokens[:count])
        reference = log_probabilities(llm, tokens[:40])
        with pykvseq.attach(llm) as cache:
            next(llm.generate(tokens[:count]))
            assert cache.restored_tokens == count - 1
        assert 0 < kl(reference, log_probabilities(llm, tokens[:40])) < 0.005

    # The draft's trie is no near-duplicate of the target's.
    edited = "Another" + text(700)[text(700).index(" ") :]
    assert run(model, edited, "--reuse-edits")["cached_tokens"] < 5
    kvseq("cache", "remove", "-m", draft, "-p", text(700))
    assert report("cache", "verify")["repairs"] == []
    assert run(model, text(700))["cached_tokens"] == 0


def test_a_cache_names_what_its_predictor_lacks(tiny):
    words = "run", "-m", tiny("llama"), "-p", "Hi", "-n", 1, "--predictor"
    for predictor in ("draft", "topk"):
        assert "draft with -md" in refusal(*words, predictor, status=2)
    assert "calibrate -m MODEL -md DRAFT" in kvseq(*words, "draft", "-md", tiny("llama")).stderr


@pytest.mark.full
def test_a_draft_predicts_and_drift_is_noticed(saved, model, requantized, tiny):
    state, error = saved
    flags = "--predictor", "draft", "-md", requantized
    assert "calibrate -m MODEL -md DRAFT" in refusal(
        "compress", state, "-m", model, "-o", state.with_suffix(".x"), *flags
    )
    report("calibrate", "-m", model, "-md", requantized, "-c", 512, "--tokens", 2048)
    size, restored, said = round_trip(state, model, *flags, again=flags[2:])
    assert (8 * size / 200 / 11520 < 1.5, said) == (True, "")
    assert error(restored) < 0.008

    # Flash attention rounds differently throughout, as another back end would.
    _, restored, said = round_trip(state, model, *flags, "-fa", "on", again=[*flags[2:], "-fa", "off"])
    assert "rebuilt from its tokens" in said
    assert error(restored) < 0.005

    command = "decompress", state.with_suffix(".kvsq"), "-m", model, "-o", restored
    assert "give it with -md" in refusal(*command)
    assert "another draft model" in refusal(*command, "-md", tiny("llama"))


def test_the_trie_gives_probabilities(model, text):
    for ending in (" one", " one", " one", " two"):
        run(model, text(40) + ending * 30, "--level", "replay")
    shared, rare = (report("cache", "why", "-m", model, "-p", text(40) + ending) for ending in ("☃", " two" * 30))
    assert (shared["probability"], shared["prefix_bits"]) == (1, 0)
    assert rare["probability"] < 0.5 < 1 < rare["prefix_bits"]
    assert sum(entry["probability"] for entry in report("cache", "list")["entries"]) == pytest.approx(1)


PROMPT = "Here is a story about a lighthouse keeper and a storm.\n\n"


def test_the_command_drafts_from_the_trie_and_from_a_model(model, requantized):
    first, again = (run(model, PROMPT, "--spec-type", "kvseq-trie", "--level", "lossless", n=40) for _ in range(2))
    assert (first["accepted_tokens"], again["text"][:30]) == (0, first["text"][:30])
    assert again["accepted_tokens"] >= 8
    drafted = run(model, PROMPT, "-md", requantized, "--level", "lossless", n=40)
    assert drafted["accepted_tokens"] > 0
    assert drafted["text"][:30] == first["text"][:30]
    assert run(requantized, PROMPT)["evaluated_tokens"] == 1


def test_python_drafts_from_the_trie(model):
    expected = run(model, PROMPT, "--level", "lossless", n=40)["text"]
    llm = load(model, draft_model=pykvseq.TrieDraftModel(), logits_all=True)
    with pykvseq.attach(llm, level="lossless"):
        assert llm(PROMPT, max_tokens=40, temperature=0)["choices"][0]["text"][:30] == expected[:30]
    assert max(llm.evaluated) > 4
    with pytest.raises(pykvseq.ArgumentError, match="logits_all"):
        pykvseq.attach(load(model, draft_model=pykvseq.TrieDraftModel()))


def test_a_draft_never_has_more_tokens_than_were_asked_for(small):
    llm = load(small())
    tokens = llm.tokenize(letters(200).encode())
    with pykvseq.attach(llm) as cache:
        next(llm.generate(tokens))
        cache.flush()

        def draft(count, most):
            room = ffi.new("int32_t[]", [-1] * 16)
            written = lib.kvseq_draft(cache._session._handle, 0, tokens, count, room, most)
            assert list(room)[written:] == [-1] * (16 - written)
            return list(room)[:written]

        wait_until(lambda: draft(50, 8))
        assert [draft(50, 2), draft(40, 1), draft(40, 0), draft(30, 3)] == [
            tokens[50:52],
            tokens[40:41],
            [],
            tokens[30:33],
        ]


def test_the_server_drafts_across_a_context_shift(tiny, text):
    with serving(tiny("llama"), "-c", 256, "-np", 1, "--context-shift", "--spec-type", "kvseq-trie") as server:
        outcomes = [server.complete(text(200), count, ignore_eos=True) for count in range(56, 66)]
    assert [outcome["predicted_n"] for outcome in outcomes] == list(range(56, 66))
    assert outcomes[-1]["draft_n_accepted"] > 0


def test_calibrating_with_a_draft_makes_both_profiles(twins, twin_calibration, text, tmp_path):
    model, state = twins[0], tmp_path / "state"
    assert "no profile" not in kvseq("run", "-m", model, "-p", text(100), "-n", 1).stderr
    save_state(model, state, text(100), flash_attn=True)
    for flags, made in [
        ([], twin_calibration["linear"]),
        (["-md", twins[1], "--predictor", "draft"], twin_calibration),
    ]:
        kvseq("compress", state, "-m", model, "-o", tmp_path / "packed", *flags)
        assert report("inspect", tmp_path / "packed")["profile"] in made["profile"]
