"""Sending arrays to a device without waiting for it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def sent(array: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """On the device. A plain `to` would stall until a GPU had done all that it was given."""
    tensor = torch.as_tensor(array)
    if tensor.device.type == device.type or device.type == "cpu":
        return tensor.to(device)
    if device.type == "cuda" and not (tensor.requires_grad or tensor.is_pinned()):
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)
