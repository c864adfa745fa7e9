"""Readers that get a whole scan's images at once, and that no gradient trains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scantrial.data.targets import Segmentation
from scantrial.external.volume import Volume
from scantrial.models.readers.base import Reader, ReaderOptions

Structures = Sequence[Sequence[int]]  # for each class but the background, its mask values


class VolumeOutput(NamedTuple):
    """What such a reader makes of a scan, on the scan's grid.

    Attributes:
        log_odds: (slices, rows, columns) that a voxel lies in a lesion, in any frame.
        classes: (slices, frames, rows, columns), if structures are to be segmented.
    """

    log_odds: NDArray[np.float32]
    classes: Segmentation | None = None


class VolumeReader(Reader):
    """A slice's score is the highest in its map. A subclass supplies `read_volumes`."""

    def read_volumes(self, frames: Sequence[Volume], structures: Structures) -> VolumeOutput:
        raise NotImplementedError


class VolumeReaderOptions(ReaderOptions):
    """The table of a `VolumeReader`.

    Attributes:
        weights: these readers take no starting weights.
    """

    maps_lesions = True
