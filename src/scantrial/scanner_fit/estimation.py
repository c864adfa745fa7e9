"""A scanner's parameters, from registered pairs.

Noise does not correlate with anatomy, so the default fit takes two steps: contrast and blur by
regressing the real image on the high-field one, and then noise from what is left to explain.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from scantrial.protocol.scanner import CONTRAST_KNOTS, Empirical, Scanner
from scantrial.scanner_fit.features import Features, Floats
from scantrial.simulation import image_formation

Kind = Literal["empirical", "physical", "paper"]
_EVENNESS = 1e-3  # holds neighbouring slopes of the contrast curve together where data are few
_CLIFF_DB = 6


def simulated(pair: Features, scanner: Scanner, seed: int | None) -> Tensor:
    """A pair's high-field image as an empirical scanner gives it. With no seed, before noise."""
    fields = image_formation.noise_fields(pair.pair.high.shape, seed or 0) * (seed is not None)
    return _noisy(pair, scanner, _contrasted(pair, scanner), fields)


def fitted(pairs: Sequence[Features], kind: Kind) -> Scanner:
    """An empirical scanner. For the kind "physical", one whose noise is white up to its cut-off."""
    voxel = tuple(np.median([own.pair.voxel_mm for own in pairs], axis=0).round(4).tolist())
    if kind == "paper":
        return _by_moments(pairs, Scanner(voxel_mm=voxel))
    resolution = _resolution(pairs)
    scanner = Scanner.model_validate({"voxel_mm": voxel} | _by_regression(pairs, resolution))
    return _by_spectrum(pairs, scanner, resolution, white=kind == "physical")


def _contrasted(pair: Features, scanner: Scanner) -> Tensor:
    own = pair.pair
    return image_formation.with_contrast(own.high, scanner, own.inside, own.voxel_mm)


def _noisy(pair: Features, scanner: Scanner, images: Tensor, fields: Tensor) -> Tensor:
    own = pair.pair
    return image_formation.empirical_images(images, scanner, own.voxel_mm, fields, own.brain)


def _resolution(pairs: Sequence[Features]) -> tuple[float, float] | None:
    """The acquired pixel, if the images were interpolated: their noise then ends at a cliff."""
    found = []
    for axis in (0, 1):
        pixel = float(np.median([own.pair.voxel_mm[axis] for own in pairs]))
        grid = np.linspace(0, 0.5 / pixel, 101)
        profiles = []
        for own in pairs:
            along, other = (own.down, own.across) if axis == 0 else (own.across, own.down)
            # In logarithms and off the axis, so that noise counts for more than the midline does.
            rows = (other > 0.08 * other.max()) & (other < 0.3 * other.max())
            power = own.power(own.pair.low).compress(rows, 1 - axis)
            levels = np.log10(power + 1e-12).mean(1 - axis)
            profiles.append(np.interp(grid, np.sort(along), levels[np.argsort(along)]))
        decibels = 10 * np.mean(profiles, axis=0)
        drops = (decibels[:-8] - decibels[8:])[15:]
        place = int(drops.argmax()) + 15
        # A cliff is far steeper than the slope above it, which tells it from smoothing.
        if drops.max() > _CLIFF_DB + max(decibels[place - 10] - decibels[place - 2], 0):
            # The window smears the edge about its half-power point.
            plateau = np.polyfit(np.arange(-12, -3), decibels[place - 12 : place - 3], 1)
            below = np.polyval(plateau, np.arange(-3, 9)) - decibels[place - 3 : place + 9]
            pixel = 0.5 / np.interp(3, np.maximum.accumulate(below), grid[place - 3 : place + 9])
        found.append(round(float(pixel), 3))
    native = np.allclose(found, np.median([own.pair.voxel_mm[:2] for own in pairs], axis=0), 0.02)
    return None if native else (found[0], found[1])


def _by_regression(
    pairs: Sequence[Features], resolution: tuple[float, float] | None
) -> dict[str, object]:
    """Blur, contrast and shading. For each blur that is tried, the rest is linear least squares."""
    bases = []
    for own in pairs:
        high, inside, voxel = own.pair.high, own.pair.inside, own.pair.voxel_mm
        parts = [
            (1 - inside) * high,
            inside,
            *(inside * ramp for ramp in image_formation.ramps(high)),
        ]
        parts += image_formation.shading_terms(high, inside, voxel)
        bases.append([image_formation.cut_off(part, resolution, voxel) for part in parts])
    knots, count = len(CONTRAST_KNOTS), len(bases[0]) - 1
    uneven = np.sqrt(_EVENNESS) * np.diff(np.eye(count + 1)[1:knots], axis=0)
    lowest = np.where(np.arange(count) < knots, 0, -3)  # the curve never falls

    def curve(blur: Floats) -> tuple[Floats, float]:
        gram, means = np.zeros((count + 1, count + 1)), np.zeros(count + 1)
        for own, parts in zip(pairs, bases, strict=True):
            soft = [
                image_formation.blurred(p, (blur[0], blur[1]), own.pair.voxel_mm) for p in parts
            ]
            columns = torch.stack([*map(own.values, soft[1:]), own.values(own.pair.low - soft[0])])
            # Each pair's own scale is only roughly known, so just the mean over pairs must match.
            gram += torch.cov(columns.double()).numpy() / len(pairs)
            means += columns.mean(dim=1).numpy() / len(pairs)
        values, vectors = np.linalg.eigh(gram)
        root = np.vstack([(vectors * np.sqrt(values.clip(0))).T, means, uneven])
        best = optimize.lsq_linear(root[:, :-1], root[:, -1], (lowest, 3), "bvls")
        return best.x, best.cost

    pixel, _, spacing = pairs[0].pair.voxel_mm
    blur = np.array([pixel, 0.0])
    # Under a fifth of a voxel, a sampled Gaussian does nothing, so each search starts there.
    for axis, step, most in ((0, pixel, 6), (1, spacing, 2), (0, pixel, 6)):

        def misfit(width: float, axis: int = axis) -> float:
            return curve(np.where(np.arange(2) == axis, width, blur))[1]

        bounds, options = (0.2 * step, most * step), {"xatol": 0.02 * step}
        width = optimize.minimize_scalar(misfit, bounds=bounds, options=options).x
        blur[axis] = width if misfit(width) < 0.99 * misfit(0) else 0
    first, slopes, shading = np.split(curve(blur)[0], (1, knots))
    levels = first + np.cumsum([0, *(slopes * np.diff(CONTRAST_KNOTS))])
    found = {"blur_mm": blur, "contrast": levels, "shading": shading}
    return {key: values.round(3).tolist() for key, values in found.items()}


def _matched(
    pairs: Sequence[Features],
    build: Callable[[Floats], Scanner],
    limits: Sequence[tuple[float, float, float]],
    features: Callable[[Features, Tensor], Floats],
    doubt: Callable[[Floats], list[float]] = lambda values: [],
) -> Scanner:
    """The scanner whose images have the real ones' features, on average over the pairs.

    `limits` are each value's least, first and most. `doubt` gives more terms to keep small.
    """
    least, start, most = np.array(limits).T
    fields = [
        image_formation.noise_fields(own.pair.high.shape, seed) for seed, own in enumerate(pairs)
    ]
    real = np.mean([features(own, own.pair.low) for own in pairs], axis=0)

    def misfit(values: Floats) -> Floats:
        scanner = build(values * start)
        found = [
            features(own, _noisy(own, scanner, _contrasted(own, scanner), field))
            for own, field in zip(pairs, fields, strict=True)
        ]
        return np.append(np.mean(found, axis=0) - real, doubt(values * start))

    def slopes(values: Floats) -> Floats:  # in steps that single precision can resolve
        return optimize.approx_fprime(values, misfit, 0.02)

    stop = {"max_nfev": 15, "ftol": 0.005, "xtol": 0.003}
    bounds = least / start, most / start
    best = optimize.least_squares(
        misfit, np.ones(len(start)), slopes, bounds, loss="soft_l1", **stop
    )
    return build((best.x * start).round(4))


def _by_spectrum(
    pairs: Sequence[Features], scanner: Scanner, resolution: tuple[float, float] | None, white: bool
) -> Scanner:
    """Noise, and corrections: under imperfect registration, regression finds too little contrast
    and too much blur."""
    assert scanner.voxel_mm is not None
    pixel, curve = scanner.voxel_mm[0], np.array(scanner.contrast)
    clean = scanner.model_copy(update={"empirical": Empirical(resolution_mm=resolution)})
    left = [own.values(own.pair.low - simulated(own, clean, None)).std() for own in pairs]
    sd, tissue = max(float(np.mean(left)), 1e-3), curve[CONTRAST_KNOTS.index(1)]

    def build(values: Floats) -> Scanner:
        gain, sharper, second, grain, first, width = (*values.tolist(), 0, 0)[:6]
        noise = Empirical(
            first_noise=first,
            first_mm=(round(pixel / 2, 4), 0),
            second_noise=second,
            second_mm=(width, 0),
            resolution_mm=resolution,  # not refined: it moves in whole lines, and stalls the fit
            grain=grain,
        )
        contrast = (tissue + gain * (curve - tissue)).clip(0).round(3)
        blur = round(scanner.blur_mm[0] / sharper, 3), scanner.blur_mm[1]
        own = {"empirical": noise, "contrast": tuple(contrast.tolist()), "blur_mm": blur}
        return scanner.model_copy(update=own)

    def features(own: Features, images: Tensor) -> Floats:
        # Weighted so that a unit of each matters about as much as a decibel in one band.
        mean, spread, skewness = own.moments(images)
        entropy = own.gradient_entropy(images)
        return np.array(
            [*own.spectrum_db(images), 40 * mean, 4 * np.log(spread), skewness / 2, 40 * entropy]
        )

    corrections = [(0.99, 1.01, 1.6), (0.99, 1.01, 2)]
    white_noise = [(0, sd, 20 * sd), (0, sd / 5, 2 * sd)]
    smoothed_noise = [(0, sd, 6 * sd), (0.2 * pixel, 0.45 * pixel, 2 * pixel)]
    limits = corrections + white_noise + ([] if white else smoothed_noise)
    return _matched(pairs, build, limits, features, lambda values: list(3 * (values[:2] - 1)))


def _by_moments(pairs: Sequence[Features], scanner: Scanner) -> Scanner:
    """The paper's fit: widths are equal in voxels, and only the histogram and the correlation with
    the input are matched."""
    assert scanner.voxel_mm is not None
    pixel, _, spacing = scanner.voxel_mm

    def build(values: Floats) -> Scanner:
        blur, first, second, width = values.tolist()
        noise = Empirical(
            first_noise=first,
            first_mm=(pixel / 2, spacing / 2),
            second_noise=second,
            second_mm=(width * pixel, width * spacing),
            relative_to="sd",
            brain_only=True,
        )
        return scanner.model_copy(
            update={"blur_mm": (blur * pixel, blur * spacing), "empirical": noise}
        )

    def features(own: Features, images: Tensor) -> Floats:
        likeness = own.correlation(own.pair.high, images)
        return 50 * np.append(own.moments(images) / (2, 2, 10), likeness)

    return _matched(
        pairs, build, [(0.2, 0.5, 5), (0, 0.72, 20), (0, 0.43, 20), (0.2, 0.5, 3)], features
    )
