"""Writes a reader study's folder: blinded pictures for the raters, and the key to them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
from pydantic import BaseModel

from scantrial.base.errors import InputError, format_list
from scantrial.base.files import PathLike, digest, lock_output_folder
from scantrial.base.progress import Progress
from scantrial.base.tables import fold_case
from scantrial.data.cohort import Cohort
from scantrial.data.formats.options import ReadOptions
from scantrial.rating.answers import list_sheet_files
from scantrial.rating.questionnaire import (
    Item,
    Questionnaire,
    new_token,
    picture_path,
    write_picture,
)
from scantrial.rating.reader_study.display import (
    WHITE_PERCENTILE,
    SliceCrop,
    choose_picture_size,
    crop_to_shared_region,
    draw_pictures,
)
from scantrial.rating.reader_study.key import ItemOrigin, UnblindingKey, make_questions
from scantrial.rating.reader_study.slices import ArmVolume, choose_paired_slices, have_same_depth
from scantrial.rating.reader_study.sources import VolumeSource, list_run_sources, list_table_sources
from scantrial.trial.run import Run


class ReaderStudyContents(BaseModel):
    """What a new reader study holds.

    Attributes:
        arms: each arm's number of pictures.
        fov_mm, pixels: the side of every picture.
        notes: cautions for the organiser, which name the patients concerned.
    """

    folder: Path
    patients: int
    pictures: int
    arms: dict[str, int]
    fov_mm: float
    pixels: int
    notes: list[str]


class _ShownSlices(NamedTuple):
    """One patient's slices in one arm."""

    origins: list[ItemOrigin]
    crop: SliceCrop


class _Selection(NamedTuple):
    slices: list[_ShownSlices]
    notes: list[str]
    patients_by_caution: dict[str, list[str]]


def prepare_rating(
    table: PathLike | None = None,
    *,
    out: PathLike,
    run: Run | PathLike | None = None,
    cohort: Cohort | PathLike | None = None,
    arms: Sequence[str] = (),
    patients: int | None = None,
    slices: int = 3,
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
    if not finding.strip():
        raise InputError("--finding is empty. Say what raters look for, such as 'a tumour'.")
    sources = _list_sources(table, run, cohort, arms, options)
    by_patient, folder = _draw_patients(sources, patients, seed), Path(out)
    UnblindingKey.refuse_foreign(folder)
    Questionnaire.refuse_foreign(folder)

    with lock_output_folder(folder, Questionnaire.KIND, force):
        _refuse_replacing(folder, force)
        selection = _select_slices(by_patient, slices, seed, progress)
        fov_mm, pixels = choose_picture_size([shown.crop for shown in selection.slices])
        _remove_study(folder)
        items, origins = _write_pictures(folder, selection.slices, fov_mm, pixels, seed)
        item_arms = [origin.arm for origin in origins.values()]
        shown_arms = list(
            dict.fromkeys(source.arm for source in sources if source.arm in item_arms)
        )
        # The key's notes reach the report, which names no patient.
        anonymous_notes, named_notes = list(selection.notes), list(selection.notes)
        for caution, names in selection.patients_by_caution.items():
            anonymous_notes.append(f"{caution}: {len(names)} of {len(by_patient)} patients.")
            named_notes.append(f"{caution}: {format_list(sorted(names))}.")
        UnblindingKey(
            arms=shown_arms,
            fov_mm=fov_mm,
            pixels=pixels,
            white_percentile=WHITE_PERCENTILE,
            notes=anonymous_notes,
            origins=origins,
        ).write(folder)
        # The questionnaire is written last, so that a folder which has one is whole.
        Questionnaire(
            title="Reader study", seed=seed, questions=make_questions(finding.strip()), items=items
        ).write(folder)
    return ReaderStudyContents(
        folder=folder,
        patients=len(by_patient),
        pictures=len(items),
        arms={arm: item_arms.count(arm) for arm in shown_arms},
        fov_mm=fov_mm,
        pixels=pixels,
        notes=named_notes,
    )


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
    patients: list[list[VolumeSource]], count: int, seed: int, progress: bool
) -> _Selection:
    """Load each patient's volumes, and keep up to `count` paired slices of each."""
    shown, notes, patients_by_caution = [], [], defaultdict(list)
    arm_count = len({source.arm for sources in patients for source in sources})
    with Progress(len(patients), progress).showing() as bar:
        for number, sources in enumerate(patients, start=1):
            bar.begin(f"Choosing the slices of patient {number} of {len(patients)}")
            patient = sources[0].patient
            sources = sorted(sources, key=lambda source: fold_case(source.arm))
            volumes = [source.load() for source in sources]
            indices = choose_paired_slices(volumes, count, _make_rng(seed, fold_case(patient)))
            crops = crop_to_shared_region(volumes, indices)
            for source, arm_indices, crop in zip(sources, indices.tolist(), crops, strict=True):
                origins = [
                    ItemOrigin(patient=patient, arm=source.arm, level=level, slice=index)
                    for level, index in enumerate(arm_indices)
                ]
                shown.append(_ShownSlices(origins, crop))
            notes += [note for volume in volumes for note in volume.notes]
            for caution in _list_cautions(volumes, indices.shape[1], count, arm_count):
                patients_by_caution[caution].append(patient)
            bar.advance()
    return _Selection(shown, list(dict.fromkeys(notes)), patients_by_caution)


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


def _write_pictures(
    folder: Path, selection: list[_ShownSlices], fov_mm: float, pixels: int, seed: int
) -> tuple[list[Item], dict[str, ItemOrigin]]:
    """Write one picture for each slice. Return the items, and their origins by ID."""
    origins = [origin for shown in selection for origin in shown.origins]
    pictures = [image for shown in selection for image in draw_pictures(shown.crop, fov_mm, pixels)]
    groups: dict[str, int] = {}
    items, origins_by_id = [], {}
    # They are shuffled, so that neither the items' order nor the files' dates follow the arms.
    for index in _make_rng(seed).permutation(len(pictures)):
        group = groups.setdefault(origins[index].patient, len(groups))
        item = Item(id=new_token(), pictures=[write_picture(folder, pictures[index])], group=group)
        items.append(item)
        origins_by_id[item.id] = origins[index]
    return items, origins_by_id


def _make_rng(*seed_parts: object) -> np.random.Generator:
    return np.random.default_rng(int(digest(*seed_parts), 16))


def _refuse_replacing(folder: Path, force: bool) -> None:
    if list_sheet_files(folder):
        raise InputError(
            f"{folder} holds raters' answers, which new pictures would make meaningless. "
            "Choose another folder."
        )
    if (folder / Questionnaire.FILE).exists() and not force:
        raise InputError(
            f"{folder} holds a study already. Choose another folder, or pass --force to replace it."
        )


def _remove_study(folder: Path) -> None:
    """Remove an earlier study's pictures, but none that the user has put beside them."""
    (folder / Questionnaire.FILE).unlink(missing_ok=True)
    pattern = picture_path(folder, "[0-9a-f]" * len(new_token()))
    for path in pattern.parent.glob(pattern.name):
        path.unlink()
