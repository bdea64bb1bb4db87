"""What the tests compile: small libraries, and other builds of kvseq."""

import re
import subprocess
import sysconfig
from pathlib import Path

from support.paths import BUILD, ROOT

CMAKE = Path(sysconfig.get_path("scripts")) / "cmake"


def cmake(*words, **options):
    subprocess.run([CMAKE, *words], check=True, **options)


def shared_library(path, source, *flags):
    """Compile the text of a C file."""
    command = ["cc", "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-x", "none", *flags]
    subprocess.run(command, input=source, text=True, check=True)


def build_setting(name):
    """Return the CMake variable KVSEQ_<NAME>, as `make sanitized` found it."""
    cache = (BUILD / "sanitized" / "CMakeCache.txt").read_text()
    return re.findall(rf"^KVSEQ_{name.upper()}:\w+=(.*)", cache, re.MULTILINE)[0]


def build(name, *flags, targets):
    """Build kvseq in build/NAME, with the dependencies that `make sanitized` found. Return that folder."""
    folder = BUILD / name
    known = [f"-DKVSEQ_{key}={build_setting(key)}" for key in ("LLAMA_LIB_DIR", "EIGEN_INCLUDE", "SQLITE_INCLUDE")]
    cmake("-S", ROOT, "-B", folder, "-G", "Ninja", "-DKVSEQ_DEVELOPER=ON", "-DKVSEQ_WERROR=ON", *known, *flags)
    cmake("--build", folder, "--target", *targets)
    return folder
