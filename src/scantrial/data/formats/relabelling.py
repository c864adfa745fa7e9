"""Giving raw data the counters, trajectory and geometry of the sequence that was played."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.adc_matching import MatchedAdcs
from scantrial.data.formats.encoding import MULTIBAND_REFUSAL, EncodingSpace
from scantrial.data.formats.epi import Floats
from scantrial.data.formats.ghosts import correct_ghosts
from scantrial.data.formats.played import PlayedReadouts
from scantrial.data.formats.played_lines import (
    PlayedLines,
    find_lines,
    grid_lines,
    size_to_hold,
    snap_to_grid,
)
from scantrial.data.formats.readouts import Ints, count_earlier, rank_rows
from scantrial.data.formats.records import (
    CALIBRATION,
    CALIBRATION_AND_IMAGE,
    DIRECTIONS,
    IMAGE_COUNTERS,
    LINE,
    NOISE,
    PARTITION,
    PHASE_CORRECTION,
    Records,
    is_image,
    rank_counters,
)
from scantrial.data.scan import check_finite

Heads = NDArray[np.void]
_COUNTER_LABELS = {
    "average": "AVG",
    "contrast": "ECO",
    "set": "SET",
    "repetition": "REP",
    "phase": "PHS",
    "segment": "SEG",
}
_SAME_POSITION_MM = 0.05
_MAX_COUNTER = 2**16 - 1


def relabel(
    matched: MatchedAdcs, played: PlayedReadouts, encoding: EncodingSpace
) -> tuple[Records, EncodingSpace]:
    """Return the records and the encoding that a scanner would give if it knew the sequence.

    Lines come on their grid, free of oversampling and of the Nyquist ghost. Other readouts come
    with their coordinates in cycles/FOV.

    Args:
        encoding: the raw data's own, which says what scanner they are from.
    """
    if played.label("SMS").any():
        raise InputError(MULTIBAND_REFUSAL)
    adcs = matched.adcs[played.label("NOISE")[matched.adcs] == 0]
    in_image = is_image(_flags_of(played), 0)
    if not in_image[adcs].any():
        raise InputError("its sequence plays no image readouts. Give the scan itself.")
    if np.ptp(matched.records.head["active_channels"][matched.first_rows(adcs)]):
        raise InputError("its readouts come from different numbers of coils. Export one scan.")
    axes = _find_axes(played, adcs[in_image[adcs]])
    played = _reorder_axes(played, axes)

    lines = None if played.keeps_trajectory else find_lines(played, adcs, in_image)
    grid = None if lines is None else snap_to_grid(lines.ky[in_image[lines.adc]])
    if lines is not None and grid is not None:
        records, space = _relabel_lines(matched, played, lines, grid[1], encoding)
        adcs = lines.adc
    else:
        adcs = adcs[in_image[adcs]]
        records, space = _relabel_shots(matched, played, adcs, encoding)
    _place_slices(records.head, played, adcs, axes, is_siemens=encoding.mirrored)
    return _with_noise(records, matched, played), space


def _flags_of(played: PlayedReadouts) -> NDArray[np.uint64]:
    """Return (adcs,) the MRD flags that the labels stand for."""
    reference = np.where(played.label("IMA"), CALIBRATION_AND_IMAGE, CALIBRATION)
    flags = np.select(
        [played.label(name) != 0 for name in ("NOISE", "NAV", "REF")],
        [NOISE, PHASE_CORRECTION, reference],
    )
    return flags.astype(np.uint64)


def _find_axes(played: PlayedReadouts, adcs: Ints) -> list[int]:
    """Return the sequence's axes that serve as the readout, the phase encoding and the slice."""
    paths = [played.paths[index] for index in np.unique(played.path_index[adcs])]
    travel = np.max([np.abs(np.diff(path, axis=0)).sum(axis=0) for path in paths], axis=0)
    middles = np.array([path[len(path) // 2] for path in played.paths])
    spread = travel + np.ptp(middles[played.path_index[adcs]] + played.offsets[adcs], axis=0)
    # The slice is along z, unless readouts run along z or another axis encodes nothing.
    normal = 2
    if travel.argmax() == 2 or spread[:2].min() < 0.5 < spread[2]:
        normal = int(spread[:2].argmin())
    in_plane = [axis for axis in range(3) if axis != normal]
    if not played.keeps_trajectory and travel[in_plane[1]] > 4 * travel[in_plane[0]]:
        in_plane.reverse()
    return [*in_plane, normal]


def _reorder_axes(played: PlayedReadouts, axes: list[int]) -> PlayedReadouts:
    if axes == [0, 1, 2]:
        return played
    x, y, z = (played.fov_mm[axis] for axis in axes)
    paths = [path[:, axes] for path in played.paths]
    return replace(played, paths=paths, offsets=played.offsets[:, axes], fov_mm=(x, y, z))


def _relabel_lines(
    matched: MatchedAdcs,
    played: PlayedReadouts,
    lines: PlayedLines,
    line_step: float,
    encoding: EncodingSpace,
) -> tuple[Records, EncodingSpace]:
    heads = _start_heads(matched, played, lines.adc)
    in_image = is_image(heads["flags"], 0)
    ky = lines.ky
    grid = snap_to_grid(ky[in_image], line_step)
    assert grid is not None
    offsets = np.rint((ky - ky[in_image][0]) / line_step).astype(np.int64) + grid[0][0]
    if not np.ptp(offsets[in_image]):
        raise InputError("its sequence plays a single line of k-space, which makes no image.")
    if "NAV" not in played.labels and played.excitation is not None:
        is_navigator = _find_navigators(np.abs(ky) < 0.25, offsets, played.excitation[lines.adc])
        heads["flags"][is_navigator] = PHASE_CORRECTION
        in_image &= ~is_navigator

    kx_ends = lines.kx_ends
    rows, columns = played.matrix or _default_matrix(
        played, kx_ends[in_image], offsets[in_image], line_step
    )
    width = round(columns / line_step)
    centre = max(width // 2, -int(offsets.min()))
    _set_counter(heads, LINE, offsets + centre)
    space = _describe_space(heads, played, lines.adc, lines.kz, (rows, columns), encoding)
    space = replace(
        space,
        encoded=(rows, width, space.encoded[2]),
        encoded_mm=(space.encoded_mm[0], space.encoded_mm[1] / line_step, space.encoded_mm[2]),
        centre=(centre, space.centre[1]),
    )
    _count_repeats(heads, played, lines.adc, offsets)

    samples = grid_lines(lines, matched.read_adc, rows, encoding.max_samples)
    check_finite(samples)
    correct_ghosts(samples, heads, is_reversed=kx_ends[:, 1] < kx_ends[:, 0])
    heads["number_of_samples"], heads["center_sample"] = rows, rows // 2
    return Records(heads, list(samples), [b""] * len(heads)), space


def _default_matrix(
    played: PlayedReadouts, kx_ends: Floats, offsets: Ints, line_step: float
) -> tuple[int, int]:
    """Return the rows and columns that hold the lines, with square pixels if they nearly are."""
    rows, width = size_to_hold(kx_ends), size_to_hold(offsets)
    columns = round(width * line_step)
    aspect = played.fov_mm[1] / played.fov_mm[0]
    if not 0.96 < columns / (rows * aspect) < 1:
        return rows, columns
    # Either ramp samples overshoot the readout's matrix, or an echo train leaves out a few lines.
    return (rows, round(rows * aspect)) if rows % 4 == 0 else (round(columns / aspect), columns)


def _relabel_shots(
    matched: MatchedAdcs, played: PlayedReadouts, adcs: Ints, encoding: EncodingSpace
) -> tuple[Records, EncodingSpace]:
    heads = _start_heads(matched, played, adcs)
    shots = [played.kspace(adc) for adc in adcs.tolist()]
    if max(np.ptp(shot[:, 2]) for shot in shots) > 0.25:
        raise InputError(
            "its readouts run through k-space in three dimensions. Only 2-D trajectories and "
            "stacks of them can be read."
        )
    reach = np.max([np.abs(shot[:, :2]).max(axis=0) for shot in shots], axis=0)
    matrix = played.matrix or _matrix_for_reach(reach, played, encoding)
    kz = np.array([shot[0, 2] for shot in shots])
    space = _describe_space(heads, played, adcs, kz, matrix, encoding)

    # Shots are the same if a few of their samples are. The odd numbers keep round values of k away
    # from the edges between bins.
    landmarks = np.array([shot[[0, len(shot) // 2, -1], :2].ravel() for shot in shots])
    shot_ids = np.unique(np.floor(7.31 * landmarks + 0.377), axis=0, return_inverse=True)[1].ravel()
    order = played.label("LIN")[adcs]
    _count_repeats(heads, played, adcs, rank_rows(np.column_stack([order, shot_ids])))
    if not np.ptp(order):
        order = count_earlier(rank_counters(heads, *IMAGE_COUNTERS, PARTITION, "average"))
    _set_counter(heads, LINE, order - order.min())
    _set_header_field(heads, "number_of_samples", played.lengths[adcs])
    heads["trajectory_dimensions"] = 2
    samples = [matched.read_adc(adc) for adc in adcs.tolist()]
    coordinates = [np.ascontiguousarray(shot[:, :2], np.float32) for shot in shots]
    space = replace(space, trajectory="other", trajectory_units="cycles/fov")
    return Records(heads, samples, coordinates), space


def _matrix_for_reach(
    reach: Floats, played: PlayedReadouts, encoding: EncodingSpace
) -> tuple[int, int]:
    """Return the header's matrix if it suits the trajectory, or else one with square pixels."""
    fov_mm = np.array(played.fov_mm[:2])
    is_same_fov = np.allclose(encoding.recon_mm[:2], fov_mm, rtol=0.01)
    fractions = 2 * reach / encoding.recon[:2]
    if is_same_fov and fractions.min() > 0.2 and fractions.max() < 1.05:
        return encoding.recon[:2]
    rows, columns = (2 * math.ceil(k - 0.25) for k in (reach / fov_mm).max() * fov_mm)
    return rows, columns


def _start_heads(matched: MatchedAdcs, played: PlayedReadouts, adcs: Ints) -> Heads:
    """Return the headers of these ADCs, with the labels in place of their flags and counters."""
    heads = matched.records.head[matched.first_rows(adcs)]
    for name in ("idx", "discard_pre", "discard_post", "encoding_space_ref"):
        heads[name] = 0
    heads["trajectory_dimensions"] = 0
    heads["flags"] = _flags_of(played)[adcs]
    for counter, label in _COUNTER_LABELS.items():
        _set_counter(heads, counter, rank_rows(played.label(label)[adcs]))
    heights = _rank_positions(played.slice_position_mm[adcs])
    # Slices are numbered upwards. A label tells apart only those that have one position.
    slices = heights if heights.any() else rank_rows(played.label("SLC")[adcs])
    _set_counter(heads, "slice", slices)
    return heads


def _rank_positions(positions_mm: Floats) -> Ints:
    order = np.argsort(positions_mm)
    is_next = np.diff(positions_mm[order]) > _SAME_POSITION_MM
    return np.append(0, np.cumsum(is_next))[np.argsort(order)]


def _describe_space(
    heads: Heads,
    played: PlayedReadouts,
    adcs: Ints,
    kz: Floats,
    matrix: tuple[int, int],
    encoding: EncodingSpace,
) -> EncodingSpace:
    """Return the encoding of a Cartesian scan of this matrix, and number the heads' partitions."""
    in_image = is_image(heads["flags"], 0)
    slices = int(heads["idx"]["slice"].max()) + 1
    labelled = played.label("PAR")[adcs]
    depth, centre, step = 1, 0, 1.0
    is_labelled_2d = "LIN" in played.labels and not np.ptp(labelled[in_image])
    if np.ptp(kz[in_image]) > 0.5 and not is_labelled_2d:
        label_span = np.ptp(labelled[in_image])
        grid = snap_to_grid(kz[in_image], np.ptp(kz[in_image]) / label_span if label_span else None)
        if grid is None:
            raise InputError("its partitions are not evenly spaced in k-space, and must be.")
        indices, step = grid
        offsets = np.rint((kz - kz[in_image][0]) / step).astype(np.int64) + indices[0]
        depth = size_to_hold(indices)
        centre = max(depth // 2, -int(offsets.min()))
        _set_counter(heads, PARTITION, offsets + centre)
    x_mm, y_mm, z_mm = played.fov_mm
    encoded_mm = z_mm / step if depth > 1 else played.slice_mm or z_mm / slices
    recon_mm = min(encoded_mm, z_mm) if depth > 1 else encoded_mm
    return EncodingSpace(
        encoded=(*matrix, depth),
        recon=(*matrix, round(depth * recon_mm / encoded_mm)),
        encoded_mm=(x_mm, y_mm, encoded_mm),
        recon_mm=(x_mm, y_mm, recon_mm),
        centre=(None, centre),
        contrasts=encoding.contrasts,
        max_samples=encoding.max_samples,
        played=played,
    )


def _find_navigators(
    is_central: NDArray[np.bool_], line: Ints, excitation: Ints
) -> NDArray[np.bool_]:
    """Return which lines are echoes without phase encoding at the start of an echo train."""
    is_navigator = np.zeros(len(line), bool)
    starts = np.flatnonzero(np.diff(excitation, prepend=excitation[0] - 1))
    stops = np.append(starts[1:], len(line))
    for start, stop in zip(starts[is_central[starts]], stops[is_central[starts]], strict=True):
        count = int(is_central[start:stop].argmin())
        # In a scan of several echoes, the first encoded line is read as often as the central one.
        if count > np.sum(line[start:stop] == line[start + count]):
            is_navigator[start : start + count] = True
    return is_navigator


def _count_repeats(heads: Heads, played: PlayedReadouts, adcs: Ints, readout_ids: Ints) -> None:
    """Where no label does, number the repeats of a whole image as its echoes and its frames.

    Args:
        readout_ids: (readouts,) the same for readouts that take the same way within their plane.
    """
    in_image = is_image(heads["flags"], 0)
    scopes = {"repetition": np.zeros_like(adcs)}
    if played.excitation is not None:
        scopes = {"contrast": played.excitation[adcs], **scopes}
    for counter, scope in scopes.items():
        if _COUNTER_LABELS[counter] in played.labels:
            continue
        counters = rank_counters(heads, *IMAGE_COUNTERS, PARTITION, "average")
        copies = rank_rows(np.column_stack([counters, readout_ids, scope])[in_image])
        if not np.ptp(np.bincount(copies)):  # Otherwise only some lines repeat, as averages.
            heads["idx"][counter][in_image] = count_earlier(copies)


def _place_slices(
    heads: Heads, played: PlayedReadouts, adcs: Ints, axes: list[int], is_siemens: bool
) -> None:
    """Give the heads their slices' positions, and the directions in which their images run.

    Siemens' interpreter plays x, y and z against the readout, phase and slice directions. Its data
    also have the opposite Fourier sign, so images run with those directions after all, and only
    the slices' offsets are reversed.
    """
    directions = np.stack([heads[name] for name in DIRECTIONS], axis=1)[:, axes]
    if is_siemens and not played.has_default_axes:
        directions[:] = 0
    for name, direction in zip(DIRECTIONS, directions.swapaxes(0, 1), strict=True):
        heads[name] = direction
    offsets_mm, slices = played.slice_position_mm[adcs, None], heads["idx"]["slice"]
    if not abs(np.linalg.det(directions[0])) > 0.9:
        heads["position"] = offsets_mm * (0, 0, 1)
        return
    first_rows = np.unique(slices, return_index=True)[1]
    heights = heads["position"][first_rows] @ directions[0, 2]
    if len(first_rows) == 1 or _rank_positions(heights).max() + 1 < len(first_rows):
        # The scanner gives only the centre of the field of view.
        normal = directions[0, 2] * (-1 if is_siemens else 1)
        heads["position"] = heads["position"][0] + offsets_mm * normal


def _with_noise(records: Records, matched: MatchedAdcs, played: PlayedReadouts) -> Records:
    """Return the records followed by the sequence's noise readouts and the scanner's."""
    raw = matched.records
    is_noise = (raw.head["flags"] & NOISE) > 0
    for adc in matched.adcs[played.label("NOISE")[matched.adcs] != 0].tolist():
        is_noise[matched.rows[adc]] = True
    heads, rows = raw.head[is_noise], np.flatnonzero(is_noise).tolist()
    heads["flags"], heads["trajectory_dimensions"] = NOISE, 0
    return Records(
        np.concatenate([records.head, heads]),
        [*records.data, *(raw.data[row] for row in rows)],
        [*records.traj, *[b""] * len(rows)],
    )


def _set_counter(heads: Heads, name: str, values: Ints) -> None:
    _set_header_field(heads["idx"], name, values)


def _set_header_field(heads: NDArray[Any], name: str, values: Ints) -> None:
    if values.max() > _MAX_COUNTER:
        raise InputError(f"its sequence takes '{name}' past the limit of {_MAX_COUNTER:,}.")
    heads[name] = values
