"""The motion score against TorchIO's simulator, with noise on both classes."""

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.quality_accuracy import scans
from scantrial.quality.model import QualityModel

# Each motion's size, and the order of the axes for TorchIO, which counts lines along its last.
MOTIONS = {
    "2 mm, 2 deg, across": ((2, 2), (0, 1, 2)),
    "2 mm, 2 deg, down": ((2, 2), (0, 2, 1)),
    "2 mm, 2 deg, partitions": ((2, 2), (2, 1, 0)),
    "up to that, across": (2, (0, 1, 2)),
}
_MAX_SLICES = 8


def against_torchio(data):
    import torchio

    model = QualityModel.load()
    torch.manual_seed(0)
    for kind in scans.PATTERNS:
        rng, assessments = np.random.default_rng(0), {motion: [] for motion in ("still", *MOTIONS)}
        for file in data.files(kind):
            volume, spacing = scans.load_volume(file)
            volume = volume[max(len(volume) - _MAX_SLICES, 0) // 2 :][:_MAX_SLICES]
            sd = scans.signal_of(volume) * 10 ** (-rng.uniform(20, 35) / 20)
            assessments["still"].append(model.assess(scans.with_noise(volume, sd, rng)))
            for motion, (size, order) in MOTIONS.items():
                affine = np.diag([*np.take(spacing, order), 1])
                # TorchIO turns about the origin, which belongs in the middle.
                affine[:3, 3] = -np.take(np.multiply(spacing, volume.shape), order) / 2
                image = torchio.ScalarImage(tensor=volume.transpose(order)[None], affine=affine)
                moved = torchio.RandomMotion(degrees=size, translation=size)(image).numpy()[0]
                assessments[motion].append(
                    model.assess(scans.with_noise(moved.transpose(order), sd, rng))
                )
        still = assessments.pop("still")
        flagged = _flagged_fraction(still)
        print(f"\n{kind}: {len(still)} patients; {flagged:.0%} of still scans are flagged")
        for motion, moved in assessments.items():
            slice_auroc = _auroc(_slices_of(still), _slices_of(moved))
            print(
                f"{motion:24} AUROC {_auroc(still, moved):.3f}, of slices {slice_auroc:.3f}; "
                f"{_flagged_fraction(moved):.0%} flagged"
            )


def _auroc(still, moved):
    scores = [assessment.motion for assessment in still + moved]
    return roc_auc_score([0] * len(still) + [1] * len(moved), scores)


def _slices_of(assessments):
    return [one_slice for assessment in assessments for one_slice in assessment.slices]


def _flagged_fraction(assessments):
    return np.mean([scan.motion >= scan.motion_passes_below for scan in assessments])
