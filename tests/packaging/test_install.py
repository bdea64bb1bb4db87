"""kvseq installs through pip and through CMake, and works away from the checkout."""

import json
import sys
from importlib.metadata import distribution

import llama_cpp
import pytest
from llama_server import running
from support.builds import build, cmake
from support.llama import save_state
from support.paths import ROOT
from support.processes import PRINTS_RESTORED_TOKENS, call
from support.stock import usual_program


def test_installing_asks_for_no_particular_llama_cpp_python():
    requirements = distribution("kvseq").requires
    assert [name for name in requirements if "llama" in name and "extra" not in name] == ["llama-cpp-python"]
    assert f'llama-cpp-python=={llama_cpp.__version__}; extra == "pinned"' in requirements


def requirement_for(source, folder):
    """Return what pip installs kvseq from. For "git" that is the last commit, and not the working tree."""
    if source == "git":
        return f"git+{ROOT.as_uri()}"
    hook = f"import sys, scikit_build_core.build as backend; backend.build_{source}(sys.argv[1])"
    call(sys.executable, "-c", hook, folder, cwd=ROOT)
    (archive,) = folder.iterdir()
    return archive


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_runs_the_main_job(model, text, tmp_path, source):
    requirement = requirement_for(source, tmp_path / "dist")
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    # The wheel that the Makefile kept spares this test a build of llama.cpp.
    llama_wheel = json.loads(distribution("llama-cpp-python").read_text("direct_url.json"))["url"]
    call(programs / "pip", "install", llama_wheel, requirement, cwd=tmp_path)
    call(programs / "kvseq", "warm", "-m", model, "-p", text(200), cwd=tmp_path)
    assert call(programs / "python", "-c", PRINTS_RESTORED_TOKENS, model, text(200), cwd=tmp_path).stdout == "199\n"


@pytest.mark.full
def test_an_install_for_serve_alone_has_no_llama_cpp_python(tiny, text, tmp_path):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    call(programs / "pip", "install", ROOT, cwd=tmp_path, env={"KVSEQ_SERVE_ONLY": "1"})
    call(programs / "pip", "check")
    assert "llama" not in call(programs / "pip", "list").stdout
    for expected in (100, 1):
        with running([programs / "kvseq", "serve", "--llama-server", usual_program(), "-m", tiny()], []) as server:
            assert server.complete(text(100))["prompt_n"] == expected
    assert json.loads(call(programs / "kvseq", "cache", "stats", "--json").stdout)["tokens"] == 100
    assert "not installed" in call(programs / "kvseq", "doctor").stdout


@pytest.mark.full
def test_a_c_program_links_to_what_cmake_installs(tiny, text, tmp_path):
    prefix = tmp_path / "prefix"
    example = tmp_path / "example"
    cmake("--install", build("installed", targets=["kvseq", "kvseq_cli"]), "--prefix", prefix)
    cmake("-S", ROOT / "examples", "-B", example, f"-DCMAKE_PREFIX_PATH={prefix}")
    cmake("--build", example)
    save_state(tiny(), tmp_path / "state", text(100))
    assert "came back exactly" in call(example / "roundtrip", tiny(), tmp_path / "state").stdout

    command = prefix / "bin" / "kvseq", "run", "-m", tiny(), "-p", text(50), "-n", 1, "--json"
    assert json.loads(call(*command).stdout)["cached_tokens"] == 0
    assert json.loads(call(*command).stdout)["cached_tokens"] == 49
