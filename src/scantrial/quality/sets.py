"""Training sets, each of five versions of a slice, and the labels that raters give them."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, Field, FiniteFloat, model_validator
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.base.files import Document
from scantrial.data.cohort import Cohort
from scantrial.quality.model import QualityModel
from scantrial.quality.ruler import LEVELS
from scantrial.quality.versions import add_noise, noise_sds_for_snr

VERSIONS = 5
NONE_ACCEPTABLE = VERSIONS + 1
_NOISIEST_SNR_DB = 12.0
_MIN_STEP_DB, _MAX_STEP_DB = 2, 6
_MIN_SIDE = 16  # pixels


class QualityCase(BaseModel):
    """One slice that raters are shown, as a set of versions or as a single image.

    Attributes:
        scan: the fingerprint of the slice's scan.
        slice: the slice's index in that scan.
        noise: the SD of the noise that is added for each version, with the noisiest first.
        seed: decides that noise.
        item: the case's id on the rating page.
        labels: each rater's label, by the rater's name.
    """

    scan: str
    slice: int = Field(ge=0)
    noise: list[FiniteFloat] = Field(min_length=1)
    seed: int = Field(ge=0)
    item: str = ""
    labels: dict[str, int] = {}


class QualityLabels(Document):
    """The cases that raters were shown, and their answers.

    Attributes:
        of: the kind of question. For "sets", a label is the least acceptable version, from 1 (the
            noisiest) to 5, or 6 for none. For "levels", each case is one image, and a label is its
            level on a ruler.
        cases: the cases, whether or not they have been labelled yet.
    """

    KIND: ClassVar[str] = "quality-labels"
    FILE: ClassVar[str] = "labels.json"

    of: Literal["sets", "levels"]
    cases: list[QualityCase] = Field(min_length=1)

    @property
    def classes(self) -> range:
        """The values that a label can take."""
        return range(1, NONE_ACCEPTABLE + 1) if self.of == "sets" else range(LEVELS)

    def labelled_cases(self, folder: Path) -> list[QualityCase]:
        """Return the cases that have a label, or raise an InputError if there are none.

        Args:
            folder: the labels' folder, which the error names.
        """
        if cases := [case for case in self.cases if case.labels]:
            return cases
        raise InputError(f"{folder} holds no label yet. Give some with `scantrial quality label`.")

    @model_validator(mode="after")
    def _check_cases(self) -> Self:
        versions = VERSIONS if self.of == "sets" else 1
        for case in self.cases:
            if len(case.noise) != versions or not set(case.labels.values()) <= set(self.classes):
                raise ValueError(f"a case's versions or labels do not fit labels of {self.of}")
        return self


def draw_sets(cohort: Cohort, count: int, seed: int) -> list[QualityCase]:
    """Draw slices with anatomy, spread over a cohort's scans, and plan five versions of each.

    The last version is the slice itself. The others step down evenly towards an SNR of 12 dB, by
    2 to 6 dB each.

    Args:
        cohort: the scans to draw from.
        count: the number of sets. There are fewer if the cohort has too few slices.
        seed: decides the slices and their noise.
    """
    if count < 1 or seed < 0:
        raise InputError(
            f"--sets must be at least 1 and --seed at least 0, but they are {count} and {seed}."
        )
    rng, model = np.random.default_rng(seed), QualityModel.load()
    scan_indices = rng.permutation(len(cohort))[:count].tolist()
    cases: list[QualityCase] = []
    for scans_done, scan_index in enumerate(scan_indices):
        scan = cohort.scan(scan_index)
        if min(scan.image_shape) < _MIN_SIDE:
            continue
        quota = math.ceil((count - len(cases)) / (len(scan_indices) - scans_done))
        scores = model.measure(scan.image()[:, 0, 0]).scores.numpy()
        for slice_index in rng.permutation(np.flatnonzero(np.isfinite(scores)))[:quota]:
            case = QualityCase(
                scan=cohort.members[scan_index].scan.fingerprint,
                slice=slice_index,
                noise=_plan_noise(float(scores[slice_index])),
                seed=rng.integers(2**31),
            )
            cases.append(case)
    if not cases:
        raise InputError(
            f"{cohort.folder} has no slice that shows anatomy and is at least {_MIN_SIDE} x "
            f"{_MIN_SIDE} pixels. Give another cohort."
        )
    return cases


def render_versions(cases: Sequence[QualityCase], cohort: Cohort) -> Iterator[Tensor]:
    """Yield each case's images (versions, rows, columns), of its first contrast and frame.

    Args:
        cases: from `draw_sets` or from stored labels.
        cohort: the cohort that they were drawn from.
    """
    indices = {member.scan.fingerprint: index for index, member in enumerate(cohort.members)}
    for fingerprint, scan_cases in groupby(cases, key=lambda case: case.scan):
        scan = cohort.scan(indices[fingerprint]) if fingerprint in indices else None
        for case in scan_cases:
            if scan is None or case.slice >= scan.slices:
                raise InputError(
                    f"{cohort.folder} lacks a scan that was labelled. Give the cohort that the "
                    "labels were made from."
                )
            image = torch.from_numpy(scan.image([case.slice])[0, 0, 0])
            yield add_noise(image, case.noise, case.seed)


def _plan_noise(snr_db: float) -> list[float]:
    """Return the noise SD of each version of a slice with this SNR, with the noisiest first."""
    step_db = np.clip((snr_db - _NOISIEST_SNR_DB) / (VERSIONS - 1), _MIN_STEP_DB, _MAX_STEP_DB)
    return noise_sds_for_snr((snr_db - step_db * np.arange(VERSIONS)[::-1]).tolist(), snr_db)
