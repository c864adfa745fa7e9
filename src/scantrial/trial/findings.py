"""The questions that a study asks of a cohort: yes or no, how much, which, and where."""

import operator
from collections import Counter
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import BeforeValidator, Field, model_validator

from scantrial.base.errors import InputError, listing, suggest
from scantrial.base.settings import Settings, with_kind
from scantrial.base.tables import column_name, folded
from scantrial.data.cohort import Cohort, Member
from scantrial.data.targets import Level, Value
from scantrial.stats.image_quality import IMAGE
from scantrial.stats.predictions import LEAST_OF_A_NUMBER

MASK = "mask"
MOST_STRUCTURES, MOST_CLASSES = 32, 100
_Labels = Annotated[
    tuple[Annotated[int, Field(ge=1)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, int) else given),
]


class Finding(Settings):
    """A target as the cohort has it, a rule that makes a binary one, or some outlines' `label`.

    Where `kind` is None it is binary, once `resolved` has looked at the cohort.
    """

    name: str = Field(min_length=1)
    column: str | None = None
    any_of: tuple[float | str, ...] | None = None
    none_of: tuple[float | str, ...] | None = None
    at_least: float | None = None
    below: float | None = None
    kind: Literal["number", "class", "mask"] | None = Field(None, exclude_if=operator.not_)
    label: _Labels = Field((), exclude_if=operator.not_)
    classes: tuple[str, ...] = Field((), exclude_if=operator.not_)
    margin: float | None = Field(None, gt=0, exclude_if=operator.not_)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else with_kind(given)

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if len(self._rules) > 1:
            raise ValueError("give only one of any_of, none_of, at_least and below.")
        if self._rules and (self.kind or self.label or self.classes):
            raise ValueError("a rule makes a binary target. Leave out its kind, label and classes.")
        if self.label and (self.column or self.kind not in (None, MASK)):
            raise ValueError("a label names outlines. Leave out the column and the kind.")
        if self.name.casefold() == IMAGE and any(v for k, v in self if k != "name"):
            raise ValueError(f"the name '{IMAGE}' stands for image quality. Choose another.")
        return self

    @property
    def _rules(self) -> list[object]:
        rules = (self.any_of, self.none_of, self.at_least, self.below)
        return [rule for rule in rules if rule is not None]

    @property
    def source(self) -> str:
        """The cohort's name for the target that this finding is made from."""
        return column_name(self.column or self.name)

    def resolved(self, cohort: Cohort) -> list[Self]:
        """With its kind, classes and labels filled in. Raises if the cohort cannot answer it.

        The bare name "mask" gives a target for each label.
        """
        if self.label or self.kind == MASK or (self.source == MASK and MASK not in cohort.targets):
            return self._outlines(cohort)
        target = cohort.targets.get(self.source)
        if target is None:
            hint = (
                suggest(self.source, [*cohort.targets, MASK])
                if cohort.targets
                else "It has no labels."
            )
            raise InputError(f"the cohort has no target '{self.source}'. {hint}")
        seen = {_plain(v): v for m in cohort.members for v in self.values(m) if v is not None}
        kind = None if self._rules else self.kind or target.kind
        least = {"number": LEAST_OF_A_NUMBER, "class": 3}.get(target.kind, 0)
        if kind and not (self.kind or self.classes) and len(seen) < least:
            rule = 'any_of = ["..."]' if target.kind == "class" else "at_least = 2"
            raise InputError(
                f"'{self.source}' is a {target.kind} with {len(seen)} values, not 0 or 1. Say what "
                f'is positive: {{ name = "positive", column = "{self.source}", {rule} }}. Or give '
                'it a kind, "class" or "number".'
            )
        if kind == "class" or self.classes:
            return [
                self.model_copy(update={"kind": "class", "classes": self._classes(cohort, seen)})
            ]
        if target.kind == "class" and (kind or self.at_least is not None or self.below is not None):
            text = next(v for m in cohort.members for v in self.values(m) if isinstance(v, str))
            raise InputError(f"'{self.source}' holds {text!r:.40}. Write a number, or use any_of.")
        for value in self.any_of or self.none_of or ():
            if _plain(value) not in seen:
                choices = listing(sorted(seen))
                raise InputError(f"'{self.source}' is never '{_plain(value)}'. It has: {choices}.")
        if kind == "number":
            if len(seen) < 3:
                raise InputError(f"'{self.source}' has only {len(seen)} values. It is no number.")
            return [self.model_copy(update={"kind": kind})]
        if self.margin:
            raise InputError(
                f"'{self.name}' is binary, and takes the study's margin. Leave it out."
            )
        return [self]

    def level_in(self, cohort: Cohort) -> Level:
        """Whether it is asked of slices or of patients."""
        return "slice" if self.kind == MASK else cohort.targets[self.source].level

    def truth(self, member: Member, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """(slices,) of 1 or 0, the number, or the class's index; NaN where unknown.

        Every slice shares a patient-level value. An outline is 1 on slices that have any.
        """
        answers = [np.nan if v is None else self._answer(v) for v in self.values(member)]
        return np.broadcast_to(np.array(answers, dtype), member.scan.shape[0])

    def values(self, member: Member) -> list[Value]:
        """As the cohort holds them."""
        value = member.scan.lesion if self.kind == MASK else member.labels.get(self.source)
        return value if isinstance(value, list) else [value]

    def _outlines(self, cohort: Cohort) -> list[Self]:
        drawn = cohort.outline_labels
        if not drawn:
            raise InputError("the cohort has no outlines. Import it with a 'mask' column.")
        if absent := sorted(set(self.label) - set(drawn)):
            choices = listing(list(map(str, drawn)))
            raise InputError(f"no outline has the label {absent[0]}. They have: {choices}.")
        if (self.margin or 0) >= 1:
            raise InputError(f"'{self.name}' needs a margin in Dice, such as 0.02.")
        whole = self.model_copy(update={"kind": MASK, "label": self.label or drawn})
        if self.label or self.kind or len(drawn) == 1:
            return [whole]
        if len(drawn) > MOST_STRUCTURES:
            raise InputError(
                f"the outlines have over {MOST_STRUCTURES} labels. Name those to find, or take all "
                f'as one: {{ name = "{self.name}", kind = "mask" }}.'
            )
        return [whole.model_copy(update={"name": f"{self.name}_{n}", "label": (n,)}) for n in drawn]

    def _classes(self, cohort: Cohort, seen: dict[str, float | str]) -> tuple[str, ...]:
        names = self.classes or sorted(v if isinstance(v, str) else k for k, v in seen.items())
        having = {
            (m.patient, _plain(v)) for m in cohort.members for v in self.values(m) if v is not None
        }
        counts = Counter(value for _, value in having)
        if not 2 <= len(names) <= MOST_CLASSES:
            raise InputError(f"'{self.source}' has {len(names)} classes. Give 2 to {MOST_CLASSES}.")
        if rare := [name for name in names if counts[_plain(name)] < 2]:
            raise InputError(
                f"under two patients have the '{self.source}' {rare[0]!r:.40}. Correct it, or list "
                "the others as the target's classes."
            )
        return tuple(names)

    def _answer(self, value: float | str) -> float:
        if self.kind == "class":  # one that is not listed takes no part
            names = list(map(_plain, self.classes))
            return names.index(_plain(value)) if _plain(value) in names else np.nan
        return float(value) if self.kind else self._is_positive(value)

    def _is_positive(self, value: float | str) -> bool:
        if self.any_of is not None:
            return _plain(value) in map(_plain, self.any_of)
        if self.none_of is not None:
            return _plain(value) not in map(_plain, self.none_of)
        if self.below is not None:
            return float(value) < self.below
        return float(value) >= (1 if self.at_least is None else self.at_least)


def _plain(value: float | str) -> str:
    return folded(value) if isinstance(value, str) else f"{value:.12g}"
