"""`recon --regularisation auto` against every fixed weight, at three levels of noise."""

import numpy as np
import torch
from scipy.interpolate import CubicSpline

from benchmarks.quality_accuracy import scans
from scantrial import Scan, reconstruct
from scantrial.physics.coils import simulated_sensitivities
from scantrial.physics.fourier import fourier_resample, to_kspace
from scantrial.physics.similarity import similarity
from scantrial.physics.simulation import smooth_phase
from scantrial.protocol import masks
from scantrial.recon.regularised import SOLVERS, SolverSettings
from scantrial.recon.scans import coil_maps, reconstruct_with_solver

SIDE, SNRS_DB, PATIENTS = 128, (12, 21, 30), 2
SCANS = {"1 coil, all lines": (1, 128), "1 coil, 40%": (1, 52), "4 coils, 40%": (4, 52)}
OCTAVES = np.arange(-10, 2)


def against_fixed_weights(data):
    references = []
    for kind in scans.PATTERNS:
        for file in data.files(kind)[::7][: 1 if data.tuning else PATIENTS]:
            volume = torch.from_numpy(scans.load_volume(file)[0])
            references.append(fourier_resample(volume[len(volume) // 2], (SIDE, SIDE)).abs()[None])
    for name, (coils, lines) in SCANS.items():
        rng = np.random.default_rng(0)
        cases = [
            (reference, _simulate_scan(reference, coils, lines, snr, rng))
            for snr in SNRS_DB
            for reference in references
        ]
        for method in SOLVERS:
            psnrs = np.reshape([_psnrs(*case, method) for case in cases], (3, len(references), -1))
            fine_octaves = np.linspace(OCTAVES[0], OCTAVES[-1], 111)
            chosen, fixed = (
                psnrs[..., 0],
                CubicSpline(OCTAVES, psnrs[..., 1:], axis=2)(fine_octaves),
            )
            shortfall = fixed.max(axis=2) - chosen
            print(
                f"{name:18} {method:11} chosen {chosen.mean():.2f} dB, best fixed "
                f"{fixed.mean(axis=(0, 1)).max():.2f}; short of each scan's best by "
                f"{shortfall.mean(axis=1).round(2)} at {SNRS_DB} dB, at most {shortfall.max():.2f}",
                flush=True,
            )


def _simulate_scan(reference, coils, lines, snr_db, rng):
    maps = simulated_sensitivities(coils, SIDE, SIDE) if coils > 1 else 1
    kspace = to_kspace(reference * maps * torch.exp(1j * smooth_phase(SIDE, SIDE, rng))).numpy()
    sd = scans.signal_of(reference.numpy()) * 10 ** (-snr_db / 20)
    kspace = kspace + sd * rng.standard_normal((*kspace.shape, 2)) @ [1, 1j]
    offsets = np.arange(SIDE) - SIDE // 2
    kspace *= np.isin(offsets, masks.random(offsets, lines, 0.4, rng))
    return Scan.from_kspace(kspace[None, None, None])


def _psnrs(reference, scan, method):
    """Return the PSNR with the automatic weight, and then with each fixed one."""
    images, maps = [reconstruct(scan, method=method, regularisation="auto")], coil_maps(scan)
    for weight in 2.0**OCTAVES:
        solver = SolverSettings(kind=method, regularisation=weight).build()
        images.append(reconstruct_with_solver(scan, maps, solver, torch.device("cpu")))
    return [similarity(torch.from_numpy(image[:, 0, 0]), reference).psnr for image in images]
