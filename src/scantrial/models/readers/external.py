"""The user's own frozen reader: a command, a Python function, an ONNX file or a MONAI bundle."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field
from scipy import special

from scantrial.base.errors import prefix_errors
from scantrial.external.cache import OutputCache
from scantrial.external.outputs import probability_of
from scantrial.external.program import find_program
from scantrial.external.settings import Activation, ExternalOptions
from scantrial.external.volume import Volume, Voxels
from scantrial.models.readers.base import Reader, ReaderShape
from scantrial.models.readers.whole_volume import (
    Structures,
    VolumeOutput,
    VolumeReader,
    VolumeReaderOptions,
)

_MAX_LOG_ODDS = 20  # which stands for the certainty of a mask

_Labels = Annotated[
    tuple[Annotated[int, Field(ge=0)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int) else value),
]


class ExternalReaderSettings(ExternalOptions, VolumeReaderOptions):
    """The table of a frozen reader of the user's.

    Attributes:
        activation: what turns an output of logits into probabilities. A network whose output can
            only be logits gets a sigmoid for one channel, and a softmax for several.
        label: the values of a label map, or the channels from 0, that are lesions. By default all
            above 0 are.
    """

    activation: Activation | None = None
    label: _Labels = ()

    def build(self, shape: ReaderShape) -> Reader:
        return ExternalReader(self, shape)


class ExternalReader(VolumeReader):
    def __init__(self, settings: ExternalReaderSettings, shape: ReaderShape) -> None:
        super().__init__(shape)
        self.settings = settings
        self.cache = OutputCache(self._run)

    def read_volumes(self, frames: Sequence[Volume], structures: Structures) -> VolumeOutput:
        maps, classes = [], []
        # A single structure is the lesion, whichever value the cohort's masks give it.
        labels = [self.settings.label, *(structures if len(structures) > 1 else ())]
        for volume, output in zip(frames, self.cache.outputs(frames), strict=True):
            with prefix_errors(self.settings.name):
                probabilities = np.stack([probability_of(output, values) for values in labels])
            probabilities = volume.grid.to_scan_order(probabilities)
            maps.append(probabilities[:, 0])
            if structures:
                of_structures = probabilities[:, -len(structures) :]
                background = 1 - of_structures.sum(axis=1, keepdims=True)
                classes.append(np.concatenate([background, of_structures], axis=1).argmax(axis=1))
        log_odds = special.logit(np.max(maps, axis=0)).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        return VolumeOutput(log_odds, np.stack(classes, 1).astype(np.int16) if classes else None)

    def _run(self, volumes: Iterable[Volume]) -> Iterator[Voxels]:
        return find_program(self.settings).read(volumes, self.settings.activation)
