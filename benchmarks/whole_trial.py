"""A whole trial of the gliomas, from files to an answer, beside a script of MONAI and fastMRI.

    python -m benchmarks.whole_trial lgg_flair/participants.csv

Both compare the full scan with 16 central lines, on the same split, with one thread. scantrial has
its default settings. The script gets `TARGET` times as long, and then half as long for as long as
it stays as accurate. Times are CPU seconds.
"""

import sys
import tempfile
import time
from pathlib import Path

import fastmri
import nibabel
import numpy as np
import pandas as pd
import torch
from torch.nn import functional

import scantrial
from benchmarks.dense_reader import area, read_at_best_blend, train_unet
from scantrial.device import seeded, thread_limit
from scantrial.trial.plan import make_plan

LINES = {"full": 256, "short": 16}
TARGET = 3
AUROC_TOLERANCE = 0.003
GRID = (96, 96)  # about as coarse as the dense reader's own, since finer grids train too slowly
STUDY = scantrial.Study(
    targets=["lesion"],
    reference="full",
    test_share=0.5,
    arms={
        "full": {"sampling": "full"},
        "short": {"sampling": {"kind": "centre", "readouts": LINES["short"]}},
    },
)


def load_patient(row, folder, lines):
    """Return the patient, and their labels, zero-filled images and masks."""
    images, masks = (
        torch.from_numpy(nibabel.load(folder / name).get_fdata(dtype=np.float32).T.copy())[:, None]
        for name in (row.image, row.mask)
    )
    kspace = fastmri.fft2c(torch.stack([images, torch.zeros_like(images)], dim=-1))
    offsets = torch.arange(images.shape[-1]) - images.shape[-1] // 2
    is_measured = (offsets >= -lines // 2) & (offsets < lines // 2)
    images = fastmri.complex_abs(fastmri.ifft2c(kspace * is_measured[:, None]))
    labels = masks.flatten(1).any(dim=1).numpy()
    images, masks = (functional.interpolate(part, GRID, mode="area") for part in (images, masks))
    return row.participant_id, labels, (images - images.mean()) / images.std(), masks.clamp(0, 1)


def script_aurocs(manifest, split, seconds):
    """Train a U-Net for each arm, sharing the seconds between them, and return the test AUROCs."""
    table, aurocs = pd.read_csv(manifest), []
    for lines in LINES.values():
        start = time.process_time()
        train, validation, test = (
            [
                load_patient(row, manifest.parent, lines)
                for row in table[table["participant_id"].isin(patients)].itertuples()
            ]
            for patients in (split.train, split.validation, split.test)
        )
        with seeded(0):
            network = train_unet(train, seconds / len(LINES) - (time.process_time() - start))
        aurocs.append(area(read_at_best_blend(network, validation, test)).estimate().value)
    return np.array(aurocs)


def compare(manifest, folder):
    start = time.process_time()
    cohort = scantrial.import_cohort(manifest, folder / "cohort")
    rows = scantrial.run(STUDY, cohort, folder / "run", jobs=1).table()
    our_seconds = time.process_time() - start
    ours = np.array([area(rows[rows["arm"] == arm]).estimate().value for arm in LINES])
    print(f"scantrial: {our_seconds:.0f} s, AUROCs {ours.round(4)}", flush=True)
    split, ratio = make_plan(STUDY, cohort).splits[0], TARGET
    while True:
        theirs = script_aurocs(manifest, split, ratio * our_seconds)
        print(f"The script, in {ratio} times as long: AUROCs {theirs.round(4)}", flush=True)
        if (theirs < ours - AUROC_TOLERANCE).any():
            return
        ratio /= 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, thread_limit(1):
        compare(Path(sys.argv[1]), Path(temporary))
