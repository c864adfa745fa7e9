"""Prepares a detection study, in which people confirm on a run's test patients what it found."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
import pandas as pd

from scantrial.base.errors import InputError, format_list, suggest
from scantrial.base.files import SCRATCH, PathLike
from scantrial.base.tables import fold_case
from scantrial.data.cohort import Cohort
from scantrial.data.geometry import reorient_like
from scantrial.data.scan import Scan
from scantrial.models.targets.binary import BinaryTarget
from scantrial.rating.questionnaire import new_token
from scantrial.rating.reader_study.cases import (
    CaseSlices,
    draw_members,
    draw_slabs,
    list_test_members,
    read_labels,
    take_whole_scans,
)
from scantrial.rating.reader_study.display import frame_alike
from scantrial.rating.reader_study.folder import (
    ReaderStudyContents,
    Selection,
    ShownStack,
    make_rng,
    new_study_folder,
    write_study,
)
from scantrial.rating.reader_study.key import (
    DetectionCase,
    DetectionPlan,
    ItemOrigin,
    make_detection_question,
)
from scantrial.rating.reader_study.slices import ArmVolume
from scantrial.rating.reader_study.sources import find_arms
from scantrial.simulation.image_formation import NOMINAL_VOXEL_MM
from scantrial.simulation.volumes import affine_or_nominal
from scantrial.stats.evidence import MIN_PATIENTS
from scantrial.trial.arm_images import write_images
from scantrial.trial.inserted_lesions import INSERTED
from scantrial.trial.run import Run

_MIN_PIXELS = 256  # All arms share a grid, so there is no difference in pixel size to hide.


def prepare_detection(
    run: Run | PathLike,
    cohort: Cohort | PathLike,
    *,
    out: PathLike,
    arms: Sequence[str] = (),
    target: str | None = None,
    patients: int | None = None,
    slices: int | None = None,
    margin: float | None = None,
    finding: str | None = None,
    seed: int = 0,
    force: bool = False,
    progress: bool = False,
) -> ReaderStudyContents:
    """Write a blinded study in which every reader looks for a finding in every arm of every case.

    Args:
        run: a finished run.
        cohort: the run's, of which only test patients are shown, or another one.
        out: the folder to write the study to.
        arms: those to set against the run's reference. By default, it is the run's winner.
        target: the run's binary target that gives the truth, if it has several.
        patients: how many to draw, positive and negative in turn. By default, all.
        slices: show slabs of this many slices in place of whole scans. A patient then gives one
            slab with a lesion and one without, so a cohort needs no healthy patients.
        margin: the loss of AUROC that would not matter. By default, it is the run's.
        finding: completes the question "Do these slices show ...?".
        seed: decides the patients, the slabs and the readers' orders.
        force: whether to replace a study that nobody has answered. Answers are never replaced.
        progress: whether to show a progress bar.

    Example:
        >>> prepare_detection("runs/a", "cohorts/a", out="ratings/a").arms  # doctest: +SKIP
        {'full': 60, 'short': 60}
    """
    run = run if isinstance(run, Run) else Run(run)
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    margin = run.results.margin if margin is None else margin
    if not 0 < margin < 0.5:
        raise InputError(f"--margin is {margin:g}. Give it in units of AUROC, such as 0.05.")
    if any(count is not None and count < 1 for count in (slices, patients)):
        raise InputError("--slices and --patients must each be 1 or more.")
    arms, binary = _choose_arms(run, arms), _choose_target(run, target)
    name, folder = binary.settings.name, Path(out)
    cases = _choose_cases(run, cohort, arms, binary, patients, slices, seed)
    plan = DetectionPlan(reference=run.results.reference, target=name, margin=margin, cases=[])
    selection = Selection(detection=plan, notes=_list_notes(run, cohort, arms, cases))

    with new_study_folder(folder, force), TemporaryDirectory(prefix=SCRATCH, dir=folder) as scratch:
        drawn = Cohort(cohort.folder)
        drawn.members = [cohort.members[index] for index in sorted({c.member for c in cases})]
        files = write_images(run, drawn, scratch, arms=arms, progress=progress)
        files = files[files["contrast"] == 0].assign(path=lambda f: Path(scratch) / f["image"])
        if seen := sorted(set(files["patient"][files["seen"] == 1])):
            selection.patients_by_caution["Imaged by a model that was fitted to them"] = seen
        _select_stacks(selection, plan, cohort, cases, binary, files, arms)
        question = make_detection_question((finding or "").strip() or _word_finding(name))
        return write_study(folder, selection, arms, [question], seed, _MIN_PIXELS)


def _choose_arms(run: Run, arms: Sequence[str]) -> list[str]:
    """Return the reference, and then the arms to set against it."""
    results = run.results
    others = [arm for arm in results.arms if arm != results.reference]
    winner = [results.shortest] if results.shortest else others if len(others) == 1 else []
    chosen = list(dict.fromkeys([results.reference, *(find_arms(run, arms) or winner)]))
    if len(chosen) < 2:
        remedy = f"Name one with --arm: {format_list(others)}." if others else "Add one to it."
        cause = "Only the reference was named" if arms else f"{run.folder} has no winner"
        raise InputError(f"{cause}, so there is no arm to confirm. {remedy}")
    return chosen


def _choose_target(run: Run, name: str | None) -> BinaryTarget:
    card = run.model(run.results.reference).card
    targets = {fold_case(t.settings.name): t for t in card.targets if isinstance(t, BinaryTarget)}
    if not targets:
        raise InputError(
            f"{run.folder} has no binary target, so readers would have nothing to detect. "
            "Have its images rated instead, with: scantrial rate prepare"
        )
    if name is None and len(targets) > 1:
        choices = format_list(list(targets))
        raise InputError(f"{run.folder} has several targets. Name one with --target: {choices}.")
    if name is not None and fold_case(name) not in targets:
        raise InputError(f"{run.folder} has no binary target '{name}'. {suggest(name, targets)}")
    return next(iter(targets.values())) if name is None else targets[fold_case(name)]


def _choose_cases(
    run: Run,
    cohort: Cohort,
    arms: Sequence[str],
    target: BinaryTarget,
    count: int | None,
    depth: int | None,
    seed: int,
) -> list[CaseSlices]:
    column = target.settings.source
    if column not in cohort.targets:
        remedy = _point_to_inserted(run, cohort) or "Give the run's cohort, or one with its labels."
        raise InputError(f"{cohort.folder} has no target '{column}'. {remedy}")
    has_slice_labels = cohort.targets[column].level == "slice"
    if depth and not has_slice_labels:
        raise InputError(f"'{column}' is known only for whole patients. Leave out --slices.")
    labels = {i: read_labels(target, cohort, i) for i in list_test_members(run, cohort, arms)}
    truths = draw_members(cohort, labels, count, seed)
    if depth:
        cases = draw_slabs(cohort, {i: labels[i] for i in truths}, depth, make_rng(seed, "slabs"))
    else:
        cases = take_whole_scans(cohort, truths)
    counts = Counter(case.truth for case in cases)
    if min(counts[True], counts[False]) < 2:
        remedy = "Give more patients."
        if has_slice_labels and counts[True] >= 2:
            remedy = "Show fewer slices at a time, as with --slices 3, so that some are clear."
        raise InputError(
            f"{cohort.folder} gives {counts[True]} cases with '{column}' and {counts[False]} "
            f"without, from the patients that the run tested or never saw. An AUROC needs two of "
            f"each. {_point_to_inserted(run, cohort) or remedy}"
        )
    return cases


def _point_to_inserted(run: Run, cohort: Cohort) -> str | None:
    inserted = run.folder / INSERTED
    if Cohort.is_at(inserted) and not inserted.samefile(cohort.folder):
        return (
            f"The run inserted lesions. To show those, give its folder '{INSERTED}' as the cohort."
        )
    return None


def _list_notes(
    run: Run, cohort: Cohort, arms: Sequence[str], cases: Sequence[CaseSlices]
) -> list[str]:
    notes = list(filter(None, [_point_to_inserted(run, cohort)]))
    truth, rarer = Counter(case.truth for case in cases).most_common()[-1]
    if rarer < MIN_PATIENTS:
        notes.append(
            f"Only {rarer} cases are {'positive' if truth else 'negative'}, and a verdict needs "
            f"{MIN_PATIENTS}. This study can serve as a pilot."
        )
    protocols = [run.model(arm).card.protocol for arm in arms]
    if any(protocol.without_motion() != protocol for protocol in protocols):
        notes.append("The run simulated head motion, but the readers' images have none.")
    if any(protocol.is_cine or len(protocol.contrasts) > 1 for protocol in protocols):
        notes.append("Where an arm has several contrasts or frames, the first is shown.")
    return notes


def _select_stacks(
    selection: Selection,
    plan: DetectionPlan,
    cohort: Cohort,
    cases: Sequence[CaseSlices],
    target: BinaryTarget,
    files: pd.DataFrame,
    arms: Sequence[str],
) -> None:
    """Add each case's truth to the plan, and its stack in each arm to the selection."""
    paths = files.set_index(["patient", "arm"])["path"]
    is_outlined, stack_counts = target.settings.is_outlined_in(cohort), Counter[str]()
    for rank, case in enumerate(sorted(cases, key=lambda case: case.truth)):
        patient, scan = cohort.members[case.member].patient, cohort.scan(case.member)
        level = stack_counts[patient]
        stack_counts[patient] += 1
        token = new_token() if is_outlined else None
        if token:
            masks = [cohort.outline(case.member, target.settings.source, i) for i in case.slices]
            selection.outlines[token] = np.stack(masks)
        pixel_mm = (scan.voxel_mm or NOMINAL_VOXEL_MM)[:2]
        plan.cases.append(
            DetectionCase(
                patient=patient,
                level=level,
                truth=case.truth,
                outline=token,
                pixel_mm=pixel_mm,
                position=case.position,
            )
        )
        volumes = [_read_volume(paths[patient, arm], scan) for arm in arms]
        framings = frame_alike(volumes, np.tile(np.arange(scan.slices), (len(arms), 1)))
        for index, (volume, framing) in enumerate(zip(volumes, framings, strict=True)):
            origin = ItemOrigin(patient=patient, arm=arms[index], level=level, slice=case.slices[0])
            # A Latin square: a session shows each case once, and its arms and truths are balanced.
            session = (rank + index) % len(arms)
            images = volume.image[case.slices]
            selection.stacks.append(ShownStack(origin, images, case.slices, framing, None, session))


def _read_volume(path: Path, scan: Scan) -> ArmVolume:
    """Read the first frame of a file from `write_images`, back onto its scan's grid."""
    file = nibabel.Nifti1Image.from_filename(path)
    voxels = file.get_fdata(dtype=np.float32).reshape(*file.shape[:3], -1)[..., 0]
    on_grid, _ = reorient_like(voxels, file.affine, affine_or_nominal(scan))
    return ArmVolume.on_grid_of(path.name, np.moveaxis(on_grid, -1, 0), scan)


def _word_finding(target: str) -> str:
    return "a lesion" if target == "lesion" else target.replace("_", " ")
