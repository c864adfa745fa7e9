"""Estimates a scanner's parameters from registered pairs.

Noise does not correlate with anatomy, so the default fit takes two steps. Contrast and blur come
from regressing the real image on the high-field one. The noise is then adjusted until simulated
images have the statistics of the real ones.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from scantrial.protocol.scanner import CONTRAST_KNOTS, Empirical, Scanner
from scantrial.scanner_fit.features import Floats, PairFeatures
from scantrial.scanner_fit.pairs import ScanPair
from scantrial.scanner_fit.regression import (
    ResolutionMm,
    estimate_resolution,
    regress_blur_and_contrast,
)
from scantrial.simulation.image_formation import apply_contrast, apply_empirical_noise, noise_fields

FitKind = Literal["empirical", "physical", "paper"]
_RELATIVE_STEP = 0.02  # for finite differences, and large enough for single precision to resolve


class _SearchRange(NamedTuple):
    minimum: float
    start: float
    maximum: float


def estimate_scanner(pairs: Sequence[PairFeatures], kind: FitKind) -> Scanner:
    """Return an empirical scanner. For the kind "physical", its noise is white up to a cut-off."""
    voxel_mm = np.median([features.pair.voxel_mm for features in pairs], axis=0).round(4).tolist()
    if kind == "paper":
        return _match_moments(pairs, Scanner(voxel_mm=tuple(voxel_mm)))
    resolution_mm = estimate_resolution(pairs)
    keys = {"voxel_mm": voxel_mm} | regress_blur_and_contrast(pairs, resolution_mm)
    scanner = Scanner.model_validate(keys)
    return _match_spectrum(pairs, scanner, resolution_mm, is_white=kind == "physical")


def simulate_pair(pair: ScanPair, scanner: Scanner, noise: Tensor | None = None) -> Tensor:
    """Return (slices, rows, columns) what an empirical scanner makes of the high-field image.

    Args:
        noise: unit Gaussian fields from `noise_fields`. Without them, no noise is added.
    """
    if noise is None:
        noise = torch.zeros_like(noise_fields(pair.high_field.shape, seed=0))
    images = apply_contrast(pair.high_field, scanner, pair.brain_fraction, pair.voxel_mm)
    return apply_empirical_noise(images, scanner, pair.voxel_mm, noise, pair.brain_mask)


def _match_spectrum(
    pairs: Sequence[PairFeatures], scanner: Scanner, resolution_mm: ResolutionMm, is_white: bool
) -> Scanner:
    """Fit the noise to the power spectrum, the histogram's moments and the gradient entropy.

    Under imperfect registration, regression finds too little contrast and too much blur, so the
    fit may also raise the contrast and narrow the blur.
    """
    assert scanner.voxel_mm is not None
    pixel_mm, contrast = scanner.voxel_mm[0], np.array(scanner.contrast)
    tissue_intensity = contrast[CONTRAST_KNOTS.index(1)]

    def build_scanner(
        contrast_gain: float,
        sharpening: float,
        second_noise: float,
        grain: float,
        first_noise: float = 0,
        second_width_mm: float = 0,
    ) -> Scanner:
        noise = Empirical(
            first_noise=first_noise,
            first_mm=(round(pixel_mm / 2, 4), 0),
            second_noise=second_noise,
            second_mm=(second_width_mm, 0),
            resolution_mm=resolution_mm,  # It moves in whole lines, so refining it stalls the fit.
            grain=grain,
        )
        stretched = tissue_intensity + contrast_gain * (contrast - tissue_intensity)
        update = {
            "empirical": noise,
            "contrast": tuple(stretched.clip(0).round(3).tolist()),
            "blur_mm": (round(scanner.blur_mm[0] / sharpening, 3), scanner.blur_mm[1]),
        }
        return scanner.model_copy(update=update)

    def measure(features: PairFeatures, images: Tensor) -> Floats:
        mean, sd, skewness = features.moments(images)
        # Weighted so that a unit of each matters about as much as a decibel in one band.
        scalars = [40 * mean, 4 * np.log(sd), skewness / 2, 40 * features.gradient_entropy(images)]
        return np.append(features.spectrum_db(images), scalars)

    def penalise_corrections(parameters: dict[str, float]) -> list[float]:
        return [3 * (parameters[name] - 1) for name in ("contrast_gain", "sharpening")]

    noiseless = scanner.model_copy(update={"empirical": Empirical(resolution_mm=resolution_mm)})
    noise_sd = max(_residual_sd(pairs, noiseless), 1e-3)
    ranges = {
        "contrast_gain": _SearchRange(0.99, 1.01, 1.6),
        "sharpening": _SearchRange(0.99, 1.01, 2),
        "second_noise": _SearchRange(0, noise_sd, 20 * noise_sd),
        "grain": _SearchRange(0, noise_sd / 5, 2 * noise_sd),
    }
    if not is_white:
        ranges["first_noise"] = _SearchRange(0, noise_sd, 6 * noise_sd)
        ranges["second_width_mm"] = _SearchRange(0.2 * pixel_mm, 0.45 * pixel_mm, 2 * pixel_mm)
    return _match_statistics(pairs, build_scanner, ranges, measure, penalise_corrections)


def _residual_sd(pairs: Sequence[PairFeatures], scanner: Scanner) -> float:
    """Return the mean SD of what a noiseless simulation leaves unexplained in the brain."""
    sds = []
    for features in pairs:
        residual = features.pair.low_field - simulate_pair(features.pair, scanner)
        sds.append(features.brain_values(residual).std())
    return float(np.mean(sds))


def _match_moments(pairs: Sequence[PairFeatures], scanner: Scanner) -> Scanner:
    """Fit as Arnold et al. do, with widths that are equal in voxels along every axis.

    Only the histogram's moments and the correlation with the high-field image are matched.
    """
    assert scanner.voxel_mm is not None
    pixel_mm, _, spacing_mm = scanner.voxel_mm

    def to_mm(voxels: float) -> tuple[float, float]:
        return voxels * pixel_mm, voxels * spacing_mm

    def build_scanner(
        blur_voxels: float, first_noise: float, second_noise: float, second_width_voxels: float
    ) -> Scanner:
        noise = Empirical(
            first_noise=first_noise,
            first_mm=to_mm(0.5),
            second_noise=second_noise,
            second_mm=to_mm(second_width_voxels),
            relative_to="sd",
            brain_only=True,
        )
        return scanner.model_copy(update={"blur_mm": to_mm(blur_voxels), "empirical": noise})

    def measure(features: PairFeatures, images: Tensor) -> Floats:
        correlation = features.correlation(features.pair.high_field, images)
        return 50 * np.append(features.moments(images) / (2, 2, 10), correlation)

    ranges = {
        "blur_voxels": _SearchRange(0.2, 0.5, 5),
        "first_noise": _SearchRange(0, 0.72, 20),
        "second_noise": _SearchRange(0, 0.43, 20),
        "second_width_voxels": _SearchRange(0.2, 0.5, 3),
    }
    return _match_statistics(pairs, build_scanner, ranges, measure)


def _match_statistics(
    pairs: Sequence[PairFeatures],
    build_scanner: Callable[..., Scanner],
    ranges: dict[str, _SearchRange],
    measure: Callable[[PairFeatures, Tensor], Floats],
    penalise: Callable[[dict[str, float]], list[float]] = lambda parameters: [],
) -> Scanner:
    """Return the scanner whose images have the real ones' statistics, on average over the pairs.

    Args:
        build_scanner: takes the parameters of `ranges` by name.
        measure: gives the weighted statistics of an image on a pair's grid.
        penalise: gives more residuals to keep small, from the parameters.
    """
    minima, starts, maxima = np.array(list(ranges.values())).T
    # Every candidate gets the same noise, so that the residuals are smooth in the parameters.
    noises = [
        noise_fields(features.pair.high_field.shape, seed) for seed, features in enumerate(pairs)
    ]
    real = np.mean([measure(features, features.pair.low_field) for features in pairs], axis=0)

    def by_name(values: Floats) -> dict[str, float]:
        return dict(zip(ranges, values.tolist(), strict=True))

    def residuals(relative_values: Floats) -> Floats:
        parameters = by_name(relative_values * starts)
        scanner = build_scanner(**parameters)
        simulated = [
            measure(features, simulate_pair(features.pair, scanner, noise))
            for features, noise in zip(pairs, noises, strict=True)
        ]
        return np.append(np.mean(simulated, axis=0) - real, penalise(parameters))

    solution = optimize.least_squares(
        residuals,
        x0=np.ones(len(starts)),
        jac=lambda values: optimize.approx_fprime(values, residuals, _RELATIVE_STEP),
        bounds=(minima / starts, maxima / starts),
        loss="soft_l1",
        max_nfev=15,
        ftol=0.005,
        xtol=0.003,
    )
    return build_scanner(**by_name((solution.x * starts).round(4)))
