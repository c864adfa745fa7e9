"""How often the gate stops and names simulated artefacts, and passes real scans without them."""

from collections import Counter, defaultdict

import numpy as np

from benchmarks.quality_accuracy import scans
from benchmarks.quality_accuracy import simulated_artefacts as simulated
from scantrial import QualityModel, read_scan

# Each simulation, and the reasons that name it. Skipped lines are a ghost of full strength.
SIMULATIONS = {
    simulated.spike: {"spike"},
    simulated.spike_in_one_slice: {"spike"},
    simulated.zipper: {"zipper"},
    simulated.nyquist_ghost: {"ghost"},
    simulated.periodic_ghost: {"ghost"},
    simulated.skipped_lines: {"fold-over", "ghost"},
    simulated.small_field_of_view: {"fold-over"},
    simulated.mostly_blank: {"blank slices"},
    simulated.one_blank_slice: {"blank slices"},
}
COHORTS = scans.PATTERNS | {"EMIDEC": "emidec_lge/images/*.nii.gz"}
OTHER_TUNING = [
    "ms_flair/patient07_flair*",
    "ulf_paired/fig6a_*",
    "raw_kspace/twixtools_gre.dat",
    "dicom/classic_ge_cine",
]
OTHER_TEST = [
    "ms_flair/patient[12]?_flair*",
    "ulf_paired/fig6b_*",
    "ulf_paired/fig7?_*",
    "raw_kspace/se_t1_sag_data.mat",
    "dicom/enhanced_siemens_xa10/6_1.dcm",
    "acdc_ed_es/original_layout/*/*_4d.nii.gz",
]
# Which samples a short scan measures, from their distances to the centre of k-space.
SAMPLINGS = {
    "central 9 lines": lambda down, across: np.abs(across) <= 4,
    "every 4th line": lambda down, across: (across % 4 == 0) | (np.abs(across) <= 4),
    "12 spokes": lambda down, across: np.any(
        [np.abs(down * np.cos(a) + across * np.sin(a)) <= 0.5 for a in np.arange(12) * np.pi / 12],
        0,
    ),
    "spiral": lambda down, across: (
        (np.hypot(down, across) - 3 * np.arctan2(down, across) / np.pi) % 6 < 1.2
    ),
}
_MAX_SLICES, _BASELINE_SCANS = 6, 12


def against_simulated(data):
    """Judge each whole scan as it is, and then up to six of its slices with each artefact."""
    model, rng = QualityModel.load(), np.random.default_rng(0)
    counts = defaultdict(Counter)
    for kind, file, volume in _load_volumes(data):
        clean = model.assess(volume)
        counts["clean"].update(scans=1, flagged=bool(clean.artefacts))
        if clean.artefacts:
            print(f"{file.name} is flagged as it is: {clean.artefacts}")
        volume = _some_slices(np.delete(volume, clean.left_out, axis=0))
        for simulate, reasons in SIMULATIONS.items():
            if reasons == {"blank slices"} and len(volume) < 3:
                continue
            axes = (0, 1, 2) if rng.random() < 0.5 else (0, 2, 1)
            corrupted = model.assess(simulate(volume.transpose(axes), rng).transpose(axes))
            for group in ("all", kind, "across" if axes[1] == 1 else "down"):
                counts[f"{simulate.__name__}, {group}"].update(
                    scans=1, failed=corrupted.verdict == "fail", named=corrupted.reason in reasons
                )
    for name, count in sorted(counts.items()):
        print(f"{name:32}", ", ".join(f"{int(number)} {key}" for key, number in count.items()))


def on_short_scans(data):
    """Count sound short scans that are flagged, against a record from 12 tuning patients."""
    model = QualityModel.load()
    for kind, pattern in COHORTS.items():
        tuning_volumes, test_volumes = (
            [_some_slices(scans.load_volume(file)[0]) for file in files]
            for files in (
                scans.PublicScans(data.folder, True).matching(pattern)[:_BASELINE_SCANS],
                data.matching(pattern),
            )
        )
        for name, sampling in SAMPLINGS.items():
            expected = model.expect(_undersample(volume, sampling) for volume in tuning_volumes)
            flagged = sum(
                bool(model.assess(_undersample(volume, sampling), expected).artefacts)
                for volume in test_volumes
            )
            print(f"{kind}, {name}: {flagged} of {len(test_volumes)} are flagged")


def _load_volumes(data):
    for kind, pattern in COHORTS.items():
        for file in data.matching(pattern):
            yield kind, file, scans.load_volume(file)[0]
    for pattern in OTHER_TUNING if data.tuning else OTHER_TEST:
        for file in sorted(data.folder.glob(pattern)):
            yield "other", file, read_scan(file).image()[:, 0, 0]


def _some_slices(volume):
    return volume[:: -(-len(volume) // _MAX_SLICES)]


def _undersample(volume, sampling):
    offsets = (np.fft.fftfreq(size, 1 / size).round() for size in volume.shape[1:])
    return np.abs(
        np.fft.ifft2(np.fft.fft2(volume) * sampling(*np.meshgrid(*offsets, indexing="ij")))
    )
