"""What a release stored opens, whole. Never change the files in tests/golden: add a folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
import tiny_models
import xxhash
from golden.write import BODY, PROMPTS
from support import kl, load, log_probabilities, run, sequence_buffer, set_sequence

import pykvseq

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("golden/[0-9]*")), ids=lambda path: path.name
)


@pytest.fixture
def model(tmp_path):
    return tiny_models.tiny(tmp_path / "model.gguf", "gemma3")


@pytest.fixture
def expected(folder, store):
    shutil.copytree(folder / "cache", store)
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", ["lossless.kvsq", "q8_0.kvsq", "uncalibrated.kvsq", "calibrated.kvsq"])
def test_files(folder, expected, model, name):
    packed = (folder / name).read_bytes()
    profile = next(folder.glob(f"cache/profiles/*-{pykvseq.inspect(packed)['profile']}.gguf"), None)
    for state in (pykvseq.decompress(packed, model), reference.decompress(packed, profile)):
        assert xxhash.xxh3_128_hexdigest(state) == expected[name]


@pytest.mark.parametrize(("name", "family"), [("replay.kvsq", "gemma3"), ("topk.kvsq", "llama")])
def test_files_that_run_the_model(folder, expected, tmp_path, name, family):
    """Their bits depend on the machine's arithmetic, so a new prefill is the judge."""
    packed, model = (folder / name).read_bytes(), tiny_models.tiny(tmp_path / "model.gguf", family)
    llm = load(model, logits_all=True)
    tokens = llm.tokenize(BODY.encode())[: pykvseq.inspect(packed)["tokens"]]
    llm.eval(tokens)
    prefilled, state = log_probabilities(llm, tokens[:20]), pykvseq.decompress(packed, model)
    head = np.array(tokens, "<i4").tobytes()
    assert state[12:].startswith(head)
    set_sequence(llm, sequence_buffer(llm)[:8] + state[12 + len(head) :], tokens)
    assert kl(prefilled, log_probabilities(llm, tokens[:20])) < 0.005


@pytest.mark.parametrize("keeps_index", [True, False])
def test_the_store(expected, model, store, keeps_index):
    if keeps_index:  # the counts are in the index alone
        assert expected["stats"].items() <= pykvseq.Store().stats().items()
        assert pykvseq.Store().verify()["repairs"] == []
    else:
        (store / "store" / "kvseq.index").unlink()
    assert sum(entry["pinned"] for entry in pykvseq.Store().list()["entries"]) == 1
    for prompt, flags in PROMPTS.items():
        assert run(model, prompt, *flags[:2])["evaluated_tokens"] == 1


def test_the_shared_store(folder, model):
    assert run(model, next(iter(PROMPTS)), "--shared", folder / "shared")["evaluated_tokens"] == 1
