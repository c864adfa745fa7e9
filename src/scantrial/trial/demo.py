"""A whole trial on virtual patients, with nothing to download."""

from functools import partial
from importlib import resources
from pathlib import Path

from scantrial.base.files import PathLike, lock_output_folder, read_text, write_text
from scantrial.data.virtual import virtual_cohort
from scantrial.data.virtual_hearts import virtual_hearts
from scantrial.trial.run import Run, run


def demo(
    out: PathLike,
    *,
    heart: bool = False,
    patients: int | None = None,
    force: bool = False,
    progress: bool = False,
) -> Run:
    """Run the demo in `out`, and leave its `cohort` and `study.toml` there to experiment with.

    It finds lesions in brains, or with `heart` measures and outlines beating hearts. By default
    there are 110 brains or 90 hearts.
    """
    folder = Path(out)
    if patients is None:
        patients = 90 if heart else 110
    study = folder / "study.toml"
    brain_study, heart_study = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("demo.toml", "demo-heart.toml")
    )
    with lock_output_folder(folder, "run", force):
        # The cohort comes first, since it refuses to replace the other demo's.
        make = partial(virtual_hearts, slices=2, frames=6) if heart else virtual_cohort
        cohort = make(folder / "cohort", patients=patients, force=force, progress=progress)
        # A study that the user has written or edited is theirs, even with `force`.
        if not study.exists() or read_text(study, limit_mb=1) in (brain_study, heart_study):
            write_text(study, heart_study if heart else brain_study)
    return run(study, cohort, folder, force=force, progress=progress)
