"""Measures how far raters agree with each other and with a model: `scantrial quality agreement`."""

from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike, check_output
from scantrial.data.cohort import Cohort
from scantrial.data.identity import was_seen
from scantrial.quality.model import RULER, QualityModel
from scantrial.quality.sets import VERSIONS, QualityCase, QualityLabels, render_versions
from scantrial.report.quality import RaterAgreement, RaterComparison
from scantrial.report.quality_page import write_agreement_page

_Answers = dict[int, int]  # one rater's label for each case, by the case's index


def quality_agreement(
    cohort: Cohort | PathLike,
    labels: PathLike,
    *,
    model: PathLike | None = None,
    ruler: PathLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
) -> RaterAgreement:
    """Compare each pair of raters, and each rater with the model, on the cases that both answered.

    The model is not compared on patients that it was trained on.

    Args:
        cohort: the cohort that was labelled, or its folder.
        labels: a folder from `label_quality`.
        model: a folder from `train_quality`. By default, the shipped model is used.
        ruler: the folder of the ruler that gives the pass mark. By default, it is the one that the
            raters saw, or else the model's own.
        out: a `.html` page to write.
        force: whether to replace `out` if it exists.

    Example:
        >>> agreement = quality_agreement("cohorts/knee", "labels/knee")
        >>> accuracies = [comparison.accuracy for comparison in agreement.comparisons]
    """
    check_output(out, force, (".html",))
    ratings = QualityLabels.read(Path(labels))
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    raters_ruler = Path(labels) / RULER if ratings.of == "levels" else None
    gate = QualityModel.load(model, ruler or raters_ruler)
    if raters_ruler and gate.ruler.noise != QualityModel.load(model, raters_ruler).ruler.noise:
        raise InputError(f"{ruler} is not the ruler that raters saw. Leave --ruler out.")

    cases = ratings.labelled_cases(Path(labels))
    raters = [
        (
            name,
            {index: case.labels[name] for index, case in enumerate(cases) if name in case.labels},
        )
        for name in sorted({name for case in cases for name in case.labels})
    ]
    model_answers = _label_with_model(gate, cases, cohort, ratings)
    raters.append(("the model", model_answers))

    agreement = RaterAgreement(
        classes=list(ratings.classes), comparisons=[], notes=[gate.card.basis]
    )
    for (first, first_answers), (second, second_answers) in combinations(raters, 2):
        if shared := [index for index in first_answers if index in second_answers]:
            pairs = np.array([(first_answers[index], second_answers[index]) for index in shared])
            agreement.comparisons.append(
                _compare(first, second, pairs.T, ratings, gate.ruler.pass_level)
            )
    if not agreement.comparisons:
        raise InputError(
            f"{labels} has no case that two raters answered, and the model was trained on all its "
            "patients. Label another cohort, or have a second rater label this one."
        )
    if left_out := len(cases) - len(model_answers):
        agreement.notes.append(
            f"The model is not compared on {left_out} cases of its own patients."
        )
    if ratings.of == "sets":
        agreement.notes.append("A class is the least acceptable version, or 6 for none.")
    if out is not None:
        write_agreement_page(Path(out), agreement)
    return agreement


def _label_with_model(
    gate: QualityModel, cases: list[QualityCase], cohort: Cohort, ratings: QualityLabels
) -> _Answers:
    """Return the model's answers to the raters' question, for patients that it has not seen."""
    training_patients = {
        member.patient for member in cohort.members if was_seen(member, gate.card.scans)
    }
    their_scans = {
        member.scan.fingerprint for member in cohort.members if member.patient in training_patients
    }
    unseen = {index: case for index, case in enumerate(cases) if case.scan not in their_scans}
    pass_mark, answers = gate.ruler.min_score(gate.ruler.pass_level), {}
    for index, images in zip(unseen, render_versions(list(unseen.values()), cohort), strict=True):
        scores = gate.score(images)
        if ratings.of == "sets":
            answers[index] = 1 + int((scores < pass_mark).sum())
        else:
            answers[index] = gate.ruler.level(float(scores[0]))
    return answers


def _compare(
    first: str, second: str, answers: NDArray[np.int64], ratings: QualityLabels, pass_level: int
) -> RaterComparison:
    """Compare two raters' answers (2, cases). In a set, each version passes or fails by itself."""
    if ratings.of == "sets":
        passes = (np.arange(1, VERSIONS + 1) >= answers[..., None]).reshape(2, -1)
    else:
        passes = answers >= pass_level
    return RaterComparison(
        first=first,
        second=second,
        cases=answers.shape[1],
        accuracy=np.mean(passes[0] == passes[1]),
        class_error=np.abs(answers[0] - answers[1]).mean(),
        pass_fail=_confusion_matrix(passes.astype(int), 2),
        confusion=_confusion_matrix(answers - ratings.classes[0], len(ratings.classes)),
    )


def _confusion_matrix(answers: NDArray[np.int64], classes: int) -> list[list[int]]:
    """Count pairs of answers (2, cases), which start at 0. The first rater's are the rows."""
    counts = np.bincount(answers[0] * classes + answers[1], minlength=classes**2)
    return counts.reshape(classes, classes).tolist()
