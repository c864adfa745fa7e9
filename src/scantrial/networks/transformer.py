"""A masked autoencoder (He et al. 2022), for lines of k-space and for patches of images alike."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

# Under a distance bias, attention knows the positions already. At full strength their encoding
# would drown the values that a token is to take from its neighbours.
_FAINT_POSITIONS = 0.1
_CLASS_TOKEN_BIAS = -5.0  # about that of a token a few frames away
_MIN_PLAIN_WEIGHTS, _MAX_PLAIN_WEIGHTS = 2**23, 2**27  # The most are 268 MB in each layer.


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return softmax(Q K^T / sqrt(features) + bias) V, for (batch, heads, tokens, features).

    On a CPU in bfloat16, plain products of one head at a time are twice as fast as the fused
    kernel. They keep every weight for the gradient, so they serve only up to a limit of memory.
    """
    weight_count = queries.shape[:3].numel() * keys.shape[2]
    is_plain_faster = queries.is_cpu and queries.dtype == torch.bfloat16 and bias is None
    if not (is_plain_faster and _MIN_PLAIN_WEIGHTS <= weight_count <= _MAX_PLAIN_WEIGHTS):
        return functional.scaled_dot_product_attention(queries, keys, values, bias)
    scaled = queries * queries.shape[3] ** -0.5
    heads = zip(scaled.unbind(1), keys.unbind(1), values.unbind(1), strict=True)
    return torch.stack([(query @ key.mT).softmax(-1) @ value for query, key, value in heads], 1)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block: attention, and then an MLP four times as wide.

    Args:
        width: The number of features in a token.
        heads: The number of attention heads, which must divide `width`.
        norm: What normalises a token, given the width.
    """

    def __init__(self, width: int, heads: int, norm: type[nn.Module] = nn.LayerNorm) -> None:
        super().__init__()
        self.heads = heads
        # These normalise the inputs of the attention and the MLP. Stored weights fix the names.
        self.first, self.second = norm(width), norm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(
        self, tokens: Tensor, context: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Return the updated tokens, in the same shape.

        Args:
            tokens: (batch, tokens, width).
            context: (batch, other tokens, width) to attend to, in place of self-attention.
            bias: (1, heads, tokens, tokens attended to), which is added to the attention's logits.
        """
        normalised = self.first(tokens)
        attended_to = normalised if context is None else self.first(context)
        keys, values = self.key_value(attended_to).chunk(2, dim=2)
        queries, keys, values = (
            projection.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query(normalised), keys, values)
        )
        attended = attend(queries, keys, values, bias)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.second(tokens))


class DistanceBias(nn.Module):
    """Makes attention fall with distance, so that a new network starts by mixing neighbours.

    Args:
        slopes: (heads, axes) how much a head's logit falls with each unit of distance.
        periods: (axes,) the length after which each axis repeats, or infinity.
    """

    slopes: Tensor
    periods: Tensor

    def __init__(self, slopes: Tensor, periods: Tensor) -> None:
        super().__init__()
        self.register_buffer("slopes", slopes)
        self.register_buffer("periods", periods)

    def forward(self, positions: Tensor, visible_positions: Tensor) -> Tensor:
        """Return (1, heads, tokens, 1 + visible tokens), for positions of (tokens, axes)."""
        distances = (positions[:, None] - visible_positions).abs()
        distances = torch.minimum(distances, self.periods - distances)
        bias = -(self.slopes @ distances.flatten(0, 1).T).unflatten(1, distances.shape[:2])
        return functional.pad(bias, (1, 0), value=_CLASS_TOKEN_BIAS)[None]


class Encoder(nn.Module):
    """The transformer that encodes the visible tokens, together with a class token.

    Args:
        features: The number of values in an input token.
        width: The number of features in an encoded token.
        layers: The number of blocks.
        heads: The number of attention heads.
        distance_bias: What makes attention favour nearby tokens, if anything does.
    """

    def __init__(
        self,
        features: int,
        width: int,
        layers: int,
        heads: int,
        distance_bias: DistanceBias | None = None,
    ) -> None:
        super().__init__()
        self.width, self.distance_bias = width, distance_bias
        self.embedding = nn.Linear(features, width)
        self.summary = nn.Parameter(0.02 * torch.randn(1, 1, width))  # the class token
        norm = _choose_norm(distance_bias)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads, norm) for _ in range(layers))
        self.norm = norm(width)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return (batch, 1 + tokens, width) encoded tokens, with the class token first.

        Args:
            tokens: (batch, tokens, features).
            positions: (tokens, axes) the coordinates of each token.
        """
        encoding, bias = sinusoidal_encoding(positions, self.width), None
        if self.distance_bias:
            encoding = _FAINT_POSITIONS * encoding
            # The class token attends to all alike.
            bias = functional.pad(self.distance_bias(positions, positions), (0, 0, 1, 0))
        class_token = self.summary.expand(len(tokens), -1, -1)
        tokens = torch.cat([class_token, self.embedding(tokens) + encoding], dim=1)
        for block in self.blocks:
            tokens = block(tokens, bias=bias)
        return self.norm(tokens)


class Decoder(nn.Module):
    """The transformer that predicts the masked tokens, which the encoder never saw.

    Args:
        features: The number of values in a predicted token.
        width: The number of features in an encoded token.
        layers: The number of blocks.
        heads: The number of attention heads.
        hint_features: The number of values in an initial estimate of each masked token.
        distance_bias: What makes attention favour nearby tokens. With that or with estimates,
            masked tokens attend only to the visible ones. Otherwise they attend to one another too.
    """

    def __init__(
        self,
        features: int,
        width: int,
        layers: int,
        heads: int,
        hint_features: int = 0,
        distance_bias: DistanceBias | None = None,
    ) -> None:
        super().__init__()
        self.width, self.distance_bias = width, distance_bias
        self.embedding = nn.Linear(width, width)
        self.missing = nn.Parameter(0.02 * torch.randn(1, 1, width))  # the mask token
        self.hint = nn.Linear(hint_features, width, bias=False) if hint_features else None
        norm = _choose_norm(distance_bias)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads, norm) for _ in range(layers))
        self.norm, self.head = norm(width), nn.Linear(width, features)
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
        tokens = (self.missing + self._encode(masked_positions)).expand(len(visible), -1, -1)
        if self.hint or self.distance_bias:
            tokens = tokens + self.hint(hints) if self.hint else tokens
            bias = self.distance_bias and self.distance_bias(masked_positions, visible_positions)
            for block in self.blocks:
                tokens = block(tokens, visible, bias)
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
        position_encoding = functional.pad(self._encode(visible_positions), (0, 0, 1, 0))
        return self.embedding(encoded) + position_encoding

    def _encode(self, positions: Tensor) -> Tensor:
        strength = _FAINT_POSITIONS if self.distance_bias else 1
        return strength * sinusoidal_encoding(positions, self.width)


def _choose_norm(distance_bias: DistanceBias | None) -> type[nn.Module]:
    """A network that mixes its neighbours' values needs their size, which a norm would discard."""
    return nn.Identity if distance_bias else nn.LayerNorm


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
