"""A target as a study file states it, and checking that against a cohort."""

import operator
from collections import Counter
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from scantrial.base.errors import InputError, format_list, suggest
from scantrial.base.settings import Settings, expand_kind
from scantrial.base.tables import column_name, fold_case
from scantrial.data.cohort import Cohort, Member
from scantrial.data.targets import LESION, Value
from scantrial.stats.image_quality import IMAGE
from scantrial.stats.predictions import MIN_DISTINCT_NUMBERS

MASK: Final = "mask"
MAX_STRUCTURES, MAX_CLASSES = 32, 100
_MaskValues = Annotated[
    tuple[Annotated[int, Field(ge=1)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int) else value),
]


class TargetSettings(Settings):
    """A column of the cohort, a rule that makes a binary target of one, or some mask values.

    Once `resolve` has looked at the cohort, a `kind` of None means that it is binary.

    Attributes:
        name: the target's name, which by default is its column's too.
        column: the cohort's label that the target is made from.
        any_of: the target is positive where the column has one of these values.
        none_of: the target is positive where the column has none of these values.
        at_least: the target is positive where the column is at least this.
        below: the target is positive where the column is below this.
        kind: what the reader answers. By default it follows from the column's values.
        label: the values of the cohort's masks that the reader is to outline.
        classes: the classes that take part. By default all do.
        margin: for a number, a class or an outline, the loss that would not matter, in its own
            units. The defaults are a tenth of the number's SD, 0.05 of accuracy and 0.02 of Dice.
    """

    name: str = Field(min_length=1)
    column: str | None = None
    any_of: tuple[float | str, ...] | None = None
    none_of: tuple[float | str, ...] | None = None
    at_least: float | None = None
    below: float | None = None
    kind: Literal["number", "class", "mask"] | None = Field(None, exclude_if=operator.not_)
    label: _MaskValues = Field((), exclude_if=operator.not_)
    classes: tuple[str, ...] = Field((), exclude_if=operator.not_)
    margin: float | None = Field(None, gt=0, exclude_if=operator.not_)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else expand_kind(value)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self._rule_count > 1:
            raise ValueError("give only one of any_of, none_of, at_least and below.")
        if self._rule_count and (self.kind or self.label or self.classes):
            raise ValueError("a rule makes a binary target. Leave out its kind, label and classes.")
        if self.label and (self.column or self.kind not in (None, MASK)):
            raise ValueError(
                "a label names values of the masks. Leave out the column and the kind."
            )
        if self.is_image_quality and any(value for key, value in self if key != "name"):
            raise ValueError(f"the name '{IMAGE}' stands for image quality. Choose another.")
        return self

    @property
    def _rule_count(self) -> int:
        rules = (self.any_of, self.none_of, self.at_least, self.below)
        return sum(rule is not None for rule in rules)

    @property
    def is_image_quality(self) -> bool:
        return self.name.casefold() == IMAGE

    @property
    def source(self) -> str:
        """The cohort's name for the column that this target is made from."""
        return column_name(self.column or self.name)

    def values(self, member: Member) -> list[Value]:
        """Return a scan's value as the cohort holds it, or one for each of its slices."""
        value = member.scan.lesion if self.kind == MASK else member.labels.get(self.source)
        return value if isinstance(value, list) else [value]

    def is_outlined_in(self, cohort: Cohort) -> bool:
        """Return whether it is a binary target of slices, whose lesions have outlines or boxes."""
        if self.kind or self._rule_count or cohort.targets[self.source].level != "slice":
            return False
        return any(
            member.boxes.get(self.source)
            or (self.source == LESION and any(member.scan.lesion or ()))
            for member in cohort.members
        )

    def resolve(self, cohort: Cohort) -> list[Self]:
        """Fill in the kind, classes and mask values, or raise if the cohort cannot answer it.

        The bare name "mask" gives a target for each value of the masks.
        """
        if self.is_image_quality:
            return [self]
        if self.label or self.kind == MASK or (self.source == MASK and MASK not in cohort.targets):
            return self._resolve_masks(cohort)
        if self.source not in cohort.targets:
            hint = suggest(self.source, [*cohort.targets, MASK])
            hint = hint if cohort.targets else "It has no labels."
            raise InputError(f"the cohort has no target '{self.source}'. {hint}")
        every_value = (value for member in cohort.members for value in self.values(member))
        values = {comparable(value): value for value in every_value if value is not None}
        column_kind = cohort.targets[self.source].kind
        kind = None if self._rule_count or column_kind == "binary" else column_kind
        if kind and not (self.kind or self.classes):
            self._check_enough_values(kind, len(values))
        kind = self.kind or kind
        if kind == "class" or self.classes:
            classes = self._resolve_classes(cohort, values)
            return [self.model_copy(update={"kind": "class", "classes": classes})]
        if column_kind == "class" and (kind or self.at_least is not None or self.below is not None):
            text = next(value for value in values.values() if isinstance(value, str))
            raise InputError(f"'{self.source}' holds {text!r:.40}. Write a number, or use any_of.")
        if kind:  # Masks and classes have returned, so every kind that is left is a number.
            if len(values) < 3:
                raise InputError(f"'{self.source}' has only {len(values)} values. It is no number.")
            return [self.model_copy(update={"kind": kind})]
        for value in map(comparable, self.any_of or self.none_of or ()):
            if value not in values:
                choices = format_list(sorted(values))
                raise InputError(f"'{self.source}' is never '{value}'. It has: {choices}.")
        if self.margin:
            raise InputError(
                f"'{self.name}' is binary, and takes the study's margin. Leave it out."
            )
        return [self]

    def _check_enough_values(self, kind: str, count: int) -> None:
        """A column with few values may be codes, so the study must say what it means."""
        if count < (3 if kind == "class" else MIN_DISTINCT_NUMBERS):
            rule = 'any_of = ["..."]' if kind == "class" else "at_least = 2"
            raise InputError(
                f"'{self.source}' is a {kind} with {count} values, not 0 or 1. Say what is "
                f'positive: {{ name = "positive", column = "{self.source}", {rule} }}. Or give it '
                'a kind, "class" or "number".'
            )

    def _resolve_masks(self, cohort: Cohort) -> list[Self]:
        values = cohort.segmentation_labels
        if not values:
            raise InputError("the cohort has no outlines. Import it with a 'mask' column.")
        if absent := sorted(set(self.label) - set(values)):
            choices = format_list(list(map(str, values)))
            raise InputError(f"no outline has the label {absent[0]}. They have: {choices}.")
        if (self.margin or 0) >= 1:
            raise InputError(f"'{self.name}' needs a margin in Dice, such as 0.02.")
        region = self.model_copy(
            update={"kind": MASK, "column": None, "label": self.label or values}
        )
        if self.label or self.kind or len(values) == 1:
            return [region]
        if len(values) > MAX_STRUCTURES:
            raise InputError(
                f"the outlines have over {MAX_STRUCTURES} labels. Name those to find, or take all "
                f'as one: {{ name = "{self.name}", kind = "mask" }}.'
            )
        return [
            region.model_copy(update={"name": f"{self.name}_{value}", "label": (value,)})
            for value in values
        ]

    def _resolve_classes(self, cohort: Cohort, values: dict[str, float | str]) -> tuple[str, ...]:
        spellings = (value if isinstance(value, str) else key for key, value in values.items())
        classes = self.classes or sorted(spellings)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(
                f"'{self.source}' has {len(classes)} classes. Give 2 to {MAX_CLASSES}."
            )
        pairs = {
            (member.patient, comparable(value))
            for member in cohort.members
            for value in self.values(member)
            if value is not None
        }
        patients_by_class = Counter(value for _, value in pairs)
        if rare := [name for name in classes if patients_by_class[comparable(name)] < 2]:
            raise InputError(
                f"under two patients have the '{self.source}' {rare[0]!r:.40}. Correct it, or list "
                "the others as the target's classes."
            )
        return tuple(classes)


def comparable(value: float | str) -> str:
    """Return a value as text in which letter case and a number's spelling make no difference."""
    return fold_case(value) if isinstance(value, str) else f"{value:.12g}"
