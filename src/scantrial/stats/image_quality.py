"""Compare arms by image quality, with the patient as the unit."""

import math

import numpy as np
import pandas as pd
from pydantic import BaseModel

from scantrial.base.errors import InputError
from scantrial.stats.estimate import Estimate, Interval, patient_mean
from scantrial.stats.verdicts import Verdict, judge

IMAGE = "image"
METRICS = {"psnr": (-math.inf, math.inf), "ssim": (-1.0, 1.0), "nmse": (0.0, math.inf)}
MARGIN_DB = 1.0


class ImageOutcome(BaseModel):
    """One arm's means over patients. `difference` and all that follows it up to `verdict` are of
    PSNR, in dB. The differences are None for the reference."""

    patients: int
    repeats: int
    psnr: float
    psnr_ci: Interval
    ssim: float
    ssim_ci: Interval
    nmse: float
    nmse_ci: Interval
    difference: float | None = None
    difference_ci: Interval | None = None
    p_value: float | None = None
    non_inferiority_p_adjusted: float | None = None
    non_inferior: bool | None = None
    superior: bool | None = None
    verdict: Verdict | None = None
    ssim_difference: float | None = None
    ssim_difference_ci: Interval | None = None
    nmse_difference: float | None = None
    nmse_difference_ci: Interval | None = None


def compare_images(
    rows: pd.DataFrame, reference: str, margin_db: float, source: object
) -> dict[str, ImageOutcome]:
    """By arm, from rows of `arm`, `patient`, the three metrics and perhaps `repeat`."""
    if not set(METRICS) <= set(rows) or not np.isfinite(rows[list(METRICS)]).all(axis=None):
        raise InputError(f"{source} needs a finite psnr, ssim and nmse in each row of images.")
    rows = rows.assign(repeat=rows["repeat"].fillna(0) if "repeat" in rows else 0)
    tables = {
        str(arm): own.pivot_table(list(METRICS), "patient", "repeat")
        for arm, own in rows.groupby("arm", sort=False)
    }
    outcomes = {}
    differences: dict[str, Estimate] = {}
    for arm, table in tables.items():
        base = tables.get(reference, pd.DataFrame())
        paired = table.index.equals(base.index) and table.columns.equals(base.columns)
        if not paired or len(table) < 2 or table.isna().any(axis=None):
            raise InputError(
                f"{source}: the images of arm '{arm}' and of the reference need the same patients "
                "and repeats, and two patients or more. Add what is missing."
            )
        fields: dict[str, object] = {"patients": len(table), "repeats": table["psnr"].shape[1]}
        for metric, bounds in METRICS.items():
            own = patient_mean(table[metric])
            fields |= {metric: own.value, f"{metric}_ci": own.interval(*bounds)}
            if arm != reference:
                gain = patient_mean(table[metric] - base[metric])
                name = "difference" if metric == "psnr" else f"{metric}_difference"
                fields |= {name: gain.value, f"{name}_ci": gain.interval(-math.inf, math.inf)}
                differences.setdefault(arm, gain)
        outcomes[arm] = ImageOutcome.model_validate(fields)
    tests = list(differences.values())
    for arm, test, within, above in zip(
        differences, tests, judge(tests, margin_db), judge(tests, 0), strict=True
    ):
        outcome = outcomes[arm]
        outcome.p_value, outcome.non_inferiority_p_adjusted = test.p_differs(), within.p_adjusted
        outcome.verdict, outcome.non_inferior = within.verdict, within.verdict == "non-inferior"
        outcome.superior = above.verdict == "non-inferior"
    return outcomes
