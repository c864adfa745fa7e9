"""What a user can say about a file that does not say it itself."""

from collections.abc import Sequence
from typing import TypedDict


class ReadOptions(TypedDict, total=False):
    """Each is needed only where a file is ambiguous, and the error then names it.

    Attributes:
        axes: a bare array's axes in order, such as "slice,coil,readout,phase".
        domain: whether a bare array holds "kspace" or an "image".
        part: which variable of a `.mat` file, or series number of a DICOM folder.
        trajectory_units: the units of a stored trajectory.
    """

    axes: str | Sequence[str] | None
    domain: str | None
    part: str | None
    trajectory_units: str | None
