"""Readers that are a backbone with a head for each logit, and a light decoder if they segment."""

import operator
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Literal

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from scantrial.base.errors import InputError, suggest
from scantrial.data.measurement import Measurement
from scantrial.device import full_precision
from scantrial.models.readers.base import (
    MIN_PIXELS,
    Reader,
    ReaderOptions,
    ReaderOutput,
    ReaderShape,
    embed_early_maps,
)
from scantrial.networks import LAYOUTS
from scantrial.networks.backbone import pool_features
from scantrial.networks.layers import PyramidDecoder, RandomGamma
from scantrial.networks.pretrained import load_weights

Width = Annotated[int, Field(ge=1, le=4096)]


class BackboneSettings(ReaderOptions):
    """A reader that is built on one of the backbones.

    Attributes:
        backbone: the network that finds features. `resnet14` is ResNet-18's first three stages.
    """

    trains_with_warps = False

    backbone: str = "resnet14"

    @field_validator("backbone")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name.lower() not in LAYOUTS:
            raise ValueError(f"unknown backbone '{name}'. {suggest(name, LAYOUTS)}")
        return name.lower()


class ClassifierSettings(BackboneSettings):
    """The keys that every classifier has.

    Attributes:
        downsample: pixels are made so many times as wide before the backbone. By default it is 2
            for a coarse sampling on a matrix of 192 or more with no reconstruction, and otherwise
            1.
        hidden: the width of a hidden layer in each head, or a list of widths. Dropout of 0.5
            follows each.
        context: the neighbouring slices on each side that are read with a slice. The two at each
            distance are averaged, so a stack may run either way.
    """

    downsample: int | None = Field(None, ge=1, le=8)
    hidden: Literal[0] | Width | Annotated[tuple[Width, ...], Field(max_length=8)] = 0
    context: int = Field(0, ge=0, le=4, exclude_if=operator.not_)

    def check(self, shape: ReaderShape, matrix: tuple[int, int]) -> None:
        if min(matrix) // (self.downsample or 1) < MIN_PIXELS:
            raise InputError(
                f"a matrix of {min(matrix)} leaves under {MIN_PIXELS} pixels. Downsample less."
            )


class Classifier(Reader):
    """A subclass supplies `images`, with `channels` channels for each contrast and frame."""

    def __init__(self, settings: ClassifierSettings, shape: ReaderShape, channels: int = 1) -> None:
        super().__init__(shape)
        self.downsample, self.context = settings.downsample or 1, settings.context
        channels *= shape.contrasts * shape.frames * (1 + self.context)
        self.random_gamma = RandomGamma()
        self.backbone = LAYOUTS[settings.backbone].build(channels)
        self.heads = nn.ModuleList(
            _build_head(self.backbone.features, settings.hidden) for _ in range(shape.logits)
        )
        self.decoder = self._build_decoder() if shape.structures else None

    def images(self, measurement: Measurement) -> Tensor:
        """Return magnitudes (slices, channels, rows, columns) of one contrast and frame."""
        raise NotImplementedError

    def stage_maps(self, measurement: Measurement) -> list[Tensor]:
        """Return the feature maps (batch, channels, rows, columns) of each backbone stage."""
        images = torch.cat([self.images(image) for image in measurement.split()], dim=1)
        if self.context:  # The slices above and below are averaged, so a stack may run either way.
            stacks = images.unflatten(0, (-1, 2 * self.context + 1))
            images = ((stacks + stacks.flip(1)) / 2)[:, self.context :].flatten(1, 2)
        return self.backbone.stage_maps(standardise(self.random_gamma(images)))

    def forward(self, measurement: Measurement) -> ReaderOutput:
        stage_maps = self.stage_maps(measurement)
        features = pool_features(stage_maps[-1])
        with full_precision(features.device):
            logits = torch.cat([features[:, :0], *(head(features) for head in self.heads)], dim=1)
        segmentation = None
        if self.decoder:
            pixels = self.decoder(stage_maps, measurement.shape)
            segmentation = pixels.unflatten(1, (self.shape.frames, -1))
        return ReaderOutput(
            logits + self.prior_logits, lambda: embed_early_maps(*stage_maps[:2]), segmentation
        )

    def load_pretrained(self, weights: Mapping[str, Tensor]) -> None:
        load_weights(self.backbone, weights)

    def fold_batch_norms(self) -> None:
        self.backbone = self.backbone.fuse_batch_norm()

    def _build_decoder(self) -> PyramidDecoder:
        outputs = self.shape.frames * (1 + self.shape.structures)
        return PyramidDecoder(self.backbone.stage_channels(), outputs)


def _build_head(features: int, hidden: int | tuple[int, ...]) -> nn.Module:
    """Return the layers for one logit. A list of hidden layers has dropout after each."""
    widths = [features, *(hidden if isinstance(hidden, tuple) else filter(None, [hidden]))]
    last = nn.Linear(widths[-1], 1)
    with torch.no_grad():  # The logit starts near the prior.
        last.weight.mul_(0.1)
        last.bias.zero_()
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        if isinstance(hidden, tuple):
            layers.append(nn.Dropout(0.5))
    return nn.Sequential(*layers, last) if layers else last


def standardise(images: Tensor, like: Tensor | None = None) -> Tensor:
    """Give each channel of each image (batch, channels, rows, columns) mean 0 and variance 1.

    Args:
        like: the whole images that these are patches of, whose mean and variance are then used.
    """
    whole = (images if like is None else like).float()
    mean = whole.mean((2, 3), keepdim=True)
    variance = (whole - mean).square().mean((2, 3), keepdim=True)
    return (images.float() - mean) * (variance + 1e-6).rsqrt()
