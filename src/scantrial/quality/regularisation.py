"""Choosing a solver's weight with the quality score.

The score only rises with the weight, so its maximum is the blurriest image. Here it measures the
noise, and the weight is the one of least error under that noise, by Stein's unbiased risk estimate.
That counts the detail that is lost as well as the noise that is left.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scantrial.physics.encoding import Encoding, TrajectoryEncoding
from scantrial.quality.distortions import noise_like
from scantrial.quality.model import QualityModel
from scantrial.quality.tissue import BLOCK, levelled
from scantrial.recon.solvers import REGULARISATION, qpls

Solver = Callable[[Encoding, Tensor, float], Tensor]
_NUDGE = 0.3  # of the noise: enough to stand above rounding, and little enough to be linear
_OUTER_SHARE = 0.15
_UNSEEN = 1.5  # detail is lost where nothing was measured too, and no residual shows that
_LEAST_OCTAVE, _MOST_OCTAVE = -14, 4


class _Slice:
    """One slice's samples, the SD of their noise, and a draw of noise to probe solvers with."""

    def __init__(self, encoding: Encoding, samples: Tensor, model: QualityModel) -> None:
        self.encoding, self.samples, held = encoding, samples, samples != 0
        self.probe = noise_like(samples, np.random.default_rng(0)).to(samples.device) * held
        self.is_whole = False
        if isinstance(encoding, TrajectoryEncoding):
            self.areas, radii = 1 / encoding.density.clamp_min(1), encoding.trajectory.norm(dim=2)
        else:
            down, across = (torch.arange(n, device=held.device) / n - 0.5 for n in encoding.shape)
            self.areas, radii = held.float(), torch.hypot(down[:, None], across)
            self.is_whole = bool(held.float().mean() > 0.9)

        image = qpls(encoding, samples)
        share = 10 ** (-model.score(image.abs()) / 20)
        smooth = (functional.avg_pool2d(part, 5, 1, 2) for part in (image.real, image.imag))
        self.air = torch.hypot(*smooth) < share * levelled(image.abs()).level / 2
        seen = levelled(image.abs() * ~self.air)  # noisy air would pull the level down
        in_image = float(share * seen.level)
        change = qpls(encoding, samples + _NUDGE * in_image * self.probe) - image
        blocks = functional.avg_pool2d(change.abs().square() / 2, BLOCK, ceil_mode=True)
        gain = float((blocks * seen.tissue).sum() / seen.tissue.sum()) ** 0.5 / (_NUDGE * in_image)
        self.level, self.sd = float(seen.level), in_image / gain
        # The score takes aliasing for noise, which cannot exceed the outer samples' misfit.
        outer = radii >= radii[held[0].any(dim=0)].quantile(1 - _OUTER_SHARE)
        misfit = encoding.forward(image) - samples
        of_noise = encoding.forward(change) / (_NUDGE * in_image) - self.probe
        most = float((misfit * outer).norm() / (of_noise * outer).norm())
        # But a whole grid may be an interpolated image's, whose outer samples hold nothing.
        self.sd = min(self.sd, max(most, self.sd / 2) if self.is_whole else most)

    def risk(self, solve: Solver, weight: float) -> float:
        """The squared error of the magnitude, but for a constant: lost detail, and noise."""
        encoding, nudge = self.encoding, _NUDGE * self.sd
        image = solve(encoding, self.samples, weight)
        nudged = solve(encoding, self.samples + nudge * self.probe, weight)
        passed = encoding.forward(nudged - image) / nudge
        misfit = (encoding.forward(image) - self.samples).abs().square()
        lost = self.areas * (misfit - self.sd**2 * (self.probe - passed).abs().square())
        # Tissue's magnitude takes in only the noise that is in phase with it. Air's takes in all.
        left = torch.where(self.air, (nudged - image).abs(), nudged.abs() - image.abs()) / _NUDGE
        return float((1 if self.is_whole else _UNSEEN) * lost.sum() + left.square().sum())


@torch.no_grad()
def chosen_weight(slices: Sequence[tuple[Encoding, Tensor]], solve: Solver) -> float:
    """The weight for `solve`, from a few slices' operators and samples (1, coils, ...)."""
    model, peak = QualityModel.load(), max(samples.abs().max() for _, samples in slices)
    probed = [_Slice(own, samples / peak, model) for own, samples in slices if samples.any()]
    probed = [own for own in probed if own.sd > 0]
    if not probed:
        return REGULARISATION

    @cache
    def risk(octave: int) -> float:
        return sum(own.risk(solve, 2.0**octave) for own in probed)

    # From above, since the estimate is erratic where a weight is too light to matter.
    start = round(math.log2(2 * sum(own.sd for own in probed) / sum(own.level for own in probed)))
    best = min(max(start, _LEAST_OCTAVE), _MOST_OCTAVE)
    for step, end in ((-1, _LEAST_OCTAVE), (1, _MOST_OCTAVE)):
        while best != end and risk(best + step) < risk(best):
            best += step
    below, above = (max(risk(best + step) - risk(best), 0) for step in (-1, 1))
    between = (below - above) / (2 * (below + above) or 1)  # the lowest point of a parabola
    return float(f"{2 ** (best + between):.2g}")
