"""The results of fitting a scanner: how near its images are to real ones, and the verdicts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from scantrial.data.geometry import Affine
from scantrial.protocol.scanner import Scanner

FitVerdict = Literal["good", "doubtful", "poor"]
FIT_VERDICTS: tuple[FitVerdict, ...] = ("poor", "doubtful", "good")  # from the worst to the best

_T = TypeVar("_T")


class ByImage(NamedTuple, Generic[_T]):
    """One value for each of the three images of a pair that are compared."""

    high_field: _T
    simulated: _T
    real: _T


@dataclass(frozen=True)
class PairComparison:
    """One pair's images and their statistics. Each image has a mean of 1 within the brain.

    Attributes:
        middle_slices: (rows, columns) images.
        brain_values: (voxels,) intensities.
        spectra_db: (bands,) the power at `frequencies`, which are in cycles/mm.
        entropy: the gradient entropy, in bits.
        affine, oriented: the slices' voxels and directions, as in `Scan`.
        correlation, correlation_of_blur: as in `ScannerAgreement`.
    """

    middle_slices: ByImage[NDArray[np.float32]]
    brain_values: ByImage[NDArray[np.float32]]
    spectra_db: ByImage[NDArray[np.float64]]
    entropy: ByImage[float]
    frequencies: NDArray[np.float64]
    affine: Affine | None
    oriented: bool
    correlation: float
    correlation_of_blur: float

    @property
    def distances_db(self) -> tuple[float, float]:
        """The mean distance from the real spectrum of the high-field one, and of the simulated."""
        high, simulated, real = self.spectra_db
        return float(np.abs(high - real).mean()), float(np.abs(simulated - real).mean())


class ScannerAgreement(BaseModel):
    """How near the high-field and the simulated images are to the real low-field ones.

    Every figure is measured within the brain, and is a mean over patients.

    Attributes:
        entropy_high, entropy_simulated, entropy_real: the gradient entropy, in bits.
        entropy_gap_closed: the fraction of the high field's gap in entropy that is gone.
        entropy_p_high, entropy_p_simulated: paired t-tests against the real entropy.
        spectrum_db_high, spectrum_db_simulated: the mean distance from the real power spectrum.
        correlation: that of the simulation before noise.
        correlation_of_blur: that of the high-field image under the best plain blur.
    """

    patients: int
    entropy_high: float
    entropy_simulated: float
    entropy_real: float
    entropy_gap_closed: float | None
    entropy_p_high: float | None
    entropy_p_simulated: float | None
    spectrum_db_high: float
    spectrum_db_simulated: float
    correlation: float
    correlation_of_blur: float


class FitCheck(BaseModel):
    """The verdict of one check, with the figure and the rule that gave it in `reason`."""

    name: str
    verdict: FitVerdict
    reason: str


class PairVerdict(BaseModel):
    """The verdict on one pair, which is the worst of its checks.

    Attributes:
        row: the pair's row in the table, as a spreadsheet counts them.
        detail_match: the correlation of the two scans' fine detail, once they are registered.
        mirror_match: the same for the high-field scan's mirror image, which is the control.
        spectrum_db: the simulation's mean distance from the real power spectrum.
    """

    row: int
    verdict: FitVerdict
    detail_match: float
    mirror_match: float
    spectrum_db: float
    checks: list[FitCheck]


class ScannerFit(BaseModel):
    """A fitted scanner, and how well its images agree with the real ones.

    Attributes:
        left_out: whether the agreement is on patients who were left out of the fit. That needs at
            least two patients.
        verdict: "good", "doubtful" or "poor", which is the worst of the `checks`.
        pairs: the verdict on each pair, in the table's order.
        saved: whether the scanner's file was written.
        page: the page of checks, if one was written.
    """

    scanner: Scanner
    agreement: ScannerAgreement
    left_out: bool
    verdict: FitVerdict
    checks: list[FitCheck]
    pairs: list[PairVerdict]
    saved: bool
    page: Path | None
