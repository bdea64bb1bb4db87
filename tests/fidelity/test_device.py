"""ggml's back ends: the codec's products there, which must change no bit, and a model whose cache lives there."""

import os
import subprocess
import sys

import pytest
import tiny_models
from architectures import judge_apart, write_models
from builds import cmake, shared_library
from support import ROOT, build_setting, kvseq, load, report, run, sequence_buffer

import pykvseq

ROUND_TRIP = """
import pathlib, sys, pykvseq
folder, model = sys.argv[1:]
packed = pykvseq.compress(pathlib.Path(folder, "state").read_bytes(), model)
pathlib.Path(folder, "packed").write_bytes(packed)
pathlib.Path(folder, "restored").write_bytes(pykvseq.decompress(packed, model))
"""
LOADER = """
void *ggml_backend_load(const char *);
__attribute__((constructor)) static void load(void) { ggml_backend_load(MODULE); }
"""


@pytest.fixture(scope="module")
def vulkan():
    """The environment in which a process has Vulkan0.

    It needs Debian's mesa-vulkan-drivers and libvulkan-dev, or the like, and `make build/vulkan-sdk`.
    """
    sdk, folder = ROOT / "build" / "vulkan-sdk", ROOT / "build" / "vulkan"
    flags = ["-DGGML_VULKAN=ON", "-DGGML_BACKEND_DL=ON", "-DGGML_NATIVE=OFF", "-DCMAKE_BUILD_TYPE=None"]
    environment = os.environ | {"VULKAN_SDK": str(sdk)}
    source, libraries = build_setting("llama_tree"), build_setting("llama_lib_dir")
    cmake("-S", source, "-B", folder, "-G", "Ninja", "-DLLAMA_BUILD_COMMON=OFF", *flags, env=environment)
    cmake("--build", folder, "--target", "ggml-vulkan", env=environment)
    module = f'-DMODULE="{folder}/bin/libggml-vulkan.so"'
    shared_library(folder / "loader.so", LOADER, module, f"{libraries}/libggml.so", f"-Wl,-rpath,{libraries}")
    return {"LD_PRELOAD": str(folder / "loader.so"), "GGML_VK_VISIBLE_DEVICES": "0"}


def round_trip_in(environment, model, text, folder):
    """Return what was said on the way."""
    llm = load(model, n_ctx=1280)
    llm.eval(llm.tokenize(text(1200).encode()))
    (folder / "state").write_bytes(sequence_buffer(llm))
    packed = pykvseq.compress(sequence_buffer(llm), model)
    command = sys.executable, "-c", ROUND_TRIP, folder, model
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (folder / "packed").read_bytes() == packed
    assert (folder / "restored").read_bytes() == pykvseq.decompress(packed, model)
    return done.stderr


@pytest.mark.full
def test_ggmls_cpu_back_end(profile, model, text, tmp_path):
    """The weights are f16, so this back end rounds the inputs to half precision too, as Metal does."""
    said = round_trip_in({"KVSEQ_DEVICE": "CPU"}, model, text, tmp_path)
    (tmp_path / "text").write_text(text(320))
    used = report("measure", "-m", model, "-f", tmp_path / "text", env={"KVSEQ_DEVICE": "CPU"})["codec_back_end"]
    # On ARM it sums in half precision, which the codec notices.
    assert (used, "kvseq" in said) == (
        ("CPU", False) if os.uname().machine == "x86_64" else ("its own CPU kernels", True)
    )


def test_without_such_a_device_the_cpu_does_it(tiny):
    words = "run", "-m", tiny("llama"), "-p", "Hello", "-n", 1, "-ngl", 99
    assert "which is not one of none, " in kvseq(*words, env={"KVSEQ_DEVICE": "Abacus"}).stderr
    assert "KVSEQ_DEVICE" not in kvseq(*words).stderr


@pytest.mark.full
def test_products_on_vulkan(vulkan, profile, model, text, tmp_path):
    said = round_trip_in(vulkan | {"KVSEQ_DEVICE": "Vulkan0", "GGML_VK_PERF_LOGGER": "1"}, model, text, tmp_path)
    assert "MUL_MAT f16" in said
    assert "kvseq" not in said


@pytest.mark.full
@pytest.mark.parametrize(("architecture", "buffer"), [("llama", "KV"), ("qwen35", "KV"), ("mamba2", "RS")])
def test_a_cache_on_vulkan_is_restored_exactly(vulkan, tmp_path, architecture, buffer):
    model = write_models(tmp_path, f"^{architecture}$")[0]
    verdict = judge_apart(model, tmp_path, vulkan)
    assert f"Vulkan0 {buffer} buffer size" in verdict["log"]
    assert verdict["verdict"] == ("predictive" if buffer == "KV" else "lossless only")


@pytest.mark.full
def test_ngl_puts_the_model_and_the_codec_on_vulkan(vulkan, text, tmp_path):
    model, flags = tiny_models.tiny(tmp_path / "tiny.gguf", "llama"), ("-ngl", 99)
    report("calibrate", "-m", model, "-c", 512, "--tokens", 512, *flags, env=vulkan)
    (tmp_path / "text").write_text(text(100))
    measured = report("measure", "-m", model, "-f", tmp_path / "text", *flags, env=vulkan)
    assert measured["back_end"].split()[0] == measured["codec_back_end"] == "Vulkan0"
    kl = {row["level"]: row["kl"] for row in measured["results"]}
    assert kl["high"] < kl["q5_0"]
    cold, warm = (run(model, text(60), *flags, env=vulkan) for _ in range(2))
    assert (cold["cached_tokens"], warm["cached_tokens"]) == (0, warm["prompt_tokens"] - 1)
