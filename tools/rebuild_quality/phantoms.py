"""Draws anatomy to learn from: virtual brains in any contrast, abstract bodies and real scans."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from scantrial.data.scan import Scan
from scantrial.data.virtual import virtual_patient
from scantrial.physics.fourier import fourier_resample
from scantrial.physics.resampling import gaussian_matrix
from scantrial.quality.tissue import measure_tissue_area, normalise

SLICES = 10


def draw_virtual_stacks(rng: np.random.Generator) -> Iterator[Tensor]:
    """Yield noiseless stacks (slices, rows, columns) without end. Half of them are brains."""
    while True:
        matrix = int(rng.choice([48, 64, 96, 128, 160, 192, 256, 256]))
        patient = virtual_patient(rng, matrix=matrix, slices=int(rng.integers(SLICES, 25)))[0]
        maps = torch.from_numpy(np.stack(list(patient.tissues.values()))).float()
        for _ in range(6):
            first = int(rng.integers(patient.slices - SLICES + 1))
            yield _draw_brain(
                dict(zip(patient.tissues, maps[:, first : first + SLICES], strict=True)), rng
            )
            yield _draw_body(rng)


def draw_real_stacks(scans: Sequence[Scan], rng: np.random.Generator) -> Iterator[Tensor]:
    """Yield stacks from these scans without end, in varied thickness, contrast and size."""
    images = [torch.from_numpy(scan.image()).flatten(1, 2) for scan in scans]
    while True:
        index = int(rng.integers(len(scans)))
        frames, voxel_mm = images[index], scans[index].voxel_mm
        stack = frames[:, int(rng.integers(frames.shape[1]))]
        if voxel_mm and max(voxel_mm) < 1.5 * min(voxel_mm):  # It can be sliced along any axis.
            stack, step = stack.movedim(int(rng.integers(3)), 0), int(rng.integers(1, 8))
            step = min(step, len(stack))
            stack = stack.unfold(0, int(rng.integers(max(step - 2, 1), step + 1)), step).mean(-1)
        elif frames.shape[1] > 3 and rng.random() < 0.1:  # A cine may be saved as slices.
            stack = frames[int(rng.integers(len(frames)))]
        stack = stack[measure_tissue_area(normalise(stack)) > 0]
        if not len(stack):
            continue
        first = int(rng.integers(max(len(stack) - SLICES, 0) + 1))
        stack = stack[first : first + SLICES] / stack.max()
        rows, columns = (round(n * rng.uniform(0.7, 1.2) / 4) * 4 for n in stack.shape[1:])
        stack = fourier_resample(stack, (rows, columns)).abs() ** rng.uniform(0.7, 1.3)
        yield stack.mT if rng.random() < 0.5 else stack


def _draw_field(
    side: int, scale: float, slope: float, rng: np.random.Generator, spacing: float = 5
) -> Tensor:
    """Draw a random field (slices, side, side) of unit variance.

    Its amplitude spectrum is (1 + |k|^2 scale^2)^(-slope / 2), with `scale` in pixels. Its slices
    are `spacing` pixels apart.
    """
    down, across = torch.fft.fftfreq(side)[:, None], torch.fft.rfftfreq(side)
    through = torch.fft.fftfreq(SLICES + 2)[:, None, None] / spacing
    stretch = np.exp(rng.normal(0, 0.25))
    k_squared = (down * stretch) ** 2 + (across / stretch) ** 2 + through**2
    white = torch.from_numpy(rng.random((*k_squared.shape, 2), np.float32) - 0.5)
    spectrum = torch.view_as_complex(white) * (1 + k_squared * scale**2) ** (-slope / 2)
    field = torch.fft.irfftn(spectrum, (SLICES + 2, side, side))[:SLICES]
    return (field - field.mean()) / field.std()


def add_texture(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Add the grain of tissue, which is not noise, a coil's shading and partial volumes.

    Args:
        image: (slices, side, side) piecewise constant anatomy.
        rng: draws the texture.
    """
    side = image.shape[-1]
    grain = _draw_field(side, rng.uniform(15, 60), rng.uniform(1.8, 2.8), rng)
    shading = _draw_field(side, 2 * side, 6, rng)
    image = image * (rng.uniform(0.01, 0.12) * grain + rng.uniform(0.02, 0.3) * shading).exp()
    # Borders slant through a thick slice, so that few are sharp.
    blur = torch.from_numpy(gaussian_matrix(side, round(rng.uniform(0.5, 1.5), 1))).float()
    return image.lerp(blur @ image @ blur.T, (shading.mT + rng.uniform(0, 3)).sigmoid())


def _draw_brain(tissues: dict[str, Tensor], rng: np.random.Generator) -> Tensor:
    """Give tissue fractions, each (slices, side, side), a random contrast."""
    side = tissues["grey"].shape[-1]
    fluid = rng.uniform(0.05, 0.4) if rng.random() < 0.65 else rng.uniform(1.5, 2.8)
    signals = {
        "csf": fluid,
        "grey": rng.uniform(0.7, 1.4),
        "white": 1,
        "lesion": rng.uniform(0.5, 2),
    }
    image = torch.stack([signal * tissues[name] for name, signal in signals.items()]).sum(dim=0)
    if rng.random() < 0.9:  # Otherwise the skull was stripped.
        image += (
            tissues["scalp"] * rng.uniform(0.4, 3) * (0.2 * _draw_field(side, 20, 3, rng)).exp()
        )
    return add_texture(image, rng)


def _draw_body(rng: np.random.Generator) -> Tensor:
    """Draw organs and vessels over one another, within layers of skin, fat and bone."""
    side = int(rng.choice([128, 160]))
    image = torch.full((SLICES, side, side), rng.uniform(0.3, 1))
    contrast, spacing = rng.uniform(0.15, 0.9), np.exp(rng.uniform(-0.5, 2.5))
    for _ in range(rng.integers(3, 8)):
        field = _draw_field(side, np.exp(rng.uniform(2.8, 5.3)), rng.uniform(2.8, 5), rng, spacing)
        steepness = field.diff(dim=2).std()
        if rng.random() < 0.6:
            depth = (field - rng.uniform(0, 1.5)) / steepness
        else:  # Sheets and vessels come and go.
            depth = rng.uniform(0, 1.2) - field.abs() / steepness + 1.2 * field.mT.flip(1)
        inside = (depth / np.exp(rng.uniform(-1.6, 0.2))).sigmoid()
        image = image.lerp(torch.tensor(0.7 * np.exp(contrast * rng.normal())).float(), inside)
    if rng.random() < 0.75:
        axis = torch.arange(side) - side / 2
        centre, radii = rng.normal(0, 0.06, 2) * side, rng.uniform(0.3, 0.6, 2) * side
        radius = torch.hypot((axis[:, None] - centre[0]) / radii[0], (axis - centre[1]) / radii[1])
        taper = rng.normal(0, 0.3 * spacing) * (torch.arange(SLICES)[:, None, None] - SLICES / 2)
        depth = (
            (1 - radius) * radii.min()
            + taper
            + rng.uniform(0.5, 4) * _draw_field(side, side, 4, rng)
        )
        for layer in range(rng.integers(0, 5)):
            signal = rng.uniform(0, 0.3) if layer % 2 == 0 else rng.uniform(0.5, 2.5)
            uneven = (0.25 * _draw_field(side, 30, 3, rng)).exp()
            image = (signal * uneven).lerp(image, (depth / rng.uniform(0.2, 0.7)).sigmoid())
            depth = depth + rng.uniform(1.5, 5) * uneven.mT
        image = image * (depth / rng.uniform(0.2, 0.7)).sigmoid()
    return add_texture(image, rng)
