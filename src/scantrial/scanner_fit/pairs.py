"""A table of the same patients at high and at low field, read and brought onto one grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scantrial.base.errors import InputError, about
from scantrial.base.tables import PATIENT, read_table
from scantrial.data.formats import read_scan, read_segmentation
from scantrial.data.identity import IdentityIndex, identities
from scantrial.data.scan import Scan
from scantrial.physics.anatomy import brain_fraction, depth_in_head
from scantrial.physics.noise import tissue_level
from scantrial.protocol.scanner import Scanner
from scantrial.scanner_fit.registration import SLAB_MM, registered
from scantrial.simulation.image_formation import Stack, Voxel, blurred, regridded

MOST_PAIRS = 200
_LEAST_CORRELATION = 0.15
_MOST_SLICES, _MARGIN_MM, _SKULL_MM = 8, 14, 11


@dataclass(frozen=True)
class PairFiles:
    source: str
    patient: str
    high: Path
    low: Path
    mask: Path | None


@dataclass(frozen=True)
class Pair:
    """Registered images (slices, rows, columns) around the brain, with tissue at about 1.

    Attributes:
        inside: the brain as a simulation would find it, for the contrast curve.
        seen: the identities of the two scans.
    """

    patient: str
    high: Tensor
    low: Tensor
    brain: Tensor
    inside: Tensor
    voxel_mm: Voxel
    seen: tuple[str, ...]


def list_pairs(path: Path) -> list[PairFiles]:
    """The rows of a table with `patient`, `high_field`, `low_field` and perhaps a brain `mask`."""
    columns = {"patient": PATIENT, "high_field": ["high_field"], "low_field": ["low_field"]}
    table = read_table(path, columns)
    for column in columns:
        table.refuse(column, table.unknown(column), "Fill it in.")
    if not 0 < len(table.cells) <= MOST_PAIRS:
        raise InputError(f"{path} has {len(table.cells)} pairs. Give from 1 to {MOST_PAIRS}.")
    masks = table.paths("mask") if "mask" in table else [None] * len(table.cells)
    files = zip(table.paths("high_field"), table.paths("low_field"), masks, strict=True)
    return [
        PairFiles(f"{path}: row {row}", patient, *own)
        for (row, patient), own in zip(table.names("patient").items(), files, strict=True)
    ]


def read_pair(files: PairFiles) -> Pair:
    with about(files.source):
        scans = read_scan(files.high), read_scan(files.low)
        seen = (*identities(scans[0]), *identities(scans[1]))
        if scans[0].fingerprint() == scans[1].fingerprint():
            raise InputError("its two scans are the same. Give the low-field one too.")
        if len({scan.plane for scan in scans} - {None}) > 1:
            raise InputError("its scans are sliced in different planes. Reslice one of them.")
        low, voxel_mm = _volume(scans[1])
        high, brain = registered(*_like(scans[0], files.mask, len(low), voxel_mm), low, voxel_mm)
        if files.mask is None:  # a bright scalp can pass for brain
            brain &= depth_in_head(high, voxel_mm) > _SKULL_MM
        if not _matching(high, low, brain, voxel_mm):
            raise InputError("its scans could not be registered. Are they the same head and view?")
    ordinary = brain & (np.abs(high - np.median(high[brain])) < 0.2)
    low = low * (high[ordinary].mean() / low[ordinary].mean())
    box = _around(brain, voxel_mm)
    parts = (high, low, brain, brain_fraction(high, voxel_mm))
    first, second, region, inside = (torch.as_tensor(part)[box].contiguous() for part in parts)
    return Pair(files.patient, first, second, region, inside, voxel_mm, seen)


def refuse_shared_scans(rows: Sequence[PairFiles], pairs: Sequence[Pair]) -> None:
    """Refuse one scan under two patients, since it would not be left out with either."""
    index = IdentityIndex(pair.seen for pair in pairs)
    for row, pair in reversed(list(zip(rows, pairs, strict=True))):
        others = (rows[number] for number in index.find(pair.seen))
        if other := next((other for other in others if other.patient != row.patient), None):
            raise InputError(
                f"{row.source} has a scan of '{other.patient}', or a copy of one. Give both rows "
                "one patient, or remove one."
            )


def _like(
    scan: Scan, mask: Path | None, slices: int, voxel_mm: Voxel
) -> tuple[np.ndarray, np.ndarray, Voxel]:
    """A high-field scan and its brain on about these voxels, so that resampling cannot alias."""
    high, own_mm = _volume(scan)
    thin = slices * voxel_mm[2] <= SLAB_MM
    matched = thin and len(high) == slices  # whatever their headers say
    stack = Stack.of(Scanner(voxel_mm=None if matched else voxel_mm), len(high), own_mm[2])
    if len(stack.centres) != slices and (thin or len(stack.centres) < 4):
        raise InputError(
            f"its scans have {len(high)} and {slices} slices, too few to register in 3-D. Give "
            "whole volumes, or the same matching slices of each."
        )
    sizes = np.multiply(high.shape[1:], own_mm[:2])
    rows, columns = np.minimum((sizes / voxel_mm[:2]).round(), high.shape[1:]).astype(int).tolist()
    coarse_mm = (sizes[0] / rows, sizes[1] / columns, stack.spacing_mm)

    def coarse(volume: np.ndarray) -> np.ndarray:
        return regridded(torch.from_numpy(volume).float(), stack, (rows, columns)).numpy()

    high = coarse(high)
    if mask is None:
        brain = brain_fraction(high, coarse_mm) > 0.5
    else:
        brain = coarse(_in_order(read_segmentation(mask, scan)[:, 0] > 0, scan)) > 0.5
    if brain.mean() < 0.01:
        raise InputError("no brain was found in its high-field scan. Give a 'mask' of it.")
    return high, brain, coarse_mm


def _matching(high: np.ndarray, low: np.ndarray, brain: np.ndarray, voxel_mm: Voxel) -> bool:
    """Whether the brain lies within the low-field head, and something in it lines up."""
    if brain.sum() < 500 or (depth_in_head(low, voxel_mm)[brain] < 1).mean() > 0.05:
        return False
    soft = [blurred(torch.from_numpy(own), (1.5, 0), voxel_mm)[brain] for own in (high, low)]
    return float(torch.corrcoef(torch.stack(soft))[0, 1]) > _LEAST_CORRELATION


def _in_order(volume: np.ndarray, scan: Scan) -> np.ndarray:
    """Slices in one order, whichever way the file has them."""
    return np.ascontiguousarray(volume[np.argsort(scan.slice_positions)])


def _volume(scan: Scan) -> tuple[np.ndarray, Voxel]:
    if scan.voxel_mm is None:
        raise InputError("one of its scans gives no voxel size. Save it as NIfTI, with that size.")
    if scan.kspace.shape[1:3] != (1, 1):
        raise InputError("one of its scans has several contrasts or frames. Save only one.")
    images = _in_order(scan.image()[:, 0, 0], scan)
    if not (level := tissue_level(images)):
        raise InputError("one of its scans is empty. Export it again.")
    return images / level, scan.voxel_mm


def _around(brain: np.ndarray, voxel_mm: Voxel) -> tuple[slice, ...]:
    """The few slices with the most brain, cropped to it and a margin."""
    count = min(_MOST_SLICES, len(brain))
    first = int(np.convolve(brain.sum(axis=(1, 2)), np.ones(count), "valid").argmax())
    _, *places = np.nonzero(brain[first : first + count])
    margins = (int(_MARGIN_MM / mm) for mm in voxel_mm[:2])
    spans = [
        slice(max(p.min() - m, 0), p.max() + m + 1) for p, m in zip(places, margins, strict=True)
    ]
    return slice(first, first + count), *spans
