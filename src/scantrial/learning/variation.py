"""New patients from old, before any sampling: another pose, contrast and B0 phase."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scantrial.acquisition.measuring import Slices, coil_images
from scantrial.acquisition.protocol import Acquisition
from scantrial.data.scan import Scan
from scantrial.physics.fourier import to_kspace
from scantrial.physics.simulation import smooth_phase

_TURN_RAD, _ZOOM, _CLOSER, _SHIFT, _GAMMA = 0.35, 0.13, 0.15, 0.06, 0.2


@dataclass(frozen=True)
class Variation:
    """On the `grid` of a full scan. `zoom` is for when no target rests on size."""

    grid: Acquisition
    flip: bool = False
    zoom: bool = True

    def __call__(
        self, slices: Slices, classes: Tensor | None, rng: np.random.Generator
    ) -> tuple[Slices, Tensor | None]:
        """The slices, and their outlines (batch, frames, rows, columns), moved alike."""
        with torch.autocast("cpu", enabled=False):
            images = torch.stack([coil_images(part, slices) for part in self.grid.parts], dim=1)
            places = self._places(len(slices), classes is not None, rng)
            varied = [
                (self._scan(scan, _varied(own[:, : scan.coils], where, scan.simulated, rng)), index)
                for (scan, index), own, where in zip(slices, images, places, strict=True)
            ]
            if classes is not None:  # what comes in from outside is a reflection, and unknown
                moved = functional.grid_sample(classes + 1.0, places, "nearest", "zeros", False)
                classes = moved.long() - 1
        return varied, classes

    def _places(self, batch: int, outlined: bool, rng: np.random.Generator) -> Tensor:
        rows, columns = self.grid.matrix
        turn = rng.uniform(-_TURN_RAD, _TURN_RAD, batch)
        size = np.exp(rng.normal(0, _ZOOM * self.zoom, batch))
        if outlined and self.zoom:  # a few scans have far finer pixels, and outlines fail on those
            size *= np.exp(_CLOSER / 3 - rng.exponential(_CLOSER, batch))
        side = rng.choice([1, -1 if self.flip else 1], batch)
        cos, sin, shift = (
            size * np.cos(turn),
            size * np.sin(turn),
            rng.normal(0, _SHIFT, (2, batch)),
        )
        affine = [
            [cos * side, -sin * rows / columns, shift[0]],
            [sin * side * columns / rows, cos, shift[1]],
        ]
        matrices = torch.from_numpy(np.array(affine, np.float32)).permute(2, 0, 1)
        return functional.affine_grid(matrices, [batch, 1, rows, columns], False)

    def _scan(self, scan: Scan, images: Tensor) -> Scan:
        """A scan whose every slice is these images (parts, coils, rows, columns)."""
        shape = scan.kspace.shape[1], self.grid.phases or scan.frames, *images.shape[1:]
        planes = np.zeros(shape, np.complex64)
        made = replace(
            scan,
            kspace=np.broadcast_to(planes, (scan.slices, *shape)),
            acquired=np.ones(shape[-1], bool),
            image_matrix=None,
        )
        for part, kspace in zip(self.grid.parts, to_kspace(images), strict=True):
            planes[part.volume(made)] = kspace
        return made


def _varied(images: Tensor, places: Tensor, simulated: bool, rng: np.random.Generator) -> Tensor:
    """A simulated scan gets a new phase, and a measured one keeps its own under the new."""

    def moved(planes: Tensor) -> Tensor:
        flat = planes.flatten(0, 1)[None]
        return functional.grid_sample(flat, places[None], "bilinear", "reflection", False).view_as(
            planes
        )

    peak = torch.view_as_real(images).abs().amax(dim=(1, 2, 3, 4)).clamp_min(1e-30)
    images = images / peak.view(-1, 1, 1, 1)
    if simulated and images.shape[1] == 1:
        images = moved(images.abs())
        size = images
    else:
        images = torch.complex(moved(images.real), moved(images.imag))
        size = images.norm(dim=1, keepdim=True)
    gain = (size + 1e-3) ** (np.exp(rng.normal(0, _GAMMA)) - 1)
    gain *= size.norm() / (size * gain).norm().clamp_min(1e-30)  # a scanner's SNR stays as stated
    phase = smooth_phase(*images.shape[2:], rng)  # type: ignore[call-arg]
    return images * (gain * peak.view(-1, 1, 1, 1)) * torch.complex(phase.cos(), phase.sin())
