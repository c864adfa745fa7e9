"""What a protocol needs to know to simulate its own contrast, and the signal of each sample."""

import math
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from scantrial.physics.constants import GAMMA_HZ_T
from scantrial.protocol.echo_signals import echo_signals
from scantrial.protocol.gradients import Floats
from scantrial.protocol.pulses import Complexes
from scantrial.protocol.schedule import Schedule
from scantrial.protocol.tissues import WHITE, TissueProperties
from scantrial.protocol.trains import Indices

DEFAULT_FIELD_T = 3.0
R2_PRIME_HZ_PER_T = 2.0  # With it, white matter's T2* at 3 T is 54 ms.


class SignalModel(BaseModel, frozen=True):
    """How the source scans relate to a protocol whose contrast is simulated.

    Attributes:
        field_t: the field strength that is simulated.
        source_signals: each tissue's signal in the source scans, relative to white matter's.
        white_signal: that of white matter under the protocol to which the SNR belongs.
        air_cavities: whether the sinuses and ears disturb the field.
    """

    field_t: float
    source_signals: tuple[float, ...]
    white_signal: float
    air_cavities: bool = False


class ShotSignals(NamedTuple):
    """Each tissue's signal in each line or shot. A slab's are those of its central partition.

    Attributes:
        amplitude: (passes, tissues, shots) at the spin echo, or else just after the excitation.
        delay_s: (shots,) from then to the shot's echo sample.
        is_reversed: (shots,) whether its samples are taken from the last to the first.
        rates_hz: (tissues,) complex, so that the signal goes as exp(-rate t) from that time.
        r2_prime_hz: the rate of the further decay that a spin echo undoes.
    """

    amplitude: Complexes
    delay_s: Floats
    is_reversed: np.ndarray
    rates_hz: Complexes
    r2_prime_hz: float

    def at(self, time_s: Floats) -> Complexes:
        """Return (passes, tissues, samples, shots), given the times (samples, shots)."""
        course = np.exp(-self.rates_hz[:, None, None] * time_s - self.r2_prime_hz * np.abs(time_s))
        return self.amplitude[:, :, None] * course

    def of_shots(self, shots: Indices) -> "ShotSignals":
        return self._replace(
            amplitude=self.amplitude[..., shots],
            delay_s=self.delay_s[shots],
            is_reversed=self.is_reversed[shots],
        )


def shot_signals(
    schedule: Schedule, tissues: tuple[TissueProperties, ...], field_t: float, r2_prime_hz: float
) -> ShotSignals:
    """Look up each shot's echo in the table of `echo_signals`."""
    encodings, placement = schedule.trains.encodings, schedule.trains.placement
    from_centre = np.abs(encodings.partition - schedule.sequence.partitions // 2)
    order = np.lexsort((from_centre, encodings.shot))
    readouts = order[np.unique(encodings.shot[order], return_index=True)[1]]
    table = echo_signals(schedule, tissues, field_t)
    rates_hz = [
        1000 / tissue.t2_ms + 2j * math.pi * tissue.shift_ppm * 1e-6 * GAMMA_HZ_T * field_t
        for tissue in tissues
    ]
    return ShotSignals(
        amplitude=table[:, :, placement.train[readouts], placement.spin_echo[readouts]],
        delay_s=placement.delay_s[readouts],
        is_reversed=placement.is_reversed[readouts],
        rates_hz=np.array(rates_hz),
        r2_prime_hz=r2_prime_hz,
    )


def centre_signals(
    schedule: Schedule, signals: ShotSignals, pass_index: int | None = None
) -> Floats:
    """Return (tissues,) the signal at the centre of k-space, in a pass or else the middle slice.

    It is the mean over the shots that pass there. Its sign is relative to white matter's.
    """
    encodings = schedule.trains.encodings
    distance = np.linalg.norm(encodings.shots[encodings.echo_sample], axis=1).round()
    central = signals.of_shots(np.flatnonzero(distance == distance.min()))
    nearest = (schedule.slices - 1) // 2, schedule.slices // 2
    if pass_index is None:
        pass_index = min(index % schedule.passes for index in nearest)
    signal = central.at(central.delay_s[None])[pass_index, :, 0].mean(axis=1)
    # Fat's phase turns during a gradient echo, which is no change of sign.
    at_start = central.amplitude[pass_index].mean(axis=1)
    return np.copysign(np.abs(signal), (at_start * at_start[WHITE].conj()).real)
