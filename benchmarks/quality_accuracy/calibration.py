"""Calibration by a simulated rater, who wants 24 dB of a brain and 17 dB of a heart."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.quality_accuracy import scans
from scantrial import import_cohort
from scantrial.quality.agreement import quality_agreement
from scantrial.quality.sets import Labels, draw_sets
from scantrial.quality.tissue import normalise
from scantrial.quality.training import train_quality

NEEDS_DB, WAVERING_DB = {"glioma": 24, "ACDC": 17}, 1
ETAS = (0, 0.4, 0.7, 0.85, 1)
SETS, STEPS = 120, 300


def sweep(data):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        taught, tested = (
            _labelled(scans.Data(data.folder, tuning), folder / name)
            for tuning, name in ((True, "taught"), (False, "tested"))
        )
        models = {"the shipped model": None}
        for eta in ETAS:
            out = models[f"eta {eta}"] = folder / f"model-{eta}"
            train_quality(taught[0], out, labels=taught[1], eta=eta, steps=STEPS)
        for name, model in models.items():
            found = quality_agreement(*tested, model=model).comparisons[0]
            print(f"{name}: agrees {found.accuracy:.1%}, class error {found.class_error:.2f}")


def _labelled(data, folder):
    """A cohort of 20 brains and 20 hearts, and the folder of the rater's labels."""
    folder.mkdir()
    files = [(kind, file.resolve()) for kind in NEEDS_DB for file in data.files(kind)[::-1][:20]]
    rows = [f"{kind}-{place},{file}" for place, (kind, file) in enumerate(files)]
    (folder / "scans.csv").write_text("\n".join(["patient,image", *rows]))
    cohort = import_cohort(folder / "scans.csv", folder / "cohort")
    places = {member.scan.fingerprint: index for index, member in enumerate(cohort.members)}
    cases, rng = draw_sets(cohort, SETS, seed=0), np.random.default_rng(0)
    for case in cases:
        kind = cohort.members[places[case.scan]].patient.split("-")[0]
        image = cohort.scan(places[case.scan]).image([case.slice])[0, 0, 0]
        added = np.multiply(case.noise, float(normalise(torch.from_numpy(image)[None]).intensity))
        snr_db = 20 * np.log10(
            scans.signal_of(image) / np.hypot(added, scans.own_noise(image, kind))
        )
        case.labels = {"rater": 1 + int(sum(snr_db < rng.normal(NEEDS_DB[kind], WAVERING_DB)))}
    Labels(of="sets", cases=cases).write(folder / "labels")
    return cohort, folder / "labels"
