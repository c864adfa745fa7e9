"""A Bloch simulation of a Pulseq file that shares no code with scantrial, to check it against.

    playback = play("scan.seq")  # the slow step, which does not depend on the patient
    samples = receive(playback, tissue_maps, coil_maps=coil_maps, b0_hz=b0_hz)
    write_mrd("scan.mrd", playback, samples, matrix=(64, 64))

`play` drives a column of spins of each tissue through every RF waveform, gradient and delay. That
gives slice profiles, cross-talk, crushing, stimulated echoes, relaxation and chemical shift.
`receive` weights the tissues' maps with the result and encodes them along each readout.

Left out are relaxation within a pulse, the B0 map's effect on pulses, concomitant fields, eddy
currents, magnetisation transfer, flow and diffusion. An echo that is not on the readout's own
trajectory is dephased, where a scanner would show it elsewhere in k-space. Only the slices that
the last excitation and its refocusing pulses reach give signal.
"""

from tests.protocol.bloch.encoding import receive
from tests.protocol.bloch.mrd import write_mrd
from tests.protocol.bloch.playback import Playback, Readout, play
from tests.protocol.bloch.spins import TISSUES_3T, Tissue

__all__ = ["TISSUES_3T", "Playback", "Readout", "Tissue", "play", "receive", "write_mrd"]
