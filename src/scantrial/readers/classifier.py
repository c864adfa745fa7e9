"""Readers that are a backbone, with one head for each logit. They do not outline."""

import operator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from scantrial.base.errors import InputError, suggest
from scantrial.data.measurement import Measurement
from scantrial.networks import LAYOUTS
from scantrial.networks.pretrained import load_weights
from scantrial.readers.base import Augment, Findings, Reader, ReaderOptions, Shape, described

Width = Annotated[int, Field(ge=1, le=4096)]


class NetworkSettings(ReaderOptions):
    """Where `downsample` is None, a study works it out."""

    varies_images = True

    backbone: str = "resnet14"
    downsample: int | None = Field(None, ge=1, le=8)
    hidden: Literal[0] | Width | Annotated[tuple[Width, ...], Field(max_length=8)] = 0
    context: int = Field(0, ge=0, le=4, exclude_if=operator.not_)

    @field_validator("backbone")
    @classmethod
    def _known(cls, name: str) -> str:
        if name.lower() not in LAYOUTS:
            raise ValueError(f"unknown backbone '{name}'. {suggest(name, LAYOUTS)}")
        return name.lower()

    def check(self, shape: Shape, smallest: int) -> None:
        if smallest // (self.downsample or 1) < 8:
            raise InputError(f"a matrix of {smallest} leaves under 8 pixels. Downsample less.")
        if shape.structures:
            raise InputError(
                'this reader cannot outline. Use "unet" or "kspace-transformer", or give the arm '
                "outlines = false."
            )

    def work(self, coils: int) -> float:
        return 1 / (self.downsample or 1) ** 2


class Classifier(Reader):
    """Subclasses supply `images`, with so many `channels` for each contrast or frame."""

    def __init__(self, settings: NetworkSettings, shape: Shape, channels: int = 1) -> None:
        super().__init__(shape)
        self.downsample, self.context = settings.downsample or 1, settings.context
        channels *= shape.contrasts * shape.frames * (1 + self.context)
        self.backbone = LAYOUTS[settings.backbone].build(channels)
        self.heads = nn.ModuleList(
            _head(self.backbone.features, settings.hidden) for _ in range(shape.logits)
        )

    def images(self, measurement: Measurement) -> Tensor:
        """Magnitudes (slices, channels, rows, columns) of one contrast or frame."""
        raise NotImplementedError

    def features(self, measurement: Measurement, augment: Augment | None) -> Tensor:
        """(batch, features) from the backbone."""
        images = torch.cat([self.images(own) for own in measurement.parts], dim=1)
        if self.context:  # above and below are averaged, so the stack may run either way
            stacks = images.unflatten(0, (-1, 2 * self.context + 1))
            images = ((stacks + stacks.flip(1)) / 2)[:, self.context :].flatten(1, 2)
        return self.backbone(standardise(augment(images) if augment else images))

    def forward(self, measurement: Measurement, augment: Augment | None = None) -> Tensor:
        features = self.features(measurement, augment)
        # In bfloat16, logits would take so few values that scores would tie.
        with torch.autocast(features.device.type, enabled=False):
            return torch.cat([head(features) for head in self.heads], dim=1) + self.prior_logits

    def read(self, measurement: Measurement, augment: Augment | None = None) -> Findings:
        early: list[Tensor] = []
        hooks = [
            stage.register_forward_hook(lambda _, __, maps: early.append(maps))
            for stage in self.backbone.stages[:2]
        ]
        try:
            return Findings(self(measurement, augment), lambda: described(*early))
        finally:
            for hook in hooks:
                hook.remove()

    def start_from(self, path: Path) -> None:
        load_weights(self.backbone, path)

    def fold(self) -> None:
        self.backbone = self.backbone.folded()


def _head(features: int, hidden: int | tuple[int, ...]) -> nn.Module:
    """A list of hidden layers has dropout after each."""
    widths = [features, *(hidden if isinstance(hidden, tuple) else filter(None, [hidden]))]
    last = nn.Linear(widths[-1], 1)
    with torch.no_grad():  # start near the prior
        last.weight.mul_(0.1)
        last.bias.zero_()
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        layers += [nn.Dropout(0.5)] if isinstance(hidden, tuple) else []
    return nn.Sequential(*layers, last) if layers else last


def standardise(images: Tensor) -> Tensor:
    """Zero mean and unit variance in each channel of each image."""
    centred = images.float() - images.float().mean((2, 3), keepdim=True)
    return centred * (centred.square().mean((2, 3), keepdim=True) + 1e-6).rsqrt()
