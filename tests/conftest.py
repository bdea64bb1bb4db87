"""The fixtures that all the tests share.

There are three sizes of model. `model` is SmolLM2-135M, for what needs real weights. `tiny` models are random, and
have its vocabulary, so `text` makes their prompts too. `small` models are random, and need no download.
"""

import os
import signal
import sys
import time
from pathlib import Path

import llama_cpp
import models
import pytest
import tiny_models
from disk import Disk, build_interposer
from hypothesis import settings
from support.calibration import short_calibration
from support.command import report
from support.marks import in_full
from support.once import Once
from support.store import install_profile
from support.texts import PROSE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before -m selects by mark
def pytest_collection_modifyitems(items):
    for item in items:
        # These names include the fixtures that the test's own fixtures use.
        if "model" in item.fixturenames:
            item.add_marker(pytest.mark.real_model)
        if "calibration" in item.fixturenames:  # which takes minutes
            item.add_marker(pytest.mark.full)
    # With the tests that need the calibration first and together, pytest-xdist deals them all to one worker, and the
    # others do not stand idle until it is ready.
    items.sort(key=lambda item: "calibration" not in item.fixturenames)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """The cache folder of this test, and of every process that it starts."""
    monkeypatch.setenv("KVSEQ_DIR", str(tmp_path / "cache"))
    for setting in ("KVSEQ_MAX_SIZE", "KVSEQ_HOT_SIZE", "KVSEQ_AUTO_CALIBRATE"):
        monkeypatch.delenv(setting, raising=False)
    return tmp_path / "cache"


@pytest.fixture
def no_raw_tier(store, monkeypatch):
    """Every save of this test is compressed at once."""
    monkeypatch.setenv("KVSEQ_HOT_SIZE", "0")


@pytest.fixture(params=["raw", "compressed"])
def either_tier(request, store):
    """For a test that holds whether saves go to the raw tier or not."""
    if request.param == "compressed":
        request.getfixturevalue("no_raw_tier")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """once(name, make) calls make(folder) in one worker, and returns the result in all."""
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent
    return Once(run_folder / "once")


@pytest.fixture(scope="session")
def model(once):
    """The path of SmolLM2-135M. A test that uses this, even through another fixture, is marked `real_model`."""
    return Path(once("model", lambda _: models.fetch()))


@pytest.fixture(scope="session")
def requantized(model, once):
    """The same model with Q5_0 weights."""
    return Path(once("requantized", lambda folder: models.requantize(model, folder / "q5.gguf", "Q5_0")))


@pytest.fixture(scope="session")
def tiny(model, once):
    """tiny(family) is the path of a random model with SmolLM2's vocabulary and chat template."""

    def of_family(family="llama"):
        return Path(once(f"tiny-{family}", lambda folder: tiny_models.tiny(folder / f"{family}.gguf", family, model)))

    return of_family


@pytest.fixture(scope="session")
def small(once):
    """small(family) is the path of a random model with a token for each byte. `letters` makes its prompts."""

    def write_all(folder):
        for family in ("llama", "gemma3", "lfm2", "mamba"):
            tiny_models.tiny(folder / f"{family}.gguf", family)
        # The store remembers a model's digest, in a record, only once the file is two seconds old. That record must
        # not appear halfway through a test that counts files or bytes.
        time.sleep(3)
        return folder

    folder = Path(once("small", write_all))
    return lambda family="llama": folder / f"{family}.gguf"


@pytest.fixture(params=["tiny", *in_full("real")])
def any_model(request, model, tiny):
    """For a test that holds whatever the weights are: a `tiny` model, and in `make test-full` the real one too."""
    return model if request.param == "real" else tiny()


@pytest.fixture(scope="session")
def vocabulary(model):
    """A Llama that can only tokenize."""
    return llama_cpp.Llama(str(model), vocab_only=True, verbose=False)


@pytest.fixture(scope="session")
def text(vocabulary):
    """text(n, start) is prose of exactly n of SmolLM2's tokens, from about token `start` of PROSE."""
    tokens = vocabulary.tokenize(PROSE.encode())

    def cut(count, start=0):
        for begin in range(start, start + 50):
            wanted = tokens[begin : begin + count]
            spelled = vocabulary.detokenize(wanted)
            if vocabulary.tokenize(spelled) == wanted:
                return spelled.decode()
        raise AssertionError(f"no {count} tokens near token {start} tokenize to themselves")

    return cut


@pytest.fixture(scope="session")
def calibration(model):
    """The report of a short calibration of the real model. A test that uses this is marked `full`."""
    return short_calibration(model)


@pytest.fixture
def profile(calibration, store):
    """The path of that calibration's profile, installed in this test's cache."""
    return install_profile(calibration["profile"], store)


def calibrate_random_model(model, folder):
    return report("calibrate", "-m", model, "-c", 512, "--tokens", 2048, "--dir", folder)


@pytest.fixture
def any_calibration(request, any_model, model, once):
    """The report of a calibration of `any_model`."""
    if any_model == model:
        return request.getfixturevalue("calibration")
    return once("tiny-calibration", lambda folder: calibrate_random_model(any_model, folder))


@pytest.fixture
def any_profile(any_calibration, store):
    """The path of that calibration's profile, installed in this test's cache."""
    return install_profile(any_calibration["profile"], store)


@pytest.fixture(scope="session")
def small_calibration(small, once):
    """The report of a calibration of `small()`."""
    return once("small-calibration", lambda folder: calibrate_random_model(small(), folder))


@pytest.fixture
def small_profile(small_calibration, store):
    """The path of that calibration's profile, installed in this test's cache."""
    return install_profile(small_calibration["profile"], store)


@pytest.fixture(scope="session")
def interposer(once):
    if sys.platform != "linux":
        pytest.skip("it preloads a library as glibc does")
    return Path(once("interposer", lambda folder: build_interposer(folder / "interposer.so")))


@pytest.fixture
def disk(interposer, tmp_path, monkeypatch):
    """The disk of the processes that this test starts from now on. The test's own process is not affected."""
    monkeypatch.setenv("LD_PRELOAD", str(interposer))
    monkeypatch.setenv("RULE", str(tmp_path / "rule"))
    return Disk(tmp_path / "rule")
