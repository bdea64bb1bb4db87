"""What a section is given: the model, the text, a scratch folder, and cache folders that have the model's profile."""

from __future__ import annotations

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import models
import tiny_models
from report.results import BenchError, Rows, Table

from harness import profiles, texts
from harness.commands import kvseq_report
from harness.texts import Text

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WIDE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

Size = TypeVar("Size")


@dataclass(frozen=True)
class Inputs:
    """What the command line chose. The first three are None unless the user gave their own."""

    model: Path | None
    text: Text | None
    conversations: Path | None
    work: Path
    plain_server: Path
    is_quick: bool


class Bench:
    def __init__(self, inputs: Inputs, scratch: Path) -> None:
        self.inputs = inputs
        self.scratch = scratch
        self.text = inputs.text or texts.manual()
        self._calibrated_caches: dict[Path, Path] = {}

    def size(self, full: Size, *, quick: Size) -> Size:
        """Choose between a measurement's real size and the one for --quick."""
        return quick if self.inputs.is_quick else full

    @functools.cached_property
    def model(self) -> Path:
        if self.inputs.model:
            return self.inputs.model
        if self.inputs.is_quick:
            return self._tiny_model()
        return models.fetch()

    @functools.cached_property
    def larger_model(self) -> Path:
        """SmolLM2-360M, for the sections that need a second model. A quick run makes do with the first."""
        if self.inputs.is_quick:
            return self.model
        return models.fetch(LARGER_MODEL)

    @functools.cached_property
    def wide_model(self) -> Path:
        """SmolLM2-1.7B at Q4_K_M, whose layers are as wide as those of the models that people run."""
        if self.inputs.is_quick:
            return self.model
        return models.fetch_q4_k_m(WIDE_MODEL)

    def _tiny_model(self) -> Path:
        """Return a random model with SmolLM2's vocabulary and chat template."""
        path = self.inputs.work / "tiny-random.gguf"
        if not path.exists():
            self.inputs.work.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".tmp")
            tiny_models.tiny(unfinished, "llama", vocabulary_from=models.fetch())
            unfinished.replace(path)
        return path

    def tokens(self, n_needed: int) -> list[int]:
        """Return all of the text's tokens, of which there must be at least `n_needed`."""
        tokens = self.text.tokens(self.model)
        if len(tokens) < n_needed:
            raise BenchError(f"the text has {len(tokens)} tokens, and this section needs {n_needed}")
        return tokens

    def documents(self) -> list[Text]:
        """Return the texts for a mean over several kinds: the user's own text, if there is one."""
        if self.inputs.text:
            return [self.inputs.text]
        return self.size(texts.documents(), quick=texts.documents()[-2:])

    def calibration_flags(self) -> list[object]:
        """Return the flags for `kvseq calibrate`: none, but in a quick run."""
        return self.size([], quick=profiles.QUICK_FLAGS)

    def work_folder(self, name: str) -> Path:
        """Return a folder that outlives the run. A quick run has its own, so that no real run gets its profiles."""
        return self.inputs.work / self.size(name, quick=f"{name}-quick")

    def calibrated_cache(self, model: Path) -> Path:
        """Return a cache folder with a profile for `model`, and calibrate if there is none yet."""
        if model not in self._calibrated_caches:
            self._calibrated_caches[model] = self._find_or_calibrate(model)
        return self._calibrated_caches[model]

    def _find_or_calibrate(self, model: Path) -> Path:
        target = self.work_folder(model.stem)
        candidates = [self.inputs.work / model.stem, target]
        if model == self.inputs.model:
            # Users may have calibrated their own model already. The docs' figures never depend on such a profile.
            candidates.append(Path(kvseq_report("cache", "stats")["directory"]))
        for cache in candidates:
            if profiles.has_profile(model, cache):
                return cache
        profiles.calibrate(model, target, *self.calibration_flags())
        return target

    def uncalibrated_cache(self) -> Path:
        """Make an empty cache folder with no profile."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def empty_cache(self, model: Path | None = None) -> Path:
        """Make an empty cache folder that has the profile of `model`, by default the main one."""
        folder = self.uncalibrated_cache()
        (folder / "profiles").symlink_to(self.calibrated_cache(model or self.model) / "profiles")
        return folder

    def table(self, rows: Rows, note: str | None = None) -> Table:
        """Return a table that was measured with the main model on the main text."""
        return Table(rows, model=self.model.stem, text=self.text.name, note=note)
