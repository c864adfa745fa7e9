"""`results.json`, and the pictures that go with it. Neither identifies a patient."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from scantrial.base.files import Document
from scantrial.data.targets import Level, Segmentation
from scantrial.protocol.gradients import Coordinates, Floats, Limits
from scantrial.protocol.imperfections import Factor, Imperfections
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.sequence import Cost, PulseSequence
from scantrial.stats.comparison import Comparison
from scantrial.stats.estimate import Interval
from scantrial.stats.operating_point import OperatingPoint
from scantrial.stats.patient_calls import Chance

ContrastSource = Literal["source", "curve", "relaxation"]


class Masks(BaseModel):
    """An arm's lines, as offsets from DC: those of its model, and of each fit that was tested."""

    available: tuple[int, int]
    deployed: tuple[int, ...]
    folds: list[tuple[int, ...]]
    contrast: str | None = None
    frame: int | None = None
    others: list["Masks"] = []  # those of its further contrasts, or of a cine's later frames


class Stress(BaseModel):
    """The AUROC with one imperfection at so many `times` its stated size."""

    times: float
    auc: float
    auc_ci: Interval


class PatientRanking(BaseModel):
    """How well scans' pooled scores part affected patients from clear ones. The false positives
    are those at the study's sensitivity, read off the test patients' own curve."""

    auc: float
    auc_ci: Interval
    false_positives: float
    clear_scans: int


class ProtocolSummary(BaseModel):
    """How an arm's model scans, the most that its shots ask of the gradients, and its weight."""

    sequence: PulseSequence
    scanner: Scanner
    fingerprint: str
    matrix: tuple[int, int]
    snr: float | None
    already_noisier: float  # the share of validation scans to which no noise could be added
    contrast: ContrastSource
    samples: int
    gradient_mt_m: float
    slew_t_m_s: float
    regularisation: float | None
    imperfections: Imperfections | None = None
    frames: int | None = None
    pretraining_psnr: float | None = None  # of validation scans
    quality: float | None = None  # the median score of its images, of patients that it did not test


class TargetFacts(BaseModel):
    """Test patients with the finding, without it, and with only small lesions."""

    level: Level
    affected_patients: int
    clear_patients: int
    small_only_patients: int


class CohortFacts(BaseModel):
    """The scans that took part."""

    fingerprint: str
    patients: int
    test_patients: int
    scans: int
    slices: int
    matrix: tuple[int, int]
    simulated_scans: int
    virtual_scans: int
    resampled_scans: int
    unused_scans: int
    skipped_on_import: int
    notes: list[str]
    formats: list[str]
    targets: dict[str, TargetFacts]


class Results(Comparison, Document):
    """The statistics as `compare` gives them, with each arm's cost and how the run was made."""

    KIND: ClassVar[str] = "run"
    FILE: ClassVar[str] = "results.json"
    VERSION: ClassVar[int] = 4  # earlier versions lack only keys with defaults

    answer: str = ""
    failed: dict[str, str] = {}  # noqa: RUF012 (why, for each arm that is missing from the rest)
    limits: list[str] = []  # noqa: RUF012 (pydantic copies it)
    cost: dict[str, Cost]
    masks: dict[str, Masks]
    protocols: dict[str, ProtocolSummary] = {}  # noqa: RUF012
    chance: dict[str, Chance] = {}  # noqa: RUF012
    patient_calls: dict[str, dict[str, OperatingPoint]] = {}  # noqa: RUF012
    patient_ranking: dict[str, dict[str, PatientRanking]] = {}  # noqa: RUF012
    declined: dict[str, float] = {}  # noqa: RUF012 (the share of test scans)
    robustness: dict[str, dict[str, dict[Factor, list[Stress]]]] = {}  # noqa: RUF012
    cohort: CohortFacts
    seed: int
    study: dict[str, Any]
    versions: dict[str, str]
    device: str
    precision: str

    @model_validator(mode="after")
    def _name_shortest(self) -> Self:
        """Runs before version 4 do not name the shortest scan, so take it from their verdicts."""
        if "shortest" not in self.model_fields_set:
            times_s = {arm: cost.scan_time_s for arm, cost in self.cost.items() if cost.scan_time_s}
            self.shortest = self.find_shortest(times_s)
        return self


@dataclass(frozen=True)
class Case:
    """One test slice as each arm saw it. `aspect` is a pixel's height over its width."""

    target: str
    truth: bool
    area_mm2: float | None
    outline: NDArray[np.bool_]
    aspect: float
    images: dict[str, NDArray[np.float32]]
    scores: dict[str, float]
    calls: dict[str, bool]
    activations: dict[str, NDArray[np.float32]]  # (early and late, rows, columns); for one case


@dataclass(frozen=True)
class ImageCase:
    """One test slice, and by arm its image and error. White is 1. `shape` is height over width."""

    full: NDArray[np.float32]
    images: dict[str, NDArray[np.float32]]
    errors: dict[str, NDArray[np.float32]]
    shape: float


@dataclass(frozen=True)
class OutlinePanel:
    """Images and their classes (frames, rows, columns), on the source's grid. White is 1."""

    images: NDArray[np.float32]
    classes: Segmentation
    dice: dict[str, float]


@dataclass(frozen=True)
class OutlineCase:
    """One test slice: the full scan with the true outlines, and by arm what it saw and drew.

    `still` is a frame that was outlined, and `aspect` a pixel's height over its width.
    """

    title: str
    true: OutlinePanel
    arms: dict[str, OutlinePanel]
    still: int
    aspect: float


@dataclass(frozen=True)
class TrajectoryFigure:
    """A trajectory, what it was learned from, and its waveforms' sizes (times, shots)."""

    arms: list[str]
    start: Coordinates | None
    coordinates: Coordinates
    matrix: tuple[int, int]
    time_ms: Floats
    gradient_mt_m: Floats
    slew_t_m_s: Floats
    limits: Limits
    point_spread: NDArray[np.float32]


@dataclass(frozen=True)
class Figures:
    cases: list[Case]
    images: list[ImageCase]
    trajectories: list[TrajectoryFigure]
    outlines: list[OutlineCase]
    structures: list[str]  # the names of the outlines' classes
    slice_scores: pd.DataFrame | None = None  # of the findings in patients
