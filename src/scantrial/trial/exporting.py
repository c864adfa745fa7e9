"""A model's sampling, for the scanner."""

from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from scantrial.acquisition.trajectories import coordinates_table
from scantrial.base.errors import InputError, about
from scantrial.base.files import PathLike, check_output
from scantrial.base.tables import write_table
from scantrial.report.results import Results
from scantrial.trial.model import Model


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
    if not isinstance(model, Model) and (Path(model) / Results.FILE).is_file():
        model = _find_shortest_model(Path(model))
    source, path = "The model" if isinstance(model, Model) else model, Path(out)
    acquisition = (model if isinstance(model, Model) else Model.load(model)).card.acquisition
    trajectory = acquisition.trajectory
    if path.suffix.lower() == ".csv":
        key = "frame" if acquisition.cine else "contrast"
        rows = [(getattr(part, key), line) for part in acquisition.parts for line in part.lines]
        lines = pd.DataFrame(rows, columns=[key, "line"])
        lines = lines if acquisition.others else lines[["line"]]
        write_table(path, coordinates_table(trajectory.coordinates) if trajectory else lines)
        return Export(shots=acquisition.readouts)

    if acquisition.cine:
        raise InputError(
            f"{source} reads a cine, which needs a sequence gated by the heartbeat. Export its "
            "sampling as .csv."
        )
    if acquisition.others:
        raise InputError(
            f"{source} reads several contrasts, and each needs a sequence of its own. Export its "
            "lines as .csv."
        )
    from scantrial.acquisition.pulseq import CAUTION, write_pulseq

    centre = 0 if trajectory else acquisition.matrix[1] // 2
    numbers = range(trajectory.shots) if trajectory else acquisition.lines
    with about(source):
        verified = write_pulseq(path, acquisition.schedule(), [n + centre for n in numbers], centre)
    stated = acquisition.sequence.model_dump(exclude_none=True)
    stated["echo_train"] = acquisition.schedule().echoes
    timing = acquisition.cost().model_dump(include={"tr_ms", "te_ms", "passes"})
    return Export(
        shots=acquisition.readouts,
        sequence={"kind": acquisition.sequence.family} | stated | timing,
        verified=verified.model_dump(),
        caution=CAUTION,
    )


def _find_shortest_model(run: Path) -> Path:
    shortest = Results.read(run).shortest
    if shortest is None:
        raise InputError(
            f"{run} found no scan that is both non-inferior and quicker than the reference. To "
            f"export an arm all the same, name its model, as in {run}/models/ARM."
        )
    return run / "models" / shortest
