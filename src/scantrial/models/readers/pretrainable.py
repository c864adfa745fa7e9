"""Readers with a core that can first be pre-trained, on scans without labels."""

from collections.abc import Mapping
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.base.settings import Settings
from scantrial.data.measurement import Measurement
from scantrial.models.readers.base import LinearHeads, Reader, ReaderOptions, ReaderShape
from scantrial.networks.transformer import Encoder
from scantrial.recon.base import SelfSupervised


class Pretraining(Settings):
    """Self-supervised training, on the fit's training scans.

    Attributes:
        steps, batch_size, learning_rate: the length of the pre-training, and its optimiser's
            settings.
        acceleration: that of the Gaussian masks whose hidden lines it learns to fill in.
    """

    steps: int = Field(0, ge=0, le=10_000_000)
    batch_size: int = Field(2, ge=1, le=256)
    learning_rate: float = Field(2e-3, gt=0, le=1)
    acceleration: float = Field(4, ge=1)


class PretrainableSettings(ReaderOptions):
    """The table of a reader whose encoder can be pre-trained.

    Attributes:
        pretraining: self-supervised training on the fit's training scans, which arms share.
        frozen: whether the encoder stays as it was pre-trained.
    """

    pretraining: Pretraining = Pretraining()
    frozen: bool = False

    @model_validator(mode="after")
    def _is_trained_before_freezing(self) -> Self:
        if self.frozen and not self.pretraining.steps and self.weights in (None, "none"):
            raise ValueError("a frozen encoder needs pretraining.steps, or weights. Give one.")
        return self


class PretrainableReader(Reader):
    """Its heads may read the encoder's mean token alone, which a subclass gives in `summarise`.

    Attributes:
        centre, spread: (width,) standardise that token for the heads.
    """

    core: SelfSupervised
    centre: Tensor
    spread: Tensor

    def __init__(self, settings: PretrainableSettings, shape: ReaderShape) -> None:
        super().__init__(shape)
        self.frozen = settings.frozen
        self.only_heads_learn = False

    def add_heads(self, encoder: Encoder) -> None:
        """Make the heads that read the encoder's mean token."""
        self.heads = LinearHeads(encoder.width, self.shape.logits)
        self.register_buffer("centre", torch.zeros(encoder.width))
        self.register_buffer("spread", torch.ones(encoder.width))
        self.only_heads_learn = self.frozen and not self.shape.structures

    def summarise(self, measurement: Measurement) -> Tensor:
        """Return the encoder's mean token (batch, width)."""
        raise NotImplementedError

    def logits_of(self, summary: Tensor) -> Tensor:
        return self.heads((summary - self.centre) / self.spread) + self.prior_logits

    def load_pretrained(self, weights: Mapping[str, Tensor]) -> None:
        """Start from the core of a model, whether that reads with it or reconstructs."""
        shapes = {name: tensor.shape for name, tensor in self.core.state_dict().items()}
        for prefix in ("reader.core.", "reconstruction."):
            names = [name for name in weights if name.startswith(prefix)]
            core_weights = {name.removeprefix(prefix): weights[name] for name in names}
            if {name: tensor.shape for name, tensor in core_weights.items()} == shapes:
                self.core.load_state_dict(core_weights)
                return
        raise InputError("it holds no network of this kind and size. Match the two.")
