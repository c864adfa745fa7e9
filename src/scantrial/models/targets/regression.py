"""A number as the target, such as an ejection fraction."""

from typing import Literal, Self

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn import functional

from scantrial.data.source import Labels
from scantrial.models.readers.base import ReaderOutput
from scantrial.models.targets.averaged import AveragedTarget
from scantrial.models.targets.base import Floats, LabelArray, ScanReading
from scantrial.stats.volumetry import VolumetricModel, volume_features


class RegressionTarget(AveragedTarget):
    """Its logit is the number in `sd` from its `mean`, which are those of the training slices."""

    kind: Literal["number"] = "number"
    mean: float = 0
    sd: float = 1

    def strata(self, labels: LabelArray) -> LabelArray:
        is_known = np.isfinite(labels)
        median = np.median(labels[is_known]) if is_known.any() else 0
        return np.where(is_known, labels > median, np.nan)[:, None]

    def fitted_to_labels(self, labels: LabelArray) -> Self:
        moments = {"mean": float(np.nanmean(labels)), "sd": float(np.nanstd(labels)) or 1}
        return self.model_copy(update=moments)

    def example_losses(self, output: ReaderOutput, labels: Labels) -> Tensor:
        values = labels.values[:, self.column]
        standardised = (values.nan_to_num() - self.mean) / self.sd
        loss = functional.huber_loss(output.logits[:, self.first_logit], standardised, "none")
        return loss * values.isfinite()

    def scores_of_logits(self, logits: Floats) -> Floats:
        return logits * self.sd + self.mean

    def fit_volumes(self, features: Floats, labels: Floats) -> VolumetricModel:
        return VolumetricModel.fit_number(features, labels)

    def scores_of_volumes(self, model: VolumetricModel, reading: ScanReading) -> Floats:
        return model(volume_features(reading.volumes_ml))

    def call_columns(self, scores: Floats) -> pd.DataFrame:
        return pd.DataFrame({"call": [None] * len(scores)})
