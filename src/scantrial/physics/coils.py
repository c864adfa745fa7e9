"""Combining receive coils."""

import torch
from torch import Tensor


def root_sum_of_squares(images: Tensor, dim: int = -3) -> Tensor:
    """The magnitude image from complex coil images (..., coils, rows, columns)."""
    if images.shape[dim] == 1 and images.requires_grad:
        return images.squeeze(dim).abs()  # unlike a square root, this has a gradient at zero
    power = torch.addcmul(images.real.square(), images.imag, images.imag)
    return (power.squeeze(dim) if images.shape[dim] == 1 else power.sum(dim)).sqrt()
