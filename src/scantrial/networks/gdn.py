"""Small networks with generalised divisive normalisation (GDN), which score image quality."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_DETAIL_GAIN = 12.0


def output_to_db(output: Tensor) -> Tensor:
    """Convert a network's output to a score in dB, so that an untrained network scores near 20.

    Args:
        output: (batch,) from `GdnNetwork` or `Meon`.
    """
    return 20 + 10 * output


class Gdn(nn.Module):
    """Generalised divisive normalisation (Ballé 2016): x_i / sqrt(beta_i + sum_j gamma_ij x_j^2).

    The parameters are square roots, which keeps beta positive and gamma non-negative. Beta starts
    at 1, and gamma at 0.1 I.

    Args:
        channels: The number of channels in x, which is (batch, channels, rows, columns).
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.root_beta = nn.Parameter(torch.ones(channels))
        # A root of exactly 0 would have no gradient.
        self.root_gamma = nn.Parameter((0.1 * torch.eye(channels) + 1e-5).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        gamma, beta = self.root_gamma.square()[:, :, None, None], self.root_beta.square() + 1e-6
        return x * functional.conv2d(x * x, gamma, beta).rsqrt()


class _DetailConv2d(nn.Conv2d):
    """A first convolution that amplifies fine detail, since noise is a few percent of signal."""

    def forward(self, x: Tensor) -> Tensor:
        mean = self.weight.mean(dim=(2, 3), keepdim=True)
        weight = _DETAIL_GAIN * (self.weight - mean) + mean
        return self._conv_forward(
            x, weight.contiguous(memory_format=torch.channels_last), self.bias
        )


def _build_trunk(*layers: tuple[int, int, int]) -> nn.Sequential:
    """Stack convolutions of (channels, kernel size, stride), each with GDN, and pool between."""
    trunk = nn.Sequential()
    in_channels = 1
    for index, (channels, kernel_size, stride) in enumerate(layers):
        if index > 0:
            trunk.append(nn.MaxPool2d(2, ceil_mode=True))
        convolution = nn.Conv2d if index > 0 else _DetailConv2d
        trunk.append(convolution(in_channels, channels, kernel_size, stride, kernel_size // 2))
        trunk.append(Gdn(channels))
        in_channels = channels
    return trunk


def _cell_features(trunk: nn.Module, images: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
    """Return features (batch, cells, channels), and each cell's tissue fraction (batch, cells)."""
    features = trunk(images[:, None].contiguous(memory_format=torch.channels_last)).float()
    tissue_fraction = functional.adaptive_avg_pool2d(tissue, features.shape[2:]).flatten(1)
    return features.flatten(2).mT, tissue_fraction + 1e-9


class GdnNetwork(nn.Module):
    """A quality network of four convolutions and one linear layer (Lei, Vasanawala and Pauly).

    So that it takes any matrix without resizing, the last layer gives each cell of 16 x 16 pixels
    a score and a confidence. The result is the mean score, weighted by confidence and by tissue.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trunk = _build_trunk((16, 5, 2), (32, 3, 1), (32, 3, 1), (48, 3, 1))
        self.head = nn.Linear(48, 2)

    def forward(self, images: Tensor, tissue: Tensor) -> Tensor:
        """Return the scores (batch,).

        Args:
            images: (batch, rows, columns) normalised magnitudes.
            tissue: (batch, any rows, any columns) a soft mask over the same field of view.
        """
        features, tissue_fraction = _cell_features(self.trunk, images, tissue)
        with torch.autocast(images.device.type, enabled=False):
            scores, confidence = self.head(features).unbind(-1)
            return (scores * (confidence + tissue_fraction.log()).softmax(dim=1)).sum(dim=1)


class Meon(nn.Module):
    """MEON (Ma 2018), in which one head classifies the distortion and another scores each class.

    Args:
        num_distortions: The number of classes.
    """

    def __init__(self, num_distortions: int) -> None:
        super().__init__()
        self.trunk = _build_trunk((8, 5, 2), (16, 5, 2), (32, 5, 2), (64, 3, 1))
        self.kind, self.scores = (
            nn.Sequential(
                nn.Conv2d(64, 64, 1), Gdn(64), nn.Conv2d(64, num_distortions, 1), nn.Flatten()
            )
            for _ in range(2)
        )

    def forward(self, images: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
        """Return the expected score (batch,), and the logits (batch, distortions).

        Args:
            images: (batch, rows, columns) normalised magnitudes.
            tissue: (batch, any rows, any columns) a soft mask over the same field of view.
        """
        features, tissue_fraction = _cell_features(self.trunk, images, tissue)
        with torch.autocast(images.device.type, enabled=False):
            total = (features * tissue_fraction[..., None]).sum(dim=1)
            pooled = total / tissue_fraction.sum(dim=1, keepdim=True)
            logits = self.kind(pooled[..., None, None])
            return (logits.softmax(dim=1) * self.scores(pooled[..., None, None])).sum(dim=1), logits
