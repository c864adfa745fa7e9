"""Compare the Bloch simulation with MRzeroCore: python -m tests.protocol.mrzero FILE.seq

MRzeroCore follows phase graphs, with every pulse instant and not selective. So the file must have
one slice, and our simulation plays a copy in which each pulse is a short block of the same flip
angle, with the same gradient areas around it. Adiabatic inversions become 180 degrees in both.
That compares timing, relaxation, crushing, echo pathways, shift, B0 and encoding, but no slice
profile. MRzeroCore is under the AGPL and is no dependency: install it in an environment of its own.
"""

import sys
import tempfile
from pathlib import Path

import MRzeroCore as mr0
import numpy as np
import pypulseq as pp

from tests.protocol.bloch import TISSUES_3T, play, receive
from tests.protocol.bloch.blocks import Z, read_blocks
from tests.protocol.bloch.spins import HZ_PER_PPM_AT_1T

_PULSE_S, _PIXELS = 20e-6, 32
_LAYERS = 7  # A pulse that is not selective reaches the slice and three layers on each side.


def write_with_hard_pulses(source: Path, target: Path) -> None:
    original = pp.Sequence()
    original.read(str(source))
    system = pp.Opts(max_grad=1e10, max_slew=1e16)
    copy = pp.Sequence(system)
    for number, (block, _) in zip(original.block_events, read_blocks(original), strict=True):
        events = original.get_block(number)
        if not (rf := block.rf):
            played = [event for event in (events.gx, events.gy, events.gz, events.adc) if event]
            copy.add_block(*played, pp.make_delay(events.block_duration))
            continue
        if rf.use == "saturation":
            raise SystemExit("Fat saturation needs a selective pulse. Export the file without it.")
        area = np.trapezoid(rf.signal, rf.t)
        flip_rad = np.pi if rf.use == "inversion" else 2 * np.pi * abs(area)
        phase_rad = rf.phase_offset + 2 * np.pi * rf.freq_offset * rf.center + np.angle(area)
        before_s = round(block.at_pulse[0] - _PULSE_S / 2, 5)
        after_s = round(events.block_duration - before_s - _PULSE_S, 5)
        copy.add_block(*_lobes(block.at_pulse, before_s, system))
        copy.add_block(
            pp.make_block_pulse(flip_rad, duration=_PULSE_S, phase_offset=phase_rad, use=rf.use)
        )
        copy.add_block(*_lobes(block.at_end - block.at_pulse, after_s, system))
    copy.set_definition("FOV", original.definitions["FOV"])
    copy.write(str(target), check_timing=False)


def _lobes(moment: np.ndarray, duration_s: float, system: pp.Opts) -> list:
    timing = {"duration": duration_s, "rise_time": 10e-6, "system": system}
    areas = zip("xyz", moment[1 : Z + 1], strict=True)
    lobes = [pp.make_trapezoid(axis, area=area, **timing) for axis, area in areas if area]
    return [*lobes, pp.make_delay(duration_s)]


def compare(path: Path) -> dict[str, float]:
    """Return for each tissue the NRMSE between the two simulations' complex samples."""
    playback = play(path)
    sequence = mr0.Sequence.import_file(str(path))
    for repetition in sequence:
        # MRzeroCore counts RF phase against the sense in which a higher frequency turns. In Pulseq
        # the two go together, and the difference shows in the phase that RF spoiling leaves.
        repetition.pulse.phase = -repetition.pulse.phase
        repetition.adc_phase = -repetition.adc_phase
    pixel_m = playback.fov_m[:2] / _PIXELS
    x, y = np.meshgrid(*[np.arange(_PIXELS) - _PIXELS // 2] * 2, indexing="ij")
    density = np.exp(-((x - 3) ** 2 / 30 + (y + 2) ** 2 / 15))
    density[density < 0.01] = 0
    b0_hz, inside = 2.0 * x - y, density > 0
    positions_m = np.column_stack([x[inside], y[inside], 0 * x[inside]]) * [*pixel_m, 0]
    errors = {}
    for index, (name, tissue) in enumerate(TISSUES_3T.items()):
        maps = np.zeros((len(TISSUES_3T), 1, _PIXELS, _PIXELS))
        maps[index, 0] = density
        ours = np.concatenate(receive(playback, maps, b0_hz=b0_hz), axis=1)[0] * _PIXELS / _LAYERS
        phantom = mr0.CustomVoxelPhantom(
            pos=positions_m.tolist(),
            PD=(tissue.density * density[inside]).tolist(),
            T1=tissue.t1_ms / 1000,
            T2=tissue.t2_ms / 1000,
            T2dash=1e6,
            D=0.0,
            B0=(b0_hz[inside] + tissue.shift_ppm * HZ_PER_PPM_AT_1T * playback.field_t).tolist(),
            voxel_size=[1e-6, 1e-6, _LAYERS * float(playback.fov_m[2])],
            voxel_shape="box",
        ).build()
        graph = mr0.compute_graph(sequence, phantom, 5000, 1e-7)
        theirs = mr0.execute_graph(graph, sequence, phantom, 1e-6, 1e-6, print_progress=False)
        theirs = theirs.numpy().ravel()
        theirs = theirs * np.exp(1j * np.angle(np.vdot(theirs, ours)))  # a matter of convention
        errors[name] = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    return errors


def main(source: Path) -> None:
    if len(play(source).slice_positions_m) > 1:
        raise SystemExit("MRzeroCore's pulses select no slice. Export a file with one slice.")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "hard.seq"
        write_with_hard_pulses(source, copy)
        for name, error in compare(copy).items():
            print(f"{name}: NRMSE {error:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
