"""The receive arrays that a study can name."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from scantrial.base.errors import InputError
from scantrial.base.settings import Settings, expand_kind
from scantrial.data.scan import Scan


class CoilArray(Settings):
    """A virtual scanner's coils, made from the full scan before any line is chosen.

    Attributes:
        kind: `single` and `compressed` mix the scan's own coils. `simulated` gives a one-coil scan
            an array, and `simulated-single` the single coil that emulates that array.
        count: how many coils are kept or simulated.
        layout: where simulated coils lie: around a head, or on a ring in the slice's plane.
    """

    kind: Literal["single", "compressed", "simulated", "simulated-single"]
    count: int = Field(1, ge=1, le=128)
    layout: Literal["helmet", "ring"] = "helmet"

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if self.kind == "single" and self.count != 1:
            raise ValueError("a single coil takes no count.")
        if not self.mixes and self.count == 1:
            raise ValueError("give a count of two coils or more.")
        return self

    @property
    def channels(self) -> int:
        """The most coils that a reader gets."""
        return 1 if self.kind == "simulated-single" else self.count

    def count_for(self, scan: Scan) -> int:
        """Return how many coils this gives for a full scan, or raise if it cannot be applied."""
        if self.mixes:
            return min(self.count, scan.coils)
        if scan.coils > 1 or scan.trajectory is not None:
            raise InputError("coils can be simulated only for a Cartesian scan with one coil.")
        return self.channels

    def check_as_acquired(self, scan: Scan) -> None:
        """Refuse a short scan with one coil where several are simulated, or the reverse."""
        has_too_many = scan.coils > 1 and self.channels == 1
        has_too_few = scan.coils == 1 and self.channels > 1 and not self.mixes
        if has_too_many or has_too_few:
            raise InputError(
                f"it has {scan.coils} coils and the model was trained for {self.channels}. "
                "Only a full scan can be converted."
            )

    @property
    def mixes(self) -> bool:
        """Whether its coils are mixes of the scan's. Simulated ones are applied when measuring."""
        return self.kind in ("single", "compressed")


Coils = Annotated[CoilArray, BeforeValidator(expand_kind)]
