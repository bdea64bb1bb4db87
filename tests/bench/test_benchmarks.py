"""bench/run.py: the docs' tables are what their JSON renders to, and every section runs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import llama_server
import pytest

ROOT = Path(__file__).parents[2]


def run_bench(*arguments, root=ROOT):
    command = [sys.executable, root / "bench" / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def table_names(results_folder):
    return {name for path in results_folder.glob("*.json") for name in json.loads(path.read_bytes())}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def checkout(tmp_path):
    """A copy of the benchmarks and the docs, which a test may change."""
    for folder in ("bench", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_the_docs_show_the_committed_results():
    done = run_bench("--check")
    assert done.returncode == 0, done.stderr


def test_a_result_that_the_docs_do_not_show_is_noticed(checkout):
    path = checkout / "docs" / "results" / "store.json"
    tables = json.loads(path.read_bytes())
    tables["eviction"]["rows"][0]["% reused"] += 1
    tables["unplaced"] = tables["lookup"]
    path.write_text(json.dumps(tables))

    done = run_bench("--check", root=checkout)
    assert done.returncode == 1
    assert "The tables of benchmarks.md differ" in done.stderr
    assert "No page shows the table 'unplaced'" in done.stderr


def test_a_marker_with_no_end_is_refused(checkout):
    markers = "<!-- table: lookup -->\nProse to keep.\n<!-- table: eviction -->\n<!-- end -->\n"
    (checkout / "docs" / "new.md").write_text(markers)
    assert "new.md has no <!-- end --> line" in run_bench("--check", root=checkout).stderr


def test_a_quick_run_may_not_write_to_the_docs(checkout):
    done = run_bench("store", "--quick", "--out", checkout / "docs" / "results", root=checkout)
    assert done.returncode == 2
    assert "--out must be outside docs/" in done.stderr


@pytest.mark.full
def test_every_section_runs(tmp_path):
    docs_before = contents(ROOT / "docs")
    out = tmp_path / "results"
    # Without --kvseq the patched server stands in for the unpatched one, which the tests do not build.
    done = run_bench("--quick", "--out", out, "--work", tmp_path / "work", "--plain-server", llama_server.PROGRAM)

    assert done.returncode == 0, done.stderr
    assert table_names(out) >= table_names(ROOT / "docs" / "results")
    assert {path.name for path in out.glob("*.png")} == {"peers.png", "paper.png", "agent_day.png"}
    assert contents(ROOT / "docs") == docs_before
