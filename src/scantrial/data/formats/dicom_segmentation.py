"""DICOM segmentations (SEG) and radiotherapy structure sets (RTSTRUCT), as label maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from pydicom import Dataset

from scantrial.base.errors import InputError
from scantrial.data.formats.dicom_files import (
    FrameHeader,
    decode_pixels,
    open_dataset,
    suppress_warnings,
)
from scantrial.data.formats.dicom_frames import read_position, read_steps
from scantrial.data.formats.dicom_series import (
    MASK_MODALITIES,
    describe_mask,
    index_files,
    list_dicom_files,
)
from scantrial.data.geometry import RAS_TO_LPS, Grid, centred_affine
from scantrial.data.scan import check_size
from scantrial.data.segments import Segment, choose_segments
from scantrial.data.volume import Volume

Floats = NDArray[np.float64]
_ANATOMY_CODES = ("123037004", "T-D000A", "91723000")  # "anatomical structure"
_MAX_PLANE_OFFSET = 0.1  # of the spacing, for a plane to lie on a slice
_MIN_GAP_MM = 0.05  # between two planes
_EDGE_PIXELS = 0.01  # a pixel's centre this near to a contour lies on it


def read_mask(path: Path, names: Sequence[str], grid: Grid, scan_uids: frozenset[str]) -> Volume:
    """Read a segmentation or structure set on a grid of its own.

    Args:
        path: the file, or a folder that holds one.
        names: the segments to read. `choose_segments` gives the default.
        grid: that of its image, whose spacing stands in where the file states none.
        scan_uids: those of the image's series and frame of reference, if it is DICOM.
    """
    if path.is_dir():
        masks = index_files(list_dicom_files(path)).masks
        if len(masks) != 1:
            raise InputError(f"it holds {len(masks)} DICOM segmentations. Name one's file.")
        path = masks[0].file
    with suppress_warnings():
        dataset = open_dataset(path, with_pixels=True)
        if dataset.get("Modality") not in MASK_MODALITIES:
            raise InputError("it is DICOM, but not SEG or RTSTRUCT. Are the two columns swapped?")
        mask = describe_mask(path, dataset)
        drawn_on = mask.series_uids | mask.frames_of_reference
        if scan_uids and drawn_on and scan_uids.isdisjoint(drawn_on):
            raise InputError("it was drawn on another scan, in another frame of reference.")
        read = _read_segmentation if dataset.Modality == "SEG" else _read_structure_set
        return read(dataset, names, grid)


def _read_segmentation(dataset: Dataset, names: Sequence[str], grid: Grid) -> Volume:
    """Stack a SEG's frames, each of which is one plane of one segment, or of a label map."""
    is_label_map = dataset.SegmentationType == "LABELMAP"
    segments = [
        Segment(item.SegmentNumber, str(item.get("SegmentLabel", "")), _read_segment_kind(item))
        for item in dataset.SegmentSequence
        if item.SegmentNumber > 0  # a label map describes its background too
    ]
    chosen = choose_segments(segments, names)
    check_size((dataset.get("NumberOfFrames") or 1, dataset.Rows, dataset.Columns))
    planes = decode_pixels(dataset)
    headers = [FrameHeader(dataset, index) for index in range(len(planes))]
    steps, corners = read_steps(headers[0]), np.array(list(map(read_position, headers)))
    normal = steps[2] / np.linalg.norm(steps[2])
    heights_mm = corners @ normal
    stated_mm = headers[0].number("SpacingBetweenSlices")
    thickness_mm = headers[0].number("SliceThickness")
    steps[2] = normal * _find_spacing_mm(heights_mm, normal, grid, abs(stated_mm), thickness_mm)
    # Frames may be tiles, or each be cropped to its own box.
    offsets = np.rint((corners - corners[0]) @ np.linalg.inv(steps)).astype(int)
    first_index = -offsets.min(axis=0)
    offsets += first_index
    shape = offsets.max(axis=0) + np.array([dataset.Rows, dataset.Columns, 1])
    check_size(shape.tolist())

    labels = np.zeros(shape, np.int16)
    threshold = dataset.get("MaximumFractionalValue", 1) / 2
    for plane, header, (row, column, index) in zip(planes, headers, offsets, strict=True):
        region = labels[row : row + dataset.Rows, column : column + dataset.Columns, index]
        for number, label in chosen.items():
            if is_label_map:
                region[plane == number] = label
            elif header.number("ReferencedSegmentNumber") == number:
                region[plane >= threshold] = label
    return Volume(labels[..., None, None], centred_affine(steps, corners[0], first_index), "dicom")


def _read_segment_kind(item: Dataset) -> str:
    categories = item.get("SegmentedPropertyCategoryCodeSequence", [])
    return "ORGAN" if any(code.get("CodeValue") in _ANATOMY_CODES for code in categories) else ""


def _read_structure_set(dataset: Dataset, names: Sequence[str], grid: Grid) -> Volume:
    """Fill a structure set's closed contours. One inside another of its structure is a hole."""
    contours = _read_contours(dataset, names)
    if not contours:
        return Volume(np.zeros((*grid.shape, 1, 1), np.int16), grid.affine, "dicom")
    outlines = [points for _, _, points in contours]
    image_affine = RAS_TO_LPS @ grid.affine
    steps, origin = image_affine[:3, :3].T.copy(), image_affine[:3, 3]
    normal = np.cross(steps[0], steps[1])
    normal /= np.linalg.norm(normal)
    tilt_mm = max(np.ptp(points @ normal) for points in outlines)
    if tilt_mm > _MAX_PLANE_OFFSET * np.linalg.norm(steps[2]):  # drawn on another series
        largest = max(outlines, key=lambda points: np.ptp(points, axis=0).sum())
        axes = np.linalg.svd(largest - largest.mean(axis=0), full_matrices=False)[2]
        steps, normal = axes * np.linalg.norm(steps, axis=1).min() / 2, axes[2]
    heights_mm = np.array([points.mean(axis=0) @ normal for points in outlines])
    steps[2] = normal * _find_spacing_mm(heights_mm, normal, grid)
    origin = origin + (heights_mm.min() - origin @ normal) * normal

    to_index = np.linalg.inv(centred_affine(steps, origin, (0, 0, 0))) @ RAS_TO_LPS
    indices = [apply_affine(to_index, points) for points in outlines]
    start = np.floor(np.concatenate(indices).min(axis=0))
    shape = (np.ceil(np.concatenate(indices).max(axis=0)) - start + 1).astype(int)
    check_size(shape.tolist())
    polygons: dict[tuple[int, int, int], list[Floats]] = {}
    for (number, label, _), points in zip(contours, indices, strict=True):
        index = round(points[:, 2].mean() - start[2])
        polygons.setdefault((number, label, index), []).append(points[:, :2] - start[:2])
    labels = np.zeros(shape, np.int16)
    for (_, label, index), in_plane in polygons.items():
        labels[_fill_polygons(in_plane, *shape[:2]), index] = label
    affine = centred_affine(steps, origin, (-start).astype(int).tolist())
    return Volume(labels[..., None, None], affine, "dicom")


def _read_contours(dataset: Dataset, names: Sequence[str]) -> list[tuple[int, int, Floats]]:
    """Return the chosen structures' contours: their number, label and (points, 3) in LPS mm."""
    if "RTROIObservationsSequence" not in dataset and "ROIContourSequence" not in dataset:
        raise InputError("it is cut short: its contours are missing. Copy it again.")
    kinds = {
        item.get("ReferencedROINumber"): str(item.get("RTROIInterpretedType") or "")
        for item in dataset.get("RTROIObservationsSequence", [])
    }
    outlines = {
        item.ReferencedROINumber: [
            np.array(contour.ContourData, float).reshape(contour.NumberOfContourPoints, 3)
            for contour in item.get("ContourSequence", [])
            if contour.ContourGeometricType.startswith("CLOSED")
        ]
        for item in dataset.ROIContourSequence
    }
    structures = [
        item for item in dataset.StructureSetROISequence if names or outlines.get(item.ROINumber)
    ]
    # A structure's own number is arbitrary, so it is known here by its place in the file.
    segments = [
        Segment(number, str(item.get("ROIName", "")), kinds.get(item.ROINumber, ""))
        for number, item in enumerate(structures, 1)
    ]
    if not segments and any(item.get("ContourSequence") for item in dataset.ROIContourSequence):
        raise InputError("it marks only points or open lines. Outline the lesions.")
    return [
        (number, label, points)
        for number, label in choose_segments(segments, names).items()
        for points in outlines.get(structures[number - 1].ROINumber, [])
    ]


def _find_spacing_mm(
    heights_mm: Floats, normal: Floats, grid: Grid, stated_mm: float = 0, thickness_mm: float = 0
) -> float:
    """Return the spacing of planes at these heights, among which empty ones were left out.

    Args:
        normal: (3,) the planes' direction in LPS.
        grid: that of the image. If the planes lie on its slices, they have its spacing.
        stated_mm: the spacing that the file states, or 0.
        thickness_mm: likewise its slice thickness, which leaves out any gap between slices.
    """
    image_affine = RAS_TO_LPS @ grid.affine
    image_mm = abs(float(normal @ image_affine[:3, 2]))
    is_parallel = np.allclose(normal @ image_affine[:3, :2], 0, atol=0.01)

    def fits(spacing_mm: float, start_mm: float) -> bool:
        steps = (heights_mm - start_mm) / spacing_mm
        return bool(np.abs(steps - steps.round()).max() <= _MAX_PLANE_OFFSET)

    gaps_mm = np.diff(np.sort(heights_mm))
    smallest_gap_mm = min(gaps_mm[gaps_mm > _MIN_GAP_MM], default=0)
    if stated_mm and fits(stated_mm, heights_mm[0]):
        return stated_mm
    if is_parallel and fits(image_mm, float(normal @ image_affine[:3, 3])):
        return image_mm
    if thickness_mm and fits(thickness_mm, heights_mm[0]):
        return thickness_mm
    spacing_mm = smallest_gap_mm or float(np.linalg.norm(image_affine[:3, :3], axis=0).min())
    if not fits(spacing_mm, heights_mm[0]):
        raise InputError("its planes are not evenly spaced. Save it as a NIfTI or NRRD mask.")
    return spacing_mm


def _fill_polygons(polygons: Sequence[Floats], rows: int, columns: int) -> NDArray[np.bool_]:
    """Return (rows, columns) which pixel centres lie on a polygon, or inside an odd number.

    Some programs draw contours around pixels, and others through the centres of the outer ones.

    Args:
        polygons: each (points, 2), in rows and columns.
    """
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(points, -1, axis=0) for points in polygons])
    is_filled = np.zeros((rows, columns), bool)
    # A centre on a contour is inside when nudged in one of these directions. They are uneven, so
    # as not to run along a diagonal edge.
    for down, across in _EDGE_PIXELS * np.array([[1, 0.4], [-1, -0.4], [0.4, -1], [-0.4, 1]]):
        heights = np.arange(rows)[:, None] + down
        row, edge = np.nonzero((starts[:, 0] < heights) != (ends[:, 0] < heights))
        rise, run = (ends[edge] - starts[edge]).T
        crossings = starts[edge, 1] + (heights[row, 0] - starts[edge, 0]) * run / rise
        counts = np.zeros((rows, columns + 1), int)
        np.add.at(counts, (row, np.ceil(crossings - across).astype(int).clip(0, columns)), 1)
        is_filled |= counts.cumsum(axis=1)[:, :-1] % 2 == 1
    # A lesion of one pixel, or one pixel wide, has contours with no area.
    is_centre = np.abs(starts - starts.round()).max(axis=1) < _EDGE_PIXELS
    is_filled[*starts[is_centre].round().astype(int).T] = True
    for points in polygons:
        corners = points.round().astype(int)
        (top, left), (bottom, right) = corners.min(axis=0), corners.max(axis=0)
        if not is_filled[top : bottom + 1, left : right + 1].any():
            is_filled[*points.mean(axis=0).round().astype(int)] = True
    return is_filled
