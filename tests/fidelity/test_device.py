"""On ggml's back ends, the codec's products change no bit, and a cache that lives there is restored exactly."""

import os
import platform

import pytest
import tiny_models
from support.architectures import judge_in_child, write_models
from support.builds import build_setting, cmake, shared_library
from support.command import by_level, kvseq, report, run
from support.llama import state_of
from support.paths import BUILD
from support.processes import python

import pykvseq

ROUND_TRIP = """
import pathlib, sys, pykvseq
folder = pathlib.Path(sys.argv[1])
model = sys.argv[2]
packed = pykvseq.compress((folder / "state").read_bytes(), model)
(folder / "packed").write_bytes(packed)
(folder / "restored").write_bytes(pykvseq.decompress(packed, model))
"""

LOADS_A_BACK_END = """
void *ggml_backend_load(const char *);
__attribute__((constructor)) static void load(void) { ggml_backend_load(MODULE); }
"""


def build_vulkan_loader():
    """Build ggml's Vulkan back end, and return a library that loads it when preloaded."""
    folder = BUILD / "vulkan"
    flags = ["-DGGML_VULKAN=ON", "-DGGML_BACKEND_DL=ON", "-DGGML_NATIVE=OFF", "-DCMAKE_BUILD_TYPE=None"]
    env = os.environ | {"VULKAN_SDK": str(BUILD / "vulkan-sdk")}
    cmake("-S", build_setting("llama_tree"), "-B", folder, "-G", "Ninja", "-DLLAMA_BUILD_COMMON=OFF", *flags, env=env)
    cmake("--build", folder, "--target", "ggml-vulkan", env=env)

    loader = folder / "loader.so"
    libraries = build_setting("llama_lib_dir")
    module = f'-DMODULE="{folder}/bin/libggml-vulkan.so"'
    shared_library(loader, LOADS_A_BACK_END, module, f"{libraries}/libggml.so", f"-Wl,-rpath,{libraries}")
    return loader


@pytest.fixture(scope="module")
def vulkan(once):
    """The environment in which a process has the device Vulkan0.

    It needs Debian's mesa-vulkan-drivers and libvulkan-dev, or the like, and `make build/vulkan-sdk`.
    """
    return {"LD_PRELOAD": once("vulkan", lambda _: build_vulkan_loader()), "GGML_VK_VISIBLE_DEVICES": "0"}


def check_same_bytes_in(env, model, text, folder):
    """Check that a process with that environment codes a state as this one does. Return its standard error."""
    state = state_of(model, text(1200), n_ctx=1280)
    (folder / "state").write_bytes(state)
    done = python(ROUND_TRIP, folder, model, env=env, timeout=None)
    packed = pykvseq.compress(state, model)
    assert (folder / "packed").read_bytes() == packed
    assert (folder / "restored").read_bytes() == pykvseq.decompress(packed, model)
    return done.stderr


@pytest.mark.full
def test_ggmls_cpu_back_end(profile, model, text, tmp_path):
    """The weights are f16, so this back end rounds the inputs to half precision too, as Metal does."""
    env = {"KVSEQ_DEVICE": "CPU"}
    warnings = check_same_bytes_in(env, model, text, tmp_path)
    (tmp_path / "text").write_text(text(320))
    back_end = report("measure", "-m", model, "-f", tmp_path / "text", env=env)["codec_back_end"]
    if platform.machine() == "x86_64":
        assert back_end == "CPU"
        assert "kvseq" not in warnings
    else:  # on ARM it sums in half precision, which the codec notices
        assert back_end == "its own CPU kernels"
        assert "kvseq" in warnings


def test_without_such_a_device_the_cpu_does_it(small):
    words = "run", "-m", small(), "-p", "Hello", "-n", 1, "-ngl", 99
    assert "which is not one of none, " in kvseq(*words, env={"KVSEQ_DEVICE": "Abacus"}).stderr
    assert "KVSEQ_DEVICE" not in kvseq(*words).stderr


@pytest.mark.full
def test_products_on_vulkan(vulkan, profile, model, text, tmp_path):
    log = check_same_bytes_in(vulkan | {"KVSEQ_DEVICE": "Vulkan0", "GGML_VK_PERF_LOGGER": "1"}, model, text, tmp_path)
    assert "MUL_MAT f16" in log
    assert "kvseq" not in log


@pytest.mark.full
@pytest.mark.parametrize(("architecture", "buffer"), [("llama", "KV"), ("qwen35", "KV"), ("mamba2", "RS")])
def test_a_cache_on_vulkan_is_restored_exactly(vulkan, tmp_path, architecture, buffer):
    model = write_models(tmp_path, f"^{architecture}$")[0]
    found = judge_in_child(model, tmp_path, vulkan)
    assert f"Vulkan0 {buffer} buffer size" in found["log"]
    assert found["verdict"] == ("predictive" if buffer == "KV" else "lossless only")


@pytest.mark.full
def test_ngl_puts_the_model_and_the_codec_on_vulkan(vulkan, text, tmp_path):
    model = tiny_models.tiny(tmp_path / "tiny.gguf", "llama")
    on_gpu = "-ngl", 99
    report("calibrate", "-m", model, "-c", 512, "--tokens", 512, *on_gpu, env=vulkan)
    (tmp_path / "text").write_text(text(100))
    measured = report("measure", "-m", model, "-f", tmp_path / "text", *on_gpu, env=vulkan)
    assert measured["back_end"].split()[0] == measured["codec_back_end"] == "Vulkan0"
    rows = by_level(measured)
    assert rows["high"]["kl"] < rows["q5_0"]["kl"]

    assert run(model, text(60), *on_gpu, env=vulkan)["cached_tokens"] == 0
    warm = run(model, text(60), *on_gpu, env=vulkan)
    assert warm["cached_tokens"] == warm["prompt_tokens"] - 1
