"""The manual's examples run, on a tiny model. Lines that build, install or serve have tests of their own."""

import os
import re
import subprocess
import sys

import pytest
import tiny_models
from support import COMMAND, PROSE, ROOT, kvseq

PAGES = {path.name: path for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
RUNNABLE = ("kvseq ", "python -m pykvseq pu")


def examples(page):
    """Return the page's commands, and its Python as one program."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)
    lines = [line for kind, block in blocks if kind == "sh" for line in block.splitlines() if line.startswith(RUNNABLE)]
    return lines, "".join(block for kind, block in blocks if kind == "python")


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_the_examples(page, tmp_path):
    tiny_models.tiny(tmp_path / "model.gguf", "llama")
    (tmp_path / "prompt.txt").write_text(PROSE[:500])
    lines, program = examples(page)
    environment = os.environ | {"PATH": f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}"}
    for command in [*(["sh", "-c", line] for line in lines), [sys.executable, "-c", program]]:
        # Places that the manual makes up become folders here.
        command[-1] = command[-1].replace("s3://", f"file://{tmp_path}/").replace("/mnt/", f"{tmp_path}/")
        (tmp_path / "bucket" / "kv").mkdir(parents=True, exist_ok=True)
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, errors="replace")
        assert (done.returncode, "warning" in done.stderr) == (0, False), (command, done.stderr[-1000:])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                file,
                anchor,
            )


def test_help_has_every_flag_that_the_manual_names():
    commands = re.findall(r"^  (\w+) ", kvseq("--help").stdout, re.MULTILINE)
    helped = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", "".join(kvseq(name, "--help").stdout for name in commands)))
    named = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", PAGES["cli.md"].read_text()))
    assert named - helped == {"--help"}
