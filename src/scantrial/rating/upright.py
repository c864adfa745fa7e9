"""Turns a scan's slices the way that radiologists view them, and names the picture's sides."""

from typing import Any, NamedTuple

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from scantrial.data.geometry import to_radiological_view
from scantrial.data.orientation import axis_codes
from scantrial.data.scan import Scan

_OPPOSITES = dict(zip("LRAPSI", "RLPAIS", strict=True))


class UprightImages(NamedTuple):
    """Images as they are shown.

    Attributes:
        images: (slices, rows, columns), with the slices in the scan's order.
        sides: the patient's directions at the top, right, bottom and left, such as "ALPR". It is
            None if the scan does not say how it lies, and the images are then as it stores them.
        to_scan: (3, 3) from an upright (row, column, 1) to the scan's own.
    """

    images: NDArray[Any]
    sides: str | None
    to_scan: NDArray[np.float64]


def turn_upright(images: NDArray[Any], scan: Scan) -> UprightImages:
    """Turn images (slices, rows, columns) that lie on a scan's grid."""
    if scan.affine is None or axis_codes(scan) is None:
        return UprightImages(images, None, np.eye(3))
    volume, affine = to_radiological_view(np.moveaxis(images, 0, -1), scan.affine, slice_axis=2)
    bottom, right, _ = orientations.aff2axcodes(affine)
    in_plane = np.ix_([0, 1, 3], [0, 1, 3])
    return UprightImages(
        images=np.moveaxis(volume, -1, 0),
        sides=_OPPOSITES[bottom] + right + bottom + _OPPOSITES[right],
        to_scan=np.linalg.solve(scan.affine, affine)[in_plane].round(6).astype(np.float64),
    )
