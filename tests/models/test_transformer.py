"""The readers of cine, and the optimiser that trains them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter
from torch import nn

from scantrial import Scan
from scantrial.data.source import Labels
from scantrial.device import seeded
from scantrial.models.readers import ReaderSettings
from scantrial.models.readers.base import ReaderOutput, ReaderShape
from scantrial.models.targets.segmentation import SegmentationTarget
from scantrial.networks.transformer import TransformerBlock, attend
from scantrial.protocol.protocol import full_protocol
from scantrial.protocol.sampling import Gaussian
from scantrial.recon.cine import CineLines, images_to_hybrid
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import prepare
from scantrial.training import loop, muon

KINDS = {
    "cine-cascade": {},
    "kspace-transformer": {},
    "kmae": {"strip": 20, "width": 16, "layers": 1},
    "image-mae": {"width": 16, "layers": 1},
    "unet": {"channels": 4},
}


def reader_of(kind):
    with seeded(0):
        settings = TypeAdapter(ReaderSettings).validate_python({"kind": kind} | KINDS[kind])
        reader = settings.build(ReaderShape(3, structures=2, frames=3)).eval()
        for parameter in reader.parameters():  # heads start at zero, which would hide all else
            parameter.data += 0.05 * torch.randn_like(parameter)
    return reader


@pytest.fixture
def cine(rng):
    kspace = rng.standard_normal((1, 1, 3, 4, 20, 18, 2)).view(complex)[..., 0].astype("c8")
    scan = Scan(kspace, np.ones(18, bool))
    sampling = Gaussian(kind="gaussian", acceleration=2)
    full = full_protocol([scan])
    masks = sampling.draw_cine(full.available_lines, 3, rng)
    return scan, full.model_copy(update={"lines": (full.lines[0] * 3,)}).with_masks(masks)


def measure(scan, protocol):
    return measure_slices(prepare(scan, protocol).slices(), protocol)[0]


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_findings_ignore_unmeasured_lines_gain_and_the_order_of_coils(kind, cine, assert_close):
    (scan, protocol), reader = cine, reader_of(kind)
    kspace = 1e-6 * scan.kspace[:, :, :, ::-1]
    for frame, mask in enumerate(protocol.masks):
        kspace[:, :, frame, ..., ~np.isin(scan.lines, mask)] = 7
    found, again = (reader(measure(own, protocol)) for own in (scan, replace(scan, kspace=kspace)))
    assert found.segmentation.shape == (1, 3, 3, 20, 18)
    assert_close(again.logits.numpy(), found.logits.numpy(), 1e-3)
    assert_close(again.segmentation.numpy(), found.segmentation.numpy(), 1e-3)


@pytest.mark.parametrize("kind", ["kspace-transformer", "kmae"])
@torch.no_grad()
def test_filling_in_keeps_the_measured_lines_and_adds_the_others(kind, cine, assert_close):
    scan, protocol = cine
    lines = CineLines.of(measure(scan, protocol).split())
    filled = images_to_hybrid(reader_of(kind).core.fill(lines).images)
    assert_close((filled * lines.taken[:, None, None]).numpy(), lines.values.numpy())
    assert filled.abs().sum(dim=(0, 2, 3)).min() > 1e-3


@torch.no_grad()
def test_a_block_is_pytorchs_encoder_layer(assert_close):
    ours = TransformerBlock(16, 4)
    theirs = nn.TransformerEncoderLayer(16, 4, 64, 0, "gelu", batch_first=True, norm_first=True)
    for name in ("weight", "bias"):
        both = torch.cat([getattr(ours.query, name), getattr(ours.key_value, name)])
        getattr(theirs.self_attn, f"in_proj_{name}").copy_(both)
    ours.out, ours.mlp[0], ours.mlp[2] = theirs.self_attn.out_proj, theirs.linear1, theirs.linear2
    tokens = torch.linspace(0, 900, 160).sin().view(2, 5, 16)
    assert_close(ours(tokens).numpy(), theirs(tokens).numpy())


def test_frames_and_structures_that_nobody_outlined_teach_nothing():
    logits = torch.zeros(1, 2, 3, 4, 4, requires_grad=True)
    classes = torch.full((1, 2, 4, 4), -1)
    classes[0, 0] = 2 * torch.eye(4)
    labels = Labels(torch.zeros(1, 1), classes, torch.tensor([[[True, False], [True, True]]]))
    mask = {"name": "mask", "kind": "mask", "label": [1]}
    target = SegmentationTarget(settings=mask, regions=[mask], level="slice")
    target.loss(ReaderOutput(torch.zeros(1, 0), None, logits), labels).backward()
    assert not logits.grad[0, 1].any()
    background, undrawn, drawn = logits.grad[0, 0, :, 0, 1]
    assert background == pytest.approx(undrawn.item()) and undrawn < 0 < drawn


@pytest.mark.parametrize("shape", [(2, 8, 30), (1, 30, 8)])
def test_a_muon_step_is_near_the_polar_factor(shape, rng):
    matrices = torch.from_numpy(rng.standard_normal(shape)).float()
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    error = torch.linalg.matrix_norm(muon.orthogonalise(matrices).float() - left @ right, 2)
    assert error.max() < 0.4


def test_training_with_muon_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 0)

    def trained(checkpoint, stop=None):
        with seeded(0):
            network = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 1, 1))

        def loss(step, rng):
            if step == stop:
                raise KeyboardInterrupt
            images = torch.from_numpy(rng.random((2, 2, 5, 5), "f4")).to(network[0].weight.device)
            return network(images).float().square().mean()

        settings = loop.Training(optimiser="muon")
        monitor = loop.Monitor(checkpoint=checkpoint)
        loop.train(network, loss, range(6), settings=settings, seed=0, monitor=monitor)
        return network[0].weight

    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "a", stop=3)
    assert torch.equal(trained(tmp_path / "a", stop=0), trained(None))


def test_long_attention_in_bfloat16_agrees_with_double_precision(apart):
    with seeded(0):
        short = [torch.randn(1, 2, 2048, 8).bfloat16().requires_grad_() for _ in range(3)]
    exact = [part.detach().double().requires_grad_() for part in short]
    found = attend(*short)
    expected = torch.nn.functional.scaled_dot_product_attention(*exact)
    for result in (found, expected):
        result.square().sum().backward()
    assert apart(found, expected) < 0.01
    assert all(apart(a.grad, b.grad) < 0.02 for a, b in zip(short, exact, strict=True))
