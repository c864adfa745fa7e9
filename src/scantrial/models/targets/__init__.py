"""The kinds of question that a model answers.

To add one, list its class in `AnyTarget`, and its name in `TargetSettings.kind`.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, TypeAdapter

from scantrial.data.cohort import Cohort
from scantrial.models.targets.base import Floats, LabelArray, Target
from scantrial.models.targets.binary import BinaryTarget
from scantrial.models.targets.multiclass import MulticlassTarget
from scantrial.models.targets.regression import RegressionTarget
from scantrial.models.targets.segmentation import SegmentationTarget
from scantrial.models.targets.settings import MASK, TargetSettings

AnyTarget = Annotated[
    BinaryTarget | RegressionTarget | MulticlassTarget | SegmentationTarget,
    Field(discriminator="kind"),
]
_TARGET: TypeAdapter[AnyTarget] = TypeAdapter(AnyTarget)


def build_targets(settings: Sequence[TargetSettings], cohort: Cohort) -> list[AnyTarget]:
    """Return the targets of a study's resolved tables, in the order of the reader's logits.

    Binary targets come first, then numbers and classes, and last one target for all the masks.
    """
    targets: list[AnyTarget] = []
    regions = [table for table in settings if table.kind == MASK]
    others = [table for table in settings if table.kind != MASK]
    for table in sorted(others, key=lambda table: table.kind is not None):
        fields = {
            "kind": table.kind or "binary",
            "settings": table,
            "level": cohort.targets[table.source].level,
            "column": len(targets),
            "first_logit": sum(target.logit_count for target in targets),
            "has_lesion_map": table.is_outlined_in(cohort),
        }
        targets.append(_TARGET.validate_python(fields))
    if regions:
        place = {"level": "slice", "column": len(targets)}
        targets.append(SegmentationTarget(settings=regions[0], regions=regions, **place))
    return targets


def prior_logits(targets: Sequence[Target], labels: LabelArray, weights: Floats) -> torch.Tensor:
    """Return (logits,) for a reader that knows only (rows, targets) labels, drawn by `weights`."""
    logits = [target.prior_logits(labels[:, target.column], weights) for target in targets]
    return torch.from_numpy(np.concatenate(logits)).float()
