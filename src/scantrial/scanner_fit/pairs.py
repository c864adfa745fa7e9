"""Reads scans of the same patients at high and at low field, and brings each pair onto one grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.tables import PATIENT_COLUMNS, read_table
from scantrial.data.formats import read_scan, read_segmentation
from scantrial.data.geometry import Affine
from scantrial.data.identity import IdentityIndex, identities
from scantrial.data.orientation import Reorientation, axis_codes
from scantrial.data.scan import Scan
from scantrial.physics.anatomy import Region, brain_fraction, depth_in_head
from scantrial.physics.noise import Images, tissue_level
from scantrial.protocol.scanner import Scanner
from scantrial.scanner_fit.anatomy_match import MIN_BRAIN_VOXELS, correlate_detail
from scantrial.scanner_fit.registration import MAX_SLAB_MM, MIN_3D_SLICES, register
from scantrial.simulation.image_formation import SliceStack, Voxel, blurred, resample_to_scanner

_MAX_PAIRS = 200
_MAX_SLICES = 8  # of a pair, that the fit uses
_MARGIN_MM = 14  # around the brain
_SCALP_AND_SKULL_MM = 11
_MIN_CORRELATION = 0.15


@dataclass(frozen=True)
class PairFiles:
    """One row of the table. `source` names that row in errors, and `row` is its number."""

    source: str
    row: int
    patient: str
    high_field: Path
    low_field: Path
    mask: Path | None


@dataclass(frozen=True)
class ScanPair:
    """Registered images (slices, rows, columns), cropped around the brain, with tissue at about 1.

    Attributes:
        brain_mask: where the two images are compared.
        brain_fraction: the brain as a simulation would find it, where the contrast curve applies.
        identities: those of both scans, by which a study can avoid testing on them.
        affine, oriented: those of the low-field `Scan`, before it was cropped.
        detail_match, mirror_match: the `correlate_detail` of the low-field image with the
            high-field one, and with its mirror image.
    """

    patient: str
    high_field: Tensor
    low_field: Tensor
    brain_mask: Tensor
    brain_fraction: Tensor
    voxel_mm: Voxel
    identities: tuple[str, ...]
    affine: Affine | None
    oriented: bool
    detail_match: float
    mirror_match: float


def list_pairs(path: Path) -> list[PairFiles]:
    """Read a table of `patient`, `high_field`, `low_field` and perhaps a brain `mask`."""
    columns = {"patient": PATIENT_COLUMNS, "high_field": ["high_field"], "low_field": ["low_field"]}
    table = read_table(path, columns)
    for column in columns:
        table.refuse(column, table.unknown(column), "Fill it in.")
    count = len(table.cells)
    if not 0 < count <= _MAX_PAIRS:
        raise InputError(f"{path} has {count} pairs. Give from 1 to {_MAX_PAIRS}.")
    masks = table.paths("mask") if "mask" in table else [None] * count
    files = zip(table.paths("high_field"), table.paths("low_field"), masks, strict=True)
    return [
        PairFiles(f"{path}: row {row}", row, patient, *paths)
        for (row, patient), paths in zip(table.names("patient").items(), files, strict=True)
    ]


def read_pair(files: PairFiles) -> ScanPair:
    """Read a pair, and register its high-field scan to its low-field one."""
    with prefix_errors(files.source):
        high_scan, low_scan = read_scan(files.high_field), read_scan(files.low_field)
        if high_scan.fingerprint() == low_scan.fingerprint():
            raise InputError("its two scans are the same. Give the low-field one too.")
        if len({high_scan.plane, low_scan.plane} - {None}) > 1:
            raise InputError("its scans are sliced in different planes. Reslice one of them.")
        low, voxel_mm = _normalised_volume(low_scan)
        high, brain, high_mm = _downsample(high_scan, files.mask, low_scan)

        def align(image: Images, region: Region) -> tuple[Images, Region]:
            image, region = register(image, region, high_mm, low, voxel_mm)
            if files.mask is None:  # A bright scalp can pass for brain.
                region &= depth_in_head(image, voxel_mm) > _SCALP_AND_SKULL_MM
            return image, region

        left_right = 1 if (axis_codes(low_scan) or "P")[0] in "LR" else 2
        mirror, mirror_brain = align(
            np.flip(high, left_right).copy(), np.flip(brain, left_right).copy()
        )
        high, brain = align(high, brain)
        if not _is_registered(high, low, brain, voxel_mm):
            raise InputError(
                "its scans could not be registered. Check that they show the same head in the "
                "same view."
            )
    # The scales are matched on ordinary tissue, since lesions and fluid change with the field.
    is_ordinary = brain & (np.abs(high - np.median(high[brain])) < 0.2)
    low = low * (high[is_ordinary].mean() / low[is_ordinary].mean())
    box = _bounding_box(brain, voxel_mm)

    def crop(volume: np.ndarray) -> Tensor:
        return torch.as_tensor(volume)[box].contiguous()

    return ScanPair(
        patient=files.patient,
        high_field=crop(high),
        low_field=crop(low),
        brain_mask=crop(brain),
        brain_fraction=crop(brain_fraction(high, voxel_mm)),
        voxel_mm=voxel_mm,
        identities=(*identities(high_scan), *identities(low_scan)),
        affine=low_scan.affine,
        oriented=low_scan.oriented,
        detail_match=correlate_detail(high, low, brain, voxel_mm),
        mirror_match=correlate_detail(mirror, low, mirror_brain, voxel_mm),
    )


def refuse_shared_scans(rows: Sequence[PairFiles], pairs: Sequence[ScanPair]) -> None:
    """Refuse one scan under two patients, since it would not be left out with either."""
    index = IdentityIndex(pair.identities for pair in pairs)
    for row, pair in zip(reversed(rows), reversed(pairs), strict=True):
        for match in index.find(pair.identities):
            if rows[match].patient != row.patient:
                raise InputError(
                    f"{row.source} has a scan of '{rows[match].patient}', or a copy of one. Give "
                    "both rows one patient, or remove one."
                )


def _normalised_volume(scan: Scan) -> tuple[Images, Voxel]:
    """Return the image (slices, rows, columns) in units of the tissue level, and its voxel."""
    if scan.voxel_mm is None:
        raise InputError("one of its scans gives no voxel size. Save it as NIfTI, with that size.")
    if scan.kspace.shape[1:3] != (1, 1):
        raise InputError("one of its scans has several contrasts or frames. Save only one.")
    images = _sort_slices(scan.image()[:, 0, 0], scan)
    level = tissue_level(images)
    if not level:
        raise InputError("one of its scans is empty. Export it again.")
    return images / level, scan.voxel_mm


def _sort_slices(volume: np.ndarray, scan: Scan) -> np.ndarray:
    """Return the slices by their position in the patient, whichever way the file has them."""
    return np.ascontiguousarray(volume[np.argsort(scan.slice_positions)])


def _downsample(scan: Scan, mask: Path | None, low_scan: Scan) -> tuple[Images, Region, Voxel]:
    """Bring a high-field scan to about the low-field voxel, so that registration cannot alias.

    It is also turned as the low-field scan is stored, which depends on its phase encoding.

    Returns:
        The image, its brain and their voxel.
    """
    high, high_mm = _normalised_volume(scan)
    codes = axis_codes(scan)
    turn = Reorientation.to_match(low_scan, [codes]) if codes else Reorientation()
    turn = replace(turn, flip_slices=False)  # The slices are sorted already.
    high = turn.restore_images(high)
    if turn.transpose:
        high_mm = (high_mm[1], high_mm[0], high_mm[2])
    low_slices, low_mm = low_scan.slices, low_scan.voxel_mm
    assert low_mm is not None
    is_slab = low_slices * low_mm[2] <= MAX_SLAB_MM
    slices_match = is_slab and len(high) == low_slices  # whatever their headers say
    stack = SliceStack.of(Scanner(voxel_mm=None if slices_match else low_mm), len(high), high_mm[2])
    if len(stack.centres) != low_slices and (is_slab or len(stack.centres) < MIN_3D_SLICES):
        raise InputError(
            f"its scans have {len(high)} and {low_slices} slices, too few to register in 3-D. Give "
            "whole volumes, or the same matching slices of each."
        )
    fov_mm = np.multiply(high.shape[1:], high_mm[:2])
    rows, columns = np.minimum((fov_mm / low_mm[:2]).round(), high.shape[1:]).astype(int).tolist()
    coarse_mm = (fov_mm[0] / rows, fov_mm[1] / columns, stack.spacing_mm)

    def regrid(volume: np.ndarray) -> Images:
        return resample_to_scanner(torch.from_numpy(volume).float(), stack, (rows, columns)).numpy()

    high = regrid(high)
    if mask is None:
        brain = brain_fraction(high, coarse_mm) > 0.5
    else:
        brain = _sort_slices(read_segmentation(mask, scan)[:, 0] > 0, scan)
        brain = regrid(turn.restore_images(brain)) > 0.5
    if brain.mean() < 0.01:
        raise InputError("no brain was found in its high-field scan. Give a 'mask' of it.")
    return high, brain, coarse_mm


def _is_registered(high: Images, low: Images, brain: Region, voxel_mm: Voxel) -> bool:
    """Whether the brain lies within the low-field head, and something in it lines up."""
    if brain.sum() < MIN_BRAIN_VOXELS:
        return False
    is_outside_head = depth_in_head(low, voxel_mm)[brain] < 1
    if is_outside_head.mean() > 0.05:
        return False
    smoothed = torch.stack(
        [blurred(torch.from_numpy(image), (1.5, 0), voxel_mm) for image in (high, low)]
    )
    return float(torch.corrcoef(smoothed[:, torch.from_numpy(brain)])[0, 1]) > _MIN_CORRELATION


def _bounding_box(brain: Region, voxel_mm: Voxel) -> tuple[slice, ...]:
    """Return the run of slices with the most brain, cropped to the brain and a margin."""
    count = min(_MAX_SLICES, len(brain))
    first = int(np.convolve(brain.sum(axis=(1, 2)), np.ones(count), "valid").argmax())
    box = [slice(first, first + count)]
    _, rows, columns = np.nonzero(brain[box[0]])
    for indices, pixel_mm in zip((rows, columns), voxel_mm[:2], strict=True):
        margin = int(_MARGIN_MM / pixel_mm)
        box.append(slice(max(indices.min() - margin, 0), indices.max() + margin + 1))
    return tuple(box)
