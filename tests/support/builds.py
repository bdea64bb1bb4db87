"""What the tests compile: small libraries, and other builds of kvseq."""

import subprocess
import sysconfig
from pathlib import Path

from support import ROOT, build_setting

CMAKE = Path(sysconfig.get_path("scripts")) / "cmake"


def cmake(*words, **options):
    subprocess.run([CMAKE, *words], check=True, **options)


def shared_library(path, source, *flags):
    command = "cc", "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-x", "none", *flags
    subprocess.run(command, input=source, text=True, check=True)


def build(name, *flags, targets):
    """Start from what `make sanitized` found."""
    folder = ROOT / "build" / name
    known = (f"-DKVSEQ_{key}={build_setting(key)}" for key in ("LLAMA_LIB_DIR", "EIGEN_INCLUDE", "SQLITE_INCLUDE"))
    cmake("-S", ROOT, "-B", folder, "-G", "Ninja", "-DKVSEQ_DEVELOPER=ON", "-DKVSEQ_WERROR=ON", *known, *flags)
    cmake("--build", folder, "--target", *targets)
    return folder
