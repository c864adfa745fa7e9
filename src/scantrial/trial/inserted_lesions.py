"""The cohort that a study with an `[insertion]` table makes for itself."""

from pathlib import Path

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.files import PathLike, expand_home, lock_output_folder
from scantrial.base.settings import without_absolute_paths
from scantrial.data.cohort import Cohort
from scantrial.report.results import Results
from scantrial.simulation.inserted_cohort import insert_lesions
from scantrial.trial.study import Study, open_study

INSERTED = "inserted"  # the cohort's folder, within the run's


def cohort_to_read(
    study: Study | PathLike, cohort: Cohort | PathLike, out: Path, force: bool, progress: bool
) -> Cohort | PathLike:
    """Return the user's cohort, or one in the run's folder `out` that has the study's lesions."""
    study, folder, source = open_study(study)
    if study.insertion is None:
        return cohort
    if not force and (out / Results.FILE).exists():
        stored = Results.read(out)
        insertion = without_absolute_paths(study.insertion).model_dump(mode="json")
        if (stored.study.get("insertion"), stored.seed) != (insertion, study.seed):
            raise InputError(
                f"{out} holds the results of a study with another insertion or seed. Choose "
                "another folder, or pass --force to replace them."
            )
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    keys = study.insertion.model_dump()
    if study.insertion.shapes:
        keys["shapes"] = folder / expand_home(study.insertion.shapes)
    with lock_output_folder(out, "run", force), prefix_errors(f"{source}: insertion"):
        return insert_lesions(
            cohort, out / INSERTED, seed=study.seed, force=force, progress=progress, **keys
        )
