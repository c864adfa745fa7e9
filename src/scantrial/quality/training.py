"""`quality train`: a model for one's own scans, from heuristic scores and perhaps labels."""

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
from scantrial.base.files import PathLike, owning
from scantrial.base.progress import Progress
from scantrial.base.settings import Settings, validated
from scantrial.data.cohort import Cohort
from scantrial.learning.loop import Training
from scantrial.networks.gdn import decibels
from scantrial.quality.calibration import ETA, anchors, calibrated
from scantrial.quality.fitting import fit, patches
from scantrial.quality.heuristics import HEURISTICS
from scantrial.quality.model import RULER, SHIPPED, QualityCard, QualityModel
from scantrial.quality.ruler import LEVELS, read_slice
from scantrial.quality.rulers import STEP_DB, TOP_DB, write_ruler
from scantrial.quality.sets import Case, Labels, draw_sets, versions_of
from scantrial.quality.tissue import levelled

_PATCHES = 8000  # in all


class _Options(Settings):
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
    eta: float = ETA,
    sets: int = 300,
    steps: int = 1000,
    seed: int = 0,
    force: bool = False,
    progress: bool = False,
) -> QualityModel:
    """Train the noise score on a cohort. It starts from the shipped model, and keeps its motion.

    Args:
        labels: a folder from `label_quality`. Its labelled sets are then the training sets, and
            calibrate the scores and the pass mark. With none, the model is uncalibrated.
        heuristic: "chen", "weak-texture", "block-dct" or "meon".
        eta: the strength of calibration, 0 to 1.
        sets: how many to draw, where there are no labels.
    """
    validated(_Options, {"eta": eta, "sets": sets, "steps": steps, "seed": seed}, "quality train")
    name = heuristic.strip().lower().replace("_", "-")
    if name not in HEURISTICS:
        raise InputError(f"There is no heuristic '{heuristic}'. {suggest(name, HEURISTICS)}")
    scans = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    cases = None if labels is None else _labelled(Path(labels))
    with model_folder(out, force) as folder, Progress(steps, progress).showing() as bar:
        bar.begin("Scoring the training sets")
        cases = cases or draw_sets(scans, sets, seed)
        scores = torch.stack([HEURISTICS[name](own) for own in versions_of(cases, scans)])
        given = [list(case.labels.values()) for case in cases]
        targets = scores if labels is None else calibrated(scores, given, eta)
        rng, examples = np.random.default_rng(seed), []
        for images, own in zip(versions_of(cases, scans), targets, strict=True):
            seen = levelled(images)
            for _ in range(min(_PATCHES // targets.numel() + 1, 8)):
                examples += patches(seen, rng, own)

        bar.begin("Training")
        start = QualityModel.load()
        network = start.noise.requires_grad_()

        def loss(images: Tensor, tissue: Tensor, target: Tensor) -> Tensor:
            return functional.mse_loss(decibels(network(images, tissue)), target)

        settings = Training(learning_rate=2e-3, weight_decay=0.01)
        fit(network, examples, loss, steps=steps, settings=settings, seed=seed, progress=bar)
        model = QualityModel(_card(start.card, cases, name, eta), network, start.motion)
        # Versions are a step apart, so a rater's own limit is half a step below the anchor.
        limit = None if labels is None else anchors(scores, given).mean() - scores.diff().mean() / 2
        _write_ruler(folder / RULER, model, limit)
        model.save(folder)
    return model


@contextmanager
def model_folder(out: PathLike, force: bool) -> Iterator[Path]:
    """Hold the folder that a new model goes into."""
    if (Path(out) / QualityCard.FILE).exists() and not force:
        raise InputError(
            f"{out} holds a model. Choose another name, or pass --force to replace it."
        )
    with owning(Path(out), QualityCard.KIND, force):
        yield Path(out)


def _labelled(folder: Path) -> list[Case]:
    labels = Labels.read(folder)
    if labels.of != "sets":
        raise InputError(f"{folder} holds levels on a ruler. To train, label without --ruler.")
    if cases := [case for case in labels.cases if case.labels]:
        return cases
    raise InputError(f"{folder} holds no label yet. Give some with `scantrial quality label`.")


def _card(start: QualityCard, cases: list[Case], heuristic: str, eta: float) -> QualityCard:
    raters = len({rater for case in cases for rater in case.labels})
    learned = f"the {heuristic} heuristic's scores of {len(cases)} sets"
    basis = f"This model is uncalibrated: it learned {learned}, with no labels."
    if raters:
        whose = "one rater" if raters == 1 else f"{raters} raters"
        basis = f"This model learned {learned}, calibrated by the labels of {whose} (eta {eta:g})."
    scans = sorted({*start.scans, *(case.scan for case in cases)})
    return QualityCard(basis=basis, calibrated=raters > 0, scans=scans)


def _write_ruler(folder: Path, model: QualityModel, limit: Tensor | None) -> None:
    """From the shipped ruler's slice, which is no patient's. The mark is the raters' `limit`."""
    image = read_slice(SHIPPED / RULER)
    ruler = write_ruler(folder, image, math.inf, model)
    if limit is not None:
        place = float(np.interp(float(limit), ruler.scores, range(LEVELS))) + 0.5
        level = min(max(round(place), 1), LEVELS - 1)
        write_ruler(folder, image, math.inf, model, level, TOP_DB + STEP_DB * (place - level))
