"""The motion score against TorchIO's simulator, with noise on both classes."""

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.quality_accuracy import scans
from scantrial.quality.model import QualityModel

# TorchIO counts lines along its last axis. Here is the order that it is given ours in.
WAYS = {
    "2 mm, 2 deg, across": ((2, 2), (0, 1, 2)),
    "2 mm, 2 deg, down": ((2, 2), (0, 2, 1)),
    "2 mm, 2 deg, partitions": ((2, 2), (2, 1, 0)),
    "up to that, across": (2, (0, 1, 2)),
}
_MOST_SLICES = 8


def against_torchio(data):
    import torchio

    model = QualityModel.load()
    torch.manual_seed(0)
    for kind in scans.PATTERNS:
        rng, found = np.random.default_rng(0), {way: [] for way in ("still", *WAYS)}
        for file in data.files(kind):
            volume, spacing = scans.volume_of(file)
            volume = volume[max(len(volume) - _MOST_SLICES, 0) // 2 :][:_MOST_SLICES]
            sd = scans.signal_of(volume) * 10 ** (-rng.uniform(20, 35) / 20)
            found["still"].append(model.assess(scans.with_noise(volume, sd, rng)))
            for way, (size, order) in WAYS.items():
                affine = np.diag([*np.take(spacing, order), 1])
                # TorchIO turns about the origin, which belongs in the middle.
                affine[:3, 3] = -np.take(np.multiply(spacing, volume.shape), order) / 2
                image = torchio.ScalarImage(tensor=volume.transpose(order)[None], affine=affine)
                moved = torchio.RandomMotion(degrees=size, translation=size)(image).numpy()[0]
                found[way].append(model.assess(scans.with_noise(moved.transpose(order), sd, rng)))
        still = found.pop("still")
        print(f"\n{kind}: {len(still)} patients; {_flagged(still):.0%} of still scans are flagged")
        for way, moved in found.items():
            by_slice = ([s for own in scans_ for s in own.slices] for scans_ in (still, moved))
            print(
                f"{way:24} AUROC {_auroc(still, moved):.3f}, of slices {_auroc(*by_slice):.3f}; "
                f"{_flagged(moved):.0%} flagged"
            )


def _auroc(still, moved):
    return roc_auc_score([0] * len(still) + [1] * len(moved), [own.motion for own in still + moved])


def _flagged(assessments):
    return np.mean([own.motion >= own.motion_passes_below for own in assessments])
