"""Prepares a study in which people rate single slices, whose truth need not be known."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, digest
from scantrial.base.progress import Progress
from scantrial.base.tables import fold_case
from scantrial.data.cohort import Cohort
from scantrial.data.formats.options import ReadOptions
from scantrial.rating.reader_study.display import frame_alike
from scantrial.rating.reader_study.folder import (
    ReaderStudyContents,
    Selection,
    ShownStack,
    make_rng,
    new_study_folder,
    write_study,
)
from scantrial.rating.reader_study.key import ItemOrigin, make_questions
from scantrial.rating.reader_study.slices import (
    ArmVolume,
    choose_positions,
    have_same_depth,
    pair_slices,
)
from scantrial.rating.reader_study.sources import VolumeSource, list_run_sources, list_table_sources
from scantrial.trial.run import Run

_MIN_PIXELS = 512


def prepare_rating(
    table: PathLike | None = None,
    *,
    out: PathLike,
    run: Run | PathLike | None = None,
    cohort: Cohort | PathLike | None = None,
    arms: Sequence[str] = (),
    patients: int | None = None,
    slices: int = 3,
    context: int = 2,
    seed: int = 0,
    finding: str = "white matter lesions",
    force: bool = False,
    progress: bool = False,
    **options: Unpack[ReadOptions],
) -> ReaderStudyContents:
    """Write a blinded reader study, from a table of scans, a run's arms, or both.

    Args:
        table: a CSV file with the columns `patient`, `arm` and `image`.
        out: the folder to write the study to.
        run, cohort: the cohort's scans are shown as the run's arms would image them.
        arms: which of the run's arms to show. By default, all are shown.
        patients: how many to draw, first from those who are in the most arms. By default, all.
        slices: how many to show of each patient in each arm.
        context: how many neighbours on each side of those a rater can scroll to.
        seed: decides the patients, the slices and the raters' orders.
        finding: completes the question "Do you see ... in this image?".
        force: whether to replace a study that nobody has answered. Answers are never replaced.
        progress: whether to show a progress bar.
        options: how to read the table's files, as for `read_scan`.

    Example:
        >>> prepare_rating("scans.csv", out="ratings/mine", patients=10).arms  # doctest: +SKIP
        {'3 T': 30, 'real 64 mT': 30}
    """
    if slices < 1 or (patients is not None and patients < 1):
        raise InputError("--slices and --patients must each be 1 or more.")
    if context < 0:
        raise InputError("--context counts slices. Give 0 or more.")
    if not finding.strip():
        raise InputError("--finding is empty. Say what raters look for, such as 'a tumour'.")
    sources = _list_sources(table, run, cohort, arms, options)
    by_patient, folder = _draw_patients(sources, patients, seed), Path(out)
    with new_study_folder(folder, force):
        selection = _select_slices(by_patient, slices, context, seed, progress)
        arm_order = list(dict.fromkeys(source.arm for source in sources))
        questions = make_questions(finding.strip())
        return write_study(folder, selection, arm_order, questions, seed, _MIN_PIXELS)


def _list_sources(
    table: PathLike | None,
    run: Run | PathLike | None,
    cohort: Cohort | PathLike | None,
    arms: Sequence[str],
    options: ReadOptions,
) -> list[VolumeSource]:
    if (run is None) != (cohort is None):
        raise InputError("--run and --cohort go together: the arms, and the scans. Give both.")
    if table is None and run is None:
        raise InputError("Give a table of patient, arm and image, or --run with --cohort, or both.")
    if arms and run is None:
        raise InputError("--arm chooses among a run's arms. Give --run, or edit the table.")
    table_sources = [] if table is None else list_table_sources(Path(table), options)
    if run is None or cohort is None:
        return table_sources
    run = run if isinstance(run, Run) else Run(run)
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    run_sources = list_run_sources(run, cohort, arms)
    run_arms = {fold_case(source.arm) for source in run_sources}
    for source in table_sources:
        if fold_case(source.arm) in run_arms:
            raise InputError(
                f"{table}: the run also has an arm '{source.arm}'. Rename it in the table."
            )
    return run_sources + table_sources


def _draw_patients(
    sources: list[VolumeSource], count: int | None, seed: int
) -> list[list[VolumeSource]]:
    """Return each drawn patient's sources. The order of the table's rows has no effect."""
    by_patient = defaultdict(list)
    for source in sources:
        by_patient[fold_case(source.patient)].append(source)
    order = sorted(by_patient, key=lambda name: (-len(by_patient[name]), digest(seed, name)))
    return [by_patient[name] for name in order[:count]]


def _select_slices(
    patients: list[list[VolumeSource]], count: int, context: int, seed: int, progress: bool
) -> Selection:
    """Load each patient's volumes, and keep up to `count` paired slices, with their neighbours."""
    selection = Selection()
    arm_count = len({source.arm for sources in patients for source in sources})
    with Progress(len(patients), progress).showing() as bar:
        for number, sources in enumerate(patients, start=1):
            bar.begin(f"Choosing the slices of patient {number} of {len(patients)}")
            patient = sources[0].patient
            sources = sorted(sources, key=lambda source: fold_case(source.arm))
            volumes = [source.load() for source in sources]
            pairs = pair_slices(volumes)
            positions = choose_positions(volumes, pairs, count, make_rng(seed, fold_case(patient)))
            framings = frame_alike(volumes, pairs[:, positions])
            for source, volume, indices, framing in zip(
                sources, volumes, pairs.tolist(), framings, strict=True
            ):
                for level, position in enumerate(positions):
                    origin = ItemOrigin(
                        patient=patient, arm=source.arm, level=level, slice=indices[position]
                    )
                    shown = indices[max(position - context, 0) : position + context + 1]
                    rated = min(position, context)
                    stack = ShownStack(origin, volume.image[shown], shown, framing, rated)
                    selection.stacks.append(stack)
                selection.notes += volume.notes
            for caution in _list_cautions(volumes, len(positions), count, arm_count):
                selection.patients_by_caution[caution].append(patient)
            bar.advance()
    return selection


def _list_cautions(
    volumes: Sequence[ArmVolume], slice_count: int, requested_slices: int, arm_count: int
) -> list[str]:
    """Say what makes one patient's pairs less trustworthy."""
    cautions = []
    if slice_count < requested_slices:
        cautions.append(f"Fewer than {requested_slices} slices hold anatomy in every arm")
    if len(volumes) < arm_count:
        cautions.append("Not in every arm, so left out of some tests")
    if not have_same_depth(volumes):
        cautions.append(
            "The arms' stacks differ in depth, so paired slices may show different anatomy; "
            "cut them to the same range"
        )
    if any(volume.voxel_mm is None for volume in volumes):
        cautions.append("A scan has no voxel size, so its scale is assumed and may mark its arm")
    return cautions
