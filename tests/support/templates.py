"""The chat templates that the pinned llama.cpp ships."""

import contextlib
from pathlib import Path

from support.builds import build_setting
from support.marks import in_full


def shipped_folder():
    return Path(build_setting("llama_tree")) / "models" / "templates"


def shipped_file(name):
    return shipped_folder() / f"{name}.jinja"


def every_template(always_tried):
    """Return the names of all templates but those for speech synthesis. Only `make test-full` tries the others."""
    names = set()
    with contextlib.suppress(FileNotFoundError):  # before `make sanitized`, other files' tests can still be collected
        names = {path.stem for path in shipped_folder().glob("*.jinja") if not path.stem.endswith("-tts")}
    return sorted(always_tried) + in_full(*sorted(names - always_tried))
