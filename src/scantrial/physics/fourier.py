"""The package's one Fourier transform, which is centred and orthonormal.

Along an axis of length n, both the image's centre and k-space's origin (DC) are at index n // 2.
With k and r counted from there,

    X(k) = sum_r x(r) exp(-2 pi i k r / n) / sqrt(n)

A line of k-space is named by its offset k from DC, which means the same on any matrix.
"""

import math

import torch
from torch import Tensor

_IMAGE_AXES = (-2, -1)
_MAX_LINES_FOR_DFT = 96  # for more lines, a whole FFT is quicker than rows of the DFT matrix


def to_kspace(image: Tensor, dim: tuple[int, ...] = _IMAGE_AXES) -> Tensor:
    """Transform an image to k-space of the same shape.

    Args:
        image: (..., rows, columns), real or complex.
        dim: The axes to transform.
    """
    shifted = torch.fft.ifftshift(image, dim)
    return torch.fft.fftshift(torch.fft.fftn(shifted, dim=dim, norm="ortho"), dim)


def to_image(kspace: Tensor, dim: tuple[int, ...] = _IMAGE_AXES) -> Tensor:
    """Transform k-space to a complex image of the same shape.

    Args:
        kspace: (..., rows, columns).
        dim: The axes to transform.
    """
    shifted = torch.fft.ifftshift(kspace, dim)
    return torch.fft.fftshift(torch.fft.ifftn(shifted, dim=dim, norm="ortho"), dim)


def lines_to_image(samples: Tensor, lines: Tensor, width: int, block: int = 1) -> Tensor:
    """Return the zero-filled image (..., readout, width) of some lines of k-space.

    Only the measured lines are transformed: by an FFT along the readout, and then by a product with
    their rows of the DFT matrix.

    Args:
        samples: (..., readout, lines) measured k-space.
        lines: (lines,) integer offsets from DC.
        width: The number of columns in the full image.
        block: Squares of this many pixels a side are averaged, which shrinks both image axes.
    """
    hybrid, dft_rows = to_image(samples, (-2,)), _inverse_dft_rows(lines, width)
    if block > 1:  # averaging is linear, so it can be done before the product
        hybrid, dft_rows = _average_blocks(hybrid.mT, block).mT, _average_blocks(dft_rows, block)
    return hybrid @ dft_rows.to(samples.dtype)


def image_to_lines(image: Tensor, lines: Tensor) -> Tensor:
    """Return some lines (..., readout, lines) of k-space. This is the adjoint of `lines_to_image`.

    Args:
        image: (..., readout, width) complex images.
        lines: (lines,) integer offsets from DC.
    """
    width = image.shape[-1]
    if len(lines) > _MAX_LINES_FOR_DFT:
        hybrid = torch.fft.fft(torch.fft.ifftshift(image, -1), norm="ortho")
        return to_kspace(hybrid.index_select(-1, lines % width), (-2,))
    return to_kspace(image @ _inverse_dft_rows(lines, width).to(image.dtype).mH, (-2,))


def _inverse_dft_rows(lines: Tensor, width: int) -> Tensor:
    """Return exp(2 pi i k r / width) / sqrt(width), as (lines, width)."""
    position = torch.arange(width, device=lines.device) - width // 2
    phase_steps = (lines[:, None] * position) % width  # in integers, so no precision is lost
    return torch.exp(2j * math.pi / width * phase_steps) / math.sqrt(width)


def _average_blocks(array: Tensor, block: int) -> Tensor:
    """Average each `block` values along the last axis. The last block may be shorter."""
    end = array.shape[-1] // block * block
    means = array[..., :end].unflatten(-1, (-1, block)).mean(-1)
    if end == array.shape[-1]:
        return means
    return torch.cat([means, array[..., end:].mean(-1, keepdim=True)], dim=-1)


def resize_centred(array: Tensor, size: int, dim: int) -> Tensor:
    """Crop or zero-pad one axis, keeping index n // 2 at the centre.

    Args:
        array: An image or k-space. A crop is a view of it.
        size: The new length of the axis.
        dim: The axis.
    """
    start = array.shape[dim] // 2 - size // 2
    if size <= array.shape[dim]:
        return array.narrow(dim, start, size)
    shape = list(array.shape)
    shape[dim] = size
    padded = array.new_zeros(shape)
    padded.narrow(dim, -start, array.shape[dim]).copy_(array)
    return padded


def fourier_resample(images: Tensor, shape: tuple[int, int]) -> Tensor:
    """Put the same field of view on another matrix, by cropping or zero-padding k-space.

    The transform is orthonormal, so intensities scale with the square root of the pixel area.

    Args:
        images: (..., rows, columns), which are returned as they are if they have that shape.
        shape: The new (rows, columns).
    """
    if images.shape[-2:] == shape:
        return images
    kspace = resize_centred(to_kspace(images), shape[0], -2)
    return to_image(resize_centred(kspace, shape[1], -1))


def crop_image(image: Tensor, size: int, dim: int) -> Tensor:
    """Crop a field of view. An odd pixel comes off the end, as in ISMRMRD and fastMRI.

    Args:
        image: The image, of which a view is returned.
        size: The new length of the axis, in pixels.
        dim: The axis.
    """
    return image.narrow(dim, (image.shape[dim] - size) // 2, size)


def crop_field_of_view(kspace: Tensor, size: int, dim: int) -> Tensor:
    """Remove oversampling: return the k-space of the image cropped along one axis.

    Args:
        kspace: K-space that is fully sampled along that axis.
        size: The new length of the axis.
        dim: The axis.
    """
    if size == kspace.shape[dim]:
        return kspace
    return to_kspace(crop_image(to_image(kspace, (dim,)), size, dim), (dim,))
