"""The k-space transformer as a reader: with a U-Net for its head, or with KMAE's heads.

Each contrast is filled in alone, with the same weights.
"""

import torch
from torch import Tensor, nn

from scantrial.data.measurement import Measurement
from scantrial.models.readers.base import Reader, ReaderOutput, ReaderShape
from scantrial.models.readers.cine_cascade import CascadeReader
from scantrial.models.readers.pretrainable import PretrainableReader, PretrainableSettings
from scantrial.networks.light_unet import LightUNet
from scantrial.physics.coils import root_sum_of_squares
from scantrial.recon.cine import CineLines
from scantrial.recon.transformer import KSpaceTransformer, TransformerForm


class TransformerReaderSettings(TransformerForm, PretrainableSettings):
    def build(self, shape: ReaderShape) -> Reader:
        core = KSpaceTransformer(self)
        core.encoder.requires_grad_(not self.frozen)
        if self.hybrid:
            return CascadeReader(self, shape, core, self.channels)
        return KMAE(self, shape, core)


class KMAE(PretrainableReader):
    """The logits come from the encoder's mean token.

    The paper's segmentation is a 1 x 1 convolution of the filled-in image's real part, or with
    several coils of its root sum of squares. That is only a threshold, and cannot find a grey wall
    between dark lung and bright blood. So `kmae` has a U-Net on the magnitudes in its place.
    """

    core: KSpaceTransformer

    def __init__(
        self, settings: TransformerReaderSettings, shape: ReaderShape, core: KSpaceTransformer
    ) -> None:
        super().__init__(settings, shape)
        self.core = core
        self.add_heads(self.core.encoder)
        self.outliner: nn.Module | None = None  # Stored models have weights of this name.
        sizes = shape.contrasts, 1 + shape.structures
        if shape.structures and settings.kind == "kmae":
            self.outliner = LightUNet(*sizes, channels=settings.channels, levels=3)
        elif shape.structures:
            self.outliner = nn.Conv2d(*sizes, kernel_size=1)

    def summarise(self, measurement: Measurement) -> Tensor:
        contrasts = CineLines.of_contrasts(measurement)
        return _mean_token([self.core.encode(lines) for lines in contrasts], contrasts)

    def forward(self, measurement: Measurement) -> ReaderOutput:
        contrasts = CineLines.of_contrasts(measurement)
        tokens, segmentation = [self.core.encode(lines) for lines in contrasts], None
        if self.outliner:
            planes = torch.stack(list(map(self._outliner_input, contrasts, tokens)), dim=2)
            pixels = self.outliner(planes.flatten(0, 1))
            pixels = pixels.outputs if isinstance(self.outliner, LightUNet) else pixels.float()
            segmentation = pixels.unflatten(0, planes.shape[:2])
        summary = _mean_token(tokens, contrasts)
        return ReaderOutput(self.logits_of(summary), lambda: summary, segmentation)

    def _outliner_input(self, lines: CineLines, tokens: Tensor) -> Tensor:
        """Return the filled-in images (batch, frames, rows, columns) of one contrast."""
        images = self.core.fill(lines, tokens).images
        if isinstance(self.outliner, LightUNet):
            return root_sum_of_squares(images)
        has_one_coil = ~lines.values[:, :, 1:].flatten(1).any(dim=1).view(-1, 1, 1, 1)
        return torch.where(has_one_coil, images[:, :, 0].real, root_sum_of_squares(images))


def _mean_token(tokens: list[Tensor], contrasts: list[CineLines]) -> Tensor:
    """Return (batch, width). Each coil counts by its power, and each contrast alike."""
    summaries = []
    for encoded, lines in zip(tokens, contrasts, strict=True):
        power = lines.mean.abs().square().sum(dim=(1, 3, 4))
        by_coil = encoded.float().mean(dim=1).unflatten(0, (*power.shape, -1)).mean(dim=2)
        weights = power / (power.sum(dim=1, keepdim=True) + 1e-12)
        summaries.append((by_coil * weights[..., None]).sum(dim=1))
    return torch.stack(summaries).mean(dim=0)
