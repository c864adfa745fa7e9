"""A network of the user's own as the reader.

A model's file only names the network. Its code comes from the program that registered it, or from
an installed package, so opening a model never runs code that came with it.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Literal

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from scantrial.base.errors import InputError
from scantrial.base.files import digest
from scantrial.data.measurement import Measurement
from scantrial.readers.base import Augment, Findings, Reader, ReaderOptions, Shape
from scantrial.readers.unet import magnitudes

Builder = Callable[[int, int], nn.Module]
ENTRY_POINTS = "scantrial.networks"
_REGISTERED: dict[str, Builder] = {}
_LAYOUT = 6


def register_network(name: str, build: Builder) -> None:
    """Let a study say `reader = { kind = "custom", network = NAME }`.

    `build(channels, logits)` makes an untrained module, which takes magnitude images (batch,
    channels, rows, columns), or with `input = "measurement"` a `Measurement`, to (batch, logits).
    """
    _REGISTERED[name] = build


def registered_networks() -> dict[str, Builder]:
    return dict(_REGISTERED)


class CustomSettings(ReaderOptions):
    """A network from `register_network`, or from a package's `scantrial.networks` entry points."""

    kind: Literal["custom"]
    network: str
    input: Literal["images", "measurement"] = "images"

    def build(self, shape: Shape) -> Reader:
        return CustomReader(self, shape)

    def check(self, shape: Shape, smallest: int) -> None:
        self._builder()
        if shape.structures:
            raise InputError('a custom network cannot outline. Use "unet", or outlines = false.')

    def module(self, shape: Shape) -> nn.Module:
        return self._builder()(shape.contrasts * shape.frames, shape.logits)

    def _builder(self) -> Builder:
        installed = (own.load() for own in entry_points(group=ENTRY_POINTS, name=self.network))
        if not (build := _REGISTERED.get(self.network) or next(installed, None)):
            raise InputError(
                f"the network {self.network!r:.60} is unknown. Call scantrial.register_network "
                "first, or install the package that provides it."
            )
        return build

    def fingerprint(self, shape: Shape, matrix: tuple[int, int]) -> str:
        """Return a name that changes with anything that the untrained network computes.

        No inspection of its code can follow every helper, argument and loaded weight. So it is run
        on fixed random samples, and its logits and gradients are named. The caller fixes the seed.
        """
        reader = CustomReader(self, shape)
        lines = torch.arange(matrix[1]) - matrix[1] // 2
        samples = torch.randn(shape.contrasts * shape.frames, 2, 1, *matrix, dtype=torch.complex64)
        first, *others = (Measurement(part, lines, matrix) for part in samples)
        probe = replace(first, others=tuple(others))
        tensors = [tensor.clone() for tensor in reader.state_dict().values()]
        with torch.no_grad():  # A last layer that starts at zero would hide all before it.
            for parameter in reader.parameters():
                parameter.add_(0.01 * torch.randn_like(parameter))
        tensors += [reader.eval()(probe), reader.train()(probe)]
        tensors[-1].sum().backward()
        tensors += [p.grad for p in reader.parameters() if p.grad is not None]
        content = save({str(n): t.detach().contiguous().clone() for n, t in enumerate(tensors)})
        return digest(repr(reader), hashlib.sha256(content).hexdigest())


class CustomReader(Reader):
    def __init__(self, settings: CustomSettings, shape: Shape) -> None:
        super().__init__(shape)
        self.network, self.of_images = settings.module(shape), settings.input == "images"

    def read(self, measurement: Measurement, augment: Augment | None = None) -> Findings:
        logits = self.network(magnitudes(measurement) if self.of_images else measurement)
        wanted = len(measurement.samples), len(self.prior_logits)
        if not isinstance(logits, Tensor) or logits.shape != wanted:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(f"The custom network gave {found}. It must give logits of {wanted}.")
        return Findings(logits.float() + self.prior_logits, lambda: _described(measurement))


def _described(measurement: Measurement) -> Tensor:
    """Coarse maps of brightness and of edges, since nothing is known of the network's insides."""
    images = magnitudes(measurement).mean(dim=1)
    maps = images, images.diff(dim=1).abs(), images.diff(dim=2).abs()
    pooled = [functional.adaptive_avg_pool2d(own, _LAYOUT).flatten(1) for own in maps]
    return torch.cat(pooled, dim=1)
