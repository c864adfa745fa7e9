"""Compare arms by image quality, with the patient as the unit."""

import math

import numpy as np
import pandas as pd

from scantrial.base.errors import InputError
from scantrial.stats.estimate import Interval, patient_mean
from scantrial.stats.evidence import object_to_size
from scantrial.stats.frontier import judge_arms
from scantrial.stats.non_inferiority import MarginTest
from scantrial.stats.patient_means import PairedMeans
from scantrial.stats.predictions import with_defaults
from scantrial.stats.verdicts import ALPHA, Judgement, holm

IMAGE = "image"
METRICS = {"psnr": (-math.inf, math.inf), "ssim": (-1.0, 1.0), "nmse": (0.0, math.inf)}
MARGIN_DB = 1.0
SD_BETWEEN_FITS_DB = 0.2
MAX_REFERENCE_NMSE = 0.5  # a blank image has 1
_MIN_NMSE = 1e-10  # that of a PSNR of about 100 dB


class ImageOutcome(Judgement):
    """One arm's means over patients.

    The verdict, `superior`, `difference` and `p_value` are of PSNR, in dB. The differences are None
    for the reference.
    """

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
    superior: bool | None = None
    ssim_difference: float | None = None
    ssim_difference_ci: Interval | None = None
    nmse_difference: float | None = None
    nmse_difference_ci: Interval | None = None


def compare_images(
    rows: pd.DataFrame, reference: str, margin_db: float, source: object
) -> dict[str, ImageOutcome]:
    """Return each arm's image quality and its verdict. To fail outright is to give a blank image.

    Args:
        rows: with `arm`, `patient` and the three metrics.
        reference: the arm that the others are tested against.
        margin_db: the loss of PSNR that would not matter.
        source: what error messages call the table.
    """
    if not set(METRICS) <= set(rows) or not np.isfinite(rows[list(METRICS)]).all(axis=None):
        raise InputError(f"{source} needs a finite psnr, ssim and nmse in each row of images.")
    by_arm = with_defaults(rows, source).groupby("arm", sort=False)
    arms = {str(arm): arm_rows for arm, arm_rows in by_arm}
    tables = {arm: arms[arm].pivot_table(list(METRICS), "patient", "repeat") for arm in arms}
    baseline = tables.get(reference, pd.DataFrame())
    for arm, table in tables.items():
        paired = table.index.equals(baseline.index) and table.columns.equals(baseline.columns)
        if not paired or len(table) < 2 or table.isna().any(axis=None):
            raise InputError(
                f"{source}: the images of arm '{arm}' and of the reference need the same patients "
                "and repeats, and two patients or more. Add what is missing."
            )
    outcomes = {
        arm: _describe(table, None if arm == reference else baseline)
        for arm, table in tables.items()
    }
    objection = outcomes[reference].reason = _object_to_reference(outcomes[reference])
    db_above_blank = float(-10 * np.log10(baseline["nmse"].to_numpy().clip(_MIN_NMSE)).mean())
    evidence, p_superior = {}, []
    for arm in (arm for arm in arms if arm != reference):
        gains = (tables[arm]["psnr"] - baseline["psnr"]).to_numpy(float)
        means = PairedMeans.from_rows(gains, arms[arm], arms[reference], SD_BETWEEN_FITS_DB)
        gain = patient_mean(gains)
        test = MarginTest(gain, gain, margin_db)
        evidence[arm] = {IMAGE: means.weigh(test, db_above_blank, objection)}
        p_superior.append(means.fits.widen(gain).p_above(0))
    judgements, _ = judge_arms(evidence, {})
    for arm, p in zip(evidence, holm(p_superior), strict=True):
        judgement = judgements[arm, IMAGE]
        superior = bool(judgement.non_inferior) and p < ALPHA
        outcomes[arm] = outcomes[arm].model_copy(update=dict(judgement, superior=superior))
    return outcomes


def _describe(table: pd.DataFrame, baseline: pd.DataFrame | None) -> ImageOutcome:
    """Summarise a table of (patients, metrics x repeats), and its gain over the reference's."""
    fields: dict[str, object] = {"patients": len(table), "repeats": table["psnr"].shape[1]}
    for metric, bounds in METRICS.items():
        mean = patient_mean(table[metric])
        fields |= {metric: mean.value, f"{metric}_ci": mean.interval(*bounds)}
        if baseline is not None:
            gain = patient_mean(table[metric] - baseline[metric])
            name = "difference" if metric == "psnr" else f"{metric}_difference"
            fields |= {name: gain.value, f"{name}_ci": gain.interval(-math.inf, math.inf)}
            fields |= {"p_value": gain.p_differs()} if metric == "psnr" else {}
    return ImageOutcome.model_validate(fields)


def _object_to_reference(reference: ImageOutcome) -> str | None:
    if reference.nmse >= MAX_REFERENCE_NMSE:
        return (
            f"The reference's images (NMSE {reference.nmse:.2f}) are little better than blank "
            "ones, so matching them proves nothing."
        )
    return object_to_size(reference.patients)
