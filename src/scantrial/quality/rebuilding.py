"""Building the shipped model, its ruler and the learned heuristic from nothing."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike
from scantrial.base.progress import Progress
from scantrial.data.scan import Scan
from scantrial.data.virtual import virtual_patient
from scantrial.quality import pretraining
from scantrial.quality.anatomy import SLICES, textured
from scantrial.quality.heuristics import MEON_WEIGHTS
from scantrial.quality.model import RULER, QualityCard, QualityModel, write_weights
from scantrial.quality.rulers import write_ruler
from scantrial.quality.sources import scans_in
from scantrial.quality.training import model_folder

_RULER_SIGNAL = {"scalp": 1.3, "csf": 0.2, "grey": 1.0, "white": 0.8, "lesion": 1.3}
_NOISE_STACKS, _NOISE_STEPS, _MOTION_STACKS, _MOTION_STEPS = 800, 8000, 2000, 8000


def rebuild_quality(
    out: PathLike,
    scans: Sequence[PathLike] = (),
    *,
    effort: float = 1,
    seed: int = 0,
    force: bool = False,
    progress: bool = False,
) -> QualityModel:
    """Train a model from nothing, on virtual anatomy and on these files or folders of clean scans.

    Its labels are the true SNR of simulated noise, and whether motion was simulated. `effort`
    scales the number of examples and steps.
    """
    if not 0 < effort <= 100:
        raise InputError(f"The effort must be above 0 and at most 100, not {effort:g}.")
    noise_stacks, noise_steps, motion_stacks, motion_steps = (
        math.ceil(effort * count)
        for count in (_NOISE_STACKS, _NOISE_STEPS, _MOTION_STACKS, _MOTION_STEPS)
    )
    real = [found.read() for found in scans_in(scans, {})]
    bar = Progress(noise_steps + noise_steps // 2 + motion_steps, progress)
    with model_folder(out, force) as folder, bar.showing():
        bar.begin("Noise")
        examples = pretraining.noise_examples(real, noise_stacks, seed)
        noise = pretraining.noise_network(examples, noise_steps, seed, bar)
        bar.begin("The learned heuristic")
        meon = pretraining.meon_network(examples, noise_steps // 2, seed, bar)
        bar.begin("Motion")
        examples = pretraining.motion_examples(real, motion_stacks, seed)
        examples += pretraining.alike_examples(real, math.ceil(motion_stacks / 4), seed)
        motion = pretraining.motion_network(examples, motion_steps, seed, bar)
        model = QualityModel(_card(real), noise, motion)
        write_ruler(folder / RULER, _virtual_slice(), math.inf, model)
        write_weights(folder / MEON_WEIGHTS, meon)
        model.save(folder)
    return model


def _card(real: Sequence[Scan]) -> QualityCard:
    anatomy = f"virtual anatomy and {len(real)} real scans" if real else "virtual anatomy"
    learned = f"it learned the true SNR of noise added to {anatomy}"
    return QualityCard(
        basis=f"No person calibrated this model: {learned}.",
        calibrated=False,
        scans=[scan.fingerprint() for scan in real],
    )


def _virtual_slice() -> torch.Tensor:
    rng = np.random.default_rng(1)
    tissues = virtual_patient(rng, matrix=192, slices=SLICES, lesions=6)[0].tissues
    parts = [level * tissues[name].astype(np.float32) for name, level in _RULER_SIGNAL.items()]
    return textured(torch.from_numpy(np.sum(parts, axis=0)), rng)[SLICES // 2]
