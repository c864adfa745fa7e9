"""What all readers share."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from scantrial.base.errors import InputError
from scantrial.base.settings import Settings
from scantrial.data.measurement import Measurement

Augment = Callable[[Tensor], Tensor]  # of images (batch, channels, rows, columns)
_LAYOUT = 4


class Shape(NamedTuple):
    """What a reader gives (logits, and structures to outline) and gets (contrasts, or frames)."""

    logits: int
    structures: int = 0
    contrasts: int = 1
    frames: int = 1


class Findings(NamedTuple):
    """A batch as a reader read it.

    Attributes:
        logits: (batch, logits).
        description: gives (batch, channels), for `Familiarity`.
        outlines: logits (batch, frames, background and structures, rows, columns).
        error: gives a loss of the reader's own, from the same slices fully sampled.
    """

    logits: Tensor
    description: Callable[[], Tensor]
    outlines: Tensor | None = None
    error: Callable[[Measurement], Tensor] | None = None


class Reader(nn.Module):
    """A Measurement to findings. Subclasses supply `read`.

    With `context`, the measurement holds each slice among its neighbours, as `with_neighbours`
    lists them.
    """

    context = 0
    prior_logits: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.register_buffer("prior_logits", torch.zeros(shape.logits))

    def read(self, measurement: Measurement, augment: Augment | None = None) -> Findings:
        raise NotImplementedError

    def forward(self, measurement: Measurement, augment: Augment | None = None) -> Tensor:
        """The logits alone."""
        return self.read(measurement, augment).logits

    def start_from(self, path: Path) -> None:
        """Take the weights that `ReaderOptions.weights` names."""
        raise InputError("this reader cannot start from weights. Leave them out.")

    def fold(self) -> None:
        """Make it faster, at the cost of its learning any more."""


class ReaderOptions(Settings):
    """Where `weights` is None, a study works it out."""

    # Whether training varies the images that it reads. If not, it varies scans before sampling.
    varies_images: ClassVar[bool] = False

    weights: str | None = Field(None, min_length=1)

    @field_validator("weights", mode="before")
    @classmethod
    def _any_case(cls, given: object) -> object:
        named = isinstance(given, str) and given.lower() in ("imagenet", "none")
        return str(given).lower() if named else given

    def build(self, shape: Shape) -> Reader:
        raise NotImplementedError

    def check(self, shape: Shape, smallest: int) -> None:
        """Refuse a shape that it cannot take, or a matrix whose `smallest` side is too short."""
        if smallest < 8:
            raise InputError(f"a matrix of {smallest} is under 8 pixels. Give a larger one.")

    def work(self, coils: int) -> float:
        """The time to train on a pixel, relative to a plain ResNet's."""
        return 1


class Heads(nn.Module):
    """Features (batch, features) to logits, which start near zero."""

    def __init__(self, features: int, logits: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(logits, features) * 0.05 / features**0.5)
        self.bias = nn.Parameter(torch.zeros(logits))

    def forward(self, features: Tensor) -> Tensor:
        # In bfloat16, logits would take so few values that scores would tie.
        with torch.autocast(features.device.type, enabled=False):
            return nn.functional.linear(features.float(), self.weight, self.bias)


def described(first: Tensor, second: Tensor) -> Tensor:
    """(batch, channels) from the maps of a network's first two stages: every channel's mean, and
    a coarse map of where the first is active."""
    layout = nn.functional.adaptive_avg_pool2d(first.float().mean(1), _LAYOUT).flatten(1)
    return torch.cat([first.float().mean((2, 3)), layout, second.float().mean((2, 3))], dim=1)
