"""Assembling raw data into a Scan: the one path for twix, MRD files and a scanner's stream."""

import math
from dataclasses import replace

import numpy as np
import torch

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.line_grid import LineGrid
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.readouts import Readouts, assign_planes, is_cartesian, rank_rows
from scantrial.data.formats.records import Records, select_readouts
from scantrial.data.formats.sequence_use import apply_sequence
from scantrial.data.formats.shots import assemble_shots
from scantrial.data.scan import Scan, check_finite
from scantrial.physics.coils import covariance


def read_raw_scan(records: Records, encoding: EncodingSpace, options: ReadOptions) -> Scan:
    """Return the scan in a file's readouts, by its sequence if it has or needs one."""
    encoding = replace(
        encoding, trajectory_units=options.get("trajectory_units") or encoding.trajectory_units
    )
    records, encoding = apply_sequence(records, encoding, options.get("seq"))
    if not records.is_image.any():
        raise InputError("it holds no image readouts, only noise or calibration. Give the scan.")
    scan = assemble_scan(records, encoding)
    if not encoding.played:
        _check_slices(select_readouts(records, records.is_image), encoding)
    return scan


def assemble_scan(records: Records, encoding: EncodingSpace) -> Scan:
    """Assemble the image readouts into a scan, with any calibration lines beside them."""
    scan = assemble(select_readouts(records, records.is_image), encoding)
    spaces = records.head["encoding_space_ref"]
    is_only_calibration = records.is_calibration & ~records.is_image
    if is_only_calibration.any() and scan.trajectory is None:
        space = int(spaces[is_only_calibration].min())
        reference = select_readouts(records, records.is_calibration & (spaces == space))
        scan = _with_calibration(scan, reference, encoding.of_reference_scan(space))
    settings = encoding.played.settings if encoding.played else None
    return replace(scan, format="ismrmrd", played_settings=settings)


def assemble(readouts: Readouts, encoding: EncodingSpace) -> Scan:
    """Sort readouts into a scan by their counters. End flags are too often missing to be of use."""
    coils = int(readouts.coils[0])
    planes = assign_planes(readouts, encoding)
    if is_cartesian(readouts, encoding):
        scan = LineGrid(readouts, encoding, planes).to_scan()
    elif readouts.read_trajectory is None:
        raise InputError(
            f"its trajectory is '{encoding.trajectory:.20}', and the file does not hold it. Give "
            "the Pulseq file that was played with --seq, or store the coordinates in the file."
        )
    else:
        scan = assemble_shots(readouts, encoding, planes, encoding.trajectory_units)
    check_finite(scan.kspace)
    if len(encoding.contrasts) == scan.kspace.shape[1]:
        scan = replace(scan, contrasts=encoding.contrasts)
    noise = [samples for samples in readouts.noise if len(samples) == coils]
    if coils == 1 or sum(samples.shape[1] for samples in noise) < 4 * coils:
        return scan
    noise_covariance = covariance(torch.from_numpy(np.concatenate(noise, axis=1))).numpy()
    is_usable = 0 < noise_covariance.trace().real < math.inf
    return replace(scan, noise=noise_covariance) if is_usable else scan


def _with_calibration(scan: Scan, readouts: Readouts, encoding: EncodingSpace) -> Scan:
    """Return an accelerated scan with its reference lines, if they match its slices and coils."""
    if not np.ptp(readouts.line):
        return scan
    # A reference scan may number its lines from zero. It always lies around the centre.
    centre = []
    for counters, stated in zip((readouts.line, readouts.partition), encoding.centre, strict=True):
        middle = (int(counters.min()) + int(counters.max()) + 1) // 2
        is_stated = stated and (encoding.played or abs(stated - middle) <= np.ptp(counters) / 4)
        centre.append(stated if is_stated else middle)
    averaged = replace(
        readouts,
        frame=np.zeros_like(readouts.frame),
        repeat=np.column_stack([readouts.repeat, rank_rows(readouts.frame)]),
        centre_counters=(0, 0),
    )
    centred = replace(encoding, centre=(centre[0], centre[1]), is_pulseq=False)
    grid = LineGrid(averaged, centred, assign_planes(averaged, centred))
    reference = grid.to_scan(keeps_kz=scan.across_readout is not None)

    def attach(image: Scan, lines: Scan) -> Scan:
        kspace = lines.kspace[:, 0, 0]
        fits = kspace.shape == image.kspace[:, 0, 0].shape and np.isfinite(kspace).all()
        return replace(image, calibration=kspace) if fits else image

    if scan.across_readout and reference.across_readout:
        scan = replace(scan, across_readout=attach(scan.across_readout, reference.across_readout))
    return attach(scan, reference)


def _check_slices(readouts: Readouts, encoding: EncodingSpace) -> None:
    """Refuse a file that lacks slices, or that ends before its last slices do."""
    numbers, slices = np.unique(readouts.slice, return_inverse=True)
    expected = max(encoding.slices, int(np.ptp(numbers)) + 1 if encoding.slices > 1 else 0)
    # The header of a 3-D scan may count its partitions as slices.
    counts_partitions = np.ptp(readouts.partition) and expected in (
        encoding.encoded[2],
        encoding.recon[2],
    )
    if len(numbers) < expected and not (counts_partitions and len(numbers) == 1):
        raise InputError(
            f"it is incomplete: it holds {len(numbers)} of its {expected} slices. Export it again."
        )
    if not is_cartesian(readouts, encoding):
        return
    steps = rank_rows(np.column_stack([readouts.line, readouts.partition]))
    measured = [set(steps[slices == index].tolist()) for index in range(len(numbers))]
    fullest = max(measured, key=len)
    if all(each <= fullest for each in measured) and min(map(len, measured)) < len(fullest):
        raise InputError(
            "it is incomplete: some of its slices lack lines that others have. Export it again."
        )
