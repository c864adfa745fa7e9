"""A deployable model: one acquisition, one reader and its thresholds."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from scipy import special

from scantrial.acquisition.protocol import Acquisition
from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike, replacing
from scantrial.base.version import VERSION
from scantrial.data.scan import Scan
from scantrial.data.targets import Level
from scantrial.learning.classification import for_inference, slice_logits
from scantrial.learning.device import seeded
from scantrial.readers import ReaderSettings
from scantrial.readers.base import Reader
from scantrial.trial.findings import Finding

WEIGHTS = "model.safetensors"
CANNOT_ASSESS = "cannot assess"


class Output(BaseModel):
    """One head of a reader. A score of `threshold` or more is a positive call."""

    finding: Finding
    level: Level
    threshold: float


class ModelCard(Document):
    """All of a model but its weights. `seen` holds the fingerprints of the scans that it saw."""

    KIND: ClassVar[str] = "model"
    FILE: ClassVar[str] = "model.json"

    scantrial: str = VERSION
    arm: str
    acquisition: Acquisition
    reader: ReaderSettings
    outputs: list[Output]
    sensitivity: float
    seen: list[str]


def scores_at(level: Level, logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """Probabilities from one target's logits (slices,): as they are, or one for the patient."""
    wide = logits.astype(np.float64)
    return special.expit(wide if level == "slice" else wide.mean(keepdims=True))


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
            _ = model.reader
        except (FileNotFoundError, SafetensorError, RuntimeError):
            raise InputError(
                f"{path / WEIGHTS} is missing, damaged or another model's. Copy the folder again."
            ) from None
        return model

    def save(self, folder: Path) -> None:
        with replacing(folder / WEIGHTS) as scratch:
            save_file(self.weights, scratch)
        self.card.write(folder)

    @cached_property
    def reader(self) -> Reader:
        with seeded(0):
            reader = self.card.reader.build(len(self.card.outputs))
        reader.load_state_dict(self.weights)
        return for_inference(reader)

    def predict(self, scan: Scan, *, as_acquired: bool = False) -> pd.DataFrame:
        """Rows of `slice`, `target`, `score`, `threshold` and `call`.

        Only the model's own lines are read. A full scan is brought to the model's grid; with
        `as_acquired`, as for any undersampled scan, every one of those lines must be there.
        """
        self.card.reader.check_coils(self.card.acquisition.check(scan, as_acquired))
        scan = self.card.acquisition.prepare(scan, as_acquired)
        logits, has_signal = slice_logits(self.reader, scan, self.card.acquisition)
        tables = []
        for column, output in zip(logits.T, self.card.outputs, strict=True):
            by_slice = output.level == "slice"
            score = scores_at(output.level, column)
            assessed = (has_signal if by_slice else has_signal.any()) & np.isfinite(score)
            call = np.where(score >= output.threshold, "positive", "negative")
            table = {
                "slice": pd.array(range(scan.slices) if by_slice else [None], dtype="Int64"),
                "target": output.finding.name,
                "score": score,
                "threshold": output.threshold,
                "call": np.where(assessed, call, CANNOT_ASSESS),
            }
            tables.append(pd.DataFrame(table))
        return pd.concat(tables, ignore_index=True)
