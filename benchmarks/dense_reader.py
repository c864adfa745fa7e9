"""The dense reader's slice AUROC beside a MONAI U-Net's, and shared against trained for each arm.

    python -m benchmarks.dense_reader COHORT [--fits N] [--sharing]

The reader's settings were chosen on every third patient, and those are never tested here. Each fit
tests its own third of the cohort, so two fits test all the others. Times are CPU seconds.
"""

import argparse
import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from scipy import ndimage
from torch.nn import functional

import scantrial
from scantrial.device import mixed_precision, seeded, thread_limit
from scantrial.models.field_of_view import FieldOfView, sample_at
from scantrial.models.readers.classifier import standardise
from scantrial.stats.roc import roc_area
from scantrial.trial.fit import plan_fit
from scantrial.trial.plan import make_plan
from scantrial.trial.step import StepContext

FULL = {"full": {"sampling": "full"}}
OTHERS = {
    "lines-16": {"sampling": {"kind": "centre", "readouts": 16}},
    "64mT": {"sampling": "full", "scanner": "64mT"},
}
BLENDS = (0, 0.15, 0.3, 0.45)
UNET_BATCH_SIZE, UNET_LEARNING_RATE = 16, 3e-3


def plan_third(cohort, third, arms, **tables):
    """A plan that tests the second or the last of every three patients."""
    study = scantrial.Study(targets=["lesion"], reference="full", arms=arms, **tables)
    test, validation = tuple(cohort.patients[third::3]), tuple(cohort.patients[::9])
    train = tuple(patient for patient in cohort.patients if patient not in test + validation)
    split = replace(
        make_plan(study, cohort).splits[0], train=train, validation=validation, test=test
    )
    with mock.patch("scantrial.trial.plan.split_patients", return_value=[split]):
        return make_plan(study, cohort)


def read_arm(plan, arm, cache):
    """An arm's test rows, its model, and the seconds of each step that had to be computed."""
    fit, seconds = plan_fit(plan, arm), {}
    for step in fit.steps:
        if not step.is_stored(cache):
            start = time.process_time()
            step.store(step.compute(StepContext(cache)), cache)
            seconds[step.activity] = round(time.process_time() - start)
    print(f"{arm}: {seconds}", flush=True)
    return fit.evaluation.load(cache).table("predictions"), fit.model.load(cache), seconds


def load_volumes(plan, patients, model):
    """Each scan's patient, labels, images and masks, on the dense reader's grid."""
    subset, reader, volumes = plan.subset(patients), model.reader, []
    for member in subset.members:
        scan = plan.cohort.scan(member)
        size_mm = FieldOfView.of(scan, model.card.protocol).image_mm
        positions_mm = reader.positions(reader.grid_shape(size_mm))
        images = torch.from_numpy(scan.image()[:, 0])
        shape = [round(length / reader.pixel_mm) for length in size_mm]
        images = functional.interpolate(images, shape, mode="bilinear", antialias=True)
        masks = torch.from_numpy(subset.outlines(member, plan.targets[0]))[:, None]
        images, masks = (sample_at(volume, size_mm, positions_mm) for volume in (images, masks))
        patient = plan.cohort.members[member].patient
        volumes.append((patient, subset.labels[member][:, 0], standardise(images), masks))
    return volumes


def pad_centred(images, side):
    rows, columns = ((side - length) // 2 for length in images.shape[2:])
    return functional.pad(images, (columns, columns, rows, rows))


def train_unet(volumes, seconds):
    """Train for so many CPU seconds, on turned, zoomed, mirrored and shifted slices."""
    side = max(max(volume[2].shape[2:]) for volume in volumes)
    images, masks = (
        torch.cat([pad_centred(volume[part], side) for volume in volumes]) for part in (2, 3)
    )
    network = UNet(2, 1, 1, (16, 32, 64, 128), (2, 2, 2), num_res_units=2, norm="batch")
    network.to(memory_format=torch.channels_last)
    optimiser, loss = torch.optim.AdamW(network.parameters()), DiceCELoss(sigmoid=True, batch=True)
    start = time.process_time()
    while (progress := (time.process_time() - start) / seconds) < 1:
        factor = min(10 * progress, (1 + math.cos(math.pi * progress)) / 2)
        optimiser.param_groups[0]["lr"] = UNET_LEARNING_RATE * factor
        rows = torch.randint(len(images), (UNET_BATCH_SIZE,))
        angle, side = 0.6 * torch.rand(len(rows)) - 0.3, torch.randn(len(rows)).sign()
        zoom, shift = (0.1 * torch.randn(len(rows))).exp(), 0.08 * torch.randn(2, len(rows))
        cos, sin = zoom * angle.cos(), zoom * angle.sin()
        affine = torch.stack([cos * side, -sin, shift[0], sin * side, cos, shift[1]], dim=1)
        pairs = torch.cat([images[rows], masks[rows]], dim=1)
        grid = functional.affine_grid(affine.view(-1, 2, 3), pairs.shape, False)
        pairs = functional.grid_sample(pairs, grid, "bilinear", "border", False)
        with mixed_precision():
            logits = network(pairs[:, :1])
        loss(logits.float(), pairs[:, 1:]).backward()
        optimiser.step()
        optimiser.zero_grad()
    return network.eval()


@torch.no_grad()
def read_with_unet(network, volumes):
    """By blend, rows whose scores are made from the maps as the dense reader's are."""
    tables = {blend: [] for blend in BLENDS}
    for patient, labels, images, _ in volumes:
        scores = network(images).flatten(1).logsumexp(dim=1).numpy()
        for blend in BLENDS:
            blended = ndimage.convolve1d(scores, [blend / 2, 1 - blend, blend / 2], mode="nearest")
            rows = pd.DataFrame({"patient": patient, "truth": labels, "score": blended})
            tables[blend].append(rows.dropna())
    return {blend: pd.concat(parts) for blend, parts in tables.items()}


def unet_rows(plan, model, seconds):
    split = plan.splits[0]
    with seeded(0):
        network = train_unet(load_volumes(plan, split.train, model), seconds)
    validation, test = (load_volumes(plan, part, model) for part in (split.validation, split.test))
    return read_at_best_blend(network, validation, test)


def read_at_best_blend(network, validation, test):
    """Return the test rows, with the blend of neighbouring slices that did best on validation."""
    by_blend = read_with_unet(network, validation)
    best = max(BLENDS, key=lambda blend: area(by_blend[blend]).estimate().value)
    return read_with_unet(network, test)[best]


def area(rows):
    return roc_area(rows["truth"].to_numpy() == 1, rows["score"], np.array(rows["patient"], str))


def describe(fits):
    """Each fit's AUROC. Fits are not pooled, since the U-Net's scores are not calibrated."""
    return ", ".join(
        "{:.4f} ({:.3f} to {:.3f})".format(area(rows).estimate().value, *area(rows).interval())
        for rows in fits
    )


def compare_with_unet(cohort, fits, cache):
    dense, unet = [], []
    for third in range(1, 1 + fits):
        plan = plan_third(cohort, third, FULL)
        rows, model, seconds = read_arm(plan, "full", cache)
        dense.append(rows)
        unet.append(unet_rows(plan, model, seconds["training"]))
    print(f"dense reader: {describe(dense)}; pooled {describe([pd.concat(dense)])}")
    print(f"MONAI U-Net: {describe(unet)}", flush=True)


def compare_sharing(cohort, cache):
    sharing = plan_third(cohort, 1, FULL | OTHERS)
    # The full scan's own reader has been trained already, for the comparison with the U-Net.
    unshared = plan_third(cohort, 1, FULL | OTHERS, share_reader=False)
    for arm in FULL | OTHERS:
        alone = unshared if arm in OTHERS else plan_third(cohort, 1, FULL)
        shared, apart = (read_arm(plan, arm, cache)[0] for plan in (sharing, alone))
        difference = (area(shared) - area(apart)).estimate()
        low, high = difference.interval()
        print(
            f"{arm}: shared {describe([shared])}, trained for it {describe([apart])}, "
            f"difference {difference.value:+.4f} ({low:+.4f} to {high:+.4f})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=scantrial.Cohort)
    parser.add_argument("--fits", type=int, choices=(1, 2), default=2)
    parser.add_argument("--sharing", action="store_true", help="also compare the shared reader")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, thread_limit(1):
        compare_with_unet(options.cohort, options.fits, Path(folder))
        if options.sharing:
            compare_sharing(options.cohort, Path(folder))
