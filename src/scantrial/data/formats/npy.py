"""NumPy's `.npy`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from scantrial.data.formats import provenance
from scantrial.data.formats.arrays import scan_from_array
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan, check_size


def read(path: Path, options: ReadOptions) -> Scan:
    # Mapping reads only the header, and cannot unpickle.
    array = np.lib.format.open_memmap(path, mode="r")
    check_size(array.shape or (1,))
    with path.open("rb") as file:
        file.seek(array.offset + array.nbytes)
        origins = provenance.from_record(file.read(provenance.MAX_BYTES))
    return replace(scan_from_array(np.asarray(array), options), format="npy", origins=origins)
