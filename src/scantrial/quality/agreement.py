"""How far raters agree with each other, and with a model."""

from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, check_output
from scantrial.data.cohort import Cohort
from scantrial.quality.model import RULER, QualityModel
from scantrial.quality.sets import VERSIONS, Labels, versions_of
from scantrial.report.quality import Agreement, Comparison
from scantrial.report.quality_page import write_agreement_page

Classes = NDArray[np.int64]


def quality_agreement(
    cohort: Cohort | PathLike,
    labels: PathLike,
    *,
    model: PathLike | None = None,
    ruler: PathLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
) -> Agreement:
    """Compare each pair of raters, and each with the model, on the cases that both answered.

    The model is not compared on patients that it was trained on.

    Args:
        labels: a folder from `label_quality`, which was made from `cohort`.
        ruler: gives the pass mark. By default, the one that raters saw, or else the model's.
        out: a `.html` page to write.
    """
    check_output(out, force, (".html",))
    given, scans = (
        Labels.read(Path(labels)),
        cohort if isinstance(cohort, Cohort) else Cohort(cohort),
    )
    shown = Path(labels) / RULER if given.of == "levels" else None
    gate = QualityModel.load(model, ruler or shown)
    if shown and gate.ruler.noise != QualityModel.load(model, shown).ruler.noise:
        raise InputError(f"{ruler} is not the ruler that raters saw. Leave --ruler out.")
    answered = {place: case for place, case in enumerate(given.cases) if case.labels}
    if not answered:
        raise InputError(f"{labels} holds no label yet. Give some with `scantrial quality label`.")
    judges = [
        (rater, {place: c.labels[rater] for place, c in answered.items() if rater in c.labels})
        for rater in sorted({rater for case in answered.values() for rater in case.labels})
    ]

    trained = {m.patient for m in scans.members if m.scan.fingerprint in gate.card.scans}
    theirs = {m.scan.fingerprint for m in scans.members if m.patient in trained}
    new = {place: case for place, case in answered.items() if case.scan not in theirs}
    mark, by_model = gate.ruler.border(gate.ruler.pass_level), {}
    for place, images in zip(new, versions_of(list(new.values()), scans), strict=True):
        scores = gate.score(images)
        least = 1 + int((scores < mark).sum())
        by_model[place] = least if given.of == "sets" else gate.ruler.level(float(scores[0]))

    found = Agreement(classes=list(given.classes), comparisons=[], notes=[gate.card.basis])
    for (first, a), (second, b) in combinations([*judges, ("the model", by_model)], 2):
        if both := [(a[place], b[place]) for place in a if place in b]:
            found.comparisons.append(
                _compared(first, second, np.array(both).T, given, gate.ruler.pass_level)
            )
    if not found.comparisons:
        raise InputError(
            f"{labels} has no case that two raters answered, and the model was trained on all its "
            "patients. Label another cohort, or have a second rater label this one."
        )
    if left_out := len(answered) - len(new):
        found.notes.append(f"The model is not compared on {left_out} cases of its own patients.")
    if given.of == "sets":
        found.notes.append("A class is the least acceptable version, or 6 for none.")
    if out is not None:
        write_agreement_page(Path(out), found)
    return found


def _compared(first: str, second: str, pair: Classes, given: Labels, pass_level: int) -> Comparison:
    """`pair` is (2, cases). Of a set, each version passes or fails."""
    passes = pair >= pass_level
    if given.of == "sets":
        passes = (np.arange(1, VERSIONS + 1) >= pair[..., None]).reshape(2, -1)
    return Comparison(
        first=first,
        second=second,
        cases=pair.shape[1],
        accuracy=np.mean(passes[0] == passes[1]),
        class_error=np.abs(pair[0] - pair[1]).mean(),
        pass_fail=_confusion(passes.astype(int), 2),
        confusion=_confusion(pair - given.classes[0], len(given.classes)),
    )


def _confusion(pair: Classes, classes: int) -> list[list[int]]:
    counts = np.bincount(pair[0] * classes + pair[1], minlength=classes**2)
    return counts.reshape(classes, classes).tolist()
