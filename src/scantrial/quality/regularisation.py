"""Chooses a solver's regularisation weight with the help of the quality score.

The score only rises with the weight, so its maximum is the blurriest image. Here the score measures
the noise instead, and the weight is the one with the least error under that noise, by Stein's
unbiased risk estimate (SURE). That counts the detail that is lost and the noise that is left.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scantrial.physics.encoding import Encoding, TrajectoryEncoding
from scantrial.quality.model import QualityModel
from scantrial.quality.tissue import BLOCK_SIZE, normalise
from scantrial.quality.versions import draw_noise
from scantrial.recon.solvers import REGULARISATION, qpls

WeightedSolver = Callable[[Encoding, Tensor, float], Tensor]
# The perturbation, as a fraction of the noise, is above rounding and small enough to be linear.
_PERTURBATION = 0.3
_OUTER_FRACTION = 0.15  # of the samples
# Detail is also lost where nothing was measured, and no residual shows that.
_UNMEASURED_LOSS_FACTOR = 1.5
_MIN_LOG2_WEIGHT, _MAX_LOG2_WEIGHT = -14, 4


class _RiskEstimator:
    """Estimates the error of one slice's reconstruction by Monte Carlo SURE.

    Attributes:
        probe: a draw of unit noise on the measured samples, with which a solver is perturbed.
        sample_areas: the area of k-space that each sample stands for.
        is_air: (1, rows, columns) which pixels hold no tissue.
        intensity: the mean intensity of the tissue.
        noise_sd: the SD of the noise in the real and in the imaginary part of a sample.
    """

    def __init__(self, encoding: Encoding, samples: Tensor, model: QualityModel) -> None:
        self.encoding, self.samples = encoding, samples
        is_measured = samples != 0
        noise = draw_noise(samples, np.random.default_rng(0)).to(samples.device)
        self.probe = torch.where(is_measured, noise, 0)
        if isinstance(encoding, TrajectoryEncoding):
            self.sample_areas = 1 / encoding.density.clamp_min(1)
            self.is_fully_sampled = False
            radii = encoding.trajectory.norm(dim=2)
        else:
            self.sample_areas = is_measured.float()
            self.is_fully_sampled = bool(self.sample_areas.mean() > 0.9)
            down, across = (
                torch.arange(n, device=samples.device) / n - 0.5 for n in encoding.shape
            )
            radii = torch.hypot(down[:, None], across)

        # The quality score gives the noise in a lightly regularised image.
        image = qpls(encoding, samples)
        relative_sd = 10 ** (-model.score(image.abs()) / 20)
        smoothed = (functional.avg_pool2d(part, 5, 1, 2) for part in (image.real, image.imag))
        self.is_air = torch.hypot(*smoothed) < relative_sd * normalise(image.abs()).intensity / 2
        # Noisy air would pull the tissue's intensity down.
        normalised = normalise(image.abs().masked_fill(self.is_air, 0))
        self.intensity = float(normalised.intensity)
        image_sd = float(relative_sd * normalised.intensity)

        # The solver's gain for the probe turns that into the noise in the samples.
        step = _PERTURBATION * image_sd
        response = qpls(encoding, samples + step * self.probe) - image
        variances = functional.avg_pool2d(response.abs().square() / 2, BLOCK_SIZE, ceil_mode=True)
        tissue_mask = normalised.tissue_mask
        gain = float((variances * tissue_mask).sum() / tissue_mask.sum()) ** 0.5 / step
        noise_sd = image_sd / gain

        # The score takes aliasing for noise, but noise cannot exceed the outer samples' residual.
        is_outer = radii >= radii[is_measured[0].any(dim=0)].quantile(1 - _OUTER_FRACTION)
        residual = torch.where(is_outer, encoding.forward(image) - samples, 0)
        probe_residual = torch.where(is_outer, encoding.forward(response) / step - self.probe, 0)
        max_sd = float(residual.norm() / probe_residual.norm())
        if self.is_fully_sampled:
            # A full grid may be that of an interpolated image, whose outer samples hold nothing.
            max_sd = max(max_sd, noise_sd / 2)
        self.noise_sd = min(noise_sd, max_sd)

    def estimate(self, solve: WeightedSolver, weight: float) -> float:
        """Return the magnitude's squared error, up to a constant: lost detail plus noise left."""
        encoding, step = self.encoding, _PERTURBATION * self.noise_sd
        image = solve(encoding, self.samples, weight)
        perturbed = solve(encoding, self.samples + step * self.probe, weight)
        probe_residual = self.probe - encoding.forward(perturbed - image) / step
        residual_power = (encoding.forward(image) - self.samples).abs().square()
        noise_power = self.noise_sd**2 * probe_residual.abs().square()
        lost_detail = (self.sample_areas * (residual_power - noise_power)).sum()
        if not self.is_fully_sampled:
            lost_detail = _UNMEASURED_LOSS_FACTOR * lost_detail
        # Tissue's magnitude takes in only the noise that is in phase with it. Air's takes in all.
        change = torch.where(self.is_air, (perturbed - image).abs(), perturbed.abs() - image.abs())
        return float(lost_detail + (change / _PERTURBATION).square().sum())


@torch.no_grad()
def choose_weight(slices: Sequence[tuple[Encoding, Tensor]], solve: WeightedSolver) -> float:
    """Return the regularisation weight with the least estimated error, to two significant figures.

    Args:
        slices: a few slices, each as its encoding operator and its samples (1, coils, ...).
        solve: reconstructs an image from an operator, samples and a weight.
    """
    model, peak = QualityModel.load(), max(samples.abs().max() for _, samples in slices)
    estimators = [
        _RiskEstimator(encoding, samples / peak, model)
        for encoding, samples in slices
        if samples.any()
    ]
    estimators = [estimator for estimator in estimators if estimator.noise_sd > 0]
    if not estimators:
        return REGULARISATION

    @cache
    def risk(log2_weight: int) -> float:
        return sum(estimator.estimate(solve, 2.0**log2_weight) for estimator in estimators)

    # The search starts high, since the estimate is erratic where a weight is too light to matter.
    total_sd = sum(estimator.noise_sd for estimator in estimators)
    total_intensity = sum(estimator.intensity for estimator in estimators)
    start = round(math.log2(2 * total_sd / total_intensity))
    best = min(max(start, _MIN_LOG2_WEIGHT), _MAX_LOG2_WEIGHT)
    for step, end in ((-1, _MIN_LOG2_WEIGHT), (1, _MAX_LOG2_WEIGHT)):
        while best != end and risk(best + step) < risk(best):
            best += step
    # The minimum is refined to that of a parabola through the best weight and its neighbours.
    rise_below, rise_above = (max(risk(best + step) - risk(best), 0) for step in (-1, 1))
    offset = (rise_below - rise_above) / (2 * (rise_below + rise_above) or 1)
    return float(f"{2 ** (best + offset):.2g}")
