"""The stage that finds what an arm's images score with the shipped quality model."""

import torch

from scantrial.base.errors import InputError
from scantrial.quality.expected import Expected
from scantrial.trial.imaging import Imaging, gate
from scantrial.trial.stage import Stage, Tensors

_MOST_SCANS = 12


class Grading:
    """Of validation scans, and training scans if those are few. A server judges new scans by it."""

    def __init__(self, imaging: Imaging) -> None:
        self.imaging, chain = imaging, imaging.chain
        self._members = (chain.validation + chain.train)[:_MOST_SCANS]
        scans = chain.plan.fingerprint(self._members)
        key = [chain.start.signature(), imaging.signature, scans, gate().edition]
        work = chain.slices(self._members) * imaging.work(chain.arm.reconstruction)
        chain.add("grade", key, work, self._grade)

    @property
    def expected(self) -> Expected | None:
        """None if the images show no anatomy."""
        stored = self.imaging.chain.stages["grade"].result()
        return Expected(**{name: float(own) for name, own in stored.items()}) if stored else None

    def _grade(self, stage: Stage) -> Tensors:
        chain, made = self.imaging.chain, []
        for member in self._members:
            images = self.imaging.images(chain.scans.scan(member))[:, 0]
            if not chain.grid.scanner.remakes_images:  # so without any oversampling
                source = chain.plan.cohort.scan(member)
                images = chain.grid.at_own_pixels(source, chain.grid.on_grid_of(source, images))
            made.append(images)
            stage.progress.advance(stage.work / len(self._members))
        try:
            expected = gate().expect(made)
        except InputError:
            return {}
        return {name: torch.tensor(own) for name, own in expected}
