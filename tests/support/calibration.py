"""The short calibration of the real model, which takes minutes. It is kept for as long as it would come out alike."""

import hashlib
import os
import subprocess
from pathlib import Path

import llama_cpp

from support.command import report
from support.once import Once
from support.paths import BUILD, ROOT

FLAGS = "-c", 768, "--tokens", 4096
# The layers that calibration runs on, as `make install` compiled them.
LAYERS = "base", "entropy*", "kernels", "state", "codec*", "ggml", "options", "model", "engine", "llama", "calibrate*"
# Its way from the command line to those layers. The rest of `api` and `cli` changes far more often.
ENTRY_POINTS = "cli/calibrate.cpp", "cli/flags.cpp", "api/commands.cpp"


def digest_of_inputs(model):
    cpu = subprocess.check_output(["sh", ROOT / "tools" / "cpu_key.sh"], text=True)
    digest = hashlib.sha256(repr((FLAGS, cpu, llama_cpp.__version__)).encode())
    files = [model, *(ROOT / "native" / name for name in ENTRY_POINTS)]
    for layer in LAYERS:
        libraries = sorted((BUILD / "wheel" / "native").glob(f"libkvseq_{layer}.a"))
        assert libraries, layer
        files += libraries
    if "KVSEQ_COMMAND" in os.environ:
        files.append(Path(os.environ["KVSEQ_COMMAND"]))
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def short_calibration(model):
    """Return its report, which names the profile."""
    kept = Once(model.parent.parent / "calibrations")  # beside the folder of models
    return kept(digest_of_inputs(model), lambda folder: report("calibrate", "-m", model, *FLAGS, "--dir", folder))
