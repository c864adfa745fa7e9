"""A masked autoencoder (He et al. 2022), for lines of k-space and for patches of images alike."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    """Pre-norm attention, then an MLP four times as wide."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        """`tokens` (batch, count, width) attend to one another, or else to `context`."""
        normal = self.first(tokens)
        attended_to = normal if context is None else self.first(context)
        keys, values = self.key_value(attended_to).chunk(2, dim=2)
        parts = (
            own.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for own in (self.query(normal), keys, values)
        )
        attended = functional.scaled_dot_product_attention(*parts)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.second(tokens))


class Encoder(nn.Module):
    """Tokens (batch, count, features) to (batch, 1 + count, width), the class token first."""

    def __init__(self, features: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Linear(features, width)
        self.summary = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, places: Tensor) -> Tensor:
        """`places` (count, axes) says where each token lies."""
        tokens = self.embedding(tokens) + sine_cosine(places, self.width)
        summary = self.summary.expand(len(tokens), -1, -1)
        return self.norm(self.blocks(torch.cat([summary, tokens], dim=1)))


class Decoder(nn.Module):
    """Fills in the tokens that the encoder never saw.

    With `hints` features, each starts from a guess of its own and attends to the seen tokens
    alone. Without, all start from one learned token, and attend to one another too.
    """

    def __init__(self, features: int, width: int, layers: int, heads: int, hints: int = 0) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Linear(width, width)
        self.missing = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.hint = nn.Linear(hints, width, bias=False) if hints else None
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, features)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(
        self, encoded: Tensor, seen: Tensor, wanted: Tensor, hints: Tensor | None = None
    ) -> Tensor:
        """(batch, wanted, features) in float32, for places `seen` and `wanted` (count, axes)."""
        known = self._placed(encoded, seen)
        tokens = (self.missing + sine_cosine(wanted, self.width)).expand(len(known), -1, -1)
        if self.hint:
            tokens = tokens + self.hint(hints)
            for block in self.blocks:
                tokens = block(tokens, known)
        else:
            tokens = torch.cat([known, tokens], dim=1)
            for block in self.blocks[:-1]:
                tokens = block(tokens)
            # Nothing reads the seen tokens' last layer, so it is never computed.
            tokens = self.blocks[-1](tokens[:, known.shape[1] :], tokens)
        return self.head(self.norm(tokens)).float()

    def of_seen(self, encoded: Tensor, seen: Tensor) -> Tensor:
        """(batch, seen, width) the last layer's tokens, when none is missing."""
        return self.norm(nn.Sequential(*self.blocks)(self._placed(encoded, seen)))[:, 1:]

    def _placed(self, encoded: Tensor, seen: Tensor) -> Tensor:
        return self.embedding(encoded) + functional.pad(sine_cosine(seen, self.width), (0, 0, 1, 0))


def sine_cosine(places: Tensor, width: int) -> Tensor:
    """(count, width) fixed positions. Each of the axes of `places` gets an equal share."""
    waves = width // (2 * places.shape[1])
    rates = torch.exp(-math.log(1000) * torch.arange(waves, device=places.device) / waves)
    angles = (places[..., None] * rates).flatten(1)
    return functional.pad(
        torch.cat([angles.sin(), angles.cos()], 1), (0, width - 2 * angles.shape[1])
    )
