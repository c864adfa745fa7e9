"""The user's own frozen reconstruction, which gets a whole scan at once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import model_validator
from torch import Tensor

from scantrial.base.errors import InputError, prefix_errors
from scantrial.data.measurement import Measurement
from scantrial.external.cache import OutputCache
from scantrial.external.networks import as_channels
from scantrial.external.program import find_program
from scantrial.external.settings import ExternalOptions
from scantrial.external.volume import Volume, Voxels
from scantrial.recon.base import MethodSettings, Reconstruction


class ExternalReconstructionSettings(ExternalOptions, MethodSettings):
    """The table of a frozen reconstruction of the user's.

    Attributes:
        input: whether it gets zero-filled magnitude volumes, or the samples.
    """

    needs_coil_maps = False

    input: Literal["images", "measurement"] = "images"

    @model_validator(mode="after")
    def _takes_its_input(self) -> Self:
        if self.input == "measurement" and (self.command or self.onnx or self.bundle):
            raise ValueError('only a function can take input = "measurement". Leave it out.')
        return self

    def build(self) -> Reconstruction:
        return ExternalReconstruction(self)


class ExternalReconstruction(Reconstruction):
    """It passes no gradient, and has no weights that scantrial could train or store."""

    def __init__(self, settings: ExternalReconstructionSettings) -> None:
        super().__init__()
        self.settings = settings
        self.cache = OutputCache(self._run)

    @torch.no_grad()
    def from_samples(self, measurement: Measurement) -> Tensor:
        """Return magnitudes (slices, contrasts, frames, rows, columns), given every slice."""
        shape = (*measurement.samples.shape[:3], *measurement.shape)
        output = find_program(self.settings).call(measurement)
        with prefix_errors(self.settings.name):
            images = np.abs(as_channels(output, shape)[0])
            if not np.isfinite(images).all():
                raise InputError("its output holds NaN or infinite values. Correct it.")
        return torch.from_numpy(images)

    def from_volumes(self, volumes: Sequence[Volume]) -> list[NDArray[np.float32]]:
        """Return, for each zero-filled volume, magnitudes (slices, contrasts, rows, columns)."""
        images = []
        for volume, output in zip(volumes, self.cache.outputs(volumes), strict=True):
            if len(output) != len(volume.voxels):
                raise InputError(
                    f"{self.settings.name}: it made {len(output)} images of {len(volume.voxels)} "
                    "contrasts. It must give one for each, which in a file is the fourth axis."
                )
            images.append(volume.grid.to_scan_order(output.clip(min=0)))
        return images

    def _run(self, volumes: Iterable[Volume]) -> Iterator[Voxels]:
        return find_program(self.settings).restore(volumes)
