"""HDF5 files: fastMRI and ISMRMRD both end in `.h5`, so the content decides."""

from pathlib import Path

import h5py
import numpy as np

from scantrial.base.errors import InputError, format_list
from scantrial.data.formats import fastmri, ismrmrd
from scantrial.data.formats.encoding import parse_xml, text_at
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan


def read(path: Path, options: ReadOptions) -> Scan:
    with h5py.File(path, "r") as file:
        if "kspace" in file:
            return fastmri.read(file)
        groups = find_ismrmrd_groups(file)
        if not groups:
            raise InputError(
                "it is HDF5, but has neither fastMRI's 'kspace' nor ISMRMRD's 'xml' and 'data'. "
                f"It holds: {format_list(list(file)) or 'nothing'}. Save the k-space as .npy."
            )
        return ismrmrd.read(groups[-1], options)  # an adjustment scan comes before its image scan


def read_patient_and_acquisition(path: Path) -> tuple[str | None, str | None]:
    """Return the header's patient ID, for grouping scans, and fastMRI's name for the sequence."""
    try:
        with h5py.File(path, "r") as file:
            if groups := find_ismrmrd_groups(file):
                header = parse_xml(ismrmrd.read_header(groups[-1]))
                return text_at(header, "subjectInformation/patientID") or None, None
            texts = [file.attrs.get(name) for name in ("patient_id", "acquisition")]
            patient, acquisition = (None if text is None else str(np.str_(text)) for text in texts)
            return patient, acquisition
    except Exception:  # reading the scan will say what is wrong with it
        return None, None


def find_ismrmrd_groups(file: h5py.File) -> list[h5py.Group]:
    """Return the groups that hold an ISMRMRD header and readouts."""
    groups = [item for item in file.values() if isinstance(item, h5py.Group)]
    return [group for group in groups if {"xml", "data"} <= set(group)]
