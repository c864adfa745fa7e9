"""The limits that a protocol must keep to on one scanner."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from scantrial.base.settings import Settings

Band = tuple[PositiveFloat, PositiveFloat]  # its centre and its full width, in Hz


class SafeAxis(Settings):
    """The SAFE model of nerve stimulation by one gradient coil (Hebrank and Gebhardt, 2000).

    Attributes:
        tau_ms: the time constants of the model's three low-pass filters.
        weights: the weights of the filters, which add up to 1.
        limit_t_m_s: the scaled and filtered slew rate that counts as 100%.
        scale: the coil's gradient scale factor.
    """

    tau_ms: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    weights: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]
    limit_t_m_s: PositiveFloat
    scale: PositiveFloat

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if abs(sum(self.weights) - 1) > 0.001:
            raise ValueError(f"the three weights add up to {sum(self.weights):g}, and not to 1.")
        return self


# The example hardware that is published with the SAFE model's code. It is not a real scanner.
_EXAMPLE_AXES = (
    SafeAxis(tau_ms=(0.2, 0.03, 3), weights=(0.4, 0.1, 0.5), limit_t_m_s=30, scale=0.35),
    SafeAxis(tau_ms=(1.5, 2.5, 0.15), weights=(0.55, 0.15, 0.3), limit_t_m_s=15, scale=0.31),
    SafeAxis(tau_ms=(2, 0.12, 1), weights=(0.42, 0.4, 0.18), limit_t_m_s=25, scale=0.25),
)


class SafetyLimits(Settings):
    """The limits on nerve stimulation, gradient frequencies and RF power.

    Attributes:
        max_pns_percent: the most peripheral nerve stimulation, for the worst orientation of the
            slice. 80 is the normal operating mode, and 100 the first controlled mode.
        safe_axes: the SAFE model of the physical x, y and z gradient coils. The default is the
            model's published example, which is no real scanner.
        forbidden_bands_hz: the centre and the full width of each acoustic resonance.
        max_b1_ut: the peak RF amplitude.
        max_sar_w_kg: the specific absorption rate, averaged over the head.
    """

    max_pns_percent: float = Field(80, gt=0, le=100)
    safe_axes: tuple[SafeAxis, SafeAxis, SafeAxis] = _EXAMPLE_AXES
    forbidden_bands_hz: tuple[Band, ...] = ()
    max_b1_ut: float = Field(20, gt=0)
    max_sar_w_kg: float = Field(3.2, gt=0)
