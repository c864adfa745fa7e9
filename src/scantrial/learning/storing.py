"""Tensors on disk."""

import os
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from scantrial.base.files import replacing


def store_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Whole or not at all, even if the machine fails or another process writes the same path."""
    # Written from here, a full disk is an OSError. The library's own writer hides which error.
    with replacing(path, shared=True) as scratch, scratch.open("wb") as file:
        file.write(save(tensors, metadata))
        file.flush()
        os.fsync(file.fileno())
