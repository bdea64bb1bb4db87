"""What an earlier release stored still opens, whole. Never change the files in tests/golden: add a folder."""

import json
import shutil

import numpy as np
import pytest
import xxhash
from format import reference
from golden.write import BODY, PROMPTS, SHARED_PROMPT
from support.command import run
from support.fidelity import kl, log_probabilities
from support.llama import load, sequence_buffer, set_sequence
from support.paths import TESTS
from support.store import stats

import pykvseq

pytestmark = pytest.mark.parametrize("folder", sorted(TESTS.glob("golden/[0-9]*")), ids=lambda path: path.name)


@pytest.fixture
def golden_store(folder, store):
    """This test's cache, as a copy of the folder's, which has the profiles too."""
    return shutil.copytree(folder / "cache", store)


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def test_files(folder, golden_store, expected, small, tiny):
    names = {path.name for path in folder.glob("*.kvsq")} - {"replay.kvsq", "topk.kvsq"}
    assert len(names) >= 4
    for name in names:
        packed = (folder / name).read_bytes()
        model = tiny("gemma3") if name == "memory.kvsq" else small("gemma3")
        profile_id = pykvseq.inspect(packed)["profile"]
        profile = next(golden_store.glob(f"profiles/**/*-{profile_id}.gguf"), None)
        assert xxhash.xxh3_128_hexdigest(pykvseq.decompress(packed, model)) == expected[name], name
        assert xxhash.xxh3_128_hexdigest(reference.decompress(packed, profile)) == expected[name], name


@pytest.mark.parametrize(("name", "family"), [("replay.kvsq", "gemma3"), ("topk.kvsq", "llama")])
def test_files_that_run_the_model(folder, golden_store, small, name, family):
    """Their bits depend on the machine's arithmetic, so a new prefill is the judge."""
    packed = (folder / name).read_bytes()
    llm = load(small(family), logits_all=True)
    tokens = llm.tokenize(BODY.encode())[: pykvseq.inspect(packed)["tokens"]]
    llm.eval(tokens)
    after_a_prefill = log_probabilities(llm, tokens[:20])

    # A sequence file has 12 bytes and the tokens before its body. A sequence buffer has 8 bytes there.
    sequence_file = pykvseq.decompress(packed, small(family))
    body_offset = 12 + 4 * len(tokens)
    assert sequence_file[12:body_offset] == np.array(tokens, "<i4").tobytes()
    set_sequence(llm, sequence_buffer(llm)[:8] + sequence_file[body_offset:], tokens)
    assert kl(after_a_prefill, log_probabilities(llm, tokens[:20])) < 0.005


@pytest.mark.parametrize("keeps_index", [True, False])
def test_the_store(golden_store, expected, small, keeps_index):
    if keeps_index:
        assert expected["stats"].items() <= stats().items()  # the hits and misses are in the index alone
        assert pykvseq.Store().verify()["repairs"] == []
    else:
        next(golden_store.rglob("kvseq.index")).unlink()
    assert sum(entry["pinned"] for entry in pykvseq.Store().list()["entries"]) == 1
    for prompt, level in PROMPTS.items():
        assert run(small("gemma3"), prompt, "--level", level)["evaluated_tokens"] == 1


def test_the_shared_store(folder, small):
    assert run(small("gemma3"), SHARED_PROMPT, "--shared", folder / "shared")["evaluated_tokens"] == 1
