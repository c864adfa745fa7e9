"""KMAE's baseline in the image: the same masked autoencoder, on square patches."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from scantrial.data.measurement import Measurement
from scantrial.device import to_device
from scantrial.models.readers.base import Reader, ReaderOutput, ReaderShape, zero_filled_magnitudes
from scantrial.models.readers.pretrainable import PretrainableReader, PretrainableSettings
from scantrial.networks.transformer import Decoder, Encoder
from scantrial.recon.base import SelfSupervised
from scantrial.recon.transformer import TransformerSize
from scantrial.recon.zero_filled import ZeroFilled


class ImageMaeSettings(TransformerSize, PretrainableSettings):
    """Pre-training shows it one patch in every `pretraining.acceleration`.

    Attributes:
        kind: a masked autoencoder on patches of the image.
        patch: the side of a patch, in pixels.
    """

    kind: Literal["image-mae"]
    patch: int = Field(8, ge=1, le=64)

    def build(self, shape: ReaderShape) -> Reader:
        return ImageMaeReader(self, shape)


class ImageMae(SelfSupervised):
    masks_its_input = True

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
        images = functional.pad(zero_filled_magnitudes(measurement), padding)[:, :, None]
        patches = functional.pixel_unshuffle(images, self.patch).movedim(2, -1)
        return patches.flatten(1, 3), torch.ones_like(patches[0, ..., 0]).nonzero().float()

    def assembled(self, tokens: Tensor, places: Tensor, shape: tuple[int, int]) -> Tensor:
        """(batch, frames, channels, rows, columns) from every patch's channels of pixels."""
        patches = tokens.unflatten(1, (places[-1] + 1).int().tolist()).movedim(-1, 2)
        return functional.pixel_shuffle(patches, self.patch)[..., : shape[0], : shape[1]]

    def images(self, measurement: Measurement) -> Tensor:
        tokens, places = self.tokens(measurement)
        images = self.assembled(self._restored(tokens, places), places, measurement.shape)[:, :, 0]
        zero_filled = ZeroFilled().images(measurement)
        return images.view_as(zero_filled) * zero_filled.square().mean((3, 4), keepdim=True).sqrt()

    def self_supervised_loss(self, measurement: Measurement, full: Measurement) -> Tensor:
        tokens, places = self.tokens(measurement)
        return functional.mse_loss(self._restored(tokens, places), tokens) / (1.001 - self.shown)

    def _restored(self, tokens: Tensor, places: Tensor) -> Tensor:
        order = to_device(torch.randperm(len(places)), places.device)
        seen, hidden = order.tensor_split(
            [min(round(self.shown * len(order)) or 1, len(order) - 1)]
        )
        encoded = self.encoder(tokens[:, seen], places[seen])
        return tokens.index_copy(1, hidden, self.decoder(encoded, places[seen], places[hidden]))


class ImageMaeReader(PretrainableReader):
    core: ImageMae

    def __init__(self, settings: ImageMaeSettings, shape: ReaderShape) -> None:
        super().__init__(settings, shape)
        self.core = ImageMae(settings)
        self.core.encoder.requires_grad_(not self.frozen)
        self.add_heads(self.core.encoder)
        pixels = (1 + shape.structures) * settings.patch**2
        self.outliner = nn.Linear(settings.width, pixels) if shape.structures else None

    def summarise(self, measurement: Measurement) -> Tensor:
        return self.core.encoder(*self.core.tokens(measurement)).float().mean(dim=1)

    def forward(self, measurement: Measurement) -> ReaderOutput:
        tokens, places = self.core.tokens(measurement)
        encoded, segmentation = self.core.encoder(tokens, places), None
        if self.outliner:
            pixels = self.outliner(self.core.decoder.decode_visible(encoded, places)).float()
            by_image = self.core.assembled(pixels, places, measurement.shape)
            segmentation = by_image.unflatten(1, (self.shape.contrasts, -1)).mean(dim=1)
        summary = encoded.float().mean(dim=1)
        return ReaderOutput(self.logits_of(summary), lambda: summary, segmentation)
