"""`compress`, `decompress`, `inspect` and `cache stats|list|verify` need no libllama, and do the same without it."""

import json

import llama_cpp
import pytest
from support.command import kvseq, refusal, report
from support.llama import save_state
from support.records import stored
from support.texts import letters

CACHE_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}


@pytest.fixture
def no_libllama(small, tmp_path):
    """The environment in which the command looks for libllama in an empty folder alone."""
    (tmp_path / "empty").mkdir()
    env = {"LLAMA_CPP_LIB_PATH": str(tmp_path / "empty")}
    assert "cannot find libllama" in refusal("run", "-m", small(), "-p", "Hi", env=env)
    return env


def check_round_trip(model, folder, no_libllama, level, cache_type="f16"):
    """Check that each command gives the same with libllama and without. Return what `inspect` says."""
    state = folder / "state"
    number = CACHE_TYPES[cache_type]
    save_state(model, state, letters(300), flash_attn=True, type_k=number, type_v=number)

    def outputs(name, env):
        packed = folder / f"{name}.kvsq"
        restored = folder / f"{name}.state"
        kvseq("compress", state, "-m", model, "-o", packed, "--level", level, env=env)
        kvseq("decompress", packed, "-m", model, "-o", restored, env=env)
        return packed.read_bytes(), restored.read_bytes(), report("inspect", packed, env=env)

    packed, restored, described = outputs("without", no_libllama)
    assert (packed, restored, described) == outputs("with", env=None)
    assert described["level"] == level
    assert (restored == state.read_bytes()) == (level == "lossless")
    return described


@pytest.mark.parametrize(("level", "cache_type"), [("lossless", "f16"), ("lossless", "q8_0"), ("high", "f16")])
def test_a_state_round_trips_without_a_profile(small, tmp_path, no_libllama, level, cache_type):
    assert check_round_trip(small(), tmp_path, no_libllama, level, cache_type)["profile"] is None


def test_a_state_round_trips_with_a_profile(small, small_profile, tmp_path, no_libllama):
    assert check_round_trip(small(), tmp_path, no_libllama, "high")["profile"] in small_profile.name


@pytest.fixture
def filled_store(small, small_profile, store):
    """A cache with one entry of two chunks, which need a profile."""
    kvseq("warm", "-m", small(), "-p", letters(300), "--hot-size", 0)
    return store


def test_stats(filled_store, no_libllama):
    words = "cache", "stats", "--max-size", "1G"  # the default cap follows the disk's free space
    stats = report(*words, env=no_libllama)
    assert stats["tokens"] == 300
    assert stats == report(*words)


def test_list(filled_store, no_libllama):
    (entry,) = report("cache", "list", env=no_libllama)["entries"]
    (expected,) = report("cache", "list")["entries"]
    assert entry["tokens"] == 300
    # Only the entry's text needs a tokenizer.
    assert entry["text"] in (expected["text"], None)
    for key in ("id", "level", "bytes", "pinned"):
        assert entry[key] == expected[key]
    assert expected["id"][:8] in kvseq("cache", "list", env=no_libllama).stdout


def test_verify_decodes_entries_that_use_a_profile(filled_store, no_libllama):
    done = kvseq("cache", "verify", "--json", env=no_libllama)
    verdict = json.loads(done.stdout)
    assert done.stderr == ""
    assert verdict["skipped"] == []
    assert verdict["repairs"] == []

    # The checksums are right, so only decoding with the profile can find this damage.
    last_chunk = stored(filled_store)[-1]
    last_chunk.payload = last_chunk.payload[:-40] + bytes(40)
    last_chunk.write()
    (repair,) = report("cache", "verify", env=no_libllama)["repairs"]
    assert last_chunk.path.stem in repair
    assert report("cache", "stats", env=no_libllama)["tokens"] == 256
