"""Changes to a zero-filled image that leave its findings alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from scantrial.learning import sharing
from scantrial.physics.transfer import sent


@dataclass(frozen=True)
class Augmentation:
    """Mirror, shift and vary the contrast of images (batch, channels, rows, columns).

    Shifting, and mirroring with conjugation, move no signal between lines. The result is thus what
    the same mask would have measured of a moved or mirrored patient.
    """

    rng: np.random.Generator
    flip: bool

    def __call__(self, images: Tensor) -> Tensor:
        def each(values: np.ndarray) -> Tensor:
            own = values[sharing.own(batch)].astype(np.float32)
            return sent(own, images.device).view(-1, 1, 1, 1)

        batch = sharing.whole(len(images))
        if self.flip:
            mirrored = each(self.rng.random(batch)) < 0.5
            images = torch.where(mirrored, images.flip(-1).conj(), images)
        reach = np.array(images.shape[-2:]) // 16
        images = images.roll(self.rng.integers(-reach, reach + 1).tolist(), (-2, -1))
        if images.is_complex():
            return images * torch.exp(1j * each(self.rng.uniform(-np.pi, np.pi, batch)))
        if images.requires_grad:  # a power under 1 has no slope at 0
            images = images.clamp_min(1e-6)
        return images ** each(np.exp(self.rng.normal(0, 0.2, batch)))
