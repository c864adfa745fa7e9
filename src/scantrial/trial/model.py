"""A deployable model: one acquisition, its reconstruction and reader, and their thresholds."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import model_validator
from safetensors import SafetensorError
from safetensors.torch import load, save

from scantrial.acquisition.protocol import Acquisition
from scantrial.acquisition.remaking import NOMINAL_VOXEL_MM
from scantrial.base import version
from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike, replacing
from scantrial.data.formats.sequence_settings import HeaderSettings
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.learning.device import best_device, seeded
from scantrial.learning.imaging import for_reader, reconstructed
from scantrial.learning.supervised import for_inference, read_slices
from scantrial.learning.task import Task
from scantrial.quality.expected import Expected
from scantrial.readers import ReaderSettings
from scantrial.readers.base import Reader, Shape
from scantrial.readers.familiarity import Familiarity
from scantrial.recon import ReconstructionSettings
from scantrial.recon.base import Reconstruction
from scantrial.stats.calibration import Scaling
from scantrial.stats.volumetry import sizes_of
from scantrial.trial.abstention import Assessable, find_assessable, survey_scan
from scantrial.trial.findings import Finding
from scantrial.trial.input_check import CheckedScan, check_input
from scantrial.trial.measures import Measure, parts_of, structures_of, volumes_ml
from scantrial.trial.outputs import CANNOT_ASSESS, Output, Volume
from scantrial.trial.training_scans import TrainingScans

WEIGHTS = "model.safetensors"
# Prefixes of the weights. The others are the reader's.
RECONSTRUCTION, FAMILIARITY = "reconstruction.", "familiarity."
_COLUMNS = ("slice", "target", "score", "threshold", "call")


class ModelCard(Document):
    """All of a model but its weights.

    Attributes:
        seen: the fingerprints of the scans that it saw.
        quality: what its images ordinarily score.
        training_scans: what new scans are checked against.
        weights_sha256: the checksum of the weights' file, which `Model.save` fills in.
    """

    KIND: ClassVar[str] = "model"
    FILE: ClassVar[str] = "model.json"
    VERSION: ClassVar[int] = 4  # earlier versions lack only keys with defaults

    scantrial: str = version.VERSION
    arm: str
    acquisition: Acquisition
    reconstruction: ReconstructionSettings | None = None
    reader: ReaderSettings | None
    outputs: list[Output]
    measures: list[Measure] = []  # noqa: RUF012 (pydantic copies it)
    outlines: list[Finding] = []  # noqa: RUF012
    quality: Expected | None = None
    quality_edition: str | None = None  # of the quality model that scored them
    sensitivity: float
    seen: list[str]
    training_scans: TrainingScans | None = None
    weights_sha256: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """Before version 4, a model with no healthy validation patient took a threshold of 0.5."""
        if isinstance(stored, dict) and stored.get("version", cls.VERSION) < 4:
            for output in stored["outputs"]:
                if isinstance(output, dict) and output.get("patient_threshold") == 0.5:
                    output["patient_threshold"] = None
        return stored

    @property
    def task(self) -> Task:
        return Task(len(self.outputs), [measure.head for measure in self.measures])

    @property
    def targets(self) -> list[str]:
        findings = [own.finding for own in self.outputs] + [own.finding for own in self.measures]
        return [finding.name for finding in findings + self.outlines]


class Answer(NamedTuple):
    """A scan's rows, and its outlines (slices, frames, rows, columns) in the training's labels.

    There are none if the model does not outline, or cannot assess the scan.
    """

    rows: pd.DataFrame
    outlines: Segmentation | None


class Model:
    """`Model.load(folder).predict(scan)` gives a scan's findings."""

    def __init__(self, card: ModelCard, weights: dict[str, torch.Tensor]) -> None:
        self.card = card
        self.weights = weights

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Open a model's folder, such as `RUN/models/ARM`."""
        path = Path(folder)
        if (path / "models").is_dir():
            raise InputError(f"{path} is a run. Give one of its models, as {path}/models/ARM.")
        card = ModelCard.read(path)
        damaged = InputError(
            f"{path / WEIGHTS} is missing, damaged or another model's. Copy the folder again."
        )
        try:
            content = (path / WEIGHTS).read_bytes()
            if card.weights_sha256 not in (None, hashlib.sha256(content).hexdigest()):
                raise damaged
            model = cls(card, load(content))
            _ = model.card.reader and model.reader, model.reconstruction, model.familiarity
        except (FileNotFoundError, SafetensorError, RuntimeError, TypeError):
            raise damaged from None
        return model

    def save(self, folder: Path) -> None:
        """Write the weights, and then the card with their checksum."""
        content = save(self.weights)
        with replacing(folder / WEIGHTS) as scratch:
            scratch.write_bytes(content)  # so that a full disk is an OSError
        checksum = hashlib.sha256(content).hexdigest()
        self.card.model_copy(update={"weights_sha256": checksum}).write(folder)

    @cached_property
    def reader(self) -> Reader:
        if self.card.reader is None:
            raise InputError(
                f"The model '{self.card.arm}' makes images and has no reader. Use it with recon."
            )
        acquisition, structures = self.card.acquisition, structures_of(self.card.outlines)
        frames = acquisition.phases or 1
        shape = Shape(
            self.card.task.width, len(structures), len(acquisition.parts) // frames, frames
        )
        with seeded(0):
            reader = self.card.reader.build(shape)
        parts = (RECONSTRUCTION, FAMILIARITY)
        reader.load_state_dict({n: w for n, w in self.weights.items() if not n.startswith(parts)})
        return for_inference(reader)

    @cached_property
    def reconstruction(self) -> Reconstruction | None:
        if self.card.reconstruction is None:
            return None
        with seeded(0):
            network = self.card.reconstruction.build()
        network.load_state_dict(self._part(RECONSTRUCTION))
        return network.eval().to(best_device())

    @cached_property
    def familiarity(self) -> Familiarity | None:
        """None for a model with no reader, or of format version 1."""
        return Familiarity(**own) if (own := self._part(FAMILIARITY)) else None

    def _part(self, prefix: str) -> dict[str, torch.Tensor]:
        return {n.removeprefix(prefix): w for n, w in self.weights.items() if n.startswith(prefix)}

    def check(
        self, scan: Scan, *, as_acquired: bool = False, header: HeaderSettings | None = None
    ) -> CheckedScan:
        """Return what `check_input` makes of a scan for this model."""
        card = self.card
        return check_input(
            scan, card.acquisition, card.training_scans, header=header, as_acquired=as_acquired
        )

    def image(self, scan: Scan, *, as_acquired: bool = False) -> NDArray[np.float32]:
        """(slices, rows, columns) what the acquisition and reconstruction make of a scan.

        A cine's is (slices, frames, rows, columns), with the model's own frames.
        """
        acquisition, checked = self.card.acquisition, self.check(scan, as_acquired=as_acquired)
        prepared = acquisition.prepare(checked.scan, checked.as_acquired)
        images = reconstructed(prepared, acquisition, self.reconstruction)
        images = acquisition.on_grid_of(checked.scan, images if acquisition.cine else images[:, 0])
        return checked.reorientation.restore_images(images.numpy())

    def predict(
        self, scan: Scan, *, as_acquired: bool = False, slices: bool = False
    ) -> pd.DataFrame:
        """Return rows of `slice`, `target`, `score`, `threshold` and `call`, and `patient_call`.

        Only the model's own samples are read. A number's `score` is the number. A class has a row
        for each `class`, whose `call` is the likeliest. An outline's row has its largest
        `volume_ml` over the frames. If the patient cannot be cleared, a `note` says why.

        Args:
            scan: a full scan goes through the model's acquisition, unless it is from a low-field
                scanner already. An undersampled one must hold every one of the model's samples.
            as_acquired: read a full scan as an undersampled one is read.
            slices: give a finding in patients a row for each slice too, to show where it is.
        """
        return self.answer(scan, as_acquired=as_acquired, slices=slices).rows

    def answer(
        self,
        scan: Scan,
        *,
        as_acquired: bool = False,
        slices: bool = False,
        header: HeaderSettings | None = None,
    ) -> Answer:
        """Return what `predict` gives, and the outlines on the grid of the scan's image.

        Args:
            scan, as_acquired, slices: as for `predict`.
            header: the timing and field that the scan's file states, such as {"te_ms": [100]}.
        """
        checked = self.check(scan, as_acquired=as_acquired, header=header)
        volume, assessable, classes = self._read(checked)
        structures = structures_of(self.card.outlines)
        if classes is not None:
            volumes = volumes_ml(classes, scan, len(structures))
            volume = volume._replace(sizes=sizes_of(volumes))
        tables = []
        for logits, output in zip(volume.logits.T, self.card.outputs, strict=False):
            tables += _finding_rows(output, volume._replace(logits=logits), assessable, slices)
        for measure, span in zip(self.card.measures, self.card.task.spans(), strict=True):
            rows = measure.rows(volume._replace(logits=volume.logits[:, span]))
            tables.append(_with_calls(rows, measure, measure.abstains(assessable)))
        for target in self.card.outlines:
            size_ml = volumes[:, parts_of(target, structures)].sum(axis=1).max()
            result = {"call": CANNOT_ASSESS} if assessable.doubt else {"volume_ml": size_ml}
            tables.append(pd.DataFrame([{"target": target.name, **result}]))
        rows = pd.concat(tables, ignore_index=True)
        rows = rows.reindex(columns=list(dict.fromkeys([*_COLUMNS, *rows])))
        rows = rows.astype({"slice": "Int64"})
        if assessable.doubt:
            return Answer(rows.assign(note=assessable.doubt), None)
        labels = np.array([0, *(structure[0] for structure in structures)], np.int16)
        return Answer(rows, None if classes is None else labels[classes])

    def _read(self, checked: CheckedScan) -> tuple[Volume, Assessable, Segmentation | None]:
        """Run the reader. Its results come back in the order and on the grid of the input."""
        acquisition, scan, turn = self.card.acquisition, checked.scan, checked.reorientation
        prepared = acquisition.prepare(scan, checked.as_acquired)
        reader_input = for_reader(prepared, acquisition, self.reconstruction)
        readings = read_slices(self.reader, *reader_input, onto=(acquisition, scan))
        is_familiar = readings.has_signal & readings.logits.isfinite().all(dim=1)
        if self.familiarity:
            is_familiar = self.familiarity.accepts(readings.descriptions, is_familiar)
        assessable = find_assessable(
            survey_scan(scan, prepared, acquisition),
            readings.has_signal.numpy(),
            is_familiar.numpy(),
            spacing_mm=scan.voxel_mm[2] if scan.voxel_mm else None,
            mismatch=checked.mismatch,
            acquisition=acquisition,
            training=self.card.training_scans,
        )
        volume = Volume(
            logits=turn.restore_order(readings.logits.numpy()),
            has_signal=turn.restore_order(readings.has_signal.numpy()),
            spacing_mm=(scan.voxel_mm or NOMINAL_VOXEL_MM)[2],
        )
        classes = None if readings.classes is None else turn.restore_images(readings.classes)
        return volume, assessable._replace(slices=turn.restore_order(assessable.slices)), classes


def _finding_rows(
    output: Output, volume: Volume, assessable: Assessable, with_slices: bool
) -> list[pd.DataFrame]:
    """Return a binary finding's rows, and if asked, those that show where a patient's lies."""
    calls, patient = output.decide(volume, assessable)
    numbers, target = pd.array(range(len(volume.logits)), "Int64"), output.finding.name
    rows = pd.DataFrame(
        {
            "slice": numbers if output.level == "slice" else pd.array([None], "Int64"),
            "target": target,
            "score": calls.risks,
            "threshold": calls.threshold,
            "call": calls.calls,
        }
    )
    if output.level == "slice":
        patient_call = str(patient.calls[0]) if patient else None
        return [rows.assign(patient_score=output.patient_score(volume), patient_call=patient_call)]
    if with_slices and not output.from_volumes:
        scores = Scaling().risk(volume.logits)
        return [rows, pd.DataFrame({"slice": numbers, "target": target, "score": scores})]
    return [rows]


def _with_calls(rows: pd.DataFrame, measure: Measure, abstains: NDArray[np.bool_]) -> pd.DataFrame:
    """Add calls to a measure's rows. What cannot be assessed gets no score to be misread."""
    width, calls = measure.head.width, pd.Series(None, rows.index, object)
    if classes := measure.finding.classes:
        likeliest = rows["score"].to_numpy().reshape(-1, width).argmax(axis=1)
        calls[:] = np.array(classes)[likeliest].repeat(width)
    return rows.assign(score=rows["score"].mask(abstains), call=calls.mask(abstains, CANNOT_ASSESS))
