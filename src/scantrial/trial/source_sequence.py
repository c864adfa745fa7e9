"""The sequence that a cohort's scans were acquired with."""

from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Self

from pydantic import Field, ValidationError

from scantrial.base.settings import Settings


class SourceSequence(Settings):
    """A study's `[source]`. Without it, the scans' headers or else the reference stand in.

    Attributes:
        tr_ms, te_ms, ti_ms: the scans' repetition, echo and inversion times.
        flip_deg: their flip angle.
        field_t: their field strength.
    """

    tr_ms: float = Field(gt=0, le=1e6)
    te_ms: float = Field(gt=0, le=1e4)
    ti_ms: float | None = Field(None, gt=0, le=1e5)
    flip_deg: float = Field(90, gt=0, le=180)
    field_t: float | None = Field(None, ge=0.001, le=30)

    @classmethod
    def usual(cls, headers: Sequence[Sequence[Mapping[str, float]]]) -> Self | None:
        """Return the median of each setting that most scans state, or None without TR and TE.

        Args:
            headers: by scan and contrast. Scans of several contrasts have no one sequence.
        """
        stated = [contrasts[0] for contrasts in headers if len(contrasts) == 1]
        by_key = {key: [one[key] for one in stated if one.get(key)] for key in cls.model_fields}
        usual = {key: values for key, values in by_key.items() if 2 * len(values) > len(headers)}
        if not usual.keys() >= {"tr_ms", "te_ms"}:
            return None
        medians = {key: median_low(values) for key, values in usual.items()}
        try:
            return cls.model_validate(medians)
        except ValidationError:  # No scanner has such values, so the headers are no guide.
            return None
