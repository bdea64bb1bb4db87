"""Tells the build which packages kvseq requires. pyproject.toml lists them, under [[tool.dynamic-metadata]].

An extra can only add packages, and `KVSEQ_SERVE_ONLY=1 pip install .` must leave one out.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, list[str]]:
    is_serve_only = os.environ.get("KVSEQ_SERVE_ONLY", "") not in ("", "0")
    return {"dependencies": settings["always"] + ([] if is_serve_only else settings["unless-serve-only"])}


def dynamic_wheel(_settings: Mapping[str, Any]) -> dict[str, bool]:
    """A wheel that is built from an sdist may have other requirements than the sdist lists."""
    return {"dependencies": True}
