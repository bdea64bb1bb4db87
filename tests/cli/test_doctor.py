"""`kvseq doctor` says what it found, what will be cached, and what to do about the remainder."""

import re

from support.command import kvseq
from support.stock import usual_program
from support.texts import letters


def findings(*flags, **options):
    """Return each line's text by its label."""
    output = re.sub(r"\n +", " ", kvseq("doctor", *flags, **options).stdout)
    return dict(re.findall(r"^(\S+)  +(.*)", output, re.MULTILINE))


def test_it_names_all_that_it_found(small, small_profile, store):
    kvseq("warm", "-m", small(), "-p", letters(50))
    found = findings("--llama-server", usual_program(), "-m", small())
    programs = ["llama-server", "GPU", "llama-cpp-python", "libllama"]
    assert list(found) == [*programs, "store", "calibration", "model"]
    assert found["llama-server"].startswith(f"{usual_program()}, version")
    assert found["libllama"].startswith("the pinned one")
    assert found["store"].startswith(f"{store}: 1 entries")
    assert found["calibration"].endswith(": calibrated")
    assert "will cache it" in found["model"]


def test_without_a_server_it_says_how_to_get_one(tmp_path):
    found = findings("--llama-server", tmp_path / "missing")
    assert "brew install llama.cpp" in found["llama-server"]
    assert found["calibration"].startswith("no model")


def test_it_fails_for_what_would_not_be_cached(small, tmp_path):
    server = "--llama-server", usual_program()
    assert "uncached" in findings(*server, "-m", small(), "--embeddings", status=1)["model"]
    assert "does not load" in findings(*server, "-m", tmp_path / "missing.gguf", status=1)["model"]
    (tmp_path / "file").touch()
    assert "KVSEQ_DIR" in findings(*server, "--dir", tmp_path / "file" / "cache", status=1)["store"]
