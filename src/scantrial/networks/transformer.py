"""A masked autoencoder (He et al. 2022), for lines of k-space and for patches of images alike."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class TransformerBlock(nn.Module):
    """A pre-norm transformer block: attention, and then an MLP four times as wide.

    Args:
        width: The number of features in a token.
        heads: The number of attention heads, which must divide `width`.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        # These normalise the inputs of the attention and the MLP. Stored weights fix the names.
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        """Return the updated tokens, in the same shape.

        Args:
            tokens: (batch, tokens, width).
            context: (batch, other tokens, width) to attend to, in place of self-attention.
        """
        normalised = self.first(tokens)
        attended_to = normalised if context is None else self.first(context)
        keys, values = self.key_value(attended_to).chunk(2, dim=2)
        by_head = (
            projection.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query(normalised), keys, values)
        )
        attended = functional.scaled_dot_product_attention(*by_head)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.second(tokens))


class Encoder(nn.Module):
    """The transformer that encodes the visible tokens, together with a class token.

    Args:
        features: The number of values in an input token.
        width: The number of features in an encoded token.
        layers: The number of blocks.
        heads: The number of attention heads.
    """

    def __init__(self, features: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Linear(features, width)
        self.summary = nn.Parameter(0.02 * torch.randn(1, 1, width))  # the class token
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return (batch, 1 + tokens, width) encoded tokens, with the class token first.

        Args:
            tokens: (batch, tokens, features).
            positions: (tokens, axes) the coordinates of each token.
        """
        tokens = self.embedding(tokens) + sinusoidal_encoding(positions, self.width)
        class_token = self.summary.expand(len(tokens), -1, -1)
        return self.norm(self.blocks(torch.cat([class_token, tokens], dim=1)))


class Decoder(nn.Module):
    """The transformer that predicts the masked tokens, which the encoder never saw.

    Args:
        features: The number of values in a predicted token.
        width: The number of features in an encoded token.
        layers: The number of blocks.
        heads: The number of attention heads.
        hint_features: The number of values in an initial estimate of each masked token. With
            estimates, masked tokens attend only to the visible ones. Without, they all start from
            one learned token, and attend to one another too.
    """

    def __init__(
        self, features: int, width: int, layers: int, heads: int, hint_features: int = 0
    ) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Linear(width, width)
        self.missing = nn.Parameter(0.02 * torch.randn(1, 1, width))  # the mask token
        self.hint = nn.Linear(hint_features, width, bias=False) if hint_features else None
        self.blocks = nn.ModuleList(TransformerBlock(width, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, features)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(
        self,
        encoded: Tensor,
        visible_positions: Tensor,
        masked_positions: Tensor,
        hints: Tensor | None = None,
    ) -> Tensor:
        """Return the predictions (batch, masked tokens, features), in float32.

        Args:
            encoded: (batch, 1 + visible tokens, width) the encoder's output.
            visible_positions: (visible tokens, axes) the coordinates of the encoded tokens.
            masked_positions: (masked tokens, axes) the coordinates of the tokens to predict.
            hints: (batch, masked tokens, hint_features), if the decoder was built for them.
        """
        visible = self._embed(encoded, visible_positions)
        tokens = (self.missing + sinusoidal_encoding(masked_positions, self.width)).expand(
            len(visible), -1, -1
        )
        if self.hint:
            tokens = tokens + self.hint(hints)
            for block in self.blocks:
                tokens = block(tokens, visible)
        else:
            tokens = torch.cat([visible, tokens], dim=1)
            for block in self.blocks[:-1]:
                tokens = block(tokens)
            # Nothing reads the visible tokens' last layer, so it is never computed.
            tokens = self.blocks[-1](tokens[:, visible.shape[1] :], tokens)
        return self.head(self.norm(tokens)).float()

    def decode_visible(self, encoded: Tensor, visible_positions: Tensor) -> Tensor:
        """Return the last layer's features (batch, visible tokens, width), with no token masked.

        Args:
            encoded: (batch, 1 + visible tokens, width) the encoder's output.
            visible_positions: (visible tokens, axes) the coordinates of the encoded tokens.
        """
        tokens = self._embed(encoded, visible_positions)
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens)[:, 1:]

    def _embed(self, encoded: Tensor, visible_positions: Tensor) -> Tensor:
        # The class token comes first, and has no position.
        position_encoding = functional.pad(
            sinusoidal_encoding(visible_positions, self.width), (0, 0, 1, 0)
        )
        return self.embedding(encoded) + position_encoding


def sinusoidal_encoding(positions: Tensor, width: int) -> Tensor:
    """Return the fixed sinusoidal position encoding (tokens, width).

    Args:
        positions: (tokens, axes) coordinates. Each axis gets the same number of frequencies.
        width: The number of features. Any that are left over are zero.
    """
    num_frequencies = width // (2 * positions.shape[1])
    indices = torch.arange(num_frequencies, device=positions.device)
    frequencies = torch.exp(-math.log(1000) * indices / num_frequencies)
    angles = (positions[..., None] * frequencies).flatten(1)
    return functional.pad(
        torch.cat([angles.sin(), angles.cos()], 1), (0, width - 2 * angles.shape[1])
    )
