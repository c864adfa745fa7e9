from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter

from benchmarks.plain_paper import plain_logits
from scantrial.data.measurement import Measurement
from scantrial.data.source import SliceInfo, Source
from scantrial.device import seeded
from scantrial.models.readers import ReaderSettings
from scantrial.models.readers.base import ReaderShape
from scantrial.simulation.augmentation import Augmentation

KINDS = ["image", "kspace-net", "kspace-net-paper"]
LINES = torch.tensor([-9, -2, -1, 0, 1, 5])


def reader_of(kind, **settings):
    table = {"kind": kind, "backbone": "resnet-small"} | settings
    with seeded(0):
        return TypeAdapter(ReaderSettings).validate_python(table).build(ReaderShape(2)).eval()


def measurement(coils=1, rows=24, width=22):
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(3, coils, rows, len(LINES), dtype=torch.complex64, generator=generator)
    return Measurement(samples, (rows, width), LINES)


@pytest.mark.parametrize(
    ("kind", "settings", "shape"),
    [
        ("kspace-net-paper", {"backbone": "preact-resnet18"}, (33, 27)),
        ("kspace-net-paper", {"kernels": 3, "kernel_size": 4}, (24, 22)),
        ("kspace-net", {"kernels": 3}, (33, 27)),
        ("kspace-net", {"downsample": 2}, (24, 22)),
        ("kspace-net", {"downsample": 3}, (32, 28)),
    ],
)
def test_kspace_net_equals_the_papers_literal_form(kind, settings, shape):
    reader, measured = reader_of(kind, **settings), measurement(1, *shape)
    kspace = torch.ones(3, *shape, dtype=torch.complex64)
    kspace[..., LINES + shape[1] // 2] = measured.samples[:, 0]
    mask = torch.isin(torch.arange(shape[1]) - shape[1] // 2, LINES)
    fast, plain = reader(measured).logits, plain_logits(reader, kspace, mask)
    torch.testing.assert_close(fast, plain, atol=1e-6, rtol=1e-4)
    weights = [reader.kernels, reader.backbone.conv1.weight]
    gradients = [torch.autograd.grad(logits.sum(), weights) for logits in (fast, plain)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1e-25, 1e-6, 1e6, 1e25])
def test_the_units_of_intensity_do_not_matter(kind, scale):
    reader, measured = reader_of(kind), measurement()
    scaled = replace(measured, samples=measured.samples * scale)
    torch.testing.assert_close(reader(scaled).logits, reader(measured).logits)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_slice_stays_finite_in_mixed_precision(kind):
    reader, measured = reader_of(kind).train(), measurement()
    measured.samples[0] = 0
    with torch.autocast("cpu", torch.bfloat16):
        logits = reader(measured).logits
    logits.sum().backward()
    assert logits.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in reader.parameters())


@pytest.mark.parametrize("kind", KINDS[:2])
def test_the_order_of_coils_and_padding_with_empty_ones_do_not_matter(kind):
    reader, measured = reader_of(kind), measurement(coils=3)
    samples = torch.cat([measured.samples.flip(1), 0 * measured.samples], dim=1)
    torch.testing.assert_close(
        reader(replace(measured, samples=samples)).logits, reader(measured).logits
    )


def test_augmentation_without_warps_mirrors_and_shifts_the_image(rng):
    images = torch.from_numpy(rng.random((12, 1, 1, 32, 32), "f4"))
    full = Measurement.of_images(images)
    infos = (SliceInfo(1, True, 0, 0, None),) * len(images)
    source = Source(full.samples, np.arange(32) - 16, (32, 32), infos)
    moves = []
    for image, moved in zip(images, Augmentation(flip=True)(source, rng).magnitudes(), strict=True):
        moves += [
            (is_mirrored, down, across)
            for is_mirrored, start in enumerate([image, image.flip(-1).roll(1, -1)])
            for down in range(-2, 3)
            for across in range(-2, 3)
            if torch.allclose(start.roll((down, across), (-2, -1)), moved, atol=1e-4)
        ]
    assert len(moves) == 12 and {move[0] for move in moves} == {0, 1} and len(set(moves)) > 6
