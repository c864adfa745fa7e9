"""Whether a scan holds the samples that a protocol needs, and where in it they are."""

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError, format_list, suggest
from scantrial.data.scan import Scan
from scantrial.protocol.protocol import Protocol

MAX_TRAJECTORY_ERROR = 0.1  # cycles/FOV within which a scan's trajectory counts as the protocol's
# A full scan may be coarser than the protocol, or partial Fourier. With fewer lines than these
# fractions of the protocol's full scan and of its own matrix, it is a short scan.
_MIN_OF_PROTOCOL, _MIN_OF_MATRIX = 0.4, 0.6


def is_full_scan(protocol: Protocol, scan: Scan) -> bool:
    """Whether any sampling can be simulated from this scan."""
    if scan.trajectory is not None:
        return False
    width = scan.matrix[1]
    # An image has every line, even those that hold no signal.
    lines = np.arange(width) - width // 2 if scan.simulated else scan.lines
    has_no_gaps = 0 in lines and lines[-1] - lines[0] + 1 == len(lines)
    fraction = max(_MIN_OF_PROTOCOL, _MIN_OF_MATRIX * min(width / protocol.matrix[1], 1))
    return has_no_gaps and len(lines) >= fraction * len(protocol.available_lines)


def check_samples(protocol: Protocol, scan: Scan, as_acquired: bool = False) -> int:
    """Refuse a scan that lacks the protocol's samples or coils, and return how many coils it gives.

    Args:
        as_acquired: require every one of the samples even of a full scan, which may otherwise be a
            little coarser than the protocol.
    """
    is_simulated = is_full_scan(protocol, scan) and not as_acquired
    if protocol.is_cine:
        _check_frame_count(protocol.frames, scan.frames, is_simulated)
    contrasts, frames = locate_images(protocol, scan)
    if len(set(contrasts)) < len(contrasts):
        names = format_list([str(contrast) for contrast in protocol.contrasts])
        raise InputError(f"it does not have each of the contrasts {names}. Give one that does.")
    coils = protocol.coils
    if is_simulated:
        if protocol.scanner.simulates_low_field:  # It starts from magnitude images.
            return coils.channels if coils and protocol.simulates_coils else 1
        return coils.count_for(scan) if coils else scan.coils
    for contrast, masks in zip(contrasts, protocol.lines, strict=True):
        for frame, mask in zip(frames, masks, strict=True):
            _check_image_samples(protocol, mask, scan, contrast, frame)
    if coils:
        coils.check_as_acquired(scan)
    return scan.coils


def locate_images(protocol: Protocol, scan: Scan) -> tuple[list[int], list[int]]:
    """Return the indices in a scan of the protocol's contrasts, and of its frames."""
    is_one_image = scan.kspace.shape[1:3] == (1, 1) and not scan.contrasts
    if protocol.scanner.simulates_low_field and is_one_image and len(protocol.masks) == 1:
        return [0], [0]  # A real scan from such a scanner holds only what the protocol reads.
    contrasts = [_contrast_index(contrast, scan) for contrast in protocol.contrasts]
    if protocol.is_cine:
        return contrasts, nearest_frames(protocol.frames, scan.frames).tolist()
    return contrasts, [_checked_index("frame", protocol.frame, scan.frames)]


def nearest_frames(count: int, among: int) -> NDArray[np.int64]:
    """For each of `count` frames over a heartbeat, return the nearest of `among` over the same."""
    return (2 * np.arange(count) * among + count) // (2 * count) % among


def _contrast_index(contrast: str | int | None, scan: Scan) -> int:
    count = scan.kspace.shape[1]
    if not isinstance(contrast, str):
        return _checked_index("contrast", contrast, count)
    if count == 1 and not scan.contrasts:
        return 0
    names = [name.casefold() for name in scan.contrasts]
    if not names:
        raise InputError(f"its contrasts have no names. Give '{contrast}' alone, or name them.")
    if contrast.casefold() not in names:
        raise InputError(f"it has no contrast '{contrast}'. {suggest(contrast, names)}")
    return names.index(contrast.casefold())


def _checked_index(key: str, index: int | None, count: int) -> int:
    if (count > 1) if index is None else (index >= count):
        raise InputError(
            f"it has {count} {key}s. Choose with the arm's key '{key}', from 0 to {count - 1}."
        )
    return index or 0


def _check_frame_count(needed: int, frames: int, is_simulated: bool) -> None:
    fewest, most = (max(-(-needed // 2), 2), 4 * needed) if is_simulated else (needed, needed)
    if not fewest <= frames <= most:
        span = f"{fewest} to {most}" if fewest < most else "as many"
        raise InputError(
            f"it has {frames} frames, and the cine that is read has {needed}. Give one with {span}."
        )


def _is_turned_copy(actual: NDArray[np.float32], expected: NDArray[np.floating]) -> bool:
    """Whether a trajectory is the expected one, but for swapped or reversed axes."""
    return any(
        np.abs(swapped * signs - expected).max() <= MAX_TRAJECTORY_ERROR
        for swapped in (actual, actual[..., ::-1])
        for signs in ((1, 1), (1, -1), (-1, 1), (-1, -1))
    )


def _check_image_samples(
    protocol: Protocol, mask: tuple[int, ...], scan: Scan, contrast: int, frame: int
) -> None:
    if trajectory := protocol.trajectory:
        expected = trajectory.coordinates
        actual = None if scan.trajectory is None else scan.trajectory[:, contrast, frame]
        if (
            actual is None
            or actual.shape[1:] != expected.shape
            or not _is_turned_copy(actual, expected)
        ):
            raise InputError(
                f"it was not acquired along the {trajectory.shots} shots of {trajectory.samples} "
                "samples needed. Give a full Cartesian scan, or one from the exported sequence."
            )
    elif scan.trajectory is not None:
        raise InputError("it is not Cartesian, and the protocol is. Give a Cartesian scan.")
    elif len(missing := np.setdiff1d(mask, lines := _held_lines(protocol, scan, contrast, frame))):
        raise InputError(
            f"it lacks {len(missing)} of the {len(mask)} lines needed (it has {len(lines)}). "
            "Give a full scan, or one acquired with those lines."
        )


def _held_lines(protocol: Protocol, scan: Scan, contrast: int, frame: int) -> NDArray[np.int64]:
    """Under a slab's mask, a line counts if any of its partitions was measured."""
    if not protocol.partitions:
        return scan.lines_in(contrast, frame)
    has_samples = scan.kspace[:, contrast, frame].any(axis=(0, 1, 2))
    return np.flatnonzero(has_samples) - scan.kspace.shape[-1] // 2
