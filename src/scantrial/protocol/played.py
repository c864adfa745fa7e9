"""The readouts that a protocol's exported sequence plays."""

from pathlib import Path
from tempfile import TemporaryDirectory

from scantrial.base.errors import InputError
from scantrial.data.formats.played import PlayedReadouts
from scantrial.data.formats.pulseq import read_played_readouts
from scantrial.protocol.protocol import Protocol


def played_readouts(protocol: Protocol) -> PlayedReadouts:
    """Return every ADC of the Pulseq file that `export` writes for a protocol.

    Raises:
        InputError: if the protocol has no such file.
    """
    from scantrial.protocol.pulseq import write_pulseq  # pypulseq is slow to import.

    if protocol.is_cine or len(protocol.contrasts) > 1:
        raise InputError("a cine, or a scan of several contrasts, is not exported as one sequence.")
    centre = 0 if protocol.trajectory else protocol.matrix[1] // 2
    readouts = range(protocol.trajectory.shots) if protocol.trajectory else protocol.lines[0][0]
    with TemporaryDirectory() as folder:
        path = Path(folder) / "protocol.seq"
        write_pulseq(path, protocol.schedule(), [number + centre for number in readouts], centre)
        return read_played_readouts(path)
