"""How like the real scans a fitted scanner's images are, on patients that it has not seen."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats

from scantrial.protocol.scanner import Scanner
from scantrial.report.scanner_page import Agreement, PairExhibit, Triple
from scantrial.scanner_fit.estimation import simulated
from scantrial.scanner_fit.features import Features
from scantrial.simulation.image_formation import blurred


def compared(pair: Features, scanner: Scanner, seed: int) -> PairExhibit:
    own = pair.pair
    made = simulated(pair, scanner, seed)
    images = [image / pair.values(image).mean() for image in (own.high, made, own.low)]
    middle = len(own.low) // 2

    def blur_alone(width: float) -> float:
        return -pair.correlation(
            blurred(own.high, (width, scanner.blur_mm[1]), own.voxel_mm), own.low
        )

    # The rival gets the width that suits this very pair best.
    best = optimize.minimize_scalar(
        blur_alone, bounds=(0, 6 * own.voxel_mm[0]), options={"xatol": 0.05}
    )
    return PairExhibit(
        pictures=Triple(*(image[middle].numpy() for image in images)),
        values=Triple(*(pair.values(image).numpy() for image in images)),
        spectra_db=Triple(*map(pair.spectrum_db, images)),
        entropy=Triple(*map(pair.gradient_entropy, images)),
        frequencies=pair.frequencies,
        aspect=own.voxel_mm[0] / own.voxel_mm[1],
        correlation=pair.correlation(simulated(pair, scanner, None), own.low),
        correlation_of_blur=-best.fun,
    )


def agreement(exhibits: Sequence[PairExhibit], patients: Sequence[str]) -> Agreement:
    """Means over patients. The tests of gradient entropy are paired t-tests."""

    def by_patient(values: Sequence[object]) -> np.ndarray:
        array, names = np.array(values, float), np.array(patients)
        return np.array([array[names == name].mean(axis=0) for name in dict.fromkeys(patients)])

    high, made, real = by_patient([own.entropy for own in exhibits]).T
    apart = by_patient(
        [[np.abs(s - own.spectra_db.real).mean() for s in own.spectra_db[:2]] for own in exhibits]
    ).mean(axis=0)
    correlations = by_patient([(e.correlation, e.correlation_of_blur) for e in exhibits]).mean(0)

    def p_value(other: np.ndarray) -> float | None:
        testable = len(real) > 1 and np.ptp(other - real) > 1e-9
        return float(stats.ttest_rel(other, real).pvalue) if testable else None

    gap = abs(np.mean(high - real))
    return Agreement(
        patients=len(real),
        entropy_high=high.mean(),
        entropy_simulated=made.mean(),
        entropy_real=real.mean(),
        entropy_gap_closed=1 - abs(np.mean(made - real)) / gap if gap else None,
        entropy_p_high=p_value(high),
        entropy_p_simulated=p_value(made),
        spectrum_db_high=apart[0],
        spectrum_db_simulated=apart[1],
        correlation=correlations[0],
        correlation_of_blur=correlations[1],
    )
