"""Where the checkout and its builds are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"
BUILD = ROOT / "build"
