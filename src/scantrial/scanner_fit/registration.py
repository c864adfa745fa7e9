"""Registers a high-field image to the low-field image of the same patient, with SimpleITK.

Volumes are (slices, rows, columns), each already turned as it is viewed. Headers give only voxel
sizes, and those may be nominal, so the head's silhouette gives the start and scale is fitted too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.base.extras import import_extra
from scantrial.physics.anatomy import Region, depth_in_head
from scantrial.physics.noise import Images
from scantrial.simulation.image_formation import Voxel

if TYPE_CHECKING:
    from SimpleITK import AffineTransform, Image

MAX_SLAB_MM = 45  # A thinner stack says too little about tilt, so its slices are taken as matched.
MIN_3D_SLICES = 4
_MIN_BRAIN_PIXELS = 100
_AIR_LEVEL, _DARK_LEVEL = 0.06, 0.15  # as fractions of the tissue level
_MAX_DARK_FRACTION = 0.25  # of a head, whose bone and sinuses are dark too
_CANDIDATE_BLURS_MM = (0, 1, 1.7, 2.5, 3.5)
_MAX_CORRELATION_LOSS = 0.03
_MAX_METRIC_SAMPLES = 40_000


def import_simpleitk() -> Any:
    """Return SimpleITK, or raise an InputError that says how to install it."""
    return import_extra("SimpleITK", "scanner-fit")


def register(
    high: Images, brain: Region, high_mm: Voxel, low: Images, low_mm: Voxel
) -> tuple[Images, Region]:
    """Return `high` and its `brain` on the grid of `low`. A slab is registered slice by slice."""
    fixed, moving = _HeadImage.of_volume(low, low_mm), _HeadImage.of_volume(high, high_mm)
    if len(low) * low_mm[2] > MAX_SLAB_MM and min(len(low), len(high)) >= MIN_3D_SLICES:
        return _AffineRegistration(fixed, moving, brain).resample_moving()
    planes = [
        _AffineRegistration(fixed.plane(index), moving.plane(index), brain[index])
        for index in range(len(low))
    ]
    for plane in planes:  # A slice that has gone astray is set right by its neighbours.
        plane.restart_from_best([other.transform for other in planes if other is not plane])
    images, brains = zip(*(plane.resample_moving() for plane in planes), strict=True)
    return np.stack(images), np.stack(brains)


class _HeadImage(NamedTuple):
    """A volume or a slice, the mask of the head in it, and the spacing of the array's axes."""

    image: Images
    head: Region
    spacing_mm: tuple[float, ...]

    @classmethod
    def of_volume(cls, image: Images, voxel_mm: Voxel) -> _HeadImage:
        head = depth_in_head(image, voxel_mm) > 1.5
        # Zero padding passes for air with no noise, and then the real air counts as head.
        if np.sum(image[head] < _DARK_LEVEL) > _MAX_DARK_FRACTION * head.sum():
            head = depth_in_head(np.maximum(image, _AIR_LEVEL), voxel_mm) > 1.5
        return cls(image, head, (voxel_mm[2], *voxel_mm[:2]))

    def plane(self, index: int) -> _HeadImage:
        return _HeadImage(self.image[index], self.head[index], self.spacing_mm[1:])

    def to_itk(self, array: NDArray[Any]) -> Image:
        """Return an array on this grid as an ITK image, whose axes are in the reverse order."""
        image = import_simpleitk().GetImageFromArray(array.astype(np.float32))
        image.SetSpacing([float(mm) for mm in self.spacing_mm[::-1]])
        return image

    def high_pass(self, blur_mm: float = 0) -> Images:
        """Remove shading, and cap bright scalp or lesions, so that anatomy decides the match."""
        sds = np.zeros(self.image.ndim)
        sds[-2:] = blur_mm * np.reciprocal(self.spacing_mm[-2:])
        capped = np.minimum(ndimage.gaussian_filter(self.image, sds), 1.3)
        return capped - ndimage.gaussian_filter(capped, 10 / np.array(self.spacing_mm))

    def head_moments(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the head's centre and SD in mm, in ITK's order of axes."""
        positions_mm = (np.argwhere(self.head) * self.spacing_mm)[:, ::-1]
        return positions_mm.mean(axis=0), positions_mm.std(axis=0) + 1e-6


class _AffineRegistration:
    """Fits an affine map in 2-D or 3-D, first to the head's silhouette and then to the brain.

    The second stage leaves out the scalp, which looks too different between fields.
    """

    def __init__(self, fixed: _HeadImage, moving: _HeadImage, moving_brain: Region) -> None:
        self._sitk = import_simpleitk()
        self._fixed, self._moving = fixed, moving
        self._fixed_detail = fixed.high_pass()
        self._fixed_itk = fixed.to_itk(self._fixed_detail)
        # Matching a sharp image to a soft one biases the scale, so it is first made about as soft.
        self._moving_details = [moving.to_itk(moving.high_pass(mm)) for mm in _CANDIDATE_BLURS_MM]
        self._moving_brain = moving.to_itk(moving_brain)
        self._metric_mask = np.zeros_like(fixed.head)
        self.transform: AffineTransform = self._sitk.AffineTransform(moving_brain.ndim)
        if fixed.head.any() and moving.head.any():
            self._align_heads()
            self._align_brains()

    def resample_moving(self) -> tuple[Images, Region]:
        """Return the moving image and its brain on the fixed grid."""
        moving = self._moving.to_itk(self._moving.image)
        image = self._resample(moving, self.transform, self._sitk.sitkBSpline).clip(0)
        if not self._metric_mask.any():  # Nothing was aligned, so nothing may be compared.
            return image, self._metric_mask
        return image, self._resample_brain()

    def restart_from_best(self, others: list[AffineTransform]) -> None:
        """Align again from another slice's transform, if one fits better than the present one."""
        if self._metric_mask.sum() < _MIN_BRAIN_PIXELS:
            return
        detail = self._moving_details[len(self._moving_details) // 2]
        best = max([self.transform, *others], key=lambda start: self._correlation(detail, start))
        if best is not self.transform:
            self.transform = self._sitk.AffineTransform(best)
            self._align_brains()

    def _align_heads(self) -> None:
        fixed, moving = self._fixed, self._moving
        fixed_centre, fixed_size = fixed.head_moments()
        moving_centre, moving_size = moving.head_moments()
        scales = moving_size / fixed_size
        scales[2:] = 1  # Stacks may cover different heights, so only in-plane sizes are compared.
        self.transform.SetCenter(fixed_centre.tolist())
        self.transform.SetTranslation((moving_centre - fixed_centre).tolist())
        self.transform.SetMatrix(np.diag(scales).ravel().tolist())
        self._optimise(fixed.to_itk(fixed.head), moving.to_itk(moving.head), smoothing_mm=4)

    def _align_brains(self) -> None:
        start = self.transform.GetParameters()
        self._metric_mask = self._resample_brain()
        if self._metric_mask.sum() < _MIN_BRAIN_PIXELS:
            return
        mask = self._fixed.to_itk(self._metric_mask) > 0
        for smoothing_mm in (2.5, 1.2):
            best_detail = max(
                self._moving_details, key=lambda detail: self._correlation(detail, self.transform)
            )
            before = self.transform.GetParameters()
            correlation = self._correlation(best_detail, self.transform)
            self._optimise(self._fixed_itk, best_detail, smoothing_mm, mask)
            if self._correlation(best_detail, self.transform) < correlation - _MAX_CORRELATION_LOSS:
                self.transform.SetParameters(before)  # On coarse voxels it can step downhill.
        if self._resample_brain()[self._metric_mask].mean() < 0.85:
            self.transform.SetParameters(start)  # It has wandered off, for want of contrast.

    def _resample(self, image: Image, transform: AffineTransform, interpolator: int) -> Images:
        resampled = self._sitk.Resample(image, self._fixed_itk, transform, interpolator)
        return self._sitk.GetArrayFromImage(resampled)

    def _resample_brain(self) -> Region:
        return self._resample(self._moving_brain, self.transform, self._sitk.sitkLinear) > 0.5

    def _correlation(self, moving_detail: Image, transform: AffineTransform) -> float:
        moved = self._resample(moving_detail, transform, self._sitk.sitkLinear)[self._metric_mask]
        fixed = self._fixed_detail[self._metric_mask]
        return float(np.corrcoef(moved, fixed)[0, 1]) if moved.std() and fixed.std() else -1

    def _optimise(
        self, fixed: Image, moving: Image, smoothing_mm: float, mask: Image | None = None
    ) -> None:
        """Update the transform in place, to maximise the images' correlation within the mask."""
        method = self._sitk.ImageRegistrationMethod()
        method.SetMetricAsCorrelation()
        if mask is not None:
            method.SetMetricFixedMask(mask)
        method.SetMetricSamplingStrategy(method.REGULAR)
        sampled_fraction = min(_MAX_METRIC_SAMPLES / fixed.GetNumberOfPixels(), 0.4)
        method.SetMetricSamplingPercentage(sampled_fraction, seed=1)
        method.SetInterpolator(self._sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(
            learningRate=1.0,
            minStep=0.02,
            numberOfIterations=150,
            relaxationFactor=0.8,
            gradientMagnitudeTolerance=1e-9,
        )
        method.SetOptimizerScalesFromPhysicalShift()
        method.SetShrinkFactorsPerLevel([1])
        method.SetSmoothingSigmasPerLevel([smoothing_mm])
        method.SetNumberOfWorkUnits(1)  # so that sums, and the result, are the same on any machine
        method.SetInitialTransform(self.transform, inPlace=True)
        method.Execute(fixed, moving)
