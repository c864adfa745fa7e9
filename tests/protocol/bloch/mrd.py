"""Raw samples as the MRD file of a scanner that played a Pulseq file and knows nothing of it."""

import warnings
from pathlib import Path

import h5py
import numpy as np

from tests.protocol.bloch.playback import Playback
from tests.protocol.bloch.spins import HZ_PER_PPM_AT_1T

with warnings.catch_warnings():  # Importing it changes the filters.
    import ismrmrd


def write_mrd(
    path: Path | str,
    playback: Playback,
    samples: list[np.ndarray],
    matrix: tuple[int, int],
    directions: np.ndarray | None = None,
) -> None:
    """Write the readouts in the order played, with no trajectory, flags or counters.

    Args:
        path: the HDF5 file to write.
        playback: gives the field, the field of view and each readout's timing.
        samples: what `receive` returned.
        matrix: the size along x and y that the header states.
        directions: (3, 3) the read, phase and slice directions in the patient's frame, as rows.
    """
    records = np.zeros(len(samples), ismrmrd.hdf5.acquisition_dtype)
    head, coils = records["head"], len(samples[0])
    head["version"], head["scan_counter"] = 1, np.arange(len(samples)) + 1
    head["available_channels"] = head["active_channels"] = coils
    head["number_of_samples"] = [values.shape[1] for values in samples]
    head["sample_time_us"] = [1e6 * readout.trajectory.dwell_s for readout in playback.readouts]
    head["acquisition_time_stamp"] = [readout.start_s / 2.5e-3 for readout in playback.readouts]
    head["read_dir"], head["phase_dir"], head["slice_dir"] = (
        np.eye(3) if directions is None else directions
    )
    for index, values in enumerate(samples):
        records["data"][index] = np.ascontiguousarray(values, np.complex64).view(np.float32).ravel()
        records["traj"][index] = np.zeros(0, np.float32)
    with h5py.File(path, "w") as file:
        group = file.create_group("dataset")
        header = _make_header(playback, matrix, coils)
        group.create_dataset("xml", data=[header], dtype=h5py.string_dtype("ascii"))
        group.create_dataset("data", data=records, maxshape=(None,))


def _make_header(playback: Playback, matrix: tuple[int, int], coils: int) -> bytes:
    schema = ismrmrd.xsd
    x_mm, y_mm, z_mm = (1000 * playback.fov_m).tolist()
    space = schema.encodingSpaceType(
        matrixSize=schema.matrixSizeType(x=matrix[0], y=matrix[1], z=1),
        fieldOfView_mm=schema.fieldOfViewMm(x=x_mm, y=y_mm, z=z_mm),
    )
    header = schema.ismrmrdHeader(
        acquisitionSystemInformation=schema.acquisitionSystemInformationType(
            systemFieldStrength_T=playback.field_t, receiverChannels=coils
        ),
        experimentalConditions=schema.experimentalConditionsType(
            H1resonanceFrequency_Hz=round(1e6 * HZ_PER_PPM_AT_1T * playback.field_t)
        ),
        encoding=[
            schema.encodingType(
                encodedSpace=space,
                reconSpace=space,
                encodingLimits=schema.encodingLimitsType(),
                trajectory=schema.trajectoryType.CARTESIAN,
            )
        ],
    )
    return schema.ToXML(header).encode()
