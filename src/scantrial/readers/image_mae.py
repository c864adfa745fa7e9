"""KMAE's baseline in the image: the same masked autoencoder, on square patches."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from scantrial.data.measurement import Measurement
from scantrial.networks.transformer import Decoder, Encoder
from scantrial.physics.transfer import sent
from scantrial.readers.base import Augment, Findings, Reader, Shape
from scantrial.readers.pretrainable import Pretrainable, PretrainableSettings
from scantrial.readers.unet import magnitudes
from scantrial.recon.base import SelfTaught
from scantrial.recon.transformer import TransformerSize
from scantrial.recon.zero_filled import ZeroFilled


class ImageMaeSettings(TransformerSize, PretrainableSettings):
    """Pre-training shows it one patch in every `pretraining.acceleration`."""

    kind: Literal["image-mae"]
    patch: int = Field(8, ge=1, le=64)

    def build(self, shape: Shape) -> Reader:
        return ImageMaeReader(self, shape)

    def work(self, coils: int) -> float:
        return (
            0.1 * coils
            + 3e-4 * (self.layers + self.decoder_layers) * (self.width / self.patch) ** 2
        )


class ImageMae(SelfTaught):
    hides_itself = True

    def __init__(self, settings: ImageMaeSettings) -> None:
        super().__init__()
        self.patch, self.shown = settings.patch, 1 / settings.pretraining.acceleration
        width, heads = settings.width, settings.heads
        self.encoder = Encoder(self.patch**2, width, settings.layers, heads)
        self.decoder = Decoder(self.patch**2, width, settings.decoder_layers, heads)

    def tokens(self, measurement: Measurement) -> tuple[Tensor, Tensor]:
        """(batch, patches, pixels), and the patches' places (patches, frame row and column)."""
        rows, columns = measurement.shape
        padding = (0, -columns % self.patch, 0, -rows % self.patch)
        images = functional.pad(magnitudes(measurement), padding)[:, :, None]
        patches = functional.pixel_unshuffle(images, self.patch).movedim(2, -1)
        return patches.flatten(1, 3), torch.ones_like(patches[0, ..., 0]).nonzero().float()

    def assembled(self, tokens: Tensor, places: Tensor, shape: tuple[int, int]) -> Tensor:
        """(batch, frames, channels, rows, columns) from every patch's channels of pixels."""
        patches = tokens.unflatten(1, (places[-1] + 1).int().tolist()).movedim(-1, 2)
        return functional.pixel_shuffle(patches, self.patch)[..., : shape[0], : shape[1]]

    def frames(self, measurement: Measurement) -> Tensor:
        tokens, places = self.tokens(measurement)
        images = self.assembled(self._restored(tokens, places), places, measurement.shape)[:, :, 0]
        power = ZeroFilled().frames(measurement).square().mean(dim=(2, 3), keepdim=True)
        return images * power.sqrt()

    def self_loss(self, measured: Measurement, full: Measurement) -> Tensor:
        tokens, places = self.tokens(measured)
        return functional.mse_loss(self._restored(tokens, places), tokens) / (1.001 - self.shown)

    def _restored(self, tokens: Tensor, places: Tensor) -> Tensor:
        order = sent(torch.randperm(len(places)), places.device)
        seen, hidden = order.tensor_split(
            [min(round(self.shown * len(order)) or 1, len(order) - 1)]
        )
        encoded = self.encoder(tokens[:, seen], places[seen])
        return tokens.index_copy(1, hidden, self.decoder(encoded, places[seen], places[hidden]))


class ImageMaeReader(Pretrainable):
    core: ImageMae

    def __init__(self, settings: ImageMaeSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.core = ImageMae(settings)
        self.core.encoder.requires_grad_(not self.frozen)
        self.read_from(self.core.encoder, shape)
        pixels = (1 + shape.structures) * settings.patch**2
        self.outliner = nn.Linear(settings.width, pixels) if shape.structures else None

    def summary(self, measurement: Measurement) -> Tensor:
        return self.core.encoder(*self.core.tokens(measurement)).float().mean(dim=1)

    def read(self, measurement: Measurement, augment: Augment | None = None) -> Findings:
        tokens, places = self.core.tokens(measurement)
        encoded, outlines = self.core.encoder(tokens, places), None
        if self.outliner:
            pixels = self.outliner(self.core.decoder.of_seen(encoded, places)).float()
            outlines = self.core.assembled(pixels, places, measurement.shape)
        summary = encoded.float().mean(dim=1)
        return Findings(self.logits_of(summary), lambda: summary, outlines)
