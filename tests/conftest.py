import ctypes
import functools
import shutil
import sys
from pathlib import Path

import llama_cpp
import models
import pytest
import tiny_models
from disk import Disk, build_interposer
from hypothesis import settings
from support import PROSE, report

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """The cache folder of this test, and of every process that it starts."""
    monkeypatch.setenv("KVSEQ_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KVSEQ_MAX_SIZE", raising=False)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def model():
    return models.fetch()


@pytest.fixture(scope="session")
def requantized(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("requantized") / "q5.gguf"
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.allow_requantize = llama_cpp.LLAMA_FTYPE_MOSTLY_Q5_0, True
    assert llama_cpp.llama_model_quantize(bytes(model), bytes(path), ctypes.byref(params)) == 0
    return path


@pytest.fixture(scope="session")
def tiny(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda family: tiny_models.tiny(folder / f"{family}.gguf", family, model))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Tiny models that load sooner, with a token for each byte: `letters` makes their prompts."""
    folder = tmp_path_factory.mktemp("small")
    return functools.cache(lambda family="llama": tiny_models.tiny(folder / f"{family}.gguf", family))


@pytest.fixture(scope="session")
def interposer(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("it preloads a library as glibc does")
    path = tmp_path_factory.mktemp("interposer") / "interposer.so"
    build_interposer(path)
    return path


@pytest.fixture
def disk(interposer, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(interposer))
    monkeypatch.setenv("RULE", str(tmp_path / "rule"))
    return Disk(tmp_path / "rule")


@pytest.fixture(scope="session")
def vocabulary(model):
    return llama_cpp.Llama(str(model), vocab_only=True, verbose=False)


@pytest.fixture(scope="session")
def text(vocabulary):
    """text(n, start) is prose of exactly n tokens."""
    tokens = vocabulary.tokenize(PROSE.encode())

    def cut(count, start=0):
        for at in range(start, start + 50):
            piece = vocabulary.detokenize(tokens[at : at + count])
            if vocabulary.tokenize(piece) == tokens[at : at + count]:
                return piece.decode()
        raise AssertionError("no stretch tokenizes to itself")

    return cut


@pytest.fixture(scope="session")
def calibration(model, tmp_path_factory):
    """The report of a small calibration, made once."""
    folder = tmp_path_factory.mktemp("calibrated")
    return report("calibrate", "-m", model, "-c", 768, "--tokens", 4096, "--dir", folder)


@pytest.fixture
def profile(calibration, store):
    """Install that calibration's profile in this test's cache."""
    (store / "profiles").mkdir(parents=True)
    return Path(shutil.copy(calibration["profile"], store / "profiles"))
