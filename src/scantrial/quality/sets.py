"""Training sets, which are five versions of a slice, and the labels that people give them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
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
from scantrial.quality.versions import noise_to_reach, noisier

VERSIONS = 5
NONE_ACCEPTABLE = VERSIONS + 1
_NOISIEST_DB = 12.0
_LEAST_SIDE = 16


class Case(BaseModel):
    """A slice of the scan with this fingerprint, and the `noise` added to each of its versions,
    noisiest first. `labels` are by rater."""

    scan: str
    slice: int = Field(ge=0)
    noise: list[FiniteFloat] = Field(min_length=1)
    seed: int = Field(ge=0)
    item: str = ""
    labels: dict[str, int] = {}


class Labels(Document):
    """What raters said.

    Of "sets", a label is the least acceptable version, 1 (noisiest) to 5, or 6 for none. Of
    "levels", each case is one image, and a label is its level on a ruler.
    """

    KIND: ClassVar[str] = "quality-labels"
    FILE: ClassVar[str] = "labels.json"

    of: Literal["sets", "levels"]
    cases: list[Case] = Field(min_length=1)

    @property
    def classes(self) -> range:
        return range(1, NONE_ACCEPTABLE + 1) if self.of == "sets" else range(LEVELS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for case in self.cases:
            versions = VERSIONS if self.of == "sets" else 1
            if len(case.noise) != versions or not set(case.labels.values()) <= set(self.classes):
                raise ValueError("a case does not fit the kind of labels")
        return self


def draw_sets(cohort: Cohort, count: int, seed: int) -> list[Case]:
    """Up to `count` slices with anatomy, spread over the scans, each with its five versions.

    The last is the slice itself. The others step down evenly towards 12 dB, by 2 to 6 dB each.
    """
    if count < 1 or seed < 0:
        raise InputError("Ask for one set or more, with a seed of 0 or more.")
    rng, model, cases = np.random.default_rng(seed), QualityModel.load(), list[Case]()
    for done, index in enumerate(order := rng.permutation(len(cohort))[:count].tolist()):
        scan, wanted = cohort.scan(index), -(-(count - len(cases)) // (len(order) - done))
        if min(scan.image_shape) < _LEAST_SIDE:
            continue
        scores = model.measure(scan.image()[:, 0, 0]).scores.numpy()
        for number in rng.permutation(np.flatnonzero(np.isfinite(scores)))[:wanted]:
            own_db = float(scores[number])
            step = np.clip((own_db - _NOISIEST_DB) / (VERSIONS - 1), 2, 6)
            noise = noise_to_reach((own_db - step * np.arange(VERSIONS)[::-1]).tolist(), own_db)
            fingerprint = cohort.members[index].scan.fingerprint
            cases.append(
                Case(scan=fingerprint, slice=number, noise=noise, seed=rng.integers(2**31))
            )
    if not cases:
        raise InputError(
            f"{cohort.folder} has no slice of {_LEAST_SIDE} x {_LEAST_SIDE} or more with anatomy."
        )
    return cases


def versions_of(cases: Sequence[Case], cohort: Cohort) -> Iterator[Tensor]:
    """Each case's images (versions, rows, columns), of the first contrast and frame."""
    places = {member.scan.fingerprint: index for index, member in enumerate(cohort.members)}
    for fingerprint, own in groupby(cases, key=lambda case: case.scan):
        scan = cohort.scan(places[fingerprint]) if fingerprint in places else None
        for case in own:
            if scan is None or case.slice >= scan.slices:
                raise InputError(
                    f"{cohort.folder} lacks a scan that was labelled. Give the cohort that the "
                    "labels were made from."
                )
            yield noisier(
                torch.from_numpy(scan.image([case.slice])[0, 0, 0]), case.noise, case.seed
            )
