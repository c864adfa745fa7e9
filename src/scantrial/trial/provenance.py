"""What a paper needs for its run to be repeated: the command, and hashes of what went in."""

import hashlib
import shlex
from pathlib import Path

from scantrial.base.files import PathLike
from scantrial.base.version import code_fingerprint
from scantrial.data.cohort import Cohort
from scantrial.report.results import Provenance
from scantrial.trial.resources import Resources
from scantrial.trial.study import Study


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def trace_run(study: Study | PathLike, cohort: Cohort, resources: Resources) -> Provenance:
    """Return a run's provenance. It names no folder, since a folder may bear a patient's name."""
    if isinstance(study, Study):
        options = f", threads={resources.threads}, devices={resources.devices}"
        return _trace(f"scantrial.run(Study(...), COHORT, RUN{options})", cohort, {})
    path = Path(study)
    is_toml = path.suffix.lower() == ".toml"
    command = f"scantrial run {shlex.quote(path.name) if is_toml else 'SERIES'}"
    command += " --cohort COHORT --out RUN"
    # These two change the order of sums, and so the last digits. The other options change nothing.
    for option, count in {"threads": resources.threads, "devices": resources.devices}.items():
        command += f" --{option} {count}" if count > 1 else ""
    return _trace(command, cohort, {"study file": hash_file(path)} if is_toml else {})


def trace_evaluation(results_file: Path, cohort: Cohort) -> Provenance:
    """Return the provenance of an evaluation of the run that has this `results.json`."""
    hashes = {"results.json of the run that trained the models": hash_file(results_file)}
    return _trace("scantrial evaluate TRAINED COHORT --out RUN", cohort, hashes)


def _trace(command: str, cohort: Cohort, hashes: dict[str, str]) -> Provenance:
    scans = sorted(
        f"{member.scan.fingerprint} {cohort.segmentation_fingerprint(index)}"
        for index, member in enumerate(cohort.members)
    )
    hashes = hashes | {"scans and outlines": hashlib.sha256("\n".join(scans).encode()).hexdigest()}
    return Provenance(
        command=command, hashes=hashes | {"scantrial's code (first 24 digits)": code_fingerprint()}
    )
