"""A cache that the first release made goes on working, and what is added to it lies where that release does not look.

That release deletes any record in store/, and any profile in profiles/, that it cannot decode.
"""

import shutil

import pytest
from golden.write import SHARED_PROMPT
from support.command import kvseq, report, restored
from support.paths import TESTS
from support.records import stored
from support.store import all_files, contents, record_files

import pykvseq

FIRST_CACHE = TESTS / "golden" / "1" / "cache"
NEXT_TURN = SHARED_PROMPT + "And-then-a-turn-that-is-new."
CALIBRATED_V1, CALIBRATED = 2, 3  # a payload's first byte


def seen_by_the_release(store):
    folders = store / "store", store / "profiles"
    return {path: path.read_bytes() for path in all_files(store) if path.parent in folders}


def last_chunk(store):
    return stored(store)[-1]


@pytest.mark.usefixtures("no_raw_tier")
def test_a_new_turn_continues_an_old_entry_with_the_new_codec(small, store):
    model = small("gemma3")
    shutil.copytree(FIRST_CACHE, store)
    before = seen_by_the_release(store)

    kvseq("calibrate", "-m", model, "-c", 512, "--tokens", 512)
    n_old = restored(model, NEXT_TURN)
    assert n_old >= len(SHARED_PROMPT) - 1
    assert restored(model, NEXT_TURN) > n_old
    assert last_chunk(store).payload[0] == CALIBRATED
    assert report("cache", "verify")["repairs"] == []
    assert seen_by_the_release(store) == before


@pytest.mark.usefixtures("no_raw_tier")
def test_a_profile_of_version_1_still_codes_new_entries(small, store):
    shutil.copytree(FIRST_CACHE, store)
    n_old = restored(small("gemma3"), NEXT_TURN)
    assert restored(small("gemma3"), NEXT_TURN) > n_old
    assert last_chunk(store).payload[0] == CALIBRATED_V1


def test_what_the_release_stores_later_is_found(small, store):
    model = small("gemma3")
    kvseq("warm", "-m", model, "-p", "Stored-before-the-release-is-run-again.")
    shutil.copytree(FIRST_CACHE, store, dirs_exist_ok=True, copy_function=shutil.copy)
    assert restored(model, SHARED_PROMPT) >= len(SHARED_PROMPT) - 1


@pytest.mark.parametrize("action", ["purge", "evict"])
def test_old_records_are_removed_like_any_others(small, store, action):
    shutil.copytree(FIRST_CACHE, store)
    old_records = set(record_files(store))
    if action == "purge":
        pykvseq.Store().purge()
        assert all(path.suffix == ".gguf" for path in contents(store))
    else:
        cap = pykvseq.Store().stats()["bytes"]
        kvseq("warm", "-m", small("gemma3"), "-p", "Another-prompt.", "--max-size", cap)
        assert old_records - set(record_files(store))
        assert pykvseq.Store().stats()["bytes"] <= cap
