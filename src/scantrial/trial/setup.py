"""An arm's scanner and sequence, and its protocol on the cohort's scans before any learning."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import median_high
from typing import Self

import numpy as np

from scantrial.base.files import expand_home
from scantrial.base.settings import validate_settings
from scantrial.data.cohort import Cohort
from scantrial.data.phase_direction import AnatomicalAxis
from scantrial.models.readers.dense import MIN_PIXEL_MM
from scantrial.protocol.coils import CoilArray
from scantrial.protocol.file import ProtocolFile
from scantrial.protocol.protocol import Protocol, full_protocol, on_scanner, with_shortest_times
from scantrial.protocol.sampling import Console, with_sampling
from scantrial.protocol.scanner import Scanner, is_preset
from scantrial.protocol.sequence import GEOMETRY_KEYS, PulseSequence
from scantrial.simulation.image_formation import typical_geometry
from scantrial.training.learned_trajectories import LearnedTrajectory, TrajectoryLearning
from scantrial.trial.arm import Arm
from scantrial.trial.protocols import read_protocol_file
from scantrial.trial.study import Study

PARALLEL_IMAGING_COILS = CoilArray(kind="simulated", count=8)


@dataclass(frozen=True)
class TypicalScan:
    """The median of one split's training and validation scans.

    Attributes:
        geometry: its field of view and slices, as keys of a sequence.
    """

    protocol: Protocol
    geometry: dict[str, object]
    frames: int
    coils: int

    @property
    def pixel_mm(self) -> float:
        """The shorter side of its pixels."""
        sides_mm = np.asarray(self.geometry["fov_mm"]) / self.protocol.matrix
        return max(float(sides_mm.min()), MIN_PIXEL_MM)

    @classmethod
    def of(cls, cohort: Cohort, members: list[int], matrix: tuple[int, int] | None) -> Self:
        return cls(
            full_protocol(map(cohort.scan, members), matrix),
            typical_geometry(map(cohort.scan, members)),
            median_high(cohort.members[index].scan.shape[2] for index in members),
            median_high(cohort.members[index].scan.shape[3] for index in members),
        )


@dataclass(frozen=True)
class Setup:
    """An arm's scanner and sequence as the study states them, before any time is filled in.

    Attributes:
        origin: the preset or file that the scanner builds on, without the study's changes.
        origin_name: what the study calls that preset or file.
        has_protocol_file: whether its voxel is a protocol's, which the cohort may make coarser.
    """

    scanner: Scanner
    sequence: PulseSequence
    origin: Scanner | None = None
    origin_name: str | None = None
    has_protocol_file: bool = False

    @classmethod
    def of_scanner(cls, scanner: Scanner) -> Self:
        """Return a scanner with its own sequence, on the cohort's slices."""
        keys = _without_stack(PulseSequence().under(scanner.sequence))
        return cls(scanner, validate_settings(PulseSequence, keys, "sequence"), scanner)


def with_protocol_file(arm: Arm, study: Study, folder: Path) -> Arm:
    """Return the arm with what it leaves out filled in from the protocol that it names, if any."""
    if arm.protocol is None:
        return arm
    settings = arm.protocol
    if not isinstance(settings, ProtocolFile):
        path = folder / expand_home(settings)
        settings = _relative_to(read_protocol_file(path), path.parent)
    stated = settings.scanner.model_dump(exclude_unset=True, exclude_none=True)
    if not study.scanner.preset:  # Such keys as the study's snr hold for its protocols too.
        stated |= study.scanner.model_dump(exclude_unset=True, exclude_none=True)
    timing = settings.timing_keys(settings.scanner.resolved(folder))
    stated |= {"voxel_mm": settings.geometry.voxel_mm, "sequence": timing}
    if arm.scanner:
        overrides = arm.scanner.model_dump(exclude_unset=True, exclude_none=True)
        # Another preset keeps only the protocol's voxel and timing.
        kept = {"voxel_mm", "sequence"} if arm.scanner.preset else stated.keys()
        stated = {key: stated[key] for key in kept} | overrides
    keys = {
        "scanner": validate_settings(Scanner, stated, "scanner"),
        "sampling": arm.sampling if "sampling" in arm.model_fields_set else settings.sampling,
        "coils": arm.coils or settings.coils,
    }
    stated_keys = {key: getattr(arm, key) for key in arm.model_fields_set}
    return validate_settings(Arm, stated_keys | keys, "protocol")


def _relative_to(settings: ProtocolFile, folder: Path) -> ProtocolFile:
    """Return a protocol whose own files are named by their whole paths."""

    def locate(table: object, *keys: str) -> dict[str, str]:
        names = {key: getattr(table, key, None) for key in keys}
        files = {key: name for key, name in names.items() if name and not is_preset(name)}
        return {key: str((folder / expand_home(name)).absolute()) for key, name in files.items()}

    scanner = settings.scanner.model_copy(update=locate(settings.scanner, "preset", "site_file"))
    sampling = settings.sampling.model_copy(update=locate(settings.sampling, "file"))
    return settings.model_copy(update={"scanner": scanner, "sampling": sampling})


def setup_of(arm: Arm, study: Study, folder: Path) -> Setup:
    """Return an arm's scanner and sequence: its own keys over the study's, over the preset's."""
    scanner, origin_name = study.scanner.resolved(folder), study.scanner.preset
    scanner_timing = Setup.of_scanner(scanner).sequence
    timing = scanner_timing.under(study.sequence)
    if named := arm.scanner:
        if str(named.preset).casefold() == str(study.scanner.preset).casefold():
            named = named.model_copy(update={"preset": None})  # The study's changes to it hold.
        scanner, origin_name = named.resolved(folder, over=scanner), named.preset or origin_name
        if named.sequence or (named.preset and scanner.sequence):  # It brings its own sequence.
            timing = study.sequence.model_dump(include=GEOMETRY_KEYS, exclude_unset=True)
            brought = named.sequence if arm.protocol else scanner.sequence
            timing |= _without_stack(PulseSequence().under(brought))
    timing = validate_settings(PulseSequence, timing, "sequence").under(arm.sequence)
    origin = Scanner(preset=origin_name).resolved(folder) if origin_name else None
    timing["phase_direction"] = phase_direction_of(arm, study)
    sequence = validate_settings(PulseSequence, timing, "sequence")
    return Setup(scanner, sequence, origin, origin_name, arm.protocol is not None)


def phase_direction_of(arm: Arm, study: Study) -> AnatomicalAxis | None:
    """Return the phase direction that an arm, its protocol or the study states, if any."""
    sequences = (arm.sequence, arm.scanner and arm.scanner.sequence, study.sequence)
    return next((one.phase_direction for one in sequences if one and one.phase_direction), None)


def _without_stack(keys: dict[str, object]) -> dict[str, object]:
    """A scanner's own slices give way to the cohort's, so what is timed is what is simulated."""
    return {
        key: value for key, value in keys.items() if key not in ("fov_mm", "slices", "slice_mm")
    }


def initial_protocol(
    arm: Arm, study: Study, setup: Setup, typical: TypicalScan, folder: Path
) -> Protocol:
    """Return an arm's protocol before any learning, with neither its contrast nor its SNR set."""
    frames = 1 if arm.frame is not None else arm.frames or study.frames or typical.frames
    imperfections = arm.imperfections or study.imperfections
    images = {
        "contrasts": arm.contrasts,
        "frame": arm.frame,
        "lines": (typical.protocol.lines[0] * frames,) * len(arm.contrasts),
        "coils": arm.coils or study.coils or _default_coils(arm, setup, typical),
        "imperfections": imperfections if imperfections and imperfections.factors else None,
    }
    protocol = fit_to_scans(typical.protocol.model_copy(update=images), setup, typical)
    if study.segmentation_targets:  # A label map would stay behind when the head moved.
        protocol = protocol.without_motion()
    return with_sampling(protocol, arm.sampling, folder, np.random.default_rng(study.seed))


def fit_to_scans(protocol: Protocol, setup: Setup, typical: TypicalScan) -> Protocol:
    """Return the cohort's full protocol under a setup, with voxels no finer than the scans'."""
    stated = setup.sequence.under(None)
    keys = typical.geometry | stated
    if "slice_mm" not in stated:  # The scans' spacing includes the gap.
        spacing_mm = PulseSequence(**typical.geometry).slice_mm or 0
        keys["slice_mm"] = max(spacing_mm - setup.sequence.gap_mm, spacing_mm / 10)
    sequence = validate_settings(PulseSequence, keys, "sequence")
    return on_scanner(protocol, setup.scanner, sequence)


def _default_coils(arm: Arm, setup: Setup, typical: TypicalScan) -> CoilArray | None:
    """Parallel imaging needs an array, which is simulated if the scans do not bring their own."""
    sampling = arm.sampling
    is_parallel = isinstance(sampling, Console) and sampling.is_parallel
    has_coils = typical.coils > 1 and not setup.scanner.simulates_low_field
    return PARALLEL_IMAGING_COILS if is_parallel and not has_coils else None


@lru_cache(maxsize=64)  # Making a trajectory feasible is slow, and most splits share a protocol.
def feasible_start(learn: TrajectoryLearning | None, protocol: Protocol) -> Protocol:
    """A trajectory that is only the start of learning need not be feasible itself."""
    return LearnedTrajectory(protocol, learn).final_protocol if learn else protocol


def with_played_times(protocol: Protocol, learn: TrajectoryLearning | None) -> Protocol:
    """Fill in the times that were left out, or raise if the scanner cannot play the protocol."""
    return with_shortest_times(protocol, feasible_start(learn, protocol).timing())
