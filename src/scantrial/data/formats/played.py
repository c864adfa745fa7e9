"""The readouts that a sequence played, which tell raw data where their samples lie in k-space."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class PlayedReadouts:
    """Every ADC of a sequence, in the order of playing. Axes are the sequence's x, y and z.

    The k-space of ADC `i` is `paths[path_index[i]] + offsets[i]`.

    Attributes:
        paths: each distinct way through k-space, as (samples, 3) in cycles/FOV.
        path_index: (adcs,) the path that each ADC follows.
        offsets: (adcs, 3) what is added to its path, such as a phase encoding, in cycles/FOV.
        slice_position_mm: (adcs,) the centre of the slice or slab that it reads.
        fov_mm: the field of view along x, y and z, over which k-space counts its cycles.
        labels: by Pulseq's name, such as "LIN" or "NAV", each label's (adcs,) values. Counters
            that are left out are worked out from k-space and the slice positions.
        slice_mm: the thickness of a 2-D slice, if it is known.
        excitation: (adcs,) the number of the excitation that each follows. It tells echoes from
            repetitions and finds navigators, where no labels do.
        matrix: the image's rows and columns. By default the image just holds the k-space.
        keeps_trajectory: whether to give a scan with a trajectory even if it lies on a grid.
        settings: the values of "tr_ms", "te_ms" and "ti_ms", where they are known.
        has_default_axes: whether a Siemens scanner maps its axes in the default way, "XYZ in TRA".
    """

    paths: Sequence[NDArray[np.float64]]
    path_index: NDArray[np.int64]
    offsets: NDArray[np.float64]
    slice_position_mm: NDArray[np.float64]
    fov_mm: tuple[float, float, float]
    labels: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    slice_mm: float | None = None
    excitation: NDArray[np.int64] | None = None
    matrix: tuple[int, int] | None = None
    keeps_trajectory: bool = False
    settings: Mapping[str, Sequence[float]] = field(default_factory=dict)
    has_default_axes: bool = True

    @property
    def lengths(self) -> NDArray[np.int64]:
        """(adcs,) each ADC's number of samples."""
        return np.array([len(path) for path in self.paths], np.int64)[self.path_index]

    def label(self, name: str) -> NDArray[np.int64]:
        """Return (adcs,) a label's values. As in Pulseq, one that is never set is 0."""
        return np.asarray(self.labels.get(name, np.zeros_like(self.path_index)), np.int64)

    def kspace(self, adc: int) -> NDArray[np.float64]:
        """Return (samples, 3) an ADC's coordinates in cycles/FOV."""
        return self.paths[self.path_index[adc]] + self.offsets[adc]


class ExpectedSequence(NamedTuple):
    """A model's own sequence, which serves only raw data that cannot speak for themselves.

    Attributes:
        load: builds its readouts, which takes time. It raises `InputError` if there are none.
        has_trajectory: whether it is non-Cartesian.
    """

    load: Callable[[], PlayedReadouts]
    has_trajectory: bool
