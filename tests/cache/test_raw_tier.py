"""New KV is stored raw, within a bound, and `kvseq cache compact` compresses it. tests/native has the policy."""

import pytest
from llama_server import proxying, serving
from support.command import USAGE_ERROR, kvseq, refusal, report, restored, restored_and_warnings, run
from support.llama import load, prefilled, sequence_buffer
from support.records import Record, stored
from support.stock import usual_program
from support.store import stats
from support.texts import letters

import pykvseq


def stored_kinds(store):
    return [chunk.stored_kind for chunk in stored(store)]


def state_after(llm, prompt):
    """Return how many tokens a new cache leaves to evaluate, and the state of all but the prompt's last."""
    with pykvseq.attach(llm):
        n_evaluated = prefilled(llm, prompt)
    llm._ctx.kv_cache_seq_rm(-1, len(llm.tokenize(prompt.encode())) - 1, -1)
    return n_evaluated, sequence_buffer(llm)


@pytest.mark.parametrize("flash_attn", [True, False])
def test_a_restore_adds_no_loss_until_the_entry_is_compressed(model, text, flash_attn):
    llm = load(model, flash_attn=flash_attn)
    n_evaluated, computed = state_after(llm, text(300))
    assert n_evaluated == 300
    assert state_after(llm, text(300)) == (1, computed)

    outcome = pykvseq.Store().compact()
    assert outcome["hot_bytes"] == 0
    assert outcome["bytes"] < outcome["bytes_before"] / 3
    n_evaluated, decoded = state_after(llm, text(300))
    assert n_evaluated == 1
    assert decoded != computed


def test_compact_needs_no_model_and_says_what_it_did(small, small_profile, store, tmp_path):
    moved = tmp_path / "moved.gguf"
    moved.write_bytes(small().read_bytes())
    run(moved, letters(600))
    moved.unlink()
    assert stats()["hot_bytes"] > 600 * 512
    assert stats()["models"][0]["hot_tokens"] == 600

    assert "calibrated" in kvseq("cache", "compact").stdout
    assert stored_kinds(store) == [Record.CHUNK] * 3
    assert restored(small(), letters(600)) == 599
    small_profile.unlink()  # which they need, if they were coded with it
    assert restored(small(), letters(600)) == 0


def test_compact_of_a_folder_that_does_not_exist_leaves_it_so(store):
    assert report("cache", "compact")["bytes"] == 0
    assert not store.exists()


@pytest.mark.parametrize(("size", "kind"), [("0", Record.CHUNK), ("1M", Record.RAW)])
def test_every_host_takes_the_bound(tiny, text, tmp_path, monkeypatch, size, kind):
    monkeypatch.setenv("KVSEQ_HOT_SIZE", "1M" if size == "0" else "0")  # An option takes precedence.
    run(tiny(), text(100), "--hot-size", size, "--dir", tmp_path / "command")
    llm = load(tiny())
    with pykvseq.attach(llm, tmp_path / "python", hot_size=size):
        prefilled(llm, text(100))
    with serving(tiny(), "--kvseq-hot-size", size, "--kvseq-dir", tmp_path / "server") as server:
        server.complete(text(100))
    with proxying(usual_program(), tiny(), "--hot-size", size, "--dir", tmp_path / "serve") as server:
        server.complete(text(100))
    for host in ("command", "python", "server", "serve"):
        assert stored_kinds(tmp_path / host) == [kind], host


@pytest.mark.parametrize(("flag", "value"), [("--hot-size", "-1"), ("--hot-size", "big"), ("--auto-calibrate", "2")])
def test_a_bad_setting_is_refused_by_its_name(small, store, flag, value):
    words = "run", "-m", small(), "-p", "Hi"
    assert flag[2:] in refusal(*words, flag, value, status=USAGE_ERROR)
    variable = "KVSEQ_" + flag[2:].upper().replace("-", "_")
    assert variable in refusal(*words, status=USAGE_ERROR, env={variable: value})
    assert not store.exists()


def test_a_raw_chunk_that_is_damaged_is_never_restored(small, store):
    run(small(), letters(600))
    second = stored(store)[1].path
    content = bytearray(second.read_bytes())
    content[-100] ^= 1
    second.write_bytes(content)
    n_restored, warnings = restored_and_warnings(small(), letters(600))
    assert n_restored == 256
    assert "damaged" in warnings
    assert restored(small(), letters(600)) == 599


def test_removing_an_entry_cuts_its_text_out_of_a_raw_chunk_that_it_shares(small, store):
    secret, other = letters(100) + "1" * 50, letters(100) + "2" * 50
    run(small(), secret)
    run(small(), other)
    kvseq("cache", "remove", "-m", small(), "-p", secret)
    assert [len(chunk.tokens) for chunk in stored(store)] == [100, 50]
    assert restored(small(), other) == 149
    kvseq("cache", "compact")
    assert restored(small(), other) == 149


def test_a_shared_store_gets_only_compressed_entries(small, store, tmp_path):
    run(small(), letters(600))
    pykvseq.Store().push(tmp_path / "shared", model=small(), prompt=letters(600))
    other_machine = tmp_path / "other"
    pykvseq.Store(other_machine).pull(tmp_path / "shared", small(), letters(600))
    assert stored_kinds(other_machine) == [Record.CHUNK] * 3
    assert restored(small(), letters(600), "--dir", other_machine) == 599


@pytest.mark.parametrize(("milliseconds", "kind"), [(0, Record.RAW), (10, Record.CHUNK)])
def test_the_tier_steps_aside_on_a_slow_disk(model, text, disk, store, milliseconds, kind):
    run(model, text(512))
    if milliseconds:
        with disk.slow("read-far", milliseconds, ".rec"):
            run(model, text(512))
    else:
        assert restored(model, text(512)) == 511
    before = {chunk.id for chunk in stored(store)}
    run(model, "☃" + text(50, 900))
    assert [chunk.stored_kind for chunk in stored(store) if chunk.id not in before] == [kind]
