"""Playing a Pulseq file to the spins, and recording what each ADC finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pypulseq as pp

from tests.protocol.bloch.blocks import IN_PLANE, TIME, Block, Z, read_blocks
from tests.protocol.bloch.pulses import PulseResponse
from tests.protocol.bloch.spins import HZ_PER_PPM_AT_1T, TISSUES_3T, Spins, Tissue


@dataclass(frozen=True, eq=False)
class Trajectory:
    """What readouts of the same line share, whatever their slice or echo.

    Attributes:
        k: (samples, 2) along x and y, in cycles/FOV.
        from_echo_s: (samples,) the time since the spin echo, or else since the excitation.
        evolution: (tissues, samples) the decay and phase since the first sample, and T2* decay.
    """

    k: np.ndarray
    from_echo_s: np.ndarray
    evolution: np.ndarray
    dwell_s: float


@dataclass(frozen=True, eq=False)
class Readout:
    """One ADC event.

    Attributes:
        signal: (tissues, slices) at the first sample, as the receiver gives it. An ideal 90 degree
            pulse of phase 0 on relaxed tissue of density 1 gives 1.
        start_s: the time of the first sample in the scan.
        from_excitation_s: that time since the last excitation.
        excited_z_m: the centre of that excitation, or NaN before the first one.
        k_z: the area of the z gradient since then, in cycles/m.
    """

    trajectory: Trajectory
    signal: np.ndarray
    start_s: float
    from_excitation_s: float
    excited_z_m: float
    k_z: float
    labels: Mapping[str, int]


@dataclass(frozen=True)
class Playback:
    """A whole scan's readouts, for any patient who is made of these tissues."""

    readouts: list[Readout]
    tissues: Mapping[str, Tissue]
    field_t: float
    fov_m: np.ndarray
    slice_positions_m: np.ndarray
    duration_s: float

    def centre_signals(self) -> dict[str, float]:
        """Return each tissue's magnitude at the centre of k-space, in the middle slice.

        Of several imaging readouts that pass equally near the centre, the last one counts. A
        slab gives the mean of its partitions.
        """
        imaging = [
            readout
            for readout in self.readouts
            if np.isfinite(readout.excited_z_m)
            and not (readout.labels.get("NAV") or readout.labels.get("NOISE"))
        ]
        is_slab = len({readout.labels.get("PAR") for readout in imaging}) > 1
        middle_m = self.slice_positions_m[len(self.slice_positions_m) // 2]

        def rank(readout: Readout) -> tuple[float, ...]:
            nearest_k = np.linalg.norm(readout.trajectory.k, axis=1).min()
            k_z = abs(readout.k_z) * self.fov_m[2] if is_slab else 0
            distance_m = round(abs(readout.excited_z_m - middle_m), 5)
            return distance_m, round(k_z), round(nearest_k, 1), -readout.start_s

        readout = min(imaging, key=rank)
        sample = np.linalg.norm(readout.trajectory.k, axis=1).argmin()
        signals = readout.signal.sum(axis=1) * readout.trajectory.evolution[:, sample]
        if is_slab:
            signals /= len(self.slice_positions_m)
        return dict(zip(self.tissues, np.abs(signals).tolist(), strict=True))


def play(
    path: Path | str,
    tissues: Mapping[str, Tissue] = TISSUES_3T,
    *,
    field_t: float = 3.0,
    b1_scale: float = 1.0,
    slice_positions_m: Sequence[float] | None = None,
    slice_thickness_m: float | None = None,
    point_partitions: bool = False,
    spins_per_slice: int = 499,
) -> Playback:
    """Simulate the spins through a file.

    Args:
        path: a Pulseq file with the definition `FOV`.
        tissues: the tissues, in the order of the maps that `receive` will get.
        field_t: turns ppm into Hz, and changes no relaxation time.
        b1_scale: the transmit field over its nominal value.
        slice_positions_m: the centres of the maps' slices or partitions, which are taken in
            ascending order. The default is `SlicePositions`, or else slices that fill the FOV.
        slice_thickness_m: the thickness that gives a signal of 1. The default is `SliceThickness`.
        point_partitions: whether a slab's partitions are encoded as points, as pixels are. If not,
            they are boxes, which give 0.64 of the signal at the edge of kz.
        spins_per_slice: dephasing by this many cycles across a slice looks like none.
    """
    sequence = pp.Sequence()
    sequence.read(str(path))
    definitions = sequence.definitions
    fov_m = np.asarray(definitions["FOV"], float)
    thickness_m = slice_thickness_m or float(definitions.get("SliceThickness", fov_m[2]))
    if slice_positions_m is None:
        count = round(fov_m[2] / thickness_m)
        contiguous_m = (np.arange(count) - (count - 1) / 2) * thickness_m
        slice_positions_m = definitions.get("SlicePositions", contiguous_m)
    positions_m = np.sort(np.ravel(slice_positions_m))
    constants = list(tissues.values())
    spins = Spins(constants, field_t, positions_m, thickness_m, fov_m[:2], spins_per_slice)
    scanner = _Scanner(spins, constants, field_t, b1_scale, fov_m[:2], point_partitions)
    readouts = []
    for block, labels in read_blocks(sequence):
        if block.rf:
            scanner.transmit(block)
        if block.adc:
            readouts.append(scanner.read_out(block, labels))
        scanner.moment = scanner.moment + block.at_end
    return Playback(readouts, tissues, field_t, fov_m, positions_m, scanner.moment[TIME])


class _Scanner:
    """Plays events, and follows the echo that the last excitation and its refocusing pulses form.

    Attributes:
        moment: (4,) the time and the gradient areas at the start of the current block.
    """

    def __init__(
        self,
        spins: Spins,
        tissues: Sequence[Tissue],
        field_t: float,
        b1_scale: float,
        fov_m: np.ndarray,
        point_partitions: bool,
    ) -> None:
        self._spins, self._tissues, self._b1_scale, self._fov_m = spins, tissues, b1_scale, fov_m
        self._hz_per_ppm, self._point_partitions = HZ_PER_PPM_AT_1T * field_t, point_partitions
        self.moment = np.zeros(4)
        self._in_phase_at = np.zeros(4)  # the moment at which the echo has no phase
        self._excited_s, self._excited_z_m, self._excited_layers = 0.0, np.nan, slice(0, 0)
        self._response_of_block, self._response_of_waveform, self._trajectories = {}, {}, {}

    def transmit(self, block: Block) -> None:
        rf, response, centre = block.rf, self._response(block), self.moment + block.at_pulse
        hz, phase_rad = self._offsets(rf)
        phase_rad += 2 * np.pi * hz * rf.center
        layers = self._spins.rotate(centre, response, block.slice_hz_m, hz, phase_rad)
        use = rf.use
        if use == "undefined":  # Older files do not say.
            use = "excitation" if response.flip_deg < 100 * self._b1_scale else "refocusing"
        if use == "excitation":
            self._in_phase_at, self._excited_s, self._excited_layers = centre, centre[TIME], layers
            self._excited_z_m = hz / block.slice_hz_m if block.slice_hz_m else 0.0
        elif use == "refocusing":
            self._in_phase_at = 2 * centre - self._in_phase_at
            earlier = self._excited_layers
            self._excited_layers = slice(
                min(earlier.start, layers.start), max(earlier.stop, layers.stop)
            )

    def read_out(self, block: Block, labels: Mapping[str, int]) -> Readout:
        start = self.moment + block.at_samples[0]
        encoding = start - self._in_phase_at
        k_z = encoding[Z] if self._point_partitions else 0
        transverse = self._spins.measure(self._excited_layers, start, encoding[IN_PLANE], k_z)
        # A pulse of phase 0 tips the spins to -y. Protons truly turn the other way from Pulseq's
        # frame, so the receiver gives the conjugate, and the signal goes as exp(-2 pi i k x).
        signal = np.conj(1j * transverse * np.exp(-1j * self._offsets(block.adc)[1]))
        return Readout(
            trajectory=self._trajectory(block, encoding),
            signal=signal.astype(np.complex64),
            start_s=start[TIME],
            from_excitation_s=start[TIME] - self._excited_s,
            excited_z_m=self._excited_z_m,
            k_z=encoding[Z],
            labels=labels,
        )

    def _offsets(self, event: SimpleNamespace) -> tuple[float, float]:
        """Return an RF or ADC event's frequency in Hz, and its phase at its start in radians."""
        return (
            event.freq_offset + event.freq_ppm * self._hz_per_ppm,
            event.phase_offset + event.phase_ppm * self._hz_per_ppm,
        )

    def _response(self, block: Block) -> PulseResponse:
        if block not in self._response_of_block:
            key = (block.rf.signal.tobytes(), block.rf.shape_dur, block.rf.center)
            if key not in self._response_of_waveform:
                self._response_of_waveform[key] = PulseResponse(block.rf, self._b1_scale)
            self._response_of_block[block] = self._response_of_waveform[key]
        return self._response_of_block[block]

    def _trajectory(self, block: Block, encoding: np.ndarray) -> Trajectory:
        """Return the trajectory of an ADC whose first sample has the moment `encoding`."""
        adc, elapsed = block.adc, block.at_samples - block.at_samples[0]
        time_s = elapsed[:, TIME]
        receiver_rad = 2 * np.pi * self._offsets(adc)[0] * (time_s + adc.dwell / 2)
        if len(adc.phase_modulation):
            receiver_rad = receiver_rad + adc.phase_modulation
        k = (encoding[IN_PLANE] + elapsed[:, IN_PLANE]) * self._fov_m
        from_echo_s = encoding[TIME] + time_s
        steps = np.column_stack([k * 200, from_echo_s * 1e7, receiver_rad * 1e3])
        key = np.rint(steps).astype(int).tobytes()
        if key not in self._trajectories:
            evolution = []
            for tissue in self._tissues:
                r2_hz, r2_star_hz = 1000 / tissue.t2_ms, 1000 / (tissue.t2_star_ms or tissue.t2_ms)
                decay = r2_hz * time_s + (r2_star_hz - r2_hz) * np.abs(from_echo_s)
                shift_rad = 2 * np.pi * tissue.shift_ppm * self._hz_per_ppm * time_s
                evolution.append(np.exp(-decay - 1j * (shift_rad - receiver_rad)))
            evolution = np.array(evolution, np.complex64)
            self._trajectories[key] = Trajectory(k, from_echo_s, evolution, adc.dwell)
        return self._trajectories[key]
