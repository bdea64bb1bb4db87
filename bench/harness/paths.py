"""Where things are in the checkout."""

from pathlib import Path

BENCH = Path(__file__).resolve().parent.parent
ROOT = BENCH.parent
BUILD = ROOT / "build"
DOCS = ROOT / "docs"
PUBLISHED_RESULTS = DOCS / "results"
