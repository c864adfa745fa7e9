"""How a real scan departs from its plan: off-resonance, decay, late gradients, a moved head."""

from typing import Literal, Self

from pydantic import Field

from scantrial.base.settings import Settings

ImperfectionKind = Literal["off-resonance", "decay", "gradient delay", "head position"]
TRAINING_REACH = 1.5  # Training draws each imperfection from zero to this multiple of its size.


class Imperfections(Settings):
    """The size of each imperfection. Testing uses these, and training draws others around them.

    Attributes:
        off_resonance_hz: the peak within the head of a smooth random field, which each scan has.
        t2_star_ms: one T2* for all tissues, in place of those that the field implies.
        gradient_delay_us: one gradient axis is this late and the other as early.
        shift_mm, turn_deg: the head's displacement and rotation within the slice, in training.
        move_in_testing: whether the head is displaced and rotated in testing too.
        air_cavities: whether the sinuses and ears disturb the field, on a scanner that states one.
            Set it false for any organ but the brain.
    """

    off_resonance_hz: float = Field(0, ge=0, le=2000)
    t2_star_ms: float | None = Field(None, ge=0.1, le=10_000)
    gradient_delay_us: float = Field(0, ge=0, le=200)
    shift_mm: float = Field(0, ge=0, le=100)
    turn_deg: float = Field(0, ge=0, le=45)
    move_in_testing: bool = False
    air_cavities: bool = True

    @property
    def factors(self) -> list[ImperfectionKind]:
        """The imperfections whose size is not zero."""
        sizes: dict[ImperfectionKind, float | None] = {
            "off-resonance": self.off_resonance_hz,
            "decay": self.t2_star_ms,
            "gradient delay": self.gradient_delay_us,
            "head position": self.shift_mm or self.turn_deg,
        }
        return [factor for factor, size in sizes.items() if size]

    def scaled(self, factor: ImperfectionKind, multiple: float) -> Self:
        """Return the imperfections with one of them this many times as large in testing."""
        update: dict[str, object]
        if factor == "off-resonance":
            update = {"off_resonance_hz": multiple * self.off_resonance_hz}
        elif factor == "decay":  # It is the rate, 1 / T2*, that scales.
            t2_star_ms = self.t2_star_ms / multiple if self.t2_star_ms and multiple else None
            update = {"t2_star_ms": t2_star_ms}
        elif factor == "gradient delay":
            update = {"gradient_delay_us": multiple * self.gradient_delay_us}
        elif multiple:
            update = {
                "shift_mm": multiple * self.shift_mm,
                "turn_deg": min(multiple * self.turn_deg, 90),
                "move_in_testing": True,
            }
        else:
            update = {"move_in_testing": False}
        return self.model_copy(update=update)
