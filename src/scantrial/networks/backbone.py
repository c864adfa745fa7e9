"""The base class of the ResNet and the DenseNet: a stem, a list of stages, and global pooling."""

import copy
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval


class Backbone(nn.Module):
    """A backbone maps images (batch, channels, rows, columns) to features (batch, `features`).

    The features are the mean and the maximum of each final feature map. The maximum keeps a small
    lesion from being averaged away.

    Args:
        in_channels: The number of image channels.
        width: The number of channels that the stem produces.
    """

    features: int

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)

    @property
    def stages(self) -> list[nn.Module]:
        """The modules that follow the stem, in order."""
        raise NotImplementedError

    def published_name(self, name: str) -> str:
        """Translate the `name` of a parameter into its name in the ImageNet checkpoint."""
        return name

    def forward(self, images: Tensor) -> Tensor:
        return pool_features(self.stage_maps(images)[-1])

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps (batch, channels, rows, columns) that each stage gives."""
        return self.stage_maps_after_first_convolution(self.conv1(images))

    def stage_channels(self) -> list[int]:
        """Return how many channels each stage gives."""
        was_training = self.training
        with torch.no_grad():
            stage_maps = self.eval().stage_maps(torch.zeros(1, self.conv1.in_channels, 32, 32))
        self.train(was_training)
        return [maps.shape[1] for maps in stage_maps]

    def stage_maps_after_first_convolution(self, feature_maps: Tensor) -> list[Tensor]:
        """Run the rest of the network, for a caller that replaces `conv1`.

        Args:
            feature_maps: (batch, width, rows, columns) what `conv1` would have produced.
        """
        feature_maps = self.bn1(feature_maps.contiguous(memory_format=torch.channels_last))
        # Pooling commutes with ReLU, and leaves it a quarter of the work.
        outputs = [functional.max_pool2d(feature_maps, 3, 2, 1).relu()]
        for stage in self.stages:
            outputs.append(stage(outputs[-1]))
        return outputs[1:]

    def fuse_batch_norm(self) -> Self:
        """Return a copy for inference, with each batch norm fused into the convolution before."""
        network = copy.deepcopy(self).eval()
        for parent in list(network.modules()):
            if getattr(parent, "preactivation", False):
                continue  # there each norm runs before its convolution
            children = list(parent.named_children())
            for (conv_name, convolution), (norm_name, norm) in pairwise(children):
                if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, conv_name, fuse_conv_bn_eval(convolution, norm))
                    setattr(parent, norm_name, nn.Identity())
        return network


def pool_features(feature_maps: Tensor) -> Tensor:
    """Return (batch, 2 x channels): the mean and the maximum of each feature map."""
    feature_maps = feature_maps.float()
    return torch.cat([feature_maps.mean((2, 3)), feature_maps.amax((2, 3))], dim=1)
