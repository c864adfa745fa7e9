"""One of several classes as the target, such as a diagnosis."""

from typing import Literal

import numpy as np
import pandas as pd
from scipy import special
from torch import Tensor
from torch.nn import functional

from scantrial.data.cohort import Member
from scantrial.data.source import Labels
from scantrial.models.readers.base import ReaderOutput
from scantrial.models.targets.averaged import AveragedTarget
from scantrial.models.targets.base import Floats, LabelArray, ScanReading
from scantrial.models.targets.settings import comparable
from scantrial.stats.predictions import CLASS
from scantrial.stats.volumetry import VolumetricModel, volume_features


class MulticlassTarget(AveragedTarget):
    """It has a logit and a row for each class. Its label is the class's index."""

    kind: Literal["class"] = "class"

    @property
    def logit_count(self) -> int:
        return len(self.settings.classes)

    def encode(self, value: float | str) -> float:
        """A class that is not listed takes no part."""
        classes = list(map(comparable, self.settings.classes))
        return classes.index(comparable(value)) if comparable(value) in classes else np.nan

    def strata(self, labels: LabelArray) -> LabelArray:
        one_hot = labels[:, None] == np.arange(self.logit_count)
        return np.where(np.isfinite(labels)[:, None], one_hot, np.nan)

    def example_losses(self, output: ReaderOutput, labels: Labels) -> Tensor:
        values, logits = labels.values[:, self.column], output.logits[:, self.logits]
        loss = functional.cross_entropy(logits, values.nan_to_num().long(), reduction="none")
        return loss * values.isfinite()

    def truth(self, member: Member) -> Floats:
        return self.strata(super().truth(member)).ravel().astype(float)

    def scores_of_logits(self, logits: Floats) -> Floats:
        return special.softmax(logits, axis=1)

    def fit_volumes(self, features: Floats, labels: Floats) -> VolumetricModel:
        return VolumetricModel.fit_classes(features, labels.astype(int), self.logit_count)

    def scores_of_volumes(self, model: VolumetricModel, reading: ScanReading) -> Floats:
        return special.softmax(model(volume_features(reading.volumes_ml)))

    def call_columns(self, scores: Floats) -> pd.DataFrame:
        classes = np.array(self.settings.classes, object)
        likeliest = classes[scores.argmax(axis=1)].repeat(len(classes))
        return pd.DataFrame({"call": likeliest, CLASS: np.tile(classes, len(scores))})
