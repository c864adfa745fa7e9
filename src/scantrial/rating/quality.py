"""The quality gate's questions on the rating page: labels for training, and a ruler's pass mark."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, lock_output_folder
from scantrial.data.cohort import Cohort
from scantrial.quality.model import RULER
from scantrial.quality.ruler import LEVELS, Ruler, read_slice, set_pass_level, write_slice
from scantrial.quality.sets import (
    NONE_ACCEPTABLE,
    VERSIONS,
    QualityLabels,
    draw_sets,
    render_versions,
)
from scantrial.rating.answers import AnswerSheet, AnswerStore, RaterAnswer
from scantrial.rating.questionnaire import (
    Choice,
    Item,
    Question,
    Questionnaire,
    new_token,
    write_picture,
)
from scantrial.rating.server import DEFAULT_PORT, LOOPBACK, serve_rating, serve_store
from scantrial.rating.upright import turn_upright

_QUESTION_NAME = "quality"
_MIN_PICTURE_PIXELS = 384
_LEVEL_CAPTIONS = [str(level) for level in range(LEVELS)]


def label_quality(
    cohort: Cohort | PathLike,
    out: PathLike,
    *,
    sets: int = 100,
    ruler: PathLike | None = None,
    seed: int = 0,
    force: bool = False,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    ready: Callable[[str], object] = print,
) -> None:
    """Serve a page on which raters label a cohort's slices, until interrupted.

    Each set is five versions of a slice, of which a rater picks the noisiest acceptable one.

    Args:
        cohort: the scans to draw slices from, or their folder.
        out: the labels' folder. If labelling was started there, it carries on.
        sets: the number of slices to draw.
        ruler: a ruler's folder. Raters then match one version of each slice to one of its levels.
        seed: decides the slices, their noise and the raters' orders.
        force: whether to write into a folder that holds other files.
        host, port, ready: as for `serve_rating`.

    Example:
        >>> label_quality("cohorts/knee", "labels/knee", sets=50)  # doctest: +SKIP
        http://127.0.0.1:8765/
    """
    folder = Path(out)
    prepare_labels(cohort, folder, sets=sets, ruler=ruler, seed=seed, force=force)
    collect_labels(folder)  # Another computer's answers may have been copied in.
    serve_rating(folder, host=host, port=port, ready=ready, saved=lambda _: collect_labels(folder))


def prepare_labels(
    cohort: Cohort | PathLike,
    folder: Path,
    *,
    sets: int,
    ruler: PathLike | None,
    seed: int,
    force: bool,
) -> None:
    """Draw the cases and write their pictures, unless the folder holds them already."""
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    ruler_noise = None if ruler is None else Ruler.read(Path(ruler)).noise
    if (folder / Questionnaire.FILE).exists():
        _check_resumable(folder, cohort, ruler_noise)
        return
    QualityLabels.refuse_foreign(folder)
    if ruler is not None:
        _refuse_replacing_ruler(folder, Path(ruler))
    cases = draw_sets(cohort, sets, seed)

    with lock_output_folder(folder, Questionnaire.KIND, force):
        if ruler is None:
            question = _ask_noisiest_acceptable("version", range(1, VERSIONS + 1))
            captions, ruler_pictures = [choice.key for choice in question.choices], []
            question.choices.append(
                Choice(key=str(NONE_ACCEPTABLE), value=NONE_ACCEPTABLE, label="None")
            )
        else:
            text = "Which level of the ruler is as noisy as the first picture?"
            question = _ask_number(text, range(LEVELS))
            captions = ["Match this", *_LEVEL_CAPTIONS]
            ruler_pictures = _copy_ruler(Path(ruler), folder)
            for case in cases:  # Each shows just one of its versions, at random.
                case.noise = [case.noise[case.seed % VERSIONS]]
        items = []
        indices = {member.scan.fingerprint: index for index, member in enumerate(cohort.members)}
        for case, images in zip(cases, render_versions(cases, cohort), strict=True):
            case.item = new_token()
            upright = turn_upright(images.numpy(), cohort.scan(indices[case.scan]))
            pictures = _write_pictures(folder, upright.images) + ruler_pictures
            sides = None if ruler_pictures else upright.sides  # A ruler does not say how it lies.
            items.append(Item(id=case.item, pictures=pictures, sides=sides))
        QualityLabels(of="sets" if ruler is None else "levels", cases=cases).write(folder)
        Questionnaire(
            title="Image quality", seed=seed, questions=[question], items=items, captions=captions
        ).write(folder)


def collect_labels(folder: Path) -> None:
    """Bring the labels' file up to date with the raters' answers."""
    labels, sheets = QualityLabels.read(folder), AnswerStore(folder).read_sheets()
    for case in labels.cases:
        case.labels = {
            sheet.rater: values[_QUESTION_NAME]
            for sheet in sheets
            if (values := sheet.values_of(case.item))
        }
    labels.write(folder)


def pick_pass_level(
    ruler: PathLike,
    *,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    ready: Callable[[str], object] = print,
) -> None:
    """Serve a page that shows a ruler, until interrupted. The last answer is its pass level."""
    folder = Path(ruler)
    images = Ruler.read(folder).images(folder).numpy()
    with TemporaryDirectory() as scratch:
        Questionnaire(
            title="Pass mark",
            seed=0,
            questions=[_ask_noisiest_acceptable("level", range(1, LEVELS))],
            items=[Item(id=new_token(), pictures=_write_pictures(Path(scratch), images))],
            captions=_LEVEL_CAPTIONS,
        ).write(Path(scratch))
        serve_store(_PassMarkStore(Path(scratch), folder), host, port, ready)


class _PassMarkStore(AnswerStore):
    """The one answer is the ruler's own pass level, so no page can show another than that."""

    is_shared = True

    def __init__(self, folder: Path, ruler: Path) -> None:
        super().__init__(folder)
        self._ruler_folder = ruler

    def describe(self) -> str:
        ruler = Ruler.read(self._ruler_folder)
        if ruler.chosen:
            return f"The saved pass mark is level {ruler.pass_level}."
        return f"Nobody has chosen a pass mark yet. Until then it is level {ruler.pass_level}."

    def read_sheet(self, rater: str) -> AnswerSheet:
        ruler, (item,) = Ruler.read(self._ruler_folder), self.questionnaire.items
        answer = RaterAnswer(value=ruler.pass_level, time=datetime.now(UTC))
        answers = {item.id: {_QUESTION_NAME: answer}} if ruler.chosen else {}
        return AnswerSheet(rater=rater, answers=answers)

    def record(self, rater: str, item: str, question: str, value: int) -> None:
        set_pass_level(self._ruler_folder, value)


def _check_resumable(folder: Path, cohort: Cohort, ruler_noise: list[float] | None) -> None:
    labels = QualityLabels.read(folder)
    stored_noise = Ruler.read(folder / RULER).noise if labels.of == "levels" else None
    fingerprints = {member.scan.fingerprint for member in cohort.members}
    if stored_noise != ruler_noise or any(case.scan not in fingerprints for case in labels.cases):
        raise InputError(f"{folder} holds labels of another cohort or ruler. Give a new folder.")


def _refuse_replacing_ruler(folder: Path, ruler: Path) -> None:
    """Stop if the ruler's copy would replace anything but the copy of an interrupted attempt."""
    copy = folder / RULER
    was_interrupted = (folder / f".scantrial-{Questionnaire.KIND}").exists()
    if copy.exists() and not was_interrupted and not copy.samefile(ruler):
        raise InputError(f"{copy} would be replaced by a copy of the ruler. Give another folder.")


def _copy_ruler(source: Path, folder: Path) -> list[str]:
    """Copy a ruler into the labels' folder, and return the tokens of its levels' pictures."""
    ruler = Ruler.read(source)
    write_slice(folder / RULER, read_slice(source))
    ruler.write(folder / RULER)
    return _write_pictures(folder, ruler.images(source).numpy())


def _ask_noisiest_acceptable(noun: str, values: range) -> Question:
    return _ask_number(f"Which is the noisiest {noun} that is still good enough to read?", values)


def _ask_number(text: str, values: range) -> Question:
    choices = [Choice(key=str(value), value=value, label="") for value in values]
    return Question(name=_QUESTION_NAME, text=text, choices=choices)


def _write_pictures(folder: Path, images: NDArray[np.float32]) -> list[str]:
    """Write (versions, rows, columns) under the window of the last, which is the cleanest."""
    white = float(np.percentile(images[-1], 99.5)) or 1
    pictures = np.rint(255 * np.clip(images / white, 0, 1)).astype(np.uint8)
    zoom = math.ceil(_MIN_PICTURE_PIXELS / max(pictures.shape[1:]))
    # Pixels are repeated, because interpolation would hide the noise.
    enlarged = pictures.repeat(zoom, axis=1).repeat(zoom, axis=2)
    return [write_picture(folder, picture) for picture in enlarged]
