"""A study's `[frontier]`: one design at several budgets, on several scanners."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise, product
from typing import Annotated, Any, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from scantrial.base.settings import Settings, expand_kind
from scantrial.models.readers import ReaderSettings
from scantrial.protocol.sampling import SamplingSettings, Spiral, Undersampled
from scantrial.protocol.scanner import NamedScanner
from scantrial.protocol.sequence import PulseSequence, ScanTiming
from scantrial.training.learned_trajectories import TrajectoryLearning
from scantrial.training.loop import Training
from scantrial.trial.arm import Arm
from scantrial.trial.expansion import label


def _kinds_with(key: str) -> tuple[str, ...]:
    """Return the kinds in `SamplingSettings` whose table has this key."""
    union = get_args(SamplingSettings)[0]
    tables = [sampling.model_fields for sampling in get_args(union)]
    return tuple(
        kind for fields in tables if key in fields for kind in get_args(fields["kind"].annotation)
    )


_OF_SHOTS = _kinds_with("shots")
_OF_LINES = (*_kinds_with("readouts"), "center")  # "center" is another spelling of "centre".
_LISTED = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Counts = Annotated[tuple[Annotated[int, Field(ge=1, le=2048)], ...], _LISTED]


def _unbudgeted(value: Any) -> Any:
    """A sampling's table, with one readout standing in for the budgets."""
    table = expand_kind(value)
    if not isinstance(table, dict):
        return table
    if table.keys() & {"rate", "acceleration", "readouts", "shots"}:
        raise ValueError("the frontier's readouts give its budget. Leave that out here.")
    if table.get("kind") not in _OF_SHOTS + _OF_LINES:
        raise ValueError(f"give one whose readouts can vary: {', '.join(_OF_SHOTS + _OF_LINES)}.")
    return table if table["kind"] in _OF_SHOTS else table | {"readouts": 1}


def _for_diagnosis(value: Any) -> Any:
    table = expand_kind(value)
    return {"kind": "shape", "goal": "diagnosis"} | table if isinstance(table, dict) else table


class FrontierSettings(Settings):
    """One design, tested at several budgets of readouts.

    Attributes:
        readouts: the budgets, in lines or shots of a slice.
        averages: each budget is tried with each of these. By default it has the sequence's.
        scanners: each budget is tried on each of these presets, files or tables. The study's own
            preset keeps the study's changes. Tell two tables of one preset apart by `name`.
        name: the arms are named as in `learned-5`, or as in `learned-5x4+64mT` with four averages
            and several scanners.
        sampling, learn: the design, without its budget. By default it is a dense spiral whose shape
            is learned for the diagnosis. With `sampling` alone, no trajectory is learned.
        reader, training: those of every budget, as in an arm.
        reuse: whether a budget that trains its own reader starts from that of the next longer one,
            for half the epochs.
    """

    readouts: Counts = Field(min_length=1, max_length=16)
    averages: Counts = Field((), max_length=8)
    scanners: Annotated[tuple[NamedScanner, ...], _LISTED] = Field((), max_length=8)
    name: str = "learned"
    sampling: Annotated[SamplingSettings, BeforeValidator(_unbudgeted)] | None = None
    learn: Annotated[TrajectoryLearning, BeforeValidator(_for_diagnosis)] | None = None
    reader: ReaderSettings | None = None
    training: Training = Training()
    reuse: bool = True

    @model_validator(mode="after")
    def _told_apart(self) -> Self:
        labels = {label("scanner", scanner.model_dump()).casefold() for scanner in self.scanners}
        if len(labels) < len(self.scanners):
            raise ValueError("scanners: two have one name. Give each a `name` of its own.")
        return self

    def arms(self) -> Iterator[tuple[str, str, Arm]]:
        """The scanner's label, the name and the arm of every budget."""
        sampling = self.sampling or Spiral(kind="dense-spiral")
        learn = self.learn or (
            None if self.sampling else TrajectoryLearning(kind="shape", goal="diagnosis")
        )
        key = "readouts" if isinstance(sampling, Undersampled) else "shots"
        for scanner, count, averages in product(
            self.scanners or [None],
            dict.fromkeys(self.readouts),
            dict.fromkeys(self.averages or [0]),
        ):
            where = label("scanner", scanner.model_dump()) if scanner else ""
            name = f"{self.name}-{count}" + (f"x{averages}" if averages > 1 else "")
            arm = Arm(
                sampling=sampling.model_copy(update={key: count}),
                learn=learn,
                scanner=scanner,
                sequence=PulseSequence(averages=averages) if averages else None,
                reader=self.reader,
                training=self.training,
            )
            yield where, f"{name}+{where}" if len(self.scanners) > 1 else name, arm


def longest_first(costs: Mapping[str, ScanTiming]) -> list[str]:
    """The order of testing. It rests on the design alone, and on no patient's result."""

    def size(name: str) -> tuple[float, float, int]:
        return costs[name].scan_time_s or 0, costs[name].readout_ms, costs[name].lines

    return sorted(costs, key=size, reverse=True)


def with_reused_readers(order: list[str], arms: Mapping[str, Arm]) -> dict[str, Arm]:
    """Each arm after the first starts from the one before it, and trains half as long."""
    shortened = {}
    for earlier, name in pairwise(order):
        training = arms[name].training
        training = training.model_copy(update={"epochs": math.ceil(training.epochs / 2)})
        shortened[name] = arms[name].model_copy(
            update={"start_from": earlier, "training": training}
        )
    return shortened
