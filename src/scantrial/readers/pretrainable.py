"""Readers with a core that can first teach itself, from scans alone."""

from pathlib import Path
from typing import Self

import torch
from pydantic import Field, model_validator
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.base.settings import Settings
from scantrial.data.measurement import Measurement
from scantrial.networks.transformer import Encoder
from scantrial.readers.base import Heads, Reader, ReaderOptions, Shape
from scantrial.recon.base import SelfTaught


class Pretraining(Settings):
    """On the fit's training scans. Each step draws new Gaussian masks at this `acceleration`."""

    steps: int = Field(0, ge=0, le=10_000_000)
    batch_size: int = Field(2, ge=1, le=256)
    learning_rate: float = Field(2e-3, gt=0, le=1)
    acceleration: float = Field(4, ge=1)


class PretrainableSettings(ReaderOptions):
    pretraining: Pretraining = Pretraining()
    frozen: bool = False

    @model_validator(mode="after")
    def _taught_first(self) -> Self:
        if self.frozen and not self.pretraining.steps and self.weights in (None, "none"):
            raise ValueError("a frozen encoder needs pretraining.steps, or weights. Give one.")
        return self

    def check(self, shape: Shape, smallest: int) -> None:
        super().check(shape, smallest)
        if shape.contrasts > 1:
            raise InputError('a transformer reads one contrast. Give one, or use reader = "unet".')


class Pretrainable(Reader):
    """Its heads may read the encoder's mean token alone, which subclasses give as `summary`."""

    core: SelfTaught
    centre: Tensor
    spread: Tensor

    def __init__(self, settings: PretrainableSettings, shape: Shape) -> None:
        super().__init__(shape)
        self.frozen = settings.frozen
        self.only_heads_learn = False

    def read_from(self, encoder: Encoder, shape: Shape) -> None:
        """Make the heads that read the summary."""
        self.heads = Heads(encoder.width, shape.logits)
        self.register_buffer("centre", torch.zeros(encoder.width))
        self.register_buffer("spread", torch.ones(encoder.width))
        self.only_heads_learn = self.frozen and not shape.structures

    def summary(self, measurement: Measurement) -> Tensor:
        """(batch, width)."""
        raise NotImplementedError

    def logits_of(self, summary: Tensor) -> Tensor:
        return self.heads((summary - self.centre) / self.spread) + self.prior_logits

    def start_from(self, path: Path) -> None:
        """Start from the transformer of a model, whether that reads with it or reconstructs."""
        try:
            stored = load_file(path)
        except SafetensorError:
            raise InputError(f"{path} is not a model's weights. Give a model's folder.") from None
        wanted = self.core.state_dict()
        for prefix in ("core.", "reconstruction."):
            found = {
                n.removeprefix(prefix): own for n, own in stored.items() if n.startswith(prefix)
            }
            if {n: own.shape for n, own in found.items()} == {
                n: w.shape for n, w in wanted.items()
            }:
                self.core.load_state_dict(found)
                return
        raise InputError(f"{path} holds no transformer of this kind and size. Match the two.")
