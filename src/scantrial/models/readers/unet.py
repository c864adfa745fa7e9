"""A U-Net on zero-filled images, and the head that it shares with the cine cascade."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from scantrial.data.measurement import Measurement
from scantrial.models.readers.base import (
    LinearHeads,
    Reader,
    ReaderOptions,
    ReaderOutput,
    ReaderShape,
    embed_early_maps,
    zero_filled_magnitudes,
)
from scantrial.networks.light_unet import LightUNet


class UNetSettings(ReaderOptions):
    """The U-Net reader's table.

    Attributes:
        kind: a U-Net on zero-filled magnitudes.
        channels: its width at the finest level.
    """

    kind: Literal["unet"]
    channels: int = Field(32, ge=2, le=256)

    def build(self, shape: ReaderShape) -> Reader:
        return UNetReader(self, shape)


class UNetHead(nn.Module):
    """Segments each frame, and reads logits from its deepest features' extremes over time."""

    def __init__(self, inputs: int, channels: int, shape: ReaderShape) -> None:
        super().__init__()
        self.frames, self.segments = shape.frames, bool(shape.structures)
        self.unet = LightUNet(inputs, 1 + shape.structures, channels=channels, levels=3)
        self.heads = LinearHeads(4 * self.unet.widths[-1], shape.logits)

    def forward(self, images: Tensor, prior: Tensor, memory: Tensor | None = None) -> ReaderOutput:
        """Read images (batch x frames, inputs, rows, columns)."""
        pixels, _, levels = self.unet(images, memory)
        by_frame, deepest = (-1, self.frames), levels[-1].float()
        pooled = torch.cat([deepest.mean((2, 3)), deepest.amax((2, 3))], 1).unflatten(0, by_frame)
        return ReaderOutput(
            self.heads(torch.cat([pooled.amax(dim=1), pooled.amin(dim=1)], dim=1)) + prior,
            lambda: embed_early_maps(*levels[:2]).unflatten(0, by_frame).mean(dim=1),
            pixels.unflatten(0, by_frame) if self.segments else None,
        )


class UNetReader(Reader):
    """Contrasts are channels. A cine's frame comes with its neighbours' mean and the beat's."""

    def __init__(self, settings: UNetSettings, shape: ReaderShape) -> None:
        super().__init__(shape)
        inputs = shape.contrasts * (3 if shape.frames > 1 else 1)
        self.head = UNetHead(inputs, settings.channels, shape)

    def forward(self, measurement: Measurement) -> ReaderOutput:
        images = zero_filled_magnitudes(measurement)
        if self.shape.frames > 1:
            frames = images.unflatten(1, (self.shape.contrasts, -1)).transpose(1, 2)
            neighbours = (frames.roll(1, 1) + frames.roll(-1, 1)) / 2
            mean = frames.mean(dim=1, keepdim=True).expand_as(frames)
            images = torch.cat([frames, neighbours, mean], dim=2).flatten(0, 1)
        return self.head(images, self.prior_logits)
