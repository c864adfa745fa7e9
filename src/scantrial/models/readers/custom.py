"""A network of the user's own as the reader.

A model's file only names the network. Its code comes from the program that registered it, or from
an installed package, so opening a model never runs code that came with it.
"""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from scantrial.base.errors import InputError
from scantrial.data.measurement import Measurement
from scantrial.models.readers.base import (
    Reader,
    ReaderOptions,
    ReaderOutput,
    ReaderShape,
    zero_filled_magnitudes,
)

Builder = Callable[[int, int], nn.Module]
ENTRY_POINTS = "scantrial.networks"
_REGISTERED: dict[str, Builder] = {}
_EMBEDDING_GRID = 6


def register_network(name: str, build: Builder) -> None:
    """Let a study say `reader = { kind = "custom", network = NAME }`.

    Args:
        name: what the study calls the network.
        build: `build(channels, outputs)` returns an untrained module. That takes magnitude images
            (batch, channels, rows, columns), or with `input = "measurement"` a `Measurement`, to
            logits (batch, outputs). If the study has a segmentation, it must give a map of each,
            (batch, outputs, rows, columns).

    Example:
        >>> def build(channels, outputs):
        ...     return nn.Sequential(nn.Conv2d(channels, outputs, 5), nn.AdaptiveMaxPool2d(1), nn.Flatten())
        >>> register_network("tiny", build)
    """  # noqa: E501
    _REGISTERED[name] = build


def registered_networks() -> dict[str, Builder]:
    return dict(_REGISTERED)


class CustomSettings(ReaderOptions):
    """A network from `register_network`, or from a package's `scantrial.networks` entry points.

    Attributes:
        kind: a network of your own, which scantrial trains.
        network: the name under which it is registered.
        input: whether it gets zero-filled magnitude images, or the samples.
    """

    kind: Literal["custom"]
    network: str
    input: Literal["images", "measurement"] = "images"

    def build(self, shape: ReaderShape) -> Reader:
        installed = (entry.load() for entry in entry_points(group=ENTRY_POINTS, name=self.network))
        if not (build := _REGISTERED.get(self.network) or next(installed, None)):
            raise InputError(
                f"the network {self.network!r:.60} is unknown. Call scantrial.register_network "
                "first, or install the package that provides it."
            )
        return CustomReader(build, self.input == "images", shape)


class CustomReader(Reader):
    def __init__(self, build: Builder, takes_images: bool, shape: ReaderShape) -> None:
        super().__init__(shape)
        self.takes_images = takes_images
        self.class_maps = shape.frames * (1 + shape.structures) if shape.structures else 0
        self.network = build(shape.contrasts * shape.frames, shape.logits + self.class_maps)

    def forward(self, measurement: Measurement) -> ReaderOutput:
        if self.takes_images:
            outputs = self.network(zero_filled_magnitudes(measurement))
        else:
            images = measurement.split()
            outputs = self.network(images[0] if len(images) == 1 else measurement)
        logit_count, segmentation = self.shape.logits, None
        expected = (len(measurement.samples), logit_count + self.class_maps)
        expected_shape = (*expected, *measurement.shape) if self.class_maps else expected
        if not isinstance(outputs, Tensor) or outputs.shape != expected_shape:
            actual = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise InputError(
                f"The custom network gave {actual}. It must give logits of {expected_shape}."
            )
        logits = outputs.float()
        if self.class_maps:
            segmentation = logits[:, logit_count:].unflatten(1, (self.shape.frames, -1))
            logits = logits[:, :logit_count].mean(dim=(2, 3))
        return ReaderOutput(logits + self.prior_logits, lambda: _embed(measurement), segmentation)


def _embed(measurement: Measurement) -> Tensor:
    """Return coarse maps of brightness and edges, as nothing is known of the network's insides."""
    images = zero_filled_magnitudes(measurement).mean(dim=1)
    maps = images, images.diff(dim=1).abs(), images.diff(dim=2).abs()
    pooled = [functional.adaptive_avg_pool2d(values, _EMBEDDING_GRID).flatten(1) for values in maps]
    return torch.cat(pooled, dim=1)
