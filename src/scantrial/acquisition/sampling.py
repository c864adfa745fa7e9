"""The samplings that a study can name, and what they cost."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from scantrial.acquisition import masks
from scantrial.acquisition.masks import Mask
from scantrial.base.errors import InputError
from scantrial.base.settings import Fraction, Settings, with_kind


class Full(Settings):
    """Every line that holds signal."""

    kind: Literal["full"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return available


class _AtRate(Settings):
    rate: Fraction = Field(gt=0)


class Centre(_AtRate):
    """The lines nearest to the centre of k-space."""

    kind: Literal["centre"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return masks.centre(available, masks.line_budget(self.rate, available))


class Equispaced(_AtRate):
    """Equally spaced lines."""

    kind: Literal["equispaced"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return masks.equispaced(available, masks.line_budget(self.rate, available))


class _FromPrior(_AtRate):
    centre_share: Fraction = 0.5

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        count = masks.line_budget(self.rate, available)
        return masks.random(available, count, self.centre_share, rng)


class Random(_FromPrior):
    """One random mask, drawn from the study's seed."""

    kind: Literal["random"]


class Searched(_FromPrior):
    """The best of many random masks, for a reader that was trained under such masks."""

    kind: Literal["searched"]
    candidates: int = Field(256, ge=1, le=100_000)
    retrain: bool = False


class Lines(Settings):
    """The user's own mask."""

    kind: Literal["lines"]
    lines: tuple[int, ...] = Field(min_length=1)

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        if outside := sorted(set(self.lines) - set(available.tolist())):
            raise InputError(
                f"line {outside[0]} is not in the scans. Give lines as offsets from the centre, "
                f"from {available[0]} to {available[-1]}."
            )
        return np.unique(self.lines)


def _either_spelling(given: Any) -> Any:
    table = with_kind(given)
    if isinstance(table, dict) and table.get("kind") == "center":
        table["kind"] = "centre"
    return table


Sampling = Annotated[
    Full | Centre | Equispaced | Random | Searched | Lines,
    Field(discriminator="kind"),
    BeforeValidator(_either_spelling),
]


class Cost(BaseModel):
    """What a mask costs. `readout_ms` is for one slice; `scan_time_s` needs a stated TR."""

    lines: int
    of_lines: int
    fraction: float
    readout_ms: float
    scan_time_s: float | None


class PulseSequence(Settings):
    """The timing that turns lines into scan time. All slices are interleaved within one TR."""

    tr_ms: float | None = Field(None, gt=0)
    echo_train: int = Field(1, ge=1)
    averages: int = Field(1, ge=1)
    readout_ms: float = Field(5.0, gt=0)

    def cost(self, lines: int, of_lines: int) -> Cost:
        shots = math.ceil(lines / self.echo_train) * self.averages
        return Cost(
            lines=lines,
            of_lines=of_lines,
            fraction=lines / of_lines,
            readout_ms=lines * self.averages * self.readout_ms,
            scan_time_s=self.tr_ms and shots * self.tr_ms / 1000,
        )
