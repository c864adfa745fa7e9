"""How a real scan departs from its plan: off-resonance, decay, late gradients, a moved head."""

from typing import Literal, Self

from pydantic import Field

from scantrial.base.settings import Settings

Factor = Literal["off-resonance", "decay", "gradient delay", "head position"]
TRAINING_REACH = 1.5  # training meets from none to this many times what is stated


class Imperfections(Settings):
    """Tests meet these as stated, but for the head's position, which varies only in training."""

    off_resonance_hz: float = Field(0, ge=0, le=2000)
    t2_star_ms: float | None = Field(None, ge=0.1, le=10_000)
    gradient_delay_us: float = Field(0, ge=0, le=200)
    shift_mm: float = Field(0, ge=0, le=100)
    turn_deg: float = Field(0, ge=0, le=45)
    move_in_testing: bool = False

    @property
    def factors(self) -> list[Factor]:
        """Those that are stated."""
        sizes: dict[Factor, float | None] = {
            "off-resonance": self.off_resonance_hz,
            "decay": self.t2_star_ms,
            "gradient delay": self.gradient_delay_us,
            "head position": self.shift_mm or self.turn_deg,
        }
        return [factor for factor, size in sizes.items() if size]

    def scaled(self, factor: Factor, times: float) -> Self:
        """With one factor so many times as large in testing."""
        updates: dict[Factor, dict[str, object]] = {
            "off-resonance": {"off_resonance_hz": times * self.off_resonance_hz},
            "decay": {"t2_star_ms": self.t2_star_ms / times if self.t2_star_ms and times else None},
            "gradient delay": {"gradient_delay_us": times * self.gradient_delay_us},
            "head position": {
                "shift_mm": times * self.shift_mm,
                "turn_deg": min(times * self.turn_deg, 90),
                "move_in_testing": True,
            }
            if times
            else {"move_in_testing": False},
        }
        return self.model_copy(update=updates[factor])
