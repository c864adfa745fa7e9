"""Making a reader study's folder: blinded pictures for the raters, and the key to them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
from pydantic import BaseModel

from scantrial.base.errors import InputError, listing
from scantrial.base.files import PathLike, digest, owning
from scantrial.base.progress import Progress
from scantrial.base.tables import folded
from scantrial.data.cohort import Cohort
from scantrial.data.formats.options import ReadOptions
from scantrial.rating import answers
from scantrial.rating.booklet import Booklet, Item, new_token, picture_path, write_picture
from scantrial.rating.reader_study.framing import (
    WHITE_PERCENTILE,
    View,
    common_frame,
    drawn,
    shared_views,
)
from scantrial.rating.reader_study.key import Key, Origin, questions
from scantrial.rating.reader_study.slices import cover_the_same_depth, paired_slices
from scantrial.rating.reader_study.sources import Source, run_sources, table_sources
from scantrial.trial.run import Run


class Prepared(BaseModel):
    """What a new reader study holds. `arms` gives each arm's number of pictures."""

    folder: Path
    patients: int
    pictures: int
    arms: dict[str, int]
    fov_mm: float
    pixels: int
    notes: list[str]


class _Stack(NamedTuple):
    origins: list[Origin]
    view: View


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
) -> Prepared:
    """Write a blinded reader study to `out`, from a table of scans, a run's arms, or both.

    Args:
        table: a CSV file with the columns `patient`, `arm` and `image`.
        run, cohort: show the cohort's scans as the run's `arms` make them (by default, all arms).
        patients: draw this many, first from those who are in the most arms. By default, all.
        slices: how many to show of each patient in each arm.
        finding: completes the question "Do you see ... in this image?".
        force: replace a study that nobody has answered. Answers are never replaced.
    """
    if slices < 1 or (patients is not None and patients < 1):
        raise InputError("--slices and --patients count what is shown. Give 1 or more.")
    if not finding.strip():
        raise InputError("--finding is empty. Say what raters look for, such as 'a tumour'.")
    sources = _sources(table, run, cohort, arms, options)
    chosen, folder = _by_patient(sources, patients, seed), Path(out)
    Key.refuse_foreign(folder)
    Booklet.refuse_foreign(folder)
    with owning(folder, Booklet.KIND, force):
        _refuse_replacing(folder, force)
        stacks, notes, cautions = _stacks(chosen, slices, seed, progress)
        fov_mm, pixels = common_frame([stack.view for stack in stacks])
        _remove_study(folder)
        items, origins = _write_pictures(folder, stacks, fov_mm, pixels, seed)
        shown = [origin.arm for origin in origins.values()]
        names = [arm for arm in dict.fromkeys(source.arm for source in sources) if arm in shown]
        Key(
            arms=names,
            fov_mm=fov_mm,
            pixels=pixels,
            white_percentile=WHITE_PERCENTILE,
            # These reach the report, which names no patient.
            notes=notes
            + [
                f"{caution}: {len(who)} of {len(chosen)} patients."
                for caution, who in cautions.items()
            ],
            origins=origins,
        ).write(folder)
        # Last, so that a folder with a booklet is whole.
        asked = questions(finding.strip())
        Booklet(title="Reader study", seed=seed, questions=asked, items=items).write(folder)
    return Prepared(
        folder=folder,
        patients=len(chosen),
        pictures=len(items),
        arms={arm: shown.count(arm) for arm in names},
        fov_mm=fov_mm,
        pixels=pixels,
        notes=notes + [f"{caution}: {listing(sorted(who))}." for caution, who in cautions.items()],
    )


def _sources(
    table: PathLike | None,
    run: Run | PathLike | None,
    cohort: Cohort | PathLike | None,
    arms: Sequence[str],
    options: ReadOptions,
) -> list[Source]:
    if (run is None) != (cohort is None):
        raise InputError("--run and --cohort go together: the arms, and the scans. Give both.")
    if table is None and run is None:
        raise InputError("Give a table of patient, arm and image, or --run with --cohort, or both.")
    if arms and run is None:
        raise InputError("--arm chooses among a run's arms. Give --run, or edit the table.")
    listed, made = [] if table is None else table_sources(Path(table), options), []
    if run is not None and cohort is not None:
        run = run if isinstance(run, Run) else Run(run)
        made = run_sources(run, cohort if isinstance(cohort, Cohort) else Cohort(cohort), arms)
    taken = {folded(source.arm) for source in made}
    if both := next((source.arm for source in listed if folded(source.arm) in taken), None):
        raise InputError(f"{table}: the run also has an arm '{both}'. Rename it in the table.")
    return made + listed


def _by_patient(sources: list[Source], most: int | None, seed: int) -> list[list[Source]]:
    """In an order that the seed decides, and that of the table's rows does not."""
    grouped: dict[str, list[Source]] = {}
    for source in sources:
        grouped.setdefault(folded(source.patient), []).append(source)
    order = sorted(grouped, key=lambda patient: (-len(grouped[patient]), digest(seed, patient)))
    return [grouped[patient] for patient in order[:most]]


def _stacks(
    patients: list[list[Source]], slices: int, seed: int, progress: bool
) -> tuple[list[_Stack], list[str], dict[str, list[str]]]:
    """Each patient's chosen slices in each arm, general notes, and the patients of each caution."""
    stacks, notes = [], []
    flagged: dict[str, list[str]] = {}
    all_arms = len({source.arm for sources in patients for source in sources})
    with Progress(len(patients), progress).showing() as bar:
        for number, sources in enumerate(patients, start=1):
            bar.begin(f"Patient {number} of {len(patients)}")
            patient, sources = sources[0].patient, sorted(sources, key=lambda s: folded(s.arm))
            volumes = [source.load() for source in sources]
            rng = np.random.default_rng(int(digest(seed, folded(patient)), 16))
            numbers = paired_slices(volumes, slices, rng)
            views = shared_views(volumes, numbers)
            for source, own, view in zip(sources, numbers.tolist(), views, strict=True):
                origins = [
                    Origin(patient=patient, arm=source.arm, level=level, slice=index)
                    for level, index in enumerate(own)
                ]
                stacks.append(_Stack(origins, view))
            notes += [note for volume in volumes for note in volume.notes]
            cautions = {
                f"Fewer than {slices} slices hold anatomy in every arm": numbers.shape[1] < slices,
                "Not in every arm, so left out of some tests": len(sources) < all_arms,
                "The arms' stacks differ in depth, so paired slices may show different anatomy; "
                "cut them to the same range": not cover_the_same_depth(volumes),
                "A scan has no voxel size, so its scale is assumed and may mark its arm": any(
                    volume.voxel_mm is None for volume in volumes
                ),
            }
            for caution in filter(cautions.get, cautions):
                flagged.setdefault(caution, []).append(patient)
            bar.advance()
    return stacks, list(dict.fromkeys(notes)), flagged


def _write_pictures(
    folder: Path, stacks: list[_Stack], fov_mm: float, pixels: int, seed: int
) -> tuple[list[Item], dict[str, Origin]]:
    pictures = [
        pair
        for stack in stacks
        for pair in zip(stack.origins, drawn(stack.view, fov_mm, pixels), strict=True)
    ]
    # Shuffled first, so that neither the booklet's order nor the files' dates follow the arms.
    order = np.random.default_rng(int(digest(seed), 16)).permutation(len(pictures))
    groups: dict[str, int] = {}
    items, origins = [], {}
    for origin, picture in (pictures[index] for index in order):
        group = groups.setdefault(origin.patient, len(groups))
        item = Item(id=new_token(), pictures=[write_picture(folder, picture)], group=group)
        items.append(item)
        origins[item.id] = origin
    return items, origins


def _refuse_replacing(folder: Path, force: bool) -> None:
    if answers.sheet_files(folder):
        raise InputError(
            f"{folder} holds raters' answers, which new pictures would make meaningless. "
            "Choose another folder."
        )
    if (folder / Booklet.FILE).exists() and not force:
        raise InputError(
            f"{folder} holds a study already. Choose another folder, or pass --force to replace it."
        )


def _remove_study(folder: Path) -> None:
    """Remove an earlier study's pictures, and none that the user has put beside them."""
    (folder / Booklet.FILE).unlink(missing_ok=True)
    pattern = picture_path(folder, "[0-9a-f]" * len(new_token()))
    for path in pattern.parent.glob(pattern.name):
        path.unlink()
