"""The k-space transformer as a reader: with a U-Net for its head, or with KMAE's heads."""

from functools import partial

import torch
from torch import Tensor, nn

from scantrial.data.measurement import Measurement
from scantrial.physics.coils import root_sum_of_squares
from scantrial.readers.base import Augment, Findings, Reader, Shape
from scantrial.readers.pretrainable import Pretrainable, PretrainableSettings
from scantrial.readers.unet import UNetHead
from scantrial.recon.cine import CineLines
from scantrial.recon.transformer import VIEWS, KSpaceTransformer, TransformerForm, coil_maps, views


class TransformerReaderSettings(TransformerForm, PretrainableSettings):
    def build(self, shape: Shape) -> Reader:
        return (HybridReader if self.hybrid else KMAE)(self, shape)

    def work(self, coils: int) -> float:
        return super().work(coils) + 7e-4 * self.channels**2 * self.hybrid


class _OfLines(Pretrainable):
    core: KSpaceTransformer

    def __init__(self, settings: TransformerReaderSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.core = KSpaceTransformer(settings)
        self.core.encoder.requires_grad_(not self.frozen)


class HybridReader(_OfLines):
    """It goes on learning to fill in k-space while it learns its targets."""

    def __init__(self, settings: TransformerReaderSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.head = UNetHead(VIEWS, settings.channels, shape)

    def read(self, measurement: Measurement, augment: Augment | None = None) -> Findings:
        filled = self.core.fill(CineLines.of(measurement))
        images = views(filled.images, filled.change, coil_maps(filled.images))
        found: Findings = self.head(images, self.prior_logits, filled.memory)
        return found._replace(error=partial(self.core.error, filled))


class KMAE(_OfLines):
    """Logits from the encoder's mean token. Outlines from a 1 x 1 convolution of the filled-in
    image's real part, or with several coils of its root sum of squares."""

    def __init__(self, settings: TransformerReaderSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.read_from(self.core.encoder, shape)
        self.outliner = nn.Conv2d(1, 1 + shape.structures, 1) if shape.structures else None

    def summary(self, measurement: Measurement) -> Tensor:
        lines = CineLines.of(measurement)
        return _pooled(self.core.encode(lines), lines)

    def read(self, measurement: Measurement, augment: Augment | None = None) -> Findings:
        lines = CineLines.of(measurement)
        encoded, outlines = self.core.encode(lines), None
        if self.outliner:
            images = self.core.fill(lines, encoded).images
            alone = ~measurement.samples[:, 1:].flatten(1).any(dim=1).view(-1, 1, 1, 1)
            planes = torch.where(alone, images[:, :, 0].real, root_sum_of_squares(images))
            outlines = self.outliner(planes.flatten(0, 1)[:, None]).float()
            outlines = outlines.unflatten(0, planes.shape[:2])
        summary = _pooled(encoded, lines)
        return Findings(self.logits_of(summary), lambda: summary, outlines)


def _pooled(encoded: Tensor, lines: CineLines) -> Tensor:
    """The mean token, with each coil counting by its power."""
    power = lines.mean.abs().square().sum(dim=(1, 3, 4))
    means = encoded.float().mean(dim=1).unflatten(0, (*power.shape, -1)).mean(dim=2)
    return (means * power[..., None]).sum(dim=1) / (power.sum(dim=1, keepdim=True) + 1e-12)
