"""A model's sampling, for the scanner."""

from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from scantrial.acquisition.trajectories import coordinates_table
from scantrial.base.errors import InputError, about, listing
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

    A run's folder stands for the model of the shortest scan that its frontier found.
    """
    check_output(out, force, (".seq", ".csv"))
    if not isinstance(model, Model) and (Path(model) / Results.FILE).is_file():
        model = _winner(Path(model))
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


def _winner(run: Path) -> Path:
    """Or the run itself, which `Model.load` refuses, if it has no frontier."""
    frontiers = Results.read(run).frontiers.values()
    winners = [run / "models" / own.shortest for own in frontiers if own.shortest]
    if frontiers and not winners:
        raise InputError(f"{run} found no scan non-inferior. Name a model, as {run}/models/ARM.")
    if len(winners) > 1:
        raise InputError(
            f"{run} has a winner for each scanner. Give one: {listing(list(map(str, winners)))}."
        )
    return winners[0] if winners else run
