"""The native tests again: for ARM under qemu, with clang and libc++ as on a Mac, with GCC 11, and under TSan.

On Debian these need g++-11, g++-aarch64-linux-gnu, qemu-user, clang, libc++-dev and libc++abi-dev.
"""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from builds import build

pytestmark = pytest.mark.full


def run_all(*program):
    names = subprocess.run(program, capture_output=True, text=True, check=True).stdout.split()
    assert {"every_machine_writes_the_same_bytes", "golden_files_decode_to_the_same_bits"} <= set(names)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda name: subprocess.run([*program, name], capture_output=True), names)
        for name, done in zip(names, results, strict=True):
            assert done.returncode == 0, (name, done.stderr)


def test_arm_gives_the_same_bytes():
    compilers = "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"
    folder = build(
        "arm", *compilers, "-DCMAKE_SYSTEM_NAME=Linux", "-DKVSEQ_SQLITE_LIBRARY=m", targets=["kvseq-codec-tests"]
    )
    run_all("qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", folder / "bin" / "kvseq-codec-tests")


def test_clang_and_libcxx():
    flags = "-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++", "-DCMAKE_CXX_FLAGS=-stdlib=libc++"
    run_all(build("clang", *flags, targets=["kvseq-tests", "kvseq_cli"]) / "bin" / "kvseq-tests")


def test_the_gcc_of_ubuntu_22_04():
    flags = "-DCMAKE_C_COMPILER=gcc-11", "-DCMAKE_CXX_COMPILER=g++-11"
    run_all(build("gcc-11", *flags, targets=["kvseq-tests", "kvseq_cli"]) / "bin" / "kvseq-tests")


def test_no_data_races(tiny, text, tmp_path):
    flags = "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-O1", "-DKVSEQ_SANITIZE=thread"
    programs = build("threads", *flags, targets=["kvseq-tests", "kvseq_cli"]) / "bin"
    run_all(programs / "kvseq-tests")

    # The save queue, a restore, a fetch and the drafter. One thread for ggml, whose own barriers TSan cannot see.
    def command(*words):
        return json.loads(subprocess.check_output([programs / "kvseq", *words, "-t", "1", "--json"]))

    for family, more in (("llama", ["--spec-type", "kvseq-trie"]), ("gemma3", [])):
        prompt = "-m", tiny(family), "-p", text(600), "--shared", tmp_path / "shared"
        command("warm", *prompt)
        assert command("run", *prompt, "-n", "30", "--dir", tmp_path / family, *more)["cached_tokens"] == 599
