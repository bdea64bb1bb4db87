"""patches/apply.sh patches a tree of llama.cpp wholly or not at all."""

import shutil
import subprocess

from support.paths import BUILD, ROOT
from support.processes import call


def test_a_patch_that_does_not_fit_changes_nothing(tmp_path):
    for name in ("include", "src", "common", "tools/server"):
        shutil.copytree(BUILD / "server" / "source" / name, tmp_path / name)
    apply = [ROOT / "patches" / "apply.sh", tmp_path]
    assert "already" in subprocess.run(apply, capture_output=True, text=True).stderr

    for patch in sorted((ROOT / "patches").glob("*.patch"), reverse=True):
        call("patch", "--reverse", "-p1", "-d", tmp_path, "-i", patch)
    (tmp_path / "tools" / "server" / "server-context.cpp").write_text("int main() {}\n")
    done = subprocess.run(apply, capture_output=True, text=True)
    assert done.returncode == 1
    assert "0003-server.patch does not fit" in done.stderr
    assert "get_range" not in (tmp_path / "include" / "llama.h").read_text()  # which an earlier patch adds
