"""The codec's products on ggml's back ends, which must change no bit."""

import os
import subprocess
import sys

import pytest
from builds import cmake
from support import ROOT, build_setting, kvseq, load, report, sequence_buffer

import pykvseq

# Loads a back end if one is given, and then compresses and decompresses.
ROUND_TRIP = """
import pathlib, sys, llama_cpp, pykvseq
folder, model, *module = sys.argv[1:]
assert not module or llama_cpp.llama_cpp._lib.ggml_backend_load(module[0].encode())
packed = pykvseq.compress(pathlib.Path(folder, "state").read_bytes(), model)
pathlib.Path(folder, "packed").write_bytes(packed)
pathlib.Path(folder, "restored").write_bytes(pykvseq.decompress(packed, model))
"""


def round_trip_on(device, model, text, folder, *module):
    """Return what was said on the way."""
    llm = load(model, n_ctx=1280)
    llm.eval(llm.tokenize(text(1200).encode()))
    (folder / "state").write_bytes(sequence_buffer(llm))
    packed = pykvseq.compress(sequence_buffer(llm), model)
    done = subprocess.run(
        [sys.executable, "-c", ROUND_TRIP, folder, model, *module],
        env=os.environ | {"KVSEQ_DEVICE": device, "GGML_VK_VISIBLE_DEVICES": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert (folder / "packed").read_bytes() == packed
    assert (folder / "restored").read_bytes() == pykvseq.decompress(packed, model)
    return done.stderr


@pytest.mark.full
def test_ggmls_cpu_back_end(profile, model, text, tmp_path):
    """The weights are f16, so this back end rounds the inputs to half precision too, as Metal does."""
    said = round_trip_on("CPU", model, text, tmp_path)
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
def test_vulkan(profile, model, text, tmp_path):
    """It needs a Vulkan driver, such as Debian's mesa-vulkan-drivers, and `make build/vulkan-sdk`."""
    sdk, folder = ROOT / "build" / "vulkan-sdk", ROOT / "build" / "vulkan"
    flags = ["-DGGML_VULKAN=ON", "-DGGML_BACKEND_DL=ON", "-DGGML_NATIVE=OFF", "-DCMAKE_BUILD_TYPE=None"]
    environment = os.environ | {"VULKAN_SDK": str(sdk)}
    source = build_setting("llama_tree")
    cmake("-S", source, "-B", folder, "-G", "Ninja", "-DLLAMA_BUILD_COMMON=OFF", *flags, env=environment)
    cmake("--build", folder, "--target", "ggml-vulkan", env=environment)
    assert "kvseq" not in round_trip_on("Vulkan0", model, text, tmp_path, folder / "bin" / "libggml-vulkan.so")
