"""A U-Net on zero-filled images, and the head that it shares with the k-space transformer."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from scantrial.data.measurement import Measurement
from scantrial.networks.light_unet import LightUNet
from scantrial.physics.coils import root_sum_of_squares
from scantrial.readers.base import (
    Augment,
    Findings,
    Heads,
    Reader,
    ReaderOptions,
    Shape,
    described,
)


class UNetSettings(ReaderOptions):
    kind: Literal["unet"]
    channels: int = Field(32, ge=2, le=256)

    def build(self, shape: Shape) -> Reader:
        return UNetReader(self, shape)

    def work(self, coils: int) -> float:
        return 0.1 * coils + 7e-4 * self.channels**2


class UNetHead(nn.Module):
    """Outlines each frame, and reads logits from its deepest features' extremes over time."""

    def __init__(self, inputs: int, channels: int, shape: Shape) -> None:
        super().__init__()
        self.frames, self.outlines = shape.frames, bool(shape.structures)
        self.unet = LightUNet(inputs, 1 + shape.structures, channels=channels, levels=3)
        self.heads = Heads(4 * self.unet.widths[-1], shape.logits)

    def forward(self, images: Tensor, prior: Tensor, memory: Tensor | None = None) -> Findings:
        """From (batch x frames, inputs, rows, columns)."""
        outputs, _, levels = self.unet(images, memory)
        by_frame, deepest = (-1, self.frames), levels[-1].float()
        pooled = torch.cat([deepest.mean((2, 3)), deepest.amax((2, 3))], 1).unflatten(0, by_frame)
        return Findings(
            self.heads(torch.cat([pooled.amax(dim=1), pooled.amin(dim=1)], dim=1)) + prior,
            lambda: described(*levels[:2]).unflatten(0, by_frame).mean(dim=1),
            outputs.unflatten(0, by_frame) if self.outlines else None,
        )


class UNetReader(Reader):
    """Each frame comes with the mean of the two beside it, and of all. Contrasts are channels."""

    def __init__(self, settings: UNetSettings, shape: Shape) -> None:
        super().__init__(shape)
        inputs = 3 if shape.frames > 1 else shape.contrasts
        self.head = UNetHead(inputs, settings.channels, shape)

    def read(self, measurement: Measurement, augment: Augment | None = None) -> Findings:
        images = magnitudes(measurement)
        if self.head.frames > 1:
            beside = (images.roll(1, 1) + images.roll(-1, 1)) / 2
            mean = images.mean(dim=1, keepdim=True).expand_as(images)
            images = torch.stack([images, beside, mean], dim=2).flatten(0, 1)
        return self.head(images, self.prior_logits)


def magnitudes(measurement: Measurement) -> Tensor:
    """(batch, parts, rows, columns) zero-filled, each with about unit power."""
    return torch.stack([root_sum_of_squares(own.zero_filled()) for own in measurement.parts], dim=1)
