"""The build's own checks find what they are for: an include against the layers, and a fault in a batched source."""

import json
import shutil
import subprocess
import sys

import pytest
from support.builds import CMAKE
from support.paths import ROOT


@pytest.mark.parametrize(("header", "is_allowed"), [("base/error.h", True), ("session/session.h", False)])
def test_a_layer_may_include_only_what_it_uses(tmp_path, header, is_allowed):
    (tmp_path / "file.cpp").write_text(f'#include "{header}"\n')
    command = [CMAKE, f"-DFOLDER={tmp_path}", "-DVISIBLE=cache;base", "-P", ROOT / "cmake" / "check_includes.cmake"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode == 0) == is_allowed
    assert (header in done.stderr) != is_allowed


@pytest.mark.skipif(not shutil.which("clang-tidy"), reason="`make lint` installs clang-tidy")
def test_clang_tidy_reaches_batched_sources_and_looks_again_when_a_header_changes(tmp_path):
    (tmp_path / "names.h").write_text("namespace names { struct Thing {}; }\n#define USE_IT Thing thing;\n")
    (tmp_path / "first.cpp").write_text("// The first of the batch.\n")
    (tmp_path / "second.cpp").write_text('#include "names.h"\nusing names::Thing;\nUSE_IT\n')
    batch = tmp_path / "unity_0_cxx.cxx"
    batch.write_text('#include "first.cpp"\n#include "second.cpp"\n')
    entry = {"directory": str(tmp_path), "file": str(batch), "command": f"c++ -std=c++17 -o batch.o -c {batch}"}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))

    def tidy():
        command = [sys.executable, ROOT / "tools" / "tidy.py", ".", "--passed=passed", f"--config={ROOT}/.clang-tidy"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert tidy().returncode == 0
    (tmp_path / "names.h").write_text("namespace names { struct Thing {}; }\n#define USE_IT\n")
    done = tidy()
    assert done.returncode == 1
    assert "second.cpp:2:" in done.stdout
    assert "misc-unused-using-decls" in done.stdout
