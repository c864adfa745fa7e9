"""A training step of the published VarNet, beside the fastmri package's."""

import numpy as np
import torch

import scantrial
from benchmarks.timing import Result, median_seconds
from scantrial.device import best_device, mixed_precision, seeded
from scantrial.protocol import masks
from scantrial.protocol.coils import CoilArray
from scantrial.protocol.protocol import Acquisition
from scantrial.recon.varnet import VarNetSettings

MATRIX, COILS, LINES = 256, 8, 64


def _from_fastmri(state):
    """A state dict of `fastmri.models.VarNet` at its default size, under our names."""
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


def _problem(folder):
    """One slice: its Measurement, its reference, and the peer's dense k-space and mask."""
    scan = scantrial.virtual_cohort(folder / "varnet", patients=4, matrix=MATRIX, slices=3).scan(0)
    full = Acquisition.full_scan([scan])
    lines = masks.random(full.available_lines, LINES, 0.5, np.random.default_rng(0))
    coils = CoilArray(kind="simulated", count=COILS)
    acquisition = full.with_lines(lines).model_copy(update={"coils": coils})
    measured = acquisition.measure([(scan, 1)], device=best_device())
    columns = measured.sampling + MATRIX // 2
    kspace = measured.samples.new_zeros(1, COILS, MATRIX, MATRIX)
    kspace[..., columns] = measured.samples
    mask = torch.zeros(1, 1, 1, MATRIX, 1, dtype=torch.bool, device=best_device())
    mask[..., columns, :] = True
    reference = acquisition.reference([(scan, 1)]).to(best_device())
    return measured, reference, (torch.view_as_real(kspace), mask)


def varnet_step(folder):
    from fastmri import SSIMLoss
    from fastmri.models import VarNet

    measured, reference, dense = _problem(folder)
    with seeded(0):
        peer, ours = VarNet().to(best_device()), VarNetSettings(kind="varnet").build()
    ours.load_state_dict(_from_fastmri(peer.state_dict()))
    ours.to(best_device()).to(memory_format=torch.channels_last)  # as the training loop does
    peer_loss = SSIMLoss().to(best_device())
    with torch.no_grad():
        expected, single = peer(*dense), ours(measured)
        with mixed_precision():
            mixed = ours(measured)
    apart = [float((found - expected).norm() / expected.norm()) for found in (single, mixed)]
    assert apart[0] < 1e-3, f"with the same weights, the images are {apart[0]:.1e} apart"
    our_adam = torch.optim.AdamW(ours.parameters(), 3e-4, weight_decay=0, fused=True)
    peer_adam = torch.optim.Adam(peer.parameters(), 3e-4)

    def step(optimiser, loss):
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()  # waits for a GPU

    def our_step():
        with mixed_precision():
            loss = ours.loss(ours(measured), reference)
        step(our_adam, loss)

    def peer_step():
        peak = reference.amax(dim=(1, 2))
        step(peer_adam, peer_loss(peer(*dense)[:, None], reference[:, None], peak))

    note = (
        f"the published size, {COILS} coils of {MATRIX} x {MATRIX}; with the same untrained "
        f"weights, images are {apart[0]:.0e} apart in float32 and {apart[1]:.0e} in mixed precision"
    )
    return Result("VarNet step", "fastmri", *median_seconds(our_step, peer_step), 2, note)
