"""Whether a scan has the size, orientation and contrast of the training scans.

A network's own features hardly change when a head is transposed or its weighting differs, so these
checks use a few plain measures of the zero-filled images. Nothing here depends on the reader.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import ndimage, stats

from scantrial.physics.noise import Images, foreground_level

Floats = NDArray[np.float64]

MIN_PATIENTS = 6  # fewer say too little about what is ordinary
_FALSE_ALARM_RATE = 0.001  # of each measure of shape, on ordinary scans
# Edges of the rings whose brightness is compared, as fractions of the way from centre to skin.
_RING_EDGES = (0, 0.25, 0.45, 0.6, 0.7, 0.8)
# Each ring gives its lower quartile and median, which a bright lesion hardly moves.
_RING_QUANTILES, _INNER_QUANTILES = (0.25, 0.5), (0.05, 0.75)
_LESION_BRIGHTNESS = 1.25  # relative to the median inside
# A uniform cohort must not make a check finer than matters: these are the least SDs of the log
# size, the log aspect ratio, the two skews, and each measure of contrast.
_MIN_SHAPE_SDS, _MIN_CONTRAST_SD = (0.06, 0.03, 0.015, 0.015), 0.01
_SHAPE_MISMATCHES = (
    "The anatomy fills another part of the image than in the training scans. "
    "Check the field of view.",
    "The anatomy is not shaped or turned as in the training scans. Check the plane, the "
    "phase-encoding direction, and whether rows and columns are swapped.",
    "The anatomy seems mirrored from top to bottom. Check the scan's orientation.",
    "The anatomy seems mirrored from left to right. Check the scan's orientation.",
)
_CONTRAST_MISMATCH = (
    "The contrast is unlike that of the training scans. Check that it is the model's sequence."
)
_SHAPE_FEATURES, _SKEWS = len(_SHAPE_MISMATCHES), slice(2, 4)
_CONTRAST_FEATURES = (len(_RING_EDGES) - 1) * len(_RING_QUANTILES) + len(_INNER_QUANTILES) + 1


def find_body(images: Images) -> NDArray[np.bool_]:
    """Return (slices, rows, columns) the pixels that have tissue on all four sides."""
    smooth = ndimage.gaussian_filter(images, (0, 0.7, 0.7))
    tissue = smooth > 0.8 * foreground_level(smooth)
    body = np.ones_like(tissue)
    for axis in (1, 2):
        body &= np.logical_or.accumulate(tissue, axis)
        body &= np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis)
    return body


def describe_appearance(images: Images, body: NDArray[np.bool_]) -> Floats:
    """Measure a scan's shape and contrast on its widest slices.

    Args:
        images: (contrasts, slices, rows, columns) magnitudes in any unit.
        body: (slices, rows, columns) from `find_body`.

    Returns:
        (features,) the log size, the log aspect ratio and the skew along rows and columns, then
        the measures of each contrast. All are NaN if the scan shows no anatomy.
    """
    areas = body.sum(axis=(1, 2))
    if areas.max() < 9:
        return np.full(_SHAPE_FEATURES + _CONTRAST_FEATURES * len(images), np.nan)
    widest = areas >= 0.7 * areas.max()
    images, body = images[:, widest], body[widest]
    log_widths, skews, squared_radius = [], [], np.zeros(body.shape)
    for index, length in zip(np.indices(body.shape)[1:], body.shape[1:], strict=True):
        offset = index - index.mean(axis=(1, 2), keepdims=True, where=body)
        sd = np.maximum(offset.std(axis=(1, 2), keepdims=True, where=body), 0.5)
        squared_radius += (offset / (2 * sd)) ** 2  # a filled ellipse ends at two SDs
        log_widths.append(np.median(np.log(sd / length)))
        skews.append(np.mean((offset / sd) ** 3, where=body))  # a head is wider at the back
    shape = [np.mean(log_widths), log_widths[0] - log_widths[1], *skews]
    radius = np.sqrt(squared_radius)
    return np.concatenate([shape, *(_describe_contrast(volume, radius) for volume in images)])


def _describe_contrast(images: Images, radius: Floats) -> Floats:
    """Return the brightness of each ring and of the rim, and the spread of intensities inside."""

    def quantile(inner: float, outer: float, fraction: float) -> float:
        values = images[(radius >= inner) & (radius < outer)]
        return float(np.quantile(values if len(values) else images, fraction))

    edge = _RING_EDGES[-1]
    # Bright patches are left out, so that a large lesion is not taken for another contrast.
    is_bright = (images > _LESION_BRIGHTNESS * quantile(0, edge, 0.5)) & (radius < 0.75)
    radius = np.where(ndimage.binary_opening(is_bright, np.ones((1, 2, 2))), np.inf, radius)
    level = quantile(0, edge, 0.5) or 1
    rings = [
        quantile(inner, outer, fraction)
        for inner, outer in pairwise(_RING_EDGES)
        for fraction in _RING_QUANTILES
    ]
    spread = [quantile(0, edge, fraction) for fraction in _INNER_QUANTILES]
    rim = np.log(max(quantile(edge, 1, 0.9) / level, 0.01))  # fat's brightness varies manyfold
    return np.append(np.array(rings + spread) / level, rim)


class Appearance(BaseModel):
    """The ordinary range of `describe_appearance`, as the training scans showed it.

    Attributes:
        shape_ranges: the lowest and highest of each measure of shape.
        contrast_mean: (measures,) of the training scans.
        contrast_whitening: (measures, measures) gives the Mahalanobis distance from that mean.
        max_contrast_distance: a scan beyond it has another contrast.
    """

    shape_ranges: list[tuple[float, float]]
    contrast_mean: list[float]
    contrast_whitening: list[list[float]]
    max_contrast_distance: float

    @classmethod
    def fit(cls, features: Floats, patients: Sequence[str]) -> Self | None:
        """Fit to the training scans, or return None if they are of too few patients.

        Args:
            features: (scans, features) from `describe_appearance`.
            patients: whose each scan is. The limit on contrast comes from how far each patient
                lies from a fit that left them out.
        """
        has_anatomy = np.isfinite(features).all(axis=1)
        names, patient = np.unique(np.array(patients)[has_anatomy], return_inverse=True)
        if (count := len(names)) < MIN_PATIENTS:
            return None
        shape, contrast = np.split(features[has_anatomy], [_SHAPE_FEATURES], axis=1)
        # Student's prediction interval, which widens as the patients get fewer.
        sds = stats.t.isf(_FALSE_ALARM_RATE / 2, count - 1) * math.sqrt(1 + 1 / count)
        reach = sds * np.maximum(shape.std(axis=0, ddof=1), _MIN_SHAPE_SDS)
        centre = shape.mean(axis=0)

        held_out = np.empty(len(contrast))
        for number in range(count):
            left_out = patient == number
            held_out[left_out] = _distance(contrast[left_out], *_fit_normal(contrast[~left_out]))
        limit = max(2.2 * np.median(held_out), 1.15 * np.quantile(held_out, 0.98))
        mean, whitening = _fit_normal(contrast)
        return cls(
            shape_ranges=np.column_stack([centre - reach, centre + reach]).tolist(),
            contrast_mean=mean.tolist(),
            contrast_whitening=whitening.tolist(),
            # The floor on each SD can make all distances small. Chance alone reaches this one.
            max_contrast_distance=max(limit, stats.chi.isf(_FALSE_ALARM_RATE, len(mean))),
        )

    def mismatch(self, features: Floats) -> str | None:
        """Say how a scan with these features differs from the training scans, if it does."""
        if np.isnan(features).any():
            return "The scan shows no anatomy."
        shape, contrast = np.split(features, [_SHAPE_FEATURES])
        low, high = np.transpose(self.shape_ranges)
        is_unusual = (shape < low) | (shape > high)
        # An odd skew tells of mirroring only if the mirrored scan would be much nearer the usual.
        # So a lopsided patient is not refused where the anatomy is symmetric on average.
        nearer_by = np.abs(shape - (low + high) / 2) - np.abs(shape + (low + high) / 2)
        is_unusual[_SKEWS] &= nearer_by[_SKEWS] > (high - low)[_SKEWS] / 2
        if is_unusual.any():
            return _SHAPE_MISMATCHES[is_unusual.argmax()]
        mean, whitening = np.array(self.contrast_mean), np.array(self.contrast_whitening)
        is_far = _distance(contrast, mean, whitening) > self.max_contrast_distance
        return _CONTRAST_MISMATCH if is_far else None


def _fit_normal(rows: Floats) -> tuple[Floats, Floats]:
    """Return the mean and a whitening matrix. With few rows, correlations are shrunk to zero."""
    mean, sd = rows.mean(axis=0), np.maximum(rows.std(axis=0, ddof=1), _MIN_CONTRAST_SD)
    standard = (rows - mean) / sd
    correlation = (1 - np.clip(5 / len(rows), 0.05, 1)) * standard.T @ standard / len(rows)
    np.fill_diagonal(correlation, 1)
    values, vectors = np.linalg.eigh(correlation)
    return mean, vectors / np.sqrt(values) / sd[:, None]


def _distance(rows: Floats, mean: Floats, whitening: Floats) -> Floats:
    return np.linalg.norm((rows - mean) @ whitening, axis=-1)
