"""How often the server stops short scans of real gliomas that were spoilt, and passes the rest."""

import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import scantrial
from benchmarks.quality_accuracy.scans import PublicScans
from scantrial.serving.assembly import ReceivedScan
from scantrial.serving.assessment import Assessor
from scantrial.serving.limits import ServerLimits
from scantrial.simulation.noise import noise_sds
from scantrial.simulation.preparation import prepare
from scantrial.simulation.short_scan import simulate_short_scan

SAMPLINGS = {
    "32-lines": {"kind": "centre", "readouts": 32},
    "5-spirals": {"kind": "spiral", "shots": 5},
}
# Which of the readouts, numbered in order across k-space, are measured after the patient has moved.
MOVED_READOUTS = {
    "second half": lambda count, rng: np.arange(count) >= count // 2,
    "every other": lambda count, rng: np.arange(count) % 2 == 1,
    "random half": lambda count, rng: rng.permutation(count) < count // 2,
    "outer half": lambda count, rng: np.abs(np.arange(count) - count // 2 + 0.25) > count / 4,
}
_STUDY_PATIENTS, _SHIFT_MM = 14, 8


def through_the_server(data):
    """A study of 14 tuning patients gives the baselines. Every second test patient is judged."""
    tuning_files = PublicScans(data.folder, True).files("glioma")
    study_files = [tuning_files[n] for n in np.linspace(0, 21, _STUDY_PATIENTS).astype(int)]
    files = [file for file in data.files("glioma") if file not in study_files]
    gate, rng, verdicts = (
        scantrial.QualityModel.load(),
        np.random.default_rng(0),
        defaultdict(Counter),
    )
    for arm, model in _run_study(study_files).items():
        print(f"{arm}: {model.card.quality}")
        assessor, protocol = Assessor(model, gate, ServerLimits()), model.card.protocol
        for file in files[:: 1 if data.tuning else 2]:
            source = model.check(scantrial.read_scan(file)).scan
            scan = simulate_short_scan(source, protocol)
            noise_sd = noise_sds(prepare(source, protocol).noise, protocol)[0][0, 0]
            noise_sd *= np.sqrt(scan.kspace.shape[-2] / protocol.matrix[0])
            cases = {
                "sound": lambda scan, rng: scan,
                "a quarter of the SNR": partial(add_noise, sd=np.sqrt(4**2 - 1) * noise_sd),
            }
            for name, select in MOVED_READOUTS.items():
                cases[f"{name} moved"] = partial(move, select=select, shift_mm=_SHIFT_MM)
            for name, spoil in cases.items():
                verdicts[f"{arm}, {name}"][_judge(assessor, spoil(scan, rng))] += 1
    for name, counts in verdicts.items():
        print(f"{name:34}", ", ".join(f"{count} {key}" for key, count in counts.most_common()))


def add_noise(scan, rng, sd):
    """Add complex noise, whose parts have this SD, to the samples that were measured."""
    is_measured, kspace = scan.kspace != 0, scan.kspace.copy()
    kspace[is_measured] += sd * (rng.standard_normal((is_measured.sum(), 2)) @ [1, 1j])
    return replace(scan, kspace=kspace)


def move(scan, rng, select, shift_mm):
    """Shift the patient in a random direction, during the readouts that `select` picks."""
    if scan.trajectory is None:
        offsets = (np.arange(size) - size // 2 for size in scan.matrix)
        positions = np.stack(np.meshgrid(*offsets, indexing="ij"), axis=-1)
    else:
        positions = scan.trajectory[0, 0, 0]
    readouts = np.flatnonzero(scan.kspace.any(axis=(0, 1, 2, 3, 4)))
    has_moved = np.isin(np.arange(positions.shape[1]), readouts[select(len(readouts), rng)])
    angle = rng.uniform(0, 2 * np.pi)
    shift = shift_mm * np.array([np.cos(angle), np.sin(angle)]) / scan.voxel_mm[:2] / scan.matrix
    phases = np.exp(-2j * np.pi * (positions @ shift) * has_moved)
    return replace(scan, kspace=scan.kspace * phases.astype(np.complex64))


def _run_study(files):
    arms = {
        name: {"sampling": sampling, "scanner": "3T", "reconstruction": "rss"}
        for name, sampling in SAMPLINGS.items()
    }
    study = scantrial.Study(
        targets=["image"], reference="32-lines", test_share=0.15, image_slices=1, arms=arms
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = pd.DataFrame({"patient": range(len(files)), "image": [f.resolve() for f in files]})
        table.to_csv(folder / "scans.csv", index=False)
        cohort = scantrial.import_cohort(folder / "scans.csv", folder / "cohort")
        run = scantrial.run(study, cohort, folder / "run")
        return {arm: run.model(arm) for arm in arms}


def _judge(assessor, scan):
    received = ReceivedScan()
    received.set_scan(scan)
    result, _ = assessor.assess(assessor.start_result("stream"), received)
    if result.quality is None:
        return f"refused ({result.reason})"
    return result.quality_finding.answer
