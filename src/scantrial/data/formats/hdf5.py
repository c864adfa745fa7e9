"""Files that end in `.h5` or `.mrd`: fastMRI's and MRD's share suffixes, so the content decides."""

from pathlib import Path

import h5py
import numpy as np

from scantrial.base.errors import InputError, format_list
from scantrial.data.formats import fastmri, ismrmrd
from scantrial.data.formats.encoding import parse_xml, text_at
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan


def read(path: Path, options: ReadOptions) -> Scan:
    if ismrmrd.is_mrd(path):
        return ismrmrd.read(path, options)
    with h5py.File(path, "r") as file:
        if "kspace" in file:
            return fastmri.read(file)
        raise InputError(
            "it is HDF5, but has neither fastMRI's 'kspace' nor ISMRMRD's 'xml' and 'data'. "
            f"It holds: {format_list(list(file)) or 'nothing'}. Save the k-space as .npy."
        )


def read_patient_and_acquisition(path: Path) -> tuple[str | None, str | None]:
    """Return the header's patient ID, for grouping scans, and fastMRI's name for the sequence."""
    try:
        if ismrmrd.is_mrd(path):
            header = parse_xml(ismrmrd.read_xml(path))
            return text_at(header, "subjectInformation/patientID") or None, None
        with h5py.File(path, "r") as file:
            texts = [file.attrs.get(name) for name in ("patient_id", "acquisition")]
            patient, acquisition = (None if text is None else str(np.str_(text)) for text in texts)
            return patient, acquisition
    except Exception:  # reading the scan will say what is wrong with it
        return None, None
