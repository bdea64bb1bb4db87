"""Installing, away from the checkout, and living beside another llama.cpp."""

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
from support import ROOT, save_state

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
    """The library has one function changed, and takes all the others from the real one."""
    link = "-Wl,--no-as-needed", LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}"
    shared_library(tmp_path / "libllama.so", change, *link)
    for other in LIBRARY.parent.glob("lib[gm]*"):
        (tmp_path / other.name).symlink_to(other)
    done = call(
        sys.executable, "-c", ASK, tiny("llama"), text(50), env=os.environ | {"LLAMA_CPP_LIB_PATH": str(tmp_path)}
    )
    assert (done.stdout, cause in done.stderr) == ("0\n", True), done.stderr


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
