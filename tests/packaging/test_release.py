"""Installing, away from the checkout, and living beside another llama.cpp."""

import ctypes
import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import llama_cpp
import pytest
from builds import build, cmake, shared_library
from support import ROOT, python, refusal, save_state

import pykvseq

LIBRARY = Path(llama_cpp.llama_cpp._lib._name)
ASK = """
import sys, llama_cpp, pykvseq
llm = llama_cpp.Llama(sys.argv[1], verbose=False)
cache = pykvseq.attach(llm)
llm(sys.argv[2], max_tokens=1)
print(cache.restored_tokens)
"""


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def stand_in_library(folder, source, *flags):
    """Make a libllama that has some functions changed, and takes all the others from the real one."""
    shared_library(
        folder / "libllama.so", source, *flags, "-Wl,--no-as-needed", LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}"
    )
    for other in LIBRARY.parent.glob("lib[gm]*"):
        (folder / other.name).symlink_to(other)


def test_installing_asks_for_no_particular_llama_cpp_python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert [name for name in project["dependencies"] if "llama" in name] == ["llama-cpp-python"]
    assert project["optional-dependencies"]["pinned"] == [f"llama-cpp-python=={llama_cpp.__version__}"]


def test_with_another_llama_cpp_python_attach_warns_and_runs_uncached(tiny, text):
    done = call(
        sys.executable, "-c", "import llama_cpp; llama_cpp.__version__ = '0.3.2'" + ASK, tiny("llama"), text(50)
    )
    assert (done.stdout, "without the cache: llama-cpp-python is 0.3.2" in done.stderr) == ("0\n", True)
    assert pykvseq.Store().stats()["tokens"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it links as GNU ld does")
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ('const char *llama_version(void) { return "9.9.9"; }', "is llama.cpp 9.9.9"),
        (
            "long llama_state_seq_get_data_ext(void *c, char *to, long n) { *to = 7; return n; }",
            "in a format that kvseq was not built for",
        ),
    ],
    ids=["another ABI", "another state format"],
)
def test_with_another_libllama_nothing_crashes(tiny, text, tmp_path, change, cause):
    stand_in_library(tmp_path, change)
    done = call(
        sys.executable, "-c", ASK, tiny("llama"), text(50), env=os.environ | {"LLAMA_CPP_LIB_PATH": str(tmp_path)}
    )
    assert (done.stdout, cause in done.stderr) == ("0\n", True), done.stderr


# The real defaults, with one more number at OFFSET. What follows it moves, up to the padding that ends at END.
OTHER_PARAMS = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
typedef struct { char bytes[SIZE]; } Own;
typedef struct { char bytes[END > SIZE ? END : SIZE]; } Other;
Other llama_context_default_params(void) {
    Own own = ((Own (*)(void))dlsym(RTLD_NEXT, "llama_context_default_params"))();
    Other other = {0};
    memcpy(other.bytes, own.bytes, SIZE);
    memmove(other.bytes + OFFSET + 4, other.bytes + OFFSET, END - OFFSET - 4);
    return other;
}
void *llama_init_from_model(void) { abort(); }
"""
PARAMS = llama_cpp.llama_context_params
SIZE = ctypes.sizeof(PARAMS)


@pytest.mark.skipif(sys.platform != "linux", reason="it links as GNU ld does")
@pytest.mark.parametrize(
    ("offset", "end"),
    [(PARAMS.n_threads.offset, PARAMS.cb_eval.offset), (SIZE, SIZE + 8)],
    ids=["of the same size", "with a field at the end"],
)
def test_a_libllama_of_the_same_name_with_other_structures_is_refused(small, tmp_path, offset, end):
    stand_in_library(tmp_path, OTHER_PARAMS, "-D_GNU_SOURCE", f"-DSIZE={SIZE}", f"-DOFFSET={offset}", f"-DEND={end}")
    words = "run", "-m", small(), "-p", "Hi", "--rope-freq-base", 50
    assert "llama_context_params" in refusal(*words, env={"LLAMA_CPP_LIB_PATH": str(tmp_path)})


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_runs_the_main_job(model, text, tmp_path, source):
    """Of the last commit, for "git"."""
    if source == "git":
        target = f"git+{ROOT.as_uri()}"
    else:
        hook = f"import scikit_build_core.build as b; b.build_{source}({str(tmp_path / 'dist')!r})"
        call(sys.executable, "-c", hook, cwd=ROOT)
        (target,) = (tmp_path / "dist").iterdir()
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    own = json.loads(distribution("llama-cpp-python").read_text("direct_url.json"))["url"]  # the wheel that make kept
    call(programs / "pip", "install", own, target, cwd=tmp_path)
    call(programs / "kvseq", "warm", "-m", model, "-p", text(200), cwd=tmp_path)
    assert call(programs / "python", "-c", ASK, model, text(200), cwd=tmp_path).stdout == "199\n"


@pytest.mark.full
def test_a_c_program_links_to_what_cmake_installs(tiny, text, tmp_path):
    cmake("--install", build("installed", targets=["kvseq", "kvseq_cli"]), "--prefix", tmp_path / "prefix")
    cmake("-S", ROOT / "examples", "-B", tmp_path / "example", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    cmake("--build", tmp_path / "example")
    save_state(tiny("llama"), tmp_path / "state", text(100))
    assert "came back exactly" in call(tmp_path / "example" / "roundtrip", tiny("llama"), tmp_path / "state").stdout
    words = tmp_path / "prefix" / "bin" / "kvseq", "run", "-m", tiny("llama"), "-p", text(50), "-n", 1, "--json"
    assert [json.loads(call(*words).stdout)["cached_tokens"] for _ in range(2)] == [0, 49]


def test_python_needs_no_memory_that_is_writable_and_executable(small):
    """Apple Silicon refuses it to ffi.callback()."""
    program = """
import sys, cffi, support
def refuse(*_): raise MemoryError("Cannot allocate write+execute memory for ffi.callback()")
cffi.FFI.callback = refuse
import pykvseq
llm = support.load(sys.argv[1])
with pykvseq.attach(llm, shared="file:///no/such/folder"):
    support.prefilled(llm, support.letters(300))
"""
    assert "the folder /no/such does not exist" in python(program, small()).stderr
