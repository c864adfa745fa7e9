"""Image quality metrics that compare a magnitude volume with its reference, as fastMRI does."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

MAX_PSNR_DB = 100.0  # any smaller error is rounding
_SSIM_WINDOW = 7  # pixels a side
_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2


class Similarity(NamedTuple):
    """Peak signal-to-noise ratio in dB, structural similarity and normalised mean squared error."""

    psnr: float
    ssim: float
    nmse: float


def similarity(images: Tensor, reference: Tensor) -> Similarity:
    """Compare a volume x with its reference y, whose maximum is taken as the range of the data.

    PSNR = 10 log10(max(y)^2 / mean((x - y)^2)), and NMSE = |x - y|^2 / |y|^2.

    Args:
        images: (slices, rows, columns) magnitudes.
        reference: Magnitudes in the same shape and units.
    """
    peak = reference.max().double().clamp_min(1e-300)
    images, reference = images.double() / peak, reference.double() / peak
    mse = float((images - reference).square().mean())
    return Similarity(
        psnr=-10 * math.log10(max(mse, 10 ** (-MAX_PSNR_DB / 10))),
        ssim=float(structural_similarity(images, reference).mean()),
        nmse=mse / (float(reference.square().mean()) or 1),
    )


def structural_similarity(images: Tensor, reference: Tensor) -> Tensor:
    """Return the differentiable SSIM (slices,), which is the mean over 7 x 7 windows of

        (2 mean_x mean_y + C1) (2 cov_xy + C2) / ((mean_x^2 + mean_y^2 + C1) (var_x + var_y + C2))

    Args:
        images: (slices, rows, columns) magnitudes, scaled to a range of 1.
        reference: Magnitudes in the same shape and scale.
    """

    def local_mean(values: Tensor) -> Tensor:
        down = functional.avg_pool2d(values, (_SSIM_WINDOW, 1), 1)
        return functional.avg_pool2d(down, (1, _SSIM_WINDOW), 1)

    image_mean, reference_mean = local_mean(images), local_mean(reference)
    product, squares = image_mean * reference_mean, image_mean**2 + reference_mean**2
    bias_correction = _SSIM_WINDOW**2 / (_SSIM_WINDOW**2 - 1)
    covariance = bias_correction * (local_mean(images * reference) - product)
    variances = bias_correction * (local_mean(images**2 + reference**2) - squares)
    luminance = (2 * product + _SSIM_C1) / (squares + _SSIM_C1)
    ssim = luminance * (2 * covariance + _SSIM_C2) / (variances + _SSIM_C2)
    return ssim.mean(dim=(1, 2))


def log_error(images: Tensor, reference: Tensor) -> Tensor:
    """Return a scalar loss: the mean over slices of log(mean((|x| - y)^2) / max(y)^2).

    This is PSNR but for its sign and units, so no slice counts for more by being brighter.

    Args:
        images: (slices, rows, columns) real or complex images x.
        reference: The magnitudes y, in the same shape and units.
    """
    peak = reference.amax(dim=(1, 2), keepdim=True)
    error = (images.abs() - reference) / peak.where(peak > 0, 1)
    return (error.square().mean(dim=(1, 2)) + 1e-10).log().mean()
