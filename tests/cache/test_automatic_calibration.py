"""A model is calibrated on its raw entries, by an idle host or by `kvseq cache compact`, if they are varied enough."""

import contextlib
import difflib
import inspect
import random
import shutil
import signal
import string
import subprocess
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from llama_server import proxying, serving, wait_until
from support.command import INTERRUPTED, by_level, kvseq, report, restored, start
from support.llama import load, prefilled, state_of
from support.stock import usual_program
from support.store import stats
from support.texts import letters

import pykvseq

N_PROMPTS = 14
N_TOKENS = 1100


def store_prompts(model, prompts, **options):
    llm = load(model, n_ctx=4096)
    with pykvseq.attach(llm, auto_calibrate=False, **options):
        for prompt in prompts:
            prefilled(llm, prompt)


def varied(seed, count=N_PROMPTS):
    return [letters(N_TOKENS, f"{seed} {number}") for number in range(count)]


def profiles(store):
    return sorted(store.glob("profiles/2/*.gguf"), key=lambda path: path.stat().st_mtime_ns)


def calibration_state():
    (model,) = stats()["models"]
    return model["calibration"]


@pytest.fixture
def traffic(small, store, once):
    """This test's cache, with enough raw entries of `small()` to calibrate on."""

    def prefill(folder):
        store_prompts(small(), varied("traffic"), directory=folder / "cache")
        return folder / "cache"

    return shutil.copytree(Path(once("raw-traffic", prefill)), store)


def test_compact_calibrates_first(small, traffic, tmp_path):
    assert calibration_state().startswith("will be calibrated")
    uncalibrated = pykvseq.Store(shutil.copytree(traffic, tmp_path / "off")).compact(auto_calibrate=False)
    assert profiles(tmp_path / "off") == []

    no_libllama = {"LLAMA_CPP_LIB_PATH": str(tmp_path)}
    calibrated = report("cache", "compact", env=no_libllama)
    assert len(profiles(traffic)) == 1
    assert calibration_state() == "calibrated automatically"
    assert calibrated["bytes"] < uncalibrated["bytes"]
    assert restored(small(), varied("traffic")[0]) == N_TOKENS - 1
    assert list(traffic.glob("profiles/automatic/*/*")) == []


@contextlib.contextmanager
def idle_python(model):
    llm = load(model)
    with pykvseq.attach(llm):
        yield


HOSTS = {
    "python": idle_python,
    "server": serving,
    "serve": lambda model: proxying(usual_program(), model),
}


@pytest.mark.parametrize("host", HOSTS)
def test_an_idle_host_calibrates(small, traffic, host):
    with HOSTS[host](small()):
        wait_until(lambda: profiles(traffic))
    assert calibration_state() == "calibrated automatically"


def test_stats_count_the_text_that_is_still_needed(small, store):
    store_prompts(small(), varied("few", 3))
    assert calibration_state().startswith(f"collecting text to calibrate on: {stats()['tokens']} of")
    assert "is off" in report("cache", "stats", env={"KVSEQ_AUTO_CALIBRATE": "off"})["models"][0]["calibration"]
    kvseq("cache", "compact")
    assert profiles(store) == []


NARROW_TRAFFIC = {
    "one token": [first + "a" * N_TOKENS for first in "bcdefghijklmno"],
    "one prompt": [first + letters(N_TOKENS) for first in "0123456789+-*/"],
    "digits": ["".join(random.Random(seed).choices("0123456789", k=N_TOKENS)) for seed in range(N_PROMPTS)],
}


@pytest.mark.parametrize("kind", NARROW_TRAFFIC)
def test_narrow_traffic_gives_no_profile(small, store, kind):
    store_prompts(small(), NARROW_TRAFFIC[kind])
    assert stats()["tokens"] > 15_000
    assert report("cache", "compact")["hot_bytes"] == 0
    assert profiles(store) == []


@pytest.mark.parametrize(("flags", "n_profiles"), [([], 0), (["--auto-calibrate", "all"], 1)])
def test_salted_traffic_is_fitted_on_only_if_the_user_says_so(small, store, flags, n_profiles):
    store_prompts(small(), varied("salted"), namespace="tenant")
    assert "salted" in calibration_state()
    kvseq("cache", "compact", *flags)
    assert len(profiles(store)) == n_profiles


def test_a_profile_that_the_user_made_is_left_in_use(traffic, small_profile):
    kvseq("cache", "compact")
    assert calibration_state() == "calibrated"
    assert list(traffic.glob("profiles/**/*.gguf")) == [small_profile]


def test_a_model_that_cannot_be_calibrated_so_is_still_compressed(small, store):
    store_prompts(small("gemma3"), varied("window", 1))
    assert calibration_state().startswith("cannot be calibrated automatically")
    assert report("cache", "compact")["hot_bytes"] == 0


def test_an_interrupted_calibration_resumes_to_the_same_profile(traffic, tmp_path):
    uninterrupted = shutil.copytree(traffic, tmp_path / "uninterrupted")
    pykvseq.Store(uninterrupted).compact()

    def n_finished_files():
        return sum(".kvseq-tmp-" not in path.name for path in traffic.glob("profiles/automatic/*/*"))

    with start("cache", "compact", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: n_finished_files() > 2)
        process.send_signal(signal.SIGINT)
    assert process.returncode == INTERRUPTED
    assert profiles(traffic) == []
    assert n_finished_files() > 2

    kvseq("cache", "compact")
    assert [path.name for path in profiles(traffic)] == [path.name for path in profiles(uninterrupted)]


def test_two_processes_make_one_profile(traffic):
    with ThreadPoolExecutor() as pool:
        messages = "".join(pool.map(lambda _: kvseq("cache", "compact").stderr, range(2)))
    assert messages.count("calibrated") == 1
    assert len(profiles(traffic)) == 1
    assert report("cache", "verify")["repairs"] == []


def test_a_private_profile_is_published_only_on_request(small, traffic, tmp_path):
    kvseq("cache", "compact")
    shared = tmp_path / "shared"
    prompt = varied("traffic")[0]

    def published_profiles():
        return list(shared.glob("**/profiles/*"))

    with pytest.raises(pykvseq.ArgumentError, match="private profile"):
        pykvseq.Store().push(shared, model=small(), prompt=prompt)
    kvseq("warm", "-m", small(), "-p", prompt, "--shared", shared)
    assert restored(small(), prompt, "--shared", shared, "--dir", tmp_path / "other") == N_TOKENS - 1
    assert published_profiles() == []

    pykvseq.Store().push(shared, model=small(), prompt=varied("traffic")[1], publish_profile=True)
    assert len(published_profiles()) == 1


def mostly_two_letters(seed):
    """Return prompts that a profile can predict far better than any others."""
    weights = [150, 150] + [1] * 50
    generators = [random.Random(f"{seed} {number}") for number in range(N_PROMPTS)]
    return ["".join(generator.choices(string.ascii_letters, weights, k=N_TOKENS)) for generator in generators]


@pytest.mark.parametrize("is_needed_by", [None, "an entry", "a file"])
def test_other_traffic_is_fitted_on_again(small, store, is_needed_by):
    store_prompts(small(), mostly_two_letters("first"))
    kvseq("cache", "compact")
    (first,) = profiles(store)
    store_prompts(small(), mostly_two_letters("more of the same"))
    kvseq("cache", "compact")
    assert profiles(store) == [first]

    if is_needed_by == "a file":
        pykvseq.compress(state_of(small(), letters(300)), small())
    if is_needed_by != "an entry":
        pykvseq.Store().purge()
    store_prompts(small(), varied("new"))
    kvseq("cache", "compact")
    *old, new = profiles(store)
    assert new != first
    assert old == ([first] if is_needed_by else [])


@pytest.mark.full
def test_the_real_model_keeps_its_promises_on_new_text(model, vocabulary, text, tmp_path):
    sources = [inspect.getsource(module) for module in (difflib, tarfile, tempfile, zipfile)]
    sources += [topics[name] for name in ("formatstrings", "debugger", "string-methods", "typesseq")]
    store_prompts(model, [vocabulary.tokenize(source.encode())[:2200] for source in sources])
    kvseq("cache", "compact")

    (tmp_path / "new.txt").write_text(text(2400))
    levels = by_level(report("measure", "-m", model, "-f", tmp_path / "new.txt"))
    assert levels["high"]["bits_per_value"] < 1.3
    assert levels["high"]["kl"] < levels["q5_0"]["kl"]
    assert levels["compact"]["kl"] < levels["q4_0"]["kl"]
