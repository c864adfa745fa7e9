"""The sequence that a cohort's scans were acquired with."""

from pydantic import Field

from scantrial.base.settings import Settings


class SourceSequence(Settings):
    """A study's `[source]`. Without it, the scans' headers or else the reference stand in."""

    tr_ms: float = Field(gt=0, le=1e6)
    te_ms: float = Field(gt=0, le=1e4)
    ti_ms: float | None = Field(None, gt=0, le=1e5)
    flip_deg: float = Field(90, gt=0, le=180)
    field_t: float | None = Field(None, ge=0.001, le=30)
