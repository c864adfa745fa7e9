from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from scantrial.data.measurement import Measurement
from scantrial.device import best_device, seeded
from scantrial.networks.unet import UNet
from scantrial.physics.coils import simulated_sensitivities
from scantrial.physics.encoding import Encoding
from scantrial.physics.fourier import to_image, to_kspace
from scantrial.physics.similarity import similarity
from scantrial.recon import ReconstructionSettings
from scantrial.recon.zero_filled import ZeroFilled
from scantrial.training.loop import Training, train

LINES = torch.tensor([-10, -7, -3, -2, -1, 0, 1, 2, 3, 4, 6, 9])
TINY = {"cascades": 2, "channels": 4, "levels": 2, "map_channels": 2, "map_levels": 1}
each_kind = pytest.mark.parametrize("kind", ["varnet", "varnet-small"])
each_sampling = pytest.mark.parametrize("radial", [False, True], ids=["lines", "radial"])


def settings(table):
    return TypeAdapter(ReconstructionSettings).validate_python(table)


def network(kind):
    """A tiny one, moved from its start so that every weight counts."""
    with seeded(0), torch.no_grad():
        built = settings({"kind": kind} | TINY).build()
        for parameter in built.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return built


def anatomy(shape=(27, 22)):
    down, across = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in shape), indexing="ij")
    head, spot = (down**2 + across**2 < 0.7).float(), (down - 0.2) ** 2 + across**2 < 0.1
    return torch.stack([head + 0.5 * spot, 3 * (head - 0.7 * spot) * (1 + across / 3)])


def spokes(count=16):
    angles = torch.arange(count) * torch.pi / count
    return torch.linspace(-10, 10, 41)[:, None, None] * torch.stack([angles.cos(), angles.sin()], 1)


def measure(coils=3, shape=(27, 22), sampling=LINES):
    maps = simulated_sensitivities(coils, *shape) if coils > 1 else torch.ones(1, *shape)
    positions = {"lines" if sampling.ndim == 1 else "trajectory": sampling}
    empty = Measurement(torch.empty(0), shape, **positions)
    images = anatomy(shape) * torch.exp(1j * torch.linspace(0, 2, shape[1]))
    return replace(empty, samples=empty.encoding(maps.expand(2, -1, -1, -1)).forward(images))


def apart(actual, expected):
    return float(((actual.double() - expected).norm() / expected.double().norm()).detach())


def plain_unet(net, images):
    """The same weights, through PyTorch's ordinary layers."""

    def activated(features):
        return functional.leaky_relu(functional.instance_norm(features), 0.2)

    def pair(layers, features):
        for layer in (layers[0], layers[2]):
            features = activated(functional.conv2d(features, layer.weight, padding=1))
        return features

    def level(depth, features):
        features = pair(net.down[depth], features)
        if depth == len(net.up):
            return features
        below = level(depth + 1, functional.avg_pool2d(features, 2))
        below = functional.conv_transpose2d(below, net.enlarge[-1 - depth][0].weight, stride=2)
        return pair(net.up[-1 - depth], torch.cat([activated(below), features], dim=1))

    rows, columns = images.shape[2:]
    tall, wide = -rows % 2 ** len(net.up), -columns % 2 ** len(net.up)
    padded = functional.pad(images, (wide // 2, (wide + 1) // 2, tall // 2, (tall + 1) // 2))
    return net.head(level(0, padded)).narrow(2, tall // 2, rows).narrow(3, wide // 2, columns)


def plain_varnet(net, measured, central):
    """The published equations on dense k-space. `central` are the lines for the maps."""

    def standardised(unet, images):
        parts = torch.stack([images.real, images.imag], dim=1)
        spread, mean = torch.std_mean(parts, dim=(2, 3), keepdim=True)
        return torch.complex(*(plain_unet(unet, (parts - mean) / spread) * spread + mean).unbind(1))

    def rss(images):
        return images.abs().square().sum(dim=1).sqrt()

    offsets = torch.arange(measured.shape[1]) - measured.shape[1] // 2
    placed = (measured.lines[:, None] == offsets).float()
    weights = torch.ones(1, len(placed)) if measured.weights is None else measured.weights
    mask, samples = (weights @ placed)[:, None, None], measured.samples @ placed.to(torch.complex64)
    blurred = to_image(samples * torch.isin(offsets, central))
    maps = torch.stack([standardised(net.map_net, coil) for coil in blurred.unbind(1)], dim=1)
    maps, kspace = maps / rss(maps)[:, None], samples
    for unet, eta in zip(net.nets, net.step_sizes, strict=True):
        refined = standardised(unet, (maps.conj() * to_image(kspace)).sum(dim=1))
        kspace = kspace - eta * (mask * kspace - samples) - to_kspace(maps * refined[:, None])
    return rss(to_image(kspace))


def with_weights(measured, weights):
    return replace(measured, samples=measured.samples * weights[:, None, None], weights=weights)


def test_the_published_network_has_its_published_size():
    published = settings("varnet")
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in published.build().parameters()) == 29_936_966
    assert published.learning_rate == 3e-4


def test_the_small_preset_is_far_less_work_and_its_keys_can_be_overridden():
    small, longer = settings("VarNet-Small"), settings({"kind": "varnet-small", "Steps": 7})
    assert longer == small.model_copy(update={"steps": 7})

    def operations(kind, coils):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            settings(kind).build()(measure(coils, (32, 32)))
        return counter.get_total_flops()

    assert (
        operations("varnet-small", 1) < operations("varnet-small", 8) < operations("varnet", 8) / 10
    )


@pytest.mark.parametrize("shape", [(2, 3, 13, 18), (1, 1, 16, 16), (2, 3, 96, 98)])
def test_the_unet_and_its_gradient_are_those_of_ordinary_layers(shape):
    with seeded(0):
        net, images = UNet(shape[1], 2, channels=3, levels=2), torch.randn(shape).requires_grad_()
    actual, expected = net(images), plain_unet(net, images)
    assert apart(actual, expected) < 1e-4
    gradients = [
        torch.autograd.grad(result.square().sum(), images)[0] for result in (actual, expected)
    ]
    assert apart(*gradients) < 1e-2


def test_a_unet_takes_an_image_that_it_pools_to_one_pixel():
    net = UNet(1, 2, channels=2, levels=3, patch=2)
    for batch in (1, 2):
        assert net(torch.ones(batch, 1, 9, 5)).isfinite().all()


@pytest.mark.parametrize(("coils", "shape"), [(3, (27, 22)), (1, (24, 31))])
def test_the_cascades_are_the_published_equations(coils, shape):
    net, measured = network("varnet"), measure(coils, shape)
    assert apart(net(measured), plain_varnet(net, measured, torch.arange(-3, 3))) < 1e-4


def test_a_learned_mask_has_the_gradient_of_the_published_equations():
    net, weights = network("varnet"), torch.ones(2, 22)
    weights[0, [1, 4, 5, 13, 20]] = weights[1, [0, 4, 7, 16, 17]] = 0  # DC is at 11
    measured = with_weights(measure(sampling=torch.arange(-11, 11)), weights.requires_grad_())
    actual, expected = net(measured), plain_varnet(net, measured, torch.arange(-2, 2))
    assert apart(actual, expected) < 1e-4
    gradients = [
        torch.autograd.grad(net.loss(images, anatomy()), weights, retain_graph=True)[0]
        for images in (actual, expected)
    ]
    assert apart(*gradients) < 1e-2


@each_kind
@pytest.mark.parametrize("coils", [1, 3])
def test_a_line_of_weight_zero_is_not_measured_but_has_a_gradient(kind, coils):
    net, every = network(kind), torch.arange(-11, 11)
    weights = torch.isin(every, LINES).float().repeat(2, 1).requires_grad_()
    images = net(with_weights(measure(coils, sampling=every), weights))
    assert apart(images, net(measure(coils))) < 1e-4
    net.loss(images, anatomy()).backward()
    assert weights.grad.isfinite().all() and weights.grad.all()


@each_kind
def test_a_mask_without_dc_still_gives_an_image(kind):
    images = network(kind)(measure(sampling=LINES[LINES != 0]))
    assert images.isfinite().all() and images.std() > 0.01


@each_kind
@each_sampling
def test_images_are_in_the_units_of_the_samples(kind, radial):
    net, measured = network(kind), measure(sampling=spokes() if radial else LINES)
    scales = torch.tensor([1e-20, 1e20]).view(2, 1, 1)
    scaled = net(replace(measured, samples=measured.samples * scales[:, None]))
    assert apart(scaled / scales, net(measured)) < 1e-3


@each_kind
@pytest.mark.parametrize(("coils", "sampling"), [(1, LINES), (3, LINES), (3, spokes())])
def test_neither_the_order_of_coils_nor_padding_matters(kind, coils, sampling):
    net, measured = network(kind), measure(coils, sampling=sampling)
    padded = functional.pad(measured.samples, (0, 0, 0, 0, 0, 2)).flip(1)
    tolerance = 1e-4 if measured.trajectory is None else 1e-2  # JSENSE's own maps vary a little
    assert apart(net(replace(measured, samples=padded)), net(measured)) < tolerance


@each_kind
@each_sampling
@pytest.mark.parametrize("has_signal", [[1, 0], [0, 0]])
def test_an_empty_slice_stays_empty_and_spoils_no_gradient(kind, radial, has_signal):
    net, measured = network(kind), measure(sampling=spokes() if radial else LINES)
    has_signal = torch.tensor(has_signal).view(2, 1, 1)
    images = net(replace(measured, samples=measured.samples * has_signal[:, None]))
    assert not images[1].any()
    net.loss(images, anatomy() * has_signal).backward()
    assert all(p.grad.isfinite().all() for p in net.parameters() if p.grad is not None)


@each_kind
@each_sampling
def test_mixed_precision_changes_little(kind, radial):
    net, measured = network(kind), measure(sampling=spokes() if radial else LINES)
    with torch.autocast("cpu", torch.bfloat16):
        images = net(measured)
        loss = net.loss(images, anatomy())
    assert images.dtype == loss.dtype == torch.float32
    assert apart(images, net(measured)) < 0.05


def test_the_small_network_starts_as_zero_filling_and_with_coils_beats_it():
    net, alone, several = settings("varnet-small").build(), measure(1), measure(8)
    assert apart(net(alone), ZeroFilled()(alone)) < 1e-5
    assert apart(net(several), anatomy()) < 0.9 * apart(ZeroFilled()(several), anatomy())


@pytest.mark.parametrize("count", [6, 16, 100])
def test_along_a_trajectory_the_cascades_improve_on_gridding(count):
    net = settings({"kind": "varnet-small"} | TINY | {"cascades": 12}).build()
    measured = measure(1, sampling=spokes(count))
    assert apart(net(measured), anatomy()) < apart(ZeroFilled()(measured), anatomy())


def test_the_gradient_of_a_trajectory_matches_finite_differences(monkeypatch):
    net, start = network("varnet-small"), spokes()
    # The density of samples and the scale of the image count as constants.
    density = Encoding.of(torch.ones(1, 1, 27, 22), trajectory=start).density
    monkeypatch.setattr("scantrial.physics.encoding.TrajectoryEncoding.density", density)
    monkeypatch.setattr("scantrial.recon.varnet._image_level", lambda _: torch.ones(2, 1, 1))

    def error(stretch):
        return (net(measure(1, sampling=start * stretch)) - anatomy()).square().sum()

    stretch = torch.tensor(0.7, requires_grad=True)
    (gradient,) = torch.autograd.grad(error(stretch), stretch)
    expected = (error(stretch + 2e-3) - error(stretch - 2e-3)).item() / 4e-3
    assert gradient.item() == pytest.approx(expected, rel=0.05)


def test_the_loss_is_one_less_each_slices_ssim():
    truth = anatomy()
    images = ZeroFilled()(measure())
    each = [similarity(images[[index]], truth[[index]]).ssim for index in range(2)]
    assert network("varnet").loss(images, truth).item() == pytest.approx(1 - np.mean(each), 1e-3)


@each_kind
def test_training_moves_every_weight_and_beats_zero_filling(kind):
    with seeded(0):
        net = settings({"kind": kind} | TINY).build()
    measured, truth = measure(), anatomy().to(best_device())
    measured = Measurement(measured.samples.to(truth.device), (27, 22), LINES.to(truth.device))
    before = nn.utils.parameters_to_vector(net.parameters()).detach()
    train(
        net,
        lambda *_: net.loss(net(measured), truth),
        range(30),
        settings=Training(learning_rate=0.02, weight_decay=0),
        seed=0,
    )
    assert (torch.cat([p.cpu().flatten() for p in net.parameters()]) != before).all()
    assert net.loss(net(measured), truth) < 0.8 * net.loss(ZeroFilled()(measured), truth)
