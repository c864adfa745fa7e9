"""Trains every network of the shipped quality model, and writes its folder."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike
from scantrial.base.progress import Progress
from scantrial.data.scan import Scan
from scantrial.data.virtual import virtual_patient
from scantrial.quality.heuristics import MEON_WEIGHTS_FILE
from scantrial.quality.make_ruler import write_ruler
from scantrial.quality.model import RULER, QualityCard, QualityModel, write_weights
from scantrial.quality.scoring import find_scans
from scantrial.quality.training import claim_model_folder
from tools.rebuild_quality import pretraining
from tools.rebuild_quality.phantoms import SLICES, add_texture

_RULER_TISSUE_SIGNALS = {"scalp": 1.3, "csf": 0.2, "grey": 1.0, "white": 0.8, "lesion": 1.3}
_NOISE_STACKS, _NOISE_STEPS = 800, 8000
_MOTION_STACKS, _MOTION_STEPS = 2000, 8000


def rebuild_quality(
    out: PathLike,
    scans: Sequence[PathLike] = (),
    *,
    effort: float = 1,
    seed: int = 0,
    force: bool = False,
    progress: bool = False,
) -> QualityModel:
    """Train a quality model from scratch, on virtual anatomy and any real scans.

    Its labels are the true SNR of simulated noise, and whether motion was simulated.

    Args:
        out: the folder to write the model to.
        scans: files, folders or cohorts of clean scans.
        effort: scales the number of examples and of steps.
        seed: decides the examples and the initial weights.
        force: whether to replace a model that is already in `out`.
        progress: whether to show a progress bar.
    """
    if not 0 < effort <= 100:
        raise InputError(f"--effort must be above 0 and at most 100, not {effort:g}.")
    noise_stacks, noise_steps, motion_stacks, motion_steps = (
        math.ceil(effort * count)
        for count in (_NOISE_STACKS, _NOISE_STEPS, _MOTION_STACKS, _MOTION_STEPS)
    )
    meon_steps, still_stacks = noise_steps // 2, math.ceil(motion_stacks / 4)
    real_scans = [source.read() for source in find_scans(scans, {})]
    bar = Progress(noise_steps + meon_steps + motion_steps, progress)
    with claim_model_folder(out, force) as folder, bar.showing():
        bar.begin("Training the noise network")
        examples = pretraining.simulate_noise_examples(real_scans, noise_stacks, seed)
        noise_network = pretraining.train_noise_network(examples, noise_steps, seed, bar)
        bar.begin("Training the learned heuristic")
        meon = pretraining.train_meon(examples, meon_steps, seed, bar)
        bar.begin("Training the motion network")
        examples = pretraining.simulate_motion_examples(real_scans, motion_stacks, seed)
        examples += pretraining.simulate_thin_slice_examples(real_scans, still_stacks, seed)
        motion_network = pretraining.train_motion_network(examples, motion_steps, seed, bar)

        model = QualityModel(_make_card(real_scans), noise_network, motion_network)
        write_ruler(folder / RULER, _simulate_ruler_slice(), math.inf, model)
        write_weights(folder / MEON_WEIGHTS_FILE, meon)
        model.save(folder)
    return model


def _make_card(real_scans: Sequence[Scan]) -> QualityCard:
    anatomy = "virtual anatomy" + (f" and {len(real_scans)} real scans" if real_scans else "")
    targets = f"the true SNR of noise added to {anatomy}"
    return QualityCard(
        basis=f"No person calibrated this model: it learned {targets}.",
        calibrated=False,
        scans=[scan.fingerprint() for scan in real_scans],
    )


def _simulate_ruler_slice() -> torch.Tensor:
    """Return a virtual FLAIR slice (192, 192) with no noise."""
    rng = np.random.default_rng(1)
    tissues = virtual_patient(rng, matrix=192, slices=SLICES, lesions=6)[0].tissues
    parts = [
        signal * tissues[name].astype(np.float32) for name, signal in _RULER_TISSUE_SIGNALS.items()
    ]
    return add_texture(torch.from_numpy(np.sum(parts, axis=0)), rng)[SLICES // 2]
