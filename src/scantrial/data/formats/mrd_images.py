"""Converting between a Scan and MRD images, whose x runs along the readout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import to_millimetres
from scantrial.data.formats.mrd import Attributes, Image
from scantrial.data.formats.pictures import Pictures
from scantrial.data.formats.readouts import rank_rows, sort_slices
from scantrial.data.formats.records import DIRECTIONS
from scantrial.data.geometry import centred_affine, to_radiological_view
from scantrial.data.scan import Scan, check_finite

MAGNITUDES = (0, 1, 5)  # image types: unstated, magnitude and complex
# These attributes override the header's directions, if an image was rotated or flipped.
_DIRECTION_ATTRIBUTES = ("ImageRowDir", "ImageColumnDir")
_AXIAL = np.array([[0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def slice_geometry(
    grid: Scan | Pictures, slice_index: int, middle: Sequence[int]
) -> dict[str, Any]:
    """Return a header's position and directions for a slice centred on the pixel `middle`.

    A scan that does not say how it lies in the patient counts as axial.
    """
    affine = np.eye(4) if grid.affine is None else grid.affine
    if grid.affine is None or not grid.oriented:
        affine = _AXIAL @ affine
    lps = np.diag([-1, -1, 1]) @ affine[:3]
    directions = (lps[:, :3] / np.linalg.norm(lps[:, :3], axis=0)).T
    return {
        "position": lps @ (*middle, slice_index, 1),
        **dict(zip(DIRECTIONS, directions, strict=True)),
    }


def make_image(
    plane: NDArray[Any],
    grid: Scan | Pictures,
    slice_index: int,
    attributes: Attributes,
    **fields: object,
) -> Image:
    """Return an MRD image of (rows, columns) pixels, positioned as one of a scan's slices.

    Args:
        fields: further fields of its header.
    """
    geometry = slice_geometry(grid, slice_index, [length // 2 for length in plane.shape])
    directions = {
        name: [f"{cosine:.8f}" for cosine in geometry[field]]
        for name, field in zip(_DIRECTION_ATTRIBUTES, DIRECTIONS, strict=False)
    }
    voxel_mm = 0 if grid.affine is None else np.linalg.norm(grid.affine[:3, :3], axis=0)
    fov_mm = np.multiply(voxel_mm, (*plane.shape, 1))
    all_attributes = {"DataRole": "Image", **directions, **attributes}
    return Image.of(plane.T, all_attributes, field_of_view=fov_mm, **geometry, **fields)


def scan_from_images(images: Sequence[Image], min_slices: int = 1) -> Scan:
    """Simulate k-space from one series of magnitude images, oriented as DICOM images are.

    Args:
        min_slices: how many slices the XML header announces.
    """
    heads, first = np.stack([image.head for image in images]), images[0]
    if np.ptp(heads["image_series_index"]):
        raise InputError("it holds several series of images. Send one in each session.")
    _, depth, height, width = first.pixels.shape
    directions = np.array([_read_directions(image) for image in images])
    position, fov_mm = heads["position"].astype(float), heads["field_of_view"].astype(float)
    check_finite(np.column_stack([position, fov_mm, directions.reshape(-1, 9)]))
    if np.ptp(heads["matrix_size"], axis=0).any() or np.ptp(directions, axis=0).max() > 2e-3:
        raise InputError("its images differ in size or orientation. Is it a localiser?")

    def rank_counters(*names: str) -> NDArray[np.int64]:
        return rank_rows(np.column_stack([heads[name] for name in names]).astype(np.int64))

    # A 3-D scan's images may share a slice counter, and differ only in position.
    position_ranks = np.unique(position.round(1), axis=0, return_inverse=True)[1].ravel()
    slice_counters = rank_rows(np.column_stack([rank_counters("slice"), position_ranks]))
    slices, centres = sort_slices(slice_counters, position, directions)
    if depth > 1 and centres is not None and (centres[-1] - centres[0]) @ directions[0, 2] < 0:
        slices = slices.max() - slices  # Slabs follow each other as their slices do.
    planes = np.stack(
        [slices, rank_counters("contrast", "set"), rank_counters("repetition", "phase")]
    )
    plane_shape = tuple(planes.max(axis=1) + 1)
    distinct_planes = rank_rows(planes.T).max() + 1
    if not len(images) == distinct_planes == np.prod(plane_shape):
        raise InputError("it is incomplete: an image is missing, or two have the same counters.")
    volume = np.empty((plane_shape[0], depth, *plane_shape[1:], width, height), np.float32)
    for image, (index, contrast, frame) in zip(images, planes.T, strict=True):
        magnitude = np.hypot.reduce(np.abs(image.pixels.astype(np.complex64)), axis=0)
        volume[index, :, contrast, frame] = magnitude.swapaxes(1, 2)
    volume = volume.reshape(-1, *volume.shape[2:])
    if len(volume) < min_slices:
        raise InputError(f"it is incomplete: it holds {len(volume)} of its {min_slices} slices.")

    voxel_mm = np.divide(to_millimetres(tuple(fov_mm[0])), (width, height, depth))
    voxel_mm[2] = voxel_mm[2] or 1
    if not (voxel_mm > 0).all():
        return replace(Scan.from_image(volume), format="ismrmrd")
    if centres is None or (len(centres) > 1 and depth > 1):
        first_images = np.unique(slices, return_index=True)[1]
        gaps_mm = np.linalg.norm(np.diff(position[first_images], axis=0), axis=1)
        if depth == 1 and len(gaps_mm) and gaps_mm.min() > 0.01 * voxel_mm[2]:
            voxel_mm[2] = np.median(gaps_mm)
        unoriented = Scan.from_image(volume, np.diag([*voxel_mm, 1]))
        return replace(unoriented, oriented=False, format="ismrmrd")
    steps = directions[0] * voxel_mm[:, None]
    if len(centres) > 1:
        steps[2] = (centres[-1] - centres[0]) / (len(centres) - 1)
        if np.abs(np.diff(centres, axis=0) - steps[2]).max() > 0.1 * np.linalg.norm(steps[2]):
            raise InputError("its slices are not evenly spaced. Is an image missing?")
    affine = centred_affine(steps, centres[0], (width // 2, height // 2, depth // 2))
    volume, affine = to_radiological_view(volume.transpose(3, 4, 0, 1, 2), affine, slice_axis=2)
    return replace(Scan.from_image(volume.transpose(2, 3, 4, 0, 1), affine), format="ismrmrd")


def _read_directions(image: Image) -> NDArray[np.float64]:
    """Return (3, 3) the LPS directions of an image's readout, phase encoding and normal."""
    attributes = image.attributes
    names = zip((*_DIRECTION_ATTRIBUTES, "ImageSliceDir"), DIRECTIONS, strict=True)
    return np.array([attributes.get(name, image.head[field]) for name, field in names], float)
