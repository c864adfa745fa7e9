"""Cases as small pictures that a page lays out itself. They cost far less than a figure."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.report.page import data_url
from scantrial.report.pictures import find_white
from scantrial.report.results import ClassificationCase
from scantrial.report.slice_pictures import encode_slice

_MAX_SIDE_PX = 320


class Tiles(NamedTuple):
    """One case as each arm saw it.

    Attributes:
        images: data URLs, by arm.
        shape: the rows and columns of the grid on which the outline lies.
        outline: an SVG path along the edges of the lesion's pixels.
        centre: of the thickest lesion, in percent of the width and of the height.
    """

    images: dict[str, str]
    shape: tuple[int, ...]
    outline: str
    centre: tuple[int, int]


def draw_tiles(case: ClassificationCase) -> Tiles:
    assert case.outline is not None
    affine, images = np.diag([case.aspect, 1.0, 1.0, 1.0]), {}
    for arm, image in case.images.items():
        white = find_white(image)
        picture = encode_slice(image, affine, oriented=False, max_side=_MAX_SIDE_PX, white=white)
        images[arm] = data_url(picture, "jpeg")
    return Tiles(images, case.outline.shape, _trace_edges(case.outline), _find_centre(case.outline))


def _find_centre(mask: NDArray[np.bool_]) -> tuple[int, int]:
    if not mask.any():
        return 50, 50
    deepest = np.unravel_index(ndimage.distance_transform_edt(mask).argmax(), mask.shape)
    down, across = 100 * np.add(deepest, 0.5) / mask.shape
    return round(across), round(down)


def _trace_edges(mask: NDArray[np.bool_]) -> str:
    padded = np.pad(mask, 1)
    tops = np.argwhere(np.diff(padded[:, 1:-1], axis=0))
    sides = np.argwhere(np.diff(padded[1:-1], axis=1))
    edges = [f"M{column} {row}h1" for row, column in tops]
    return "".join(edges + [f"M{column} {row}v1" for row, column in sides])
