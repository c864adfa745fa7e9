"""Each arm's protocol on each split, with its contrast and noise, once it is known to be fair."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from scantrial.base.errors import prefix_errors
from scantrial.data.cohort import Cohort
from scantrial.data.phase_direction import AnatomicalAxis
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.scanner import Scanner
from scantrial.protocol.signal_model import DEFAULT_FIELD_T, SignalModel
from scantrial.trial import fairness
from scantrial.trial.arm import Arm
from scantrial.trial.arm_physics import (
    Baselines,
    Planned,
    scanner_sets_contrast,
    simulates_contrast,
    with_physics,
)
from scantrial.trial.setup import (
    Setup,
    TypicalScan,
    feasible_start,
    fit_to_scans,
    initial_protocol,
    setup_of,
    with_played_times,
)
from scantrial.trial.study import Study


class ProtocolPlanner:
    """Works out protocols for one study and cohort.

    Args:
        study: its arms must have their protocol files filled in.
        members: all scans that take part.
        typical_scans: gives them by split, as they lie under a phase direction.
        folder: what the study's names of files are relative to.
        source: what to call the study in a message.
    """

    def __init__(
        self,
        study: Study,
        cohort: Cohort,
        members: Sequence[int],
        typical_scans: Callable[[AnatomicalAxis | None], Sequence[TypicalScan]],
        folder: Path,
        source: str,
    ) -> None:
        self.study, self.typical_scans, self.folder = study, typical_scans, folder
        self.source_scans = fairness.SourceScans.of(cohort, members)
        self._source = source
        self._baselines = [self._find_baselines(split) for split in range(len(typical_scans(None)))]

    def protocols(self, arm: Arm) -> list[Protocol]:
        """Return an arm's protocol for each split, or raise if it is unfair or cannot be played."""
        return [self.protocol(arm, split) for split in range(len(self._baselines))]

    def protocol(self, arm: Arm, split: int) -> Protocol:
        baselines, setup = self._baselines[split], setup_of(arm, self.study, self.folder)
        start = self._start(arm, setup, split)
        fairness.check_nothing_is_free(
            setup, baselines.reference.setup, self.source_scans, simulates_contrast(start)
        )
        planned = Planned(setup, feasible_start(arm.learn, start))
        imperfections = arm.imperfections or self.study.imperfections
        air_cavities = imperfections is None or imperfections.air_cavities
        # The signal model is timed by the trajectory, so with one the start must be feasible.
        protocol = planned.protocol if simulates_contrast(start) else start
        return with_physics(protocol, planned, baselines, air_cavities)

    def _start(self, arm: Arm, setup: Setup, split: int) -> Protocol:
        typical = self.typical_scans(setup.sequence.phase_direction)[split]
        protocol = initial_protocol(arm, self.study, setup, typical, self.folder)
        if simulates_contrast(protocol):  # Its fat saturation and RF power need a field.
            stated = self.study.source and self.study.source.field_t
            field_t = setup.scanner.field_t or stated or DEFAULT_FIELD_T
            model = SignalModel(field_t=field_t, source_signals=(), white_signal=1)
            protocol = protocol.model_copy(update={"signal_model": model})
        return with_played_times(protocol, arm.learn)

    def _find_baselines(self, split: int) -> Baselines:
        study = self.study

        def plan(name: str) -> Planned:
            with prefix_errors(f"{self._source}: arms.{name}"):
                arm = study.arms[name]
                setup = setup_of(arm, study, self.folder)
                return Planned(setup, feasible_start(arm.learn, self._start(arm, setup, split)))

        def stands_for_source(name: str) -> bool:
            with prefix_errors(f"{self._source}: arms.{name}"):
                setup = setup_of(study.arms[name], study, self.folder)
            return setup.sequence.states_contrast and not scanner_sets_contrast(setup.scanner)

        first = next(filter(stands_for_source, [study.reference, *study.arms]), None)
        return Baselines(
            reference=plan(study.reference),
            source=study.source or self.source_scans.sequence,
            assumed_source=plan(first) if first else None,
            tissues=self.source_scans.tissues,
            full_scan_on=cache(partial(_full_scan_on, self.typical_scans(None)[split])),
        )


def _full_scan_on(typical: TypicalScan, scanner: Scanner) -> Planned:
    setup = Setup.of_scanner(scanner)
    return Planned(setup, with_played_times(fit_to_scans(typical.protocol, setup, typical), None))
