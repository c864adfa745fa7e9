"""Scans as they would be with their phase encoding along another axis of the patient.

Lines of k-space always run along a scan's columns, so the scan is transposed to change that axis.
"""

import copy
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from scantrial.base.errors import InputError, prefix_errors
from scantrial.data.cohort import Cohort
from scantrial.data.orientation import axis_codes, plane_of
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation

AnatomicalAxis = Literal["right-left", "anterior-posterior", "head-feet"]
AXIS_OF_CODE: dict[str, AnatomicalAxis] = {
    **dict.fromkeys("RL", "right-left"),
    **dict.fromkeys("AP", "anterior-posterior"),
    **dict.fromkeys("SI", "head-feet"),
}


def _read_axis(value: Any) -> Any:
    """Accept a console's spellings too, such as "A>>P" and "RL"."""
    if not isinstance(value, str):
        return value
    return AXIS_OF_CODE.get(value.strip()[:1].upper().translate(str.maketrans("HF", "SI")), value)


PhaseDirection = Annotated[AnatomicalAxis, BeforeValidator(_read_axis)]


def needs_transposing(scan: Scan, direction: AnatomicalAxis | None) -> bool:
    """Return whether a scan's rows run that way, or raise if neither they nor its columns can."""
    if direction is None:
        return False
    remedy = "Leave out phase_direction, and the scans' columns are phase-encoded."
    if (codes := axis_codes(scan)) is None:
        raise InputError(f"it does not say how the patient lies. {remedy}")
    rows, columns, _ = (AXIS_OF_CODE[code] for code in codes)
    if direction not in (rows, columns):
        raise InputError(f"its {plane_of(codes)} slices have no {direction} axis. {remedy}")
    if direction == rows and not scan.simulated:
        raise InputError(f"its k-space was measured with {columns} phase encoding. {remedy}")
    return direction == rows


class PhaseEncodedCohort(Cohort):
    """A cohort whose scans and label maps have their columns along one axis of the patient.

    Nothing is copied, as a transposed scan is a view of the stored one.
    """

    def __init__(self, cohort: Cohort, direction: AnatomicalAxis) -> None:
        vars(self).update(vars(cohort))
        self._upright, self._voxels_mm = cohort, {}
        self.members = list(cohort.members)
        self._transposed = set()
        for index, member in enumerate(cohort.members):
            with prefix_errors(f"phase_direction: the scan from {member.source}"):
                if needs_transposing(cohort.scan(index), direction):
                    self._transposed.add(index)
        for index in self._transposed:  # Caches tell scans apart by these records.
            scan, member = self.scan(index), copy.copy(cohort.members[index])
            assert scan.affine is not None
            record = {"affine": scan.affine.tolist(), "shape": scan.kspace.shape}
            member.scan = member.scan.model_copy(update=record)
            self.members[index] = member

    def scan(self, index: int) -> Scan:
        scan = self._upright.scan(index)
        if index not in self._transposed:
            return scan
        assert scan.affine is not None
        return replace(
            scan,
            kspace=scan.kspace.mT,
            acquired=np.ones(scan.matrix[0], bool),
            affine=scan.affine[:, [1, 0, 2, 3]],
            image_matrix=scan.image_matrix and (scan.image_matrix[1], scan.image_matrix[0]),
            tissues={name: fraction.mT for name, fraction in scan.tissues.items()},
        )

    def segmentation(self, index: int) -> Segmentation | None:
        label_map = self._upright.segmentation(index)
        return None if label_map is None else self.transpose_images(index, label_map)

    def segmentation_fingerprint(self, index: int) -> str:
        return self._upright.segmentation_fingerprint(index)

    def outline(self, index: int, target: str, slice_index: int) -> NDArray[np.bool_]:
        return self.transpose_images(index, self._upright.outline(index, target, slice_index))

    def is_transposed(self, index: int) -> bool:
        return index in self._transposed


def with_phase_direction(cohort: Cohort, direction: AnatomicalAxis | None) -> Cohort:
    """Return the cohort with its phase encoding along this axis, or as it is if there is none."""
    return PhaseEncodedCohort(cohort, direction) if direction else cohort
