"""KSpace-Net as the EMRT paper describes it, in plain PyTorch. The tests use it as an oracle."""

import torch
from torch.nn import functional


def plain_logits(reader, kspace, mask):
    """Return (batch, logits) from the weights of `reader`, with none of its short cuts.

    Args:
        kspace: complex (batch, rows, columns), fully sampled.
        mask: (columns,) whether each line is measured.
    """
    rows, columns = kspace.shape[-2:]
    masked = kspace * mask
    masked = masked / masked.abs().square().mean((1, 2), keepdim=True).sqrt()
    if reader.downsample > 1:
        image = torch.view_as_real(_centred_ifft2(masked)).permute(0, 3, 1, 2)
        image = functional.avg_pool2d(image, reader.downsample, ceil_mode=True)
        rows, columns = image.shape[-2:]
        spectrum = torch.fft.fft2(torch.complex(image[:, 0], image[:, 1]))
        maps = torch.fft.ifft2(spectrum[:, None] * _kernel_spectra(reader, rows, columns))
    else:
        spectra = torch.fft.fftshift(_kernel_spectra(reader, rows, columns), (-2, -1))
        maps = _centred_ifft2(masked[:, None] * spectra)

    backbone = reader.backbone
    if reader.magnitude:
        maps = backbone.conv1(functional.instance_norm(maps.abs(), eps=1e-6))
    else:
        maps = functional.pad(torch.cat([maps.real, maps.imag], 1), (3, 3, 3, 3), mode="circular")
        maps = functional.conv2d(maps, backbone.conv1.weight, stride=2)
    maps = functional.max_pool2d(backbone.bn1(maps).relu_(), 3, 2, 1)
    for stage in range(len(backbone.layout.blocks)):
        maps = getattr(backbone, f"layer{stage + 1}")(maps)
    maps = backbone.last(maps)
    features = torch.cat([maps.mean((2, 3)), maps.amax((2, 3))], 1)
    with torch.autocast(features.device.type, enabled=False):  # Logits would tie in bfloat16.
        features = features.to(reader.prior_logits.dtype)
        return torch.cat([head(features) for head in reader.heads], 1) + reader.prior_logits


def _kernel_spectra(reader, rows, columns):
    """Return the spectra (kernels, rows, columns) of the kernels, zero-padded at their ends."""
    return torch.fft.fft2(torch.view_as_complex(reader.kernels.contiguous()), s=(rows, columns))


def _centred_ifft2(kspace):
    shifted = torch.fft.ifftshift(kspace, (-2, -1))
    return torch.fft.fftshift(torch.fft.ifft2(shifted, norm="ortho"), (-2, -1))
