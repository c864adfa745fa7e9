"""`results.json`, and the pictures that go with it. Neither identifies a patient."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from scantrial.base.files import RESULTS_FILE, Document
from scantrial.data.targets import Level, Segmentation
from scantrial.protocol.card import ProtocolCard
from scantrial.protocol.gradients import Coordinates, Floats, GradientLimits
from scantrial.protocol.imperfections import ImperfectionKind, Imperfections
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.sequence import PulseSequence, ScanTiming
from scantrial.protocol.signal_model import SignalModel
from scantrial.stats.comparison import Comparison
from scantrial.stats.estimate import Interval
from scantrial.stats.image_quality import IMAGE
from scantrial.stats.observer import Detectability
from scantrial.stats.operating_point import OperatingPoint
from scantrial.stats.patient_calls import Chance
from scantrial.stats.subgroups import Subgroup

ContrastSource = Literal["source", "curve", "relaxation", "scaled"]
REPORT, REPORT_WITHOUT_PICTURES, METHODS = "report.html", "report-no-pictures.html", "methods.txt"
BY_TIME = "search"  # the key in `frontiers` of a search's order of testing


class Masks(BaseModel):
    """The lines of an arm's first contrast and frame, as offsets from the centre of k-space.

    Attributes:
        available: the first and last line of a full scan.
        deployed: the saved model's lines.
        folds: those of each fit that was tested.
        contrast: None unless the arm has several.
        frame: None unless the arm is a cine.
        others: the same for every other contrast and frame, with the frame varying fastest.
    """

    available: tuple[int, int]
    deployed: tuple[int, ...]
    folds: list[tuple[int, ...]]
    contrast: str | None = None
    frame: int | None = None
    others: list["Masks"] = []


class RobustnessPoint(BaseModel):
    """The AUROC with one imperfection at so many `times` its stated size."""

    times: float
    auc: float
    auc_ci: Interval


class PatientRanking(BaseModel):
    """How well the scans' pooled scores separate positive patients from negative ones.

    Attributes:
        false_positives: at the study's sensitivity, read off the test patients' ROC curve.
        clear_scans: how many test scans are negative.
    """

    auc: float
    auc_ci: Interval
    false_positives: float
    clear_scans: int


class ProtocolSummary(BaseModel):
    """How an arm's saved model scans and reconstructs.

    Attributes:
        fingerprint: changes with the code, or with any file that the arm names.
        snr: of tissue in a full Cartesian scan, or None if the scanner adds no noise.
        already_noisier: the fraction of validation scans to which no noise could be added.
        samples: in each shot.
        gradient_mt_m, slew_t_m_s: the peaks over all shots.
        regularisation: the weight of an iterative reconstruction.
        pretraining_psnr: in dB, of validation scans.
        quality: the median score of its images, of patients that it did not test.
        reader_pixel_mm: the pixel size of a dense reader.
        reader_family: the arms over whose protocols its reader was trained, if that is shared.
    """

    sequence: PulseSequence
    scanner: Scanner
    fingerprint: str
    matrix: tuple[int, int]
    snr: float | None
    already_noisier: float
    contrast: ContrastSource
    samples: int
    gradient_mt_m: float
    slew_t_m_s: float
    regularisation: float | None
    imperfections: Imperfections | None = None
    signal_model: SignalModel | None = None
    card: ProtocolCard | None = None
    frames: int | None = None
    pretraining_psnr: float | None = None
    quality: float | None = None
    reader_pixel_mm: float | None = None
    reader_family: list[str] = []


class FamilyLeader(BaseModel):
    """The best stock or custom candidate of a search, on the last fit's validation patients."""

    card: ProtocolCard
    loss: float
    auc: float | None


class FinalistSummary(BaseModel):
    """How an arm's protocol was searched for. The counts are those of the saved model's search.

    Attributes:
        order: the key of its order of testing in `frontiers`: "search", or the axis of a sweep.
        value: its budget in seconds, or its value of that axis.
        is_stock: whether it was chosen among protocols that a stock scanner can run.
        ranked, dominated, illegal: how many candidates were read, and how many were dropped unread.
        slices_read: over all candidates, where reading each in full would take `slices_in_full`.
        leaders: the best of the stock families, and the best spiral, where there is one.
        folds: the protocol that each tested fit chose.
    """

    order: str
    value: float
    seconds: float
    is_stock: bool
    ranked: int
    dominated: int
    illegal: int
    slices_read: int
    slices_in_full: int
    leaders: list[FamilyLeader]
    folds: list[ProtocolCard]


class TargetFacts(BaseModel):
    """How many test patients are positive, are negative, and have only small lesions."""

    level: Level
    affected_patients: int
    clear_patients: int
    small_only_patients: int


class MistakeCounts(BaseModel):
    """An arm's wrong calls on one target, with the first seed.

    Attributes:
        unit: what is counted. It is lesions if the study's endpoint is of lesions.
        positives: how many of those there were to find.
        missed_by_it_alone: the misses that the reference found.
        false_alarms_by_it_alone: those in a slice or scan where the reference raised none.
    """

    unit: Literal["lesion", "slice", "scan"]
    positives: int
    missed: int
    missed_by_it_alone: int
    false_alarms: int
    false_alarms_by_it_alone: int


class CohortFacts(BaseModel):
    """The scans that took part.

    Attributes:
        imported_patients: in the cohort, including those who took no part.
        sets: a paper's table of patients. It has named counts for all who took part, and for the
            training, validation and test patients or for each fold.
    """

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
    imported_patients: int | None = None
    sets: dict[str, dict[str, int]] = {}


class Provenance(BaseModel):
    """The command that repeats a run, and by name the SHA-256 of what went in and came out."""

    command: str
    hashes: dict[str, str]


class Results(Comparison, Document):
    """The statistics as `compare` gives them, with each arm's cost and how the run was made.

    Attributes:
        headline, answer: the finding in plain words, and the verdicts with their evidence.
        failed: the reason for each arm that is missing from the other fields.
        masks: of the Cartesian arms.
        patient_calls, patient_ranking: by arm and slice-level target, if patients were called.
        declined: by arm, the fraction of test scans whose patient could not be cleared.
        robustness: by arm, target and imperfection.
        finalists: of each arm whose protocol was searched for.
        mistakes: by arm and binary target.
        detectability: of each arm that the Hotelling observer reads.
        nothing_fitted: whether external readers read every arm, so that no patient was trained on.
        is_evaluation: whether the models are another run's, and were only tested here.
        subgroups: by column of the cohort and by value.
        files: the report's and the tables', within the run's folder.
        study: with every arm spelled out, and the reference's epochs as they were used.
    """

    KIND: ClassVar[str] = "run"
    FILE: ClassVar[str] = RESULTS_FILE
    VERSION: ClassVar[int] = 4  # earlier versions lack only keys with defaults

    headline: str = ""
    answer: str = ""
    failed: dict[str, str] = {}  # noqa: RUF012
    limits: list[str] = []  # noqa: RUF012 (pydantic copies it)
    cost: dict[str, ScanTiming]
    masks: dict[str, Masks]
    protocols: dict[str, ProtocolSummary] = {}  # noqa: RUF012
    chance: dict[str, Chance] = {}  # noqa: RUF012
    patient_calls: dict[str, dict[str, OperatingPoint]] = {}  # noqa: RUF012
    patient_ranking: dict[str, dict[str, PatientRanking]] = {}  # noqa: RUF012
    declined: dict[str, float] = {}  # noqa: RUF012
    robustness: dict[str, dict[str, dict[ImperfectionKind, list[RobustnessPoint]]]] = {}  # noqa: RUF012
    detectability: dict[str, Detectability] = {}  # noqa: RUF012
    finalists: dict[str, FinalistSummary] = {}  # noqa: RUF012
    mistakes: dict[str, dict[str, MistakeCounts]] = {}  # noqa: RUF012
    nothing_fitted: bool = False
    is_evaluation: bool = False
    subgroups: dict[str, dict[str, Subgroup]] = {}  # noqa: RUF012
    provenance: Provenance | None = None
    files: list[str] = []  # noqa: RUF012
    cohort: CohortFacts
    seed: int
    study: dict[str, Any]
    versions: dict[str, str]
    device: str
    precision: str

    @property
    def swept_arms(self) -> list[str]:
        """The arms of a sweep, each of which has another scanner."""
        return [arm for arm, finalist in self.finalists.items() if finalist.order != BY_TIME]

    @property
    def shortest_stock(self) -> str | None:
        """The quickest arm that passed, of those whose protocol a stock scanner can run."""
        return self._find_shortest_of_kind(is_stock=True)

    @property
    def shortest_custom(self) -> str | None:
        """The quickest arm that passed, of those that were free to use a Pulseq sequence."""
        return self._find_shortest_of_kind(is_stock=False)

    @property
    def best_images(self) -> str | None:
        """The arm with the best images, if they beat the reference's and nothing else decides."""
        images = self.images if self.deciding_targets == [IMAGE] else {}
        better = [arm for arm in images if images[arm].superior]
        return max(better, key=lambda arm: images[arm].psnr, default=None)

    @property
    def leading_arms(self) -> list[str]:
        """The arms but the reference, with those first that the answer names or nearly passed."""

        def rank(arm: str) -> tuple[bool, float]:
            outcomes = self.arms[arm].values()
            p_value = max(outcome.non_inferiority_p_adjusted or 0 for outcome in outcomes)
            return arm in self.swept_arms, p_value

        answers = [self.shortest_stock, self.shortest_custom] if self.finalists else [self.shortest]
        named = [arm for arm in answers if arm]
        # Of two scans that take the same whole seconds, a stock one is the better answer.
        named.sort(key=lambda arm: round(self.cost[arm].scan_time_s or 0))
        weakest = {  # A sweep's order ends with its weakest scanner.
            axis: arm
            for axis, frontier in self.frontiers.items()
            for arm in frontier.order
            if arm in self.swept_arms and arm in self.passed
        }.values()
        named = [*named, *weakest] if BY_TIME in self.frontiers else [*weakest, *named]
        arms = dict.fromkeys([*named, *sorted(self.arms, key=rank)])
        return [arm for arm in arms if arm != self.reference]

    def claimed_time_s(self, arm: str) -> float | None:
        """The arm's scan time or, if folds chose their own protocols, the longest of them all."""
        folds = self.finalists[arm].folds if arm in self.finalists else []
        times_s = [self.cost[arm].scan_time_s, *(fold.scan_time_s for fold in folds)]
        return max(filter(None, times_s), default=None)

    def is_stock(self, arm: str) -> bool:
        """Whether a stock scanner can run every protocol that the arm's verdict rests on."""
        card, finalist = self.protocols[arm].card, self.finalists.get(arm)
        # A custom finalist's verdict may rest on other folds' spirals, whatever the last fit chose.
        return bool(card and card.sampling == "regular" and (not finalist or finalist.is_stock))

    def _find_shortest_of_kind(self, is_stock: bool) -> str | None:
        """A search asks about one scanner, so a sweep's other scanners do not answer it."""
        others = self.swept_arms if BY_TIME in self.frontiers else []
        times_s = {arm: one.card.scan_time_s for arm, one in self.protocols.items() if one.card}
        arms = [arm for arm in times_s if self.is_stock(arm) == is_stock and arm not in others]
        return self.find_shortest(times_s, arms)

    @model_validator(mode="after")
    def _name_shortest(self) -> Self:
        """Runs before version 4 do not name the shortest scan, so take it from their verdicts."""
        if "shortest" not in self.model_fields_set:
            times_s = {arm: cost.scan_time_s for arm, cost in self.cost.items() if cost.scan_time_s}
            self.shortest = self.find_shortest(times_s)
        return self


@dataclass(frozen=True, eq=False)
class ClassificationCase:
    """A test slice, scan or lesion of a binary target. The dictionaries are by arm.

    Attributes:
        patient_number: as in `folds.csv`.
        slice: counting from 0, or None for a patient-level target.
        scores, calls: under a lesion-level endpoint, an arm that made no false mark has neither.
        outline: (rows, columns) the lesion's mask, or a disc around a false mark.
        aspect: a pixel's height over its width.
        images: (rows, columns) magnitudes, upright. It is empty if the case is only listed.
        activations: (first and last stage, rows, columns) Grad-CAM, of the first example alone.
    """

    target: str
    patient_number: int
    scan: int
    slice: int | None
    truth: bool
    diameter_mm: float | None
    scores: dict[str, float]
    calls: dict[str, bool]
    outline: NDArray[np.bool_] | None = None
    aspect: float = 1
    images: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    activations: dict[str, NDArray[np.float32]] = field(default_factory=dict)


@dataclass(frozen=True)
class ImageCase:
    """One test slice's (rows, columns) magnitudes, in which 1 is white.

    Attributes:
        images, errors: by arm.
        shape: the field of view's height over its width.
    """

    full: NDArray[np.float32]
    images: dict[str, NDArray[np.float32]]
    errors: dict[str, NDArray[np.float32]]
    shape: float


@dataclass(frozen=True)
class SegmentationPanel:
    """One slice with a segmentation, on the source's grid.

    Attributes:
        images: (frames, rows, columns), in which 1 is white.
        classes: (frames, rows, columns) the label map.
        dice: by target, of the whole scan.
    """

    images: NDArray[np.float32]
    classes: Segmentation
    dice: dict[str, float]


@dataclass(frozen=True)
class SegmentationCase:
    """One test slice: the full scan with its labels, and each arm's image and segmentation.

    Attributes:
        title: how the scan ranks by Dice, such as "median".
        still: a frame that has labels.
        aspect: a pixel's height over its width.
    """

    title: str
    true: SegmentationPanel
    arms: dict[str, SegmentationPanel]
    still: int
    aspect: float


@dataclass(frozen=True)
class TrajectoryFigure:
    """A trajectory and its waveforms.

    Attributes:
        arms: those that use it.
        start: (samples, shots, 2) in cycles/FOV before learning, if it was learned.
        gradient_mt_m, slew_t_m_s: (times, shots) the lengths of those vectors.
        point_spread: (rows, columns) magnitudes, with a peak of 1.
    """

    arms: list[str]
    start: Coordinates | None
    coordinates: Coordinates
    matrix: tuple[int, int]
    time_ms: Floats
    gradient_mt_m: Floats
    slew_t_m_s: Floats
    limits: GradientLimits
    point_spread: NDArray[np.float32]


@dataclass(frozen=True)
class Figures:
    """What the report's figures show, beyond the results and the predictions.

    Attributes:
        cases: examples, picked without looking at any score.
        mistakes: by arm, its worst. Arms that make the same mistake share its object.
        structures: the names of the label maps' classes, from 1 on.
        slice_scores: the rows of `slices.csv`, for patient-level targets.
    """

    cases: list[ClassificationCase]
    mistakes: dict[str, list[ClassificationCase]]
    images: list[ImageCase]
    trajectories: list[TrajectoryFigure]
    outlines: list[SegmentationCase]
    structures: list[str]
    slice_scores: pd.DataFrame | None = None
