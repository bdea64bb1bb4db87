"""Runs clang-tidy on every native source that has changed since it last passed.

Most sources are compiled in batches, each a file that includes several. Some checks look only at the main file, and so
would see none of them. So for clang-tidy, a batch's sources are pasted into one file, and its findings are mapped back.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    """What the compiler is given at once."""

    sources: tuple[Path, ...]
    flags: tuple[str, ...]
    directory: Path

    def include_folders(self) -> tuple[Path, ...]:
        return tuple(self.directory / flag.removeprefix("-I") for flag in self.flags if flag.startswith("-I"))


def read_units(build: Path, root: Path) -> list[Unit]:
    """Return the units of the project's own C++ sources, from CMake's list of compile commands."""
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        sources = [file]
        if file.name.startswith("unity_"):
            sources = [(root / name).resolve() for name in INCLUDE.findall(file.read_text())]
        own = tuple(source for source in sources if source.suffix == ".cpp" and source.is_relative_to(root))
        if own:
            words = shlex.split(entry["command"])
            units.append(Unit(own, tuple(words[1 : words.index("-o")]), Path(entry["directory"])))
    return units


@functools.cache
def headers_included_by(file: Path, folders: tuple[Path, ...]) -> frozenset[Path]:
    """Return the project's headers that a file includes, directly or through others."""
    headers = set()
    for name in INCLUDE.findall(file.read_text()):
        for folder in (file.parent, *folders):
            header = (folder / name).resolve()
            if header.is_file():
                headers |= {header} | headers_included_by(header, folders)
                break
    return frozenset(headers)


def digest_of(unit: Unit, root: Path, configuration: str) -> str:
    """Return a digest of all that a unit's findings depend on, which is the same in any checkout."""
    files = set(unit.sources)
    for source in unit.sources:
        files |= headers_included_by(source, unit.include_folders())
    texts = [configuration, *unit.flags]
    for file in sorted(files):
        texts += [str(file), file.read_text()]
    return hashlib.sha256("\0".join(texts).replace(str(root), "").encode()).hexdigest()


def find_faults(unit: Unit, config: Path) -> str:
    """Return what clang-tidy reports for a unit, or "" if it passes."""
    lines = []
    origins = []
    for source in unit.sources:
        for number, line in enumerate(source.read_text().splitlines(), start=1):
            lines.append(line)
            origins.append(f"{source}:{number}")
    own_folders = [f"-iquote{source.parent}" for source in unit.sources]

    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as pasted:
        pasted.write("\n".join(lines) + "\n")
        pasted.flush()
        command = ["clang-tidy", "--quiet", f"--config-file={config}", pasted.name, "--", *unit.flags, *own_folders]
        done = subprocess.run(command, cwd=unit.directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode == 0:
        return ""
    report = re.sub(rf"{re.escape(pasted.name)}:(\d+)", lambda place: origins[int(place[1]) - 1], done.stdout)
    return report or f"clang-tidy ended with status {done.returncode} on {unit.sources[0]}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that has compile_commands.json")
    parser.add_argument("--passed", type=Path, required=True, help="a folder in which to note what has passed")
    parser.add_argument("--config", type=Path, default=Path(".clang-tidy"))
    arguments = parser.parse_args()

    root = Path.cwd()
    config = arguments.config.resolve()
    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    version = re.sub(r".*Host CPU.*", "", version)
    configuration = version + config.read_text() + Path(__file__).read_text()
    arguments.passed.mkdir(parents=True, exist_ok=True)

    def check(unit: Unit) -> bool:
        mark = arguments.passed / digest_of(unit, root, configuration)
        if mark.exists():
            return True
        faults = find_faults(unit, config)
        if faults:
            print(faults, flush=True)
            return False
        mark.touch()
        return True

    units = read_units(arguments.build, root)
    units.sort(key=lambda unit: len(unit.sources), reverse=True)  # so that no long one is left to run alone
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(check, units))
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
