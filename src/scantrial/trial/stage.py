"""Work that is computed once, and what all the stages of one fit share."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from scantrial.acquisition.prepared import Fading, PreparedScans
from scantrial.acquisition.protocol import Acquisition
from scantrial.acquisition.sampling import Shots
from scantrial.base.files import digest
from scantrial.base.progress import Progress
from scantrial.base.version import code_fingerprint
from scantrial.learning.device import hardware
from scantrial.learning.examples import Examples, Scans
from scantrial.learning.storing import store_tensors
from scantrial.trial.plan import Plan

Tensors = dict[str, torch.Tensor]
Network = TypeVar("Network", bound=torch.nn.Module)


class Stage:
    """Work whose result is stored under a name made of everything that it depends on.

    `work` is in pixels of a reader's training, for the progress bar and the estimate of time.
    `needs` names the stages that must be stored before it can begin.
    """

    def __init__(
        self, folder: Path, key: object, work: float, compute: Callable[["Stage"], Tensors]
    ) -> None:
        self.name = digest(code_fingerprint(), key)
        self.path = folder / f"{self.name}.safetensors"
        self.checkpoint = folder / f"{self.name}-checkpoint.safetensors"
        self.work = work
        self.progress = Progress()
        self.needs: list[str] = []
        self.compute = compute

    def result(self) -> Tensors:
        try:
            return load_file(self.path)
        except (FileNotFoundError, SafetensorError):
            pass
        result = self.compute(self)
        store_tensors(self.path, result, {"hardware": hardware()})
        self.checkpoint.unlink(missing_ok=True)
        return result

    @property
    def stored(self) -> bool:
        """Whether its result is there, and whole."""
        try:
            with safe_open(self.path, "pt"):
                return True
        except (FileNotFoundError, SafetensorError):
            return False

    @property
    def hardware(self) -> str:
        """What computed the stored result, which on a cluster is not what writes the report."""
        with safe_open(self.path, "pt") as stored:
            return (stored.metadata() or {}).get("hardware", hardware())

    def loaded(self, network: Network) -> Network:
        """The network, with the weights that this stage gave."""
        stored = self.result()
        network.load_state_dict({name: stored[name] for name in network.state_dict()})
        return network


def sampling_tensors(acquisition: Acquisition) -> Tensors:
    """A learned sampling, as a stage stores it beside the weights."""
    if acquisition.trajectory:
        return {"/k": torch.from_numpy(acquisition.coordinates).contiguous()}
    return {f"/lines-{n}": torch.tensor(part.lines) for n, part in enumerate(acquisition.parts)}


class Chain:
    """One arm on one split with one seed: its patients, its scans, and its stages in order."""

    def __init__(self, plan: Plan, name: str, split: int, repeat: int, folder: Path) -> None:
        self.plan, self.name, self.repeat, self.folder = plan, name, repeat, folder
        self.arm, self.split = plan.study.arms[name], plan.splits[split]
        self.start = plan.starts[name][split]
        self.grid = self.start.full
        contrast = self.arm.lesion_contrast
        self.fading = Fading(contrast, plan.study.sham_edits) if contrast < 1 else None
        self.scans = PreparedScans(plan.cohort, self.grid, folder / "scans", self.fading)
        # The seed ignores the arm, so that arms differ by their design and not by their luck.
        self.seed = int(digest(plan.study.seed, self.split.fold, repeat)[:12], 16)
        self.train, self.validation, self.test = (
            plan.members(patients)
            for patients in (self.split.train, self.split.validation, self.split.test)
        )
        self.stages: dict[str, Stage] = {}

    def add(self, name: str, key: object, work: float, compute: Callable[[Stage], Tensors]) -> None:
        earlier = [stage.name for stage in self.stages.values()]
        # Only the last stages read test patients, so only those depend on their outlines.
        members = (
            self.train + self.validation + self.test * (name in ("score", "quality", "stress"))
        )
        outlines = map(self.plan.cohort.outline_fingerprint, members)
        edits = [self.fading, list(outlines)] if self.fading else []
        self.stages[name] = Stage(self.folder, [name, earlier, key, *edits], work, compute)
        self.stages[name].needs = earlier[-1:]

    def examples(self, members: list[int], scans: Scans | None = None) -> Examples:
        truth = {index: self.plan.truth[index] for index in members}
        return Examples.of(scans or self.scans, truth)

    def slices(self, members: list[int]) -> int:
        return sum(len(self.plan.truth[index]) for index in members)

    def draw(self, rng: np.random.Generator) -> Acquisition:
        """A mask of this arm's sampling, or its trajectory before any learning."""
        if isinstance(self.arm.sampling, Shots):
            return self.start
        return self.grid.drawn(self.arm.sampling, rng)

    @cached_property
    def acquisition(self) -> Acquisition:
        """The one sampling that this fit is tested and deployed with."""
        if "search" in self.stages:
            return self.grid.with_lines(self.stages["search"].result()["lines"].numpy())
        if not (self.arm.learns_with_reader or self.arm.learns_for_image):
            return self.start
        stored = self.stages["train" if self.arm.learns_with_reader else "design"].result()
        if self.start.trajectory:
            return self.start.with_trajectory(stored["/k"].numpy())
        parts = range(len(self.start.parts))
        return self.start.with_masks([stored[f"/lines-{n}"].numpy() for n in parts])

    @cached_property
    def least_centre(self) -> int:
        """The central lines that a learned mask must keep: three, if coil maps come from them."""
        coils = (self.grid.check(self.plan.cohort.scan(index)) for index in self.train)
        return 3 if (self.arm.reconstruction or self.arm.learns_for_image) and max(coils) > 1 else 1

    @property
    def path_signature(self) -> object:
        """All that a learned sampling starts from and is held to."""
        readout = self.start.readout
        return [self.start.signature(), readout.fov_mm, readout.duration_ms, readout.limits]
