"""A scanner's static field: what shimming leaves of it, and its concomitant fields."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scantrial.physics.constants import GAMMA_HZ_T

_SPHERE_RADIUS_M = 0.1  # a magnet's inhomogeneity is stated on a sphere of this radius

Floats = NDArray[np.floating[Any]]


class Magnet(NamedTuple):
    """The static field of a scanner. Positions are measured from its isocentre.

    Attributes:
        field_t: The strength B0, or None to ignore concomitant fields.
        inhomogeneity_hz: The largest frequency offset on a sphere of radius 10 cm.
        vertical: Whether B0 points down the image, rather than along the slice normal.
    """

    field_t: float | None
    inhomogeneity_hz: float
    vertical: bool

    def offset_hz(self, down_m: Floats, across_m: Floats, height_m: float) -> Floats:
        """Return the frequency offset that shimming leaves, a second-order spherical harmonic.

        Args:
            down_m: Positions down the image.
            across_m: Positions across it, in the same shape.
            height_m: The slice's position along its normal.
        """
        harmonic = down_m**2 - (across_m**2 + height_m**2) / 2
        return self.inhomogeneity_hz * harmonic / _SPHERE_RADIUS_M**2

    def concomitant(self, down_m: Floats, across_m: Floats, height_m: float) -> list[Floats]:
        """Return the concomitant fields of the in-plane gradients (Bernstein 1998).

        With B0 along z, the field is ((Gx z - Gz x / 2)^2 + (Gy z - Gz y / 2)^2) / (2 B0).

        Args:
            down_m: Positions down the image.
            across_m: Positions across it, in the same shape.
            height_m: The slice's position along its normal.

        Returns:
            The coefficients of G_down^2, G_across^2 and G_down G_across, in Hz per (T/m)^2.
        """
        scale = GAMMA_HZ_T / (2 * self.field_t) if self.field_t else 0
        if self.vertical:
            terms = [(across_m**2 + height_m**2) / 4, down_m**2, -down_m * across_m]
        else:
            uniform = np.full_like(down_m, height_m**2)
            terms = [uniform, uniform, np.zeros_like(down_m)]
        return [scale * term for term in terms]
