"""Small convolutional networks with divisive normalisation, which score an image."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_DETAIL_GAIN = 12.0


def decibels(output: Tensor) -> Tensor:
    """A network's output as a score in dB, so that an untrained one starts near 20."""
    return 20 + 10 * output


class Gdn(nn.Module):
    """Generalised divisive normalisation (Ballé 2016): x_i / sqrt(beta_i + sum_j gamma_ij x_j^2).

    Roots are stored, which keeps beta above 0 and gamma at 0 or more. They start at 1 and 0.1 I.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.root_beta = nn.Parameter(torch.ones(channels))
        # A root of exactly 0 would have no gradient.
        self.root_gamma = nn.Parameter((0.1 * torch.eye(channels) + 1e-5).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        gamma, beta = self.root_gamma.square()[:, :, None, None], self.root_beta.square() + 1e-6
        return x * functional.conv2d(x * x, gamma, beta).rsqrt()


class _Detail(nn.Conv2d):
    """A first convolution that amplifies detail, as noise is a few hundredths of the signal."""

    def forward(self, x: Tensor) -> Tensor:
        mean = self.weight.mean(dim=(2, 3), keepdim=True)
        weight = _DETAIL_GAIN * (self.weight - mean) + mean
        return self._conv_forward(
            x, weight.contiguous(memory_format=torch.channels_last), self.bias
        )


def _trunk(*layers: tuple[int, int, int]) -> nn.Sequential:
    """Convolutions of (channels, kernel, stride), each with GDN, and max-pools between them."""
    modules: list[nn.Module] = []
    before = 1
    for channels, kernel, stride in layers:
        kind = nn.Conv2d if modules else _Detail
        pool = [nn.MaxPool2d(2, ceil_mode=True)] if modules else []
        modules += [*pool, kind(before, channels, kernel, stride, kernel // 2), Gdn(channels)]
        before = channels
    return nn.Sequential(*modules)


def _cells(trunk: nn.Module, images: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
    """Features (batch, cells, channels), and the share (batch, cells) of each that is tissue."""
    features = trunk(images[:, None].contiguous(memory_format=torch.channels_last)).float()
    shares = functional.adaptive_avg_pool2d(tissue, features.shape[2:]).flatten(1)
    return features.flatten(2).mT, shares + 1e-9


class GdnNetwork(nn.Module):
    """Four convolutions and one fully connected layer (Lei, Vasanawala and Pauly).

    To take any matrix as it is, the last layer gives each cell of 16 x 16 pixels a value and a
    confidence, and the values are averaged by that.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trunk = _trunk((16, 5, 2), (32, 3, 1), (32, 3, 1), (48, 3, 1))
        self.head = nn.Linear(48, 2)

    def forward(self, images: Tensor, tissue: Tensor) -> Tensor:
        """(batch,) for `images` (batch, rows, columns), and where `tissue` is, on any grid."""
        features, shares = _cells(self.trunk, images, tissue)
        with torch.autocast(images.device.type, enabled=False):
            values, confidence = self.head(features).unbind(-1)
            return (values * (confidence + shares.log()).softmax(dim=1)).sum(dim=1)


class Meon(nn.Module):
    """MEON's form (Ma 2018): one head names the distortion, and another scores each kind."""

    def __init__(self, kinds: int) -> None:
        super().__init__()
        self.trunk = _trunk((8, 5, 2), (16, 5, 2), (32, 5, 2), (64, 3, 1))
        self.kind, self.scores = (
            nn.Sequential(nn.Conv2d(64, 64, 1), Gdn(64), nn.Conv2d(64, kinds, 1), nn.Flatten())
            for _ in range(2)
        )

    def forward(self, images: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
        """The quality (batch,), which is the two heads' dot product, and the kinds' logits."""
        features, shares = _cells(self.trunk, images, tissue)
        with torch.autocast(images.device.type, enabled=False):
            pooled = (features * shares[..., None]).sum(dim=1) / shares.sum(dim=1, keepdim=True)
            logits = self.kind(pooled[..., None, None])
            return (logits.softmax(dim=1) * self.scores(pooled[..., None, None])).sum(dim=1), logits
