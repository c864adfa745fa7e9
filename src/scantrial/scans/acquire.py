"""Applies a protocol to one scan, just as a trial would."""

import tempfile
from pathlib import Path
from typing import Unpack

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import PathLike
from scantrial.data.cohort import Cohort
from scantrial.data.cohort_builder import build_cohort
from scantrial.data.entries import Entry, Listing
from scantrial.data.formats import read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.phase_direction import with_phase_direction
from scantrial.data.scan import Scan
from scantrial.data.targets import LESION
from scantrial.models.card import ModelCard
from scantrial.protocol.compatibility import is_full_scan
from scantrial.protocol.protocol import Protocol
from scantrial.report.results import Results
from scantrial.simulation.short_scan import simulate_short_scan
from scantrial.trial.arm_protocols import ProtocolPlanner
from scantrial.trial.protocols import find_protocol
from scantrial.trial.setup import TypicalScan, with_protocol_file
from scantrial.trial.study import Study

_ARM = "protocol"


def acquire(source: Scan | PathLike, protocol: PathLike, **options: Unpack[ReadOptions]) -> Scan:
    """Return the k-space that a protocol would measure of the anatomy in a full scan.

    A protocol file or DICOM series takes the scan's field of view and slices, and the scan is
    taken to have its contrast and SNR unless the headers or the file say otherwise. A model's
    protocol is applied as it was in its trial.

    Args:
        source: a fully sampled scan, or its file.
        protocol: a protocol file, a DICOM series, a model, or a run for its shortest scan.
        options: how to read the scan's file, as for `read_scan`.

    Example:
        >>> short = acquire("flair.nii.gz", "flair-grappa.toml")  # doctest: +SKIP
        >>> image = reconstruct(short)  # doctest: +SKIP
    """
    scan = source if isinstance(source, Scan) else read_scan(source, **options)
    entry = Entry(patient="patient", source="the scan", identity=0, load=lambda: (scan, None))
    # Protocols are planned for cohorts, so the scan becomes a cohort of one.
    with tempfile.TemporaryDirectory() as folder:
        cohort = build_cohort(Listing([entry]), Path(folder))
        planned = _plan_protocol(Path(protocol), cohort)
        with prefix_errors("The scan" if isinstance(source, Scan) else source):
            turned = with_phase_direction(cohort, planned.sequence.phase_direction).scan(0)
            if not is_full_scan(planned, turned):
                raise InputError("it is undersampled already. Give a fully sampled scan.")
            return simulate_short_scan(turned, planned)


def _plan_protocol(path: Path, cohort: Cohort) -> Protocol:
    """Return a model's protocol, or the one that a study would plan with this as its reference."""
    if any((path / name).is_file() for name in (ModelCard.FILE, Results.FILE)):
        return find_protocol(path).protocol
    tables = {"targets": [LESION], "reference": _ARM, "arms": {_ARM: {"protocol": str(path)}}}
    study = Study.model_validate(tables)
    arm = with_protocol_file(study.arms[_ARM], study, Path())
    planner = ProtocolPlanner(
        study.model_copy(update={"arms": {_ARM: arm}}),
        cohort,
        [0],
        lambda direction: [TypicalScan.of(with_phase_direction(cohort, direction), [0], None)],
        Path(),
        str(path),
    )
    with prefix_errors(path):
        return planner.protocol(arm, 0)
