"""Whether a scan holds what an acquisition needs, and where in it."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from scantrial.acquisition.trajectories import Trajectory
from scantrial.base.errors import InputError, listing, suggest
from scantrial.data.scan import Scan

if TYPE_CHECKING:
    from scantrial.acquisition.protocol import Acquisition

SAME_PATH = 0.1  # cycles/FOV within which a scan's trajectory counts as the model's
# A full scan may be coarser than the grid, or partial Fourier. With less, it is a short scan.
LEAST_OF_GRID, LEAST_OF_OWN_MATRIX = 0.4, 0.6


def check(acquisition: "Acquisition", scan: Scan, as_acquired: bool) -> int:
    parts = acquisition.parts
    if acquisition.phases:
        _check_frames(
            acquisition.phases, scan.frames, as_acquired or not is_full(acquisition, scan)
        )
    for part in parts[1:]:
        part.check(scan, as_acquired)
    if not acquisition.cine and len({part.volume(scan) for part in parts}) < len(parts):
        wanted = listing([str(part.contrast) for part in parts])
        raise InputError(f"it does not have each of the contrasts {wanted}. Give one that does.")
    chosen = volume(acquisition, scan)
    coils = acquisition.coils
    if is_full(acquisition, scan) and not as_acquired:
        if acquisition.scanner.remakes_images:  # from one magnitude image
            return coils.channels if coils and not coils.mixes else 1
        return coils.count_for(scan) if coils else scan.coils
    if acquisition.trajectory:
        _check_path(acquisition, scan, acquisition.trajectory)
    elif scan.trajectory is not None:
        raise InputError("it is not Cartesian, and the sampling is of lines.")
    elif len(missing := np.setdiff1d(acquisition.lines, held := scan.lines_in(*chosen))):
        raise InputError(
            f"it lacks {len(missing)} of the {len(acquisition.lines)} lines needed (it has "
            f"{len(held)}). Give a full scan, or one acquired with those lines."
        )
    if coils:
        coils.check_as_acquired(scan)
    return scan.coils


def _check_frames(phases: int, frames: int, as_acquired: bool) -> None:
    least, most = (phases, phases) if as_acquired else (max(-(-phases // 2), 2), 4 * phases)
    if not least <= frames <= most:
        span = f"{least} to {most}" if least < most else "as many"
        raise InputError(
            f"it has {frames} frames, and the cine that is read has {phases}. Give one with {span}."
        )


def nearest_frames(count: int, among: int) -> NDArray[np.int64]:
    """For each of `count` frames over a heartbeat, the nearest of `among` over the same."""
    return (2 * np.arange(count) * among + count) // (2 * count) % among


def _check_path(acquisition: "Acquisition", scan: Scan, trajectory: Trajectory) -> None:
    own, wanted = scan.trajectory, trajectory.coordinates
    alike = own is not None and own.shape[3:] == wanted.shape
    if (
        own is None
        or not alike
        or np.abs(own[:, *acquisition.volume(scan)] - wanted).max() > SAME_PATH
    ):
        raise InputError(
            f"it was not acquired along the {trajectory.shots} shots of {trajectory.samples} "
            "samples needed. Give a full Cartesian scan, or one from the exported sequence."
        )


def is_full(acquisition: "Acquisition", scan: Scan) -> bool:
    if scan.trajectory is not None:
        return False
    width, available = scan.matrix[1], len(acquisition.available_lines)
    # An image has every line, even those that hold no signal.
    held = np.arange(width) - width // 2 if scan.simulated else scan.lines
    no_gaps = 0 in held and held[-1] - held[0] + 1 == len(held)
    share = max(LEAST_OF_GRID, LEAST_OF_OWN_MATRIX * min(width / acquisition.matrix[1], 1))
    return no_gaps and len(held) >= share * available


def volume(acquisition: "Acquisition", scan: Scan) -> tuple[int, int]:
    if (
        acquisition.scanner.remakes_images
        and scan.kspace.shape[1:3] == (1, 1)
        and not scan.contrasts
    ):
        return 0, 0  # remaking has already chosen
    contrast = acquisition.contrast
    if isinstance(contrast, str):
        unnamed = [contrast.casefold()] if scan.kspace.shape[1] == 1 else []
        names = [name.casefold() for name in scan.contrasts] or unnamed
        if not names:
            raise InputError(f"its contrasts have no names. Give '{contrast}' alone, or name them.")
        if contrast.casefold() not in names:
            raise InputError(f"it has no contrast '{contrast}'. {suggest(contrast, names)}")
        contrast = names.index(contrast.casefold())
    frame = acquisition.frame
    if acquisition.phases:
        frame = int(nearest_frames(acquisition.phases, scan.frames)[frame])
    chosen = {"contrast": contrast, "frame": frame}
    for (name, index), count in zip(chosen.items(), scan.kspace.shape[1:3], strict=True):
        if (count > 1) if index is None else (index >= count):
            raise InputError(
                f"it has {count} {name}s. "
                f"Choose with the arm's key '{name}', from 0 to {count - 1}."
            )
    return contrast or 0, frame or 0
