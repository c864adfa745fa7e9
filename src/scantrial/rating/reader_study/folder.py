"""Writes a reader study's folder: blinded pictures for the raters, and the key to them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from scantrial.base.errors import InputError, format_list
from scantrial.base.files import digest, lock_output_folder, write_atomically
from scantrial.rating.answers import list_sheet_files
from scantrial.rating.questionnaire import (
    Item,
    Question,
    Questionnaire,
    new_token,
    picture_path,
    stack_path,
    write_picture,
    write_stack,
)
from scantrial.rating.reader_study.display import (
    WHITE_LEVEL,
    Framing,
    choose_picture_size,
    draw_stack,
    to_picture,
)
from scantrial.rating.reader_study.key import (
    DetectionPlan,
    ItemOrigin,
    Placement,
    UnblindingKey,
    outline_path,
)


class ReaderStudyContents(BaseModel):
    """What a new reader study holds.

    Attributes:
        arms: each arm's number of pictures. In a detection study, a picture is a stack.
        fov_mm, pixels: the side of every picture.
        notes: cautions for the organiser, which name the patients concerned.
        positives: in a detection study, how many of each arm's stacks hold the finding.
    """

    folder: Path
    patients: int
    pictures: int
    arms: dict[str, int]
    fov_mm: float
    pixels: int
    notes: list[str]
    positives: int | None = None


class ShownStack(NamedTuple):
    """What one item shows.

    Attributes:
        images: (slices, rows, columns) upright magnitudes.
        slices: the scan's index of each.
        rated, session: as in `Stack` and `Item`.
    """

    origin: ItemOrigin
    images: NDArray[np.float32]
    slices: list[int]
    framing: Framing
    rated: int | None = None
    session: int = 0


@dataclass
class Selection:
    """All that a study will show, with cautions, and for a detection study its truth."""

    stacks: list[ShownStack] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    patients_by_caution: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    detection: DetectionPlan | None = None
    outlines: dict[str, NDArray[np.bool_]] = field(default_factory=dict)


def make_rng(*seed_parts: object) -> np.random.Generator:
    return np.random.default_rng(int(digest(*seed_parts), 16))


@contextmanager
def new_study_folder(folder: Path, force: bool) -> Iterator[None]:
    """Lock a folder for a new study, unless that would replace something unasked."""
    UnblindingKey.refuse_foreign(folder)
    Questionnaire.refuse_foreign(folder)
    with lock_output_folder(folder, Questionnaire.KIND, force):
        if list_sheet_files(folder):
            raise InputError(
                f"{folder} holds raters' answers, which new pictures would make meaningless. "
                "Choose another folder."
            )
        if (folder / Questionnaire.FILE).exists() and not force:
            raise InputError(
                f"{folder} holds a study already. Choose another folder, or pass --force to "
                "replace it."
            )
        yield


def write_study(
    folder: Path,
    selection: Selection,
    arm_order: Sequence[str],
    questions: list[Question],
    seed: int,
    min_pixels: int,
) -> ReaderStudyContents:
    """Write a study into a `new_study_folder`, in place of any that is there."""
    stacks, detection = selection.stacks, selection.detection
    fov_mm, pixels = choose_picture_size([shown.framing for shown in stacks], min_pixels)
    counts = Counter(shown.origin.arm for shown in stacks)
    patient_count = len({shown.origin.patient for shown in stacks})
    # The key's notes reach the report, which names no patient.
    anonymous_notes, named_notes = (list(dict.fromkeys(selection.notes)) for _ in range(2))
    for caution, names in selection.patients_by_caution.items():
        anonymous_notes.append(f"{caution}: {len(names)} of {patient_count} patients.")
        named_notes.append(f"{caution}: {format_list(sorted(names))}.")
    key = UnblindingKey(
        arms=[arm for arm in arm_order if arm in counts],
        fov_mm=fov_mm,
        pixels=pixels,
        white_level=WHITE_LEVEL,
        notes=anonymous_notes,
        origins={},
        detection=detection,
    )
    _remove_study(folder)
    items = _write_items(folder, stacks, key, seed)
    for token, outline in selection.outlines.items():
        with write_atomically(outline_path(folder, token)) as scratch:
            np.save(scratch, outline)
    key.write(folder)
    # The questionnaire is written last, so that a folder which has one is whole.
    title = "Detection study" if detection else "Reader study"
    Questionnaire(title=title, seed=seed, questions=questions, items=items, marking=True).write(
        folder
    )
    return ReaderStudyContents(
        folder=folder,
        patients=patient_count,
        pictures=len(items),
        arms={arm: counts[arm] for arm in key.arms},
        fov_mm=fov_mm,
        pixels=pixels,
        notes=named_notes,
        positives=sum(case.truth for case in detection.cases) if detection else None,
    )


def _write_items(
    folder: Path, stacks: Sequence[ShownStack], key: UnblindingKey, seed: int
) -> list[Item]:
    """Write each stack's files, and enter it in the key."""
    groups: dict[str, int] = {}
    items = []
    # They are shuffled, so that neither the items' order nor the files' dates follow the arms.
    for index in make_rng(seed).permutation(len(stacks)):
        shown = stacks[index]
        pixels, to_scan = draw_stack(shown.images, shown.framing, key.fov_mm, key.pixels)
        rated = [] if shown.rated is None else [to_picture(pixels[shown.rated])]
        item = Item(
            id=new_token(),
            pictures=[write_picture(folder, picture) for picture in rated],
            stack=write_stack(folder, pixels, shown.rated),
            sides=shown.framing.sides,
            group=groups.setdefault(shown.origin.patient, len(groups)),
            session=shown.session,
        )
        items.append(item)
        key.origins[item.id] = shown.origin
        key.placements[item.id] = Placement(slices=shown.slices, to_scan=to_scan.tolist())
    return items


def _remove_study(folder: Path) -> None:
    """Remove an earlier study's pictures, but none that the user has put beside them."""
    (folder / Questionnaire.FILE).unlink(missing_ok=True)
    for path_of in (picture_path, stack_path, outline_path):
        pattern = path_of(folder, "[0-9a-f]" * len(new_token()))
        for path in pattern.parent.glob(pattern.name):
            path.unlink()
