"""A training step of the published VarNet, beside the fastmri package's."""

import numpy as np
import torch

from benchmarks.timing import Result, median_seconds, products_share, take_step
from scantrial.data.loader import load_source
from scantrial.data.virtual import virtual_patient
from scantrial.device import best_device, mixed_precision, seeded, training_precision
from scantrial.protocol import masks
from scantrial.protocol.coils import CoilArray
from scantrial.protocol.protocol import full_protocol
from scantrial.recon.varnet import VarNetSettings
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import prepare

MATRIX, COILS, LINES = 256, 8, 64


def _rename_weights(state):
    """Return the state dict of a `fastmri.models.VarNet` of the default size, under our names."""
    pairs = {f"down.{level}": f"down_sample_layers.{level}" for level in range(4)}
    pairs |= {f"up.{level}": f"up_conv.{level}" for level in range(3)}
    pairs |= {"down.4": "conv", "up.3": "up_conv.3.0"}
    names = {"head.weight": "up_conv.3.1.weight", "head.bias": "up_conv.3.1.bias"}
    for ours, theirs in pairs.items():
        names[f"{ours}.0.weight"] = f"{theirs}.layers.0.weight"
        names[f"{ours}.2.weight"] = f"{theirs}.layers.4.weight"
    for level in range(4):
        names[f"enlarge.{level}.0.weight"] = f"up_transpose_conv.{level}.layers.0.weight"
    nets = {f"nets.{index}": f"cascades.{index}.model.unet" for index in range(12)}
    nets["map_net"] = "sens_net.norm_unet.unet"
    steps = torch.cat([state[f"cascades.{index}.dc_weight"] for index in range(12)])
    return {"step_sizes": steps} | {
        f"{net}.{name}": state[f"{their_net}.{their_name}"]
        for net, their_net in nets.items()
        for name, their_name in names.items()
    }


def _measure_slice():
    """Return one slice's measurement, its true image, and the peer's dense k-space and mask."""
    rng = np.random.default_rng(0)
    scan, _ = virtual_patient(rng, matrix=MATRIX, slices=3)
    full = full_protocol([scan])
    lines = masks.random(full.available_lines, LINES, 0.5, rng)
    coils = CoilArray(kind="simulated", count=COILS)
    protocol = full.with_masks([lines]).model_copy(update={"coils": coils})
    slices = prepare(scan, protocol).slices([1])
    measurement = measure_slices(slices, protocol)[0].select(0, 0)
    reference = load_source(slices, protocol.matrix).magnitudes()[:, 0, 0].to(best_device())
    columns = measurement.lines + MATRIX // 2
    kspace = measurement.samples.new_zeros(1, COILS, MATRIX, MATRIX)
    kspace[..., columns] = measurement.samples
    mask = torch.zeros(1, 1, 1, MATRIX, 1, dtype=torch.bool, device=best_device())
    mask[..., columns, :] = True
    return measurement, reference, (torch.view_as_real(kspace), mask)


def varnet_step(folder):
    """Both networks start from the same weights, and train at the same precision."""
    from fastmri import SSIMLoss
    from fastmri.models import VarNet

    measurement, reference, dense = _measure_slice()
    with seeded(0):
        peer, ours = VarNet().to(best_device()), VarNetSettings(kind="varnet").build()
    ours.load_state_dict(_rename_weights(peer.state_dict()))
    ours.to(best_device()).to(memory_format=torch.channels_last)  # as the training loop does
    peer_loss = SSIMLoss().to(best_device())
    with torch.no_grad():
        expected = peer(*dense)
        difference = float((ours(measurement) - expected).norm() / expected.norm())
    assert difference < 1e-3, f"With the same weights, the images differ by {difference:.1e}."
    our_adam = torch.optim.AdamW(ours.parameters(), 3e-4, weight_decay=0, fused=True)
    peer_adam = torch.optim.Adam(peer.parameters(), 3e-4, fused=True)

    def our_step():
        with mixed_precision():
            loss = ours.loss(ours(measurement), reference)
        take_step(our_adam, loss)

    def peer_step():
        with mixed_precision():
            images = peer(*dense)
        peak = reference.amax(dim=(1, 2))
        take_step(peer_adam, peer_loss(images[:, None], reference[:, None], peak))

    seconds = median_seconds(our_step, peer_step, repeats=3)
    note = (
        f"the published size, {COILS} coils of {MATRIX} x {MATRIX}, both in "
        f"{training_precision()}; with the same untrained weights, images are "
        f"{difference:.0e} apart in float32; "
        f"{products_share(our_step):.0%} of our time is convolutions"
    )
    return Result("VarNet step", "fastmri", *seconds, target=2, note=note)
