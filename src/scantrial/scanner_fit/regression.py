"""The parameters that need no noise to be simulated: resolution, blur, contrast and shading."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from scantrial.protocol.scanner import CONTRAST_KNOTS
from scantrial.scanner_fit.features import Floats, PairFeatures
from scantrial.scanner_fit.pairs import ScanPair
from scantrial.simulation import image_formation

ResolutionMm = tuple[float, float] | None  # the acquired pixel, or None if it is the image's

_PROFILE_POINTS = 101  # from DC to the Nyquist frequency
_CLIFF_POINTS = 8  # the width over which a drop in power is measured
_FIRST_CLIFF_POINT = 15  # Below this, anatomy falls as steeply as a cut-off does.
_MIN_CLIFF_DB = 6
_SMOOTHNESS = 1e-3  # holds neighbouring slopes of the contrast curve together where data are few
_MAX_COEFFICIENT = 3


def estimate_resolution(pairs: Sequence[PairFeatures]) -> ResolutionMm:
    """Return the acquired pixel if the images were interpolated: their noise then ends abruptly."""
    pixel_mm = np.median([features.pair.voxel_mm[:2] for features in pairs], axis=0)
    acquired_mm = []
    for axis in (0, 1):
        frequencies = np.linspace(0, 0.5 / pixel_mm[axis], _PROFILE_POINTS)
        profiles = [_log_power_profile(features, axis, frequencies) for features in pairs]
        cut_off = _find_cut_off(10 * np.mean(profiles, axis=0), frequencies)
        acquired_mm.append(round(float(pixel_mm[axis] if cut_off is None else 0.5 / cut_off), 3))
    if np.allclose(acquired_mm, pixel_mm, rtol=0.02):
        return None
    return acquired_mm[0], acquired_mm[1]


def _log_power_profile(features: PairFeatures, axis: int, frequencies: Floats) -> Floats:
    """Return log10 of the low-field power at these frequencies (cycles/mm) along one axis."""
    along, across = features.axis_frequencies[axis], features.axis_frequencies[1 - axis]
    # In logarithms and off the axis, noise counts for more than the brain's midline does.
    is_off_axis = (across > 0.08 * across.max()) & (across < 0.3 * across.max())
    power = features.power_spectrum(features.pair.low_field).compress(is_off_axis, 1 - axis)
    log_power = np.log10(power + 1e-12).mean(axis=1 - axis)
    return np.interp(frequencies, np.sort(along), log_power[np.argsort(along)])


def _find_cut_off(power_db: Floats, frequencies: Floats) -> float | None:
    """Return the frequency at which the power falls off a cliff, if it does."""
    drops_db = power_db[:-_CLIFF_POINTS] - power_db[_CLIFF_POINTS:]
    start = _FIRST_CLIFF_POINT + int(drops_db[_FIRST_CLIFF_POINT:].argmax())
    # A cliff is far steeper than the slope just before it, which tells it from smoothing.
    if drops_db[start] <= _MIN_CLIFF_DB + max(drops_db[start - _CLIFF_POINTS - 2], 0):
        return None
    # The window smears the edge about the point that is 3 dB below the extrapolated plateau.
    plateau_offsets, edge_offsets = np.arange(-12, -3), np.arange(-3, _CLIFF_POINTS + 1)
    plateau = np.polyfit(plateau_offsets, power_db[start + plateau_offsets], deg=1)
    loss_db = np.polyval(plateau, edge_offsets) - power_db[start + edge_offsets]
    return float(np.interp(3, np.maximum.accumulate(loss_db), frequencies[start + edge_offsets]))


def regress_blur_and_contrast(
    pairs: Sequence[PairFeatures], resolution_mm: ResolutionMm
) -> dict[str, list[float]]:
    """Return a scanner's keys `blur_mm`, `contrast` and `shading`.

    The model is low field = blur(outside + sum_i c_i basis_i), where the bases are functions of the
    high-field image. It is linear in c, so only the blur's two widths need a search.
    """
    bases = [_basis_images(features.pair, resolution_mm) for features in pairs]
    blur_mm = np.array([pairs[0].pair.voxel_mm[0], 0.0])

    def cost(axis: int, width_mm: float) -> float:
        candidate_mm = blur_mm.copy()
        candidate_mm[axis] = width_mm
        return _solve_coefficients(pairs, bases, candidate_mm).cost

    pixel_mm, _, spacing_mm = pairs[0].pair.voxel_mm
    in_plane, through_plane = (0, pixel_mm, 6), (1, spacing_mm, 2)
    for axis, voxel_mm, max_voxels in (in_plane, through_plane, in_plane):
        # Under a fifth of a voxel, a sampled Gaussian does nothing, so the search starts there.
        width_mm = optimize.minimize_scalar(
            partial(cost, axis),
            bounds=(0.2 * voxel_mm, max_voxels * voxel_mm),
            options={"xatol": 0.02 * voxel_mm},
        ).x
        blur_mm[axis] = width_mm if cost(axis, width_mm) < 0.99 * cost(axis, 0) else 0

    coefficients = _solve_coefficients(pairs, bases, blur_mm).x
    intercept, slopes, shading = np.split(coefficients, (1, len(CONTRAST_KNOTS)))
    contrast = intercept + np.cumsum([0, *(slopes * np.diff(CONTRAST_KNOTS))])
    keys = {"blur_mm": blur_mm, "contrast": contrast, "shading": shading}
    return {key: values.round(3).tolist() for key, values in keys.items()}


def _basis_images(pair: ScanPair, resolution_mm: ResolutionMm) -> list[Tensor]:
    """Return what lies outside the brain, then the bases of intercept, slopes and shading."""
    image, brain = pair.high_field, pair.brain_fraction
    images = [
        (1 - brain) * image,
        brain,
        *(brain * ramp for ramp in image_formation.contrast_ramps(image)),
        *image_formation.shading_terms(image, brain, pair.voxel_mm),
    ]
    return [image_formation.low_pass(basis, resolution_mm, pair.voxel_mm) for basis in images]


def _solve_coefficients(
    pairs: Sequence[PairFeatures], bases: Sequence[list[Tensor]], blur_mm: Floats
) -> optimize.OptimizeResult:
    """Solve the bounded least squares for one blur. `x` holds c, and `cost` the misfit."""
    size = len(bases[0])  # the coefficients, and then the target
    covariance, means = np.zeros((size, size)), np.zeros(size)
    for features, images in zip(pairs, bases, strict=True):
        outside, *regressors = (
            image_formation.blurred(image, (blur_mm[0], blur_mm[1]), features.pair.voxel_mm)
            for image in images
        )
        target = features.pair.low_field - outside
        variables = torch.stack([features.brain_values(image) for image in (*regressors, target)])
        # Each pair's scale is only roughly known, so only the mean over pairs has to match.
        covariance += torch.cov(variables.double()).numpy() / len(pairs)
        means += variables.mean(dim=1).numpy() / len(pairs)

    # A square root of the covariance gives the same least squares as all the voxels would.
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    covariance_root = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T
    knots = len(CONTRAST_KNOTS)
    slope_differences = np.sqrt(_SMOOTHNESS) * np.diff(np.eye(size)[1:knots], axis=0)
    system = np.vstack([covariance_root, means, slope_differences])
    lower_bounds = np.where(np.arange(size - 1) < knots, 0, -_MAX_COEFFICIENT)  # No slope falls.
    return optimize.lsq_linear(
        system[:, :-1], system[:, -1], bounds=(lower_bounds, _MAX_COEFFICIENT), method="bvls"
    )
