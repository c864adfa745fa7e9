"""A model's sampling, for the scanner."""

from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import PathLike, check_output, refuse_replacing_inputs
from scantrial.base.tables import write_table
from scantrial.models.model import Model
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.trajectories import coordinates_table
from scantrial.report.results import Results
from scantrial.trial.run_folder import TABLES


class Export(BaseModel):
    """What was written. The figures of a sequence are measured on the file, read back."""

    shots: int
    sequence: dict[str, object] | None = None
    verified: dict[str, float] | None = None
    caution: str | None = None


def export(model: Model | PathLike, out: PathLike, *, force: bool = False) -> Export:
    """Write a model's whole scan as Pulseq (`.seq`), or its lines or coordinates as `.csv`.

    A run's folder stands for the model of its shortest scan: the quickest arm that was shown to
    be non-inferior.
    """
    check_output(out, force, (".seq", ".csv"))
    if not isinstance(model, Model):
        refuse_replacing_inputs([out], [Path(model) / name for name in TABLES])
    if not isinstance(model, Model) and (Path(model) / Results.FILE).is_file():
        model = _find_shortest_model(Path(model))
    source, path = "The model" if isinstance(model, Model) else model, Path(out)
    protocol = (model if isinstance(model, Model) else Model.load(model)).card.protocol
    if path.suffix.lower() == ".csv":
        write_table(path, _sampling_table(protocol))
        return Export(shots=protocol.readouts)
    if protocol.is_cine:
        raise InputError(
            f"{source} reads a cine, which needs a sequence gated by the heartbeat. Export its "
            "sampling as .csv."
        )
    if len(protocol.contrasts) > 1:
        raise InputError(
            f"{source} reads several contrasts, and each needs a sequence of its own. Export its "
            "sampling as .csv."
        )
    from scantrial.protocol.pulseq import CAUTION, write_pulseq  # pypulseq is slow to import.

    centre = 0 if protocol.trajectory else protocol.matrix[1] // 2
    readouts = range(protocol.trajectory.shots) if protocol.trajectory else protocol.lines[0][0]
    with prefix_errors(source):
        schedule = protocol.schedule()
        verified = write_pulseq(path, schedule, [number + centre for number in readouts], centre)
    stated = protocol.sequence.model_dump(exclude_none=True) | {"echo_train": schedule.echoes}
    timing = protocol.timing().model_dump(include={"tr_ms", "te_ms", "passes"})
    return Export(
        shots=protocol.readouts,
        sequence={"kind": protocol.sequence.family} | stated | timing,
        verified=verified.model_dump(),
        caution=CAUTION,
    )


def _sampling_table(protocol: Protocol) -> pd.DataFrame:
    if protocol.trajectory:
        return coordinates_table(protocol.trajectory.coordinates)
    rows = [
        (contrast, frame, line)
        for contrast, masks in zip(protocol.contrasts, protocol.lines, strict=True)
        for frame, mask in enumerate(masks)
        for line in mask
    ]
    is_needed = [len(protocol.contrasts) > 1, protocol.is_cine, True]
    return pd.DataFrame(rows, columns=["contrast", "frame", "line"]).loc[:, is_needed]


def _find_shortest_model(run: Path) -> Path:
    shortest = Results.read(run).shortest
    if shortest is None:
        raise InputError(
            f"{run} found no scan that is both non-inferior and quicker than the reference. To "
            f"export an arm all the same, name its model, as in {run}/models/ARM."
        )
    return run / "models" / shortest
