"""Calibration by a simulated rater, who asks for 24 dB in a brain and 17 dB in a heart."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.quality_accuracy import scans
from scantrial import import_cohort
from scantrial.quality.agreement import quality_agreement
from scantrial.quality.sets import QualityLabels, draw_sets
from scantrial.quality.tissue import normalise
from scantrial.quality.training import train_quality

MIN_SNR_DB, RATER_SD_DB = {"glioma": 24, "ACDC": 17}, 1
ETAS = (0, 0.4, 0.7, 0.85, 1)
SETS, STEPS = 120, 300


def sweep(data):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        training, test = (
            _simulate_labels(scans.PublicScans(data.folder, tuning), folder / name)
            for tuning, name in ((True, "training"), (False, "test"))
        )
        models = {"the shipped model": None}
        for eta in ETAS:
            out = models[f"eta {eta}"] = folder / f"model-{eta}"
            train_quality(training[0], out, labels=training[1], eta=eta, steps=STEPS)
        for name, model in models.items():
            agreement = quality_agreement(*test, model=model).comparisons[0]
            print(
                f"{name}: agrees {agreement.accuracy:.1%}, class error {agreement.class_error:.2f}"
            )


def _simulate_labels(data, folder):
    """Return a cohort of 20 brains and 20 hearts, and the folder of the rater's labels."""
    folder.mkdir()
    files = [(kind, file.resolve()) for kind in MIN_SNR_DB for file in data.files(kind)[::-1][:20]]
    rows = [f"{kind}-{place},{file}" for place, (kind, file) in enumerate(files)]
    (folder / "scans.csv").write_text("\n".join(["patient,image", *rows]))
    cohort = import_cohort(folder / "scans.csv", folder / "cohort")
    member_by_scan = {member.scan.fingerprint: index for index, member in enumerate(cohort.members)}
    cases, rng = draw_sets(cohort, SETS, seed=0), np.random.default_rng(0)
    for case in cases:
        kind = cohort.members[member_by_scan[case.scan]].patient.split("-")[0]
        image = cohort.scan(member_by_scan[case.scan]).image([case.slice])[0, 0, 0]
        added = np.multiply(case.noise, float(normalise(torch.from_numpy(image)[None]).intensity))
        snr_db = 20 * np.log10(
            scans.signal_of(image) / np.hypot(added, scans.source_noise_sd(image, kind))
        )
        case.labels = {"rater": 1 + int(sum(snr_db < rng.normal(MIN_SNR_DB[kind], RATER_SD_DB)))}
    QualityLabels(of="sets", cases=cases).write(folder / "labels")
    return cohort, folder / "labels"
