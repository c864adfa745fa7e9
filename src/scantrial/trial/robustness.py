"""How an arm's accuracy falls as each imperfection grows, with no further training."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from scantrial.acquisition.imperfections import Factor, Imperfections
from scantrial.learning.device import mixed_precision
from scantrial.learning.imaging import spread_over
from scantrial.learning.supervised import for_inference, read_slices
from scantrial.report.results import Stress
from scantrial.stats.roc import estimable, roc_area
from scantrial.trial.scoring import Scoring
from scantrial.trial.stage import Stage, Tensors

TIMES = (0, 1, 3, 6)  # multiples of what is stated


class Robustness:
    """Adds a stage that scores some of each test scan's slices under every condition."""

    def __init__(self, scoring: Scoring, stated: Imperfections) -> None:
        self.scoring, self.chain, plan = scoring, scoring.chain, scoring.chain.plan
        self._conditions = {
            (factor, times): stated.scaled(factor, times)
            for factor in stated.factors
            for times in TIMES
        }
        self._distinct = list(dict.fromkeys(self._conditions.values()))
        most = None if "patient" in plan.levels else plan.study.robustness_slices
        self._slices = {
            index: spread_over(self.chain.slices([index]), most).tolist()
            for index in self.chain.test
        }
        slices = len(self._distinct) * sum(map(len, self._slices.values()))
        self.chain.add("stress", [TIMES, most], slices * scoring.slice_work, self._stress)

    def rows(self) -> Iterator[pd.DataFrame]:
        """For each finding, condition and scan: `truth` and `score`."""
        stored = self.chain.stages["stress"].result()["logits"]
        parts = stored.split([len(own) for own in self._slices.values()], dim=1)
        for target, fitted in enumerate(self.scoring.outputs):
            rows, output = [], fitted.model_copy(update={"blend": 0})  # they are not neighbours
            for (index, chosen), logits in zip(self._slices.items(), parts, strict=True):
                own = self.scoring.volume(index, target)
                signal = own.has_signal[chosen]
                for key, condition in self._conditions.items():
                    read = logits[self._distinct.index(condition), :, target].numpy()
                    risks = output.risks(own._replace(logits=read, has_signal=signal))
                    pairs = zip(own.truth[chosen], risks, strict=False)  # a patient has one risk
                    rows += [(output.finding.name, *key, own.patient, *pair) for pair in pairs]
            yield pd.DataFrame(
                rows, columns=["target", "factor", "times", "patient", "truth", "score"]
            )

    def _stress(self, stage: Stage) -> Tensors:
        reading, logits = self.scoring.reading, []
        reader = for_inference(reading.trained())
        for condition in self._distinct:
            under = self.chain.acquisition.model_copy(update={"imperfections": condition})
            scans = []
            for member, chosen in self._slices.items():
                scan, acquisition = reading.input(member, chosen, under)
                with mixed_precision():
                    scans.append(read_slices(reader, scan, acquisition, chosen).logits)
                stage.progress.advance(self.scoring.slice_work * len(chosen))
            logits.append(torch.cat(scans))
        return {"logits": torch.stack(logits)}


def stresses(folds: list[Robustness]) -> dict[str, dict[Factor, list[Stress]]]:
    """By target and factor, the AUROC over one arm's folds at each size."""
    found: dict[str, dict[Factor, list[Stress]]] = {}
    table = pd.concat([rows for fold in folds for rows in fold.rows()]).dropna()
    for (target, factor, times), rows in table.groupby(["target", "factor", "times"], sort=False):
        truth, patient = rows["truth"].to_numpy() == 1, np.array(rows["patient"], str)
        if estimable(truth, patient):
            area = roc_area(truth, rows["score"], patient)
            point = Stress(times=times, auc=area.estimate().value, auc_ci=area.interval())
            found.setdefault(target, {}).setdefault(factor, []).append(point)
    return found
