"""The trial's images beside those of a Bloch simulation of the exported file.

`python -m tests.protocol.agreement` compares them for each example protocol at its full size.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from scantrial.data import virtual
from scantrial.data.measurement import Measurement
from scantrial.physics.constants import GAMMA_HZ_T
from scantrial.physics.resampling import sinc_matrix
from scantrial.protocol.card import make_card
from scantrial.protocol.file import ProtocolFile
from scantrial.protocol.pulseq import write_pulseq
from scantrial.protocol.signal_model import SignalModel
from scantrial.recon.stock import StockReconstruction
from scantrial.recon.zero_filled import ZeroFilled
from scantrial.simulation.coils import coil_sensitivities
from scantrial.simulation.forward import measure_slices
from scantrial.simulation.preparation import prepare
from tests.protocol.bloch import Tissue, play, receive

EXAMPLES = Path(__file__).parents[2] / "examples/protocols"
MAP_NAMES = {"white": "white", "grey": "grey", "csf": "csf", "lesion": "lesion", "fat": "scalp"}


class Agreement(NamedTuple):
    """The largest difference of a tissue's signal over white matter's, and the images' NRMSE."""

    signal_error: float
    nrmse: float
    signals: dict[str, float]
    images: np.ndarray


def played(protocol, folder):
    """Export a protocol, and play the file to the tissues of its card."""
    write_pulseq(folder / "scan.seq", protocol)
    card = make_card(protocol, "")
    tissues = {
        name: Tissue(tissue.density, tissue.t1_ms, tissue.t2_ms, tissue.shift_ppm)
        for name, tissue in card.tissues.items()
    }
    return card, play(folder / "scan.seq", tissues, field_t=card.field_t)


def tissue_maps(scan, shape):
    """Return (tissues, slices, *shape) a virtual patient's fractions."""
    maps = np.array([scan.tissues[name] for name in MAP_NAMES.values()], np.float32)
    down, across = map(sinc_matrix, maps.shape[2:], shape)
    return down @ maps @ across.T


def harmonic_hz(protocol):
    """Return (rows, columns) the magnet's uneven field in the middle slice."""
    sizes = zip(protocol.matrix, protocol.sequence.fov_mm, strict=True)
    down, across = np.meshgrid(
        *((np.arange(n) - n // 2) * mm / n for n, mm in sizes), indexing="ij"
    )
    return protocol.scanner.inhomogeneity_hz * (down**2 - across**2 / 2) / 100**2


def air_field_hz(protocol, air_ppm):
    """Return (slices, rows, columns) the field of a head's air cavities, from a coarse map."""
    zoom = (1, *np.divide(protocol.matrix, air_ppm.shape[1:]))
    return ndimage.zoom(air_ppm, zoom, order=1) * 1e-6 * GAMMA_HZ_T * protocol.field_t


def compare(protocol, folder, seed=0):
    """Scan one virtual patient both ways, with no noise, and compare the middle slice's brain."""
    stated = protocol.sequence
    scan, _ = virtual.virtual_patient(
        np.random.default_rng(seed),
        matrix=protocol.matrix[0],
        slices=stated.slices,
        contrast=(0.88, 0.88),
    )
    scan = replace(
        scan, affine=np.diag([*np.divide(stated.fov_mm, scan.matrix), stated.spacing_mm, 1])
    )
    model = SignalModel(field_t=protocol.field_t, source_signals=(), white_signal=1)
    protocol = protocol.model_copy(update={"signal_model": model}).without_noise()
    card, playback = played(protocol, folder)
    signals = playback.centre_signals()
    error = max(abs(signals[name] - card.tissues[name].signal) for name in signals)

    middle, prepared = stated.slices // 2, prepare(scan, protocol)
    trial, _ = measure_slices(prepared.slices([middle]), protocol)
    trial = trial.select(0, 0)
    # Both get the patient's phase, the magnet's field and the coils. All else is independent.
    phase = prepared.scan.coil_images(middle)[0, 0, 0].sgn().numpy()
    coil_maps = (
        coil_sensitivities(protocol.coils, protocol.matrix).numpy() if protocol.coils else None
    )
    maps = tissue_maps(scan, protocol.matrix)
    raw = receive(playback, maps * phase, coil_maps=coil_maps, b0_hz=harmonic_hz(protocol))
    samples = torch.zeros_like(trial.samples)
    for readout, values in zip(playback.readouts, raw, strict=True):
        labels = readout.labels
        if labels.get("SLC") == middle and not (labels.get("NOISE") or labels.get("NAV")):
            line = labels["LIN"] - protocol.matrix[1] // 2
            shot = labels["LIN"] if protocol.trajectory else protocol.masks[0].tolist().index(line)
            values = values[:, ::-1].copy() if labels.get("REV") else values
            samples[0, :, :, shot] = torch.from_numpy(values)
    bloch = Measurement(samples, trial.shape, trial.lines, trajectory=trial.trajectory)
    method = ZeroFilled() if protocol.trajectory else StockReconstruction()
    images = np.array([method(measurement)[0].numpy() for measurement in (trial, bloch)])
    # The trial's units are those of the scan's own image, in which white matter has this level.
    images[0] /= prepared.tissues[middle, 0].astype(float).sum() / maps[0, middle].sum()
    brain = ndimage.binary_fill_holes(maps[[0, 1, 3], middle].sum(axis=0) > 0.5)
    nrmse = np.linalg.norm((images[0] - images[1])[brain]) / np.linalg.norm(images[1][brain])
    return Agreement(error / signals["white"], float(nrmse), signals, images)


def main(paths):
    print("protocol, signal error, NRMSE, CSF, fat")
    for path in paths:
        protocol = ProtocolFile.read(path).build()
        if "grappa" in path.name:
            protocol = protocol.model_validate(
                dict(protocol) | {"coils": {"kind": "simulated", "count": 8}}
            )
        with tempfile.TemporaryDirectory() as folder:
            error, nrmse, signals, _ = compare(protocol, Path(folder))
        relative = (signals[name] / signals["white"] for name in ("csf", "fat"))
        print(path.stem, *(f"{value:.3f}" for value in (error, nrmse, *relative)), sep=", ")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]] or sorted(EXAMPLES.glob("*.toml")))
