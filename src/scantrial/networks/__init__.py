"""Network architectures. To add a backbone, give its layout a line in `LAYOUTS`."""

from scantrial.networks.densenet import DenseNetLayout
from scantrial.networks.resnet import ResNetLayout

LAYOUTS: dict[str, ResNetLayout | DenseNetLayout] = {
    "resnet-small": ResNetLayout((1, 1, 1), width=16),
    # This is ResNet-18's first three stages.
    "resnet14": ResNetLayout((2, 2, 2), imagenet="timm/resnet18.a1_in1k"),
    "resnet18": ResNetLayout((2, 2, 2, 2), imagenet="timm/resnet18.a1_in1k"),
    "resnet50": ResNetLayout((3, 4, 6, 3), bottleneck=True, imagenet="timm/resnet50.a1_in1k"),
    "preact-resnet18": ResNetLayout((2, 2, 2, 2), preactivation=True),
    "preact-resnet50": ResNetLayout((3, 4, 6, 3), bottleneck=True, preactivation=True),
    "densenet121": DenseNetLayout((6, 12, 24, 16), imagenet="timm/densenet121.tv_in1k"),
}
