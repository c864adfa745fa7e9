"""The steps of low-field simulation: another scanner's slices, contrast, blur and image noise.

Images here are magnitudes (slices, rows, columns), in units of the tissue level.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import median_low

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.data.scan import Scan
from scantrial.physics.anatomy import brain_fraction
from scantrial.physics.relaxation import Relaxation
from scantrial.physics.resampling import apply_along_axes, gaussian_matrix, sinc_matrix
from scantrial.physics.thick_slices import (
    SAME_SIZE_RATIO,
    nearest_thick_slice,
    slice_centres,
    slice_profile,
)
from scantrial.protocol.scanner import CONTRAST_KNOTS, Empirical, Scanner, Widths

Voxel = tuple[float, ...]  # mm between rows, columns and slices
NOMINAL_VOXEL_MM = (1.0, 1.0, 5.0)
_BRAIN_RADIUS_MM = 80


def typical_geometry(scans: Iterable[Scan]) -> dict[str, object]:
    """Return the median field of view, slice count and spacing, as keys of a sequence."""
    geometries = [(scan.voxel_mm, scan.matrix, scan.slices) for scan in scans]
    sizes_mm = [np.multiply(voxel, (*matrix, 1)) for voxel, matrix, _ in geometries if voxel] or [
        np.multiply(NOMINAL_VOXEL_MM, (*matrix, 1)) for _, matrix, _ in geometries
    ]
    medians_mm = [round(median_low(sizes), 3) for sizes in np.transpose(sizes_mm).tolist()]
    down, across, spacing = np.clip(medians_mm, 0.01, 2000).tolist()  # what a sequence accepts
    slices = min(median_low(count for _, _, count in geometries), 4096)
    return {"fov_mm": (down, across), "slice_mm": spacing, "slices": slices}


@dataclass(frozen=True)
class SliceStack:
    """Where a scanner's slices lie within a source scan's.

    Attributes:
        centres: (slices,) in units of source slices.
        source_count, source_mm: the number of source slices, and their spacing.
        gap_mm: the part of `spacing_mm` that no slice covers.
    """

    centres: NDArray[np.float64]
    spacing_mm: float
    source_count: int
    source_mm: float
    gap_mm: float = 0

    @classmethod
    def of(cls, scanner: Scanner, count: int, source_mm: float, gap_mm: float = 0) -> "SliceStack":
        ratio = scanner.voxel_mm[2] / source_mm if scanner.voxel_mm else 1
        centres = slice_centres(count, ratio)
        spacing_mm = source_mm * ratio if ratio > SAME_SIZE_RATIO else source_mm
        return cls(centres, spacing_mm, count, source_mm, gap_mm)

    @property
    def covering(self) -> NDArray[np.int64]:
        """For each source slice, the scanner's slice that it lies in."""
        return nearest_thick_slice(self.source_count, self.centres)

    @property
    def heights_mm(self) -> NDArray[np.float64]:
        """For each source slice, how far its covering slice is from the magnet's centre."""
        return (self.centres - (self.source_count - 1) / 2)[self.covering] * self.source_mm

    def profile(self, edge: float) -> NDArray[np.float64]:
        """Return the weights (slices, source slices). `edge` is as a scanner's `slice_edge`."""
        width = max((self.spacing_mm - self.gap_mm) / self.source_mm, 1)
        # Source slices that are as thick as the scanner's have a profile already.
        edge_sd = edge * width if width > 1 else 0
        return slice_profile(self.source_count, self.centres, width, edge_sd)


def resample_to_scanner(
    images: Tensor, stack: SliceStack, shape: tuple[int, int], edge: float = 0
) -> Tensor:
    """Return the images on the scanner's slices and matrix."""
    rows, columns = map(sinc_matrix, images.shape[1:], shape)
    return apply_along_axes(images, stack.profile(edge), rows, columns)


def blurred(images: Tensor, widths_mm: Widths, voxel_mm: Voxel) -> Tensor:
    """Smooth by a Gaussian, whose SDs are given within the slice and across slices."""
    if not any(widths_mm):
        return images
    in_plane_mm, across_mm = widths_mm
    sds = (across_mm / voxel_mm[2], in_plane_mm / voxel_mm[0], in_plane_mm / voxel_mm[1])
    return apply_along_axes(images, *map(gaussian_matrix, images.shape, sds))


def contrast_ramps(images: Tensor) -> list[Tensor]:
    """Return how far each intensity rises through each span of the knots. The last has no end."""
    spans = [*np.diff(CONTRAST_KNOTS[:-1]), np.inf]
    starts = CONTRAST_KNOTS[:-1]
    return [(images - start).clamp_(0, span) for start, span in zip(starts, spans, strict=True)]


def shading_terms(images: Tensor, brain: Tensor, voxel_mm: Voxel) -> list[Tensor]:
    """Return the tissue within the brain times down, down^2 and across^2, less their means.

    The coordinates run from the brain's centre, in units of about its radius.

    Args:
        brain: the fraction of each voxel that is brain.
    """
    weights = brain.sum(dim=0) / brain.sum().clamp_min(1e-9)

    def subtract_mean(term: Tensor) -> Tensor:
        return term - (weights * term).sum()

    rows, columns = weights.shape
    down = subtract_mean(torch.arange(rows)[:, None] * (voxel_mm[0] / _BRAIN_RADIUS_MM))
    across = subtract_mean(torch.arange(columns) * (voxel_mm[1] / _BRAIN_RADIUS_MM))
    tissue = brain * images.clamp(0, 1)
    return [tissue * subtract_mean(term.clamp(-1.5, 1.5)) for term in (down, down**2, across**2)]


def apply_contrast(images: Tensor, scanner: Scanner, brain: Tensor, voxel_mm: Voxel) -> Tensor:
    """Map intensities through the scanner's piecewise linear curve, and add its shading.

    Outside the brain the curve may darken but not brighten, since air and bone are as dark as
    fluid and must stay so.
    """
    curve = scanner.contrast or CONTRAST_KNOTS
    mapped = torch.full_like(images, curve[0])
    for ramp, slope in zip(
        contrast_ramps(images), np.diff(curve) / np.diff(CONTRAST_KNOTS), strict=True
    ):
        mapped.add_(ramp, alpha=slope)
    mapped = torch.lerp(torch.minimum(mapped, images.abs()), mapped, brain)
    if any(scanner.shading):
        terms = shading_terms(images, brain, voxel_mm)
        for term, weight in zip(terms, scanner.shading, strict=True):
            mapped.add_(term, alpha=weight)
    return mapped


def synthesise_contrast(
    images: Tensor,
    fractions: Mapping[str, Tensor],
    relaxation: Mapping[str, Relaxation],
    signal_of: Callable[[Relaxation], float],
) -> Tensor:
    """Return |sum over tissues of each one's fraction of the voxel times its signal|.

    A tissue whose relaxation is not known, such as a lesion, keeps the brightness beside white
    matter that it has in `images`, by least squares.
    """
    design = torch.stack(list(fractions.values())).flatten(1).double()
    gram, rhs = (design @ design.T).numpy(), (design @ images.flatten().double()).numpy()
    brightness = dict(zip(fractions, np.linalg.lstsq(gram, rhs, rcond=None)[0], strict=True))
    reference = reference_tissue(fractions, relaxation)
    gain = signal_of(relaxation[reference]) / (brightness[reference] or 1)
    total = torch.zeros_like(images)
    for name, fraction in fractions.items():
        signal = signal_of(relaxation[name]) if name in relaxation else gain * brightness[name]
        total.add_(fraction, alpha=signal)
    return total.abs()


def reference_tissue(names: Mapping[str, object], relaxation: Mapping[str, Relaxation]) -> str:
    """Return white matter, or else the first tissue whose relaxation is known, or else ""."""
    return next((name for name in ("white", *names) if name in names and name in relaxation), "")


def noise_fields(shape: torch.Size, seed: int) -> Tensor:
    """Return (4, *shape) unit noise: before the blur, real and imaginary after it, and grain."""
    return torch.randn(4, *shape, generator=torch.Generator().manual_seed(seed % 2**63))


def apply_empirical_noise(
    images: Tensor, scanner: Scanner, voxel_mm: Voxel, fields: Tensor, brain: Tensor | None = None
) -> Tensor:
    """Return the images with an empirical scanner's blur and noise.

    Args:
        fields: from `noise_fields`.
        brain: a boolean mask. If it is needed and left out, it is estimated.
    """
    noise = scanner.empirical
    assert noise is not None
    unit = 1.0
    if noise.brain_only or noise.relative_to == "sd":
        if brain is None:
            brain = torch.from_numpy(brain_fraction(images.numpy(), voxel_mm) > 0.5)
        if noise.relative_to == "sd":
            unit = float(images[brain].std()) if brain.sum() > 1 else 0
        if noise.brain_only:
            images = images.where(brain, 0)
            return _degrade(images, scanner.blur_mm, noise, voxel_mm, fields, unit).where(brain, 0)
    return _degrade(images, scanner.blur_mm, noise, voxel_mm, fields, unit)


def _degrade(
    images: Tensor, blur_mm: Widths, noise: Empirical, voxel_mm: Voxel, fields: Tensor, unit: float
) -> Tensor:
    """Apply noise, blur, noise, cut-off and grain in turn. The SDs are multiples of `unit`."""
    if noise.first_noise:
        first_noise = blurred(fields[0], noise.first_mm, voxel_mm)
        images = images.add(first_noise, alpha=unit * noise.first_noise)
    real, imaginary = (
        blurred(field, noise.second_mm, voxel_mm) * (unit * noise.second_noise)
        for field in fields[1:3]
    )
    real += blurred(images, blur_mm, voxel_mm)
    real, imaginary = (low_pass(part, noise.resolution_mm, voxel_mm) for part in (real, imaginary))
    # As in any magnitude image, the noise in air has a mean. Brain-only images have no air.
    images = real if noise.brain_only else torch.hypot(real, imaginary)
    return images.add_(fields[3], alpha=unit * noise.grain).abs_()


def low_pass(images: Tensor, resolution_mm: tuple[float, float] | None, voxel_mm: Voxel) -> Tensor:
    """Return the images as if acquired with pixels of this size, and interpolated to `voxel_mm`."""
    if resolution_mm is None:
        return images
    axes = zip(images.shape[1:], voxel_mm[:2], resolution_mm, strict=True)
    filters = [
        sinc_matrix(length, length, max(length * pixel_mm / acquired_mm, 1))
        for length, pixel_mm, acquired_mm in axes
    ]
    return apply_along_axes(images, np.eye(len(images)), *filters)
