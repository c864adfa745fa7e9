"""The stage in which a transformer teaches itself, from a fit's training scans alone."""

import numpy as np
import torch

from scantrial.acquisition.protocol import Acquisition
from scantrial.acquisition.sampling import Gaussian
from scantrial.learning.device import seeded
from scantrial.learning.examples import Examples
from scantrial.learning.imaging import reconstructed, spread_over, train_imaging
from scantrial.learning.loop import weights_of
from scantrial.learning.samplers import Sampler
from scantrial.physics.similarity import similarity
from scantrial.readers.pretrainable import Pretraining
from scantrial.recon.base import SelfTaught
from scantrial.trial.stage import Chain, Stage, Tensors

PSNR = "/psnr"
_RATED_SCANS, _RATED_SLICES = 20, 3


def pretrain(core: SelfTaught, settings: Pretraining, chain: Chain, stage: Stage) -> Tensors:
    """The core's weights, and the PSNR with which it restores validation scans."""
    grid, sampling = chain.grid.still, Gaussian(kind="gaussian", acceleration=settings.acceleration)

    def acquire(rng: np.random.Generator) -> Acquisition:
        return grid if core.hides_itself else grid.drawn(sampling, rng)

    unlabelled = {index: chain.plan.truth[index][:, :0] for index in chain.train}
    train_imaging(
        core,
        Examples.of(chain.scans, unlabelled),
        grid,
        Sampler(acquire),
        steps=settings.steps,
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        seed=chain.seed,
        checkpoint=stage.checkpoint,
        after_step=lambda steps: stage.progress.advance(stage.work * steps / settings.steps),
    )
    decibels, rng = [], np.random.default_rng(chain.seed)
    for place in spread_over(len(chain.validation), _RATED_SCANS):
        scan = chain.scans.scan(chain.validation[place])
        chosen = spread_over(scan.slices, _RATED_SLICES).tolist()
        with seeded(chain.seed):
            images = reconstructed(scan, acquire(rng), core, chosen)
        true = grid.references([(scan, index) for index in chosen])
        decibels.append(similarity(images.flatten(0, 1), true.flatten(0, 1)).psnr)
    return weights_of(core) | {PSNR: torch.tensor(np.mean(decibels))}
