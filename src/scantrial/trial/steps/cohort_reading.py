"""Bringing a cohort's scan to a model, as `predict` would bring a new one."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from scantrial.data.loader import PreparedScan
from scantrial.data.orientation import Reorientation
from scantrial.data.scan import Scan
from scantrial.models.checks.input_check import CheckedScan
from scantrial.models.model import Model
from scantrial.simulation.preparation import PreparedCohort, prepare


def orient_member(
    scans: PreparedCohort, member: int, orientations: Sequence[str]
) -> tuple[CheckedScan, PreparedScan]:
    """Turn a scan that lies unlike the training scans. The protocol is always simulated on it."""
    scan = scans.cohort.scan(member)
    reorientation = Reorientation.to_match(scan, orientations) if orientations else Reorientation()
    # Lesions are faded on the cohort's own grid, and no deployed model fades them.
    if reorientation == Reorientation() or scans.fading:
        return CheckedScan(scan, Reorientation(), False, None, []), scans[member]
    scan = reorientation.apply(scan)
    return CheckedScan(scan, reorientation, False, None, []), prepare(scan, scans.protocol)


def prefetching_members(
    model: Model, scans: PreparedCohort, members: Sequence[int], orientations: Sequence[str]
) -> AbstractContextManager[None]:
    """Call a model's external commands once, for all the members that a block will read."""

    def list_scans() -> Iterator[tuple[Scan, PreparedScan]]:
        for member in members:
            checked, prepared = orient_member(scans, member, orientations)
            yield checked.scan, prepared

    return model.prefetching(list_scans)
