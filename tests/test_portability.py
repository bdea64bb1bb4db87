"""The native tests again, built for ARM and run under qemu, and built with clang and libc++ as on a Mac.

On Debian these need g++-aarch64-linux-gnu, qemu-user, clang, libc++-dev and libc++abi-dev.
"""

import re
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT

pytestmark = pytest.mark.full


def run_all(*program):
    names = subprocess.run(program, capture_output=True, text=True, check=True).stdout.split()
    assert "every_machine_writes_the_same_bytes" in names
    with ThreadPoolExecutor(2) as pool:
        for name, done in zip(
            names, pool.map(lambda n: subprocess.run([*program, n], capture_output=True), names), strict=True
        ):
            assert done.returncode == 0, (name, done.stderr)


def build(name, *flags, target):
    folder = ROOT / "build" / name
    cmake = Path(sysconfig.get_path("scripts")) / "cmake"
    cache = (ROOT / "build" / "sanitized" / "CMakeCache.txt").read_text()
    known = re.findall(r"^(KVSEQ_(?:LLAMA_LIB_DIR|EIGEN_INCLUDE|SQLITE_INCLUDE)):\w+(=.*)", cache, re.MULTILINE)
    configure = [
        cmake,
        "-S",
        ROOT,
        "-B",
        folder,
        "-G",
        "Ninja",
        "-DKVSEQ_DEVELOPER=ON",
        *(f"-D{a}{b}" for a, b in known),
    ]
    subprocess.run([*configure, *flags], check=True)
    subprocess.run([cmake, "--build", folder, "--target", *target], check=True)
    return folder / "bin"


def test_arm_gives_the_same_bytes():
    compilers = "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"
    folder = build(
        "arm", *compilers, "-DCMAKE_SYSTEM_NAME=Linux", "-DKVSEQ_SQLITE_LIBRARY=m", target=["kvseq-codec-tests"]
    )
    run_all("qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", folder / "kvseq-codec-tests")


def test_clang_and_libcxx():
    flags = "-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++", "-DCMAKE_CXX_FLAGS=-stdlib=libc++"
    run_all(build("clang", *flags, target=["kvseq-tests", "kvseq_cli"]) / "kvseq-tests")
