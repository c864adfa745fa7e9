"""Bringing a high-field image onto the grid of its low-field twin.

Volumes are (slices, rows, columns), each already turned as it is viewed. Headers give only voxel
sizes, and those may be nominal, so the head's outline gives the start and scale is fitted too.
"""

from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.physics.anatomy import Region, depth_in_head
from scantrial.physics.noise import Images
from scantrial.simulation.image_formation import Voxel

_LEAST_PIXELS = 100
SLAB_MM = 45  # a thinner stack says too little about tilt: its slices are taken as matched


def registered(
    high: Images, brain: Region, high_mm: Voxel, low: Images, low_mm: Voxel
) -> tuple[Images, Region]:
    """`high` and its `brain` on the grid of `low`. A thin stack is registered slice by slice."""
    heads = [depth_in_head(*volume) > 1.5 for volume in ((low, low_mm), (high, high_mm))]
    if len(low) * low_mm[2] > SLAB_MM and len(low) >= 4 and len(high) >= 4:
        fixed = _Side(low, heads[0], (low_mm[2], *low_mm[:2]))
        return _Alignment(fixed, _Side(high, heads[1], (high_mm[2], *high_mm[:2])), brain).result()
    planes = [
        _Alignment(_Side(own, head, low_mm[:2]), _Side(other, other_head, high_mm[:2]), inside)
        for own, head, other, other_head, inside in zip(
            low, heads[0], high, heads[1], brain, strict=True
        )
    ]
    for plane in planes:  # a slice that has gone astray is set right by its neighbours
        plane.retry([other.transform for other in planes if other is not plane])
    images, brains = zip(*(plane.result() for plane in planes), strict=True)
    return np.stack(images), np.stack(brains)


class _Side(NamedTuple):
    image: Images
    head: Region
    spacing: Voxel


def _image(array: NDArray[Any], spacing: Voxel) -> sitk.Image:
    image = sitk.GetImageFromArray(array.astype(np.float32))
    image.SetSpacing([float(mm) for mm in spacing[::-1]])
    return image


class _Alignment:
    """An affine map in 2-D or 3-D: by the head's outline, and then by the brain's anatomy alone,
    since scalps look too unlike between fields."""

    def __init__(self, low: _Side, high: _Side, brain: Region) -> None:
        self._low, self._high = low, high
        self._real = _detail(low.image, low.spacing)
        self._fixed, self._brain = _image(self._real, low.spacing), _image(brain, high.spacing)
        # Matching a sharp image to a soft one biases the scale, so it is first made about as soft.
        in_plane = np.append([0] * (brain.ndim - 2), np.reciprocal(high.spacing[-2:]))
        softer = (
            ndimage.gaussian_filter(high.image, mm * in_plane) for mm in (0, 1, 1.7, 2.5, 3.5)
        )
        self._details = [_image(_detail(own, high.spacing), high.spacing) for own in softer]
        self.transform = sitk.AffineTransform(brain.ndim)
        self._within = np.zeros_like(low.head)
        if low.head.any() and high.head.any():
            self._by_outline()
            self._by_anatomy()

    def result(self) -> tuple[Images, Region]:
        image = self._carried(_image(self._high.image, self._high.spacing), sitk.sitkBSpline)
        return image.clip(0), (self._carried(self._brain) > 0.5) & self._within.any()

    def retry(self, others: list[sitk.AffineTransform]) -> None:
        """Start again from another transform, if one fits better than this one's own."""
        if self._within.sum() < _LEAST_PIXELS:
            return
        best = max([self.transform, *others], key=lambda own: self._likeness(self._details[2], own))
        if best is not self.transform:
            self.transform = sitk.AffineTransform(best)
            self._by_anatomy()

    def _carried(
        self,
        image: sitk.Image,
        interpolator: int = sitk.sitkLinear,
        by: sitk.Transform | None = None,
    ) -> Images:
        moved = sitk.Resample(image, self._fixed, by or self.transform, interpolator)
        return sitk.GetArrayFromImage(moved)

    def _likeness(self, detail: sitk.Image, by: sitk.Transform | None = None) -> float:
        moved, real = self._carried(detail, by=by)[self._within], self._real[self._within]
        return float(np.corrcoef(moved, real)[0, 1]) if moved.std() and real.std() else -1

    def _by_outline(self) -> None:
        sides = self._low, self._high
        (centre, size), (target, other) = (_moments(side.head, side.spacing) for side in sides)
        self.transform.SetCenter(centre.tolist())
        self.transform.SetTranslation((target - centre).tolist())
        # Stacks may cover different heights, so only sizes within the slice are compared.
        self.transform.SetMatrix(np.diag([*(other / size)[:2], 1][: len(size)]).ravel().tolist())
        fixed, moving = (_image(side.head, side.spacing) for side in sides)
        _optimise(fixed, moving, self.transform, None, 4)

    def _by_anatomy(self) -> None:
        start, self._within = self.transform.GetParameters(), self._carried(self._brain) > 0.5
        if self._within.sum() < _LEAST_PIXELS:
            return
        mask = _image(self._within, self._low.spacing) > 0
        for blur_mm in (2.5, 1.2):
            _optimise(
                self._fixed, max(self._details, key=self._likeness), self.transform, mask, blur_mm
            )
        if (self._carried(self._brain) > 0.5)[self._within].mean() < 0.85:
            self.transform.SetParameters(start)  # it has wandered off, for want of contrast


def _detail(image: Images, spacing: Voxel) -> Images:
    """Without shading, and with bright scalp or lesions capped, so that anatomy decides."""
    capped = np.minimum(image, 1.3)
    return capped - ndimage.gaussian_filter(capped, 10 / np.array(spacing))


def _moments(region: Region, spacing: Voxel) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Centre and spread in mm, in ITK's order of axes."""
    places = (np.argwhere(region) * spacing)[:, ::-1]
    return places.mean(axis=0), places.std(axis=0) + 1e-6


def _optimise(
    fixed: sitk.Image,
    moving: sitk.Image,
    transform: sitk.Transform,
    mask: sitk.Image | None,
    blur_mm: float,
) -> None:
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsCorrelation()
    if mask is not None:
        method.SetMetricFixedMask(mask)
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentage(min(40_000 / fixed.GetNumberOfPixels(), 0.4), seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(1.0, 0.02, 150, 0.8, 1e-9)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([1])
    method.SetSmoothingSigmasPerLevel([blur_mm])
    method.SetNumberOfWorkUnits(1)  # so that sums, and the result, are the same on any machine
    method.SetInitialTransform(transform, inPlace=True)
    method.Execute(fixed, moving)
