"""A scan's magnitude images, remade with another scanner's contrast, slices and resolution.

Images here are (slices, rows, columns), in units of the tissue level.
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
from scantrial.physics.resampling import (
    apply_along_axes,
    gaussian_matrix,
    nearest_thick_slice,
    sinc_matrix,
    slice_centres,
    slice_profile,
)
from scantrial.protocol.scanner import CONTRAST_KNOTS, Empirical, Scanner, Widths

Voxel = tuple[float, ...]  # mm between rows, columns and slices
NOMINAL_VOXEL_MM = (1.0, 1.0, 5.0)
_BRAIN_RADIUS_MM = 80


def typical_geometry(scans: Iterable[Scan]) -> dict[str, object]:
    """The median field of view, slice count and spacing, as keys of a sequence."""
    rows = [(scan.voxel_mm, scan.matrix, scan.slices) for scan in scans]
    known = [row for row in rows if row[0]] or rows
    sizes = np.array([np.multiply(mm or NOMINAL_VOXEL_MM, (*n, 1)) for mm, n, _ in known])
    down, across, thick = (min(max(round(median_low(s), 3), 0.01), 2000) for s in sizes.T.tolist())
    slices = min(median_low(row[2] for row in rows), 4096)
    return {"fov_mm": (down, across), "slice_mm": thick, "slices": slices}


@dataclass(frozen=True)
class Stack:
    """A scanner's slices within a source's: their centres, in source slices, and their spacing."""

    centres: NDArray[np.float64]
    spacing_mm: float
    source_count: int
    source_mm: float

    @classmethod
    def of(cls, scanner: Scanner, count: int, source_mm: float) -> "Stack":
        ratio = scanner.voxel_mm[2] / source_mm if scanner.voxel_mm else 1
        centres = slice_centres(count, ratio)
        return cls(centres, source_mm * (ratio if ratio > 1.05 else 1), count, source_mm)

    @property
    def covering(self) -> NDArray[np.int64]:
        """For each source slice, the scanner's slice that it lies in."""
        return nearest_thick_slice(self.source_count, self.centres)

    @property
    def heights_mm(self) -> NDArray[np.float64]:
        """For each source slice, how far its covering slice is from the magnet's centre."""
        return (self.centres - (self.source_count - 1) / 2)[self.covering] * self.source_mm

    def profile(self, edge: float) -> NDArray[np.float64]:
        """(slices, source slices). A source that is as thick already has a profile of its own."""
        width = self.spacing_mm / self.source_mm
        return slice_profile(self.source_count, self.centres, width, edge * width * (width > 1))


def regridded(images: Tensor, stack: Stack, shape: tuple[int, int], edge: float = 0) -> Tensor:
    """On the scanner's slices and matrix."""
    rows, columns = (
        sinc_matrix(old, new) for old, new in zip(images.shape[1:], shape, strict=True)
    )
    return apply_along_axes(images, stack.profile(edge), rows, columns)


def blurred(images: Tensor, widths_mm: Widths, voxel_mm: Voxel) -> Tensor:
    if not any(widths_mm):
        return images
    sds = (widths_mm[1] / voxel_mm[2], widths_mm[0] / voxel_mm[0], widths_mm[0] / voxel_mm[1])
    return apply_along_axes(images, *map(gaussian_matrix, images.shape, sds))


def cut_off(images: Tensor, resolution_mm: tuple[float, float] | None, voxel_mm: Voxel) -> Tensor:
    """As if acquired with pixels of this size, and interpolated to its own."""
    if resolution_mm is None:
        return images
    axes = zip(images.shape[1:], voxel_mm[:2], resolution_mm, strict=True)
    cuts = [sinc_matrix(n, n, max(n * mm / coarse, 1)) for n, mm, coarse in axes]
    return apply_along_axes(images, np.eye(len(images)), *cuts)


def ramps(images: Tensor) -> list[Tensor]:
    """How far each intensity has risen through each span of the knots. The last has no end."""
    spans = zip(CONTRAST_KNOTS, [*np.diff(CONTRAST_KNOTS[:-1]), np.inf], strict=False)
    return [(images - knot).clamp_(0, span) for knot, span in spans]


def shading_terms(images: Tensor, inside: Tensor, voxel_mm: Voxel) -> list[Tensor]:
    """Tissue within the brain times down, down^2 and across^2, less their means.

    The coordinates run from the brain's centre, in units of about its radius.
    """
    weights = inside.sum(dim=0) / inside.sum().clamp_min(1e-9)
    down, across = (
        torch.arange(n) * (mm / _BRAIN_RADIUS_MM)
        for n, mm in zip(weights.shape, voxel_mm, strict=False)
    )
    down, across = (place - (weights * place).sum() for place in (down[:, None], across))
    tissue = inside * images.clamp(0, 1)
    terms = (term.clamp(-1.5, 1.5) for term in (down, down**2, across**2))
    return [tissue * (term - (weights * term).sum()) for term in terms]


def with_contrast(images: Tensor, scanner: Scanner, inside: Tensor, voxel_mm: Voxel) -> Tensor:
    """Intensities mapped through the scanner's curve, and shaded. Outside the brain the curve may
    darken but not brighten, since air and bone are as dark as fluid and must stay so."""
    curve = scanner.contrast or CONTRAST_KNOTS
    mapped = torch.full_like(images, curve[0])
    for ramp, slope in zip(ramps(images), np.diff(curve) / np.diff(CONTRAST_KNOTS), strict=True):
        mapped.add_(ramp, alpha=slope)
    mapped = torch.lerp(torch.minimum(mapped, images.abs()), mapped, inside)
    if any(scanner.shading):
        for term, size in zip(
            shading_terms(images, inside, voxel_mm), scanner.shading, strict=True
        ):
            mapped.add_(term, alpha=size)
    return mapped


def from_tissues(
    images: Tensor,
    shares: Mapping[str, Tensor],
    relaxation: Mapping[str, Relaxation],
    signal: Callable[[Relaxation], float],
) -> Tensor:
    """The sum of each tissue's share times its signal. A tissue whose relaxation is not known, such
    as a lesion, keeps the brightness beside white matter that it has in `images`."""
    design = torch.stack(list(shares.values())).flatten(1).double()
    gram, right = (design @ design.T).numpy(), (design @ images.flatten().double()).numpy()
    before = dict(zip(shares, np.linalg.lstsq(gram, right, rcond=None)[0], strict=True))
    anchor = reference_tissue(shares, relaxation)
    unknown = signal(relaxation[anchor]) / (before[anchor] or 1)
    result = torch.zeros_like(images)
    for name, share in shares.items():
        own = signal(relaxation[name]) if name in relaxation else unknown * before[name]
        result.add_(share, alpha=own)
    return result.abs()


def reference_tissue(names: Mapping[str, object], relaxation: Mapping[str, Relaxation]) -> str:
    """White matter, or else the first of these tissues whose relaxation is known; "" if none is."""
    return next((n for n in ("white", *names) if n in names and n in relaxation), "")


def noise_fields(shape: torch.Size, seed: int) -> Tensor:
    """The unit Gaussian fields that `with_noise` uses."""
    return torch.randn(4, *shape, generator=torch.Generator().manual_seed(seed % 2**63))


def with_noise(
    images: Tensor, blur_mm: Widths, noise: Empirical, voxel_mm: Voxel, fields: Tensor, unit: float
) -> Tensor:
    """Noise, blur, noise, cut-off and grain. The amounts are multiples of `unit`."""
    if noise.first_noise:
        images = images.add(
            blurred(fields[0], noise.first_mm, voxel_mm), alpha=unit * noise.first_noise
        )
    real, imaginary = (
        blurred(field, noise.second_mm, voxel_mm) * (unit * noise.second_noise)
        for field in fields[1:3]
    )
    real += blurred(images, blur_mm, voxel_mm)
    real, imaginary = (cut_off(part, noise.resolution_mm, voxel_mm) for part in (real, imaginary))
    # As in any magnitude image, the noise in air has a mean. Brain-only images have no air.
    images = real if noise.brain_only else torch.hypot(real, imaginary)
    return images.add_(fields[3], alpha=unit * noise.grain).abs_()


def empirical_images(
    images: Tensor, scanner: Scanner, voxel_mm: Voxel, fields: Tensor, brain: Tensor | None = None
) -> Tensor:
    """`with_noise` as this scanner states it. The brain is found if it is needed and not given."""
    noise = scanner.empirical
    assert noise is not None
    if not noise.brain_only and noise.relative_to == "level":
        return with_noise(images, scanner.blur_mm, noise, voxel_mm, fields, 1)
    if brain is None:
        brain = torch.from_numpy(brain_fraction(images.numpy(), voxel_mm) > 0.5)
    spread = float(images[brain].std()) if brain.sum() > 1 else 0
    kept = brain if noise.brain_only else 1
    unit = spread if noise.relative_to == "sd" else 1
    return with_noise(images * kept, scanner.blur_mm, noise, voxel_mm, fields, unit) * kept
