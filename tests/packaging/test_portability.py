"""The native tests pass for ARM under qemu, with clang and libc++ as on a Mac, and with GCC 11. TSan finds no race.

On Debian these need g++-11, g++-aarch64-linux-gnu, qemu-user, clang, libc++-dev and libc++abi-dev.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.builds import build, cmake
from support.paths import BUILD, ROOT
from support.processes import call

pytestmark = pytest.mark.full


def run_native_tests(*program):
    names = call(*program).stdout.split()
    assert {"every_machine_writes_the_same_bytes", "golden_files_decode_to_the_same_bits"} <= set(names)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: call(*program, name, cwd=ROOT), names))


def compilers(c, cxx):
    return f"-DCMAKE_C_COMPILER={c}", f"-DCMAKE_CXX_COMPILER={cxx}"


def test_arm_gives_the_same_bytes():
    # The codec's tests need no SQLite, so any library that the target has will do in its place.
    flags = "-DCMAKE_SYSTEM_NAME=Linux", "-DKVSEQ_SQLITE_LIBRARY=m"
    cross_compilers = compilers("aarch64-linux-gnu-gcc", "aarch64-linux-gnu-g++")
    folder = build("arm", *cross_compilers, *flags, targets=["kvseq-codec-tests"])
    qemu = "qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"
    run_native_tests(*qemu, folder / "bin" / "kvseq-codec-tests")


def test_clang_and_libcxx():
    flags = *compilers("clang", "clang++"), "-DCMAKE_CXX_FLAGS=-stdlib=libc++"
    folder = build("clang", *flags, targets=["kvseq-tests", "kvseq_cli"])
    run_native_tests(folder / "bin" / "kvseq-tests")


def test_the_gcc_of_ubuntu_22_04():
    folder = build("gcc-11", *compilers("gcc-11", "g++-11"), targets=["kvseq-tests", "kvseq_cli"])
    run_native_tests(folder / "bin" / "kvseq-tests")


def test_no_data_races(tiny, text, tmp_path):
    """All the native tests under ThreadSanitizer, and the command through a save, a fetch, a restore and a draft."""
    folder = BUILD / "threads"  # which the Makefile has configured
    cmake("--build", folder, "--target", "kvseq-tests", "kvseq_cli")
    run_native_tests(folder / "bin" / "kvseq-tests")

    def command(*words):
        one_thread = "-t", 1  # for ggml, whose own barriers TSan cannot see
        return json.loads(call(folder / "bin" / "kvseq", *words, *one_thread, "--json").stdout)

    for family, flags in [("llama", ["--spec-type", "kvseq-trie"]), ("gemma3", [])]:
        words = "-m", tiny(family), "-p", text(600), "--shared", tmp_path / "shared"
        command("warm", *words)
        assert command("run", *words, "-n", 30, "--dir", tmp_path / family, *flags)["cached_tokens"] == 599
