"""A whole trial on virtual patients, with nothing to download."""

from importlib import resources
from pathlib import Path

from scantrial.base.files import PathLike, owning, write_text
from scantrial.data.virtual import virtual_cohort
from scantrial.trial.running import Run, run


def demo(out: PathLike, *, patients: int = 90, force: bool = False, progress: bool = False) -> Run:
    """Run the demo in `out`, and leave its `cohort` and `study.toml` there to experiment with."""
    folder = Path(out)
    study = folder / "study.toml"
    with owning(folder, "run", force):
        if force or not study.exists():
            write_text(study, resources.files(__package__).joinpath("demo.toml").read_text())
        cohort = virtual_cohort(
            folder / "cohort", patients=patients, force=force, progress=progress
        )
    return run(study, cohort, folder, force=force, progress=progress)
