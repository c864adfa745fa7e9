"""Inserting lesions of known size and contrast into a full scan, before anything is simulated."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, model_validator
from scipy import ndimage

from scantrial.base.settings import Fraction, Settings
from scantrial.data.scan import Scan
from scantrial.physics.fourier import to_image, to_kspace
from scantrial.physics.noise import Images
from scantrial.simulation.lesion_sites import Site, widen

_PHASE_SMOOTHING_PIXELS, _MARGIN_PIXELS = 1.5, 5


def _as_range(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else value


_Diameter = Annotated[float, Field(ge=0.5, le=60)]
_Contrast = Annotated[float, Field(ge=-1, le=10)]


class Insertion(Settings):
    """The lesions to insert.

    Attributes:
        diameter_mm: that of a sphere with the lesion's volume. A range is drawn from evenly, and
            one number stands for itself.
        contrast: the fraction by which it is brighter than the tissue that it lies in, before
            partial volume dilutes it. A dark lesion's is negative.
        contrast_scales: for scans of several contrasts, what `contrast` is multiplied by in each.
        lesions_per_cm: how many lesions a centimetre of the stack gets. A scan gets at least one.
        healthy_share: the fraction of scans that get only shams. Of a scan's copies, at most one
            does.
        copies: how often each scan is used, with other lesions. All stay one patient.
        shapes: a folder of binary NIfTI masks. Each lesion takes the shape of one of about its
            size, scaled and turned. Without it, shapes are rough ellipsoids, about as elongated as
            small multiple-sclerosis lesions.
        within: the values of the cohort's masks that outline the tissue to insert into. The masks
            then mark no lesions.
    """

    diameter_mm: Annotated[tuple[_Diameter, _Diameter], BeforeValidator(_as_range)] = (3, 10)
    contrast: Annotated[tuple[_Contrast, _Contrast], BeforeValidator(_as_range)] = (0.4, 0.8)
    contrast_scales: tuple[float, ...] = Field((1,), min_length=1)
    lesions_per_cm: float = Field(0.5, gt=0, le=20)
    healthy_share: Annotated[Fraction, Field(lt=1)] = 0.25
    copies: int = Field(1, ge=1, le=100)
    shapes: str | None = Field(None, min_length=1)
    within: Annotated[tuple[Annotated[int, Field(ge=1)], ...], BeforeValidator(_as_list)] = ()

    @model_validator(mode="after")
    def _has_ordered_ranges(self) -> Self:
        for key, (low, high) in {
            "diameter_mm": self.diameter_mm,
            "contrast": self.contrast,
        }.items():
            if low > high:
                raise ValueError(f"{key}: give the smaller number first.")
        if min(c * scale for c in self.contrast for scale in self.contrast_scales) < -1:
            raise ValueError("contrast_scales: no lesion is darker than black, a contrast of -1.")
        return self


class Lesion(NamedTuple):
    """A lesion to insert. A sham has a site like any other, and a contrast of 0."""

    site: Site
    contrast: float
    is_sham: bool


def insert_into_scan(
    scan: Scan, lesions: Sequence[Lesion], contrast_scales: Sequence[float] = (1,)
) -> Scan:
    """Return a scan with each lesion's signal added to its k-space, and to its tissue maps.

    The signal is contrast x local tissue level x the fraction of each voxel that the lesion fills.
    It has the phase and the coil sensitivities of the tissue around it, and only the lines that the
    scan acquired. As it is added, the scan's noise and texture stay as they are: an insertion
    leaves no trace but the lesion, and a sham leaves none.
    """
    kspace = np.array(scan.kspace)
    tissues = {name: np.array(fractions) for name, fractions in scan.tissues.items()}
    if tissues:
        tissues.setdefault("lesion", np.zeros_like(next(iter(tissues.values()))))
    scales = np.reshape(contrast_scales, (-1, 1, 1, 1, 1))
    for site, contrast, _ in lesions:
        for index, fraction in enumerate(site.fraction, start=site.box[0].start):
            if fraction.any():
                signal = _tissue_signal(scan, index, site.box[1:], fraction)
                kspace[index] += contrast * scales * signal * scan.acquired
        if tissues and contrast:
            replaced = sum(fractions[site.box] * site.fraction for fractions in tissues.values())
            for fractions in tissues.values():
                fractions[site.box] *= 1 - site.fraction
            tissues["lesion"][site.box] += replaced
    return replace(scan, kspace=kspace, tissues=tissues)


def _tissue_signal(
    scan: Scan, index: int, box: tuple[slice, ...], fraction: Images
) -> NDArray[np.complex64]:
    """Return the k-space (contrasts, frames, coils, readout, lines) of a lesion of contrast 1."""
    coil_images = to_image(torch.from_numpy(scan.kspace[index].copy()))
    rows, columns = widen(box, (_MARGIN_PIXELS, _MARGIN_PIXELS))
    patch = scan.cropped(coil_images)[..., rows, columns].numpy().astype(complex)
    filled = np.zeros(scan.image_shape)
    filled[box] = fraction
    weights = filled[rows, columns]
    # One pixel's phase is partly its noise's, which the lesion must not amplify.
    smooth = ndimage.gaussian_filter(patch, _PHASE_SMOOTHING_PIXELS, axes=(-2, -1))
    direction = smooth / np.linalg.norm(smooth, axis=2, keepdims=True).clip(min=1e-300)
    magnitudes = np.linalg.norm(patch, axis=2, keepdims=True)
    level = (magnitudes * weights).sum(axis=(-2, -1), keepdims=True) / weights.sum()
    lesion_images = torch.zeros_like(coil_images)
    scan.cropped(lesion_images)[..., rows, columns] = torch.from_numpy(level * weights * direction)
    return to_kspace(lesion_images).numpy()
