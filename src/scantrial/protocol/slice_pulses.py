"""The RF pulses of one slice, with the rephaser, crushers and spoilers that go with them."""

from dataclasses import dataclass
from functools import cached_property

from scantrial.base.errors import InputError
from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S
from scantrial.physics.relaxation import FAT_SHIFT_PPM
from scantrial.protocol.blocks import Block, Lobe
from scantrial.protocol.gradients import Readout
from scantrial.protocol.pulses import SECH_TIME_BANDWIDTH, Pulse
from scantrial.protocol.sequence import PulseSequence

# Pulses that were only as wide as the slice would lose over a third of the signal at its edges,
# and leave fluid there bright.
REFOCUSING_WIDTH, INVERSION_WIDTH = 1.5, 2.0
_SLICE_TIME_BANDWIDTH, _SLAB_TIME_BANDWIDTH = 4, 12
_EXCITATION_POINTS, _REFOCUSING_POINTS, _INVERSION_POINTS = 200, 240, 1000
# These are cycles across a slice. They differ so that no sum of crushers undoes a spoiler.
_CRUSHER_CYCLES, _SPOILER_CYCLES, _SATURATION_SPOILER_CYCLES = 2, 4, 11
# The saturation lasts this many cycles of fat's shift, so that it leaves water alone. Its flip is
# over 90 degrees because fat starts to recover before the excitation.
_SATURATION_CYCLES, _SATURATION_TIME_BANDWIDTH, _SATURATION_FLIP_DEG = 3.5, 2.2, 92
_MIN_SATURATION_FIELD_T = 1


@dataclass(frozen=True)
class SlicePulses:
    """The blocks that act on one slice or slab, apart from its readouts.

    Attributes:
        sequence: it must have its geometry filled in.
        field_t: the field strength, if it is known.
    """

    sequence: PulseSequence
    readout: Readout
    field_t: float | None

    @property
    def thickness_m(self) -> float:
        """Of the slice, or of the whole slab."""
        assert self.sequence.slice_mm
        return self.sequence.partitions * self.sequence.slice_mm / 1000

    @cached_property
    def excitation(self) -> Block:
        time_bandwidth = _SLAB_TIME_BANDWIDTH if self.sequence.slab else _SLICE_TIME_BANDWIDTH
        pulse = Pulse("excitation", _EXCITATION_POINTS, time_bandwidth, self.sequence.flip)
        return self._selective(pulse, 1)

    @cached_property
    def rephaser(self) -> Block:
        return Block.of(Lobe.of_area(-self.excitation.lobes[0].area / 2, self.readout.lobe_limits))

    @cached_property
    def refocusing(self) -> tuple[Block, Block]:
        """A train's first pulse and its later ones, which are equally long.

        A first flip halfway to 180 degrees keeps the echoes of lower flips from oscillating.
        """
        flip_deg, points = self.sequence.refocusing_deg, _REFOCUSING_POINTS
        pulse = Pulse("refocusing", points, _SLICE_TIME_BANDWIDTH, 90 + flip_deg / 2)
        first = self._selective(pulse, REFOCUSING_WIDTH)
        assert first.pulse is not None
        pulse = Pulse("refocusing", first.pulse.points, _SLICE_TIME_BANDWIDTH, flip_deg)
        return first, self._selective(pulse, REFOCUSING_WIDTH)

    @cached_property
    def crusher(self) -> Block:
        return self._dephaser(_CRUSHER_CYCLES)

    @cached_property
    def spoiler(self) -> Block:
        return self._dephaser(_SPOILER_CYCLES)

    @cached_property
    def saturation(self) -> list[Block]:
        """The fat saturation and its spoiler, if the sequence has them."""
        if not self.sequence.fat_saturation:
            return []
        if (self.field_t or 0) < _MIN_SATURATION_FIELD_T:
            raise InputError(
                f"fat saturation needs a scanner with a field_t of {_MIN_SATURATION_FIELD_T} or "
                "more, as fat lies too near to water below that. State the field, or turn it off."
            )
        assert self.field_t
        fat_hz = FAT_SHIFT_PPM * 1e-6 * GAMMA_HZ_T * self.field_t
        points = round(_SATURATION_CYCLES / abs(fat_hz) / RASTER_S)
        pulse = Pulse(
            "saturation", points, _SATURATION_TIME_BANDWIDTH, _SATURATION_FLIP_DEG, fat_hz
        )
        block = Block.of_pulse(pulse, None, self.readout.lobe_limits, self.readout.safety.max_b1_ut)
        return [block, self._dephaser(_SATURATION_SPOILER_CYCLES)]

    def inversion(self, passes: int) -> list[Block]:
        """Return the inversion and its spoiler, if any. It spares the other slices of its pass."""
        sequence = self.sequence
        if not sequence.has_inversion:
            return []
        assert sequence.spacing_mm and sequence.slice_mm
        width = INVERSION_WIDTH
        if sequence.excited_slices > passes:
            width = min(width, passes * sequence.spacing_mm / sequence.slice_mm)
        pulse = Pulse("inversion", _INVERSION_POINTS, SECH_TIME_BANDWIDTH, 180)
        return [self._selective(pulse, width), self.spoiler]

    @property
    def opening(self) -> list[Block]:
        """The blocks up to the first echo's own: any saturation, the excitation, the rephaser."""
        return [*self.saturation, self.excitation, self.rephaser]

    @property
    def excited_at(self) -> int:
        """The middle of the excitation, from the start of `opening`."""
        return sum(block.length for block in self.saturation) + self.excitation.length // 2

    @property
    def until_rephased(self) -> int:
        """From the middle of the excitation to the end of `opening`."""
        return self.excitation.length // 2 + self.rephaser.length

    def refocus(self, echo: int) -> list[Block]:
        """Return the pulse before this spin echo, between its crushers."""
        return [self.crusher, self.refocusing[min(echo, 1)], self.crusher]

    @property
    def half_refocus(self) -> int:
        """From the start of `refocus` to the middle of its pulse."""
        return self.crusher.length + self.refocusing[0].length // 2

    def _selective(self, pulse: Pulse, width: float) -> Block:
        limits, max_b1_ut = self.readout.lobe_limits, self.readout.safety.max_b1_ut
        return Block.of_pulse(pulse, width * self.thickness_m, limits, max_b1_ut)

    def _dephaser(self, cycles: float) -> Block:
        assert self.sequence.slice_mm
        area = cycles / self.sequence.slice_mm * 1000
        return Block.of(Lobe.of_area(area, self.readout.lobe_limits))
