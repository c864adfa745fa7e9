"""The study file."""

import operator
import re
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from scantrial.base.errors import suggest
from scantrial.base.files import PathLike, read_toml
from scantrial.base.settings import (
    Fraction,
    Settings,
    expand_kind,
    explain_mistakes,
    normalise_keys,
    validate_settings,
)
from scantrial.data.targets import LESION
from scantrial.models.readers.classifier import ClassifierSettings
from scantrial.models.readers.dense import PixelSize
from scantrial.models.readers.external import ExternalReaderSettings
from scantrial.models.readers.hotelling import HotellingSettings
from scantrial.models.targets.base import DecisionRules
from scantrial.models.targets.settings import MASK, TargetSettings
from scantrial.protocol.coils import Coils
from scantrial.protocol.file import ProtocolFile
from scantrial.protocol.imperfections import Imperfections
from scantrial.protocol.scanner import NamedScanner, Scanner
from scantrial.protocol.sequence import PulseSequence
from scantrial.simulation.insertion import Insertion
from scantrial.stats.comparison import MARGIN, SMALL_LESION_MM2
from scantrial.stats.image_quality import MARGIN_DB
from scantrial.stats.lesion_evidence import LesionEndpoint
from scantrial.stats.patient_calls import WINDOW_MM
from scantrial.training.loop import Training
from scantrial.trial.arm import AnyPooling, Arm, Frames
from scantrial.trial.expansion import MAX_ARMS, expanded
from scantrial.trial.frontier import FrontierSettings
from scantrial.trial.search.settings import SearchSettings, SweepSettings
from scantrial.trial.source_sequence import SourceSequence

MatrixSize = Annotated[int, Field(ge=8, le=4096)]


class StudyReader(ClassifierSettings):
    """The keys for every arm's reader. A classifier's key asks for a classifier, unless `kind`.

    Attributes:
        kind: `dense` maps each lesion, and `image` classifies slices. By default it is `dense`
            where a target has masks or boxes, unless a classifier's key is given.
        pixel_mm: the dense reader's pixel size. By default it follows the training lesions.
    """

    kind: Literal["dense", "image"] | None = Field(None, exclude_if=operator.not_)
    pixel_mm: PixelSize | None = Field(None, exclude_if=operator.not_)

    @property
    def asks_for_classifier(self) -> bool:
        keys = self.model_fields_set & {"backbone", "downsample", "hidden", "context"}
        return self.kind == "image" or (bool(keys) and not self.asks_for_dense)

    @property
    def asks_for_dense(self) -> bool:
        return self.kind == "dense" or self.pixel_mm is not None

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        return expand_kind(value)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        has_classifier_key = self.kind == "image" or self.downsample or self.hidden or self.context
        if self.asks_for_dense and has_classifier_key:
            raise ValueError(
                "pixel_mm is the dense reader's key, and downsample, hidden and context are a "
                "classifier's. Give the keys of one kind."
            )
        return self


def _reader_tag(value: Any) -> str:
    table = expand_kind(value)
    kind = table.get("kind") if isinstance(table, dict) else getattr(table, "kind", None)
    return kind if kind in ("external", "hotelling") else "network"


AnyStudyReader = Annotated[
    Annotated[StudyReader, Tag("network")]
    | Annotated[ExternalReaderSettings, Tag("external")]
    | Annotated[HotellingSettings, Tag("hotelling")],
    Discriminator(_reader_tag),
    BeforeValidator(expand_kind),
]


class Study(Settings):
    """A virtual trial. `Study.read(path)` reads one; `Study(**tables)` builds one in Python.

    Attributes:
        title: the report's heading.
        targets: what the reader must answer: labels of the cohort, or "image" for image quality.
        reference: the name of the arm that the others must match.
        margin: the loss of AUROC that would not matter, under 0.5. Choose it before you run.
        endpoint: a lesion-level figure that decides the verdicts in place of AUROC.
        margin_db: the loss of PSNR that would not matter.
        folds: the folds of a cross-validation by patient, which is stratified by the labels.
        folds_by: in place of folds, a column such as `site`, whose values are left out in turn.
        split: in place of folds, a column that says train, validation or test. If no labelled
            patient is test, the validation patients are tested.
        test_share: in place of folds, the fraction of patients that one stratified split tests.
        validation_share: the fraction of each fit's patients that is held out to choose protocols,
            masks, regularisation and thresholds.
        repeats: how many seeds each fit is trained with. Their variance joins the intervals.
        seed: the number that decides the folds, the masks and the training.
        sensitivity: the sensitivity that each threshold is to give on validation patients.
        threshold: in place of that, one risk from which every finding is called positive.
        prevalence: the prevalence at which PPV and NPV are given. By default it is the cohort's.
        subgroups: columns such as `sex` or `age`, by which results are also given.
        small_lesion_mm2: slices whose largest lesion or box is smaller are also reported apart.
        matrix: the samples along the readout, and the lines. By default it is the median scan's.
            Other scans are cropped or padded in k-space, which keeps their field of view.
        frames: the frames of a cine. By default it is the median scan's number.
        patient_window_mm: the height over which the `window` pooling averages slices.
        blend_slices: whether each slice's score draws on its neighbours'. By default it does if the
            reference has the dense reader.
        sham_edits: whether clear slices get the traces that fading a lesion leaves, a rim and
            scaled texture, so that these cannot reveal the label. A control gets those of an
            ellipse.
        homogeneous_share: of the scans with lesions, the fraction to keep whose lesions have the
            highest mean over SD.
        image_slices: image quality is measured on at most so many evenly spread slices of each
            scan. By default it is measured on all.
        robustness_slices: the slices of each test scan that are read again under larger
            imperfections. 0 turns that off.
        coils: the coils of every arm that names none. By default they are the scans' own.
        scanner: the scanner of every arm that names none. By default it is the scans' own.
        imperfections: what goes wrong in every arm's scan, the reference's included.
        sequence: the pulse sequence of every arm that names none.
        source: the sequence that the cohort's scans were acquired with.
        insertion: lesions to insert into the scans, so that the trial needs no labels.
        reader: the reader's keys, which every arm inherits.
        share_reader: whether arms with the dense reader share one. Otherwise each trains its own.
        reader_family: the arms over which the shared reader is trained, beside the reference. The
            others are only read. By default it is every arm that shares.
        fine_tune_epochs: the epochs for which each sharing arm, the reference included, then trains
            on its own protocol, at a quarter of the learning rate.
        pooling: how a scan's slices give the patient's score. By default it is `window` for
            yes-or-no targets, `volumes` for a cine with outlines, and otherwise `mean`.
        training: the training's keys, which every arm inherits.
        arms: the ways of scanning to compare, each under a name of your choice.
        frontier: one sampling, tested at several counts of readouts.
        search: a search for the shortest protocol that is as good as the reference.
        sweep: a search for the weakest scanner that is as good as the reference.
    """

    title: str = "Virtual trial"
    targets: tuple[TargetSettings, ...] = Field(min_length=1)
    reference: str
    margin: float = MARGIN
    endpoint: LesionEndpoint | None = None
    margin_db: float = Field(MARGIN_DB, gt=0, le=100)
    folds: int = Field(5, ge=2, le=100)
    folds_by: str | None = None
    split: str | None = None
    test_share: Annotated[Fraction, Field(gt=0, le=0.9)] | None = None
    validation_share: Fraction = Field(0.15, gt=0, le=0.5)
    repeats: int = Field(1, ge=1, le=100)
    seed: int = Field(0, ge=0)
    sensitivity: Fraction = Field(0.85, gt=0)
    threshold: Annotated[Fraction, Field(gt=0, lt=1)] | None = None
    prevalence: Annotated[Fraction, Field(gt=0, lt=1)] | None = None
    subgroups: tuple[str, ...] = Field((), max_length=12)
    small_lesion_mm2: float = Field(SMALL_LESION_MM2, gt=0)
    matrix: tuple[MatrixSize, MatrixSize] | None = None
    frames: Frames | None = None
    patient_window_mm: float = Field(WINDOW_MM, gt=0)
    blend_slices: bool | None = None
    sham_edits: bool = True
    homogeneous_share: Fraction = Field(1, gt=0)
    image_slices: int | None = Field(None, ge=1)
    robustness_slices: int = Field(6, ge=0)
    coils: Coils | None = None
    scanner: NamedScanner = Scanner()
    imperfections: Imperfections | None = None
    sequence: PulseSequence = PulseSequence()
    source: SourceSequence | None = None
    insertion: Insertion | None = None
    reader: AnyStudyReader = StudyReader()
    share_reader: bool = True
    reader_family: tuple[str, ...] | None = None
    fine_tune_epochs: int = Field(0, ge=0, le=1000)
    pooling: AnyPooling | None = None
    training: Training = Training()
    arms: dict[str, Arm] = Field(min_length=1)
    frontier: FrontierSettings | None = None
    search: SearchSettings | None = None
    sweep: SweepSettings | None = None

    def __init__(self, /, **tables: Any) -> None:
        try:
            super().__init__(**tables)
        except ValidationError as error:
            raise explain_mistakes(error, tables, "The study") from None

    # Without this mark pydantic would call `__init__` for a file too, whose errors name the file.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read and check a TOML study file."""
        return validate_settings(cls, read_toml(Path(path)), path)

    @property
    def reader_targets(self) -> list[TargetSettings]:
        """All that a reader is to answer, which is all but image quality."""
        return [target for target in self.targets if not target.is_image_quality]

    @property
    def binary_targets(self) -> list[TargetSettings]:
        """Until a plan has resolved the kinds, these are all the targets that state none."""
        return [target for target in self.reader_targets if target.kind is None]

    @property
    def segmentation_targets(self) -> list[TargetSettings]:
        return [target for target in self.targets if target.kind == MASK]

    @property
    def rates_images(self) -> bool:
        return any(target.is_image_quality for target in self.targets)

    @property
    def network_reader(self) -> StudyReader:
        """The study's keys for the readers that are trained."""
        return self.reader if isinstance(self.reader, StudyReader) else StudyReader()

    @property
    def fits_nothing(self) -> bool:
        """Whether every arm has an external reader, and nothing else to train, tune or choose."""
        frontier_arms = [arm for *_, arm in self.frontier.arms()] if self.frontier else []
        return bool(self.reader_targets) and all(
            isinstance(arm.reader or self.reader, ExternalReaderSettings)
            and not (arm.varies_sampling or arm.fits_reconstruction)
            for arm in [*self.arms.values(), *frontier_arms]
        )

    @property
    def decision_rules(self) -> DecisionRules:
        return DecisionRules(
            sensitivity=self.sensitivity,
            threshold=self.threshold,
            blend_slices=bool(self.blend_slices),
        )

    @field_validator("targets", "subgroups", mode="before")
    @classmethod
    def _one_or_many(cls, targets: Any) -> Any:
        return [targets] if isinstance(targets, str | dict) else targets

    @field_validator("endpoint", mode="before")
    @classmethod
    def _by_slice(cls, endpoint: Any) -> Any:
        return None if expand_kind(endpoint) == {"kind": "auroc"} else endpoint

    @field_validator("margin")
    @classmethod
    def _in_auroc(cls, margin: float) -> float:
        if not 0 < margin < 0.5:
            raise ValueError("give the loss of AUROC that would not matter, such as 0.02.")
        return margin

    @field_validator("arms", mode="before")
    @classmethod
    def _usable_names(cls, arms: Any) -> Any:
        if not isinstance(arms, dict):
            raise ValueError("give each arm a table of its own, headed [arms.NAME].")
        every = (pair for name, arm in arms.items() for pair in expanded(name, arm))
        listed = list(islice(every, MAX_ARMS + 1))
        check_names([name for name, _ in listed])
        return dict(listed)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.reference.casefold() not in map(str.casefold, self.arms):
            hint = suggest(self.reference, self.arms)
            raise ValueError(f"reference: there is no arm '{self.reference}'. {hint}")
        if self.frontier:
            check_names([*self.arms, *(name for _, name, _ in self.frontier.arms())])
        if len({finding.name for finding in self.targets}) < len(self.targets):
            raise ValueError("targets: one is listed twice. Remove or rename it.")
        if self.split and self.test_share:
            raise ValueError("give either split or test_share, not both.")
        if self.folds_by and (self.split or self.test_share):
            raise ValueError("folds_by makes its own folds. Leave out split and test_share.")
        needy = [f"arms.{name}" for name, arm in self.arms.items() if arm.needs_target]
        needy += [key for key in ("frontier", "search", "sweep") if getattr(self, key)]
        if not self.reader_targets and needy:
            raise ValueError(
                f"{needy[0]}: a reader, or a sampling that one chooses, needs a "
                "finding. Add one to targets."
            )
        return self


def open_study(study: Study | PathLike) -> tuple[Study, Path, str]:
    """Return a study, the folder from which its paths start, and what messages call it.

    A protocol file or a DICOM series stands for the default search, with that as the reference.
    """
    if isinstance(study, Study):
        return study, Path(), "The study"
    path = Path(study)
    if path.is_dir() or path.suffix.lower() in (".dcm", ".ima") or _is_protocol_file(path):
        tables = {
            "title": "The shortest scan that finds the lesions as well as the current protocol",
            "targets": [LESION],
            "reference": "current",
            "arms": {"current": {"protocol": str(path.absolute())}},
            "search": {},
        }
        return Study.model_validate(tables), path.parent, str(study)
    return Study.read(study), path.parent, str(study)


def _is_protocol_file(path: Path) -> bool:
    keys = normalise_keys(read_toml(path)).keys()
    return "scanner" in keys and keys <= ProtocolFile.model_fields.keys()


def check_names(names: list[str]) -> None:
    """Each arm's name becomes a folder's."""
    if len(names) > MAX_ARMS:
        raise ValueError(f"there are over {MAX_ARMS} arms. Shorten the lists, or split the study.")
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,59}", name):
            raise ValueError(f"rename '{name}': use up to 60 letters, digits and . _ + -")
    folded = [name.casefold() for name in names]
    if twice := [name for name in names if folded.count(name.casefold()) > 1]:
        raise ValueError(
            f"two arms are named '{twice[0]}', or differ only in letter case. Rename one."
        )
