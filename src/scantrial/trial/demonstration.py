"""A whole trial on virtual patients, with nothing to download."""

from functools import partial
from importlib import resources
from pathlib import Path

from scantrial.base.files import PathLike, owning, write_text
from scantrial.data.virtual import virtual_cohort
from scantrial.data.virtual_hearts import virtual_hearts
from scantrial.trial.running import Run, run


def demo(
    out: PathLike,
    *,
    heart: bool = False,
    patients: int = 90,
    force: bool = False,
    progress: bool = False,
) -> Run:
    """Run the demo in `out`, and leave its `cohort` and `study.toml` there to experiment with.

    It finds lesions in brains, or with `heart` measures and outlines beating hearts.
    """
    folder = Path(out)
    study = folder / "study.toml"
    text = resources.files(__package__).joinpath("demo-heart.toml" if heart else "demo.toml")
    with owning(folder, "run", force):
        # The cohort comes first, since it refuses to replace the other demo's.
        make = partial(virtual_hearts, slices=2, frames=6) if heart else virtual_cohort
        cohort = make(folder / "cohort", patients=patients, force=force, progress=progress)
        if force or not study.exists():
            write_text(study, text.read_text())
    return run(study, cohort, folder, force=force, progress=progress)
