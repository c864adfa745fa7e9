"""Measures how closely a fitted scanner's images match real low-field scans."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

from scantrial.protocol.scanner import Scanner
from scantrial.report.scanner_fit import ByImage, PairComparison, ScannerAgreement
from scantrial.scanner_fit.estimation import simulate_pair
from scantrial.scanner_fit.features import Floats, PairFeatures
from scantrial.simulation.image_formation import blurred, noise_fields


def compare_pair(features: PairFeatures, scanner: Scanner, seed: int) -> PairComparison:
    """Simulate one pair's low-field scan with this seed's noise, and measure all three images."""
    pair = features.pair
    simulated = simulate_pair(pair, scanner, noise_fields(pair.high_field.shape, seed))
    images = [
        image / features.brain_values(image).mean()
        for image in (pair.high_field, simulated, pair.low_field)
    ]
    return PairComparison(
        middle_slices=ByImage(*(image[len(image) // 2].numpy() for image in images)),
        brain_values=ByImage(*(features.brain_values(image).numpy() for image in images)),
        spectra_db=ByImage(*map(features.spectrum_db, images)),
        entropy=ByImage(*map(features.gradient_entropy, images)),
        frequencies=features.band_frequencies,
        affine=pair.affine,
        oriented=pair.oriented,
        correlation=features.correlation(simulate_pair(pair, scanner), pair.low_field),
        correlation_of_blur=_best_blur_correlation(features, scanner.blur_mm[1]),
    )


def _best_blur_correlation(features: PairFeatures, through_plane_mm: float) -> float:
    """Return the baseline's correlation: a plain blur, whose width is tuned on this very pair."""
    pair = features.pair

    def negative_correlation(width_mm: float) -> float:
        images = blurred(pair.high_field, (width_mm, through_plane_mm), pair.voxel_mm)
        return -features.correlation(images, pair.low_field)

    best = optimize.minimize_scalar(
        negative_correlation, bounds=(0, 6 * pair.voxel_mm[0]), options={"xatol": 0.05}
    )
    return -best.fun


def summarise_agreement(pairs: Sequence[PairComparison], patients: list[str]) -> ScannerAgreement:
    """Average the pairs within each patient, and then over patients.

    Args:
        patients: the patient of each pair.
    """

    def by_patient(values: ArrayLike) -> Floats:
        rows, names = np.array(values, float), np.array(patients)
        return np.array([rows[names == name].mean(axis=0) for name in dict.fromkeys(patients)])

    high_entropy, simulated_entropy, real_entropy = by_patient([pair.entropy for pair in pairs]).T
    high_gap = abs(np.mean(high_entropy - real_entropy))
    simulated_gap = abs(np.mean(simulated_entropy - real_entropy))
    distances_db = [pair.distances_db for pair in pairs]
    high_distance_db, simulated_distance_db = by_patient(distances_db).mean(axis=0)
    correlations = [(pair.correlation, pair.correlation_of_blur) for pair in pairs]
    correlation, correlation_of_blur = by_patient(correlations).mean(axis=0)
    return ScannerAgreement(
        patients=len(real_entropy),
        entropy_high=high_entropy.mean(),
        entropy_simulated=simulated_entropy.mean(),
        entropy_real=real_entropy.mean(),
        entropy_gap_closed=1 - simulated_gap / high_gap if high_gap else None,
        entropy_p_high=_paired_p_value(high_entropy, real_entropy),
        entropy_p_simulated=_paired_p_value(simulated_entropy, real_entropy),
        spectrum_db_high=high_distance_db,
        spectrum_db_simulated=simulated_distance_db,
        correlation=correlation,
        correlation_of_blur=correlation_of_blur,
    )


def _paired_p_value(first: Floats, second: Floats) -> float | None:
    """Return the p of a paired t-test, or None if the differences do not vary."""
    if np.ptp(first - second) > 1e-9:
        return float(stats.ttest_rel(first, second).pvalue)
    return None
