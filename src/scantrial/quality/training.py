"""Trains a quality model for a site's own scans. This is `scantrial quality train`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import PathLike, lock_output_folder
from scantrial.base.progress import Progress
from scantrial.base.settings import Settings, validate_settings
from scantrial.data.cohort import Cohort
from scantrial.networks.gdn import output_to_db
from scantrial.quality.calibration import DEFAULT_ETA, calibrate, find_pass_mark
from scantrial.quality.heuristics import HEURISTICS
from scantrial.quality.make_ruler import LEVEL_STEP_DB, MAX_SNR_DB, write_ruler
from scantrial.quality.model import RULER, SHIPPED, QualityCard, QualityModel
from scantrial.quality.patches import TrainingExample, draw_patches, fit_network
from scantrial.quality.ruler import LEVELS, read_slice
from scantrial.quality.sets import VERSIONS, QualityCase, QualityLabels, draw_sets, render_versions
from scantrial.quality.tissue import NormalisedImages, normalise
from scantrial.quality.versions import apply_window, draw_noise, draw_window
from scantrial.training.loop import Training

_TARGET_PATCH_COUNT = 6000  # not counting those with filtered noise
_MAX_PATCHES_PER_IMAGE = 8
_NOISY_VERSIONS = VERSIONS - 1
_MAX_DB_ABOVE_SHIPPED = 3.0


class _TrainQualityOptions(Settings):
    eta: float = Field(ge=0, le=1)
    sets: int = Field(ge=1, le=20_000)
    steps: int = Field(ge=1, le=10_000_000)
    seed: int = Field(ge=0)


def train_quality(
    cohort: Cohort | PathLike,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    heuristic: str = "chen",
    eta: float = DEFAULT_ETA,
    sets: int = 300,
    steps: int = 1000,
    seed: int = 0,
    force: bool = False,
    progress: bool = False,
) -> QualityModel:
    """Fine-tune the shipped noise network on a cohort. The motion network is kept as it is.

    Args:
        cohort: the scans to train on, or their folder.
        out: the folder to write the model to.
        labels: a folder from `label_quality`. Its labelled sets are then the training sets, and
            they calibrate the scores and the pass mark. Without it, the model is uncalibrated.
        heuristic: gives the first scores: "chen", "weak-texture", "block-dct" or "meon".
        eta: the strength of calibration, from 0 to 1.
        sets: the number of training sets to draw if there are no labels.
        steps: the number of optimiser steps.
        seed: decides the slices, the noise and the batches.
        force: whether to replace a model that is already in `out`.
        progress: whether to show a progress bar.

    Example:
        >>> model = train_quality("cohorts/knee", "models/knee", labels="labels/knee", steps=10)
        >>> model.card.calibrated
        True
    """
    options = {"eta": eta, "sets": sets, "steps": steps, "seed": seed}
    validate_settings(_TrainQualityOptions, options, "quality train")
    heuristic_name = heuristic.strip().lower().replace("_", "-")
    if heuristic_name not in HEURISTICS:
        raise InputError(
            f"There is no heuristic '{heuristic}'. {suggest(heuristic_name, HEURISTICS)}"
        )
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    cases = None if labels is None else _read_labelled_sets(Path(labels))

    with claim_model_folder(out, force) as folder, Progress(steps, progress).showing() as bar:
        bar.begin("Scoring the training sets")
        cases = cases or draw_sets(cohort, sets, seed)
        shipped = QualityModel.load()
        # A heuristic is blind to interpolated noise, and would teach the network to ignore it.
        scores = torch.stack(
            [
                HEURISTICS[heuristic_name](images).minimum(
                    shipped.score(images) + _MAX_DB_ABOVE_SHIPPED
                )
                for images in render_versions(cases, cohort)
            ]
        )
        targets, pass_mark = scores, None
        if labels is not None:
            set_labels = [list(case.labels.values()) for case in cases]
            targets, pass_mark = (
                calibrate(scores, set_labels, eta),
                find_pass_mark(scores, set_labels),
            )
        examples = _draw_examples(cases, cohort, targets, np.random.default_rng(seed))

        bar.begin("Training")
        network = shipped.noise_network.requires_grad_()

        def loss(patches: Tensor, tissue_mask: Tensor, target: Tensor) -> Tensor:
            return functional.mse_loss(output_to_db(network(patches, tissue_mask)), target)

        settings = Training(learning_rate=2e-3, weight_decay=0.01)
        fit_network(
            network, examples, loss, steps=steps, settings=settings, seed=seed, progress=bar
        )
        card = _make_card(shipped.card, cases, heuristic_name, eta)
        model = QualityModel(card, network, shipped.motion_network)
        _write_model_ruler(folder / RULER, model, pass_mark)
        model.save(folder)
    return model


@contextmanager
def claim_model_folder(out: PathLike, force: bool) -> Iterator[Path]:
    """Hold the folder of a new quality model while it is written, and yield its path.

    Args:
        out: the folder.
        force: whether to replace a model that is already there.
    """
    if (Path(out) / QualityCard.FILE).exists() and not force:
        raise InputError(
            f"{out} already holds a model. Choose another folder, or pass --force to replace it."
        )
    with lock_output_folder(Path(out), QualityCard.KIND, force):
        yield Path(out)


def _read_labelled_sets(folder: Path) -> list[QualityCase]:
    labels = QualityLabels.read(folder)
    if labels.of != "sets":
        raise InputError(
            f"{folder} holds levels on a ruler, which can test a model but not train one. To "
            "train, run `scantrial quality label` without --ruler."
        )
    return labels.labelled_cases(folder)


def _draw_examples(
    cases: list[QualityCase], cohort: Cohort, targets: Tensor, rng: np.random.Generator
) -> list[TrainingExample]:
    """Draw patches of every version, with white and with filtered noise. `targets` is (sets, 5)."""
    patches_per_image = min(_TARGET_PATCH_COUNT // targets.numel() + 1, _MAX_PATCHES_PER_IMAGE)
    examples = []
    for case, images, scores in zip(cases, render_versions(cases, cohort), targets, strict=True):
        normalised = normalise(images)
        for _ in range(patches_per_image):
            examples += draw_patches(normalised, rng, scores)
            filtered = _add_filtered_noise(images[-1], case, rng)
            examples += draw_patches(filtered, rng, scores[:_NOISY_VERSIONS])
    return examples


def _add_filtered_noise(
    image: Tensor, case: QualityCase, rng: np.random.Generator
) -> NormalisedImages:
    """Return a set's noisy versions at the same SNRs, as from a scanner that interpolates."""
    window = draw_window(image.shape[0], image.shape[1], rng)
    images = apply_window(image, window).expand(_NOISY_VERSIONS, -1, -1)
    sd = normalise(image[None]).intensity * torch.tensor(case.noise[:_NOISY_VERSIONS])
    return normalise((images + sd[:, None, None] * draw_noise(images, rng, window)).abs())


def _make_card(
    shipped: QualityCard, cases: list[QualityCase], heuristic: str, eta: float
) -> QualityCard:
    rater_count = len({rater for case in cases for rater in case.labels})
    targets = f"the {heuristic} heuristic's scores of {len(cases)} sets"
    basis = f"This model is uncalibrated: it learned {targets}, with no labels."
    if rater_count:
        raters = "one rater" if rater_count == 1 else f"{rater_count} raters"
        basis = f"This model learned {targets}, calibrated by the labels of {raters} (eta {eta:g})."
    scans = sorted({*shipped.scans, *(case.scan for case in cases)})
    return QualityCard(basis=basis, calibrated=rater_count > 0, scans=scans)


def _write_model_ruler(folder: Path, model: QualityModel, pass_mark: float | None) -> None:
    """Write a new model's ruler from the shipped ruler's slice, which is no patient's.

    If the raters gave a pass mark, the levels are shifted so that one of them begins at it.
    """
    image = read_slice(SHIPPED / RULER)
    ruler = write_ruler(folder, image, math.inf, model)
    if pass_mark is not None:
        fractional_level = float(np.interp(pass_mark, ruler.scores, range(LEVELS))) + 0.5
        pass_level = min(max(round(fractional_level), 1), LEVELS - 1)
        max_snr_db = MAX_SNR_DB + LEVEL_STEP_DB * (fractional_level - pass_level)
        write_ruler(folder, image, math.inf, model, pass_level, max_snr_db)
