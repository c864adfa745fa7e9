"""A deployable model: one acquisition, its reconstruction and reader, and their thresholds."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from scantrial.acquisition.protocol import Acquisition
from scantrial.acquisition.remaking import NOMINAL_VOXEL_MM
from scantrial.base import version
from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike, replacing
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
from scantrial.trial.findings import Finding
from scantrial.trial.measures import Measure, parts_of, structures_of, volumes_ml
from scantrial.trial.outputs import Output, Volume

WEIGHTS = "model.safetensors"
# Prefixes of the weights. The others are the reader's.
RECONSTRUCTION, FAMILIARITY = "reconstruction.", "familiarity."
CANNOT_ASSESS = "cannot assess"
_COLUMNS = ("slice", "target", "score", "threshold", "call")
# For a patient to be called negative, these shares of the slices with signal, and of all, are read.
_LEAST_OF_FILLED, _LEAST_OF_ALL = 0.75, 0.5


class ModelCard(Document):
    """All of a model but its weights. `seen` holds the fingerprints of the scans that it saw, and
    `quality` what its images ordinarily score."""

    KIND: ClassVar[str] = "model"
    FILE: ClassVar[str] = "model.json"
    VERSION: ClassVar[int] = 3  # versions 1 and 2 lack only keys with defaults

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
        try:
            model = cls(ModelCard.read(path), load_file(path / WEIGHTS))
            _ = model.card.reader and model.reader, model.reconstruction, model.familiarity
        except (FileNotFoundError, SafetensorError, RuntimeError, TypeError):
            raise InputError(
                f"{path / WEIGHTS} is missing, damaged or another model's. Copy the folder again."
            ) from None
        return model

    def save(self, folder: Path) -> None:
        with replacing(folder / WEIGHTS) as scratch:
            scratch.write_bytes(save(self.weights))  # so that a full disk is an OSError
        self.card.write(folder)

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

    def image(self, scan: Scan, *, as_acquired: bool = False) -> NDArray[np.float32]:
        """(slices, rows, columns) what the acquisition and reconstruction make of a scan.

        A cine's is (slices, frames, rows, columns), with the model's own frames.
        """
        acquisition = self.card.acquisition
        acquisition.check(scan, as_acquired)
        prepared = acquisition.prepare(scan, as_acquired)
        images = reconstructed(prepared, acquisition, self.reconstruction)
        return acquisition.on_grid_of(scan, images if acquisition.cine else images[:, 0]).numpy()

    def predict(
        self, scan: Scan, *, as_acquired: bool = False, slices: bool = False
    ) -> pd.DataFrame:
        """Rows of `slice`, `target`, `score`, `threshold` and `call`, and `patient_call`.

        Only the model's own samples are read. A full scan is brought to the model's grid; with
        `as_acquired`, as for any undersampled scan, every one of those must be there. With
        `slices`, a finding in patients gets a row for each slice too, to show where it is.

        A number's `score` is the number. A class has a row for each `class`, whose `call` is the
        likeliest. An outline's row has its largest `volume_ml` over the frames.
        """
        return self.answer(scan, as_acquired=as_acquired, slices=slices).rows

    def answer(self, scan: Scan, *, as_acquired: bool = False, slices: bool = False) -> Answer:
        """What `predict` gives, and the outlines on the grid of the scan's image."""
        reader, acquisition, source = self.reader, self.card.acquisition, scan
        acquisition.check(scan, as_acquired)
        scan = acquisition.prepare(scan, as_acquired)
        given = for_reader(scan, acquisition, self.reconstruction)
        read = read_slices(reader, *given, onto=(acquisition, source))
        assessed = read.has_signal & read.logits.isfinite().all(dim=1)
        if self.familiarity:
            assessed = self.familiarity.accepts(read.descriptions, assessed)
        usable, has_signal = assessed.numpy(), read.has_signal.numpy()
        spacing = (scan.voxel_mm or NOMINAL_VOXEL_MM)[2]
        familiar = usable.sum() >= _LEAST_OF_FILLED * has_signal.sum()
        clears = familiar and usable.mean() >= _LEAST_OF_ALL

        def of_patient(score: float, threshold: float) -> str:
            if usable.any() and score >= threshold:
                return "positive"
            return "negative" if clears and score < threshold else CANNOT_ASSESS

        structures = structures_of(self.card.outlines)
        whole, tables = Volume(read.logits.numpy(), has_signal, spacing), []
        if read.classes is not None:
            volumes = volumes_ml(read.classes, source, len(structures))
            whole = whole._replace(sizes=sizes_of(volumes))
        for logits, output in zip(whole.logits.T, self.card.outputs, strict=False):
            volume = whole._replace(logits=logits)
            risks, target = output.risks(volume), {"target": output.finding.name}
            table = {
                "slice": range(scan.slices),
                **target,
                "score": risks,
                "threshold": output.threshold,
            }
            if output.level == "slice":
                calls = np.where(risks >= output.threshold, "positive", "negative")
                table["call"] = np.where(usable, calls, CANNOT_ASSESS)
            else:
                table |= {"slice": [None], "call": of_patient(risks[0], output.threshold)}
            if output.patient_threshold is not None:
                overall = table["patient_score"] = output.patient_score(volume)
                table["patient_call"] = of_patient(overall, output.patient_threshold)
            tables.append(pd.DataFrame(table).astype({"slice": "Int64"}))
            if slices and output.level == "patient" and not output.from_volumes:
                where = {"slice": range(scan.slices), **target, "score": Scaling().risk(logits)}
                tables.append(pd.DataFrame(where).astype({"slice": "Int64"}))
        for measure, span in zip(self.card.measures, self.card.task.spans(), strict=True):
            rows = measure.rows(whole._replace(logits=whole.logits[:, span]))
            tables.append(_called(rows, measure, usable if measure.level == "slice" else [clears]))
        for own in self.card.outlines:
            size = {"volume_ml": volumes[:, parts_of(own, structures)].sum(axis=1).max()}
            tables.append(
                pd.DataFrame([{"target": own.name} | (size if clears else {"call": CANNOT_ASSESS})])
            )
        rows = pd.concat(tables, ignore_index=True)
        rows = rows.reindex(columns=list(dict.fromkeys([*_COLUMNS, *rows]))).astype(
            {"slice": "Int64"}
        )
        if not clears:
            unlike = "The scan is unlike those that the model was trained on."
            rows["note"] = "Most of the scan is empty." if familiar else unlike
        labels = np.array([0, *(own[0] for own in structures)], np.int16)
        return Answer(rows, labels[read.classes] if read.classes is not None and clears else None)


def _called(rows: pd.DataFrame, measure: Measure, assessed: ArrayLike) -> pd.DataFrame:
    """A measure's rows with their calls. What cannot be assessed gets no score to be misread."""
    width, calls = measure.head.width, pd.Series(None, rows.index, object)
    if classes := measure.finding.classes:
        likeliest = rows["score"].to_numpy().reshape(-1, width).argmax(axis=1)
        calls[:] = np.array(classes)[likeliest].repeat(width)
    known = np.repeat(assessed, width)
    return rows.assign(score=rows["score"].where(known), call=calls.where(known, CANNOT_ASSESS))
