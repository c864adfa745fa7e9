"""The quality gate's questions on the rating page: labels for training, and a ruler's pass mark."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, owning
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
from scantrial.rating.answers import AnswerStore
from scantrial.rating.booklet import Booklet, Choice, Item, Question, new_token, write_picture
from scantrial.rating.server import LOOPBACK, serve_rating

_QUESTION = "quality"
_LEAST_PIXELS = 384


def label_quality(
    cohort: Cohort | PathLike,
    out: PathLike,
    *,
    sets: int = 100,
    ruler: PathLike | None = None,
    seed: int = 0,
    force: bool = False,
    host: str = LOOPBACK,
    port: int = 8765,
    ready: Callable[[str], object] = print,
) -> None:
    """Serve a page on which raters label a cohort's slices, until interrupted.

    Each set is five versions of a slice, and takes one key: the least acceptable version. With a
    `ruler`, it shows one version, to be matched to a level. A folder `out` that was begun is
    carried on, and `force` only allows one that holds other files. The rest is as for
    `serve_rating`.
    """
    folder = Path(out)
    prepare_labels(cohort, folder, sets=sets, ruler=ruler, seed=seed, force=force)
    collect_labels(folder)  # another computer's answers may have been copied in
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
    """Draw the cases and their pictures, unless the folder holds them."""
    scans = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    scale = None if ruler is None else Ruler.read(Path(ruler))
    if (folder / Booklet.FILE).exists():
        begun, known = (
            QualityLabels.read(folder),
            {member.scan.fingerprint for member in scans.members},
        )
        shown = Ruler.read(folder / RULER).noise if begun.of == "levels" else None
        if shown != (scale and scale.noise) or any(case.scan not in known for case in begun.cases):
            raise InputError(f"{folder} was begun with another cohort or ruler. Give a new folder.")
        return
    QualityLabels.refuse_foreign(folder)
    place = folder / RULER
    is_resumed = (folder / f".scantrial-{Booklet.KIND}").exists()
    if ruler is not None and place.exists() and not is_resumed and not place.samefile(ruler):
        raise InputError(f"{place} would be replaced by a copy of the ruler. Give another folder.")
    cases, items = draw_sets(scans, sets, seed), []
    with owning(folder, Booklet.KIND, force):
        question, captions, levels = (
            _least_acceptable("version", 1, VERSIONS),
            _numbers(1, VERSIONS),
            [],
        )
        question.choices.append(_choice(NONE_ACCEPTABLE, "None"))
        if scale and ruler is not None:
            write_slice(folder / RULER, read_slice(Path(ruler)))
            scale.write(folder / RULER)
            levels = _pictures(folder, scale.images(Path(ruler)))
            text = "Which level of the ruler is as noisy as the first picture?"
            question = Question(
                name=_QUESTION, text=text, choices=list(map(_choice, range(LEVELS)))
            )
            captions = ["Match this", *_numbers(0, LEVELS - 1)]
            for case in cases:
                case.noise = [case.noise[case.seed % VERSIONS]]
        for case, images in zip(cases, render_versions(cases, scans), strict=True):
            case.item = new_token()
            items.append(Item(id=case.item, pictures=_pictures(folder, images) + levels))
        QualityLabels(of="levels" if scale else "sets", cases=cases).write(folder)
        booklet = Booklet(
            title="Image quality", seed=seed, questions=[question], items=items, captions=captions
        )
        booklet.write(folder)


def collect_labels(folder: Path) -> QualityLabels:
    """Bring the labels' file up to date with the raters' answers."""
    labels, sheets = QualityLabels.read(folder), AnswerStore(folder).sheets()
    for case in labels.cases:
        given = ((sheet.rater, sheet.answers.get(case.item)) for sheet in sheets)
        case.labels = {rater: own[_QUESTION].value for rater, own in given if own}
    labels.write(folder)
    return labels


def pick_pass_level(
    ruler: PathLike,
    *,
    host: str = LOOPBACK,
    port: int = 8765,
    ready: Callable[[str], object] = print,
) -> None:
    """Serve a page that shows a ruler, until interrupted. The last answer is its pass level."""
    folder = Path(ruler)
    scale = Ruler.read(folder)
    images = scale.images(folder)
    with TemporaryDirectory() as scratch:
        item = Item(id=new_token(), pictures=_pictures(Path(scratch), images))
        Booklet(
            title="Pass mark",
            seed=0,
            questions=[_least_acceptable("level", 1, LEVELS - 1)],
            items=[item],
            captions=_numbers(0, LEVELS - 1),
        ).write(Path(scratch))
        serve_rating(
            scratch, host=host, port=port, ready=ready, saved=partial(set_pass_level, folder)
        )


def _least_acceptable(noun: str, first: int, last: int) -> Question:
    text = f"Which is the noisiest {noun} that is still good enough to read?"
    return Question(name=_QUESTION, text=text, choices=list(map(_choice, range(first, last + 1))))


def _choice(value: int, label: str = "") -> Choice:
    return Choice(key=str(value), value=value, label=label)


def _numbers(first: int, last: int) -> list[str]:
    return [str(number) for number in range(first, last + 1)]


def _pictures(folder: Path, images: Tensor) -> list[str]:
    """All under the cleanest one's window. Pixels are repeated, as smoothing would hide noise."""
    white = float(np.percentile(images[-1], 99.5)) or 1
    grey = (255 * (images / white).clamp(0, 1)).round().byte().numpy()
    zoom = -(-_LEAST_PIXELS // max(grey.shape[1:]))
    return [write_picture(folder, own.repeat(zoom, 0).repeat(zoom, 1)) for own in grey]
